//! Checkpoints, as c2sp.org/tlog-checkpoint specifies them.

use base64::{Engine as _, prelude::BASE64_STANDARD};

use crate::{
    Note, NoteError, PrivateKey, VerifierKey,
    merkle::{NodeHash, TreeHead},
};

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

    /// Returns the checkpoint as a note with no signature. `last_key_event` is the index of the last event that changed the keys, or 0.
    pub fn note(&self, last_key_event: u64) -> Result<Note, NoteError> {
        let root = BASE64_STANDARD.encode(self.head.root.as_bytes());
        let keys = if last_key_event > 0 { format!("{KEYS_LINE}{last_key_event}\n") } else { String::new() };
        Note::new(&format!("{}\n{}\n{root}\n{keys}", self.origin, self.head.size))
    }

    /// Reads the checkpoint in `note`, if `key` signed it for the log that the key is named after.
    pub fn open(note: &Note, key: &VerifierKey) -> Result<Self, NoteError> {
        note.verify(key)?;
        let checkpoint = Self::claimed(note)?;
        if checkpoint.origin != key.name() {
            return Err(NoteError::Malformed("its origin is not its key's name"));
        }
        Ok(checkpoint)
    }

    /// Returns the index of the last event that changed the keys, as `note` claims it, or 0. No signature is checked.
    pub fn claimed_key_event(note: &Note) -> u64 {
        // The origin, the size and the root come first. Any further lines are extensions.
        for line in note.text().lines().skip(3) {
            if let Some(index) = line.strip_prefix(KEYS_LINE)
                && let Ok(index) = index.parse()
            {
                return index;
            }
        }
        0
    }

    /// Reads the checkpoint in `note`, and checks no signature. A verifier needs the size first, because that decides
    /// which keys may sign the checkpoint.
    pub fn claimed(note: &Note) -> Result<Self, NoteError> {
        let lines: Vec<&str> = note.text().split_terminator('\n').collect();
        if lines.len() < 3 || lines.contains(&"") {
            return Err(NoteError::Malformed("it needs an origin, a size and a root, and no empty line"));
        }
        let size =
            parse_size(lines[1]).ok_or(NoteError::Malformed("its size is not a plain decimal number"))?;
        let root = parse_root(lines[2]).ok_or(NoteError::Malformed("its root is not 32 bytes in base64"))?;
        Ok(Self { origin: lines[0].to_owned(), head: TreeHead { size, root } })
    }
}

/// Reads a size. Rust would also take `+1` and `01`, which would give one checkpoint several spellings.
fn parse_size(text: &str) -> Option<u64> {
    let size: u64 = text.parse().ok()?;
    if size.to_string() == text { Some(size) } else { None }
}

fn parse_root(text: &str) -> Option<NodeHash> {
    let bytes = BASE64_STANDARD.decode(text).ok()?;
    let bytes: [u8; 32] = bytes.try_into().ok()?;
    Some(bytes.into())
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

    #[test]
    fn the_last_key_event_has_a_line_only_once_there_is_one() {
        let checkpoint = Checkpoint { origin: "lab".into(), head: Tree::default().head() };
        assert_eq!(checkpoint.note(0).unwrap().text().lines().count(), 3);
        for index in [0, 1, 42] {
            assert_eq!(Checkpoint::claimed_key_event(&checkpoint.note(index).unwrap()), index);
        }
    }
}
