//! The file `checkpoint`: a signed note of the log's size and Merkle root.

use std::path::{Path, PathBuf};

use ledger_schema::{Checkpoint, Digest, Note, NoteError, PrivateKey, merkle::TreeHead};
use stagelog_replay::{Store, rules::Rules};

use super::{damage::LogDamage, error::LedgerError};
use crate::base::{
    error::{Doing as _, Error, Result},
    os::{files, files::Durability},
};

pub const FILE: &str = "checkpoint";
pub const LONGEST_NOTE_BYTES: u64 = 1 << 20;

/// A checkpoint whose signatures are yet to be checked. Which keys count depends on the events that it covers.
#[derive(Clone)]
pub struct SignedCheckpoint {
    pub note: Note,
    pub head: TreeHead,
}

impl SignedCheckpoint {
    pub fn parse(bytes: &[u8]) -> Result<Self, NoteError> {
        let note = String::from_utf8_lossy(bytes).parse()?;
        let head = Checkpoint::claimed(&note)?.head;
        Ok(Self { note, head })
    }

    /// Reads the checkpoint of the ledger in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let read = files::open_regular(&path).and_then(|file| files::read_up_to(file, LONGEST_NOTE_BYTES));
        let bytes = match files::if_present(read) {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return Err(LogDamage::MissingCheckpoint.into()),
            // With no error number, the disk works, and what stands there is too long or is no regular file.
            // That is as invalid as an empty checkpoint.
            Err(error) if error.raw_os_error().is_none() => Vec::new(),
            Err(error) => return Err(error).doing("read", &path),
        };
        Self::parse(&bytes).map_err(invalid)
    }

    /// Checks that a key with the role `log` signed this. `keys` must hold the key events that it covers.
    pub fn check(&self, rules: &Rules, keys: &impl Store) -> Result<TreeHead> {
        rules.open_checkpoint(keys, &self.note)?.map_err(invalid)
    }
}

/// Returns the error for a log's own checkpoint that is malformed or wrongly signed.
pub fn invalid(cause: NoteError) -> Error {
    LogDamage::InvalidCheckpoint { cause }.into()
}

/// Makes the checkpoint of `head`, with a signature by each of `keys`.
pub fn sign<'a>(
    origin: &str,
    head: TreeHead,
    last_key_event: u64,
    keys: impl IntoIterator<Item = &'a PrivateKey>,
) -> Result<Note> {
    let unsignable = |cause| LedgerError::UnsignableCheckpoint { cause };
    let checkpoint = Checkpoint { origin: origin.to_owned(), head };
    let mut note = checkpoint.note(last_key_event).map_err(unsignable)?;
    for key in keys {
        note = note.sign(origin, key).map_err(unsignable)?;
    }
    Ok(note)
}

/// Durably replaces the checkpoint of the ledger in `folder`.
pub fn write(folder: &Path, note: &Note) -> Result<()> {
    save(&folder.join(FILE), note)
}

fn save(path: &Path, note: &Note) -> Result<()> {
    files::replace(path, note.to_string().as_bytes(), Durability::Synced)
}

/// Durably keeps two checkpoints that conflict in a folder below `shelf`, and returns that folder.
pub fn keep_evidence(shelf: &Path, label: &str, known: Option<&Note>, refused: &Note) -> Result<PathBuf> {
    // The folder is named after the text without its signatures, so that one checkpoint is kept once.
    let whole_note = refused.to_string();
    let text = whole_note.split("\n\n").next().unwrap_or_default();
    let folder = shelf.join(format!("{label}-{:.12}", Digest::of(text)));

    files::create_folder(&folder)?;
    if let Some(known) = known {
        save(&folder.join("known.checkpoint"), known)?;
    }
    save(&folder.join("refused.checkpoint"), refused)?;
    files::sync_upward(&folder)?;
    Ok(folder)
}
