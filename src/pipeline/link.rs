//! Completes each stage with what only the whole pipeline can tell: the outputs that it gathers, the stages that its
//! rules judge, and which of its inputs are patterns.

use std::{
    collections::BTreeSet,
    ops::Bound::{Included, Unbounded},
    path::Path,
};

use ledger_schema::{StageName, StagePath};
use toml::Spanned;

use super::{StageOrderingError, file_text::FileText, parse::ParsedStage};
use crate::{
    base::{error::Result, names, os::files, project::Project},
    stage::{InputPattern, Job},
};

pub fn link(stages: &mut [ParsedStage], file: &FileText<'_>, project: &Project) -> Result<()> {
    let stage_names: Vec<StageName> = stages.iter().map(|stage| stage.job.name.clone()).collect();
    let outputs: Vec<Vec<StagePath>> =
        stages.iter().map(|stage| stage.job.written_paths().cloned().collect()).collect();
    let written: BTreeSet<&Path> = outputs.iter().flatten().map(|path| Path::new(path.as_str())).collect();

    let mut seen = BTreeSet::new();
    for stage in stages {
        if !seen.insert(stage.job.name.clone()) {
            let repeated = StageOrderingError::RepeatedName { name: stage.job.name.clone() };
            return Err(file.error_at(&stage.spans.name, repeated));
        }
        separate_patterns(&mut stage.job, &written, project)?;

        let mut known: BTreeSet<StagePath> = stage.job.spec.inputs.iter().cloned().collect();
        for name in &stage.gathered {
            for position in stages_named(name, "in", &stage_names, file)? {
                let new = outputs[position].iter().filter(|&path| known.insert(path.clone()));
                stage.job.spec.inputs.extend(new.cloned());
            }
        }
        for (name, rule) in &stage.rules {
            for position in stages_named(name, "rules", &stage_names, file)? {
                let mut rule = rule.clone();
                rule.stage = stage_names[position].clone();
                stage.job.spec.rules.push(rule);
            }
        }
        for (path, error) in &stage.unread_files {
            if !lies_in_output(path, &written) {
                return Err(error.clone());
            }
        }
        add_whole_parameter_files(stage)?;
        stage.awaits_parameters = stage.parameter_files.iter().any(|path| lies_in_output(path, &written));
    }
    Ok(())
}

/// Makes an input of each parameter file that counts by its bytes: one that a pattern matches, and one that has no
/// values yet, and so would not be recorded at all.
fn add_whole_parameter_files(stage: &mut ParsedStage) -> Result<()> {
    let spec = &mut stage.job.spec;
    for path in &stage.parameter_files {
        let is_unread = stage.unread_files.iter().any(|(unread, _)| unread == path);
        let mut is_whole = !is_unread && !spec.parameter_files().contains(path);
        for pattern in &spec.patterns {
            is_whole |= InputPattern::new(pattern)?.needs(path);
        }
        if is_whole && !spec.inputs.contains(path) {
            spec.inputs.push(path.clone());
        }
    }
    Ok(())
}

/// Returns the positions of the stages that a name under `key` means.
pub fn stages_named(
    name: &Spanned<String>,
    key: &'static str,
    stages: &[StageName],
    file: &FileText<'_>,
) -> Result<Vec<usize>> {
    let meant = names::meant_by(name.get_ref(), stages);
    if meant.is_empty() {
        let known = names::choices(stages, name.get_ref());
        let unknown = StageOrderingError::UnknownName { key, name: name.get_ref().clone(), known };
        return Err(file.error_at(&name.span(), unknown));
    }
    Ok(meant)
}

fn lies_in_output(path: &StagePath, written: &BTreeSet<&Path>) -> bool {
    Path::new(path.as_str()).ancestors().any(|above| written.contains(above))
}

/// Moves the patterns among a job's inputs to the spec's list of those.
fn separate_patterns(job: &mut Job, written: &BTreeSet<&Path>, project: &Project) -> Result<()> {
    let declaration = job.declaration();
    // A kind that searches for its inputs takes all that is found for its own.
    if declaration.search.is_some() {
        return Ok(());
    }
    let own_inputs = declaration.inputs.len();
    let spec = &mut job.spec;
    for path in spec.inputs.split_off(own_inputs) {
        // The name of the stage's folder is no part of the pattern, whatever it has in it.
        let typed = spec.folder.path_to(&path).unwrap_or(path.as_str());
        if !InputPattern::is_in(typed) || is_meant_as_written(&path, written, project) {
            spec.inputs.push(path);
            continue;
        }
        let pattern = match spec.folder.path_to(&path) {
            Some(below) => StagePath::project().join(&globset::escape(spec.folder.as_str()))?.join(below)?,
            None => path.clone(),
        };
        match InputPattern::new(&pattern) {
            Ok(_) => spec.patterns.push(pattern),
            // What is no well-formed pattern is a name, which its stage will report as missing.
            Err(_) => spec.inputs.push(path),
        }
    }
    Ok(())
}

fn is_meant_as_written(path: &StagePath, written: &BTreeSet<&Path>, project: &Project) -> bool {
    let place = Path::new(path.as_str());
    let is_or_holds_output = written
        .range::<Path, _>((Included(place), Unbounded))
        .next()
        .is_some_and(|next| next.starts_with(place));
    // Brackets are common in the names of files, and those in an output cannot be seen before it is made.
    let may_be_made = !path.as_str().contains(['*', '?']) && lies_in_output(path, written);
    is_or_holds_output || may_be_made || files::occupied(&project.locate(path))
}

#[cfg(test)]
mod tests {
    use crate::pipeline::Pipeline;

    const SWEEP: &str = "stage.train = { run = 'x', matrix.lr = [0.1, 0.2], out = 'models/{{lr}}' }\n";

    fn needs_of_last(text: &str) -> Vec<usize> {
        let mut needs = Pipeline::of_text(&format!("{SWEEP}{text}")).unwrap().steps.pop().unwrap().needs;
        needs.sort_unstable();
        needs.dedup();
        needs
    }

    #[test]
    fn a_later_stage_follows_one_point_or_gathers_all() {
        assert_eq!(needs_of_last("stage.b = { run = 'x', matrix = 'train', in = 'models/{{lr}}/m' }"), [1]);
        assert_eq!(needs_of_last("stage.b = { run = 'x', matrix = 'train', after = 'train@{{@}}' }"), [1]);
        for keys in [
            "in = 'models'",
            "in = 'models/*/m.json'",
            "in = 'models/**/*.json'",
            "in = { stage = 'train' }",
            "after = 'train'",
            "rules = { stage = 'train', replayed = true }",
        ] {
            assert_eq!(needs_of_last(&format!("stage.b = {{ run = 'x', {keys} }}")), [0, 1], "{keys}");
        }
        assert_eq!(needs_of_last("stage.b = { run = 'x', in = '**/*.py' }"), [0; 0]);
    }

    #[test]
    fn a_declared_output_is_never_a_pattern() {
        let pipeline = Pipeline::of_text(
            "stage.a = { run = 'x', out = ['a[1]', 'b*/c', 'd'] }
             stage.b = { run = 'x', in = ['a[1]', 'b*', 'd/e[1]', 'd/*.csv', 'f[', '{g,h}'] }",
        )
        .unwrap();
        let spec = &pipeline.steps[1].job.spec;
        assert_eq!(
            Vec::from_iter(spec.inputs.iter().map(|path| path.as_str())),
            ["a[1]", "b*", "d/e[1]", "f["]
        );
        assert_eq!(Vec::from_iter(spec.patterns.iter().map(|path| path.as_str())), ["d/*.csv", "{g,h}"]);
    }
}
