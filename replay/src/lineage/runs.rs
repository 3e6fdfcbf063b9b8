//! Compares two runs, and sets the first causes apart from their effects.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{Artifact, Digest, RunId, StageName, StagePath};

use super::{Descent, Lineage, Step};
use crate::freshness;

/// What part a stage has in the difference between two runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Role {
    /// It differs for a reason of its own.
    Cause,
    /// It differs only in what it read from stages that differ.
    Effect,
    /// Its outputs are the same, though it was asked or given something else, or packed them otherwise.
    Absorbed,
}

/// A stage that is not the same in two runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The stage.
    pub name: StageName,
    /// Its step in each run, if it had one by then.
    pub steps: [Option<usize>; 2],
    /// Its part.
    pub role: Role,
    /// Its own reasons, for people.
    pub reasons: Vec<String>,
    /// The stages whose other outputs it read.
    pub after: BTreeSet<StageName>,
}

/// The position of the step that stands for each stage in one run.
type StepsByName = BTreeMap<StageName, usize>;

/// Returns the stages that differ between two runs, with the causes first.
///
/// A run stands for the stages that it ran and those that they read from, as they stood at its end. If each run recorded
/// just one command, those two are compared whatever their names.
pub fn compare_runs(lineage: &Lineage, runs: [RunId; 2]) -> Vec<Change> {
    let own_first = steps_of(lineage, runs[0]);
    let own_second = steps_of(lineage, runs[1]);
    let mut first = with_ancestors(lineage, &own_first);
    let mut second = with_ancestors(lineage, &own_second);
    if let [only_first] = own_first[..]
        && let [only_second] = own_second[..]
    {
        let first_run = &lineage.steps[only_first].run;
        let second_run = &lineage.steps[only_second].run;
        let are_single_commands =
            first_run.started.pipeline.is_none() && second_run.started.pipeline.is_none();
        let are_unrelated = !second.contains_key(&first_run.name) && !first.contains_key(&second_run.name);
        if are_single_commands && are_unrelated {
            first.remove(&first_run.name);
            first.insert(second_run.name.clone(), only_first);
        }
    }

    let names: BTreeSet<StageName> = first.keys().chain(second.keys()).cloned().collect();
    add_skipped_stages(lineage, runs[0], &names, &mut first);
    add_skipped_stages(lineage, runs[1], &names, &mut second);

    let mut changes = Vec::new();
    for name in names {
        let steps = [first.get(&name).copied(), second.get(&name).copied()];
        changes.extend(compare_stage(lineage, name, steps));
    }
    changes.sort_by_key(|change| (change.role, change.steps[1].or(change.steps[0])));
    changes
}

fn steps_of(lineage: &Lineage, run: RunId) -> Vec<usize> {
    (0..lineage.steps.len()).filter(|&step| lineage.steps[step].run.run == run).collect()
}

/// Returns these steps, and all that they read from, directly or through others.
fn with_ancestors(lineage: &Lineage, steps: &[usize]) -> StepsByName {
    let mut found = StepsByName::new();
    let mut to_visit: BTreeSet<usize> = steps.iter().copied().collect();
    // The latest step is visited first, so that it is the one which stands for its stage.
    while let Some(position) = to_visit.pop_last() {
        let step = &lineage.steps[position];
        if !found.contains_key(&step.run.name) {
            found.insert(step.run.name.clone(), position);
            to_visit.extend(lineage.parents(step));
        }
    }
    found
}

/// A stage that was up to date has no step in a run. Its last step before that run ended stands in for one.
fn add_skipped_stages(lineage: &Lineage, run: RunId, names: &BTreeSet<StageName>, steps: &mut StepsByName) {
    let end = lineage.ends.get(&run).copied().unwrap_or(0);
    for name in names {
        if steps.contains_key(name) {
            continue;
        }
        let last = lineage.steps.iter().rposition(|step| step.run.name == *name && step.run.index <= end);
        if let Some(last) = last {
            steps.insert(name.clone(), last);
        }
    }
}

/// Says how and why one stage differs between two runs. Returns `None` if it does not.
fn compare_stage(lineage: &Lineage, name: StageName, steps: [Option<usize>; 2]) -> Option<Change> {
    let mut change = Change { name, steps, role: Role::Cause, reasons: Vec::new(), after: BTreeSet::new() };
    let [Some(old), Some(new)] = steps else {
        let which = if steps[0].is_some() { "first" } else { "second" };
        change.reasons.push(format!("only the {which} run has it"));
        return Some(change);
    };
    let old = &lineage.steps[old];
    let new = &lineage.steps[new];

    for setting in freshness::changed_settings(old.run.spec(), new.run.spec()) {
        change.reasons.push(format!("its spec changed: {setting}"));
    }
    compare_inputs(lineage, old, new, &mut change);
    compare_images(lineage, old, new, &mut change);

    let has_own_reason = !change.reasons.is_empty();
    let read_other_outputs = !change.after.is_empty();
    if have_same_results(old, new, Artifact::is_same_as) {
        if !has_own_reason && !read_other_outputs {
            return None;
        }
        change.role = Role::Absorbed;
    } else if have_same_results(old, new, has_same_content) {
        change.reasons.push("it wrote the same content in other bytes".to_owned());
        change.role = Role::Absorbed;
    } else if has_own_reason {
        change.role = Role::Cause;
    } else if read_other_outputs {
        change.role = Role::Effect;
    } else {
        change.reasons.push("the same spec and inputs gave another result".to_owned());
        change.role = Role::Cause;
    }
    Some(change)
}

fn compare_inputs(lineage: &Lineage, old: &Step, new: &Step, change: &mut Change) {
    let old_inputs: Vec<_> = freshness::whole_inputs(&old.run).collect();
    let new_inputs: Vec<_> = freshness::whole_inputs(&new.run).collect();
    for new_input in &new_inputs {
        let Some(old_input) = old_inputs.iter().find(|input| input.path == new_input.path) else { continue };
        if !old_input.is_same_as(new_input) {
            let old_descent = lineage.descent(old, old_input);
            let new_descent = lineage.descent(new, new_input);
            explain_input(lineage, &old_input.path, &old_descent, &new_descent, change);
        }
    }

    let old_paths: BTreeSet<&StagePath> = old_inputs.iter().map(|input| &input.path).collect();
    let new_paths: BTreeSet<&StagePath> = new_inputs.iter().map(|input| &input.path).collect();
    for path in old_paths.difference(&new_paths) {
        change.reasons.push(format!("input {path} was removed"));
    }
    for path in new_paths.difference(&old_paths) {
        change.reasons.push(format!("input {path} was added"));
    }
}

/// Says why an input differs. Each of its files that differs was either edited by someone, which is a reason of this
/// stage's own, or was written by another stage.
fn explain_input(lineage: &Lineage, input: &StagePath, old: &Descent, new: &Descent, change: &mut Change) {
    let old_writers = writers_of(lineage, old);
    let new_writers = writers_of(lineage, new);
    let mut edited: BTreeSet<&String> = old.sources.keys().chain(new.sources.keys()).collect();
    edited.retain(|&path| old.sources.get(path) != new.sources.get(path));

    match edited.first() {
        Some(path) if edited.len() == 1 => change.reasons.push(format!("input {path} changed")),
        Some(path) => change.reasons.push(format!("input {path} and {} more changed", edited.len() - 1)),
        // No file's bytes explain it, so it is a link, an empty folder or an executable bit.
        None if old_writers == new_writers => change.reasons.push(format!("input {input} changed")),
        None => {}
    }
    for (stage, _) in new_writers.difference(&old_writers) {
        change.after.insert(stage.clone());
    }
}

/// Returns each output that an input is made of, as its stage's name and its digest.
fn writers_of(lineage: &Lineage, descent: &Descent) -> BTreeSet<(StageName, Digest)> {
    let mut writers = BTreeSet::new();
    for origin in &descent.origins {
        let run = &lineage.steps[origin.step].run;
        writers.insert((run.name.clone(), run.finished.outputs[origin.output].digest));
    }
    writers
}

fn compare_images(lineage: &Lineage, old: &Step, new: &Step, change: &mut Change) {
    let image_of = |step: &Step| step.run.started.image.as_ref().map(|image| image.id);
    if image_of(old) == image_of(new) {
        return;
    }
    if let Some(origin) = lineage.image_origin(new) {
        change.after.insert(lineage.steps[origin].run.name.clone());
    } else {
        change.reasons.push("its image changed".to_owned());
    }
}

fn has_same_content(old: &Artifact, new: &Artifact) -> bool {
    if old.is_same_as(new) {
        return true;
    }
    old.has_content_digest_of(new) && old.executable == new.executable
}

/// Whether two steps gave the same outputs, as `is_same` judges those, and the same installs and image.
fn have_same_results(old: &Step, new: &Step, is_same: impl Fn(&Artifact, &Artifact) -> bool) -> bool {
    let old_outputs = &old.run.finished.outputs;
    let new_outputs = &new.run.finished.outputs;
    old_outputs.len() == new_outputs.len()
        && old_outputs.iter().zip(new_outputs).all(|(old, new)| is_same(old, new))
        && results_besides_outputs(old) == results_besides_outputs(new)
}

/// Returns the hash of each engine that a step installed, and the id of the image that it gave.
fn results_besides_outputs(step: &Step) -> Vec<Digest> {
    let mut digests: Vec<Digest> = step.installs().map(|(_, install)| install.engine).collect();
    if let Some(image) = step.run.image() {
        digests.push(image.id.0);
    }
    digests
}

#[cfg(test)]
mod tests {
    use super::{super::tests::run, *};
    use crate::testing::Log;

    #[test]
    fn a_changed_source_is_the_cause_and_what_follows_is_its_effect() {
        let mut log = Log::new();
        run(log.new_chain(), "base", &[], &[("base", "0")]);
        for (raw, clean, model, noise) in [("r1", "c1", "m1", "n1"), ("r2", "c2", "m2", "n2")] {
            run(&mut log, "clean", &[("raw", raw), ("base", "0")], &[("clean", clean)]);
            run(&mut log, "train", &[("clean", clean)], &[("model", model)]);
            run(&mut log, "count", &[("clean", clean)], &[("count", "3")]);
            run(&mut log, "noise", &[("count", "3")], &[("noise", noise)]);
            log.new_chain();
        }
        let lineage = log.lineage();
        let changes = compare_runs(&lineage, [1, 5].map(|step| lineage.steps()[step].run.run));
        let said = changes.iter().map(|Change { name, role, reasons, after, .. }| {
            format!("{role:?} {name} {reasons:?} {}", after.len())
        });
        assert_eq!(
            said.collect::<Vec<_>>(),
            [
                r#"Cause clean ["input raw changed"] 0"#,
                r#"Cause noise ["the same spec and inputs gave another result"] 0"#,
                "Effect train [] 1",
                "Absorbed count [] 1"
            ]
        );
    }
}
