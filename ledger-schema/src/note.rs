//! Signed notes, as c2sp.org/signed-note specifies them.

use std::{fmt, str::FromStr};

use base64::{Engine as _, prelude::BASE64_STANDARD};

use crate::{PrivateKey, VerifierKey, key::is_key_name};

/// The specification asks for a limit, and for it to be at least 16.
const MAX_SIGNATURES: usize = 100;

/// A text and its signatures. Parsing checks none of them: the text is reached through
/// [`Note::verify`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    text: String,
    signatures: Vec<Signature>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Signature {
    name: String,
    hash_and_signature: Vec<u8>,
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
        self.signatures.push(Signature { name: name.to_owned(), hash_and_signature });
        Ok(self)
    }

    /// Returns the text if `key` signed it. Signatures by other keys are ignored.
    pub fn verify(&self, key: &VerifierKey) -> Result<&str, NoteError> {
        let mut verified = Err(NoteError::Unsigned);
        for line in self.signatures.iter().filter(|line| line.name == key.name()) {
            let Some(signature) = line.hash_and_signature.strip_prefix(&key.hash()) else { continue };
            let signature = signature.try_into().map_err(|_| NoteError::BadSignature)?;
            if !key.key().verifies(self.text.as_bytes(), signature) {
                return Err(NoteError::BadSignature);
            }
            verified = Ok(self.text.as_str());
        }
        verified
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

fn parse_signature(line: &str) -> Option<Signature> {
    let (name, encoded) = line.strip_prefix("— ")?.split_once(' ')?;
    let hash_and_signature = BASE64_STANDARD.decode(encoded).ok()?;
    (is_key_name(name) && hash_and_signature.len() > 4)
        .then(|| Signature { name: name.to_owned(), hash_and_signature })
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.text)?;
        self.signatures.iter().try_for_each(|line| {
            writeln!(f, "— {} {}", line.name, BASE64_STANDARD.encode(&line.hash_and_signature))
        })
    }
}
