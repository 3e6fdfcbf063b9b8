//! Founds a ledger, or assembles one from the lines of a log that was made elsewhere.

use std::{fs, path::Path};

use ledger_schema::{
    Chain, Draft, Entry, LedgerId, Note, PrivateKey, VerifierKey, body::LedgerCreated, merkle::Tree,
};

use super::{
    JOURNAL, Journal, Ledger, checkpoint,
    error::{LedgerAppendError, LedgerError},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice, os,
        os::files,
    },
    store::{keys, objects::Objects},
};

/// The journal has this name until all else is in place. Its rename is what brings the ledger into being.
pub(super) const UNFINISHED_JOURNAL: &str = "journal.new";

impl Ledger {
    /// Makes a ledger in `folder`, and a key at `key_path` if there is none. Returns false if a ledger is there
    /// already, perhaps because another process was quicker.
    pub fn create(folder: &Path, key_path: &Path, origin: Option<&str>) -> Result<bool> {
        if Self::exists(folder) {
            return Ok(false);
        }
        check_key_place(folder, key_path)?;
        let key = keys::load_or_create(key_path)?.private;
        let id = LedgerId::from(os::random());
        let origin = match origin {
            Some(origin) => origin.to_owned(),
            None => format!("stagelog/{id}"),
        };
        // The origin becomes the name of the founder's key, so it must be fit for one.
        VerifierKey::new(&origin, key.public())?;

        let founding = sign_founding(id, &origin, &key)?;
        let mut tree = Tree::default();
        tree.push(founding.leaf());
        let note = checkpoint::sign(&origin, tree.head(), 0, [&key])?;

        let was_made = Self::assemble(folder, [Ok(founding.line().into())], &note, |_| Ok(()))?;
        if was_made {
            notice::note(format_args!("made a ledger at {}", folder.display()));
        }
        Ok(was_made)
    }

    /// Makes a ledger of these lines and this checkpoint, whole or not at all. `fill` adds its objects. Returns
    /// false if a ledger is there already. The index is made by the first command that takes the lock.
    pub fn assemble(
        folder: &Path,
        lines: impl IntoIterator<Item = Result<Vec<u8>>>,
        note: &Note,
        fill: impl FnOnce(&Objects) -> Result<()>,
    ) -> Result<bool> {
        Self::assemble_with(folder, |journal| journal.write_new(lines), note, fill)
    }

    /// Does what [`Self::assemble`] does, but has `write_journal` fill the journal.
    pub(super) fn assemble_with(
        folder: &Path,
        write_journal: impl FnOnce(&Journal) -> Result<()>,
        note: &Note,
        fill: impl FnOnce(&Objects) -> Result<()>,
    ) -> Result<bool> {
        let was_absent = !files::occupied(folder);
        // The lock is the first thing that a founder makes, so with it there, the rest is ours.
        if files::has_entries(folder) && !folder.join("lock").exists() && !Self::exists(folder) {
            return Err(LedgerError::FolderInUse { folder: folder.to_owned() }.into());
        }
        files::create_folder(folder)?;
        let _lock = super::lock(folder)?;
        // Another founder may have finished while this one waited for the lock.
        if Self::exists(folder) {
            return Ok(false);
        }

        if let Err(error) = write_parts(folder, write_journal, note, fill) {
            // A folder that was made for this ledger holds nothing but its unfinished parts.
            if was_absent {
                files::remove(folder);
            }
            return Err(error);
        }
        fs::rename(folder.join(UNFINISHED_JOURNAL), folder.join(JOURNAL)).doing("write in", folder)?;
        files::sync_upward(folder)?;
        Ok(true)
    }
}

/// Makes the objects, the lines and the checkpoint durable. Nobody sees them until the journal is renamed.
fn write_parts(
    folder: &Path,
    write_journal: impl FnOnce(&Journal) -> Result<()>,
    note: &Note,
    fill: impl FnOnce(&Objects) -> Result<()>,
) -> Result<()> {
    // The unfinished journal comes first: while it is there, a checkpoint does not make the folder a ledger.
    let unfinished = folder.join(UNFINISHED_JOURNAL);
    files::create_folder(&unfinished)?;
    files::create_folder(&folder.join("objects"))?;
    fs::write(folder.join(".gitignore"), "*\n").doing("write in", folder)?;

    fill(&Objects::of(folder))?;
    write_journal(&Journal::at(unfinished))?;
    checkpoint::write(folder, note)
}

/// Signs event 0, which names the ledger and its founder.
fn sign_founding(id: LedgerId, origin: &str, key: &PrivateKey) -> Result<Entry> {
    let created = LedgerCreated::builder().id(id).origin(origin).founder(key.public()).build();
    let run_id = os::random().into();
    let chain_id = os::random().into();
    let mut chain = Chain::new(id, run_id, chain_id, key.public().id());
    let event = chain
        .link(Draft::witnessed(&created.into()), os::now(), || Tree::default().head())
        .map_err(|cause| LedgerAppendError::BadDraft { cause })?;
    Ok(event.sign(key))
}

/// Refuses a place for a private key that is inside a ledger's folder.
pub fn check_key_place(folder: &Path, key: &Path) -> Result<()> {
    let key = std::path::absolute(key).doing("find", key)?;
    let folder = std::path::absolute(folder).doing("find", folder)?;
    if key.starts_with(folder) {
        return Err(LedgerError::KeyInside.into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ledger_is_founded_once_and_never_around_its_key_or_among_other_files() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("ledger");
        let key = scratch.path().join("key");

        let refusal = Ledger::create(&folder, &folder.join("key"), None).unwrap_err();
        assert!(matches!(refusal.fact(), Some(LedgerError::KeyInside)));
        assert!(Ledger::create(&folder, &key, None).unwrap());
        assert!(!Ledger::create(&folder, &key, None).unwrap());

        let occupied = scratch.path().join("occupied");
        fs::create_dir_all(occupied.join("notes")).unwrap();
        let refusal = Ledger::create(&occupied, &key, None).unwrap_err();
        assert!(matches!(refusal.fact(), Some(LedgerError::FolderInUse { .. })));
    }
}
