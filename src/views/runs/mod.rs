//! Lists the successful runs of stages with their parameters, their metrics and the verdicts of their replays.

mod choice;
mod inheritance;
mod table;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ledger_schema::{
    PublicKey, RunId, StageName, Time,
    body::{Parameter, Verdict},
};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use stagelog_replay::{history, reuse};

use self::inheritance::ParameterInheritance;
pub use self::{
    choice::{RunChoice, RunCondition, compare_values},
    table::{RunTable, in_words},
};
use super::report::stage_verdict;
use crate::{
    audit::{ancestry::RunArchive, audited},
    base::error::Result,
    store::ledger::Ledger,
};

/// What `stagelog runs --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct RunsOutput {
    /// The runs, the oldest first unless they are sorted.
    pub runs: Vec<ListedRun>,
}

/// One successful run of a stage. A later reuse of it by the same stage is not listed apart.
#[derive(Serialize, JsonSchema)]
pub struct ListedRun {
    /// Whether it, or a reuse of it, is the stage's latest success.
    pub current: bool,
    /// The index of its `stage.finished` event.
    pub index: u64,
    /// Its metrics, by their names.
    pub metrics: BTreeMap<String, Value>,
    /// Its parameters, by their keys.
    pub params: BTreeMap<String, Value>,
    /// The run's id, which `restore --run` takes.
    pub run: RunId,
    /// The stage's name.
    pub stage: StageName,
    /// When it finished.
    pub time: Time,
    /// The other parameters of the runs that it read from, as far as those agree.
    pub upstream_params: BTreeMap<String, Value>,
    /// The weakest verdict of its replays. It is null if there was none.
    pub verdict: Option<Verdict>,
}

impl ListedRun {
    pub fn has_values(&self) -> bool {
        !self.params.is_empty() || !self.metrics.is_empty()
    }

    pub fn parameter(&self, key: &str) -> Option<&Value> {
        self.params.get(key).or_else(|| self.upstream_params.get(key))
    }

    /// Returns the metric of this name, or else the parameter.
    fn value(&self, name: &str) -> Option<&Value> {
        self.metrics.get(name).or_else(|| self.parameter(name))
    }
}

/// Verifies the ledger, and lists the runs that `choice` means.
pub fn list(ledger: &Ledger, trust: Option<PublicKey>, choice: &RunChoice<'_>) -> Result<RunsOutput> {
    let (_, archive) = audited::runs(ledger, trust)?;
    let mut runs = Vec::new();
    for_each_run(&archive, |run| runs.push(run))?;
    // The archive's memory is freed before the table takes its own.
    drop(archive);
    Ok(RunsOutput { runs: choice.apply(runs)? })
}

/// Shows `visit` all runs, the oldest first.
pub fn for_each_run(archive: &RunArchive, mut visit: impl FnMut(ListedRun)) -> Result<()> {
    let mut current_work = HashMap::new();
    for latest in history::stages(archive.history())?.into_iter().filter_map(|stage| stage.success) {
        current_work.insert(latest.name, archive.work_of(latest.index)?);
    }
    let mut inheritance = ParameterInheritance::in_runs(archive);
    let mut listed_reuses = BTreeSet::new();
    for step in archive.steps() {
        let step = step?;
        let params = parameter_values(&step.run.spec().parameters);
        let upstream_params = inheritance.upstream_of_next(&step, &params)?;
        let run = step.run;

        let work = archive.work_of(run.index)?;
        if work != run.index {
            let is_of_own_stage = reuse::origin(&run).stage == run.name;
            if is_of_own_stage || !listed_reuses.insert((run.name.clone(), work)) {
                continue;
            }
        }
        let verdicts: Vec<_> =
            archive.replays_of_work(work)?.iter().map(|one| one.replayed.verdict).collect();
        visit(ListedRun {
            current: current_work.get(&run.name) == Some(&work),
            index: run.index,
            metrics: run.finished.metrics,
            params,
            run: run.run,
            stage: run.name,
            time: step.time,
            upstream_params,
            verdict: stage_verdict(&verdicts),
        });
    }
    Ok(())
}

/// Returns parameters as a table. A key that comes up twice gets its file before it, as in `model.yaml:depth`.
pub fn parameter_values(parameters: &[Parameter]) -> BTreeMap<String, Value> {
    let mut uses = BTreeMap::<_, usize>::new();
    for parameter in parameters {
        *uses.entry(&parameter.key).or_default() += 1;
    }
    let mut values = BTreeMap::new();
    for Parameter { file, key, value, text, .. } in parameters {
        let name = match file {
            Some(file) if uses[key] > 1 => format!("{file}:{key}"),
            _ => key.clone(),
        };
        // Canonical JSON has made 1 of 1.0, which is no canonical JSON but is what the user wrote.
        let as_written = text.as_ref().and_then(|text| serde_json::from_str(text).ok());
        values.insert(name, as_written.unwrap_or_else(|| value.clone()));
    }
    values
}

/// Spells some values for a line, as in `depth = 4, lr = 0.1`.
pub fn values_in_words(values: &BTreeMap<String, Value>) -> Vec<String> {
    values.iter().map(|(name, value)| format!("{name} = {}", in_words(value))).collect()
}
