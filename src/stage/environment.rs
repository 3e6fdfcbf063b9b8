//! Describes the host, the variables and the programs with which a stage will run.

use std::path::{Path, PathBuf};

use ledger_schema::body::Environment;

use super::{Execution, command_line::CommandLine};
use crate::host::{
    environment::{self, programs, python},
    runners::Launch,
};

impl Execution<'_> {
    /// Describes where the stage will run.
    pub fn environment(&self, launch: &Launch) -> Environment {
        let spec = &self.job.spec;
        let mut variables = launch.allowed_variables();
        let search_path = match spec.variables.get("PATH") {
            Some(declared) => declared.clone(),
            None => variables.get("PATH").cloned(),
        };
        // The spec records the declared variables itself, and a value that holds a secret is never recorded.
        variables
            .retain(|name, value| !spec.variables.contains_key(name) && self.secrets.masked(value) == *value);

        let mut environment = environment::capture(self.workspace.root(), variables);
        if self.is_recorded() && environment.git_commit.is_some() {
            environment.git_dirty = environment::is_git_dirty(self.workspace.root());
        }
        if let Some(umask) = launch.umask {
            environment.umask = umask;
        }
        environment.arithmetic = self.calculator.as_ref().map(|calculator| calculator.description().clone());
        environment.home = self.home_with_inputs();
        // In a container, the image stands for all programs.
        if let Some(command) = self.job.declaration().command
            && self.setup.image.is_none()
        {
            self.add_programs(&mut environment, command, launch, search_path.as_deref());
        }
        environment
    }

    /// Returns the home folder if the stage reads in it. A sealed replay needs it to make `~` lead to those inputs.
    fn home_with_inputs(&self) -> Option<String> {
        let home = std::env::home_dir()?;
        let mut outside_inputs = self.job.spec.inputs.iter().filter(|input| !input.is_inside());
        let reads_there = outside_inputs.any(|input| self.workspace.locate(input).starts_with(&home));
        reads_there.then(|| home.to_string_lossy().into_owned())
    }

    /// Adds the executables, Python packages and toolchains that `command` will use.
    fn add_programs(
        &self,
        environment: &mut Environment,
        command: &CommandLine,
        launch: &Launch,
        search_path: Option<&str>,
    ) {
        let spec = &self.job.spec;
        let folder = self.workspace.locate(&spec.folder);
        let executables: Vec<PathBuf> = command
            .programs()
            .iter()
            .filter_map(|program| find_executable(program, &folder, launch, search_path))
            .collect();
        environment.executables = programs::executables(&executables);

        let mut variables = environment.variables.clone();
        for (name, value) in &spec.variables {
            if let Some(value) = value {
                variables.insert(name.clone(), value.clone());
            }
        }
        let packages = python::packages(&executables, &folder, &variables);
        environment.packages = packages.versions;
        environment.modules = packages.modules;

        let words = command.words();
        let mut paths: Vec<PathBuf> =
            words.iter().filter(|word| word.contains('/')).map(|word| folder.join(word)).collect();
        paths.extend(executables);
        environment.toolchains = programs::toolchains(self.workspace.root(), &folder, &paths, search_path);
    }
}

/// Returns the file that the command will start as `program`. A replay's launch may lead it to another file than
/// the one that this process sees at that path.
fn find_executable(
    program: &str,
    folder: &Path,
    launch: &Launch,
    search_path: Option<&str>,
) -> Option<PathBuf> {
    let program = launch.rewritten(program);
    let program = if program.contains('/') { launch.behind(&folder.join(program)) } else { program.into() };
    programs::resolve(&program.to_string_lossy(), folder, search_path)
}
