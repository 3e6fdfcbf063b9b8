//! What may explain a divergence. These are leads, and never change a verdict.

use std::collections::BTreeSet;

use ledger_schema::StagePath;
use stagelog_replay::history::Success;

use super::trial::Trial;
use crate::{
    base::{os::files::OWN_PREFIX, text},
    stage::Workspace,
};

/// The project's files that a rerun named in its output or tried to open, and that were not in its folder.
pub fn undeclared(run: &Success, live: &Workspace, trial: &Trial<'_>) -> Vec<StagePath> {
    let spec = run.spec();
    // An import is resolved beside the script, and other names from the working folder.
    let beside_inputs = spec.inputs.iter().filter_map(|input| input.join("..").ok());
    let folders: BTreeSet<_> = beside_inputs.chain([spec.folder.clone()]).collect();
    let project = &run.started.environment.project;

    let mut names = BTreeSet::new();
    for line in &trial.last_lines {
        let quoted = ['\'', '"'].into_iter().flat_map(|quote| line.split(quote).skip(1).step_by(2));
        let bare = line
            .split([' ', ':', ',', '\'', '"', '‘', '’'])
            .filter(|word| word.contains(['.', '/']) || line.contains("No such file"));
        for word in quoted.chain(bare) {
            // The mirror's path ends with the project's.
            let word = word.rsplit_once(&format!("{project}/")).map_or(word, |(_, inside)| inside);
            let module = word.replace('.', "/");
            names.extend([word.to_owned(), format!("{module}.py"), format!("{module}/__init__.py")]);
        }
    }
    let named = folders.iter().flat_map(|folder| names.iter().filter_map(|name| folder.join(name).ok()));
    let sought = trial.traced.uses.iter().filter(|(_, used)| used.before.is_none() && !used.touched);
    let sought = sought.filter_map(|(path, _)| StagePath::project().join(path).ok());
    named
        .chain(sought)
        .filter(|path| is_missed(run, live, path))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

/// Whether the project has something at `path` that a rerun has not.
pub fn is_missed(run: &Success, live: &Workspace, path: &StagePath) -> bool {
    let spec = run.spec();
    let outputs = spec.outputs.iter().map(|output| &output.path);
    let mut declared = spec.inputs.iter().chain(outputs).chain(&run.started.environment.toolchains);
    let is_noise = path.as_str().split('/').any(|part| part == "__pycache__" || part.starts_with(OWN_PREFIX));
    path.is_inside()
        && !is_noise
        && !declared.any(|known| known.contains(path) || path.contains(known))
        && live.locate(path).exists()
}

/// What the recorded run had, and the rerun is known to have lacked.
pub fn circumstances(run: &Success, live: &Workspace, trial: &Trial<'_>) -> Vec<String> {
    let hidden = trial
        .covered
        .iter()
        .filter(|door| !run.started.inputs.iter().any(|input| live.absolute(&input.path).contains(door)));
    let mut clues: Vec<_> = hidden
        .map(|door| {
            format!("{door} was hidden: a link or an editable install leads there, but it is no input")
        })
        .collect();
    if run.started.environment.piped_stdin {
        clues.push("the recorded run had a pipe or file as stdin, which a replay does not have".to_owned());
    }
    if !run.finished.leftovers.is_empty() {
        clues.push(format!(
            "the recorded run did not itself write {}",
            text::some_of(&run.finished.leftovers, 5)
        ));
    }
    clues
}
