use std::fs;

use ledger_schema::Draft;

use super::*;
use crate::store::ledger::{
    SLED_LOG,
    testing::{self, TestLedger},
};

fn folder(test: &TestLedger) -> PathBuf {
    test.ledger.folder().join(SLED_LOG)
}

/// A dump leaves sled open, so each one has a copy of its own.
fn dumped(test: &TestLedger, what: Dump) -> Vec<String> {
    let copy = tempfile::tempdir().unwrap();
    probe::copy_folder(&folder(test), copy.path()).unwrap();
    let mut bytes = Vec::new();
    write_dump(copy.path(), what, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap().lines().map(str::to_owned).collect()
}

fn long_drafts(count: usize) -> Vec<Draft> {
    let body = |number| format!("{:?}", format!("{number:07}").repeat(10_000));
    (0..count).map(|number| Draft::asserted("x.long", &body(number)).unwrap()).collect()
}

#[test]
fn sled_and_the_waiting_file_have_every_entry_and_body_between_them() {
    let test = TestLedger::with_events(3);
    assert!(!database::exists(&folder(&test)));
    assert_eq!(dumped(&test, Dump::Entries), test.lines());

    test.append(long_drafts(20));
    test.append(long_drafts(2));
    assert_eq!(FedEvents::read(&folder(&test)).size, 23);
    assert_eq!(dumped(&test, Dump::Entries), test.lines());
    assert_eq!(dumped(&test, Dump::Bodies).iter().filter(|body| body.len() == 70_002).count(), 22);
}

#[test]
fn a_damaged_record_ends_the_copy_and_a_lost_seal_has_it_written_again() {
    let test = TestLedger::with_events(4);
    let path = folder(&test).join("waiting");
    let mut bytes = fs::read(&path).unwrap();
    let in_last_line = bytes.len() - 100;
    bytes[in_last_line] ^= 1;
    fs::write(&path, bytes).unwrap();
    assert_eq!(dumped(&test, Dump::Entries), test.lines()[..3]);

    fs::remove_file(test.ledger.folder().join("seal")).unwrap();
    test.ledger.locked(|_| Ok(())).unwrap();
    assert_eq!(dumped(&test, Dump::Entries), test.lines());
}

#[test]
fn sled_takes_no_line_that_the_checkpoint_does_not_sign() {
    let test = TestLedger::with_events(3);
    let sound = test.lines();
    test.rewrite(&[sound[0].clone(), testing::tampered_line(&sound[1]), sound[2].clone()]);
    assert!(feed(test.ledger.folder(), &folder(&test), test.checkpoint().head, std::io::sink()).is_err());
    assert_eq!(dumped(&test, Dump::Entries), sound);
}
