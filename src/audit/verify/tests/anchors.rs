//! What an auditor has from elsewhere: the founder's key, an earlier checkpoint, and witnesses.

use ledger_schema::{Note, PrivateKey, WitnessKey, body::Role};

use super::*;
use crate::{
    audit::verify::{Witnesses, error::VerifyError},
    store::ledger::{
        SignedCheckpoint,
        testing::{self, drafts},
    },
};

fn audit_since(test: &TestLedger, kept: &SignedCheckpoint) -> Audit {
    audit_with(test, &Checks { since: Some(kept.clone()), ..Checks::default() })
}

#[track_caller]
fn finding(audit: &Audit) -> &VerifyError {
    only_problem(audit).error.fact().unwrap()
}

/// Returns the ledger's first line, followed by `number` events that it has never had.
fn another_history(test: &TestLedger, number: u64) -> Vec<String> {
    let mut lines = test.lines()[..1].to_vec();
    let entries = test.sign_after(testing::tree_of(&lines).head(), &test.founder, drafts(number));
    lines.extend(entries.iter().map(|entry| entry.line().to_owned()));
    lines
}

#[test]
fn an_audit_without_anchors_says_what_it_cannot_know() {
    let audit = audit(&TestLedger::with_events(1));
    assert!(mentions(&audit.unchecked, "who signed") && mentions(&audit.unchecked, "a rollback"));
}

#[test]
fn only_the_founders_key_is_trusted() {
    let test = TestLedger::with_events(1);
    let admin = test.add_key(1, Role::ALL);
    let trusting =
        |key: &PrivateKey| audit_with(&test, &Checks { trust: Some(key.public()), ..Checks::default() });

    assert_passes(&trusting(&test.founder));
    assert!(mentions(&trusting(&test.founder).checked, "the founder's key"));
    assert!(matches!(finding(&trusting(&admin)), VerifyError::UntrustedFounder { is_member: true, .. }));
    assert!(matches!(
        finding(&trusting(&testing::key(9))),
        VerifyError::UntrustedFounder { is_member: false, .. }
    ));
}

#[test]
fn a_log_extends_its_earlier_and_its_current_checkpoint() {
    let test = TestLedger::with_events(2);
    let earlier = test.checkpoint();
    test.append(drafts(2));
    for kept in [earlier, test.checkpoint()] {
        let audit = audit_since(&test, &kept);
        assert_passes(&audit);
        assert!(!audit.conflicts);
        assert!(mentions(&audit.checked, &format!("extends your checkpoint of {} events", kept.head.size)));
    }
}

#[test]
fn a_rollback_conflicts_with_the_kept_checkpoint() {
    let test = TestLedger::with_events(4);
    let kept = test.checkpoint();
    test.rewrite_and_sign(&test.lines()[..3]);
    let audit = audit_since(&test, &kept);
    assert!(matches!(finding(&audit), VerifyError::RolledBack { had: 4, has: 3 }));
    assert_eq!(only_problem(&audit).index, Some(3));
    assert!(audit.conflicts);
}

#[test]
fn a_checkpoint_that_is_rolled_back_alone_is_a_rollback_too() {
    let test = TestLedger::with_events(2);
    let old = test.checkpoint();
    test.append(drafts(1));
    let kept = test.checkpoint();
    test.replace_checkpoint(&old);
    assert!(matches!(finding(&audit_since(&test, &kept)), VerifyError::RolledBack { had: 3, has: 2 }));
}

#[test]
fn a_rollback_to_before_the_kept_checkpoints_signer_is_still_a_rollback() {
    let test = TestLedger::with_events(2);
    let old = test.checkpoint();
    let log_key = test.add_key(1, &[Role::Log]);
    let kept = test.sign_checkpoint(test.checkpoint().head, 2, &log_key);
    test.rewrite(&test.lines()[..2]);
    test.replace_checkpoint(&old);
    assert!(matches!(finding(&audit_since(&test, &kept)), VerifyError::RolledBack { had: 3, has: 2 }));
}

#[test]
fn a_fork_of_the_same_or_a_greater_length_conflicts() {
    let test = TestLedger::with_events(3);
    let kept = test.checkpoint();
    for number in [2, 4] {
        test.rewrite_and_sign(&another_history(&test, number));
        let audit = audit_since(&test, &kept);
        assert!(matches!(finding(&audit), VerifyError::Forked { size: 3 }));
        assert!(audit.conflicts);
    }
}

#[test]
fn a_conflict_that_any_member_signed_counts_as_one() {
    let test = TestLedger::with_events(1);
    let operator = test.add_key(1, &[Role::Operator]);
    let kept = test.sign_checkpoint(testing::tree_of(&another_history(&test, 1)).head(), 0, &operator);
    assert!(matches!(finding(&audit_since(&test, &kept)), VerifyError::Forked { size: 2 }));
}

#[test]
fn a_strangers_checkpoint_is_no_evidence_whatever_it_says() {
    let test = TestLedger::with_events(3);
    let stranger = testing::key(9);
    let other = TestLedger::with_events(3);
    let without_key_events = other.checkpoint();
    other.add_key(1, &[Role::Log]);
    for kept in [
        test.sign_checkpoint(test.checkpoint().head, 0, &stranger),
        test.sign_checkpoint(test.checkpoint().head, 1, &stranger),
        test.sign_checkpoint(without_key_events.head, 0, &stranger),
        without_key_events,
        other.checkpoint(),
    ] {
        let audit = audit_since(&test, &kept);
        assert!(matches!(finding(&audit), VerifyError::ForeignCheckpoint { .. }));
        assert!(!audit.conflicts);
    }
}

#[test]
fn a_damaged_journal_is_no_evidence_against_the_signer() {
    let test = TestLedger::with_events(3);
    let earlier = test.checkpoint();
    test.append(drafts(1));
    let sound = test.lines();
    for lines in [sound[..2].to_vec(), another_history(&test, 3)] {
        test.rewrite(&lines);
        for kept in [&earlier, &test.checkpoint()] {
            let audit = audit_since(&test, kept);
            assert!(matches!(audit.problems[1].error.fact(), Some(VerifyError::Incomparable)));
            assert!(!audit.conflicts);
        }
    }
    // Damage after the kept checkpoint leaves that comparison possible.
    test.rewrite(&sound[..3]);
    assert!(mentions(&audit_since(&test, &earlier).checked, "extends your checkpoint"));
}

#[test]
fn two_checkpoints_that_contradict_each_other_conflict_even_if_the_journal_is_damaged() {
    let test = TestLedger::with_events(3);
    let same_size =
        test.sign_checkpoint(testing::tree_of(&another_history(&test, 2)).head(), 0, &test.founder);
    let larger = test.sign_checkpoint(testing::tree_of(&another_history(&test, 5)).head(), 0, &test.founder);
    test.rewrite(&test.lines()[..2]);
    assert!(audit_since(&test, &same_size).conflicts);
    assert!(audit_since(&test, &larger).conflicts);
}

fn witnesses(seeds: &[u8], quorum: usize) -> Witnesses {
    let keys =
        seeds.iter().map(|&seed| WitnessKey::new(&format!("w{seed}"), testing::key(seed).public()).unwrap());
    Witnesses { keys: keys.collect(), quorum }
}

fn cosigned(note: Note, seed: u8, seconds: u64) -> Note {
    note.cosign(&format!("w{seed}"), &testing::key(seed), seconds).unwrap()
}

#[test]
fn a_quorum_of_the_named_witnesses_must_have_cosigned() {
    let test = TestLedger::with_events(1);
    let SignedCheckpoint { note, head } = test.checkpoint();
    let note = cosigned(cosigned(cosigned(note, 1, 60), 2, u64::MAX), 7, 0);
    assert_eq!(Witnesses::default().check(&note).unwrap(), None);
    test.replace_checkpoint(&SignedCheckpoint { note, head });
    let asking =
        |quorum| audit_with(&test, &Checks { witnesses: witnesses(&[1, 2, 3], quorum), ..Checks::default() });

    for quorum in [1, 2] {
        let audit = asking(quorum);
        assert_passes(&audit);
        assert!(mentions(&audit.checked, "w1 at 1970-01-01T00:01:00Z"));
        assert!(mentions(&audit.checked, "w2 at 9999-12-31T23:59:59Z"));
    }
    assert!(matches!(finding(&asking(3)), VerifyError::NoQuorum { cosigned: 2, quorum: 3 }));
}

#[test]
fn a_cosignature_of_another_checkpoint_is_a_forgery_even_beside_a_quorum() {
    let test = TestLedger::with_events(1);
    let earlier = cosigned(test.checkpoint().note, 2, 60).to_string();
    test.append(drafts(1));
    let current = cosigned(test.checkpoint().note, 1, 60);
    let note: Note = format!("{current}{}\n", earlier.lines().last().unwrap()).parse().unwrap();
    let error = witnesses(&[1, 2], 1).check(&note).unwrap_err();
    assert!(matches!(error.fact(), Some(VerifyError::ForgedCosignature { witness }) if witness == "w2"));
}
