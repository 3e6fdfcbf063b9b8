//! Decides which of the paths in a trace are inputs, which are outputs, and which do not count.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{StagePath, body::Spec};

use crate::{
    base::{
        error::Result,
        os::files::{OWN_PREFIX, Stamp},
    },
    host::{
        environment::programs,
        runners::trace::{Traced, Use},
    },
    stage::{StageInputError, Workspace},
    store::objects::Selection,
};

pub type UsesByPath<'a> = BTreeMap<StagePath, &'a Use>;

/// What a command did with each path, sorted by whether the path may be recorded.
pub struct TracedUses<'a> {
    pub spec: &'a Spec,
    pub workspace: &'a Workspace,
    /// The paths in the project that may become inputs and outputs.
    recordable: UsesByPath<'a>,
    /// The paths in the project that may hold secrets.
    pub private: UsesByPath<'a>,
}

/// The files and folders that a command used, and that its spec does not declare.
pub struct TracedFiles {
    pub read: Vec<StagePath>,
    pub written: Vec<StagePath>,
    /// The command only saw that these exist.
    pub looked_at: Vec<StagePath>,
}

impl<'a> TracedUses<'a> {
    /// Sorts the paths of a trace, and adds the toolchains that the command used to `toolchains`.
    pub fn sort(
        traced: &'a Traced,
        spec: &'a Spec,
        workspace: &'a Workspace,
        toolchains: &mut Vec<StagePath>,
    ) -> Result<Self> {
        let mut inside = UsesByPath::new();
        for (path, used) in &traced.uses {
            let Ok(path) = StagePath::project().join(path) else { continue };
            if path.is_inside() {
                inside.insert(path, used);
            }
        }

        let places: Vec<_> = inside.keys().map(|path| workspace.locate(path)).collect();
        toolchains.extend(programs::toolchains(
            workspace.root(),
            &workspace.locate(&spec.folder),
            &places,
            None,
        ));
        toolchains.sort();
        toolchains.dedup();

        let selection = Selection::of_spec(spec)?;
        let mut recordable = UsesByPath::new();
        let mut private = UsesByPath::new();
        for (path, used) in inside {
            let is_stagelogs_own = path.as_str().split('/').any(|part| part.starts_with(OWN_PREFIX));
            if is_stagelogs_own
                || selection.excludes(path.as_str().as_ref())
                || toolchains.iter().any(|toolchain| toolchain.contains(&path))
            {
                continue;
            }
            if is_private(&path) {
                private.insert(path, used);
            } else {
                recordable.insert(path, used);
            }
        }
        Ok(Self { spec, workspace, recordable, private })
    }

    /// Returns what the command read and wrote beyond its spec. It fails if something else changed a file that
    /// the command had read.
    pub fn undeclared_files(&self) -> Result<TracedFiles> {
        let written = self.written();
        let mut read = Vec::new();
        let mut looked_at = Vec::new();
        for path in self.found()? {
            if self.was_needed(&path) {
                read.push(path);
            } else {
                looked_at.push(path);
            }
        }

        // An output that is a link stands for its target, so a replay needs that target as an input.
        let mut targets = BTreeSet::new();
        for target in written.iter().filter_map(|path| self.link_target(path)) {
            let mut known = read.iter().chain(&written).chain(&self.spec.inputs);
            if !known.any(|path| path.contains(&target)) {
                targets.insert(target);
            }
        }
        read.extend(targets);
        Ok(TracedFiles { read, written, looked_at })
    }

    /// Returns where the bytes are that the command read at `path`: in the tracer's copy, if it changed them later.
    pub fn place_as_read(&self, path: &StagePath) -> PathBuf {
        match self.recordable.get(path) {
            Some(Use { copy: Some(copy), .. }) => copy.clone(),
            _ => self.workspace.locate(path),
        }
    }

    /// Returns the folders that the command wrote in, or merely expected. They must stand ready in a replay too.
    pub fn expected_folders(&self, files: &TracedFiles) -> Vec<StagePath> {
        let mut folders = Vec::new();
        for path in &files.written {
            let Ok(folder) = path.join("..") else { continue };
            let was_made = self.recordable.get(&folder).is_some_and(|used| !used.was_folder);
            if !was_made {
                folders.push(folder);
            }
        }
        for (path, used) in &self.recordable {
            if used.was_folder && !used.touched {
                folders.push(path.clone());
            }
        }
        // The project is always there, and an input brings the folders above it and in it.
        folders.retain(|folder| {
            let comes_with_input =
                files.read.iter().any(|input| folder.contains(input) || input.contains(folder));
            *folder != StagePath::project() && !comes_with_input
        });
        folders
    }

    /// Returns the undeclared files that the command left behind. A folder that it made stands for all in it.
    fn written(&self) -> Vec<StagePath> {
        let mut written = Vec::new();
        for (path, used) in &self.recordable {
            let is_declared = self
                .spec
                .outputs
                .iter()
                .any(|output| output.path.contains(path) || path.contains(&output.path));
            if !used.touched || is_declared {
                continue;
            }
            let place = self.workspace.locate(path);
            let is_still_there = place.is_file() || place.is_dir();
            // A file may be opened for writing, and then left as it was.
            if is_still_there && (used.replaced || self.has_changed(path, used)) {
                written.push(path.clone());
            }
        }
        outermost(written)
    }

    /// Returns the undeclared files that the command read, or found to be there. A folder of data that it went
    /// through stands for all in it.
    fn found(&self) -> Result<Vec<StagePath>> {
        let mut found = Vec::new();
        for (path, used) in &self.recordable {
            if self.is_undeclared_input(path, used)? {
                found.push(path.clone());
            }
        }
        Ok(outermost(found))
    }

    fn is_undeclared_input(&self, path: &StagePath, used: &Use) -> Result<bool> {
        if used.before.is_none() || self.spec.inputs.iter().any(|input| input.contains(path)) {
            return Ok(false);
        }
        // What stands in a folder that the command made by a rename is its own work.
        if used.copy.is_none() && self.lies_in_replaced_folder(path) {
            return Ok(false);
        }
        if used.was_folder {
            return Ok(used.read && self.is_read_whole(path, used));
        }
        // The tracer copies a file that is written after it was read. Without a copy, it was only written.
        if used.copy.is_some() {
            return Ok(true);
        }
        if used.touched {
            return Ok(false);
        }
        // A command may well look whether its output is there already.
        if !used.read && self.spec.outputs.iter().any(|output| output.path.contains(path)) {
            return Ok(false);
        }
        if !self.has_changed(path, used) {
            return Ok(true);
        }
        // Something else has changed the file, which matters only if the command read it.
        if used.read {
            return Err(StageInputError::TracedChanged { path: path.clone() }.into());
        }
        Ok(false)
    }

    fn lies_in_replaced_folder(&self, path: &StagePath) -> bool {
        let mut below = path.clone();
        while let Ok(folder) = below.join("..")
            && folder.is_inside()
        {
            if self.recordable.get(&folder).is_some_and(|used| used.replaced) {
                return true;
            }
            below = folder;
        }
        false
    }

    /// Says whether the command read all that is in a folder, and nothing in it has changed.
    fn is_read_whole(&self, folder: &StagePath, used: &Use) -> bool {
        if folder.contains(&self.spec.folder) || self.has_changed(folder, used) {
            return false;
        }
        let place = self.workspace.locate(folder);
        for entry in walkdir::WalkDir::new(&place).min_depth(1) {
            let Ok(entry) = entry else { return false };
            let Some(path) = name_below(folder, &place, entry.path()) else { return false };
            let Some(used) = self.recordable.get(&path) else { return false };
            // Python lists each folder that it imports from, so source files stay apart.
            if !used.read || used.touched || self.has_changed(&path, used) || is_python_source(&path) {
                return false;
            }
        }
        true
    }

    /// Says whether a file that the command found must be an input. `ls -l` must not put a folder's files into
    /// the store. But an empty file is a flag, and Python only looks at a source file to read its compiled form.
    fn was_needed(&self, path: &StagePath) -> bool {
        let is_empty = || fs::metadata(self.workspace.locate(path)).is_ok_and(|metadata| metadata.len() == 0);
        self.recordable[path].read || is_python_source(path) || is_empty()
    }

    /// Says whether `path` was written, made or removed since the command first came upon it.
    fn has_changed(&self, path: &StagePath, used: &Use) -> bool {
        let metadata = fs::metadata(self.workspace.locate(path)).ok();
        match (&used.before, metadata) {
            (Some(before), Some(metadata)) => Stamp::of(&metadata).was_written_since(before),
            (Some(_), None) | (None, Some(_)) => true,
            (None, None) => false,
        }
    }

    /// If `output` is a link to a file of the project that may be recorded, returns that file.
    fn link_target(&self, output: &StagePath) -> Option<StagePath> {
        let place = self.workspace.locate(output);
        if !place.is_symlink() {
            return None;
        }
        let real = place.canonicalize().ok()?;
        let below_root = real.strip_prefix(self.workspace.root()).ok()?;
        let target = below_root.to_str()?.parse().ok()?;
        if is_private(&target) { None } else { Some(target) }
    }
}

/// Says whether a path is that of a hidden file or a key. Those enter the ledger only if the user declares them,
/// since `.env` and `.netrc` are where secrets are kept.
pub fn is_private(path: &StagePath) -> bool {
    let is_hidden = path.as_str().split('/').any(|part| part.starts_with('.') && !matches!(part, "." | ".."));
    is_hidden || [".pem", ".key"].iter().any(|ending| path.as_str().ends_with(ending))
}

fn is_python_source(path: &StagePath) -> bool {
    path.as_str().ends_with(".py")
}

/// Returns the recorded path of `entry`, given that the folder `folder` is at `place`.
fn name_below(folder: &StagePath, place: &Path, entry: &Path) -> Option<StagePath> {
    let below = entry.strip_prefix(place).ok()?;
    folder.join(below.to_str()?).ok()
}

/// Leaves out the project itself, and the paths that lie in another of `paths`.
fn outermost(paths: Vec<StagePath>) -> Vec<StagePath> {
    let all: HashSet<_> = paths.iter().map(|path| Path::new(path.as_str())).collect();
    let is_inner =
        |path: &StagePath| Path::new(path.as_str()).ancestors().skip(1).any(|above| all.contains(above));
    paths.iter().filter(|path| **path != StagePath::project() && !is_inner(path)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::{TestProject, path, spec};

    /// Writes a file, and returns the use of a command that came upon it.
    fn found_file(project: &TestProject, name: &str, read: bool) -> (String, Use) {
        project.write(name, "text");
        let before = Stamp::of(&project.place(name).metadata().unwrap());
        (name.to_owned(), Use { before: Some(before), read, ..Use::default() })
    }

    fn undeclared(project: &TestProject, uses: Vec<(String, Use)>) -> Result<TracedFiles> {
        let traced = Traced { contacts: Vec::new(), uses: uses.into_iter().collect(), blind: Vec::new() };
        TracedUses::sort(&traced, &spec(&["declared"], &[]), &project.workspace, &mut Vec::new())?
            .undeclared_files()
    }

    #[test]
    fn only_what_was_read_and_is_not_private_becomes_an_input() {
        let project = TestProject::new();
        project.write("made", "text");
        let uses = vec![
            found_file(&project, "data", true),
            found_file(&project, "declared", true),
            found_file(&project, "listed", false),
            found_file(&project, ".env", true),
            found_file(&project, "tls/server.key", true),
            ("made".to_owned(), Use { touched: true, ..Use::default() }),
            ("removed".to_owned(), Use { touched: true, ..Use::default() }),
        ];
        let files = undeclared(&project, uses).unwrap();
        assert_eq!(files.read, [path("data")]);
        assert_eq!(files.looked_at, [path("listed")]);
        assert_eq!(files.written, [path("made")]);
    }

    #[test]
    fn a_file_that_vanished_after_it_was_read_is_refused() {
        let project = TestProject::new();
        let uses = vec![found_file(&project, "data", true)];
        fs::remove_file(project.place("data")).unwrap();
        let error = undeclared(&project, uses).err().unwrap();
        assert!(matches!(error.fact(), Some(StageInputError::TracedChanged { .. })));
    }

    #[test]
    fn a_folder_stands_for_all_in_it() {
        let paths = [".", "a", "a/b", "ab"].map(path).to_vec();
        assert_eq!(outermost(paths), [path("a"), path("ab")]);
    }
}
