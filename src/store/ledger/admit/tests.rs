//! Offers a real ledger parcels that it must refuse, among ones that it must take.

use ledger_schema::{Draft, body::Role};
use stagelog_replay::rules::Violation;

use super::*;
use crate::{
    base::error::Error,
    store::ledger::{
        damage::{EventFault, LogDamage},
        error::SignerError,
        testing::{self, TestLedger, drafts},
    },
};

fn admit_with(
    test: &TestLedger,
    parcels: Vec<Vec<Entry>>,
    log_key: &PrivateKey,
) -> Result<Vec<Result<Receipt>>> {
    test.ledger.locked(|locked| {
        let checked = locked.with_signers(parcels)?.check();
        locked.admit(checked, &[log_key])
    })
}

fn admit(test: &TestLedger, parcels: Vec<Vec<Entry>>) -> Vec<Result<Receipt>> {
    admit_with(test, parcels, &test.founder).unwrap()
}

#[track_caller]
fn assert_receipt(receipt: &Result<Receipt>, indices: &[u64], appended: u64) {
    let receipt = receipt.as_ref().unwrap();
    assert_eq!(receipt.indices, indices);
    assert_eq!(receipt.appended, appended);
}

/// Offers one parcel, checks that the ledger is as it was, and returns the refusal.
#[track_caller]
fn refusal(test: &TestLedger, parcel: Vec<Entry>) -> Error {
    let lines = test.lines();
    let head = test.checkpoint().head;
    let refusal = admit(test, vec![parcel]).remove(0).err().expect("it was admitted");
    assert_eq!(test.lines(), lines);
    assert_eq!(test.checkpoint().head, head);
    refusal
}

#[track_caller]
fn violation(error: &Error) -> &Violation {
    match error.fact() {
        Some(LogDamage::BadEvent { fault: EventFault::BrokenRule { violation }, .. }) => violation,
        _ => panic!("no rule was broken: {error}"),
    }
}

#[test]
fn new_parcels_are_appended_in_order_under_a_checkpoint() {
    let test = TestLedger::with_events(3);
    let operator = test.add_key(1, &[Role::Operator]);
    let first = test.sign(&operator, drafts(3));
    let second = test.sign(&test.founder, drafts(2));

    let receipts = admit(&test, vec![first.clone(), Vec::new(), second.clone()]);
    assert_receipt(&receipts[0], &[4, 5, 6], 3);
    assert_receipt(&receipts[1], &[], 0);
    assert_receipt(&receipts[2], &[7, 8], 2);
    let offered: Vec<_> = first.iter().chain(&second).map(Entry::line).collect();
    assert_eq!(test.lines()[4..], offered);
    assert_eq!(test.checkpoint().head, testing::tree_of(&test.lines()).head());
}

#[test]
fn one_changed_entry_keeps_its_whole_parcel_out() {
    let test = TestLedger::with_events(1);
    let mut parcel = test.sign(&test.founder, drafts(3));
    parcel[2] = testing::tampered(&parcel[2]);
    let error = refusal(&test, parcel);
    assert!(matches!(error.fact(), Some(AdmissionError::BadSignature { signer }) if signer == "founder"));
}

#[test]
fn an_entry_must_be_signed_by_the_key_that_it_names() {
    let test = TestLedger::with_events(1);
    let operator = test.add_key(1, &[Role::Operator]);
    let own = test.sign(&operator, drafts(1)).remove(0);
    let posing =
        own.line().replace(&operator.public().id().to_string(), &test.founder.public().id().to_string());
    assert_ne!(posing, own.line());
    let error = refusal(&test, vec![Entry::parse(posing.as_bytes()).unwrap()]);
    assert!(matches!(error.fact(), Some(AdmissionError::BadSignature { .. })));
}

#[test]
fn a_signer_must_be_admitted_have_the_role_and_not_be_revoked() {
    let test = TestLedger::with_events(1);
    let stranger = testing::key(9);
    let error = refusal(&test, test.sign(&stranger, drafts(1)));
    assert!(
        matches!(error.fact(), Some(AdmissionError::UnknownSigner { key }) if *key == stranger.public().id())
    );

    let log_key = test.add_key(1, &[Role::Log]);
    assert!(matches!(violation(&refusal(&test, test.sign(&log_key, drafts(1)))), Violation::LacksRole(..)));

    // What counts is where an entry would stand, and not when it was signed.
    let operator = test.add_key(2, &[Role::Operator]);
    let signed_in_time = test.sign(&operator, drafts(1));
    test.revoke_key(&operator);
    assert!(matches!(violation(&refusal(&test, signed_in_time)), Violation::Ended(_, 3)));
}

#[test]
fn a_chain_cannot_be_reordered_or_thinned_out() {
    let test = TestLedger::with_events(1);
    let chain = test.sign(&test.founder, drafts(3));
    for order in [&[1, 0, 2][..], &[0, 2], &[1, 2]] {
        let parcel = order.iter().map(|&position| chain[position].clone()).collect();
        assert!(matches!(violation(&refusal(&test, parcel)), Violation::OutOfSequence { .. }), "{order:?}");
    }
    // The refusals have left nothing behind that would stand in the way.
    assert_receipt(&admit(&test, vec![chain])[0], &[1, 2, 3], 3);
}

#[test]
fn an_entry_of_another_ledger_or_another_history_is_refused() {
    let test = TestLedger::with_events(2);
    let other = TestLedger::with_events(2);
    let error = refusal(&test, other.sign(&test.founder, drafts(1)));
    assert!(matches!(violation(&error), Violation::OtherLedger(_)));

    let error = refusal(&test, test.sign_after(other.checkpoint().head, &test.founder, drafts(1)));
    assert!(matches!(violation(&error), Violation::UnknownCheckpoint(2)));
}

#[test]
fn an_entry_whose_detached_body_is_not_stored_is_refused() {
    let test = TestLedger::with_events(1);
    let mut draft = Draft::asserted("x.long", &format!("{:?}", "a".repeat(70_000))).unwrap();
    let body = draft.detach().unwrap();
    let parcel = test.sign(&test.founder, vec![draft]);
    assert!(matches!(violation(&refusal(&test, parcel.clone())), Violation::LostBody(_)));
    test.store(&body);
    assert_receipt(&admit(&test, vec![parcel])[0], &[1], 1);
}

#[test]
fn an_entry_that_is_sent_again_keeps_its_index() {
    let test = TestLedger::with_events(2);
    let chain = test.sign(&test.founder, drafts(5));
    admit(&test, vec![chain[..2].to_vec()]);
    test.append(drafts(1));

    assert_receipt(&admit(&test, vec![chain[..2].to_vec()])[0], &[2, 3], 0);
    assert_receipt(&admit(&test, vec![chain.clone()])[0], &[2, 3, 5, 6, 7], 3);
    assert_eq!(test.lines().len(), 8);
}

#[test]
fn a_repeat_within_a_parcel_or_a_group_is_appended_once() {
    let test = TestLedger::with_events(2);
    let chain = test.sign(&test.founder, drafts(2));
    let stuttering = vec![chain[0].clone(), chain[0].clone(), chain[1].clone()];
    let receipts = admit(&test, vec![stuttering, chain]);
    assert_receipt(&receipts[0], &[2, 2, 3], 2);
    assert_receipt(&receipts[1], &[2, 3], 0);
    assert_eq!(test.lines().len(), 4);
}

#[test]
fn a_bad_parcel_does_not_keep_the_others_of_its_group_out() {
    let test = TestLedger::with_events(2);
    let good = || test.sign(&test.founder, drafts(2));
    let forged = || vec![testing::tampered(&good()[0])];
    let headless = good()[1..].to_vec();

    let receipts = admit(&test, vec![good(), forged(), good()]);
    assert_receipt(&receipts[0], &[2, 3], 2);
    assert!(receipts[1].is_err());
    assert_receipt(&receipts[2], &[4, 5], 2);

    let receipts = admit(&test, vec![good(), headless, forged(), good()]);
    assert_receipt(&receipts[0], &[6, 7], 2);
    assert!(receipts[1].is_err() && receipts[2].is_err());
    assert_receipt(&receipts[3], &[8, 9], 2);
    assert_eq!(test.checkpoint().head.size, 10);
}

#[test]
fn without_a_log_key_nothing_reaches_the_journal() {
    let test = TestLedger::with_events(1);
    let receipts = admit_with(&test, vec![test.sign(&test.founder, drafts(1))], &testing::key(9)).unwrap();
    assert!(matches!(receipts[0].as_ref().err().unwrap().fact(), Some(SignerError::NoLogKey)));
    assert_eq!(test.lines().len(), 1);
}

#[test]
fn a_write_that_fails_is_an_error_and_no_refusal() {
    let test = TestLedger::with_events(1);
    let parcel = test.sign(&test.founder, drafts(1));
    let admitted = test.ledger.locked(|locked| {
        let checked = locked.with_signers(vec![parcel])?.check();
        std::fs::remove_dir_all(test.ledger.journal().folder()).unwrap();
        locked.admit(checked, &[&test.founder])
    });
    assert!(admitted.is_err());
    assert_eq!(test.checkpoint().head.size, 1);
}
