//! Signed notes, as c2sp.org/signed-note specifies them.

use std::{fmt, str::FromStr};

use base64::{Engine as _, prelude::BASE64_STANDARD};

use crate::{PrivateKey, VerifierKey, WitnessKey, key::is_key_name};

/// The specification asks for a limit, and for it to be at least 16.
const MAX_SIGNATURES: usize = 100;

/// A text and its signatures. Parsing checks none of them: the text is reached through
/// [`Note::verify`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    text: String,
    signatures: Vec<SignatureLine>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct SignatureLine {
    name: String,
    hash_and_signature: Vec<u8>,
}

impl SignatureLine {
    /// Whether the line says that it is by the key with this name and hash. That does not show that it is.
    fn claims(&self, name: &str, hash: [u8; 4]) -> bool {
        self.name == name && self.hash_and_signature.starts_with(&hash)
    }
}

/// Why a note, or the checkpoint in it, cannot be believed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoteError {
    /// The bytes are not in the format.
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
    /// None of the signatures is by the given key.
    #[error("it is not signed by the expected key")]
    Unsigned,
    /// A signature claims to be by the given key, and is not.
    #[error("it does not match its signature")]
    BadSignature,
}

impl Note {
    /// Starts a note with no signatures. `text` must be whole lines with no control characters.
    pub fn new(text: &str) -> Result<Self, NoteError> {
        if !text.ends_with('\n') || text.contains(|c: char| c < ' ' && c != '\n') {
            return Err(NoteError::Malformed("the text must be whole lines, with no control characters"));
        }
        Ok(Self { text: text.to_owned(), signatures: Vec::new() })
    }

    /// Adds the signature of `key`, under `name`.
    pub fn sign(mut self, name: &str, key: &PrivateKey) -> Result<Self, NoteError> {
        let named = VerifierKey::new(name, key.public())
            .map_err(|_| NoteError::Malformed("a key's name must have no spaces or `+`"))?;
        let hash_and_signature = [&named.hash()[..], &key.sign(self.text.as_bytes())].concat();
        self.signatures.push(SignatureLine { name: name.to_owned(), hash_and_signature });
        Ok(self)
    }

    /// Adds a witness's cosignature (c2sp.org/tlog-cosignature), made at `time` in seconds since 1970.
    pub fn cosign(mut self, name: &str, key: &PrivateKey, time: u64) -> Result<Self, NoteError> {
        let witness = WitnessKey::new(name, key.public())
            .map_err(|_| NoteError::Malformed("a key's name must have no spaces or `+`"))?;
        let signature = key.sign(self.cosigned_text(time).as_bytes());
        let hash_and_signature = [&witness.hash()[..], &time.to_be_bytes(), &signature].concat();
        self.signatures.push(SignatureLine { name: name.to_owned(), hash_and_signature });
        Ok(self)
    }

    /// Returns the time at which `witness` cosigned the note. Every line that claims to be by that witness must hold.
    pub fn cosigned_at(&self, witness: &WitnessKey) -> Result<u64, NoteError> {
        let mut last_time = None;
        for signed in self.lines_of(witness.name(), witness.hash()) {
            let (time, signature) = signed.split_first_chunk().ok_or(NoteError::BadSignature)?;
            let time = u64::from_be_bytes(*time);
            let signature = signature.try_into().map_err(|_| NoteError::BadSignature)?;
            if !witness.key().verifies(self.cosigned_text(time).as_bytes(), signature) {
                return Err(NoteError::BadSignature);
            }
            last_time = Some(time);
        }
        last_time.ok_or(NoteError::Unsigned)
    }

    /// Takes the cosignature of `witness` from the lines that it answered with, in place of an earlier one.
    pub fn with_cosignature(mut self, lines: &str, witness: &WitnessKey) -> Result<Self, NoteError> {
        let is_by_witness = |line: &SignatureLine| line.claims(witness.name(), witness.hash());
        self.signatures.retain(|line| !is_by_witness(line));
        if let Some(line) = lines.lines().filter_map(parse_signature).find(is_by_witness) {
            self.signatures.push(line);
        }
        self.cosigned_at(witness)?;
        Ok(self)
    }

    /// Returns the note without the signatures of any keys but these.
    pub fn only_by(mut self, keys: &[VerifierKey]) -> Self {
        self.signatures.retain(|line| keys.iter().any(|key| line.claims(key.name(), key.hash())));
        // One place stays free, for a cosignature.
        self.signatures.truncate(MAX_SIGNATURES - 1);
        self
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    fn cosigned_text(&self, time: u64) -> String {
        format!("cosignature/v1\ntime {time}\n{}", self.text)
    }

    /// Returns what follows the hash in each line that claims to be by the key with this name and hash.
    fn lines_of<'a>(&'a self, name: &'a str, hash: [u8; 4]) -> impl Iterator<Item = &'a [u8]> {
        let named = self.signatures.iter().filter(move |line| line.name == name);
        named.filter_map(move |line| line.hash_and_signature.strip_prefix(&hash))
    }

    /// Returns the text if `key` signed it. Signatures by other keys are ignored.
    pub fn verify(&self, key: &VerifierKey) -> Result<&str, NoteError> {
        let mut is_signed = false;
        for signature in self.lines_of(key.name(), key.hash()) {
            let signature = signature.try_into().map_err(|_| NoteError::BadSignature)?;
            if !key.key().verifies(self.text.as_bytes(), signature) {
                return Err(NoteError::BadSignature);
            }
            is_signed = true;
        }
        if is_signed { Ok(&self.text) } else { Err(NoteError::Unsigned) }
    }
}

impl FromStr for Note {
    type Err = NoteError;

    fn from_str(note: &str) -> Result<Self, NoteError> {
        let blank = note.rfind("\n\n").ok_or(NoteError::Malformed("no blank line ends the text"))?;
        let lines = note[blank + 2..].strip_suffix('\n');
        let lines = lines.ok_or(NoteError::Malformed("no whole signature line follows the text"))?;
        let signatures = lines.split('\n').map(parse_signature).collect::<Option<Vec<_>>>();
        let signatures = signatures.ok_or(NoteError::Malformed("a signature line is garbled"))?;
        if signatures.len() > MAX_SIGNATURES {
            return Err(NoteError::Malformed("there are too many signatures"));
        }
        Ok(Self { signatures, ..Self::new(&note[..=blank])? })
    }
}

fn parse_signature(line: &str) -> Option<SignatureLine> {
    let (name, encoded) = line.strip_prefix("— ")?.split_once(' ')?;
    let hash_and_signature = BASE64_STANDARD.decode(encoded).ok()?;
    // The key's hash takes four bytes, and some signature must follow it.
    if !is_key_name(name) || hash_and_signature.len() <= 4 {
        return None;
    }
    Some(SignatureLine { name: name.to_owned(), hash_and_signature })
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.text)?;
        for line in &self.signatures {
            writeln!(f, "— {} {}", line.name, BASE64_STANDARD.encode(&line.hash_and_signature))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u8) -> PrivateKey {
        PrivateKey::from_seed([number; 32])
    }

    fn witness(number: u8) -> WitnessKey {
        WitnessKey::new("w", key(number).public()).unwrap()
    }

    fn note(text: &str) -> Note {
        Note::new(text).unwrap().sign("log", &key(1)).unwrap()
    }

    /// Returns the line with which a witness would answer for this text.
    fn cosignature(text: &str, number: u8, time: u64) -> String {
        note(text).cosign("w", &key(number), time).unwrap().to_string().lines().last().unwrap().to_owned()
    }

    #[test]
    fn a_cosignature_counts_only_for_its_own_text_and_witness() {
        let cosigned = note("a\n").with_cosignature(&cosignature("a\n", 2, 77), &witness(2)).unwrap();
        assert_eq!(cosigned.cosigned_at(&witness(2)), Ok(77));
        assert_eq!(cosigned.cosigned_at(&witness(3)), Err(NoteError::Unsigned));
        assert_eq!(
            note("b\n").with_cosignature(&cosignature("a\n", 2, 77), &witness(2)),
            Err(NoteError::BadSignature)
        );
        assert_eq!(
            note("a\n").with_cosignature(&cosignature("a\n", 3, 77), &witness(2)),
            Err(NoteError::Unsigned)
        );
    }

    #[test]
    fn a_new_cosignature_replaces_that_of_the_same_witness_and_no_other() {
        let twice = note("a\n").cosign("w", &key(2), 5).unwrap().cosign("w", &key(3), 6).unwrap();
        let renewed = twice.with_cosignature(&cosignature("a\n", 2, 7), &witness(2)).unwrap();
        assert_eq!(renewed.signatures.len(), 3);
        assert_eq!(renewed.cosigned_at(&witness(2)), Ok(7));
        assert_eq!(renewed.cosigned_at(&witness(3)), Ok(6));

        let log_key = VerifierKey::new("log", key(1).public()).unwrap();
        assert_eq!(renewed.only_by(&[log_key]), note("a\n"));
    }

    #[test]
    fn a_note_has_at_most_100_signatures_and_keeps_room_for_a_cosignature() {
        let line = note("a\n").to_string().replace("a\n\n", "");
        let with = |count| format!("a\n\n{}", line.repeat(count)).parse::<Note>();
        assert!(with(MAX_SIGNATURES + 1).is_err());

        let log_key = VerifierKey::new("log", key(1).public()).unwrap();
        assert_eq!(with(MAX_SIGNATURES).unwrap().only_by(&[log_key]).signatures.len(), MAX_SIGNATURES - 1);
    }

    #[test]
    fn a_malformed_text_or_signature_line_is_refused() {
        assert!(Note::new("with spaces\n").is_ok());
        for text in ["no newline", "a\ttab\n"] {
            assert!(Note::new(text).is_err(), "{text:?}");
        }
        // The first has a hash and no signature, and the second a name that no key can have.
        for line in ["— log AAAAAA==", "— a+b AAAAAAAA"] {
            assert!(format!("a\n\n{line}\n").parse::<Note>().is_err(), "{line}");
        }
    }
}
