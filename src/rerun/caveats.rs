//! Lists what a passed replay does not show, although a reader might think that it does.

use ledger_schema::{Artifact, PublicKey, body::Contract};
use stagelog_replay::history::{Stage, State, Success};

use super::{ReplayWork, ReplayedRuns, WorkingTree};
use crate::{
    base::{os::signals, text},
    kinds,
    stage::{RunOptions, Workspace, outside, signed_doubts},
    store::objects::Objects,
};

/// Returns the caveats of a replay: those about the ledger's history, then about the files that the user has, and
/// then about the reruns.
pub fn caveats(
    work: &ReplayWork,
    replayed: &ReplayedRuns<'_>,
    tree: &WorkingTree<'_>,
    objects: &Objects,
) -> Vec<String> {
    let mut caveats = about_history(&work.expected_stages);
    caveats.extend(work.runs.iter().chain(&work.unchanged).flat_map(signed_doubts));
    let mut about_files = tree.caveats(work, objects);
    about_files.extend(about_outputs(work, tree.live, objects));
    if signals::stopped_by().is_some() {
        // No file can be hashed once this process is asked to stop, so each would seem to differ.
        about_files = vec!["the replay was interrupted, so the project's files were not checked".to_owned()];
    }
    caveats.extend(about_files);
    caveats.extend(work.unchanged.iter().filter_map(skipped_measurements));
    for (run, result) in replayed.iter() {
        let Some(borrowing) = &result.explanation.borrowing else { continue };
        if !borrowing.borrowed.is_empty() {
            let things = outside::describe(&borrowing.borrowed);
            caveats.push(format!("the rerun of {} borrowed from outside the record: {things}", run.name));
        } else if let Some(reason) = &borrowing.unknown_because {
            caveats.push(format!("what the rerun of {} borrowed was not checked: {reason}", run.name));
        }
    }
    for (_, result) in replayed.iter().filter(|(_, result)| result.event.verdict.passes()) {
        caveats.extend(result.explanation.untested.iter().cloned());
    }
    caveats
}

/// Names a run that was left out as unchanged although all its outputs are `observed`. A snapshot has no result of it.
fn skipped_measurements(run: &Success) -> Option<String> {
    let outputs = &run.spec().outputs;
    if outputs.iter().any(|output| output.compare != Contract::Observed) {
        return None;
    }
    let paths: Vec<_> = outputs.iter().map(|output| &output.path).collect();
    Some(format!(
        "{} was left out as unchanged, but a snapshot holds nothing of an observed output, so {} was not checked",
        run.name,
        text::some_of(&paths, 5)
    ))
}

/// Lists the outputs that the project has, or that another stage read, in another version than the recorded one.
fn about_outputs(work: &ReplayWork, live: &Workspace, objects: &Objects) -> Vec<String> {
    let runs = &[work.runs.as_slice(), &work.unchanged].concat();
    let mut caveats = Vec::new();
    for run in runs {
        for change in changes_beside_outputs(run, live, &work.keys) {
            caveats.push(format!("the project's copy is not the recorded one: {change}"));
        }
        for output in &run.finished.outputs {
            if is_overwritten(output, run, runs) {
                continue;
            }
            for reader in runs.iter().filter(|reader| read_another_version(reader, output, run)) {
                caveats.push(format!("{} read another {} than {} wrote", reader.name, output.path, run.name));
            }
            // An output that is not in the project at all misleads nobody.
            if !live.locate(&output.path).exists() {
                continue;
            }
            match live.changes(run.spec(), output, objects) {
                Ok(changes) if changes.is_empty() => {}
                Ok(changes) => {
                    let changes = text::some_of(&changes, 3);
                    caveats.push(format!("the project's copy is not the recorded one: {changes}"));
                }
                Err(error) => {
                    caveats.push(format!("the project's copy of {} was not checked: {error}", output.path))
                }
            }
        }
    }
    caveats
}

/// Lists the stages that never succeeded, then those whose latest run failed, then the loosened contracts.
fn about_history(stages: &[Stage]) -> Vec<String> {
    let current: Vec<_> = stages.iter().filter(|stage| !stage.retired).collect();
    let mut caveats = Vec::new();
    for stage in &current {
        if stage.success.is_none() {
            caveats.push(format!("{} has never succeeded, so it was not replayed", stage.name));
        }
    }
    for stage in &current {
        if stage.success.is_some() && stage.attempt.state != State::Finished {
            caveats.push(format!(
                "the latest run of {} did not succeed, so an earlier one was replayed",
                stage.name
            ));
        }
    }
    for stage in &current {
        caveats.extend(stage.loosened().iter().map(ToString::to_string));
    }
    caveats
}

/// Says whether a run later than `writer` wrote to the path of `output` again.
fn is_overwritten(output: &Artifact, writer: &Success, runs: &[Success]) -> bool {
    let later_runs = runs.iter().filter(|run| run.index > writer.index);
    later_runs.flat_map(|run| &run.finished.outputs).any(|later| later.path == output.path)
}

/// Says whether `reader` read the path of `output`, but not the bytes that `writer` left there.
fn read_another_version(reader: &Success, output: &Artifact, writer: &Success) -> bool {
    // Two stages that exclude different files give one folder different digests.
    let are_comparable = reader.spec().exclude == writer.spec().exclude
        && reader.spec().path_excludes.get(&output.path) == writer.spec().path_excludes.get(&output.path);
    reader.index != writer.index
        && are_comparable
        && reader.started.inputs.iter().any(|input| input.path == output.path && !input.is_same_as(output))
}

/// Says what has become of the places that a stage wrote besides its outputs, if they are on this host.
fn changes_beside_outputs(run: &Success, live: &Workspace, keys: &[PublicKey]) -> Vec<String> {
    let Ok(kind) = kinds::recorded(run.spec()) else { return Vec::new() };
    let declaration = kind.declaration();
    let places = declaration.also_writes.paths(run.spec()).unwrap_or_default();
    let are_here = places.iter().any(|path| live.locate(path).exists());
    let Some(hook) = declaration.recheck else { return Vec::new() };
    if !are_here {
        return Vec::new();
    }
    let changes = hook.recheck(run, live, &RunOptions::default()).unwrap_or_default();
    if !changes.is_empty() {
        return changes;
    }
    hook.recheck_signatures(run, live, keys).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rerun::fixtures::{file, success};

    #[test]
    fn a_reader_of_other_bytes_is_noticed_unless_it_excludes_other_files() {
        let output = file("data", "new");
        let writer = success("make", 1, &[], &[file("data", "new")]);
        assert!(!read_another_version(&success("use", 2, &[file("data", "new")], &[]), &output, &writer));

        let mut reader = success("use", 2, &[file("data", "old")], &[]);
        assert!(read_another_version(&reader, &output, &writer));
        reader.started.spec.exclude.push("*.tmp".into());
        assert!(!read_another_version(&reader, &output, &writer));
    }

    #[test]
    fn only_a_later_run_overwrites_an_output() {
        let runs =
            [success("first", 1, &[], &[file("out", "1")]), success("second", 2, &[], &[file("out", "2")])];
        assert!(is_overwritten(&file("out", "1"), &runs[0], &runs));
        assert!(!is_overwritten(&file("out", "2"), &runs[1], &runs));
    }
}
