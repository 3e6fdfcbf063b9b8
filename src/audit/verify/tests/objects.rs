//! The objects that events refer to.

use std::{
    fs,
    io::Write as _,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use ledger_schema::{
    Draft, ObjectRef, ObjectType,
    body::ObjectsCollected,
    manifest::{self, Manifest, Node},
};

use super::*;
use crate::{
    audit::verify::{
        error::VerifyError,
        objects::{survey, survey_of_export},
    },
    base::error::ErrorKind,
    store::objects::Objects,
};

fn audit_objects(test: &TestLedger) -> Audit {
    audit_with(test, &Checks { objects: true, ..Checks::default() })
}

/// Stores an object, and appends an event that needs it.
fn needed(test: &TestLedger, bytes: &[u8]) -> ObjectRef {
    let object = test.store(bytes);
    test.refer_to(object);
    object
}

fn remove(test: &TestLedger, object: &ObjectRef) {
    fs::remove_file(test.ledger.objects().path(&object.digest)).unwrap();
}

/// Appends the event with which `gc` drops an object.
fn announce_drop(test: &TestLedger, object: &ObjectRef) {
    let collected = ObjectsCollected::builder()
        .objects(vec![object.digest])
        .bytes(object.size)
        .keep_runs(1)
        .keep_within_ms(0);
    test.append(vec![Draft::witnessed(&collected.build().into())]);
}

#[test]
fn sound_objects_are_counted_once_each() {
    let test = TestLedger::with_events(1);
    let first = needed(&test, b"first");
    test.refer_to(first);
    needed(&test, b"second");
    let audit = audit_objects(&test);
    assert_passes(&audit);
    assert!(mentions(&audit.checked, "the digests of 2 stored objects"));
    assert!(!mentions(&audit.unchecked, "object"));
}

#[test]
fn wrong_bytes_of_the_right_length_are_damage_but_are_seen_only_on_request() {
    let test = TestLedger::with_events(1);
    needed(&test, b"sound");
    let object = needed(&test, b"right");
    test.refer_to(object);
    test.overwrite_object(&object, b"wrong");

    assert_passes(&audit(&test));
    assert!(mentions(&audit(&test).unchecked, "pass --objects"));
    let audit = audit_objects(&test);
    let problem = only_problem(&audit);
    assert_eq!(problem.index, Some(2));
    assert_eq!(problem.error.kind(), ErrorKind::Damaged);
    assert!(matches!(
        problem.error.fact(),
        Some(VerifyError::ObjectNeeded { users, .. }) if *users == ["event 2", "event 3"]
    ));
    assert!(mentions(&audit.checked, "the digests of 1 stored object"));
}

#[test]
fn a_missing_object_is_excused_only_if_gc_dropped_it_after_its_last_use() {
    let test = TestLedger::with_events(1);
    needed(&test, b"sound");
    let object = needed(&test, b"dropped");
    remove(&test, &object);
    assert_eq!(audit_objects(&test).worst(), Some(ErrorKind::Unavailable));

    announce_drop(&test, &object);
    let audit = audit_objects(&test);
    assert_passes(&audit);
    assert!(mentions(&audit.checked, "the digests of 1 stored object"));
    assert!(mentions(&audit.unchecked, "1 object that `gc` dropped"));

    test.refer_to(object);
    assert_eq!(audit_objects(&test).worst(), Some(ErrorKind::Unavailable));
}

#[test]
fn gc_does_not_excuse_wrong_bytes() {
    let test = TestLedger::with_events(1);
    let object = needed(&test, b"right");
    announce_drop(&test, &object);
    test.overwrite_object(&object, b"wrong");
    assert_eq!(audit_objects(&test).worst(), Some(ErrorKind::Damaged));
}

#[test]
fn the_files_of_a_folder_are_checked() {
    let test = TestLedger::with_events(1);
    let file = test.store(b"right");
    let node = Node::File { digest: file.digest, size: file.size, executable: false };
    let listing = manifest::encode(&Manifest::from([(b"file".as_slice().into(), node)]));
    test.refer_to(ObjectRef { r#type: ObjectType::Tree, ..test.store(&listing) });
    assert!(mentions(&audit_objects(&test).checked, "the digests of 2 stored objects"));

    test.overwrite_object(&file, b"wrong");
    assert_eq!(only_problem(&audit_objects(&test)).index, Some(1));
}

#[test]
fn a_manifest_that_arrives_only_at_the_second_try_hides_no_lost_file() {
    let test = TestLedger::with_events(1);
    let lost = ObjectRef::of(ObjectType::File, b"lost");
    let node = Node::File { digest: lost.digest, size: lost.size, executable: false };
    let listing = manifest::encode(&Manifest::from([(b"file".as_slice().into(), node)]));
    let folder = ObjectRef { r#type: ObjectType::Tree, ..test.store(&listing) };
    test.refer_to(folder);
    let inventory = test.ledger.audited_inventory(&Checks::default()).unwrap();

    for survey in [survey, survey_of_export] {
        let cache = tempfile::tempdir().unwrap();
        let was_asked = AtomicBool::new(false);
        let listing = listing.clone();
        let supply = move |object: &ObjectRef, file: &mut fs::File| {
            let answers = object.digest == folder.digest && was_asked.swap(true, Ordering::SeqCst);
            if answers {
                file.write_all(&listing).unwrap();
            }
            Ok(answers)
        };
        let unsteady = Objects::of(cache.path()).supplied_by(Arc::new(supply));
        let Err(error) = survey(&inventory, &unsteady) else {
            panic!("the survey ended as if it were whole")
        };
        assert!(matches!(error.fact(), Some(VerifyError::UnsteadyManifest { .. })));
        assert_eq!(survey(&inventory, &unsteady).unwrap().faults[0].object, lost);
    }
}

#[test]
fn a_manifest_must_be_well_formed_and_no_repair_helps_if_it_is_not() {
    let test = TestLedger::with_events(1);
    test.refer_to(ObjectRef { r#type: ObjectType::Tree, ..test.store(b"no manifest") });
    let mut audit = audit_objects(&test);
    audit.disown();
    assert_eq!(audit.worst(), Some(ErrorKind::Damaged));
    assert!(matches!(only_problem(&audit).error.fact(), Some(VerifyError::ObjectNeeded { .. })));
}

#[test]
fn lost_and_damaged_objects_of_a_foreign_ledger_are_left_to_its_owner() {
    let test = TestLedger::with_events(1);
    remove(&test, &needed(&test, b"lost"));
    test.overwrite_object(&needed(&test, b"right"), b"wrong");
    let mut audit = audit_objects(&test);
    audit.disown();
    assert_eq!(audit.problems.len(), 2);
    for problem in &audit.problems {
        assert!(matches!(problem.error.fact(), Some(VerifyError::NotOursToRepair { .. })));
    }
}

#[test]
fn a_detached_body_is_checked_by_every_audit() {
    let test = TestLedger::with_events(1);
    let body = format!("{:?}", "a".repeat(70_000));
    test.append(vec![Draft::asserted("x.long", &body).unwrap()]);
    assert_passes(&audit(&test));

    let object = ObjectRef::of(ObjectType::File, body.as_bytes());
    remove(&test, &object);
    test.overwrite_object(&object, body.replace('a', "b").as_bytes());
    assert!(matches!(violation_at(only_problem(&audit(&test)), 1), Violation::LostBody(_)));
}
