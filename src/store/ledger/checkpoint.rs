//! The file `checkpoint`.

use std::path::{Path, PathBuf};

use ledger_schema::{Checkpoint, Digest, Note, NoteError, PrivateKey, merkle::TreeHead};
use stagelog_replay::{Store, rules::Rules};

use super::REPAIR;
use crate::base::{
    error::{Doing as _, Error, Result},
    os::{files, files::Durability},
};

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
        Checkpoint::claimed(&note).map(|checkpoint| Self { note, head: checkpoint.head })
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("checkpoint");
        let bytes =
            match files::open_regular(&path).and_then(|file| files::read_up_to(file, LONGEST_NOTE_BYTES)) {
                Err(error) if error.raw_os_error().is_none() => Vec::new(),
                read => files::if_present(read)
                    .doing("read", &path)?
                    .ok_or_else(|| Error::damaged("the checkpoint is missing").old_hint(REPAIR))?,
            };
        Self::parse(&bytes).map_err(invalid)
    }

    /// `keys` holds the key events that it covers.
    pub fn check(&self, rules: &Rules, keys: &impl Store) -> Result<TreeHead> {
        rules.open_checkpoint(keys, &self.note)?.map_err(invalid)
    }
}

pub fn invalid(error: NoteError) -> Error {
    Error::damaged(format!("the checkpoint is not valid: {error}")).old_hint(REPAIR)
}

pub fn sign<'a>(
    origin: &str,
    head: TreeHead,
    last_key_event: u64,
    keys: impl IntoIterator<Item = &'a PrivateKey>,
) -> Result<Note> {
    let unsigned = Checkpoint { origin: origin.to_owned(), head }.note(last_key_event);
    unsigned
        .and_then(|note| keys.into_iter().try_fold(note, |note, key| note.sign(origin, key)))
        .map_err(Error::bad_input)
}

pub fn write(folder: &Path, note: &Note) -> Result<()> {
    files::replace(&folder.join("checkpoint"), note.to_string().as_bytes(), Durability::Synced)
}

/// Keeps two checkpoints that conflict in a folder below `shelf`, and returns that.
pub fn keep_evidence(shelf: &Path, label: &str, known: Option<&Note>, refused: &Note) -> Result<PathBuf> {
    let folder = shelf.join(format!(
        "{label}-{:.12}",
        Digest::of(refused.to_string().split("\n\n").next().unwrap_or_default())
    ));
    files::create_folder(&folder)?;
    for (name, note) in [("known", known), ("refused", Some(refused))] {
        let save = |note: &Note| {
            files::replace(
                &folder.join(format!("{name}.checkpoint")),
                note.to_string().as_bytes(),
                Durability::Synced,
            )
        };
        note.map_or(Ok(()), save)?;
    }
    files::sync_upward(&folder).map(|()| folder)
}
