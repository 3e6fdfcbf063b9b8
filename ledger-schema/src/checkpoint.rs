//! Checkpoints, as c2sp.org/tlog-checkpoint specifies them.

use base64::{Engine as _, prelude::BASE64_STANDARD};

use crate::{Note, NoteError, PrivateKey, VerifierKey, merkle::TreeHead};

const KEYS_LINE: &str = "keys ";

/// A log's claim that its first events have a certain Merkle root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    /// The log's name.
    pub origin: String,
    /// How many events the claim covers, and their root.
    pub head: TreeHead,
}

impl Checkpoint {
    /// Signs the checkpoint, with the origin as the key's name.
    pub fn sign(&self, key: &PrivateKey) -> Result<Note, NoteError> {
        self.note(0)?.sign(&self.origin, key)
    }

    /// The unsigned note. `last_key_event` is the index of the last event that changed the keys, or 0.
    pub fn note(&self, last_key_event: u64) -> Result<Note, NoteError> {
        let root = BASE64_STANDARD.encode(self.head.root.as_bytes());
        let keys = if last_key_event > 0 { format!("{KEYS_LINE}{last_key_event}\n") } else { String::new() };
        Note::new(&format!("{}\n{}\n{root}\n{keys}", self.origin, self.head.size))
    }

    /// Reads the checkpoint in `note`, if `key` signed it for the log that the key is named after.
    pub fn open(note: &Note, key: &VerifierKey) -> Result<Self, NoteError> {
        let checkpoint = note.verify(key).and_then(|_| Self::claimed(note))?;
        if checkpoint.origin != key.name() {
            return Err(NoteError::Malformed("its origin is not its key's name"));
        }
        Ok(checkpoint)
    }

    /// What `note` says is the last event that changed the keys. No signature is checked.
    pub fn claimed_key_event(note: &Note) -> u64 {
        let mut extensions = note.text().lines().skip(3);
        extensions.find_map(|line| line.strip_prefix(KEYS_LINE)?.parse().ok()).unwrap_or(0)
    }

    /// Reads the checkpoint in `note`, and checks no signature. Its size decides which keys may sign it.
    pub fn claimed(note: &Note) -> Result<Self, NoteError> {
        let lines: Vec<_> = note.text().split_terminator('\n').collect();
        let (&[origin, size, root, ..], false) = (lines.as_slice(), lines.contains(&"")) else {
            return Err(NoteError::Malformed("it needs an origin, a size and a root, and no empty line"));
        };
        let size = (size.parse().ok())
            .filter(|parsed: &u64| parsed.to_string() == size)
            .ok_or(NoteError::Malformed("its size is not a plain decimal number"))?;
        let root = (BASE64_STANDARD.decode(root).ok())
            .and_then(|bytes| <[u8; 32]>::try_from(bytes).ok())
            .ok_or(NoteError::Malformed("its root is not 32 bytes in base64"))?;
        Ok(Self { origin: origin.to_owned(), head: TreeHead { size, root: root.into() } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merkle::Tree;

    fn open(note: &str, key: &PrivateKey) -> Result<Checkpoint, NoteError> {
        Checkpoint::open(&note.parse()?, &VerifierKey::new("lab", key.public()).unwrap())
    }

    #[test]
    fn no_changed_byte_goes_unnoticed() {
        let key = PrivateKey::from_seed([1; 32]);
        let checkpoint = Checkpoint { origin: "lab".into(), head: Tree::default().head() };
        let note = checkpoint.sign(&key).unwrap().to_string();
        assert_eq!(open(&note, &key), Ok(checkpoint));
        assert_eq!(open(&note, &PrivateKey::from_seed([2; 32])), Err(NoteError::Unsigned));

        for at in 0..note.len() {
            let mut edited = note.clone().into_bytes();
            edited[at] ^= 1;
            assert!(open(&String::from_utf8_lossy(&edited), &key).is_err(), "byte {at}");
            assert!(open(&String::from_utf8_lossy(&note.as_bytes()[..at]), &key).is_err());
        }
    }

    #[test]
    fn a_signed_text_must_still_be_a_checkpoint() {
        let key = PrivateKey::from_seed([1; 32]);
        let root = BASE64_STANDARD.encode([0; 32]);
        for text in [
            format!("lab\n01\n{root}\n"),
            format!("lab\n+1\n{root}\n"),
            format!("other\n1\n{root}\n"),
            format!("lab\n1\n{root}\n\nextension\n"),
            "lab\n1\nAAAA\n".to_owned(),
            "lab\n1\n".to_owned(),
        ] {
            let note = Note::new(&text).unwrap().sign("lab", &key).unwrap().to_string();
            assert!(matches!(open(&note, &key), Err(NoteError::Malformed(_))), "{text}");
        }
    }
}
