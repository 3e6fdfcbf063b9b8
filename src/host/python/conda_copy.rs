//! A private copy of a conda environment, in which single packages can be put back as they were recorded.
//!
//! A conda program finds its libraries beside itself, so no search path can give it another version of one. The files
//! must change places instead. The copy keeps one path throughout, because a stage may write that path into an output.
//!
//! Invariant: the original environment is only read. The copy shares no file with it, and no link in the copy is
//! followed when files change places.
//!
//! Checked by `vary_names_just_the_conda_packages_to_blame` in `tests/cli/env.rs`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Component, Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::body::{LockedPackage, OriginKind, PythonLock};
use walkdir::WalkDir;

use super::{Hashing, PythonError, conda, digests::DigestCache, installers::PackageSource, label};
use crate::base::{
    error::{Doing as _, Result},
    os::{files, signals},
};

/// A base environment keeps the downloads and all other environments in these folders.
const NOT_COPIED: [&str; 2] = ["pkgs", "envs"];

/// First each package that may be undone is added, then the copy is filled, and then it can be arranged at will.
pub struct CondaCopy {
    original: PathBuf,
    /// The lock of the original.
    lock: PythonLock,
    /// This folder holds the copy, and the files that wait for their turn in it.
    folder: PathBuf,
    swaps: BTreeMap<String, PackageSwap>,
    /// The names of the packages that are undone at the moment.
    undone: Mutex<Option<BTreeSet<String>>>,
}

/// The files of one package, by their paths in an environment. A side that does not have the package has none.
struct PackageSwap {
    present: BTreeSet<PathBuf>,
    recorded: BTreeSet<PathBuf>,
}

impl CondaCopy {
    /// Plans a copy in `folder` of the environment at `original`, which has this `lock`.
    pub fn new(original: &Path, lock: &PythonLock, folder: PathBuf) -> Self {
        Self {
            original: original.to_owned(),
            lock: lock.clone(),
            folder,
            swaps: BTreeMap::new(),
            undone: Mutex::default(),
        }
    }

    pub fn prefix(&self) -> PathBuf {
        self.folder.join("env")
    }

    fn present_files(&self) -> PathBuf {
        self.folder.join("present")
    }

    fn recorded_files(&self, name: &str) -> PathBuf {
        self.folder.join(format!("recorded-{name}"))
    }

    /// Says whether no package can be undone.
    pub fn is_empty(&self) -> bool {
        self.swaps.is_empty()
    }

    /// Makes it possible to take out a package that the record does not have. Returns what is wrong if it is not.
    pub fn add_removal(&mut self, name: &str) -> Option<String> {
        self.add_swap(name, BTreeSet::new())
    }

    /// Fetches a recorded package, so that it can take the place of the present one. Returns what is wrong if it
    /// cannot.
    pub fn add_recorded(
        &mut self,
        package: &LockedPackage,
        source: &PackageSource,
    ) -> Result<Option<String>> {
        // The installer runs a package's scripts before its files can be checked, so the archive must be known.
        if package.origin.sha256.is_none() && source.wheels.is_none() {
            return Ok(Some(format!(
                "the record has no digest of the archive of {}; pass --wheels",
                label(package)
            )));
        }
        // It is installed at the copy's own path, which the installer writes into some of its files.
        let prefix = self.prefix();
        let mut fault = self.install(package, None, source)?;
        // Only beside a Python does the installer know where to put a package that fits any Python.
        let mut present = self.lock.packages.iter();
        let python = present.find(|other| other.name == "python" && other.origin.kind == OriginKind::Conda);
        if fault.is_some() && python.is_some() && package.name != "python" {
            fault = self.install(package, python, source)?;
        }
        if fault.is_some() {
            files::remove(&prefix);
            return Ok(fault);
        }
        let recorded = files_of(&package.name, &prefix);
        fs::rename(&prefix, self.recorded_files(&package.name)).doing("move", &prefix)?;
        Ok(self.add_swap(&package.name, recorded))
    }

    /// Installs just `package`, and `python` if that is given. Returns what is wrong unless it has its signed files.
    fn install(
        &self,
        package: &LockedPackage,
        python: Option<&LockedPackage>,
        source: &PackageSource,
    ) -> Result<Option<String>> {
        let prefix = self.prefix();
        files::remove(&prefix);
        files::create_folder(&self.folder)?;
        let mut wanted = self.lock.clone();
        wanted.packages = python.into_iter().chain([package]).cloned().collect();
        match source.create_conda(&wanted, &prefix) {
            Ok(()) => {}
            Err(error) if error.fact::<PythonError>().is_some() => {
                return Ok(Some(format!("{} cannot be had ({error})", label(package))));
            }
            Err(error) => return Err(error),
        }
        if let Some(installed) = conda::package(&package.name, &prefix)
            && Some(DigestCache::open(&prefix, Hashing::Afresh).digest(&installed.files)) == package.files
        {
            return Ok(None);
        }
        Ok(Some(format!("{} can be had only with other files", label(package))))
    }

    fn add_swap(&mut self, name: &str, recorded: BTreeSet<PathBuf>) -> Option<String> {
        let present = files_of(name, &self.original);
        // The copy has the same links, and one of them may lead to the user's own files.
        for file in present.union(&recorded) {
            if let Some(link) = files::link_above(&self.original, &self.original.join(file)) {
                return Some(format!("{name} has files behind the link {}", link.display()));
            }
        }
        self.swaps.insert(name.to_owned(), PackageSwap { present, recorded });
        None
    }

    /// Returns every path at which an arrangement may have another file than the original.
    fn changing_files(&self) -> BTreeSet<&PathBuf> {
        self.swaps.values().flat_map(|swap| swap.present.union(&swap.recorded)).collect()
    }

    /// Copies the original. Call this once, after all packages were added.
    pub fn fill(&self) -> Result<()> {
        let prefix = self.prefix();
        let walk = WalkDir::new(&self.original).into_iter().filter_entry(|entry| {
            entry.depth() != 1 || !NOT_COPIED.iter().any(|name| entry.file_name() == *name)
        });
        for entry in walk {
            signals::check()?;
            let entry = entry.doing("read", &self.original)?;
            let place =
                prefix.join(entry.path().strip_prefix(&self.original).expect("it lies in the original"));
            if entry.depth() == 0 || entry.file_type().is_dir() {
                files::create_folder(&place)?;
            } else if entry.file_type().is_symlink() {
                let target = fs::read_link(entry.path()).doing("read", entry.path())?;
                symlink(target, &place).doing("link", &place)?;
            } else if entry.file_type().is_file() {
                copy_with_time(entry.path(), &place).doing("copy", entry.path())?;
            }
        }
        self.rewrite_prefix()?;

        for file in self.changing_files() {
            if is_file_or_link(&prefix.join(file)) {
                link(&prefix.join(file), &self.present_files().join(file))?;
            }
        }
        Ok(())
    }

    /// Has the copy's scripts and other texts name the copy. Otherwise a script would start the original's Python.
    fn rewrite_prefix(&self) -> Result<()> {
        let prefix = self.prefix();
        let mut places = files::entries_of(&prefix.join("bin"));
        places.extend(conda::files_with_prefix(&prefix));
        places.sort();
        places.dedup();
        let original = self.original.to_string_lossy();
        for place in places {
            if !is_inside(&place, &prefix) || files::link_at_or_above(&prefix, &place).is_some() {
                continue;
            }
            // A binary cannot take a path of another length, and goes on naming the original.
            let Ok(text) = fs::read_to_string(&place) else { continue };
            if text.contains(&*original) && !text.contains('\0') {
                // The file may be read-only, so it is made anew.
                let permissions = place.metadata().doing("read", &place)?.permissions();
                files::remove(&place);
                fs::write(&place, text.replace(&*original, &prefix.to_string_lossy()))
                    .doing("write", &place)?;
                fs::set_permissions(&place, permissions).doing("write", &place)?;
            }
        }
        Ok(())
    }

    /// Gives the copy the packages named in `undone` as they were recorded, and all others as the original has them.
    pub fn arrange(&self, undone: &BTreeSet<String>) -> Result<()> {
        let mut arranged = self.undone.lock().unwrap();
        if arranged.as_ref() == Some(undone) {
            return Ok(());
        }
        *arranged = None;
        self.remove_changing_files();

        // This maps each file that is wanted to the folder that has it.
        let mut sources = BTreeMap::new();
        for file in self.changing_files() {
            let is_undone = undone.iter().any(|name| self.swaps[name].present.contains(file));
            if !is_undone && is_file_or_link(&self.present_files().join(file)) {
                sources.insert(file, self.present_files());
            }
        }
        for name in undone {
            for file in &self.swaps[name].recorded {
                sources.insert(file, self.recorded_files(name));
            }
        }
        let prefix = self.prefix();
        for (file, folder) in sources {
            let place = prefix.join(file);
            // One version of a package may have a link where another has a folder.
            if files::link_above(&prefix, &place).is_none() {
                files::remove(&place);
                link(&folder.join(file), &place)?;
            }
        }
        *arranged = Some(undone.clone());
        Ok(())
    }

    fn remove_changing_files(&self) {
        let prefix = self.prefix();
        let mut folders = BTreeSet::new();
        // A link comes before the paths below it, and so is gone before it could be followed.
        for file in self.changing_files() {
            // Each arrangement has only some of these files.
            let _ = fs::remove_file(prefix.join(file));
            folders.extend(file.ancestors().skip(1));
        }
        for folder in folders.into_iter().rev() {
            // Python could take the bytecode of one version for that of another, and an empty folder for a package.
            files::remove(&prefix.join(folder).join("__pycache__"));
            let _ = fs::remove_dir(prefix.join(folder));
        }
    }
}

/// Returns the files of the conda package `name`, by their paths from `prefix`.
fn files_of(name: &str, prefix: &Path) -> BTreeSet<PathBuf> {
    let mut paths = BTreeSet::new();
    let Some(package) = conda::package(name, prefix) else { return paths };
    for place in package.files.places().map(PathBuf::from) {
        if is_inside(&place, prefix) && is_file_or_link(&place) {
            paths.extend(place.strip_prefix(prefix).map(Path::to_owned));
        }
    }
    paths
}

/// Says whether a path that a package lists stays below `prefix`.
fn is_inside(place: &Path, prefix: &Path) -> bool {
    let Ok(path) = place.strip_prefix(prefix) else { return false };
    path.components().all(|part| matches!(part, Component::Normal(_)))
}

fn is_file_or_link(place: &Path) -> bool {
    place.is_symlink() || place.is_file()
}

/// Python uses a module's bytecode only while the source keeps its time.
fn copy_with_time(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    File::open(to)?.set_modified(from.metadata()?.modified()?)
}

/// Gives a file, or a symbolic link itself, a second name.
fn link(from: &Path, to: &Path) -> Result<()> {
    files::create_folder(files::parent(to))?;
    fs::hard_link(from, to).doing("link", to)
}
