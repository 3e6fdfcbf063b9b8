//! Compares two runs stage by stage, and sets the first causes of their difference apart from the effects.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    Artifact, Digest, RunId, StageName, StagePath,
    body::{Contract, Difference, Spec, Verdict},
};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use stagelog_replay::lineage::{self, Change, Lineage, Role};

use super::{ViewError, contrast::ContrastOutput, runs};
use crate::{
    audit::{ancestry::RunSelection, audited},
    base::{error::Result, json::sorted},
    formats::diff::{self, FileComparison, Terms},
    host::environment,
    stage::sides,
    store::{ledger::Ledger, objects::Objects},
};

const MOST_DETAILS: usize = 3;

/// What `stagelog diff --runs --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct DiffRunsOutput {
    /// Whether every stage has the same result in both runs.
    pub ok: bool,
    /// The ids of the first run and the second.
    pub runs: [RunId; 2],
    /// The stages that are not the same in both runs.
    pub stages: Vec<StageDiffOutput>,
    /// The strongest verdict that holds for the two runs.
    pub verdict: Verdict,
}

/// A stage that is not the same in two runs.
#[derive(Serialize, JsonSchema)]
pub struct StageDiffOutput {
    /// The differing stages that this one reads from.
    pub after: Vec<StageName>,
    /// How the environments differ. Only a cause has these.
    pub environment: Vec<ContrastOutput>,
    /// The differing inputs that no stage wrote. Only a cause has these.
    pub inputs: Vec<FileDiffOutput>,
    /// The metrics that differ, with their values in the first run and the second. It is absent if none do.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, [Option<Value>; 2]>,
    /// The stage's name.
    pub name: StageName,
    /// The differing outputs.
    pub outputs: Vec<FileDiffOutput>,
    /// The parameters that differ, with their values in the first run and the second. It is absent if none do.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, [Option<Value>; 2]>,
    /// Why the stage differs.
    pub reasons: Vec<String>,
    /// The stage's part in the difference: `cause`, `effect` or `absorbed`.
    #[schemars(with = "String")]
    pub role: Role,
}

/// A file or folder that is not the same in two runs.
#[derive(Serialize, JsonSchema)]
pub struct FileDiffOutput {
    /// The first few places in which the two versions differ.
    #[serde(serialize_with = "sorted")]
    pub details: Vec<Difference>,
    /// Its digests in the first run and the second.
    pub digests: [Digest; 2],
    /// Its path.
    pub path: StagePath,
    /// The strongest verdict that holds. This is null unless both versions are stored.
    pub verdict: Option<Verdict>,
}

/// Verifies the ledger, and compares the runs whose ids start with `first` and `second`.
pub fn compare(ledger: &Ledger, first: &str, second: &str) -> Result<DiffRunsOutput> {
    let runs = ledger.locked(|locked| Ok([locked.run(first)?, locked.run(second)?]))?;
    let lineage = lineage_of_runs(ledger, runs)?;
    let changes = lineage::compare_runs(&lineage, runs);
    let stages = changes.iter().map(|change| describe(change, &lineage, ledger.objects())).collect();
    Ok(DiffRunsOutput::of(runs, stages))
}

/// Returns the lineage of all that two runs stand for: their own steps, those that they read from, and the last step
/// that each of those stages had when either run ended.
fn lineage_of_runs(ledger: &Ledger, runs: [RunId; 2]) -> Result<Lineage> {
    let mut ends = BTreeMap::new();
    let (_, archive) = audited::runs_noting(ledger, None, |logged| {
        if runs.contains(&logged.event().run) {
            ends.insert(logged.event().run, logged.index());
        }
    })?;

    let mut selection = RunSelection::of(&archive)?;
    let mut runs_with_success = BTreeSet::new();
    for step in archive.steps() {
        let success = step?.run;
        if runs.contains(&success.run) {
            runs_with_success.insert(success.run);
            selection.add_with_ancestors(success.index)?;
        }
    }
    if let Some(&run) = runs.iter().find(|run| !runs_with_success.contains(run)) {
        return Err(ViewError::RunWithoutSuccess { run }.into());
    }
    for name in selection.stage_names() {
        for &end in ends.values() {
            if let Some(last) = archive.last_of_stage(&name, end + 1)? {
                selection.add_with_parents(last)?;
            }
        }
    }

    let mut lineage = selection.into_lineage()?;
    for (run, end) in ends {
        lineage.set_end_of_run(run, end);
    }
    Ok(lineage)
}

impl DiffRunsOutput {
    fn of(runs: [RunId; 2], stages: Vec<StageDiffOutput>) -> Self {
        let ok = stages.iter().all(|stage| stage.role == Role::Absorbed);
        let verdict = if !ok {
            Verdict::Diverged
        } else if stages.iter().all(|stage| stage.outputs.is_empty()) {
            Verdict::Identical
        } else {
            Verdict::SameContent
        };
        Self { ok, runs, stages, verdict }
    }
}

fn describe(change: &Change, lineage: &Lineage, objects: &Objects) -> StageDiffOutput {
    let mut stage = StageDiffOutput {
        after: change.after.iter().cloned().collect(),
        environment: Vec::new(),
        inputs: Vec::new(),
        metrics: BTreeMap::new(),
        params: BTreeMap::new(),
        name: change.name.clone(),
        outputs: Vec::new(),
        reasons: change.reasons.clone(),
        role: change.role,
    };
    // A stage that only one run has leaves nothing to set side by side.
    let [Some(first), Some(second)] = change.steps else { return stage };
    let second_step = &lineage.steps()[second];
    let first = &lineage.steps()[first].run;
    let second = &second_step.run;

    let [old_params, new_params] = [first, second].map(|run| runs::parameter_values(&run.spec().parameters));
    stage.params = differing_values(&old_params, &new_params);
    stage.metrics = differing_values(&first.finished.metrics, &second.finished.metrics);
    for pair in differing(&first.finished.outputs, &second.finished.outputs) {
        stage.outputs.push(pair.describe(second.spec(), objects));
    }
    if change.role != Role::Cause {
        return stage;
    }
    for pair in differing(&first.started.inputs, &second.started.inputs) {
        // What came from another stage is shown there. Of a parameter file, only the declared keys count.
        if !second.spec().reads_only_keys_of(&pair.new.path)
            && !lineage.descent(second_step, pair.new).sources.is_empty()
        {
            stage.inputs.push(pair.describe(second.spec(), objects));
        }
    }
    let contrasts = environment::contrasts(
        (&first.started.environment, first.started.image.as_ref()),
        (&second.started.environment, second.started.image.as_ref()),
    );
    stage.environment = contrasts.iter().map(ContrastOutput::from).collect();
    stage
}

fn differing_values(
    old: &BTreeMap<String, Value>,
    new: &BTreeMap<String, Value>,
) -> BTreeMap<String, [Option<Value>; 2]> {
    let names: BTreeSet<_> =
        old.keys().chain(new.keys()).filter(|&name| old.get(name) != new.get(name)).collect();
    names.into_iter().map(|name| (name.clone(), [old.get(name).cloned(), new.get(name).cloned()])).collect()
}

/// What one path held in the first run and in the second.
struct VersionPair<'a> {
    old: &'a Artifact,
    new: &'a Artifact,
}

/// Returns the paths that both lists have, with different bytes.
fn differing<'a>(old_list: &'a [Artifact], new_list: &'a [Artifact]) -> Vec<VersionPair<'a>> {
    let mut pairs = Vec::new();
    for new in new_list {
        if let Some(old) = old_list.iter().find(|old| old.path == new.path)
            && !old.is_same_as(new)
        {
            pairs.push(VersionPair { old, new });
        }
    }
    pairs
}

impl VersionPair<'_> {
    /// Compares the versions, under the contract that `spec` gives their path if it is an output.
    fn describe(&self, spec: &Spec, objects: &Objects) -> FileDiffOutput {
        let terms = match spec.outputs.iter().find(|output| output.path == self.new.path) {
            Some(declared) => Terms::recorded(declared, self.new),
            None => Terms::new(Contract::Bytes),
        };
        let mut file = FileDiffOutput {
            details: Vec::new(),
            digests: [self.old.digest, self.new.digest],
            path: self.new.path.clone(),
            verdict: None,
        };
        if let Ok(comparison) = self.compare(terms, objects) {
            file.details = comparison.differences.iter().take(MOST_DETAILS).cloned().collect();
            file.verdict = Some(comparison.verdict);
        }
        file
    }

    fn compare(&self, terms: Terms<'_>, objects: &Objects) -> Result<FileComparison> {
        let old = sides::stored(self.old, objects)?;
        let new = sides::stored(self.new, objects)?;
        diff::compare(&old, &new, self.new.path.as_str(), terms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rerun::fixtures::file;

    fn stage(role: Role, differing_outputs: usize) -> StageDiffOutput {
        let output = |_| FileDiffOutput {
            details: Vec::new(),
            digests: [Digest::of("1"), Digest::of("2")],
            path: "out".parse().unwrap(),
            verdict: None,
        };
        StageDiffOutput {
            after: Vec::new(),
            environment: Vec::new(),
            inputs: Vec::new(),
            metrics: BTreeMap::new(),
            params: BTreeMap::new(),
            name: "train".parse().unwrap(),
            outputs: (0..differing_outputs).map(output).collect(),
            reasons: Vec::new(),
            role,
        }
    }

    fn judged(stages: Vec<StageDiffOutput>) -> (bool, Verdict) {
        let output = DiffRunsOutput::of([[1; 16].into(), [2; 16].into()], stages);
        (output.ok, output.verdict)
    }

    #[test]
    fn two_runs_are_the_same_only_if_every_difference_was_absorbed() {
        assert_eq!(judged(Vec::new()), (true, Verdict::Identical));
        assert_eq!(judged(vec![stage(Role::Absorbed, 0)]), (true, Verdict::Identical));
        assert_eq!(
            judged(vec![stage(Role::Absorbed, 0), stage(Role::Absorbed, 1)]),
            (true, Verdict::SameContent)
        );
        assert_eq!(judged(vec![stage(Role::Absorbed, 0), stage(Role::Cause, 0)]), (false, Verdict::Diverged));
        assert_eq!(judged(vec![stage(Role::Effect, 1)]), (false, Verdict::Diverged));
    }

    #[test]
    fn only_a_path_with_two_versions_is_compared() {
        let old = [file("same", "1"), file("changed", "1"), file("gone", "1")];
        let new = [file("added", "1"), file("changed", "2"), file("same", "1")];
        let paths: Vec<_> = differing(&old, &new).iter().map(|pair| pair.new.path.as_str()).collect();
        assert_eq!(paths, ["changed"]);
    }
}
