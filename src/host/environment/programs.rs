//! Finds the programs that a command runs, and the folders that interpreters live in.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{StagePath, body::Executable};

use crate::base::hashing;

/// Finds a program as `execvp` would, from `folder`.
pub fn resolve(program: &str, folder: &Path, search_path: Option<&str>) -> Option<PathBuf> {
    let runs =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let found = if program.contains('/') {
        Some(folder.join(program)).filter(runs)
    } else {
        std::env::split_paths(search_path.unwrap_or("/bin:/usr/bin"))
            .map(|entry| folder.join(entry).join(program))
            .find(runs)
    };
    Some(found?.components().collect())
}

/// Hashes each distinct program.
pub fn executables(programs: &[PathBuf]) -> Vec<Executable> {
    let mut seen = BTreeSet::new();
    let describe = |path: &PathBuf| {
        let file = hashing::hash_file(path).ok();
        Executable::builder().path(path.to_string_lossy()).maybe_digest(file.map(|file| file.digest)).build()
    };
    programs.iter().filter(|&path| seen.insert(path)).map(describe).collect()
}

fn is_interpreter_home(folder: &Path) -> bool {
    folder.join("pyvenv.cfg").is_file() || folder.join("conda-meta").is_dir()
}

/// Whether a file belongs to an interpreter or its libraries.
pub fn is_environment(file: &Path) -> bool {
    let is_library =
        |folder: &Path| folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3"));
    file.ancestors().any(|folder| is_library(folder) || is_interpreter_home(folder))
        || file.to_string_lossy().contains(".so")
}

/// The folders of the project at `root` that are environment, not data.
///
/// Those are the virtualenvs and conda environments at its top, in `folder`, or around any of
/// `paths`, and the hidden folders that `search_path` leads into, such as `.pyenv` in a home folder.
pub fn toolchains(
    root: &Path,
    folder: &Path,
    paths: &[PathBuf],
    search_path: Option<&str>,
) -> Vec<StagePath> {
    let searched: Vec<_> =
        std::env::split_paths(search_path.unwrap_or_default()).map(|entry| folder.join(entry)).collect();
    let listed = BTreeSet::from([root, folder])
        .into_iter()
        .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
    let listed =
        listed.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_file())).map(|entry| entry.path());
    let around = paths
        .iter()
        .chain(&searched)
        .flat_map(|path| path.ancestors().filter(|above| above.starts_with(root)));
    let homes = listed.chain(around.map(Path::to_owned)).filter(|folder| is_interpreter_home(folder));

    let tops = searched.iter().filter_map(|entry| entry.strip_prefix(root).ok()?.iter().next());
    let hidden = tops
        .filter(|top| top.to_string_lossy().starts_with('.') || *top == "node_modules")
        .map(|top| root.join(top));

    let name = |folder: PathBuf| StagePath::project().join(folder.strip_prefix(root).ok()?.to_str()?).ok();
    let found: BTreeSet<_> = homes.chain(hidden.filter(|top| top.is_dir())).filter_map(name).collect();
    let is_outermost = |path: &&StagePath| !found.iter().any(|other| other.path_to(path).is_some());
    found
        .iter()
        .filter(|path| StagePath::project().path_to(path).is_some())
        .filter(is_outermost)
        .cloned()
        .collect()
}
