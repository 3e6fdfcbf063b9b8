//! Holds a log against what an auditor has from elsewhere: the founder's key, a checkpoint, and witnesses' keys.

use std::time::{Duration, UNIX_EPOCH};

use ledger_schema::{Checkpoint, Note, NoteError, PublicKey, VerifierKey, WitnessKey, merkle::TreeHead};

use super::{Audit, Checks};
use crate::{
    base::{
        error::{Error, Result},
        text::{count, some_of},
    },
    store::ledger::{Keyring, SignedCheckpoint},
};

/// At least `quorum` of these must have cosigned the checkpoint.
#[derive(Clone, Default)]
pub struct Witnesses {
    pub keys: Vec<WitnessKey>,
    pub quorum: usize,
}

/// `had_head` says whether the log once had a head that is no larger than its own.
pub fn check(
    audit: &mut Audit,
    keyring: &Keyring,
    checks: &Checks,
    had_head: impl Fn(&TreeHead) -> Result<bool>,
) -> Result<()> {
    match checks.trust.map(|key| check_trust(keyring, key)) {
        Some(Ok(())) => audit.checked.push("the founder's key, against the one you trust".into()),
        Some(Err(error)) => audit.problem(Some(0), error),
        None => audit
            .unchecked
            .push("who signed: the ledger was only checked against itself; pass --trust KEY".into()),
    }
    match &checks.since {
        Some(kept) => check_since(audit, keyring, kept, had_head)?,
        None => audit.unchecked.push(
            "a rollback of the whole ledger to an earlier state; keep what `stagelog checkpoint` prints, and pass it as --since".into(),
        ),
    }
    match audit.checkpoint.as_ref().and_then(|claim| checks.witnesses.check(&claim.note).transpose()) {
        Some(Ok(what)) => audit.checked.push(what),
        Some(Err(error)) => audit.problem(None, error),
        None => {}
    }
    Ok(())
}

pub fn check_trust(keyring: &Keyring, key: PublicKey) -> Result<()> {
    let founder = keyring.rules.founder();
    if key == founder.key() {
        return Ok(());
    }
    let error = Error::damaged(format!("event 0 is signed by {founder}, which is not the key you trust"));
    Err(error.old_hint(match keyring.member(key.id()) {
        // Anyone can add another's public key to a ledger of their own.
        Some(_) => "yours was admitted later, which proves nothing; ask its holder for the founder's, also after a rotation",
        None => "confirm the key with its owner; if yours is right, this is not their ledger",
    }))
}

fn check_since(
    audit: &mut Audit,
    keyring: &Keyring,
    kept: &SignedCheckpoint,
    had_head: impl Fn(&TreeHead) -> Result<bool>,
) -> Result<()> {
    const EVIDENCE: &str = "keep both checkpoints as evidence";
    let (size, events) = (count(kept.head.size, "event"), audit.events);
    let origin = keyring.rules.founder().name();
    let is_ours = Checkpoint::claimed(&kept.note).is_ok_and(|checkpoint| checkpoint.origin == origin);
    let signed_by = |key| VerifierKey::new(origin, key).is_ok_and(|key| kept.note.verify(&key).is_ok());
    // A log that was rolled back or forked may lack the event that admitted the signer.
    let is_plausible = keyring.members().iter().any(|member| signed_by(member.key))
        || (is_ours && Checkpoint::claimed_key_event(&kept.note) > 0);

    let is_extended = kept.head.size <= events && had_head(&kept.head)?;
    // Events that their own checkpoint does not sign are damage, which is reported. They are no evidence against its signer.
    let may_follow = audit
        .checkpoint
        .as_ref()
        .map(|claim| claim.head)
        .filter(|head| head.size > kept.head.size || *head == kept.head);
    let is_damaged = !is_extended
        && may_follow.map(|head| Ok::<_, Error>(head.size > events || !had_head(&head)?)).transpose()?
            == Some(true);
    match keyring.rules.open_checkpoint(&keyring.store, &kept.note)? {
        _ if is_damaged => {
            audit.problem(None, Error::damaged("these events cannot be held against your checkpoint"))
        }
        Ok(_) if is_extended => audit.checked.push(format!("that the log extends your checkpoint of {size}")),
        Err(error) if is_extended || !is_plausible => {
            let error = Error::damaged(format!("your checkpoint is not one of this ledger: {error}"));
            audit.problem(
                None,
                error.old_hint("check that it is the right file; if so, the ledger was replaced"),
            );
        }
        _ if kept.head.size > events => {
            let message = format!("the ledger was rolled back: it had {size}, and has {events}");
            audit.problem(Some(events), Error::damaged(message).old_hint(EVIDENCE));
            audit.conflicts = true;
        }
        _ => {
            let message = format!("the ledger has forked: its first {size} are not those of your checkpoint");
            audit.problem(None, Error::damaged(message).old_hint(EVIDENCE));
            audit.conflicts = true;
        }
    }
    Ok(())
}

impl Witnesses {
    /// Says what was checked, unless no witness was asked for.
    pub fn check(&self, note: &Note) -> Result<Option<String>> {
        let mut cosigned = Vec::new();
        for witness in &self.keys {
            match note.cosigned_at(witness) {
                Ok(time) => {
                    let time = UNIX_EPOCH + Duration::from_secs(time.min(253_402_300_799));
                    cosigned.push(format!(
                        "{} at {}",
                        witness.name(),
                        humantime::format_rfc3339_seconds(time)
                    ));
                }
                Err(NoteError::Unsigned) => {}
                Err(_) => {
                    return Err(Error::damaged(format!("the cosignature of {} is forged", witness.name())));
                }
            }
        }
        if cosigned.len() < self.quorum {
            let message = format!(
                "{} of your witnesses cosigned the checkpoint, and {} must",
                cosigned.len(),
                self.quorum
            );
            return Err(Error::damaged(message)
                .old_hint("its owner gets cosignatures with `stagelog export --witness`"));
        }
        Ok((!self.keys.is_empty()).then(|| format!("the cosignatures of {}", some_of(&cosigned, 10))))
    }
}
