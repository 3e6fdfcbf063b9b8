//! Puts one recorded file, folder or link in its place.

use std::{
    collections::BTreeSet,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ledger_schema::{ObjectType, manifest::RawName};
use stagelog_replay::{compare::Change, history::Success};
use tempfile::TempDir;

use super::{
    RestoreError, Restored,
    destination::RestoreDestination,
    merge,
    spares::SpareCopies,
    wanted::{FileRole, WantedFile},
};
use crate::{
    base::{
        error::{Doing as _, ErrorKind, Result},
        notice,
        os::files::{self, os_path},
    },
    store::objects::{Objects, Scan, Scanner, Selection},
};

pub struct Restorer<'a> {
    pub destination: &'a RestoreDestination,
    pub objects: &'a Objects,
    /// All runs that could have been asked for.
    pub runs: &'a [Success],
    /// The paths of all that is being restored.
    pub wanted_paths: BTreeSet<&'a Path>,
}

impl Restorer<'_> {
    pub fn restore(&self, file: &WantedFile<'_>) -> Result<Restored> {
        if let Some(text) = file.made_link()
            && let Some(restored) = self.restore_link(file, text)?
        {
            return Ok(restored);
        }
        let present = self.scan(file, &self.destination.place_of(file))?;
        if self.changes(file, present.as_ref()).is_empty() {
            return Ok(Restored::Already);
        }
        let place = self.destination.writable_place(file, self.runs)?;
        if file.role == FileRole::Input && file.artifact.r#type == ObjectType::Tree {
            return merge::into_folder(self, file, &place, present.as_ref());
        }
        if file.made_link().is_some() {
            notice::note(format_args!(
                "{} was a link, but its target is not as it was; it is a copy now",
                file.path()
            ));
        }
        self.replace(file, &place)
    }

    /// Makes a link that the stage had made. Returns `None` if that would not lead to the recorded bytes.
    fn restore_link(&self, file: &WantedFile<'_>, text: &str) -> Result<Option<Restored>> {
        let place = self.destination.writable_place(file, self.runs)?;
        let Ok(name) = text.parse::<RawName>() else { return Ok(None) };
        let link = os_path(&name);
        files::create_folder(files::parent(&place))?;
        let Ok(target) = files::parent(&place).join(link).canonicalize() else { return Ok(None) };
        // A link that would lead into its own place would lead nowhere.
        if !self.destination.may_link_to(&target) || target.starts_with(&place) {
            return Ok(None);
        }
        if !self.changes(file, self.scan(file, &target)?.as_ref()).is_empty() {
            return Ok(None);
        }
        if place.read_link().is_ok_and(|present| present == link) {
            return Ok(Some(Restored::Already));
        }
        let set_aside = self.vacate(&place)?;
        symlink(link, &place).doing("make the link", &place)?;
        Ok(Some(Restored::Placed { set_aside }))
    }

    /// Puts a whole file or folder at `place`, by one rename.
    fn replace(&self, file: &WantedFile<'_>, place: &Path) -> Result<Restored> {
        let spares = self.spares_for(file)?;
        if let Some(kept_at) = &spares.whole
            && self.destination.is_project()
        {
            // What was too large to store is too large to copy, so it is moved back.
            files::create_folder(files::parent(place))?;
            if files::can_rename(files::parent(kept_at), files::parent(place)) {
                let set_aside = self.vacate(place)?;
                files::move_to(kept_at, place).doing("write", place)?;
                self.destination.shelf().forget(kept_at);
                return Ok(Restored::Placed { set_aside });
            }
        }

        // The copy is made first, so that a missing or damaged object leaves the user's file where it is.
        let staging = self.staging_for(place)?;
        let copy = staging.path().join("copy");
        self.copy(file, &self.objects.describe(file.artifact)?, &spares, &copy)?;
        let set_aside = self.vacate(place)?;
        files::move_to(&copy, place).doing("write", place)?;
        Ok(Restored::Placed { set_aside })
    }

    /// Makes what `scan` describes at `to`. That is all of `file`, or a part of it.
    pub(super) fn copy(
        &self,
        file: &WantedFile<'_>,
        scan: &Scan,
        spares: &SpareCopies,
        to: &Path,
    ) -> Result<()> {
        match self.objects.check_out_with(scan, &spares.files, to) {
            // For a stage that stores nothing, any kind of absence has this one explanation.
            Err(error) if file.run.spec().no_store && error.kind() == ErrorKind::Unavailable => {
                Err(RestoreError::NotStored.into())
            }
            other => other,
        }
    }

    /// Looks for other copies of a file, unless the store has it all.
    pub(super) fn spares_for(&self, file: &WantedFile<'_>) -> Result<SpareCopies> {
        if self.objects.has_whole(&file.artifact.object()) {
            return Ok(SpareCopies::default());
        }
        Ok(SpareCopies::search(file, &self.selection(file)?, self.destination))
    }

    pub(super) fn staging_for(&self, place: &Path) -> Result<TempDir> {
        // A ledger that cannot be written has no room for temporary files.
        files::staging_for(place, self.objects.temporary().ok())
    }

    /// Sets aside what is at `place`. It differs from the record, so it may be the user's only copy.
    pub(super) fn vacate(&self, place: &Path) -> Result<Option<PathBuf>> {
        if !files::occupied(place) {
            return Ok(None);
        }
        Ok(Some(self.destination.shelf().take(place)?))
    }

    fn selection(&self, file: &WantedFile<'_>) -> Result<Selection> {
        let workspace = self.destination.workspace();
        match file.role {
            FileRole::Input => workspace.input_selection(file.run.spec()),
            FileRole::Output => workspace.output_selection(file.run.spec()),
        }
    }

    fn scan(&self, file: &WantedFile<'_>, place: &Path) -> Result<Option<Scan>> {
        Scanner::new(&self.selection(file)?).scan(file.path(), place)
    }

    /// Returns how `present` differs from the record, apart from what is restored by itself.
    fn changes(&self, file: &WantedFile<'_>, present: Option<&Scan>) -> Vec<Change> {
        let mut changes = Scan::changes_besides_caches(file.artifact, present, self.objects);
        changes.retain(|change| !self.is_restored_apart(file, Path::new(&change.path)));
        changes
    }

    /// Says whether a path in the folder `outer` belongs to another of the wanted files.
    pub(super) fn is_restored_apart(&self, outer: &WantedFile<'_>, path: &Path) -> bool {
        let path = path.strip_prefix(".").unwrap_or(path);
        let mut inside_outer = path.ancestors().take_while(|above| *above != outer.plain_path());
        inside_outer.any(|above| self.wanted_paths.contains(above))
    }
}
