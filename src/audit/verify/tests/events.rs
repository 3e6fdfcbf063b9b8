//! The events of a log, and its own checkpoint.

use std::fs;

use ledger_schema::{Draft, body::Role};

use super::*;
use crate::{
    base::error::ErrorKind,
    store::ledger::{
        damage,
        testing::{self, drafts, tampered_line},
    },
};

const PAST_CHECKPOINT: &str = "past the checkpoint";

fn visited(test: &TestLedger) -> Vec<u64> {
    let mut indices = Vec::new();
    let audit = test.ledger.verify(&Checks::default(), |logged| {
        indices.push(logged.index());
        Ok(())
    });
    audit.unwrap();
    indices
}

/// Makes a ledger of 14 events that is read in four windows. A window ends after four lines that look detached.
fn with_small_windows() -> TestLedger {
    let test = TestLedger::with_events(1);
    for _ in 0..13 {
        test.append(vec![Draft::asserted("x.counted", r#"{"detached":true}"#).unwrap()]);
    }
    test
}

#[test]
fn a_sound_ledger_passes_and_shows_every_event() {
    let test = with_small_windows();
    let audit = audit(&test);
    assert_passes(&audit);
    assert_eq!(audit.worst(), None);
    assert_eq!(audit.events, 14);
    assert_eq!(
        audit.checked,
        ["the hash, signature and chain of 14 events", "the journal, against the signed checkpoint"]
    );
    assert!(!mentions(&audit.unchecked, PAST_CHECKPOINT));
    assert_eq!(visited(&test), Vec::from_iter(0..14));

    let (keyring, checkpoint) = audit.into_parts().unwrap();
    assert_eq!(keyring.rules.founder().key(), test.founder.public());
    assert_eq!(checkpoint.head, test.checkpoint().head);
}

#[test]
fn a_forged_event_is_named_wherever_it_stands_even_under_a_valid_checkpoint() {
    let test = with_small_windows();
    let sound = test.lines();
    for forged in 1..sound.len() {
        let mut lines = sound.clone();
        lines[forged] = tampered_line(&lines[forged]);
        test.rewrite_and_sign(&lines);

        let audit = audit(&test);
        let problem = only_problem(&audit);
        assert!(matches!(fault_at(problem, forged as u64), EventFault::Forged));
        assert!(problem.error.to_string().contains(&format!(".jsonl:{}: ", forged + 1)), "{}", problem.error);
        assert!(audit.passed().is_err());
    }
}

#[test]
fn of_two_forgeries_the_first_is_named() {
    let test = TestLedger::with_events(1);
    let lookalike = || Draft::asserted("x.counted", r#"{"detached":true}"#).unwrap();
    let mut lines = test.lines();
    // All these chains have seen only event 0, so no forgery breaks a rule for a later event.
    for _ in 0..13 {
        lines.push(test.sign(&test.founder, vec![lookalike()])[0].line().to_owned());
    }
    for forged in [2, 6, 10] {
        lines[forged] = tampered_line(&lines[forged]);
    }
    test.rewrite_and_sign(&lines);
    assert!(matches!(fault_at(only_problem(&audit(&test)), 2), EventFault::Forged));
}

#[test]
fn an_edit_that_also_breaks_a_rule_is_called_a_forgery() {
    let test = TestLedger::with_events(3);
    let mut lines = test.lines();
    lines[2] = lines[2].replace(r#""seq":1"#, r#""seq":7"#);
    test.rewrite_and_sign(&lines);
    assert!(matches!(fault_at(only_problem(&audit(&test)), 2), EventFault::Forged));
}

#[test]
fn swapped_dropped_and_repeated_events_break_their_chain() {
    let test = TestLedger::with_events(4);
    let sound = test.lines();
    let cases: [(&[usize], u64); 3] = [(&[0, 1, 3, 2], 2), (&[0, 2, 3], 1), (&[0, 1, 2, 2, 3], 3)];
    for (order, bad) in cases {
        let lines: Vec<_> = order.iter().map(|&index| sound[index].clone()).collect();
        test.rewrite_and_sign(&lines);
        assert!(matches!(violation_at(only_problem(&audit(&test)), bad), Violation::OutOfSequence { .. }));
        assert_eq!(visited(&test), Vec::from_iter(0..bad));
    }
}

#[test]
fn a_whole_chain_cannot_be_dropped_from_under_a_later_one() {
    let test = TestLedger::with_events(2);
    test.append(drafts(1));
    let mut lines = test.lines();
    lines.remove(1);
    test.rewrite_and_sign(&lines);
    assert!(matches!(violation_at(only_problem(&audit(&test)), 1), Violation::UnknownCheckpoint(2)));
}

#[test]
fn an_event_by_a_stranger_or_a_revoked_key_is_refused() {
    let test = TestLedger::with_events(1);
    let revoked = test.add_key(1, &[Role::Operator]);
    test.revoke_key(&revoked);
    let sound = test.lines();
    let by_stranger = test.sign(&testing::key(9), drafts(1)).remove(0);
    let by_revoked = test.sign(&revoked, drafts(1)).remove(0);

    test.rewrite_and_sign(&[sound.clone(), vec![by_stranger.line().to_owned()]].concat());
    assert!(matches!(violation_at(only_problem(&audit(&test)), 3), Violation::NotAdmitted(_)));
    test.rewrite_and_sign(&[sound, vec![by_revoked.line().to_owned()]].concat());
    assert!(matches!(violation_at(only_problem(&audit(&test)), 3), Violation::Ended(_, 2)));
}

#[test]
fn a_truncated_journal_is_at_fault_where_it_ends() {
    let test = TestLedger::with_events(4);
    test.rewrite(&test.lines()[..2]);
    let audit = audit(&test);
    let problem = only_problem(&audit);
    assert_eq!(problem.index, Some(2));
    assert!(matches!(problem.error.fact(), Some(LogDamage::Truncated { size: 2, signed_size: 4 })));
    assert_eq!(audit.events, 2);
}

#[test]
fn valid_events_that_the_checkpoint_does_not_sign_are_refused() {
    let test = TestLedger::with_events(1);
    let other = test.sign(&test.founder, drafts(2));
    test.append(drafts(1));
    // The journal is first as long as the checkpoint, and then longer.
    for length in [1, 2] {
        let mut lines = test.lines()[..1].to_vec();
        lines.extend(other[..length].iter().map(|entry| entry.line().to_owned()));
        test.rewrite(&lines);
        let audit = audit(&test);
        let problem = only_problem(&audit);
        assert_eq!(problem.index, None);
        assert!(matches!(problem.error.fact(), Some(LogDamage::OtherEvents { signed_size: 2 })));
    }
}

#[test]
fn a_torn_or_garbled_line_below_the_checkpoint_is_damage() {
    let test = TestLedger::with_events(3);
    let mut lines = test.lines();
    lines[2] = "\0\0\0".into();
    test.rewrite(&lines);
    assert!(matches!(fault_at(&audit(&test).problems[0], 2), EventFault::Torn));
    lines[1] = "not an entry".into();
    test.rewrite(&lines);
    assert!(matches!(fault_at(&audit(&test).problems[0], 1), EventFault::Unreadable { .. }));
}

#[test]
fn what_lies_past_the_checkpoint_is_neither_counted_nor_shown() {
    for end in ["\n", ""] {
        let test = TestLedger::with_events(2);
        test.add_to_journal(&format!("{}{end}", test.sign(&test.founder, drafts(1))[0].line()));
        let audit = audit(&test);
        assert_passes(&audit);
        assert_eq!(audit.events, 2);
        assert!(mentions(&audit.unchecked, PAST_CHECKPOINT));
        assert_eq!(visited(&test), [0, 1]);
    }
}

#[test]
fn nothing_is_read_after_an_unfinished_write() {
    let test = TestLedger::with_events(2);
    test.add_to_journal(&format!("\0\n{}", "\"detached\":true\n".repeat(9)));
    assert_passes(&audit(&test));
}

#[test]
fn a_log_without_a_founding_gives_no_keys() {
    let test = TestLedger::with_events(2);
    test.rewrite(&test.lines()[1..]);
    let headless = audit(&test);
    assert!(matches!(violation_at(only_problem(&headless), 0), Violation::NoFounding));
    assert!(headless.keyring.is_none());

    test.rewrite(&[]);
    assert!(matches!(only_problem(&audit(&test)).error.fact(), Some(LogDamage::EmptyJournal)));
}

#[test]
fn a_checkpoint_needs_a_current_log_key_and_the_last_key_event() {
    let test = TestLedger::with_events(1);
    let operator = test.add_key(1, &[Role::Operator]);
    let revoked = test.add_key(2, &[Role::Log]);
    test.revoke_key(&revoked);
    let head = test.checkpoint().head;
    for (key, last_key_event) in [(&testing::key(9), 3), (&operator, 3), (&revoked, 3), (&test.founder, 2)] {
        test.replace_checkpoint(&test.sign_checkpoint(head, last_key_event, key));
        let audit = audit(&test);
        assert!(matches!(only_problem(&audit).error.fact(), Some(LogDamage::InvalidCheckpoint { .. })));
        assert!(audit.checkpoint.is_none());
    }
}

#[test]
fn without_a_checkpoint_the_events_are_still_checked_but_not_shown() {
    let test = TestLedger::with_events(3);
    fs::remove_file(test.ledger.folder().join("checkpoint")).unwrap();
    let audit = audit(&test);
    assert!(matches!(only_problem(&audit).error.fact(), Some(LogDamage::MissingCheckpoint)));
    assert_eq!(audit.events, 3);
    assert!(visited(&test).is_empty());
}

#[test]
fn a_bad_event_excuses_the_checkpoint_only_if_it_hides_a_key_event_that_is_covered() {
    let test = TestLedger::with_events(2);
    test.add_key(1, &[Role::Log]);
    test.append(drafts(1));
    let sound = test.lines();
    let is_blamed = |garbled: usize, last_key_event: u64| {
        let mut lines = sound.clone();
        lines[garbled] = "not an entry".into();
        test.rewrite(&lines);
        let head = testing::tree_of(&lines).head();
        test.replace_checkpoint(&test.sign_checkpoint(head, last_key_event, &testing::key(9)));
        let audit = audit(&test);
        assert_eq!(audit.problems[0].index, Some(garbled as u64));
        audit.checkpoint.is_none()
    };
    assert!(!is_blamed(1, 2));
    assert!(!is_blamed(2, 2));
    assert!(is_blamed(3, 2));
    assert!(is_blamed(1, 4));
}

#[test]
fn a_failure_of_the_visitor_ends_the_audit() {
    let test = TestLedger::with_events(2);
    assert!(test.ledger.verify(&Checks::default(), |_| Err(LogDamage::EmptyJournal.into())).is_err());
}

#[test]
fn problems_are_ordered_by_event_and_the_gravest_is_returned() {
    let mut audit = Audit::default();
    audit.problem(None, LogDamage::MissingCheckpoint.into());
    audit.problem(Some(5), damage::forged(5));
    audit.problem(Some(2), damage::broken_rule(2, Violation::UnknownCritical("later".into())));
    let audit = audit.finish();
    assert_eq!(
        audit.problems.iter().map(|problem| problem.index).collect::<Vec<_>>(),
        [Some(2), Some(5), None]
    );
    assert_eq!(audit.worst(), Some(ErrorKind::Damaged));
    assert!(matches!(audit.passed().unwrap_err().fact(), Some(LogDamage::BadEvent { index: 5, .. })));
}
