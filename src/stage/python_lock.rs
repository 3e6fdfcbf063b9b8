//! Takes the lock of the Python that a command will run in, stores it, and reads it back.

use std::path::{Path, PathBuf};

use ledger_schema::{
    ObjectType,
    body::{Environment, PythonLock, Spec},
};

use super::Execution;
use crate::{
    base::{error::Result, notice},
    host::{
        environment::Variables,
        python::{self, Hashing, Interpreter},
    },
    store::objects::Objects,
};

/// The Python that a command runs in.
pub struct CommandPython {
    pub interpreter: Interpreter,
    /// The folders in which it finds packages.
    pub sites: Vec<PathBuf>,
    /// Whether the command itself starts it. Otherwise its environment is only active.
    pub is_named: bool,
}

impl CommandPython {
    /// Finds the Python of a command that starts `programs` in a `folder` of the `project`.
    pub fn find(programs: &[PathBuf], project: &Path, folder: &Path, variables: &Variables) -> Option<Self> {
        // uv takes the project's environment, even if another is active.
        let named = Interpreter::named_by(programs, folder, variables)
            .or_else(|| Interpreter::of_uv_project(programs, folder));
        let is_named = named.is_some();
        let interpreter = named.or_else(|| Interpreter::active(variables))?;
        let sites = interpreter.sites(project, folder, variables);
        Some(Self { interpreter, sites, is_named })
    }

    pub fn lock(&self) -> PythonLock {
        python::lock(&self.interpreter, &self.sites, Hashing::Cached)
    }
}

/// Returns the variables that a command has: the `inherited` ones, under those that its spec declares.
pub fn command_variables(mut inherited: Variables, spec: &Spec) -> Variables {
    for (name, value) in &spec.variables {
        match value {
            Some(value) => inherited.insert(name.clone(), value.clone()),
            None => inherited.remove(name),
        };
    }
    inherited
}

impl Execution<'_> {
    /// Stores the lock of the command's Python, if it has one, and adds that Python to its `environment`.
    pub(super) fn lock_python(&self, environment: &mut Environment) -> Result<()> {
        if self.job.declaration().command.is_none() || self.setup.image.is_some() {
            return Ok(());
        }
        let spec = &self.job.spec;
        let programs: Vec<_> =
            environment.executables.iter().map(|program| PathBuf::from(&program.path)).collect();
        let variables = command_variables(environment.variables.clone(), spec);
        let folder = self.workspace.locate(&spec.folder);
        let Some(python) = CommandPython::find(&programs, self.workspace.root(), &folder, &variables) else {
            if programs.iter().any(|program| python::is_uv(program)) {
                notice::warn(format_args!(
                    "{} starts uv with no .venv yet, so its packages are not locked; `uv sync` makes one",
                    self.job.name
                ));
            }
            return Ok(());
        };
        let mut lock = python.lock();
        for url in lock.packages.iter_mut().filter_map(|package| package.origin.url.as_mut()) {
            // Some indexes have a token in their paths, which only the stage's own secrets can reveal.
            *url = self.secrets.masked(url);
        }
        let batch = self.objects.batch();
        let stored =
            batch.put_bytes(ObjectType::File, &serde_json::to_vec(&lock).expect("a lock is JSON"))?;
        batch.commit()?;

        let mut description = python.interpreter.describe(&lock, python.is_named);
        description.lock = Some(stored);
        environment.python = Some(description);
        Ok(())
    }
}

/// Reads the lock that a recorded environment refers to, if it refers to one.
pub fn recorded_lock(environment: &Environment, objects: &Objects) -> Result<Option<PythonLock>> {
    let Some(stored) = environment.python.as_ref().and_then(|python| python.lock) else { return Ok(None) };
    let bytes = objects.read(&stored).map_err(|error| error.at("the lock of the Python environment"))?;
    Ok(Some(python::parse_lock(&bytes)?))
}
