//! The shelf: the folder `aside`, to which a user's file is moved when it is in the way.
//!
//! Invariant: a file gets there only by a rename, so it is whole under one name or the other. A note of where it
//! came from is written first, so that `status` finds it after any kill.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write as _},
    path::{Path, PathBuf},
};

use ledger_schema::RunId;
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use crate::base::{
    error::{Doing as _, Result},
    notice,
    os::files::{self, OWN_PREFIX},
};

/// The name of the shelf in a folder that has no ledger of its own.
pub const SHELF_WITHOUT_LEDGER: &str = ".stagelog-aside";

/// Keeps files that must not be lost.
#[derive(Clone)]
pub struct Shelf {
    folder: PathBuf,
    /// The run that sets things aside, and may yet put them back.
    run: Option<RunId>,
}

/// A file or folder that was set aside.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShelfEntry {
    /// Where it is now.
    pub kept_at: PathBuf,
    /// Where it came from. That is not known of the ledger's own files, or of what an earlier release set aside.
    pub origin: Option<PathBuf>,
    pub run: Option<RunId>,
}

impl Ledger {
    /// Returns what is on this ledger's shelf, apart from what a running stage may yet put back or delete.
    pub fn set_aside(&self) -> Vec<ShelfEntry> {
        let mut entries = Shelf::at(self.shelf()).entries();
        entries.retain(|entry| !entry.run.is_some_and(|run| self.is_alive(run)));
        entries
    }
}

impl ShelfEntry {
    /// Says whether this came from `place`, from inside it, or from a folder that held it.
    pub fn overlaps(&self, place: &Path) -> bool {
        let Some(origin) = &self.origin else { return false };
        let names = [files::real_place(place), files::behind_link(place)];
        names.iter().any(|name| origin.starts_with(name) || name.starts_with(origin))
    }
}

impl Shelf {
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), run: None }
    }

    pub fn used_by(self, run: RunId) -> Self {
        Self { run: Some(run), ..self }
    }

    /// Moves a file, link or folder away, and returns where it went.
    pub fn take(&self, place: &Path) -> Result<PathBuf> {
        self.take_copy(place, place)
    }

    /// Moves `place` away, as a copy of what is at `origin`.
    pub fn take_copy(&self, place: &Path, origin: &Path) -> Result<PathBuf> {
        let folder = files::parent(place);
        let kept_at = self.new_entry(origin, folder, &[folder])?;
        if let Err(error) = files::move_to(place, &kept_at) {
            self.forget(&kept_at);
            return Err(error).doing("move", place);
        }
        Ok(kept_at)
    }

    /// Does what [`Self::take`] does, and tells the user.
    pub fn take_and_warn(&self, place: &Path) -> Result<()> {
        let kept_at = self.take(place)?;
        notice::warn(format_args!("what stood at {} is now at {}", place.display(), kept_at.display()));
        Ok(())
    }

    /// Moves some of what a folder holds into a new folder, and returns that. The `parts` are paths from `folder`,
    /// and keep those paths.
    pub fn take_parts(&self, folder: &Path, parts: &[PathBuf]) -> Result<PathBuf> {
        // If the folder is a mount point, no rename leads out of it.
        let kept_at = self.new_entry(folder, folder, &[files::parent(folder), folder])?;
        for part in parts {
            let from = folder.join(part);
            let to = kept_at.join(part);
            files::create_folder(files::parent(&to))?;
            files::move_to(&from, &to).doing("move", &from)?;
        }
        Ok(kept_at)
    }

    /// Chooses a free place for what is moved out of `from_folder`, and notes it. If no rename reaches the shelf, the
    /// place is in one of the `nearby` folders, under a name that no stage counts as part of a folder.
    fn new_entry(&self, origin: &Path, from_folder: &Path, nearby: &[&Path]) -> Result<PathBuf> {
        files::create_folder(&self.folder)?;
        files::create_folder(&self.notes_folder())?;
        let mut name = files::dated_name(origin).to_string_lossy().into_owned();
        let mut folder = self.folder.as_path();
        if !files::can_rename(from_folder, folder) {
            let is_usable = |near: &Path| {
                files::can_rename(from_folder, near)
                    && rustix::fs::access(near, rustix::fs::Access::WRITE_OK).is_ok()
            };
            folder = nearby.iter().copied().find(|near| is_usable(near)).unwrap_or(from_folder);
            name = format!("{OWN_PREFIX}-aside-{name}");
        }

        // Two outputs may have one name and move in one instant. Whoever makes the note has the name.
        loop {
            let kept_at = folder.join(&name);
            let note = self.note_of(&kept_at);
            match File::create_new(&note) {
                Ok(mut file) => {
                    let origin = Some(files::real_place(origin).to_string_lossy().into_owned().into());
                    let entry = ShelfEntry { kept_at: kept_at.clone(), origin, run: self.run };
                    let json = serde_json::to_vec(&entry).doing("write", &note)?;
                    file.write_all(&json).doing("write", &note)?;
                    return Ok(kept_at);
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => name.push('+'),
                Err(error) => return Err(error).doing("write", &note),
            }
        }
    }

    /// Returns all that is set aside, in the order of the places.
    pub fn entries(&self) -> Vec<ShelfEntry> {
        let mut entries = BTreeMap::new();
        for kept_at in files::entries_of(&self.folder) {
            entries.insert(kept_at.clone(), ShelfEntry { kept_at, origin: None, run: None });
        }
        for note in files::entries_of(&self.notes_folder()) {
            let Ok(json) = fs::read(&note) else { continue };
            let Ok(mut entry) = serde_json::from_slice::<ShelfEntry>(&json) else { continue };
            // The ledger may have been moved since. Nor may a note lead `gc` to a file that was never set aside.
            if !files::has_own_name(&entry.kept_at) {
                entry.kept_at = self.folder.join(note.file_name().unwrap_or_default());
            }
            if files::occupied(&entry.kept_at) {
                entries.insert(entry.kept_at.clone(), entry);
            }
        }
        entries.into_values().collect()
    }

    /// Deletes an entry. The caller must know of another copy of all that it holds.
    pub fn discard(&self, kept_at: &Path) {
        files::remove(kept_at);
        self.forget(kept_at);
    }

    /// Drops the note of an entry that has left the shelf.
    pub fn forget(&self, kept_at: &Path) {
        if !files::occupied(kept_at) {
            files::remove(&self.note_of(kept_at));
        }
    }

    /// The notes lie beside the shelf, so that the shelf holds nothing but the user's files.
    fn notes_folder(&self) -> PathBuf {
        self.folder.with_extension("origins")
    }

    fn note_of(&self, kept_at: &Path) -> PathBuf {
        self.notes_folder().join(kept_at.file_name().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_listed_with_its_origin_until_it_is_gone() {
        let top = tempfile::tempdir().unwrap();
        let shelf = Shelf::at(top.path().join("aside"));
        let folder = top.path().canonicalize().unwrap().join("d".repeat(255));
        fs::create_dir_all(folder.join("inner")).unwrap();
        fs::write(folder.join("inner/moved"), "1").unwrap();
        fs::write(folder.join("inner/kept"), "2").unwrap();

        let kept_at = shelf.take_parts(&folder, &["inner/moved".into()]).unwrap();
        assert_eq!(fs::read_to_string(kept_at.join("inner/moved")).unwrap(), "1");
        assert!(folder.join("inner/kept").exists() && !folder.join("inner/moved").exists());
        assert_eq!(shelf.entries()[0].origin, Some(folder));

        fs::remove_dir_all(kept_at).unwrap();
        assert!(shelf.entries().is_empty());
    }

    #[test]
    fn a_note_cannot_make_an_entry_of_any_other_file() {
        let top = tempfile::tempdir().unwrap();
        let shelf = Shelf::at(top.path().join("aside"));
        let other = tempfile::NamedTempFile::new().unwrap();
        let forged = ShelfEntry { kept_at: other.path().into(), origin: None, run: None };
        fs::create_dir(shelf.notes_folder()).unwrap();
        fs::write(shelf.notes_folder().join("note"), serde_json::to_vec(&forged).unwrap()).unwrap();
        assert!(shelf.entries().is_empty());
    }
}
