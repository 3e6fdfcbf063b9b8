//! Says how the programs and Python packages that a stage would run with differ from those of its last run.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use ledger_schema::body::{Environment, Executable, PythonLock};
use stagelog_replay::history::Success;

use super::{CommandPython, Job, Workspace, command_variables, recorded_lock};
use crate::{
    host::{
        environment::{self, programs, python::packages_at},
        python::{self, Interpreter, changes},
    },
    store::objects::Objects,
};

/// Compares stages' environments with their records. It locks each environment once, so it must not outlive a
/// stage that may install packages.
pub struct EnvironmentDrift<'a> {
    workspace: &'a Workspace,
    objects: &'a Objects,
    /// The locks that were taken, each with the interpreter and the folders that it covers.
    locks: Vec<(Interpreter, Vec<PathBuf>, PythonLock)>,
    /// The programs that were hashed, by the list that a stage has of them. Most stages have the same few lists.
    hashed: HashMap<Vec<PathBuf>, Vec<Executable>>,
}

impl<'a> EnvironmentDrift<'a> {
    pub fn new(workspace: &'a Workspace, objects: &'a Objects) -> Self {
        Self { workspace, objects, locks: Vec::new(), hashed: HashMap::new() }
    }

    /// Lists the changes in words. A stage with a `job` is looked at as `run` would start it now. Any other is looked
    /// at with its recorded programs and variables.
    pub fn of(&mut self, job: Option<&Job>, last_run: &Success) -> Vec<String> {
        let recorded = &last_run.started.environment;
        // Only a command on the host has programs in its record.
        if recorded.executables.is_empty() {
            return Vec::new();
        }
        let spec = job.map_or(last_run.spec(), |job| &job.spec);
        let folder = self.workspace.locate(&spec.folder);
        let inherited = match job {
            Some(_) => environment::allowed(std::env::vars_os().collect()),
            None => recorded.variables.clone(),
        };
        let variables = command_variables(inherited, spec);
        let programs: Vec<PathBuf> = match job.and_then(|job| job.declaration().command) {
            Some(command) => {
                let search_path = variables.get("PATH").map(String::as_str);
                command
                    .programs()
                    .iter()
                    .filter_map(|name| programs::resolve(name, &folder, search_path))
                    .collect()
            }
            None => recorded.executables.iter().map(|program| PathBuf::from(&program.path)).collect(),
        };

        let mut changes = match CommandPython::find(&programs, self.workspace.root(), &folder, &variables) {
            Some(present) if recorded.python.is_some() => self.of_locked_python(recorded, &present),
            Some(present) if !recorded.packages.is_empty() => {
                let versions = packages_at(&present.interpreter.prefix, &folder, &variables).versions;
                changes::between_versions(&recorded.packages, &versions)
                    .iter()
                    .map(ToString::to_string)
                    .collect()
            }
            None if recorded.python.as_ref().is_some_and(|python| python.named) => {
                vec!["its Python is gone".to_owned()]
            }
            Some(_) | None => Vec::new(),
        };
        changes.extend(self.of_programs(recorded, &programs));
        changes
    }

    fn of_locked_python(&mut self, recorded: &Environment, present: &CommandPython) -> Vec<String> {
        let objects = self.objects;
        let lock = self.lock(present);
        if recorded.python.as_ref().is_some_and(|python| python.digest == python::fingerprint(lock)) {
            return Vec::new();
        }
        // The digests have shown that something differs. Only the stored lock can tell what.
        let Ok(Some(recorded_lock)) = recorded_lock(recorded, objects) else {
            return vec![
                "its Python or its packages differ, and the recorded lock cannot be read".to_owned(),
            ];
        };
        let mut changes = Vec::new();
        if recorded_lock.version != lock.version {
            let [then, now] = [&recorded_lock, lock].map(|lock| lock.version.as_deref().unwrap_or("unknown"));
            changes.push(format!("Python {then} is now {now}"));
        }
        changes.extend(changes::between_locks(&recorded_lock, lock).iter().map(ToString::to_string));
        changes
    }

    fn lock(&mut self, python: &CommandPython) -> &PythonLock {
        let known = self
            .locks
            .iter()
            .position(|(interpreter, sites, _)| *interpreter == python.interpreter && *sites == python.sites);
        let position = known.unwrap_or(self.locks.len());
        if known.is_none() {
            self.locks.push((python.interpreter.clone(), python.sites.clone(), python.lock()));
        }
        &self.locks[position].2
    }

    /// Lists the programs that have other bytes at their recorded paths.
    fn of_programs(&mut self, recorded: &Environment, programs: &[PathBuf]) -> Vec<String> {
        // A cluster's nodes may have other builds of the system's programs than the host that submits to them.
        if recorded.host != environment::host() {
            return Vec::new();
        }
        let mut changes = Vec::new();
        for present in self.hashed.entry(programs.to_vec()).or_insert_with(|| programs::executables(programs))
        {
            // A program in the project is an input, or a part of its Python environment.
            let is_in_project = Path::new(&present.path).starts_with(self.workspace.root());
            let has_changed = recorded
                .executables
                .iter()
                .any(|then| then.path == present.path && then.digest != present.digest);
            if has_changed && !is_in_project {
                changes.push(format!("the program {} has other bytes", present.path));
            }
        }
        changes
    }
}
