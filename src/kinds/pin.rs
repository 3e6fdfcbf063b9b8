//! Holds files against digests. A pin is a SHA-256 in a stage's settings, which some data must have.

use std::path::Path;

use ledger_schema::{Artifact, Digest, StagePath};

use crate::base::{
    error::{ErrorKind, Fact, Result},
    hashing,
};

/// Some data has another digest than the one that it is pinned to.
#[derive(Debug, thiserror::Error)]
#[error("{path} has the SHA-256 {found}, but is pinned to {pin}")]
pub struct PinMismatch {
    path: StagePath,
    found: Digest,
    pin: Digest,
}

impl Fact for PinMismatch {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Reads a pin. Publishers write digests in either case, and some with a prefix.
pub fn parse_pin(text: &str) -> Result<Digest> {
    let lowercase = text.trim().to_lowercase();
    Ok(lowercase.trim_start_matches("sha256:").parse()?)
}

/// Refuses an input that has a pin and another digest.
pub fn check_pin(pin: Option<&str>, input: &Artifact) -> Result<()> {
    let Some(pin) = pin else { return Ok(()) };
    let pin = parse_pin(pin)?;
    if pin != input.digest {
        return Err(PinMismatch { path: input.path.clone(), found: input.digest, pin }.into());
    }
    Ok(())
}

/// Hashes the file at `place`. Returns `None` if no regular file is there.
pub fn digest_at(place: &Path) -> Result<Option<Digest>> {
    if !place.is_file() {
        return Ok(None);
    }
    Ok(Some(hashing::hash_file(place)?.digest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_may_have_capitals_a_prefix_and_spaces_around_it() {
        let digest = Digest::of("data");
        let published = format!(" SHA256:{}\n", digest.to_string().to_uppercase());
        assert_eq!(parse_pin(&published).unwrap(), digest);
    }

    #[test]
    fn a_shortened_digest_is_no_pin() {
        assert!(parse_pin(&format!("{:.12}", Digest::of("data"))).is_err());
    }
}
