//! Decides where a recorded file is restored to, and refuses the places that a ledger must not reach.

use std::path::{Path, PathBuf};

use ledger_schema::StagePath;
use stagelog_replay::history::Success;

use super::{
    RestoreError,
    wanted::{self, FileRole, WantedFile},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
        project::Project,
    },
    stage::Workspace,
    store::{
        ledger::Ledger,
        shelf::{SHELF_WITHOUT_LEDGER, Shelf},
    },
};

/// In another folder, what lay outside the project is restored below this name.
const OUTSIDE: &str = "_outside";

/// The project, or another folder that stands for it.
pub struct RestoreDestination {
    /// The user's own files.
    pub live: Workspace,
    /// The folder that was named instead of the project.
    other: Option<Workspace>,
    /// The ledger is the user's own, so what it says about their links is believed.
    trusts_ledger: bool,
}

impl RestoreDestination {
    /// Makes the folder `into`, if one is named.
    pub fn new(ledger: &Ledger, project: &Project, into: Option<&Path>) -> Result<Self> {
        let mut other = None;
        if let Some(folder) = into {
            files::create_folder(folder)?;
            let folder = Project::at(folder.canonicalize().doing("open", folder)?)?;
            if folder.root() != project.root() {
                let shelf = folder.root().join(SHELF_WITHOUT_LEDGER);
                other = Some(Workspace::mirror(Path::new("/"), folder.path().clone(), shelf));
            }
        }
        Ok(Self { live: Workspace::live(project, ledger), other, trusts_ledger: !ledger.is_export() })
    }

    pub fn is_project(&self) -> bool {
        self.other.is_none()
    }

    pub fn workspace(&self) -> &Workspace {
        self.other.as_ref().unwrap_or(&self.live)
    }

    pub fn shelf(&self) -> Shelf {
        self.workspace().shelf()
    }

    /// Returns where a file belongs. That place may be one that [`Self::writable_place`] refuses.
    pub fn place_of(&self, file: &WantedFile<'_>) -> PathBuf {
        let Some(other) = &self.other else { return self.live.locate(file.path()) };
        if file.path().is_inside() {
            return other.locate(file.path());
        }
        // A path is made absolute by its text, so no `..` is left that could lead out again.
        let recorded_project = Path::new("/").join(&file.run.started.environment.project);
        let absolute = StagePath::project()
            .join(&recorded_project.to_string_lossy())
            .and_then(|project| project.join(file.path().as_str()));
        let absolute = absolute.as_ref().map_or("", StagePath::as_str);
        other.root().join(OUTSIDE).join(absolute.trim_start_matches('/'))
    }

    /// Returns the place at which to write a file. That is behind the user's link, if the stage wrote through one.
    pub fn writable_place(&self, file: &WantedFile<'_>, runs: &[Success]) -> Result<PathBuf> {
        let place = self.place_of(file);
        let is_own_output = self.trusts_ledger && file.role == FileRole::Output;
        if !is_own_output && is_off_limits(Path::new(file.path().as_str())) {
            return Err(RestoreError::OffLimits.into());
        }
        if let Some(other) = &self.other {
            // Any link in that folder may have come from the ledger.
            return match files::link_above(other.root(), &place) {
                Some(link) => Err(RestoreError::BehindRecordedLink { link: link.to_owned() }.into()),
                None => Ok(place),
            };
        }

        if !file.path().is_inside() {
            return Err(RestoreError::OutsideProject.into());
        }
        self.check_not_behind_recorded_link(&place, runs)?;
        let is_users_link = match file.role {
            FileRole::Input => place.is_symlink(),
            FileRole::Output => is_own_output && was_written_through(file, &place),
        };
        let real_place = if is_users_link { files::behind_link(&place) } else { files::real_place(&place) };
        // A link to another disk is where the user wants their outputs. Behind such a link, an input may be a data
        // set that others use too, and an export may have brought the link along in an earlier restore.
        if !is_own_output {
            match real_place.strip_prefix(self.live.root()) {
                Ok(inside) if is_off_limits(inside) => return Err(RestoreError::OffLimits.into()),
                Ok(_) => {}
                Err(_) => return Err(RestoreError::OutsideProject.into()),
            }
        }
        Ok(real_place)
    }

    /// Says whether a link that a stage made may be made again, if it would lead to `target`.
    pub fn may_link_to(&self, target: &Path) -> bool {
        (self.is_project() && self.trusts_ledger) || target.starts_with(self.workspace().root())
    }

    /// Refuses to write through a link that lies in a recorded output. The user's own links may lead anywhere, but
    /// one that came from the ledger could lead to any file of theirs.
    fn check_not_behind_recorded_link(&self, place: &Path, runs: &[Success]) -> Result<()> {
        for link in place.ancestors().skip(1).filter(|above| above.is_symlink()) {
            let mut outputs = wanted::files_of(runs).filter(|file| file.role == FileRole::Output);
            if outputs.any(|output| files::parent(link).starts_with(self.live.locate(output.path()))) {
                return Err(RestoreError::BehindRecordedLink { link: link.to_owned() }.into());
            }
        }
        Ok(())
    }
}

/// Says whether `place` is still the user's link through which the stage wrote this output.
fn was_written_through(file: &WantedFile<'_>, place: &Path) -> bool {
    file.run.finished.followed_links.contains(file.path()) && files::link_text(place) == file.artifact.link
}

/// Says whether a path leads into a ledger, or into git's folder, whose hooks and settings are run as programs.
pub fn is_off_limits(path: &Path) -> bool {
    path.iter().any(|name| name.eq_ignore_ascii_case(".git") || files::has_own_name(Path::new(name)))
}
