//! Lists the successful runs of stages with their parameters, their metrics and the verdicts of their replays.

mod choice;
mod table;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ledger_schema::{
    PublicKey, RunId, StageName, Time,
    body::{Parameter, ReusedRun, Verdict},
};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use stagelog_replay::{Logged, lineage::Lineage, reproductions::Reproduction, reuse};

pub use self::{
    choice::{RunChoice, RunCondition, compare_values},
    table::{RunTable, in_words},
};
use super::report::stage_verdict;
use crate::{audit::audited, base::error::Result, store::ledger::Ledger};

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
    /// Its position among the steps of the lineage.
    #[serde(skip)]
    pub step: usize,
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

/// A fold over the events that gathers the verdicts on a ledger's own runs.
#[derive(Default)]
pub struct OwnReplays(Vec<Reproduction>);

impl OwnReplays {
    pub fn note(&mut self, logged: &Logged) {
        // A ledger may also hold its owner's verdicts on other ledgers.
        self.0.extend(
            Reproduction::of(logged).filter(|replay| replay.replayed.of.ledger == logged.event().ledger),
        );
    }

    /// Groups the replays, the oldest first, by the run that did the work. So a reuse shares those of its origin.
    pub fn by_origin(self, lineage: &Lineage) -> BTreeMap<ReusedRun, Vec<Reproduction>> {
        let runs: HashMap<_, _> =
            lineage.steps().iter().map(|step| ((&step.run.name, step.run.index), &step.run)).collect();
        let mut replays = BTreeMap::<_, Vec<_>>::new();
        for replay in &self.0 {
            if let Some(run) = runs.get(&(&replay.stage, replay.replayed.of.index)) {
                replays.entry(reuse::origin(run)).or_default().push(replay.clone());
            }
        }
        replays
    }
}

/// Verifies the ledger, and lists the runs that `choice` means.
pub fn list(ledger: &Ledger, trust: Option<PublicKey>, choice: &RunChoice<'_>) -> Result<RunsOutput> {
    let mut replays = OwnReplays::default();
    let (_, lineage) = audited::lineage_noting(ledger, trust, |logged| replays.note(logged))?;
    Ok(RunsOutput { runs: choice.apply(all_runs(&lineage, &replays.by_origin(&lineage)))? })
}

/// Returns all runs, the oldest first.
pub fn all_runs(lineage: &Lineage, replays: &BTreeMap<ReusedRun, Vec<Reproduction>>) -> Vec<ListedRun> {
    let steps = lineage.steps();
    let latest: BTreeMap<_, _> =
        steps.iter().map(|step| (&step.run.name, reuse::origin(&step.run))).collect();
    let mut listed = BTreeSet::new();
    let mut runs = Vec::new();
    for ((position, step), inherited) in steps.iter().enumerate().zip(inherited_parameters(lineage)) {
        let run = &step.run;
        let origin = reuse::origin(run);
        if !listed.insert((&run.name, origin.clone())) {
            continue;
        }
        let params = parameter_values(&run.spec().parameters);
        let upstream = inherited.into_iter().filter(|(key, _)| !params.contains_key(key));
        let upstream_params = upstream.filter_map(|(key, value)| Some((key, value?))).collect();
        let verdicts: Vec<_> =
            replays.get(&origin).into_iter().flatten().map(|one| one.replayed.verdict).collect();
        runs.push(ListedRun {
            current: latest[&run.name] == origin,
            index: run.index,
            metrics: run.finished.metrics.clone(),
            params,
            run: run.run,
            stage: run.name.clone(),
            time: step.time,
            upstream_params,
            verdict: stage_verdict(&verdicts),
            step: position,
        });
    }
    runs
}

/// Returns, for each step, its parameters and those of all that it read from. Where those disagree, a key has `None`.
fn inherited_parameters(lineage: &Lineage) -> Vec<BTreeMap<String, Option<Value>>> {
    let mut of_steps: Vec<BTreeMap<String, Option<Value>>> = Vec::new();
    for step in lineage.steps() {
        let mut values = BTreeMap::new();
        for (key, value) in
            lineage.parents(step).into_iter().filter_map(|parent| of_steps.get(parent)).flatten()
        {
            let known = values.entry(key.clone()).or_insert_with(|| value.clone());
            if known != value {
                *known = None;
            }
        }
        values.extend(
            parameter_values(&step.run.spec().parameters).into_iter().map(|(key, value)| (key, Some(value))),
        );
        of_steps.push(values);
    }
    of_steps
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
