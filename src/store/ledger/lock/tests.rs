//! What the next holder of the lock makes of the files that it finds.

use std::{fs, os::unix::fs::FileExt as _, path::PathBuf};

use super::*;
use crate::{
    base::os::files,
    store::ledger::{
        Filter,
        testing::{self, TestLedger},
    },
};

/// Lists the counted events, as another process would.
fn listed(test: &TestLedger) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    Ledger::open(test.ledger.folder())?.find(
        &Filter { kind: Some("x.counted"), ..Filter::default() },
        |page| {
            lines.extend(page.iter().map(|logged| logged.entry().line().to_owned()));
        },
    )?;
    Ok(lines)
}

fn index_files(test: &TestLedger) -> Vec<PathBuf> {
    let mut paths = files::entries_of(&test.ledger.folder().join(INDEX));
    paths.sort();
    paths
}

#[test]
fn lines_come_from_the_journal_at_any_size_of_the_saved_index() {
    let test = TestLedger::with_events(1);
    for count in [70, 3, 85, 1, 96] {
        test.append(testing::drafts(count));
        assert_eq!(listed(&test).unwrap(), test.lines()[1..]);
    }
    let ledger = Ledger::open(test.ledger.folder()).unwrap();
    for size in [1, 15, 16, 17, 100, 256] {
        let head = ledger.locked(|locked| locked.tree().head_at(size)).unwrap();
        assert_eq!(head, testing::tree_of(&test.lines()[..size as usize]).head());
    }
}

#[test]
fn after_a_kill_or_a_lost_seal_the_index_is_taken_up_and_not_rebuilt() {
    let test = TestLedger::with_events(200);
    let seal = test.ledger.folder().join("seal");
    let old_seal = fs::read(&seal).unwrap();
    let before = index_files(&test);
    test.append(testing::drafts(3));

    fs::write(&seal, old_seal).unwrap();
    assert_eq!(listed(&test).unwrap().len(), 202);
    fs::remove_file(&seal).unwrap();
    assert_eq!(listed(&test).unwrap().len(), 202);
    assert_eq!(index_files(&test), before);
    assert_eq!(Seal::read(test.ledger.folder()).unwrap().state(&test.ledger).unwrap(), SealState::Intact);
}

#[test]
fn an_edit_of_an_indexed_line_does_not_pass_for_an_interrupted_append() {
    let test = TestLedger::with_events(200);
    let mut lines = test.lines();
    lines[5] = testing::tampered_line(&lines[5]);
    test.rewrite(&lines);
    let error = test.ledger.locked(|_| Ok(())).unwrap_err();
    assert!(error.fact::<LogDamage>().is_some(), "{error}");
}

#[test]
fn a_line_that_rots_under_an_intact_seal_is_never_given_out() {
    let test = TestLedger::with_events(200);
    let mut lines = test.lines();
    lines[5] = testing::tampered_line(&lines[5]);
    test.rewrite(&lines);
    let seal = Seal::read(test.ledger.folder()).unwrap();
    Seal::write(&test.ledger, seal.head, &seal.end).unwrap();

    assert!(matches!(listed(&test).unwrap_err().fact(), Some(IndexError::LostEvent { index: 0 })));
    assert!(listed(&test).unwrap_err().fact::<LogDamage>().is_some());
}

/// No test of the command can do this: each write changes a file's stamp.
#[test]
fn an_index_that_rots_while_it_is_open_gives_an_error_and_is_then_rebuilt() {
    let test = TestLedger::with_events(2000);
    let ledger = Ledger::open(test.ledger.folder()).unwrap();
    let answer = ledger.locked(|locked| {
        for path in index_files(&test).iter().filter(|path| path.extension().is_some()) {
            let length = path.metadata().unwrap().len() as usize;
            File::options().write(true).open(path).unwrap().write_all_at(&vec![7; length], 0).unwrap();
        }
        (0..locked.size()).try_for_each(|index| locked.line(index).map(drop))
    });
    assert!(answer.is_err());
    assert_eq!(listed(&test).unwrap(), test.lines()[1..]);
}
