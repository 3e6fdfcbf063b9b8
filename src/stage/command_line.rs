//! The command that a stage runs, and the programs and files that its words name.

use std::collections::BTreeSet;

use ledger_schema::{StagePath, body::Spec};
use serde::{Deserialize, Serialize};

use crate::{
    base::{error::Result, os::files::OWN_PREFIX, project::Project},
    host::environment::programs,
    store::objects::Selection,
};

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "`run` must be a shell command, or a list of a program and its arguments")]
#[schemars(rename = "Run")]
pub enum CommandLine {
    Script(String),
    Argv(Vec<String>),
}

/// Where a word in a script ends, for the purpose of finding file names in any language.
fn separates(c: char) -> bool {
    c.is_whitespace() || "\"'`=,;:|&<>()[]{}".contains(c)
}

impl CommandLine {
    pub fn is_empty(&self) -> bool {
        let first = match self {
            Self::Script(script) => Some(script),
            Self::Argv(argv) => argv.first(),
        };
        first.is_none_or(|first| first.trim().is_empty())
    }

    pub fn argv(&self) -> Vec<String> {
        match self {
            // With -e, a script of several lines fails at its first failing line, not its last.
            CommandLine::Script(script) => vec!["/bin/sh".to_owned(), "-ec".to_owned(), script.clone()],
            CommandLine::Argv(argv) => argv.clone(),
        }
    }

    /// The program, and for a shell, the first word of each command in its script.
    pub fn programs(&self) -> Vec<String> {
        let argv = self.argv();
        let script = match argv.as_slice() {
            [shell, flags, script, ..]
                if shell.ends_with("sh") && flags.starts_with('-') && flags.ends_with('c') =>
            {
                script
            }
            _ => "",
        };
        let commands = script.split(['\n', ';', '|', '&', '(', '`']);
        let firsts =
            commands.filter_map(|command| command.split_whitespace().find(|word| !word.contains('=')));
        argv.iter()
            .take(1)
            .cloned()
            .chain(firsts.map(|word| word.trim_matches(['"', '\'']).to_owned()))
            .collect()
    }

    /// The project's files and folders that the command names, and that `spec` does not declare.
    pub fn undeclared_paths(&self, spec: &Spec, project: &Project) -> Result<Vec<StagePath>> {
        let selection = Selection::excluding(&spec.exclude)?;
        let (root, folder) = (project.root(), project.locate(&spec.folder));
        let search_path = std::env::var("PATH").ok();
        // A program in the project is one of its files, even if PATH leads there.
        let programs = self
            .programs()
            .into_iter()
            .filter_map(|program| programs::resolve(&program, &folder, search_path.as_deref()));
        let words = self
            .words()
            .into_iter()
            .chain(programs.filter_map(|path| path.into_os_string().into_string().ok()));
        let mut named: BTreeSet<_> =
            words.filter_map(|word| project.name(&spec.folder, &word).ok()).collect();
        named.retain(|path| {
            path.is_inside()
                && !path.contains(&spec.folder)
                && (project.locate(path).is_file() || project.locate(path).is_dir())
        });

        let places: Vec<_> = named.iter().map(|path| project.locate(path)).collect();
        let toolchains = programs::toolchains(root, &folder, &places, search_path.as_deref());
        named.retain(|path| {
            !spec.inputs.iter().chain(&toolchains).any(|known| known.contains(path))
                && !spec.outputs.iter().any(|output| output.path.contains(path))
                && !holds_only_outputs(path, spec, project)
                && !selection.excludes(path.as_str().as_ref())
                && !path.as_str().starts_with(OWN_PREFIX)
        });
        Ok(named
            .iter()
            .filter(|path| !named.iter().any(|outer| outer.path_to(path).is_some()))
            .cloned()
            .collect())
    }

    /// Everything in the command that may name a file to read: each argument, what follows its `=`,
    /// and the quoted strings and words inside it. The target of a `>` is not read.
    pub fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        for (position, argument) in self.argv().iter().enumerate() {
            // A bare program name is looked up in PATH, not in the project.
            if position == 0 && !argument.contains('/') {
                continue;
            }
            words.push(argument.clone());
            words.extend(argument.split_once('=').map(|(_, value)| value.to_owned()));
            let quoted = ['"', '\''].into_iter().flat_map(|quote| argument.split(quote).skip(1).step_by(2));
            for word in quoted.chain(argument.split(separates)) {
                let before = &argument[..word.as_ptr().addr() - argument.as_ptr().addr()];
                if !before.trim_end_matches([' ', '"', '\'']).ends_with('>') {
                    words.push(word.to_owned());
                }
            }
        }
        words.retain(|word| !word.is_empty());
        words.sort_unstable();
        words.dedup();
        words
    }
}

/// Such a folder is named as a place to write to.
fn holds_only_outputs(folder: &StagePath, spec: &Spec, project: &Project) -> bool {
    let outputs: Vec<_> = spec.outputs.iter().map(|output| project.locate(&output.path)).collect();
    let entries = walkdir::WalkDir::new(project.locate(folder)).into_iter();
    let mut others =
        entries.filter_entry(|entry| !outputs.iter().any(|output| output == entry.path())).flatten();
    spec.outputs.iter().any(|output| folder.contains(&output.path))
        && others.all(|entry| entry.file_type().is_dir())
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
