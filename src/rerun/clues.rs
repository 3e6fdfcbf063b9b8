//! Finds what may explain a divergence. A clue is only a lead, and never changes a verdict.

use std::collections::BTreeSet;

use ledger_schema::StagePath;
use stagelog_replay::history::Success;

use super::trial::Trial;
use crate::{
    base::{os::files::OWN_PREFIX, text},
    stage::Workspace,
};

/// Returns the project's files that a rerun named in its output or tried to open, and that were not in its folder.
pub fn undeclared(run: &Success, live: &Workspace, trial: &Trial<'_>) -> Vec<StagePath> {
    let mut suspects = BTreeSet::from_iter(named_in_output(run, live, trial));
    for (path, used) in &trial.traced.uses {
        let was_sought_in_vain = used.before.is_none() && !used.touched;
        if was_sought_in_vain && let Ok(path) = StagePath::project().join(path) {
            suspects.insert(path);
        }
    }
    suspects.into_iter().filter(|path| is_missed(run, live, path)).collect()
}

/// Returns only those of the [`undeclared`] files that the rerun named in its output.
pub fn named_in_output(run: &Success, live: &Workspace, trial: &Trial<'_>) -> Vec<StagePath> {
    let spec = run.spec();
    // An import is resolved beside the script, and other names from the working folder.
    let mut folders: BTreeSet<_> = spec.inputs.iter().filter_map(|input| input.join("..").ok()).collect();
    folders.insert(spec.folder.clone());

    let mut suspects = BTreeSet::new();
    for name in possible_file_names(&trial.last_lines, &run.started.environment.project) {
        suspects.extend(folders.iter().filter_map(|folder| folder.join(&name).ok()));
    }
    suspects.into_iter().filter(|path| is_missed(run, live, path)).collect()
}

/// Returns every name that the words of some error messages could stand for, as a file or as a Python module.
/// `project` is the project's recorded path.
fn possible_file_names(lines: &[String], project: &str) -> BTreeSet<String> {
    let project_prefix = format!("{project}/");
    let mut names = BTreeSet::new();
    for word in lines.iter().flat_map(|line| telling_words(line)) {
        // The mirror's path ends with the project's, so what follows that is relative to the project.
        let name = match word.rsplit_once(&project_prefix) {
            Some((_, inside)) => inside,
            None => word,
        };
        let module = name.replace('.', "/");
        names.extend([name.to_owned(), format!("{module}.py"), format!("{module}/__init__.py")]);
    }
    names
}

/// Returns the words of a line that are in quotes or look like a path, or all words if it tells of a missing file.
fn telling_words(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for quote in ['\'', '"'] {
        // Every second piece lies between two quotes.
        words.extend(line.split(quote).skip(1).step_by(2));
    }
    let tells_of_missing_file = line.contains("No such file");
    for word in line.split([' ', ':', ',', '\'', '"', '‘', '’']) {
        if tells_of_missing_file || word.contains(['.', '/']) {
            words.push(word);
        }
    }
    words
}

/// Says whether the project has something at `path` that a rerun has not.
pub fn is_missed(run: &Success, live: &Workspace, path: &StagePath) -> bool {
    let spec = run.spec();
    let outputs = spec.outputs.iter().map(|output| &output.path);
    let mut declared = spec.inputs.iter().chain(outputs).chain(&run.started.environment.toolchains);
    let is_declared = declared.any(|known| known.contains(path) || path.contains(known));
    let is_noise = path.as_str().split('/').any(|part| part == "__pycache__" || part.starts_with(OWN_PREFIX));
    path.is_inside() && !is_noise && !is_declared && live.locate(path).exists()
}

/// Lists what the recorded run had, and the rerun is known to have lacked.
pub fn circumstances(run: &Success, live: &Workspace, trial: &Trial<'_>) -> Vec<String> {
    let mut clues = Vec::new();
    for hidden in &trial.hidden {
        let is_input = run.started.inputs.iter().any(|input| live.absolute(&input.path).contains(hidden));
        if !is_input {
            clues.push(format!(
                "{hidden} was hidden: a link or an editable install leads there, but it is no input"
            ));
        }
    }
    if run.started.environment.piped_stdin {
        clues.push("the recorded run had a pipe or file as stdin, which a replay does not have".to_owned());
    }
    if !run.finished.leftovers.is_empty() {
        let leftovers = text::some_of(&run.finished.leftovers, 5);
        clues.push(format!("the recorded run did not itself write {leftovers}"));
    }
    clues
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(line: &str) -> BTreeSet<String> {
        possible_file_names(&[line.to_owned()], "/home/ada/lab")
    }

    #[test]
    fn a_quoted_module_stands_for_its_files() {
        let names = names("ModuleNotFoundError: No module named 'lab.util'");
        assert!(names.contains("lab/util.py") && names.contains("lab/util/__init__.py"));
    }

    #[test]
    fn a_path_in_the_mirror_is_taken_from_the_project() {
        assert!(names("cannot open /tmp/x/root/home/ada/lab/data/a.csv").contains("data/a.csv"));
    }

    #[test]
    fn a_bare_word_counts_only_beside_a_missing_file() {
        assert!(names("cat: settings: No such file or directory").contains("settings"));
        assert!(names("the settings are wrong").is_empty());
    }
}
