//! Where a stage's files are: in the project itself, or in a replay's copy of it.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ledger_schema::{Artifact, StagePath, body::Spec};
use stagelog_replay::compare::Change;

use super::{COMMAND, StageOutputError, covers::FileCover};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
        project::Project,
    },
    store::{
        ledger::Ledger,
        objects::{Objects, Scan, Scanner, Selection, StatCache, StatCacheUse},
        shelf::Shelf,
    },
};

/// Turns recorded paths into places on this host.
pub struct Workspace {
    /// The folder that stands for `/`.
    base: PathBuf,
    /// The project's absolute path, below `base`.
    project: StagePath,
    /// Where the project is on this host.
    root: PathBuf,
    /// The ledger's folders. They are no part of any input or output, whatever their names.
    ledger_folders: Vec<PathBuf>,
    shelf: PathBuf,
    /// The files of which stages get an edited copy.
    pub(super) covers: Vec<FileCover>,
    /// Only `run` and `status` have a stat cache.
    stat_cache: Option<StatCache>,
    /// Whether that cache may say that a file is unchanged. Otherwise it is only kept current.
    trusts_stat_cache: bool,
}

impl Workspace {
    /// Returns the workspace of the user's own files.
    pub fn live(project: &Project, ledger: &Ledger) -> Self {
        let mut workspace = Self::mirror(Path::new("/"), project.path().clone(), ledger.shelf());
        let folders = [ledger.folder(), ledger.own_folder()];
        workspace.ledger_folders = folders.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
        workspace
    }

    /// Has [`Self::changes_by_stamps`] pass over the files that are as an earlier command hashed them. With `rehash`,
    /// it reads them all the same.
    pub fn with_stat_cache(self, ledger: &Ledger, rehash: bool) -> Self {
        // A cache in someone else's folder could say anything.
        let is_own = ledger.check_writable().is_ok();
        let stat_cache = if is_own { StatCache::open(ledger.own_folder()) } else { None };
        Self { stat_cache, trusts_stat_cache: !rehash, ..self }
    }

    /// Keeps what has been hashed for later commands.
    pub fn save_stat_cache(&self) {
        if let Some(cache) = &self.stat_cache {
            cache.save();
        }
    }

    /// Returns the use of the stat cache for a scan whose digests may be signed.
    pub(super) fn stat_cache_to_feed(&self) -> StatCacheUse<'_> {
        self.stat_cache.as_ref().map_or(StatCacheUse::None, StatCacheUse::Feed)
    }

    /// Returns the workspace of the user's files while someone else's ledger is replayed. Nothing is written
    /// there, so it has no shelf.
    pub fn beside(project: &Project) -> Self {
        Self::mirror(Path::new("/"), project.path().clone(), PathBuf::new())
    }

    /// Returns the workspace of a copy of part of a file system under `base`, in which the project had the path
    /// `project`. Inputs outside the project keep their places relative to it.
    pub fn mirror(base: &Path, project: StagePath, shelf: PathBuf) -> Self {
        let mut workspace = Self {
            base: base.to_owned(),
            project,
            root: PathBuf::new(),
            ledger_folders: Vec::new(),
            shelf,
            covers: Vec::new(),
            stat_cache: None,
            trusts_stat_cache: false,
        };
        workspace.root = workspace.locate(&StagePath::project());
        workspace
    }

    /// Returns where the project is on this host.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the shelf to which something that is in an output's way is moved.
    pub fn shelf(&self) -> Shelf {
        Shelf::at(&self.shelf)
    }

    pub(super) fn ledger_folders(&self) -> &[PathBuf] {
        &self.ledger_folders
    }

    /// Spells a place for the user: from the project's folder, if it lies in that.
    pub fn spell(&self, place: &Path) -> String {
        place.strip_prefix(&self.root).unwrap_or(place).display().to_string()
    }

    /// Returns the absolute path that `path` stands for.
    pub fn absolute(&self, path: &StagePath) -> StagePath {
        self.project.join(path.as_str()).expect("a path joins")
    }

    /// Returns `path` as it is recorded: from the project, if it lies in it.
    pub fn name(&self, path: &StagePath) -> StagePath {
        if let Some(inside) = self.project.path_to(&self.absolute(path))
            && let Ok(name) = inside.parse()
        {
            return name;
        }
        path.clone()
    }

    /// Returns where `path` is on this host. No `..` can lead above the base.
    pub fn locate(&self, path: &StagePath) -> PathBuf {
        self.base.join(self.absolute(path).as_str().trim_start_matches('/'))
    }

    /// In a mirror, keeps an output that is a link from leading to a live file. The link is pointed at the
    /// mirror's copy of its target, and without such a copy it is refused.
    pub fn confine(&self, output: &StagePath) -> Result<()> {
        let place = self.locate(output);
        // Behind another link, `place` could itself be a live file, which must not be replaced.
        if let Some(copy) = self.mirrored_target(&place)
            && files::link_above(&self.base, &place).is_none()
        {
            fs::remove_file(&place).doing("link", &place)?;
            symlink(copy, &place).doing("link", &place)?;
        }
        match place.canonicalize() {
            Ok(target) if !target.starts_with(&self.base) => {
                Err(StageOutputError::LinkToLiveFile { path: output.clone(), target }.into())
            }
            _ => Ok(()),
        }
    }

    /// If `place` is a link to an absolute path outside the mirror, returns the mirror's copy of that path.
    fn mirrored_target(&self, place: &Path) -> Option<PathBuf> {
        let target = place.read_link().ok()?;
        if target.starts_with(&self.base) {
            return None;
        }
        let copy = self.base.join(target.strip_prefix("/").ok()?);
        copy.exists().then_some(copy)
    }

    /// Says which files of an output folder count.
    pub fn output_selection(&self, spec: &Spec) -> Result<Selection> {
        Ok(Selection::of_spec(spec)?.skipping(self.ledger_folders.clone()))
    }

    /// Says which files of an input folder count. A stage may write into a folder that it reads, and its outputs
    /// are then no part of that input.
    pub fn input_selection(&self, spec: &Spec) -> Result<Selection> {
        let outputs = spec.outputs.iter().map(|output| self.locate(&output.path));
        // A built-in stage imports nothing, and may copy a cache into what it makes.
        let mut selection = self.output_selection(spec)?.skipping_python_caches(spec.kind == COMMAND);
        for cover in &self.covers {
            selection = selection.covering(&cover.place, &cover.copy);
        }
        Ok(selection.skipping(outputs).skipping_virtualenvs().obeying_dockerignore(spec.dockerignore))
    }

    /// Returns how a recorded input or output of a stage differs from what is at its path.
    pub fn changes(&self, spec: &Spec, recorded: &Artifact, objects: &Objects) -> Result<Vec<Change>> {
        self.changes_with(self.stat_cache_to_feed(), spec, recorded, objects)
    }

    /// Does what [`Self::changes`] does, but may go by the stat cache. It serves only to say what is up to date.
    pub fn changes_by_stamps(
        &self,
        spec: &Spec,
        recorded: &Artifact,
        objects: &Objects,
    ) -> Result<Vec<Change>> {
        match &self.stat_cache {
            Some(cache) if self.trusts_stat_cache => {
                self.changes_with(StatCacheUse::Trust(cache), spec, recorded, objects)
            }
            _ => self.changes(spec, recorded, objects),
        }
    }

    fn changes_with(
        &self,
        stat_cache: StatCacheUse<'_>,
        spec: &Spec,
        recorded: &Artifact,
        objects: &Objects,
    ) -> Result<Vec<Change>> {
        let is_output = spec.outputs.iter().any(|output| output.path == recorded.path);
        let selection = if is_output { self.output_selection(spec)? } else { self.input_selection(spec)? };
        let scanner = Scanner { stat_cache, ..Scanner::new(&selection) };
        let present = scanner.scan(&recorded.path, &self.locate(&recorded.path))?;
        Ok(Scan::changes_besides_caches(recorded, present.as_ref(), objects))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::path;

    #[test]
    fn no_path_leads_out_of_a_mirror() {
        let mirror = Workspace::mirror("/base".as_ref(), path("/home/lab"), PathBuf::new());
        assert_eq!(mirror.locate(&path("../../../../etc")), Path::new("/base/etc"));
        assert_eq!(mirror.locate(&path("/data")), Path::new("/base/data"));
        assert_eq!(mirror.name(&path("/home/lab/a")), path("a"));
        assert_eq!(mirror.name(&path("/data")), path("/data"));
    }

    #[test]
    fn a_link_to_a_live_file_is_refused_unless_the_mirror_has_a_copy() {
        let base = tempfile::tempdir().unwrap();
        let live = tempfile::NamedTempFile::new().unwrap();
        let mirror = Workspace::mirror(base.path(), path("/project"), PathBuf::new());
        let output = mirror.locate(&path("out"));
        fs::create_dir_all(mirror.root()).unwrap();
        symlink(live.path(), &output).unwrap();

        let error = mirror.confine(&path("out")).unwrap_err();
        assert!(matches!(error.fact(), Some(StageOutputError::LinkToLiveFile { .. })));

        let copy = mirror.locate(&path(live.path().to_str().unwrap()));
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(&copy, "").unwrap();
        mirror.confine(&path("out")).unwrap();
        assert_eq!(output.read_link().unwrap(), copy);
    }
}
