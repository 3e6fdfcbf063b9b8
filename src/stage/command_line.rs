//! The command that a stage runs, and the programs and files that its words name.

use std::collections::{BTreeSet, HashSet};

use ledger_schema::{StagePath, body::Spec};
use serde::{Deserialize, Serialize};

use super::InputPattern;
use crate::{
    base::{error::Result, os::files::OWN_PREFIX, project::Project},
    host::environment::programs,
    store::objects::Selection,
};

// A doc comment here would become part of the pipeline file's JSON Schema.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "`run` must be a shell command, or a list of a program and its arguments")]
#[schemars(rename = "Run")]
pub enum CommandLine {
    Script(String),
    Argv(Vec<String>),
}

const QUOTES: [char; 2] = ['"', '\''];

impl CommandLine {
    /// Says whether the command names no program.
    pub fn is_empty(&self) -> bool {
        let first = match self {
            Self::Script(script) => Some(script),
            Self::Argv(argv) => argv.first(),
        };
        first.is_none_or(|first| first.trim().is_empty())
    }

    /// Returns the program to start, and its arguments.
    pub fn argv(&self) -> Vec<String> {
        match self {
            // With -e, a script of several lines fails at its first failing line, not its last.
            Self::Script(script) => vec!["/bin/sh".to_owned(), "-ec".to_owned(), script.clone()],
            Self::Argv(argv) => argv.clone(),
        }
    }

    /// Returns the program, and for a shell, the first word of each command in its script.
    pub fn programs(&self) -> Vec<String> {
        let argv = self.argv();
        let mut programs = Vec::from_iter(argv.first().cloned());
        let Some(script) = shell_script(&argv) else { return programs };
        for command in script.split(['\n', ';', '|', '&', '(', '`']) {
            // Words such as `A=1` before a program set its variables.
            if let Some(program) = command.split_whitespace().find(|word| !word.contains('=')) {
                programs.push(program.trim_matches(QUOTES).to_owned());
            }
        }
        programs
    }

    /// Returns everything in the command that may name a file to read: each argument, what follows its `=`,
    /// and the quoted strings and words inside it. The target of a `>` is not read.
    pub fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        for (position, argument) in self.argv().iter().enumerate() {
            // A bare program name is looked up in PATH, not in the project.
            if position == 0 && !argument.contains('/') {
                continue;
            }
            words.push(argument.clone());
            if let Some((_, value)) = argument.split_once('=') {
                words.push(value.to_owned());
            }
            // Every second piece between quotes is a quoted string.
            let quoted = QUOTES.into_iter().flat_map(|quote| argument.split(quote).skip(1).step_by(2));
            for word in quoted.chain(argument.split(ends_word)) {
                if !is_redirection_target(word, argument) {
                    words.push(word.to_owned());
                }
            }
        }
        words.retain(|word| !word.is_empty());
        words.sort_unstable();
        words.dedup();
        words
    }

    /// Returns the project's files and folders that the command names, and that `spec` does not declare. A
    /// folder stands for all in it.
    pub fn undeclared_paths(&self, spec: &Spec, project: &Project) -> Result<Vec<StagePath>> {
        let selection = Selection::of_spec(spec)?;
        let search_path = std::env::var("PATH").ok();
        let mut named = self.named_paths(spec, project, search_path.as_deref());

        // A toolchain, such as a virtual environment, is recorded with the environment and is no input.
        let folder = project.locate(&spec.folder);
        let places: Vec<_> = named.iter().map(|path| project.locate(path)).collect();
        let toolchains = programs::toolchains(project.root(), &folder, &places, search_path.as_deref());
        let patterns: Vec<_> = spec.patterns.iter().map(InputPattern::new).collect::<Result<_>>()?;
        named.retain(|path| {
            let is_accounted_for = spec.inputs.iter().any(|input| input.contains(path))
                || spec.reads_only_keys_of(path)
                || patterns.iter().any(|pattern| pattern.needs(path) || pattern.may_lie_in(path))
                || toolchains.iter().any(|toolchain| toolchain.contains(path))
                || spec.outputs.iter().any(|output| output.path.contains(path))
                || holds_only_outputs(path, spec, project)
                || selection.excludes(path.as_str().as_ref())
                || path.as_str().starts_with(OWN_PREFIX);
            !is_accounted_for
        });

        let lies_in_another = |path: &StagePath| named.iter().any(|outer| outer.path_to(path).is_some());
        Ok(named.iter().filter(|path| !lies_in_another(path)).cloned().collect())
    }

    /// Returns the existing files and folders of the project that the command names.
    fn named_paths(&self, spec: &Spec, project: &Project, search_path: Option<&str>) -> BTreeSet<StagePath> {
        let folder = project.locate(&spec.folder);
        let mut words = self.words();
        // A program in the project is one of its files, even if PATH leads there.
        for program in self.programs() {
            if let Some(executable) = programs::resolve(&program, &folder, search_path)
                && let Some(word) = executable.to_str()
            {
                words.push(word.to_owned());
            }
        }

        let mut named = BTreeSet::new();
        for word in words {
            let Ok(path) = project.name(&spec.folder, &word) else { continue };
            // A word such as `.` must not make an input of the whole working folder.
            if !path.is_inside() || path.contains(&spec.folder) {
                continue;
            }
            let place = project.locate(&path);
            if place.is_file() || place.is_dir() {
                named.insert(path);
            }
        }
        named
    }
}

/// Returns the script of a command such as `sh -c SCRIPT` or `bash -ec SCRIPT`.
pub(super) fn shell_script(argv: &[String]) -> Option<&str> {
    let position = script_position(argv)?;
    argv[0].ends_with("sh").then(|| argv[position].as_str())
}

/// Returns the position of the script among the words of a command that starts a POSIX shell with one.
pub fn posix_script_position(argv: &[String]) -> Option<usize> {
    let shell = argv.first()?.rsplit('/').next()?;
    if !matches!(shell, "sh" | "dash" | "bash" | "ash" | "zsh" | "ksh" | "mksh") {
        return None;
    }
    // The script is the first word that is no option, wherever among the options `-c` stands.
    let mut takes_script = false;
    let mut position = 1;
    while let Some(flags) = argv.get(position)?.strip_prefix(['-', '+']) {
        if flags.is_empty() || flags == "-" {
            position += 1;
            break;
        }
        let are_letters = !flags.starts_with('-');
        takes_script |= are_letters && flags.contains('c');
        position += if are_letters && flags.contains(['o', 'O']) { 2 } else { 1 };
    }
    (takes_script && position < argv.len()).then_some(position)
}

/// Returns the position of the word that follows a shell's options, if the last of those is `-c`.
fn script_position(argv: &[String]) -> Option<usize> {
    let mut position = 1;
    while let Some(flags) = argv.get(position)?.strip_prefix('-') {
        if flags.ends_with('c') && !flags.starts_with('-') {
            let script = argv.get(position + 1)?;
            return (!script.starts_with('-')).then_some(position + 1);
        }
        // The option `-o` has a value, such as `pipefail`.
        position += if flags.ends_with('o') { 2 } else { 1 };
    }
    None
}

/// Says whether a character ends a word in a script, for the purpose of finding file names in any language.
fn ends_word(c: char) -> bool {
    c.is_whitespace() || "\"'`=,;:|&<>()[]{}".contains(c)
}

/// Says whether a `>` comes before `word`, which must be a slice of `argument`.
fn is_redirection_target(word: &str, argument: &str) -> bool {
    let start = word.as_ptr().addr() - argument.as_ptr().addr();
    argument[..start].trim_end_matches([' ', '"', '\'']).ends_with('>')
}

/// Says whether a folder holds outputs and no other file. A command names such a folder as a place to write to.
fn holds_only_outputs(folder: &StagePath, spec: &Spec, project: &Project) -> bool {
    if !spec.outputs.iter().any(|output| folder.contains(&output.path)) {
        return false;
    }
    let outputs: HashSet<_> = spec.outputs.iter().map(|output| project.locate(&output.path)).collect();
    let entries = walkdir::WalkDir::new(project.locate(folder)).into_iter();
    let others = entries.filter_entry(|entry| !outputs.contains(entry.path()));
    others.flatten().all(|entry| entry.file_type().is_dir())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::{TestProject, path, spec};

    #[test]
    fn file_names_are_found_inside_scripts() {
        let command =
            CommandLine::Script(r#"A=1 sort <in 'my data' --key=k >> log | py -c "open('d.csv')""#.into());
        assert_eq!(command.programs(), ["/bin/sh", "sort", "py", "d.csv')"]);
        let words = command.words();
        for word in ["in", "my data", "k", "d.csv"] {
            assert!(words.iter().any(|found| found == word), "{word} is not in {words:?}");
        }
        assert!(!words.iter().any(|found| found == "log"));
    }

    #[test]
    fn only_what_exists_and_is_not_declared_is_undeclared() {
        let project = TestProject::new();
        for name in ["declared", "data/a", "results/out"] {
            project.write(name, "");
        }
        let command = CommandLine::Script("tool . declared absent data data/a results results/out".into());
        let undeclared = command.undeclared_paths(&spec(&["declared"], &["results/out"]), &project.project);
        assert_eq!(undeclared.unwrap(), [path("data")]);
    }
}
