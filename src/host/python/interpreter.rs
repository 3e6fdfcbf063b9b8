//! Finds a Python, its version and its folders of packages, from its files alone.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::body::{PythonEnvironment, PythonLock};

use super::{PythonError, unlisted};
use crate::{
    base::{
        error::Result,
        os::{self, files::entries_of},
    },
    host::environment::{Variables, programs, python},
};

/// A Python on this host.
#[derive(Clone, PartialEq)]
pub struct Interpreter {
    /// The path by which it is started. A virtualenv's is a link that must not be followed.
    pub program: PathBuf,
    /// The top folder of its environment or installation.
    pub prefix: PathBuf,
}

impl Interpreter {
    /// Returns the Python of the environment at `prefix`, if it has one that could be started.
    pub fn in_prefix(prefix: &Path) -> Option<Self> {
        let candidates = [prefix.join("bin/python"), prefix.join("bin/python3")];
        let program = candidates.into_iter().find(|program| program.is_file())?;
        Some(Self { program, prefix: prefix.to_owned() })
    }

    /// Returns the Python that `program` is, or that its first line names.
    pub fn of_program(program: &Path, folder: &Path, variables: &Variables) -> Option<Self> {
        let program = python::interpreter(program, folder, variables)?;
        let prefix = python::prefix_of(&program, folder, variables)?;
        // A shim of pyenv chooses anew in each folder, so the Python behind it is taken.
        if program.parent()?.ends_with("shims") {
            return Self::in_prefix(&prefix);
        }
        if program.is_file() { Some(Self { program, prefix }) } else { None }
    }

    /// Returns the Python that one of a command's `programs` starts.
    pub fn named_by(programs: &[PathBuf], folder: &Path, variables: &Variables) -> Option<Self> {
        programs.iter().find_map(|program| Self::of_program(program, folder, variables))
    }

    /// Returns the environment that is active according to `variables`.
    pub fn active(variables: &Variables) -> Option<Self> {
        let prefix = variables.get("VIRTUAL_ENV").or(variables.get("CONDA_PREFIX"))?;
        Self::in_prefix(Path::new(prefix))
    }

    /// Returns the environment that `uv run` takes in `folder`, if uv is among a command's `programs`.
    pub fn of_uv_project(programs: &[PathBuf], folder: &Path) -> Option<Self> {
        if !programs.iter().any(|program| is_uv(program)) {
            return None;
        }
        folder.ancestors().find_map(|above| Self::in_prefix(&above.join(".venv")))
    }

    /// Returns the Python that the user means by a path, by an environment's folder, or by a name on PATH.
    pub fn typed(text: &str, folder: &Path, variables: &Variables) -> Result<Self> {
        let place: PathBuf = folder.join(text).components().collect();
        let found = if place.is_dir() {
            place.canonicalize().ok().and_then(|prefix| Self::in_prefix(&prefix))
        } else {
            let program = programs::resolve(text, folder, variables.get("PATH").map(String::as_str));
            program.and_then(|program| Self::of_program(&os::files::real_place(&program), folder, variables))
        };
        found.ok_or_else(|| PythonError::NotAPython { path: text.into() }.into())
    }

    pub fn is_conda(&self) -> bool {
        self.prefix.join("conda-meta").is_dir()
    }

    /// Says whether this is a virtualenv or a conda environment, and not an installation that the host came with.
    pub fn is_isolated(&self) -> bool {
        self.prefix.join("pyvenv.cfg").is_file() || self.is_conda()
    }

    /// Returns the interpreter's file, after links.
    pub fn executable(&self) -> PathBuf {
        self.program.canonicalize().unwrap_or_else(|_| self.program.clone())
    }

    /// Returns the installation that holds the standard library.
    pub fn base(&self) -> PathBuf {
        let executable = self.executable();
        executable.ancestors().nth(2).unwrap_or(&self.prefix).to_owned()
    }

    /// Returns the version, such as `3.12.1`. Some installations tell only `3.12`.
    pub fn version(&self) -> Option<String> {
        let executable = self.executable();
        let name = executable.file_name()?.to_string_lossy();
        // The header is upgraded with the interpreter, while `pyvenv.cfg` keeps the version that it was made with.
        let header = self.base().join("include").join(&*name).join("patchlevel.h");
        for line in fs::read_to_string(header).unwrap_or_default().lines() {
            if let ["#define", "PY_VERSION", version] = line.split_whitespace().collect::<Vec<_>>()[..] {
                return Some(version.trim_matches(['"', '+']).to_owned());
            }
        }
        let settings = fs::read_to_string(self.prefix.join("pyvenv.cfg")).unwrap_or_default();
        if let Some(version) = os::field(&settings, "version").or(os::field(&settings, "version_info")) {
            return Some(version.split('.').take(3).collect::<Vec<_>>().join("."));
        }
        let version = name.strip_prefix("python")?;
        if version.contains('.') { Some(version.to_owned()) } else { None }
    }

    /// Returns the folders in which it finds packages, in its order, when it is started in `folder`. Those that
    /// PYTHONPATH names in the `project` are left out, because they are inputs.
    pub fn sites(&self, project: &Path, folder: &Path, variables: &Variables) -> Vec<PathBuf> {
        let mut sites = Vec::new();
        if let Some(entries) = variables.get("PYTHONPATH") {
            for entry in std::env::split_paths(entries) {
                let entry = folder.join(entry);
                if !entry.starts_with(project) && is_site(&entry) {
                    sites.push(entry);
                }
            }
        }
        sites.extend(self.own_sites());
        sites
    }

    /// Returns the folders in which it finds packages whatever its variables are.
    pub fn own_sites(&self) -> Vec<PathBuf> {
        let own_library = self.version().map(|version| format!("python{}", minor_version(&version)));
        let mut sites = Vec::new();
        for site in python::import_path(&self.prefix, Path::new("/"), &Variables::new()) {
            let library = site.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
            // A build without the global lock has a `t` after its version, and Debian shares `python3` among all.
            let is_of_this_version = match &own_library {
                Some(own) => {
                    library.trim_end_matches('t') == own.trim_end_matches('t') || library == "python3"
                }
                None => true,
            };
            if !is_of_this_version || !site.is_dir() || sites.contains(&site) {
                continue;
            }
            let linked = unlisted::linked_sites(&site);
            sites.push(site);
            sites.extend(linked);
        }
        sites
    }

    /// Describes this Python for an event. `lock` is its lock.
    pub fn describe(&self, lock: &PythonLock, is_named: bool) -> PythonEnvironment {
        PythonEnvironment::builder()
            .interpreter(self.program.to_string_lossy())
            .prefix(self.prefix.to_string_lossy())
            .maybe_version(lock.version.clone())
            .isolated(self.is_isolated())
            .named(is_named)
            .digest(super::fingerprint(lock))
            .build()
    }
}

pub fn is_uv(program: &Path) -> bool {
    program.ends_with("uv")
}

/// Says whether an installer has put packages into a folder. Any other folder on the import path holds sources.
pub(super) fn is_site(folder: &Path) -> bool {
    entries_of(folder).iter().any(|entry| entry.extension().is_some_and(|extension| extension == "dist-info"))
}

/// Returns `3.12` for `3.12.1`. Compiled packages fit only one such version.
pub fn minor_version(version: &str) -> &str {
    match version.match_indices('.').nth(1) {
        Some((second_dot, _)) => &version[..second_dot],
        None => version,
    }
}
