//! Finds the files of one side: in a folder, or in the ledger.

use std::path::{Path, PathBuf};

use ledger_schema::body::{BenchmarkStatus, StoredFile};
use stagelog_replay::benchmarks::{self, Compared};

use super::{Settings, formats::CRITERION_FILES};
use crate::{
    data::evidence::Exhibit,
    error::{Doing as _, Error, Result},
    ledger::Ledger,
    objects::Objects,
    terminal,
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
        let is_result = name
            .extension()
            .is_some_and(|extension| ["json", "jsonl", "csv"].iter().any(|known| extension == *known));
        let is_hidden = entry.file_name().to_string_lossy().starts_with('.');
        names.extend(
            (entry.path().is_file() && is_result && !is_hidden && counts(name)).then(|| name.to_owned()),
        );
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
    if names.is_empty() {
        return Err(Error::bad_input(format!("the folder {path} has no JSON or CSV file")));
    }
    names.iter().map(|name| Exhibit::read(&place.join(name), Path::new(path).join(name).display())).collect()
}

impl Settings {
    /// The index and the files of the baseline, unless the first side must stand in.
    pub fn earlier(&self, name: &str, ledger: &Ledger) -> Result<Option<(u64, Vec<Exhibit>)>> {
        let Some(which) = &self.baseline else { return Ok(None) };
        let history = ledger.locked(|locked| Ok(benchmarks::history(locked.state(), name)?))?;
        let absent = format!("the ledger has no earlier run of the benchmark {name} to be its baseline");
        match baseline(which, &history)? {
            Some(compared) => {
                Ok(Some((compared.index, stored(&compared.result.second_files, ledger.objects())?)))
            }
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
fn baseline<'a>(which: &str, history: &'a [Compared]) -> Result<Option<&'a Compared>> {
    Ok(match which {
        "first" => history.first(),
        "last" => history.last(),
        "last-pass" => history.iter().rfind(|compared| compared.result.status == BenchmarkStatus::Pass),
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
