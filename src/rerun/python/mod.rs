//! Chooses the Python in which a command is rerun, and says how that differs from the recorded one.
//!
//! Invariant: a stage that was locked in a virtualenv or a conda environment never runs in the host's own Python, unless
//! the user has asked for that, or that Python has every recorded package.
//!
//! `choice` has the order of preference, and `route` leads the command to the Python that was chosen. `mix` gives
//! experiments a copy of a conda environment.

mod choice;
mod mix;
mod route;

use std::path::{Path, PathBuf};

use ledger_schema::body::{Environment, LockedPackage, PythonLock};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stagelog_replay::history::Success;

use self::choice::RecordedPython;
pub use self::{
    mix::CondaMix,
    route::{PythonRoute, starts_uv},
};
use super::{Replayer, RerunError, trial::Trial};
use crate::{
    base::{
        error::{ErrorKind, Result},
        notice,
    },
    host::{
        environment::{
            Variables,
            python::{PythonPackages, packages_at},
        },
        python::{
            self, Hashing, Interpreter, PythonError,
            changes::{self, PackageChange},
            rebuild::EnvironmentBuilder,
        },
    },
    stage,
};

/// What the user has asked of the Python of a replay.
pub struct PythonSettings {
    /// Every command gets this Python.
    pub given: Option<Interpreter>,
    /// Whether each command gets its recorded environment, built again.
    pub rebuilds: bool,
    pub builder: EnvironmentBuilder,
}

/// Why a Python was chosen.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PythonSource {
    /// It is at the recorded path.
    Recorded,
    /// `--python` named it.
    Given,
    /// `--rebuild` built it.
    Rebuilt,
    /// It is the active environment.
    Active,
    /// It is an environment in the project.
    Project,
    /// It is the host's own Python.
    System,
}

/// The Python that a rerun was given.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PythonUsed {
    /// How its packages differ from the recorded ones. Those that are missing come first.
    pub changes: Vec<PackageChange>,
    /// The interpreter's own file is not the recorded one, as with another build of the same version.
    #[serde(default)]
    pub other_interpreter: bool,
    /// The path of the interpreter.
    pub path: String,
    /// The version of the recorded Python, if that is known.
    pub recorded_version: Option<String>,
    /// Why it was chosen.
    pub source: PythonSource,
    /// Its version, if that is known.
    pub version: Option<String>,
}

/// The Python of all reruns of one stage.
pub struct StagePython {
    recorded: RecordedPython,
    pub recorded_lock: Option<PythonLock>,
    /// This is `None` if no Python will do, and the command may not need one. It is then stopped if it starts one.
    pub chosen: Option<ChosenPython>,
    /// This folder's `bin` has the names by which the command may start Python.
    stand_in: PathBuf,
}

#[derive(Clone)]
pub struct ChosenPython {
    pub interpreter: Interpreter,
    pub used: PythonUsed,
    pub lock: PythonLock,
    /// The versions and modules of its packages, in the fields that an environment has for them.
    pub packages: PythonPackages,
}

impl Replayer<'_> {
    /// Chooses the Python of a stage, if it has one. The stage must have been allowed to run, because this may build
    /// what its lock names.
    pub(super) fn choose_python(&self, run: &Success, work_folder: &Path) -> Result<Option<StagePython>> {
        if !self.runs_command_on_host(run) {
            return Ok(None);
        }
        let recorded = match RecordedPython::of(&run.started.environment) {
            Some(recorded) => recorded,
            None if self.python.given.is_some() => RecordedPython::default(),
            None => return Ok(None),
        };
        let recorded_lock = match stage::recorded_lock(&run.started.environment, self.objects) {
            Ok(lock) => lock,
            Err(error) if self.python.rebuilds || error.kind() == ErrorKind::Damaged => {
                return Err(error);
            }
            Err(error) => {
                notice::note(format_args!(
                    "the packages of {} are compared only by version: {error}",
                    run.name
                ));
                None
            }
        };

        let choice = if let Some(given) = &self.python.given {
            Some((given.clone(), PythonSource::Given))
        } else if self.python.rebuilds {
            let lock = recorded_lock.as_ref().ok_or(PythonError::NoLock)?;
            Some((self.python.builder.environment(lock)?, PythonSource::Rebuilt))
        } else {
            recorded.choose(&run.started.environment, self.live.root())
        };
        let mut python =
            StagePython { recorded, recorded_lock, chosen: None, stand_in: work_folder.join("python") };
        match choice {
            Some((interpreter, source)) => python.chosen = Some(python.examine(run, interpreter, source)),
            None if python.recorded.is_named => return Err(python.absence(run).into()),
            None => {}
        }
        python.write_stand_in()?;
        Ok(Some(python))
    }
}

impl StagePython {
    /// Locks the Python that was chosen, and compares it with the record.
    fn examine(&self, run: &Success, interpreter: Interpreter, source: PythonSource) -> ChosenPython {
        let recorded = &run.started.environment;
        let variables = stage::command_variables(recorded.variables.clone(), run.spec());
        let project = Path::new(&recorded.project);
        let folder = project.join(run.spec().folder.as_str());
        let mut sites = interpreter.sites(project, &folder, &variables);
        if source == PythonSource::Rebuilt {
            // The route turns the user's own site off. What PYTHONPATH names is still imported first.
            let own_sites = interpreter.own_sites();
            sites.retain(|site| site.starts_with(&interpreter.prefix) || !own_sites.contains(site));
        }
        let lock = python::lock(&interpreter, &sites, Hashing::Cached);
        let packages = packages_at(&interpreter.prefix, &folder, &Variables::new());

        let mut changes = match &self.recorded_lock {
            Some(recorded_lock) => changes::between_locks(recorded_lock, &lock),
            // A record that lists no packages does not say that it had none.
            None if recorded.packages.is_empty() => Vec::new(),
            None => {
                let present = packages_at(&interpreter.prefix, &folder, &variables);
                changes::between_versions(&recorded.packages, &present.versions)
            }
        };
        if source != PythonSource::Recorded {
            // The route puts the sources of editable installs on the import path, so none of them is missing.
            changes.retain(|change| !self.source_pointers().any(|package| package.name == change.name));
        }
        let used = PythonUsed {
            changes,
            other_interpreter: self
                .recorded_lock
                .as_ref()
                .is_some_and(|recorded| recorded.executable_digest != lock.executable_digest),
            path: interpreter.program.to_string_lossy().into_owned(),
            recorded_version: recorded.python.as_ref().and_then(|python| python.version.clone()),
            source,
            version: lock.version.clone(),
        };
        ChosenPython { interpreter, used, lock, packages }
    }

    fn source_pointers(&self) -> impl Iterator<Item = &LockedPackage> {
        let packages = self.recorded_lock.iter().flat_map(|lock| &lock.packages);
        packages.filter(|package| python::is_source_pointer(package))
    }

    /// Returns the error that the recorded environment is gone, and that there is no other.
    fn absence(&self, run: &Success) -> RerunError {
        let mut packages = Vec::new();
        for (name, version) in &run.started.environment.packages {
            if !python::is_seed(name) {
                packages.push(format!("{name} {version}"));
            }
        }
        RerunError::NoPython { recorded: self.recorded.prefix.clone(), packages }
    }

    /// Returns an error if a rerun that had no Python tried to start one.
    pub fn check_was_not_needed(&self, run: &Success, trial: &Trial<'_>) -> Result<()> {
        if self.chosen.is_none() && self.was_started(&trial.last_lines) {
            return Err(self.absence(run).into());
        }
        Ok(())
    }

    /// Puts the chosen Python into the description of a rerun's environment.
    pub fn describe(&self, environment: &mut Environment) {
        let Some(chosen) = &self.chosen else { return };
        environment.python = Some(chosen.interpreter.describe(&chosen.lock, self.recorded.is_named));
        // The command's own words may lead to the stand-in, which has no packages.
        if chosen.used.source != PythonSource::Recorded {
            environment.packages.clone_from(&chosen.packages.versions);
            environment.modules.clone_from(&chosen.packages.modules);
        }
    }

    pub fn used(&self) -> Option<PythonUsed> {
        Some(self.chosen.as_ref()?.used.clone())
    }
}
