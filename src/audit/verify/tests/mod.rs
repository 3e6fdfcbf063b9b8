//! Audits real ledgers that have been tampered with. A verifier is tested by what it rejects.
//!
//! To compare the sled log starts this program again, which a unit test cannot do. So no test here asks for that of a
//! ledger that has one.

mod anchors;
mod events;
mod folder;
mod kept_state;
mod objects;

use stagelog_replay::rules::Violation;

use super::{Audit, AuditState, Checks, Problem};
use crate::store::ledger::{
    damage::{EventFault, LogDamage},
    testing::TestLedger,
};

fn audit_with(test: &TestLedger, checks: &Checks) -> Audit {
    test.ledger.verify(checks, |_| Ok(())).unwrap()
}

fn audit(test: &TestLedger) -> Audit {
    audit_with(test, &Checks::default())
}

fn messages(audit: &Audit) -> Vec<String> {
    audit.problems.iter().map(|problem| problem.error.to_string()).collect()
}

#[track_caller]
fn assert_passes(audit: &Audit) {
    assert_eq!(messages(audit), [""; 0]);
}

#[track_caller]
fn only_problem(audit: &Audit) -> &Problem {
    assert_eq!(audit.problems.len(), 1, "{:?}", messages(audit));
    &audit.problems[0]
}

/// Returns what is wrong with the event of `problem`, which must be the one at `index`.
#[track_caller]
fn fault_at(problem: &Problem, index: u64) -> &EventFault {
    assert_eq!(problem.index, Some(index), "{}", problem.error);
    match problem.error.fact() {
        Some(LogDamage::BadEvent { index: named, fault }) if *named == index => fault,
        _ => panic!("event {index} is not blamed: {}", problem.error),
    }
}

#[track_caller]
fn violation_at(problem: &Problem, index: u64) -> &Violation {
    match fault_at(problem, index) {
        EventFault::BrokenRule { violation } => violation,
        fault => panic!("no rule was broken: it {fault}"),
    }
}

fn mentions(sentences: &[String], words: &str) -> bool {
    sentences.iter().any(|sentence| sentence.contains(words))
}
