//! Finds what a rerun that passed has not tested.

use ledger_schema::{StagePath, body::Contract};
use stagelog_replay::{freshness, history::Success};
use walkdir::WalkDir;

use super::{outputs::JudgedOutput, trial::Trial};
use crate::{
    base::{
        error::Result,
        os::{files, files::OWN_PREFIX, signals},
        text,
    },
    formats::diff,
    kinds::command,
    store::objects::Selection,
};

/// Returns a sentence for each thing that the verdicts in `judged` seem to cover, and do not.
pub fn of_trial(run: &Success, trial: &Trial<'_>, judged: &[JudgedOutput]) -> Result<Vec<String>> {
    let mut sentences = weak_contracts(run, trial, judged)?;
    for input in &run.started.inputs {
        if freshness::is_rewritten(run.spec(), input) {
            sentences.push(format!(
                "{} is both an input and an output of {}, so the rerun was given it, and did not test that it can be made",
                input.path, run.name
            ));
        }
    }
    let undeclared = undeclared_files(run, trial)?;
    if !undeclared.is_empty() {
        sentences.push(format!(
            "{} also wrote {}, which it does not declare as output, so that was not checked",
            run.name,
            text::some_of(&undeclared, 5)
        ));
    }
    Ok(sentences)
}

/// Lists the outputs that passed by a change that is no rounding, or under terms that leave nothing to compare.
fn weak_contracts(run: &Success, trial: &Trial<'_>, judged: &[JudgedOutput]) -> Result<Vec<String>> {
    let mut sentences = Vec::new();
    for ((declared, written), judged) in run.spec().outputs.iter().zip(trial.outputs()).zip(judged) {
        if declared.compare == Contract::Observed || !judged.verdict.verdict.passes() {
            continue;
        }
        let terms = diff::Terms::recorded(declared, &written.scan.artifact);
        let mut points = match diff::empty_terms(&written.side(), declared.path.as_str(), terms) {
            Ok(point) => Vec::from_iter(point),
            // An output may have the recorded bytes, and still be too large or too deep to be opened.
            Err(error) => vec![format!("what its contract leaves to compare was not checked: {error}")],
        };
        signals::check()?;
        if let Some(comparison) = &judged.comparison {
            points.extend(comparison.weak_points(terms));
        }
        let lists_nothing = written.scan.manifest.as_ref().is_some_and(|manifest| manifest.is_empty());
        if lists_nothing && files::has_entries(&written.place) {
            points.push("all that is in it is excluded, which leaves nothing to compare".to_owned());
        }
        sentences.extend(points.iter().map(|point| format!("{}: {point}", declared.path)));
    }
    Ok(sentences)
}

/// Returns the files that a command left in its project, and that are neither inputs nor outputs. A rerun starts
/// with nothing but its inputs, so it has written each of them.
fn undeclared_files(run: &Success, trial: &Trial<'_>) -> Result<Vec<String>> {
    let spec = run.spec();
    if !command::is(spec) {
        return Ok(Vec::new());
    }
    let selection = Selection::of_spec(spec)?;
    let inputs = run.started.inputs.iter().map(|input| &input.path);
    let outputs = spec.outputs.iter().map(|output| &output.path);
    let toolchains = &run.started.environment.toolchains;
    let declared: Vec<&StagePath> = inputs.chain(outputs).chain(toolchains).collect();

    let root = trial.root();
    let name_of =
        |entry: &walkdir::DirEntry| entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned();
    let is_accounted_for = |entry: &walkdir::DirEntry| {
        let name = name_of(entry);
        let file_name = entry.file_name().to_string_lossy();
        file_name == "__pycache__"
            || file_name.starts_with(OWN_PREFIX)
            || selection.excludes(&name)
            || declared.iter().any(|path| **path == StagePath::project() || name.starts_with(path.as_str()))
    };
    let walk = WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter();
    let mut found = Vec::new();
    for entry in walk.filter_entry(|entry| !is_accounted_for(entry)) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => found.push(name_of(&entry).display().to_string()),
            // The command has made a folder that cannot be listed, which is no less undeclared.
            Err(error) => {
                if let Some(path) = error.path() {
                    found.push(path.strip_prefix(root).unwrap_or(path).display().to_string());
                }
            }
        }
    }
    Ok(found)
}
