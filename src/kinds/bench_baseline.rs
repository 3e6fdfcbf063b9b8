//! Finds the earlier run of a benchmark, in the ledger, that a new run is compared with.

use ledger_schema::{
    Digest,
    body::{BenchmarkStatus, StoredFile},
};
use stagelog_replay::benchmarks::Compared;

use crate::{
    base::{
        error::{Error, Result},
        notice,
    },
    formats::{bench::Settings, loaded_file::LoadedFile},
    store::objects::Objects,
};

impl Settings {
    /// The index and the files of the baseline for `second`, unless the first side must stand in.
    pub fn earlier(
        &self,
        name: &str,
        history: &[Compared],
        second: &[LoadedFile],
        objects: &Objects,
    ) -> Result<Option<(u64, Vec<LoadedFile>)>> {
        let Some(which) = &self.baseline else { return Ok(None) };
        let absent = format!("the ledger has no earlier run of the benchmark {name} to be its baseline");
        match baseline(which, history, second)? {
            Some(compared) => Ok(Some((compared.index, stored(&compared.result.second_files, objects)?))),
            None if self.first.is_empty() => {
                Err(Error::bad_input(absent).old_hint("check its name, or give a first side to start from"))
            }
            None => {
                notice::note(format_args!("{absent}, so the first side stands in"));
                Ok(None)
            }
        }
    }
}

/// The comparison in a benchmark's history that `which` means. `None` if a word means none yet.
fn baseline<'a>(which: &str, history: &'a [Compared], second: &[LoadedFile]) -> Result<Option<&'a Compared>> {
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
                Error::bad_input(format!("the benchmark's history has no comparison {which:?}")).old_hint(
                    "use first, last, last-pass, or an index or run that `stagelog bench history` lists",
                )
            })?)
        }
    })
}

pub fn stored(files: &[StoredFile], objects: &Objects) -> Result<Vec<LoadedFile>> {
    files
        .iter()
        .map(|file| Ok(LoadedFile { path: file.path.clone(), bytes: objects.read(&file.object)? }))
        .collect()
}
