//! Compares two runs, and sets the first causes apart from their effects.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{Artifact, RunId, StageName};

use super::{Lineage, Step};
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

/// The stages that ran in either run, and those that they read from, as they stood at the end of each.
/// Two runs of one stage each are held against each other whatever their names.
pub fn compare_runs(lineage: &Lineage, runs: [RunId; 2]) -> Vec<Change> {
    let own = runs.map(|run| {
        (0..lineage.steps.len()).filter(|&step| lineage.steps[step].run.run == run).collect::<Vec<_>>()
    });
    let [mut left, mut right] = own.clone().map(|steps| with_ancestors(lineage, steps));
    if let [&[a], &[b]] = own.each_ref().map(Vec::as_slice)
        && [a, b].iter().all(|&step| lineage.steps[step].run.started.pipeline.is_none())
        && !right.contains_key(&lineage.steps[a].run.name)
        && !left.contains_key(&lineage.steps[b].run.name)
    {
        left.retain(|_, step| *step != a);
        left.insert(lineage.steps[b].run.name.clone(), a);
    }
    let names: BTreeSet<_> = left.keys().chain(right.keys()).cloned().collect();
    for (steps, run) in [&mut left, &mut right].into_iter().zip(runs) {
        // A stage that was up to date did not run, and stood as it was.
        let end = lineage.ends.get(&run).copied().unwrap_or(0);
        for name in &names {
            let last =
                || lineage.steps.iter().rposition(|step| step.run.name == *name && step.run.index <= end);
            steps.extend((!steps.contains_key(name)).then(last).flatten().map(|step| (name.clone(), step)));
        }
    }
    let mut changes: Vec<_> = names
        .into_iter()
        .filter_map(|name| change(lineage, [left.get(&name).copied(), right.get(&name).copied()], name))
        .collect();
    changes.sort_by_key(|change| (change.role, change.steps[1].or(change.steps[0])));
    changes
}

fn with_ancestors(lineage: &Lineage, steps: Vec<usize>) -> BTreeMap<StageName, usize> {
    let (mut found, mut open) = (BTreeMap::new(), BTreeSet::from_iter(steps));
    // The latest first, so that it stands for its stage.
    while let Some(step) = open.pop_last() {
        if !found.contains_key(&lineage.steps[step].run.name) {
            found.insert(lineage.steps[step].run.name.clone(), step);
            open.extend(lineage.parents(&lineage.steps[step]));
        }
    }
    found
}

fn change(lineage: &Lineage, steps: [Option<usize>; 2], name: StageName) -> Option<Change> {
    let mut change = Change { name, steps, role: Role::Cause, reasons: Vec::new(), after: BTreeSet::new() };
    let [Some(a), Some(b)] = steps.map(|step| step.map(|step| &lineage.steps[step])) else {
        change
            .reasons
            .push(format!("only the {} run has it", if steps[0].is_some() { "first" } else { "second" }));
        return Some(change);
    };
    change.reasons.extend(
        freshness::changed_settings(a.run.spec(), b.run.spec())
            .map(|setting| format!("its spec changed: {setting}")),
    );
    for (old, new) in b
        .run
        .started
        .inputs
        .iter()
        .filter_map(|new| Some((a.run.started.inputs.iter().find(|old| old.path == new.path)?, new)))
    {
        if !old.is_same_as(new) {
            note_input(lineage, [(a, old), (b, new)], &mut change);
        }
    }
    let paths =
        |step: &Step| step.run.started.inputs.iter().map(|input| input.path.clone()).collect::<BTreeSet<_>>();
    for (verb, own, other) in [("removed", a, b), ("added", b, a)] {
        change
            .reasons
            .extend(paths(own).difference(&paths(other)).map(|path| format!("input {path} was {verb}")));
    }
    if let [old, new] = [a, b].map(|step| step.run.started.image.as_ref().map(|image| image.id))
        && old != new
    {
        match lineage.image_origin(b) {
            Some(origin) => drop(change.after.insert(lineage.steps[origin].run.name.clone())),
            None => change.reasons.push("its image changed".to_owned()),
        }
    }

    let is_same = have_same_results(a, b, Artifact::is_same_as);
    let has_same_content = |a: &Artifact, b: &Artifact| {
        a.is_same_as(b) || (a.content.is_some() && (a.content, a.executable) == (b.content, b.executable))
    };
    if !is_same && have_same_results(a, b, has_same_content) {
        change.reasons.push("it wrote the same content in other bytes".to_owned());
        return Some(Change { role: Role::Absorbed, ..change });
    }
    change.role = match (is_same, change.reasons.is_empty(), change.after.is_empty()) {
        (true, true, true) => return None,
        (true, ..) => Role::Absorbed,
        (false, true, false) => Role::Effect,
        (false, true, true) => {
            change.reasons.push("the same spec and inputs gave another result".to_owned());
            Role::Cause
        }
        (false, false, _) => Role::Cause,
    };
    Some(change)
}

fn have_same_results(a: &Step, b: &Step, is_same: impl Fn(&Artifact, &Artifact) -> bool) -> bool {
    let others = |step: &Step| {
        let installs = step.installs().map(|(_, install)| install.engine);
        installs.chain(step.run.image().map(|image| image.id.0)).collect::<Vec<_>>()
    };
    let [left, right] = [a, b].map(|step| &step.run.finished.outputs);
    left.len() == right.len() && left.iter().zip(right).all(|(a, b)| is_same(a, b)) && others(a) == others(b)
}

/// Each file that differs was either written by a stage, or changed by someone.
fn note_input(lineage: &Lineage, sides: [(&Step, &Artifact); 2], change: &mut Change) {
    let [old, new] = sides.map(|(step, input)| lineage.descent(step, input));
    let writer = |origin: &super::Origin| {
        let run = &lineage.steps[origin.step].run;
        (run.name.clone(), run.finished.outputs[origin.output].digest)
    };
    let [old_writers, new_writers] =
        [&old, &new].map(|descent| descent.origins.iter().map(writer).collect::<BTreeSet<_>>());
    let sources: BTreeSet<_> = old.sources.keys().chain(new.sources.keys()).collect();
    let mut edited = sources.into_iter().filter(|&path| old.sources.get(path) != new.sources.get(path));
    match (edited.next(), edited.count()) {
        (Some(path), 0) => change.reasons.push(format!("input {path} changed")),
        (Some(path), more) => change.reasons.push(format!("input {path} and {more} more changed")),
        (None, _) if old_writers == new_writers => {
            change.reasons.push(format!("input {} changed", sides[0].1.path))
        }
        (None, _) => {}
    }
    change.after.extend(new_writers.difference(&old_writers).map(|(name, _)| name.clone()));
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
