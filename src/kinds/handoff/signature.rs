//! Writes and checks a manifest's signature: the entry of its `handoff.frozen` event, exactly as the sender's log
//! has it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{Body, Digest, Entry, Event, PublicKey, StagePath, body::HandoffFrozen, canonical};

use super::{
    HandoffManifestError, HandoffSignatureError, MANIFEST, SIGNATURE_SUFFIX, manifest::HandoffManifest,
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice,
        os::files::{self, Durability},
    },
    stage::Context,
};

/// A signature must hold its whole event, and so only this many bytes of patterns.
const MOST_PATTERN_BYTES: usize = 50_000;

/// Returns the path of the signature for a stage's output.
pub(super) fn signature_path(output: &StagePath) -> Result<StagePath> {
    Ok(format!("{output}{SIGNATURE_SUFFIX}").parse()?)
}

/// Returns where the signature of the hand-off in `folder` is, unless it was moved.
pub fn signature_beside(folder: &Path) -> Result<PathBuf> {
    let named_folder = if folder.file_name().is_some() {
        // This drops a slash at the end.
        folder.components().collect()
    } else {
        // A path such as `.` does not show the folder's name.
        folder.canonicalize().doing("find", folder)?
    };
    let mut path = named_folder.into_os_string();
    path.push(SIGNATURE_SUFFIX);
    Ok(path.into())
}

/// Reports the hand-off, and puts the signed report beside it. A replay only reports it.
pub(super) fn sign(mut frozen: HandoffFrozen, context: &mut Context<'_>) -> Result<()> {
    let fitting = count_fitting_patterns(&frozen.patterns, &frozen.exclude);
    if let Some(count) = fitting {
        frozen.patterns.truncate(count);
        notice::warn(format_args!(
            "the signature has room for only {count} of the patterns, so the far side seeks no extra files by the others"
        ));
    }
    let Some(recording) = context.recording() else {
        context.emit(frozen);
        return Ok(());
    };

    context.publish()?;
    let place = context.locate(&signature_path(&frozen.path)?);
    // A file of that name which is no signature is the user's own.
    if let Ok(old) = fs::read(&place)
        && Entry::parse(old.trim_ascii()).is_err()
    {
        context.set_aside(&place)?;
    }
    let entry = recording.sign(frozen)?;
    files::replace(&place, format!("{}\n", entry.line()).as_bytes(), Durability::Synced)
}

/// Returns how many of `patterns` a signature has room for beside `exclude`, or `None` if there is room for all.
fn count_fitting_patterns(patterns: &[String], exclude: &[String]) -> Option<usize> {
    let mut bytes = canonical::to_string(&exclude).len();
    if bytes > MOST_PATTERN_BYTES {
        return Some(0);
    }
    for (count, pattern) in patterns.iter().enumerate() {
        // Each pattern takes one more byte, for its comma.
        bytes += canonical::to_string(pattern).len() + 1;
        if bytes > MOST_PATTERN_BYTES {
            return Some(count);
        }
    }
    None
}

/// Says whether the file at `place` is an entry with the body `frozen`. It does not check who signed it.
pub(super) fn holds_event(place: &Path, frozen: &HandoffFrozen) -> bool {
    let Ok(line) = fs::read(place) else { return false };
    let Ok(entry) = Entry::parse(line.trim_ascii()) else { return false };
    entry.event().body.get() == canonical::to_string(frozen)
}

/// Says whether a receiver who trusts one of `keys` would accept the signature at `place`.
pub(super) fn is_signed_by_any(place: &Path, keys: &[PublicKey]) -> bool {
    let Ok(text) = files::read_text(place) else { return false };
    keys.iter().any(|&key| verified_event(&text, Some(key)).is_ok())
}

/// A manifest that a trusted key has signed.
pub struct SignedHandoff {
    /// The sender's event, and its body.
    pub event: Event,
    pub frozen: HandoffFrozen,
    pub manifest: HandoffManifest,
}

impl SignedHandoff {
    /// Reads the manifest in `folder`. Nothing of it is parsed before its signature holds.
    pub fn open(folder: &Path, signature: &Path, trusted: Option<PublicKey>) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let bytes = files::read_data(&path).map_err(|source| HandoffManifestError::Unreadable { source })?;
        if !signature.exists() {
            return Err(HandoffSignatureError::Absent { signature: signature.to_owned() }.into());
        }

        let in_signature = |error: HandoffSignatureError| Error::from(error).at(signature.display());
        let event = verified_event(&files::read_text(signature)?, trusted).map_err(in_signature)?;
        let frozen = frozen_in(&event).map_err(in_signature)?;
        if Digest::of(&bytes) != frozen.manifest {
            return Err(HandoffSignatureError::OtherManifest {
                manifest: path,
                signature: signature.to_owned(),
            }
            .into());
        }
        let manifest = HandoffManifest::parse(&bytes).map_err(|error| error.at(path.display()))?;
        Ok(Self { event, frozen, manifest })
    }
}

/// Returns the event of a signature's text, if the trusted key has signed it.
fn verified_event(text: &str, trusted: Option<PublicKey>) -> Result<Event, HandoffSignatureError> {
    let entry = Entry::parse(text.trim().as_bytes())
        .map_err(|source| HandoffSignatureError::NotAnEntry { source })?;
    let event = entry.event();
    let key = match trusted {
        Some(key) if key.id() == event.keyid => key,
        _ => return Err(HandoffSignatureError::UntrustedKey { key: event.keyid }),
    };
    if !entry.is_strictly_signed_by(&key) {
        return Err(HandoffSignatureError::Forged);
    }
    Ok(event.clone())
}

fn frozen_in(event: &Event) -> Result<HandoffFrozen, HandoffSignatureError> {
    match Body::parse(&event.kind, event.body.get()) {
        // An asserted event is only someone's word, and shows no stage at work.
        Ok(Some(Body::HandoffFrozen(frozen))) if !event.asserted => Ok(*frozen),
        Ok(_) => Err(HandoffSignatureError::OtherEvent),
        Err(source) => Err(HandoffSignatureError::MalformedBody { source }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_lies_beside_the_folder_however_that_is_spelled() {
        assert_eq!(signature_beside(Path::new("runs/v1.2/")).unwrap(), Path::new("runs/v1.2.sig"));
    }

    #[test]
    fn patterns_and_excludes_share_the_room_in_a_signature() {
        let patterns = vec!["x".repeat(20_000); 3];
        assert_eq!(count_fitting_patterns(&patterns[..2], &[]), None);
        assert_eq!(count_fitting_patterns(&patterns, &[]), Some(2));
        assert_eq!(count_fitting_patterns(&patterns, &patterns[..1]), Some(1));
    }
}
