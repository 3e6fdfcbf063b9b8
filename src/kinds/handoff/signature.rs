//! Checks a manifest's signature: the entry of its `handoff.frozen` event, exactly as the sender's log has it.

use std::path::Path;

use ledger_schema::{Body, Digest, Entry, Event, PublicKey, body::HandoffFrozen};

use super::{MANIFEST, manifest::Manifest};
use crate::base::{
    error::{Error, Result},
    os::files,
};

/// A manifest that a trusted key has signed.
pub struct Signed {
    pub event: Event,
    pub frozen: HandoffFrozen,
    pub manifest: Manifest,
}

impl Signed {
    /// Nothing of the manifest is read before its signature holds.
    pub fn open(folder: &Path, signature: &Path, trusted: Option<PublicKey>) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let bytes = files::read_data(&path);
        let bytes =
            bytes.map_err(|error| error.into_bad_input().old_hint("name the `out` of a handoff stage"))?;
        if !signature.exists() {
            return Err(Error::damaged(format!("the manifest has no signature at {}", signature.display()))
                .old_hint("copy it from beside the sender's folder, or name it with --signature"));
        }
        let (event, frozen) =
            read(&files::read_text(signature)?, trusted).map_err(|error| error.at(signature.display()))?;
        if Digest::of(&bytes) != frozen.manifest {
            return Err(Error::damaged(format!(
                "{} is not the manifest that {} signs",
                path.display(),
                signature.display()
            ))
            .old_hint("copy both from the sender again, unchanged"));
        }
        Ok(Self {
            event,
            frozen,
            manifest: Manifest::parse(&bytes).map_err(|error| error.at(path.display()))?,
        })
    }
}

fn read(text: &str, trusted: Option<PublicKey>) -> Result<(Event, HandoffFrozen)> {
    let not_one = |why: &dyn std::fmt::Display| {
        Error::damaged(format!("it is not the signature of a hand-off: {why}"))
            .old_hint("copy it from the sender again")
    };
    let entry = Entry::parse(text.trim().as_bytes()).map_err(|error| not_one(&error))?;
    let event = entry.event();
    let key = trusted.filter(|key| key.id() == event.keyid).ok_or_else(|| {
        Error::damaged(format!("it is signed by key {:.16}, which is not one that you trust", event.keyid))
            .old_hint("get the sender's `stagelog key show` by a way that you trust, and pass it as --trust")
    })?;
    if !entry.is_strictly_signed_by(&key) {
        return Err(not_one(&"it does not match its key"));
    }
    match Body::parse(&event.kind, event.body.get()).map_err(|error| not_one(&error))? {
        Some(Body::HandoffFrozen(frozen)) if !event.asserted => Ok((event.clone(), *frozen)),
        _ => Err(not_one(&"it is another event")),
    }
}
