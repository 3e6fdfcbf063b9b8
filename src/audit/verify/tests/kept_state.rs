//! An audit that goes on from the auditor's own state must reject all that a whole one would of the new events.

use std::{fs, path::PathBuf};

use ledger_schema::{
    Draft, Entry,
    body::{Evidence, Role, StageFinished},
    merkle::TreeHead,
};

use super::*;
use crate::{
    audit::{
        target::AuditTarget,
        verify::review::{AuditExtent, AuditorFiles, audit_and_review},
    },
    base::os::files,
    store::ledger::{Ledger, SignedCheckpoint, testing},
};

/// An auditor who has passed a ledger once, and kept the checkpoint and the state.
struct ReturningAuditor {
    file: PathBuf,
    kept: Option<SignedCheckpoint>,
}

impl ReturningAuditor {
    fn of(test: &TestLedger) -> Self {
        let mut auditor = Self { file: test.scratch().join("seen"), kept: None };
        assert_passes(&auditor.audit(test).0);
        auditor
    }

    /// Returns the audit, and whether it has read the whole log.
    fn audit(&mut self, test: &TestLedger) -> (Audit, bool) {
        let target = AuditTarget::Foreign(Ledger::open(test.ledger.folder()).unwrap());
        let checks = Checks { since: self.kept.clone(), ..Checks::default() };
        let files = AuditorFiles { since: Some(&self.file), keep: Some(&self.file) };
        let mut has_read_all = false;
        let mut reviewed = audit_and_review(&target, &checks, AuditExtent::NewEvents, files, |_| {
            has_read_all = true;
            Ok(())
        })
        .unwrap();
        if reviewed.audit.problems.is_empty() {
            reviewed.save_state().unwrap();
            self.kept.clone_from(&reviewed.audit.checkpoint);
        }
        (reviewed.audit, has_read_all)
    }

    #[track_caller]
    fn passes_new_events_alone(&mut self, test: &TestLedger) {
        let (audit, has_read_all) = self.audit(test);
        assert_passes(&audit);
        assert!(!has_read_all);
    }
}

/// Adds entries as the holder of the log key can, whatever the rules say.
fn force_in(test: &TestLedger, entries: &[Entry]) {
    let mut lines = test.lines();
    lines.extend(entries.iter().map(|entry| entry.line().to_owned()));
    test.rewrite_and_sign(&lines);
}

#[test]
fn a_sound_log_passes_at_every_size_with_chains_and_heads_from_before() {
    let test = TestLedger::with_events(2);
    let mut auditor = ReturningAuditor::of(&test);
    let writer = test.writer();
    let mut heads = Vec::new();
    for count in [0, 1, 10, 1, 0, 15, 40] {
        heads.push(test.checkpoint().head);
        writer.append(testing::drafts(count)).unwrap();
        auditor.passes_new_events_alone(&test);
    }
    for head in heads {
        writer.deliver(test.sign_after(head, &test.founder, testing::drafts(1))).unwrap();
        auditor.passes_new_events_alone(&test);
    }
}

#[test]
fn what_only_the_old_events_show_to_be_wrong_is_rejected() {
    let test = TestLedger::with_events(40);
    let revoked = test.add_key(1, &[Role::Operator]);
    test.revoke_key(&revoked);
    let mut auditor = ReturningAuditor::of(&test);
    let sound = test.lines();

    let finished =
        StageFinished::builder().outputs(Vec::new()).evidence(Evidence::builder().wall_ms(1).build()).build();
    let never_started = Draft::witnessed(&finished.into()).about("train".parse().unwrap());
    let invented_head = TreeHead { size: 20, ..test.checkpoint().head };
    let forgeries = [
        vec![Entry::parse(sound[1].as_bytes()).unwrap()],
        vec![Entry::parse(sound[39].as_bytes()).unwrap()],
        test.sign(&revoked, testing::drafts(1)),
        test.sign(&test.founder, vec![never_started]),
        test.sign_after(invented_head, &test.founder, testing::drafts(1)),
        vec![testing::tampered(&test.sign(&test.founder, testing::drafts(1))[0])],
    ];
    for entries in forgeries {
        force_in(&test, &entries);
        assert_eq!(only_problem(&auditor.audit(&test).0).index, Some(42));
        test.rewrite_and_sign(&sound);
        auditor.passes_new_events_alone(&test);
    }
}

#[test]
fn a_rollback_and_a_fork_of_any_length_are_rejected() {
    let test = TestLedger::with_events(20);
    test.append(testing::drafts(2));
    let mut auditor = ReturningAuditor::of(&test);
    let before_fork = test.lines()[..20].to_vec();
    for other_events in [0, 2, 5] {
        test.rewrite_and_sign(&before_fork);
        force_in(&test, &test.sign(&test.founder, testing::drafts(other_events)));
        let (audit, _) = auditor.audit(&test);
        assert!(audit.conflicts && !audit.problems.is_empty(), "{other_events}");
    }
}

#[test]
fn lines_past_the_checkpoint_stay_out_of_the_kept_state() {
    let test = TestLedger::with_events(2);
    let unsigned = test.sign(&test.founder, testing::drafts(20));
    test.add_to_journal(&unsigned.iter().flat_map(|entry| [entry.line(), "\n"]).collect::<String>());
    let mut auditor = ReturningAuditor::of(&test);
    auditor.passes_new_events_alone(&test);
    test.writer().recover().unwrap();
    auditor.passes_new_events_alone(&test);
    assert_eq!(auditor.kept.unwrap().head.size, 22);
}

#[test]
fn a_damaged_state_costs_a_whole_audit_and_raises_no_alarm() {
    let test = TestLedger::with_events(40);
    let mut auditor = ReturningAuditor::of(&test);
    for path in files::entries_of(&test.scratch().join("seen.state")) {
        if path.extension().is_some() {
            fs::write(&path, vec![1; path.metadata().unwrap().len() as usize]).unwrap();
        }
    }
    test.append(testing::drafts(1));
    let (audit, has_read_all) = auditor.audit(&test);
    assert!(audit.problems.is_empty() && has_read_all);
    auditor.passes_new_events_alone(&test);
}

#[test]
fn a_journal_that_has_lost_its_end_does_not_pass_for_having_nothing_new() {
    let test = TestLedger::with_events(20);
    let mut auditor = ReturningAuditor::of(&test);
    test.rewrite(&test.lines()[..19]);
    let (audit, _) = auditor.audit(&test);
    assert!(matches!(audit.problems[0].error.fact(), Some(LogDamage::Truncated { .. })));
}

#[test]
fn a_state_that_came_from_elsewhere_is_not_believed() {
    let test = TestLedger::with_events(20);
    let mut auditor = ReturningAuditor::of(&test);
    for path in files::entries_of(&test.scratch().join("seen.state")) {
        files::replace(&path, &fs::read(&path).unwrap(), files::Durability::Cached).unwrap();
    }
    let (audit, has_read_all) = auditor.audit(&test);
    assert!(audit.problems.is_empty() && has_read_all);
}
