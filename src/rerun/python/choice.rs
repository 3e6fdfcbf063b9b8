//! Finds the Python that best stands for a recorded one, where the user has named none.

use std::path::{Path, PathBuf};

use ledger_schema::{StagePath, body::Environment};

use super::PythonSource;
use crate::host::{
    environment::{self, Variables, programs, python::packages_at},
    python::{Interpreter, is_seed},
};

/// What a record says of its Python. It need not be on this host. The default stands for a record with no Python.
#[derive(Clone, Default)]
pub struct RecordedPython {
    pub program: PathBuf,
    pub prefix: PathBuf,
    /// Whether it is known to be a virtualenv or a conda environment.
    pub is_isolated: bool,
    /// Whether the command itself starts it.
    pub is_named: bool,
    /// Its path from the project, if it lies in that or the command reaches it from there.
    pub toolchain: Option<StagePath>,
}

impl RecordedPython {
    pub fn of(environment: &Environment) -> Option<Self> {
        let mut recorded = match &environment.python {
            Some(python) => Self {
                program: python.interpreter.clone().into(),
                prefix: python.prefix.clone().into(),
                is_isolated: python.isolated,
                is_named: python.named,
                toolchain: None,
            },
            None => Self::inferred(environment)?,
        };
        // A path such as `../venv/bin/python` is recorded as it was typed, after the project's.
        if let Ok(relative) = recorded.prefix.strip_prefix(&environment.project)
            && let Ok(folder) = StagePath::project().join(&relative.to_string_lossy())
            && (environment.toolchains.contains(&folder) || (recorded.is_isolated && !folder.is_inside()))
        {
            recorded.toolchain = Some(folder);
        }
        recorded.is_isolated |= recorded.toolchain.is_some();
        Some(recorded)
    }

    /// Works out the Python of a record that has no lock, from its programs and variables.
    fn inferred(environment: &Environment) -> Option<Self> {
        let variables = &environment.variables;
        let active = variables.get("VIRTUAL_ENV").or(variables.get("CONDA_PREFIX")).map(PathBuf::from);
        let mut programs = environment.executables.iter().map(|program| PathBuf::from(&program.path));
        let Some(program) = programs.find(|program| environment::python::is_python(program)) else {
            let prefix = active?;
            return Some(Self {
                program: prefix.join("bin/python"),
                prefix,
                is_isolated: true,
                ..Self::default()
            });
        };
        let prefix = match Interpreter::of_program(&program, Path::new(&environment.project), variables) {
            Some(present) => present.prefix,
            None => program.ancestors().nth(2)?.to_owned(),
        };
        let is_isolated = active.as_ref() == Some(&prefix) || prefix.join("pyvenv.cfg").is_file();
        Some(Self { program, prefix, is_isolated, is_named: true, toolchain: None })
    }

    /// Returns the Python to rerun in, or `None` if none will do. `project` is the live project.
    pub fn choose(&self, recorded: &Environment, project: &Path) -> Option<(Interpreter, PythonSource)> {
        // A project that was moved or copied has its own version of the recorded environment.
        if let Some(folder) = &self.toolchain
            && let Some(own) = Interpreter::in_prefix(&project.join(folder.as_str()))
            && own.prefix != self.prefix
        {
            return Some((own, PythonSource::Project));
        }
        let shortfall = |python: &Interpreter| shortfall(python, recorded);
        let variables = environment::allowed(std::env::vars_os().collect());
        let on_path = self.on_path(project, &variables);
        // Of equally good environments, the first is taken.
        let best = environments(project, &variables, on_path.as_ref())
            .into_iter()
            .min_by_key(|(python, _)| shortfall(python));

        if self.program.is_file() {
            let in_place = Interpreter { program: self.program.clone(), prefix: self.prefix.clone() };
            // Every host has a Python at the system's path, so being there does not make it the recorded one.
            let is_outdone = !self.is_isolated
                && shortfall(&in_place) > 0
                && best.as_ref().is_some_and(|(python, _)| shortfall(python) == 0);
            if !is_outdone {
                return Some((in_place, PythonSource::Recorded));
            }
        }
        if let Some(system) = on_path.filter(|python| !python.is_isolated()) {
            // A record with no lock cannot be rebuilt, so the system's Python is its last resort.
            let will_do = !self.is_isolated || recorded.python.is_none() || shortfall(&system) == 0;
            let is_better = match &best {
                Some((python, _)) => !self.is_isolated && shortfall(&system) < shortfall(python),
                None => true,
            };
            if will_do && is_better {
                return Some((system, PythonSource::System));
            }
        }
        best
    }

    /// Returns the Python that the user's PATH gives for the recorded name, or else for the usual ones.
    fn on_path(&self, project: &Path, variables: &Variables) -> Option<Interpreter> {
        let search_path = variables.get("PATH").map(String::as_str);
        let recorded_name = self.program.file_name().unwrap_or_default().to_string_lossy();
        let names = [&*recorded_name, "python3", "python"];
        let found: Vec<_> =
            names.iter().filter_map(|name| programs::resolve(name, project, search_path)).collect();
        Interpreter::named_by(&found, project, variables)
    }
}

/// Returns the environments that the user has activated, those at the top of the project, and the one on PATH.
fn environments(
    project: &Path,
    variables: &Variables,
    on_path: Option<&Interpreter>,
) -> Vec<(Interpreter, PythonSource)> {
    let mut found = Vec::new();
    if let Some(active) = Interpreter::active(variables) {
        found.push((active, PythonSource::Active));
    }
    for folder in programs::toolchains(project, project, &[], None) {
        if let Some(own) = Interpreter::in_prefix(&project.join(folder.as_str())) {
            found.push((own, PythonSource::Project));
        }
    }
    if let Some(python) = on_path
        && python.is_isolated()
    {
        found.push((python.clone(), PythonSource::Active));
    }
    found
}

/// Counts the recorded packages that a Python lacks, or has in another version.
fn shortfall(python: &Interpreter, recorded: &Environment) -> usize {
    let present = packages_at(&python.prefix, Path::new("/"), &Variables::new()).versions;
    let needed = recorded.packages.iter().filter(|(name, _)| !is_seed(name));
    needed.filter(|(name, version)| present.get(*name) != Some(version)).count()
}
