//! An entry: one event and its signature, on one line.
//!
//! Invariant: an entry keeps the bytes it was read from. Digests and signatures are computed over
//! those, never over a second serialisation, which a later release might spell differently.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use rand_chacha::{ChaCha20Rng, rand_core::SeedableRng as _};
use serde::Deserialize;

use crate::{Digest, Event, FORMAT_VERSION, KeyId, PublicKey, canonical, dsse, merkle::LeafHash};

/// The longest entry, without its newline. C2SP tiles give lengths in 16 bits.
pub const MAX_ENTRY_BYTES: usize = 65_535;

const OPENING: &str = r#"{"event":"#;
const BEFORE_KEYID: &str = r#","keyid":""#;
const BEFORE_SIGNATURE: &str = r#"","sig":""#;
const CLOSING: &str = r#""}"#;
const KEYID_DIGITS: usize = 64;
const SIGNATURE_BASE64_BYTES: usize = 88;

/// What follows the event in an entry. It always has this length, so an entry can be split without parsing it.
const TRAILER_BYTES: usize =
    BEFORE_KEYID.len() + KEYID_DIGITS + BEFORE_SIGNATURE.len() + SIGNATURE_BASE64_BYTES + CLOSING.len();

/// The longest event that fits into an entry.
pub(crate) const MAX_EVENT_BYTES: usize = MAX_ENTRY_BYTES - OPENING.len() - TRAILER_BYTES;

/// A well-formed entry. Whether its signature holds is a separate question.
#[derive(Clone, Debug)]
pub struct Entry {
    line: String,
    event: Event,
    signature: [u8; 64],
}

/// Why a line is not an entry.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EntryError {
    /// It is longer than [`MAX_ENTRY_BYTES`].
    #[error("it is longer than {MAX_ENTRY_BYTES} bytes")]
    TooLong,
    /// It is not `{"event":…,"keyid":…,"sig":…}` in canonical JSON.
    #[error("it is not an event with a key id and a signature, in canonical JSON")]
    NotCanonical,
    /// The event lacks a field, or has one of the wrong type.
    #[error("its event is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
    /// The key ids inside and outside the event differ.
    #[error("it names two different keys")]
    TwoKeys,
    /// It was written in another format version.
    #[error("it has format version {0}, and this build reads version {FORMAT_VERSION}")]
    Version(u32),
}

impl Entry {
    /// Reads one line, without its newline.
    pub fn parse(line: &[u8]) -> Result<Self, EntryError> {
        if line.len() > MAX_ENTRY_BYTES {
            return Err(EntryError::TooLong);
        }
        let line = str::from_utf8(line).map_err(|_| EntryError::NotCanonical)?;
        let (event, keyid, signature) = split(line).ok_or(EntryError::NotCanonical)?;
        let event = parse_event(event)?;
        if event.keyid != keyid {
            return Err(EntryError::TwoKeys);
        }
        Ok(Self { line: line.to_owned(), event, signature })
    }

    pub(crate) fn assemble(text: &str, event: Event, signature: [u8; 64]) -> Self {
        let keyid = event.keyid;
        let encoded = BASE64_STANDARD.encode(signature);
        let line = format!("{OPENING}{text}{BEFORE_KEYID}{keyid}{BEFORE_SIGNATURE}{encoded}{CLOSING}");
        Self { line, event, signature }
    }

    /// The entry's exact text, without a newline.
    pub fn line(&self) -> &str {
        &self.line
    }

    /// The event that it holds.
    pub fn event(&self) -> &Event {
        &self.event
    }

    /// The SHA-256 of the event's exact bytes: the `prev` of the next event in its chain.
    pub fn event_digest(&self) -> Digest {
        Digest::of(self.event_bytes())
    }

    /// The entry's leaf in the Merkle tree.
    pub fn leaf(&self) -> LeafHash {
        LeafHash::of(self.line.as_bytes())
    }

    /// Whether `key` signed the event, by the rule of audits (ZIP-215).
    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        key.verifies(&self.signed_bytes(), &self.signature)
    }

    /// Whether `key` signed the event, by the stricter rule for letting it into a log.
    pub fn is_strictly_signed_by(&self, key: &PublicKey) -> bool {
        key.verifies_strictly(&self.signed_bytes(), &self.signature)
    }

    fn event_bytes(&self) -> &[u8] {
        &self.line.as_bytes()[OPENING.len()..self.line.len() - TRAILER_BYTES]
    }

    fn signed_bytes(&self) -> Vec<u8> {
        dsse::pae(dsse::EVENT_PAYLOAD_TYPE, self.event_bytes())
    }
}

/// Splits a line into the event's text, the key id and the signature. Returns `None` unless all of it is canonical.
fn split(line: &str) -> Option<(&str, KeyId, [u8; 64])> {
    let rest = line.strip_prefix(OPENING)?;
    let event_length = rest.len().checked_sub(TRAILER_BYTES)?;
    let (event, trailer) = rest.split_at_checked(event_length)?;
    if !event.starts_with('{') || !canonical::is_canonical(event) {
        return None;
    }

    let trailer = trailer.strip_prefix(BEFORE_KEYID)?.strip_suffix(CLOSING)?;
    let (keyid, rest) = trailer.split_at_checked(KEYID_DIGITS)?;
    let keyid = keyid.parse().ok()?;
    let signature = BASE64_STANDARD.decode(rest.strip_prefix(BEFORE_SIGNATURE)?).ok()?;
    let signature = signature.try_into().ok()?;
    Some((event, keyid, signature))
}

fn parse_event(text: &str) -> Result<Event, EntryError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let event = serde_json::from_str::<Event>(text);
    let version = match &event {
        Ok(event) => event.version,
        // Another version may have other fields, and deserves a better answer than "malformed".
        Err(_) => serde_json::from_str::<Versioned>(text)?.version,
    };
    if version != FORMAT_VERSION {
        return Err(EntryError::Version(version));
    }
    Ok(event?)
}

/// Checks many signatures at once, several times faster than one by one, and returns the position
/// of the first entry that its key did not sign.
///
/// `seed` must be random and unknown to the signers, who could otherwise make errors cancel.
pub fn first_forgery(entries: &[(&Entry, PublicKey)], seed: [u8; 32]) -> Option<usize> {
    let mut batch = ed25519_zebra::batch::Verifier::new();
    for (entry, key) in entries {
        batch.queue(((*key.as_bytes()).into(), (&entry.signature).into(), &entry.signed_bytes()));
    }
    if batch.verify(ChaCha20Rng::from_seed(seed)).is_ok() {
        return None;
    }
    // A batch does not say which signature failed, so each is now checked alone.
    entries.iter().position(|(entry, key)| !entry.is_signed_by(key))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Chain, Draft, PrivateKey, merkle::Tree};

    fn entries(key: &PrivateKey, count: usize) -> Vec<Entry> {
        let mut chain = Chain::new([1; 16].into(), [2; 16].into(), [3; 16].into(), key.public().id());
        let time = "2026-01-02T03:04:05Z".parse().unwrap();
        let mut next = |n: usize| {
            let draft = Draft::asserted("x.counted", &format!(r#"{{"n": {n}}}"#)).unwrap();
            chain.link(draft, time, || Tree::default().head()).unwrap().sign(key)
        };
        (0..count).map(&mut next).collect()
    }

    #[test]
    fn no_flipped_bit_leaves_a_signed_entry() {
        let key = PrivateKey::from_seed([1; 32]);
        let line = entries(&key, 2).remove(1).line.into_bytes();
        assert!(Entry::parse(&line).unwrap().is_strictly_signed_by(&key.public()));
        for bit in 0..line.len() * 8 {
            let mut edited = line.clone();
            edited[bit / 8] ^= 1 << (bit % 8);
            let passes = Entry::parse(&edited).is_ok_and(|entry| entry.is_signed_by(&key.public()));
            assert!(!passes, "bit {bit}");
        }
    }

    #[test]
    fn a_batch_names_its_first_forgery() {
        let key = PrivateKey::from_seed([1; 32]);
        let mut entries = entries(&key, 20);
        let forgery = |entries: &[Entry]| {
            first_forgery(&entries.iter().map(|entry| (entry, key.public())).collect::<Vec<_>>(), [5; 32])
        };
        assert_eq!(forgery(&entries), None);
        for at in [17, 4] {
            entries[at].signature = entries[0].signature;
            assert_eq!(forgery(&entries), Some(at));
        }
    }

    #[test]
    fn another_version_is_told_from_damage() {
        let line = entries(&PrivateKey::from_seed([1; 32]), 1).remove(0).line;
        let newer = line.replace(r#""version":1"#, r#""version":2"#).replace(r#""seq":0,"#, "");
        assert!(matches!(Entry::parse(newer.as_bytes()), Err(EntryError::Version(2))));
    }

    #[test]
    fn both_rules_refuse_the_signature_of_another_key() {
        let entry = entries(&PrivateKey::from_seed([1; 32]), 1).remove(0);
        let other = PrivateKey::from_seed([2; 32]).public();
        assert!(!entry.is_signed_by(&other) && !entry.is_strictly_signed_by(&other));
    }

    #[test]
    fn the_longest_event_fills_an_entry_and_a_longer_line_is_refused() {
        let entry = entries(&PrivateKey::from_seed([1; 32]), 1).remove(0);
        let padded =
            |bytes: usize| entry.line.replace("x.counted", &format!("x.counted{}", "d".repeat(bytes)));
        let room = MAX_EVENT_BYTES - entry.event_bytes().len();
        assert_eq!(Entry::parse(padded(room).as_bytes()).unwrap().line().len(), MAX_ENTRY_BYTES);
        assert!(matches!(Entry::parse(padded(room + 1).as_bytes()), Err(EntryError::TooLong)));
    }

    #[test]
    fn an_event_that_is_not_canonical_is_refused() {
        let line = entries(&PrivateKey::from_seed([1; 32]), 1).remove(0).line;
        let spaced = line.replace(r#""seq":0"#, r#""seq": 0"#);
        assert!(matches!(Entry::parse(spaced.as_bytes()), Err(EntryError::NotCanonical)));
    }
}
