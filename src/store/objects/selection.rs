//! Decides which entries of a declared folder count, and finds them.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, Metadata},
    io,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use globset::{GlobBuilder, GlobSet};
use ledger_schema::{StagePath, body::Spec, manifest::RawName};
use rayon::prelude::*;

use super::{DockerIgnore, FilePatternError};
use crate::base::{
    error::{Doing as _, Result},
    os::{
        files,
        files::{Stamp, has_own_name, os_path},
    },
};

const PYTHON_CACHE: &str = "__pycache__";

/// It does not pay to give a thread fewer entries of one folder than this.
const FEWEST_ENTRIES_PER_THREAD: usize = 1024;

/// The stamps of all that a path holds. The empty name is the path itself.
pub type Stamps = BTreeMap<RawName, Stamp>;

/// A file, link or folder that counts, at any depth below a declared folder.
pub(super) struct SelectedEntry {
    /// The entry's path from the declared folder.
    pub name: RawName,
    /// The entry's path on this host.
    pub place: PathBuf,
    /// For a link, this is the metadata of the link itself.
    pub metadata: Metadata,
}

/// Says which entries of a folder count.
#[derive(Clone, Default)]
pub struct Selection {
    exclude: GlobSet,
    /// More patterns, each for one declared folder.
    path_excludes: BTreeMap<StagePath, GlobSet>,
    skipped: Vec<PathBuf>,
    skips_python_caches: bool,
    skips_virtualenvs: bool,
    obeys_dockerignore: bool,
    /// Files, by their stamps, each with the place of another that is read instead.
    covers: Vec<(Stamp, PathBuf)>,
}

impl Selection {
    /// Leaves out what matches a pattern. One with no slash matches at any depth. Any other matches from the
    /// declared folder or from the project.
    pub fn excluding(patterns: &[String]) -> Result<Self> {
        Ok(Self { exclude: compile(patterns)?, ..Self::default() })
    }

    /// Leaves out what a stage excludes: from all its folders, and from single ones.
    pub fn of_spec(spec: &Spec) -> Result<Self> {
        let mut selection = Self::excluding(&spec.exclude)?;
        for (path, patterns) in &spec.path_excludes {
            selection.path_excludes.insert(path.clone(), compile(patterns)?);
        }
        Ok(selection)
    }

    /// Also leaves out Python's caches of bytecode, if `skips` is set. Python writes them beside all that it imports.
    pub fn skipping_python_caches(self, skips: bool) -> Self {
        Self { skips_python_caches: skips, ..self }
    }

    /// Also leaves out these places.
    pub fn skipping(mut self, places: impl IntoIterator<Item = PathBuf>) -> Self {
        self.skipped.extend(places);
        self
    }

    /// Also leaves out virtualenvs, which belong to the environment and not to the data.
    pub fn skipping_virtualenvs(self) -> Self {
        Self { skips_virtualenvs: true, ..self }
    }

    /// Also leaves out what a declared folder's `.dockerignore` names, if `obeys` is set.
    pub fn obeying_dockerignore(self, obeys: bool) -> Self {
        Self { obeys_dockerignore: obeys, ..self }
    }

    /// Has a scan read the file at `cover` wherever it meets the one at `place`.
    pub fn covering(mut self, place: &Path, cover: &Path) -> Self {
        if let Ok(metadata) = fs::metadata(place) {
            self.covers.push((Stamp::of(&metadata), cover.to_owned()));
        }
        self
    }

    pub(super) fn cover_of(&self, stamp: &Stamp) -> Option<&Path> {
        let (_, cover) = self.covers.iter().find(|(covered, _)| covered.is_same_file(stamp))?;
        Some(cover)
    }

    /// Says whether a pattern leaves out this path, or a folder above it.
    pub fn excludes(&self, path: &Path) -> bool {
        if path.ancestors().any(|above| self.exclude.is_match(above)) {
            return true;
        }
        self.path_excludes.keys().any(|folder| {
            let Ok(name) = path.strip_prefix(folder.as_str()) else { return false };
            self.excludes_from(folder, name)
        })
    }

    /// Says whether a pattern leaves out the entry `name` of a declared folder, or a folder above that entry.
    pub fn excludes_from(&self, folder: &StagePath, name: &Path) -> bool {
        name.ancestors().any(|above| above != Path::new("") && self.is_excluded(folder, above))
    }

    fn is_excluded(&self, folder: &StagePath, name: &Path) -> bool {
        let matches = |patterns: &GlobSet| {
            !patterns.is_empty()
                && (patterns.is_match(name) || patterns.is_match(Path::new(folder.as_str()).join(name)))
        };
        matches(&self.exclude) || self.path_excludes.get(folder).is_some_and(matches)
    }

    /// Lists what the patterns hide from the declared folder `path`. What lies in a hidden folder is not listed.
    pub fn hidden(&self, path: &StagePath, place: &Path) -> Vec<String> {
        let mut hidden = Vec::new();
        if self.exclude.is_empty() && !self.path_excludes.contains_key(path) {
            return hidden;
        }
        let mut entries = walkdir::WalkDir::new(place).min_depth(1).sort_by_file_name().into_iter();
        while let Some(Ok(entry)) = entries.next() {
            let name = entry.path().strip_prefix(place).expect("it lies below");
            let is_folder = entry.file_type().is_dir();
            let is_skipped = self.skips_entry(entry.path(), is_folder);
            let is_hidden = !is_skipped && self.is_excluded(path, name);
            if is_hidden {
                hidden.push(format!("{path}/{}", name.display()));
            }
            if is_folder && (is_skipped || is_hidden) {
                entries.skip_current_dir();
            }
        }
        hidden
    }

    /// Says whether a place is left out wherever it is declared, because it is stagelog's own or a virtualenv.
    pub(super) fn skips(&self, place: &Path) -> bool {
        self.skips_entry(place, place.is_dir())
    }

    fn skips_entry(&self, place: &Path, is_folder: bool) -> bool {
        has_own_name(place)
            || self.skipped.iter().any(|skipped| skipped == place)
            || (self.skips_python_caches && is_folder && place.ends_with(PYTHON_CACHE))
            || (self.skips_virtualenvs && is_folder && place.join("pyvenv.cfg").exists())
    }

    /// Lists what counts below the declared folder `path`, which is at `place` on this host.
    pub(super) fn walk(&self, path: &StagePath, place: &Path) -> Result<Vec<SelectedEntry>> {
        let dockerignore = if self.obeys_dockerignore { Some(DockerIgnore::of(place)?) } else { None };
        let walk = SelectionWalk {
            selection: self,
            declared: path,
            prefix_bytes: place.join("").as_os_str().len(),
            dockerignore,
        };
        walk.entries_below(place)
    }

    /// Stamps the files and links at `place` without reading them, and the place itself.
    pub fn stamps(&self, path: &StagePath, place: &Path) -> Result<Stamps> {
        let Some(own) = files::if_present(fs::symlink_metadata(place)).doing("read", place)? else {
            return Ok(Stamps::new());
        };
        // A link that leads nowhere is stamped itself.
        let target = fs::metadata(place).unwrap_or(own);
        let entries = if target.is_dir() { self.walk(path, place)? } else { Vec::new() };
        let mut stamps: Stamps = entries
            .into_iter()
            .filter(|entry| !entry.metadata.is_dir())
            .map(|entry| (entry.name, Stamp::of(&entry.metadata)))
            .collect();
        stamps.insert(RawName::from(&b""[..]), Stamp::of(&target));
        Ok(stamps)
    }
}

/// Compiles patterns. One with no slash matches at any depth.
fn compile(patterns: &[String]) -> Result<GlobSet> {
    let mut exclude = GlobSet::builder();
    for pattern in patterns {
        let pattern = pattern.trim_end_matches('/');
        let anchored = if pattern.contains('/') {
            pattern.trim_start_matches("./").to_owned()
        } else {
            format!("**/{pattern}")
        };
        let glob = GlobBuilder::new(&anchored)
            .literal_separator(true)
            .build()
            .map_err(|source| FilePatternError::Malformed { pattern: pattern.to_owned(), source })?;
        exclude.add(glob);
    }
    Ok(exclude.build().map_err(|source| FilePatternError::UnusableExclusions { source })?)
}

/// Says whether a path is one of Python's folders of bytecode, or a file that Python or Numba keeps in one.
pub fn is_in_python_cache(path: &Path) -> bool {
    if path.ends_with(PYTHON_CACHE) {
        return true;
    }
    // A file that is still being written has a further suffix.
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_compiled = name.split('.').skip(1).any(|suffix| ["pyc", "nbi", "nbc"].contains(&suffix));
    is_compiled && files::parent(path).ends_with(PYTHON_CACHE)
}

/// One walk through a declared folder.
struct SelectionWalk<'a> {
    selection: &'a Selection,
    /// The folder's path in the project.
    declared: &'a StagePath,
    /// The length of the folder's path on this host, with a last slash. An entry's name is what follows that.
    prefix_bytes: usize,
    dockerignore: Option<DockerIgnore>,
}

impl SelectionWalk<'_> {
    /// Goes down a level at a time, so that all cores can read the folders of one level.
    fn entries_below(&self, top: &Path) -> Result<Vec<SelectedEntry>> {
        let mut found = Vec::new();
        let mut folders = vec![top.to_owned()];
        while !folders.is_empty() {
            let level =
                folders.par_iter().map(|folder| self.entries_in(folder)).collect::<Result<Vec<_>>>()?;
            folders.clear();
            for entry in level.into_iter().flatten() {
                if entry.metadata.is_dir() {
                    folders.push(entry.place.clone());
                }
                found.push(entry);
            }
        }
        if self.has_exceptions() {
            self.drop_needless_hidden_folders(&mut found);
        }
        Ok(found)
    }

    fn entries_in(&self, folder: &Path) -> Result<Vec<SelectedEntry>> {
        let entries = fs::read_dir(folder).doing("read", folder)?;
        let entries = entries.collect::<io::Result<Vec<_>>>().doing("read", folder)?;
        entries
            .into_par_iter()
            .with_min_len(FEWEST_ENTRIES_PER_THREAD)
            .filter_map(|entry| self.select(&entry).transpose())
            .collect()
    }

    /// Returns `None` for an entry that does not count.
    fn select(&self, entry: &fs::DirEntry) -> Result<Option<SelectedEntry>> {
        let place = entry.path();
        let name = RawName::from(&place.as_os_str().as_bytes()[self.prefix_bytes..]);
        let is_folder = entry.file_type().doing("read", &place)?.is_dir();
        let selection = self.selection;
        if selection.skips_entry(&place, is_folder) || selection.is_excluded(self.declared, os_path(&name)) {
            return Ok(None);
        }
        // A hidden folder must still be entered if an exception could lie in it.
        if self.is_hidden(&name) && !(is_folder && self.has_exceptions()) {
            return Ok(None);
        }
        let metadata = entry.metadata().doing("read", &place)?;
        Ok(Some(SelectedEntry { name, place, metadata }))
    }

    fn is_hidden(&self, name: &RawName) -> bool {
        self.dockerignore.as_ref().is_some_and(|rules| rules.hides(os_path(name)))
    }

    fn has_exceptions(&self) -> bool {
        self.dockerignore.as_ref().is_some_and(DockerIgnore::has_exceptions)
    }

    /// A folder that `.dockerignore` hides stays only for the sake of an exception in it.
    fn drop_needless_hidden_folders(&self, found: &mut Vec<SelectedEntry>) {
        let mut needed = HashSet::new();
        for entry in found.iter().filter(|entry| !self.is_hidden(&entry.name)) {
            needed.extend(entry.place.ancestors().map(Path::to_owned));
        }
        found.retain(|entry| needed.contains(&entry.place));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes the files in a folder that is declared as `data`, and returns the names that count.
    fn selected(selection: &Selection, files: &[(&str, &str)]) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let entries = selection.walk(&"data".parse().unwrap(), folder.path()).unwrap();
        let mut names: Vec<_> = entries.iter().map(|entry| entry.name.to_string()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_pattern_with_a_slash_is_anchored_and_one_without_is_not() {
        let selection = Selection::excluding(&["*.tmp".into(), "data/top".into(), "a/b".into()]).unwrap();
        let files = [("top", ""), ("a/top", ""), ("a/b", ""), ("a/c.tmp", "")];
        assert_eq!(selected(&selection, &files), ["a", "a/top"]);
    }

    #[test]
    fn our_own_files_never_count() {
        let files = [(".stagelog/journal", ""), (".stagelog-draft", ""), (".stagelogs", "")];
        assert_eq!(selected(&Selection::default(), &files), [".stagelogs"]);
    }

    #[test]
    fn an_ignored_folder_stays_only_for_an_exception_in_it() {
        let selection = Selection::default().obeying_dockerignore(true);
        let files = [(".dockerignore", "*\n!a/kept"), ("a/kept", ""), ("a/gone", ""), ("b/gone", "")];
        assert_eq!(selected(&selection, &files), [".dockerignore", "a", "a/kept"]);
    }
}
