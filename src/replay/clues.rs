//! What may explain a divergence. These are leads, and never change a verdict.

use std::collections::BTreeSet;

use ledger_schema::StagePath;
use stagelog_replay::history::Success;

use crate::{executor::Workspace, terminal};

/// The project's files that a rerun's output names, and that were not in its folder.
pub fn undeclared<'a>(
    run: &Success,
    live: &Workspace,
    lines: impl Iterator<Item = &'a String>,
) -> Vec<StagePath> {
    let spec = run.spec();
    // An import is resolved beside the script, and other names from the working folder.
    let beside_inputs = spec.inputs.iter().filter_map(|input| input.join("..").ok());
    let folders: BTreeSet<_> = beside_inputs.chain([spec.folder.clone()]).collect();
    let project = &run.started.environment.project;

    let mut names = BTreeSet::new();
    for line in lines {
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
    let declared = || {
        spec.inputs
            .iter()
            .chain(spec.outputs.iter().map(|output| &output.path))
            .chain(&run.started.environment.toolchains)
    };
    let is_missed = |path: &StagePath| {
        path.is_inside()
            && !declared().any(|known| known.contains(path) || path.contains(known))
            && live.locate(path).exists()
    };
    let paths = folders.iter().flat_map(|folder| names.iter().filter_map(|name| folder.join(name).ok()));
    paths.filter(is_missed).collect::<BTreeSet<_>>().into_iter().collect()
}

/// What was known to be different, or unrecorded, about the two runs.
pub fn circumstances(run: &Success, differences: &[String]) -> Vec<String> {
    let mut clues: Vec<_> =
        differences.iter().map(|difference| format!("the environment differs in {difference}")).collect();
    if run.started.environment.piped_stdin {
        clues.push("the recorded run had a pipe or file as stdin, which a replay does not have".to_owned());
    }
    if !run.finished.leftovers.is_empty() {
        clues.push(format!(
            "the recorded run did not itself write {}",
            terminal::some_of(&run.finished.leftovers, 5)
        ));
    }
    clues
}
