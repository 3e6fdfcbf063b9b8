//! Finds the files of one side.

use std::path::{Path, PathBuf};

use super::formats::CRITERION_FILES;
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice, text,
    },
    formats::loaded_file::LoadedFile,
};

/// Reads a file, or the results in a folder. `path` names `place` in messages, and `counts` says which of the
/// files below a folder may be read.
pub fn gather(place: &Path, path: &str, counts: impl Fn(&Path) -> bool) -> Result<Vec<LoadedFile>> {
    if !place.is_dir() {
        return Ok(vec![LoadedFile::read(place, path)?]);
    }
    let mut names = Vec::new();
    for entry in walkdir::WalkDir::new(place).sort_by_file_name() {
        let entry = entry.doing("read", place)?;
        let name = entry.path().strip_prefix(place).expect("it lies below");
        let is_hidden = name.iter().any(|part| part.to_string_lossy().starts_with('.'));
        names.extend((entry.path().is_file() && !is_hidden && counts(name)).then(|| name.to_owned()));
    }
    // criterion keeps the run before, and much else, beside its latest.
    let is_criterion = |name: &PathBuf| CRITERION_FILES.iter().any(|own| name.ends_with(own));
    let is_latest =
        |name: &PathBuf| is_criterion(name) && name.parent().is_some_and(|folder| folder.ends_with("new"));
    if names.iter().any(is_latest) {
        names.retain(is_latest);
    } else if names.iter().any(|name| name.ends_with(CRITERION_FILES[1])) {
        names.retain(is_criterion);
    }
    let is_result = |name: &PathBuf| {
        ["json", "jsonl", "csv"]
            .iter()
            .any(|known| name.extension().is_some_and(|own| own.eq_ignore_ascii_case(known)))
    };
    let (names, others): (Vec<_>, Vec<_>) = names.into_iter().partition(is_result);
    if !others.is_empty() {
        let others = text::some_of(&Vec::from_iter(others.iter().map(|name| name.display())), 5);
        notice::warn(format_args!(
            "in {path}, these are not named as JSON or CSV, and are passed over: {others}"
        ));
    }
    if names.is_empty() {
        return Err(Error::bad_input(format!("the folder {path} has no JSON or CSV file")));
    }
    names
        .iter()
        .map(|name| LoadedFile::read(&place.join(name), Path::new(path).join(name).display()))
        .collect()
}

/// Reads what a user named. criterion keeps a benchmark's name and samples beside its estimates, so those come too.
pub fn gather_named(paths: &[String]) -> Result<Vec<LoadedFile>> {
    let mut found = Vec::new();
    for path in paths {
        found.extend(gather(path.as_ref(), path, |_| true)?);
    }
    for path in
        paths.iter().map(Path::new).filter(|path| CRITERION_FILES.iter().any(|own| path.ends_with(own)))
    {
        let set = CRITERION_FILES.map(|own| path.with_file_name(own));
        for beside in set.iter().filter(|_| set.iter().all(|file| file.is_file())) {
            if found.iter().all(|file| Path::new(&file.path) != beside) {
                found.push(LoadedFile::at(beside)?);
            }
        }
    }
    Ok(found)
}
