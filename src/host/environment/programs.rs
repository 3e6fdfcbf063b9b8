//! Finds the programs that a command runs, and the folders that interpreters live in.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{StagePath, body::Executable};

use crate::base::hashing;

/// Where `execvp` looks if PATH is not set.
const DEFAULT_SEARCH_PATH: &str = "/bin:/usr/bin";

/// Finds a program as `execvp` would, from `folder`.
pub fn resolve(program: &str, folder: &Path, search_path: Option<&str>) -> Option<PathBuf> {
    let candidates = if program.contains('/') {
        vec![folder.join(program)]
    } else {
        let entries = std::env::split_paths(search_path.unwrap_or(DEFAULT_SEARCH_PATH));
        entries.map(|entry| folder.join(entry).join(program)).collect()
    };
    let found = candidates.iter().find(|path| is_executable(path))?;
    // Joining the components again drops each `.` and doubled slash.
    Some(found.components().collect())
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

/// Hashes each distinct program. One that cannot be read is listed with no digest.
pub fn executables(programs: &[PathBuf]) -> Vec<Executable> {
    let mut seen = BTreeSet::new();
    let mut executables = Vec::new();
    for path in programs {
        if seen.insert(path) {
            let digest = hashing::hash_file(path).ok().map(|file| file.digest);
            executables.push(Executable::builder().path(path.to_string_lossy()).maybe_digest(digest).build());
        }
    }
    executables
}

/// Says whether a folder is a virtualenv or a conda environment.
pub fn is_python_environment(folder: &Path) -> bool {
    folder.join("pyvenv.cfg").is_file() || folder.join("conda-meta").is_dir()
}

/// Returns the folders of the project at `root` that are environment, and not data.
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

    let mut folders = subfolders(root);
    if folder != root {
        folders.extend(subfolders(folder));
    }
    for path in paths.iter().chain(&searched) {
        let around = path.ancestors().filter(|above| above.starts_with(root));
        folders.extend(around.map(Path::to_owned));
    }
    folders.retain(|folder| is_python_environment(folder));
    folders.extend(searched.iter().filter_map(|entry| tool_folder_around(root, entry)));

    let names: BTreeSet<_> = folders.iter().filter_map(|folder| name_in_project(root, folder)).collect();
    let mut toolchains = Vec::new();
    for name in &names {
        let is_below_project = StagePath::project().path_to(name).is_some();
        let is_inside_another = names.iter().any(|other| other.path_to(name).is_some());
        if is_below_project && !is_inside_another {
            toolchains.push(name.clone());
        }
    }
    toolchains
}

/// Lists what may be a folder in `folder`. That includes links.
fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    let is_no_file = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| !kind.is_file());
    entries.flatten().filter(is_no_file).map(|entry| entry.path()).collect()
}

/// Returns the folder at the top of the project that `path` lies in, if that is hidden or is `node_modules`.
fn tool_folder_around(root: &Path, path: &Path) -> Option<PathBuf> {
    let top_name = path.strip_prefix(root).ok()?.iter().next()?;
    let holds_tools = top_name.to_string_lossy().starts_with('.') || top_name == "node_modules";
    let top = root.join(top_name);
    if holds_tools && top.is_dir() { Some(top) } else { None }
}

fn name_in_project(root: &Path, folder: &Path) -> Option<StagePath> {
    let relative = folder.strip_prefix(root).ok()?.to_str()?;
    StagePath::project().join(relative).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt as _;

    use tempfile::TempDir;

    use super::*;

    fn make_file(path: &Path, mode: u32) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }

    #[test]
    fn the_first_executable_on_the_path_is_found() {
        let folder = TempDir::new().unwrap();
        let root = folder.path();
        make_file(&root.join("a/tool"), 0o644);
        make_file(&root.join("b/tool"), 0o755);
        assert_eq!(resolve("tool", root, Some("a:./b")), Some(root.join("b/tool")));
        assert_eq!(resolve("a/tool", root, Some("b")), None);
    }

    #[test]
    fn only_the_outermost_environments_and_searched_hidden_folders_are_toolchains() {
        let folder = TempDir::new().unwrap();
        let root = folder.path();
        for file in ["venv/pyvenv.cfg", "venv/inner/pyvenv.cfg", ".pyenv/bin/python", ".cache/a", "bin/tool"]
        {
            make_file(&root.join(file), 0o644);
        }
        let found = toolchains(root, root, &[root.join("venv/inner/bin")], Some(".pyenv/bin:bin"));
        assert_eq!(found, [".pyenv", "venv"].map(|name| StagePath::project().join(name).unwrap()));
    }
}
