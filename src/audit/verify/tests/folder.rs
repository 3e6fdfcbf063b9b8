//! What only a ledger's folder has: its seal, and its sled log.

use std::fs;

use ledger_schema::merkle::LeafHash;

use super::*;
use crate::{
    audit::{
        target::AuditTarget,
        verify::{
            error::VerifyError,
            review::{AuditExtent, AuditorFiles, audit_and_review},
        },
    },
    store::ledger::{Ledger, SLED_LOG, damage},
};

#[test]
fn the_seal_shows_a_rollback_that_is_consistent_in_itself() {
    let test = TestLedger::with_events(3);
    let with_seal = Checks { seal: true, ..Checks::default() };
    assert_passes(&audit_with(&test, &with_seal));

    test.rewrite(&test.lines()[..2]);
    assert!(matches!(
        only_problem(&audit_with(&test, &with_seal)).error.fact(),
        Some(LogDamage::Truncated { .. })
    ));

    test.rewrite_and_sign(&test.lines());
    assert_passes(&audit(&test));
    let audit = audit_with(&test, &with_seal);
    assert!(matches!(only_problem(&audit).error.fact(), Some(LogDamage::RolledBack { known_size: 3 })));
    assert!(test.ledger.audited_inventory(&with_seal).is_err());
}

#[test]
fn a_sled_log_that_is_not_compared_is_listed_first_as_unchecked() {
    let test = TestLedger::with_events(2);
    fs::remove_dir_all(test.ledger.folder().join(SLED_LOG)).unwrap();
    assert!(audit(&test).unchecked[0].contains("foreign or read-only"));
    let audit = audit_with(&test, &Checks { second_copy: true, ..Checks::default() });
    assert!(audit.unchecked[0].contains("there is none yet"));
}

#[test]
fn an_audit_that_leaves_out_the_sled_log_writes_nothing() {
    let test = TestLedger::with_events(1);
    fs::remove_file(test.ledger.folder().join("lock")).unwrap();
    let files = || walkdir::WalkDir::new(test.ledger.folder()).into_iter().count();
    let before = files();
    assert_passes(&audit_with(&test, &Checks { objects: true, seal: true, ..Checks::default() }));
    assert_eq!(files(), before);
}

#[test]
fn the_sled_log_may_lag_but_must_not_differ_or_lead() {
    let test = TestLedger::with_events(3);
    let lines = test.lines();
    let compared = |indexed: &[String]| {
        let mut state = AuditState::fresh();
        let mut audit = test.ledger.verify_from(&mut state, &Checks::default(), |_| Ok(())).unwrap();
        let leaves = indexed.iter().map(|line| Ok(LeafHash::of(line.as_bytes()).to_string().into_bytes()));
        audit.compare_leaves(leaves, &state.tree(), 3).unwrap();
        audit
    };

    let same = compared(&lines);
    assert_passes(&same);
    assert_eq!(same.checked[1], "the sled log, against the journal");

    let lagging = compared(&lines[..2]);
    assert_passes(&lagging);
    assert_eq!(lagging.unchecked[0], "the sled log past its 2 events: it has yet to catch up");
    assert!(!mentions(&lagging.checked, "sled"));

    let differing = compared(&[lines[0].clone(), lines[2].clone(), lines[1].clone()]);
    assert!(matches!(fault_at(only_problem(&differing), 1), EventFault::CopiesDiffer));
    let leading = compared(&[lines.clone(), vec!["another".into()]].concat());
    assert!(matches!(fault_at(only_problem(&leading), 3), EventFault::OnlyInSledLog));
}

#[test]
fn only_what_a_repair_could_mend_is_left_to_the_owner() {
    let mut audit = Audit::default();
    audit.problem(Some(1), damage::forged(1).at("a place"));
    audit.problem(Some(2), damage::broken_rule(2, Violation::UnknownCritical("later".into())));
    audit.problem(None, VerifyError::Forked { size: 2 }.into());
    let before = messages(&audit);
    audit.disown();

    let is_disowned =
        |problem: &Problem| matches!(problem.error.fact(), Some(VerifyError::NotOursToRepair { .. }));
    assert_eq!(audit.problems.iter().map(is_disowned).collect::<Vec<_>>(), [true, false, false]);
    assert_eq!(messages(&audit), before);
}

#[test]
fn a_folder_is_read_in_full_without_a_kept_state_and_has_no_tiles() {
    let test = TestLedger::with_events(3);
    let checks = Checks { since: Some(test.checkpoint()), ..Checks::default() };
    let target = AuditTarget::Own(Ledger::open(test.ledger.folder()).unwrap());

    let audit =
        audit_and_review(&target, &checks, AuditExtent::NewEvents, AuditorFiles::default(), |_| Ok(()))
            .unwrap()
            .audit;
    assert!(
        mentions(&audit.checked, "chain of 3 events")
            && mentions(&audit.unchecked, "the project's own files")
    );
    let error = audit_and_review(
        &target,
        &checks,
        AuditExtent::TilesOnly { log_key: "" },
        AuditorFiles::default(),
        |_| Ok(()),
    )
    .err()
    .unwrap();
    assert!(matches!(error.fact(), Some(VerifyError::NoTiles)));
}
