//! Holds a log against what an auditor has from elsewhere: the founder's key, a checkpoint, and witnesses' keys.

use std::time::{Duration, UNIX_EPOCH};

use ledger_schema::{Checkpoint, Note, NoteError, PublicKey, VerifierKey, WitnessKey, merkle::TreeHead};

use super::{Audit, Checks, error::VerifyError};
use crate::{
    base::{
        error::Result,
        text::{count, some_of},
    },
    store::ledger::{Keyring, SignedCheckpoint},
};

/// The last second of the year 9999. A later time cannot be written in RFC 3339.
const LATEST_UNIX_SECONDS: u64 = 253_402_300_799;

/// The witnesses that an auditor knows. At least `quorum` of them must have cosigned the checkpoint.
#[derive(Clone, Default)]
pub struct Witnesses {
    pub keys: Vec<WitnessKey>,
    pub quorum: usize,
}

/// Checks each anchor that `checks` has, and notes in `audit` what came of it. `audit` must have its number of events
/// and its checkpoint. `had_head` says whether the log once had a head that is no larger than its own.
pub fn check(
    audit: &mut Audit,
    keyring: &Keyring,
    checks: &Checks,
    had_head: impl Fn(&TreeHead) -> Result<bool>,
) -> Result<()> {
    match checks.trust {
        Some(key) => match check_trust(keyring, key) {
            Ok(()) => audit.checked.push("the founder's key, against the one you trust".into()),
            Err(error) => audit.problem(Some(0), error),
        },
        None => audit
            .unchecked
            .push("who signed: the ledger was only checked against itself; pass --trust KEY".into()),
    }
    match &checks.since {
        Some(kept) => check_since(audit, keyring, kept, had_head)?,
        None if checks.keeps_checkpoint => audit.unchecked.push(
            "a rollback of the whole ledger to an earlier state; the next audit checks that against this one".into(),
        ),
        None => audit.unchecked.push(
            "a rollback of the whole ledger to an earlier state; keep what `stagelog checkpoint` prints, and pass it as --since".into(),
        ),
    }
    // An audit with no checkpoint has failed already, and has nothing that a witness could have cosigned.
    if let Some(checkpoint) = &audit.checkpoint {
        match checks.witnesses.check(&checkpoint.note) {
            Ok(Some(checked)) => audit.checked.push(checked),
            Ok(None) => {}
            Err(error) => audit.problem(None, error),
        }
    }
    Ok(())
}

/// Refuses a ledger that `key` did not found. That `key` is a member proves nothing, because anyone can add another's
/// public key to a ledger of their own.
pub fn check_trust(keyring: &Keyring, key: PublicKey) -> Result<()> {
    let founder = keyring.rules.founder();
    if key == founder.key() {
        return Ok(());
    }
    let is_member = keyring.member(key.id()).is_some();
    Err(VerifyError::UntrustedFounder { founder: Box::new(founder.clone()), is_member }.into())
}

/// Checks that the log extends the checkpoint that the auditor has `kept`.
fn check_since(
    audit: &mut Audit,
    keyring: &Keyring,
    kept: &SignedCheckpoint,
    had_head: impl Fn(&TreeHead) -> Result<bool>,
) -> Result<()> {
    let events = audit.events;
    let log_has_had = |head: &TreeHead| -> Result<bool> { Ok(head.size <= events && had_head(head)?) };
    let is_extended = log_has_had(&kept.head)?;

    // The log's own checkpoint may well follow the kept one, while its events are not those that it signs. That is
    // damage, which is reported already. It is no evidence against the signer.
    if !is_extended
        && let Some(own) = &audit.checkpoint
        && (own.head.size > kept.head.size || own.head == kept.head)
        && !log_has_had(&own.head)?
    {
        audit.problem(None, VerifyError::Incomparable.into());
        return Ok(());
    }

    // A log that was rolled back or forked may lack the key events that make the kept checkpoint valid. So an
    // invalid one is called a stranger's only if the log has those events, or if nothing speaks for it.
    if let Err(cause) = keyring.rules.open_checkpoint(&keyring.store, &kept.note)?
        && (is_extended || !may_be_of_this_ledger(kept, keyring))
    {
        audit.problem(None, VerifyError::ForeignCheckpoint { cause }.into());
        return Ok(());
    }

    if is_extended {
        audit
            .checked
            .push(format!("that the log extends your checkpoint of {}", count(kept.head.size, "event")));
        return Ok(());
    }
    audit.conflicts = true;
    if kept.head.size > events {
        audit.problem(Some(events), VerifyError::RolledBack { had: kept.head.size, has: events }.into());
    } else {
        audit.problem(None, VerifyError::Forked { size: kept.head.size }.into());
    }
    Ok(())
}

/// Returns whether a member signed `kept`, or whether it has this ledger's origin and names a key event that may
/// have admitted its signer.
fn may_be_of_this_ledger(kept: &SignedCheckpoint, keyring: &Keyring) -> bool {
    let origin = keyring.rules.founder().name();
    for member in keyring.members() {
        if let Ok(key) = VerifierKey::new(origin, member.key)
            && kept.note.verify(&key).is_ok()
        {
            return true;
        }
    }
    let has_origin = Checkpoint::claimed(&kept.note).is_ok_and(|checkpoint| checkpoint.origin == origin);
    has_origin && Checkpoint::claimed_key_event(&kept.note) > 0
}

impl Witnesses {
    /// Checks the cosignatures of a checkpoint. Returns what was checked, in words, unless no witness was asked for.
    pub fn check(&self, note: &Note) -> Result<Option<String>> {
        let mut cosigned = Vec::new();
        for witness in &self.keys {
            match note.cosigned_at(witness) {
                Ok(seconds) => {
                    let time = UNIX_EPOCH + Duration::from_secs(seconds.min(LATEST_UNIX_SECONDS));
                    cosigned.push(format!(
                        "{} at {}",
                        witness.name(),
                        humantime::format_rfc3339_seconds(time)
                    ));
                }
                Err(NoteError::Unsigned) => {}
                // A forgery fails the audit even if the other witnesses make a quorum.
                Err(_) => {
                    return Err(VerifyError::ForgedCosignature { witness: witness.name().to_owned() }.into());
                }
            }
        }
        if cosigned.len() < self.quorum {
            return Err(VerifyError::NoQuorum { cosigned: cosigned.len(), quorum: self.quorum }.into());
        }
        if self.keys.is_empty() {
            return Ok(None);
        }
        Ok(Some(format!("the cosignatures of {}", some_of(&cosigned, 10))))
    }
}
