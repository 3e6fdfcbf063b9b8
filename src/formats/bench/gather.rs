//! Finds the files of one side: in a folder, or in the ledger.

use std::path::{Path, PathBuf};

use ledger_schema::{
    Digest,
    body::{BenchmarkStatus, StoredFile},
};
use stagelog_replay::benchmarks::Compared;

use super::{Settings, formats::CRITERION_FILES};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        terminal,
    },
    formats::evidence::Exhibit,
    store::objects::Objects,
};

/// Reads a file, or the results in a folder. `path` names `place` in messages, and `counts` says which of the
/// files below a folder may be read.
pub fn gather(place: &Path, path: &str, counts: impl Fn(&Path) -> bool) -> Result<Vec<Exhibit>> {
    if !place.is_dir() {
        return Ok(vec![Exhibit::read(place, path)?]);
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
        let others = terminal::some_of(&Vec::from_iter(others.iter().map(|name| name.display())), 5);
        terminal::warn(format_args!(
            "in {path}, these are not named as JSON or CSV, and are passed over: {others}"
        ));
    }
    if names.is_empty() {
        return Err(Error::bad_input(format!("the folder {path} has no JSON or CSV file")));
    }
    names.iter().map(|name| Exhibit::read(&place.join(name), Path::new(path).join(name).display())).collect()
}

/// Reads what a user named. criterion keeps a benchmark's name and samples beside its estimates, so those come too.
pub fn gather_named(paths: &[String]) -> Result<Vec<Exhibit>> {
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
                found.push(Exhibit::at(beside)?);
            }
        }
    }
    Ok(found)
}

impl Settings {
    /// The index and the files of the baseline for `second`, unless the first side must stand in.
    pub fn earlier(
        &self,
        name: &str,
        history: &[Compared],
        second: &[Exhibit],
        objects: &Objects,
    ) -> Result<Option<(u64, Vec<Exhibit>)>> {
        let Some(which) = &self.baseline else { return Ok(None) };
        let absent = format!("the ledger has no earlier run of the benchmark {name} to be its baseline");
        match baseline(which, history, second)? {
            Some(compared) => Ok(Some((compared.index, stored(&compared.result.second_files, objects)?))),
            None if self.first.is_empty() => {
                Err(Error::bad_input(absent).hint("check its name, or give a first side to start from"))
            }
            None => {
                terminal::note(format_args!("{absent}, so the first side stands in"));
                Ok(None)
            }
        }
    }
}

/// The comparison in a benchmark's history that `which` means. `None` if a word means none yet.
fn baseline<'a>(which: &str, history: &'a [Compared], second: &[Exhibit]) -> Result<Option<&'a Compared>> {
    let passed = |compared: &&Compared| compared.result.status == BenchmarkStatus::Pass;
    let digests: Vec<_> = second.iter().map(|file| Digest::of(&file.bytes)).collect();
    Ok(match which {
        "first" => history.iter().find(passed),
        // Files that failed would pass against themselves.
        "last" => history.iter().rfind(|compared| passed(compared) || compared.result.second != digests),
        "last-pass" => history.iter().rfind(passed),
        _ => {
            let by_index = history.iter().find(|compared| compared.index.to_string() == which);
            let by_run = || {
                history
                    .iter()
                    .rfind(|compared| which.len() >= 8 && compared.run.to_string().starts_with(which))
            };
            Some(by_index.or_else(by_run).ok_or_else(|| {
                Error::bad_input(format!("the benchmark's history has no comparison {which:?}")).hint(
                    "use first, last, last-pass, or an index or run that `stagelog bench history` lists",
                )
            })?)
        }
    })
}

pub fn stored(files: &[StoredFile], objects: &Objects) -> Result<Vec<Exhibit>> {
    files
        .iter()
        .map(|file| Ok(Exhibit { path: file.path.clone(), bytes: objects.read(&file.object)? }))
        .collect()
}
