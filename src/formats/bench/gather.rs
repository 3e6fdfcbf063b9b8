//! Finds and loads the result files of one side of a comparison.

use std::path::{Path, PathBuf};

use super::{
    BenchReadError,
    readers::{CRITERION_ESTIMATES, CRITERION_FILES},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        text::some_of,
    },
    formats::loaded_file::LoadedFile,
};

const RESULT_EXTENSIONS: [&str; 3] = ["json", "jsonl", "csv"];

/// Loads the file at `place`, or the result files in the folder there. `path` names `place` in messages, and
/// `may_read` says which of the files below a folder count.
pub fn gather(place: &Path, path: &str, may_read: impl Fn(&Path) -> bool) -> Result<Vec<LoadedFile>> {
    if !place.is_dir() {
        return Ok(vec![LoadedFile::read(place, path)?]);
    }
    let mut names = names_below(place, may_read)?;
    narrow_to_criterion_run(&mut names);

    let (results, others): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| is_named_as_result(name));
    if !others.is_empty() {
        let others: Vec<_> = others.iter().map(|name| name.display()).collect();
        notice::warn(format_args!(
            "in {path}, these are not named as JSON or CSV, and are passed over: {}",
            some_of(&others, 5)
        ));
    }
    if results.is_empty() {
        return Err(BenchReadError::NoResultFiles { path: path.to_owned() }.into());
    }

    let mut files = Vec::new();
    for name in &results {
        files.push(LoadedFile::read(&place.join(name), Path::new(path).join(name).display())?);
    }
    Ok(files)
}

/// Lists the files below `folder` that are not hidden, in order, by their paths from there.
fn names_below(folder: &Path, may_read: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let entry = entry.doing("read", folder)?;
        let name = entry.path().strip_prefix(folder).expect("it lies below");
        let is_hidden = name.iter().any(|part| part.to_string_lossy().starts_with('.'));
        if entry.path().is_file() && !is_hidden && may_read(name) {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

/// Keeps only the results of criterion's latest run, if the folder is criterion's. It holds the run before that
/// too, and much else.
fn narrow_to_criterion_run(names: &mut Vec<PathBuf>) {
    if names.iter().any(|name| is_of_latest_criterion_run(name)) {
        names.retain(|name| is_of_latest_criterion_run(name));
    } else if names.iter().any(|name| name.ends_with(CRITERION_ESTIMATES)) {
        // The user has named the folder of one run.
        names.retain(|name| is_criterion_file(name));
    }
}

fn is_criterion_file(path: &Path) -> bool {
    CRITERION_FILES.iter().any(|name| path.ends_with(name))
}

fn is_of_latest_criterion_run(path: &Path) -> bool {
    is_criterion_file(path) && path.parent().is_some_and(|folder| folder.ends_with("new"))
}

fn is_named_as_result(path: &Path) -> bool {
    let Some(extension) = path.extension() else { return false };
    RESULT_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// Loads the files and folders that a user named.
pub fn gather_named(paths: &[String]) -> Result<Vec<LoadedFile>> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(gather(Path::new(path), path, |_| true)?);
    }
    for path in paths {
        add_criterion_siblings(Path::new(path), &mut files)?;
    }
    Ok(files)
}

/// If `path` is one of a full set of criterion's files, loads the rest of the set too. criterion keeps a
/// benchmark's name and samples beside its estimates.
fn add_criterion_siblings(path: &Path, files: &mut Vec<LoadedFile>) -> Result<()> {
    if !is_criterion_file(path) {
        return Ok(());
    }
    let siblings = CRITERION_FILES.map(|name| path.with_file_name(name));
    if !siblings.iter().all(|sibling| sibling.is_file()) {
        return Ok(());
    }
    for sibling in &siblings {
        let is_loaded = files.iter().any(|file| Path::new(&file.path) == sibling);
        if !is_loaded {
            files.push(LoadedFile::at(sibling)?);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Gathers a folder that holds files of these names, and returns the paths of those that were loaded.
    fn gathered(names: &[&str]) -> Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "{}").unwrap();
        }
        let files = gather(folder.path(), "r", |_| true)?;
        Ok(files.into_iter().map(|file| file.path).collect())
    }

    #[test]
    fn hidden_files_and_those_of_other_types_are_passed_over() {
        assert_eq!(
            gathered(&["b.CSV", "a.json", ".old/c.json", "log.txt"]).unwrap(),
            ["r/a.json", "r/b.CSV"]
        );
        let error = gathered(&["log.txt"]).unwrap_err();
        assert!(matches!(error.fact(), Some(BenchReadError::NoResultFiles { .. })));
    }

    #[test]
    fn only_criterions_latest_run_counts() {
        let names = ["fib/base/estimates.json", "fib/new/estimates.json", "fib/new/tukey.json"];
        assert_eq!(gathered(&names).unwrap(), ["r/fib/new/estimates.json"]);
    }
}
