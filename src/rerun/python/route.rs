//! Leads a command to the chosen Python, whether it starts Python by name, by its path, or from a script.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::{PermissionsExt as _, symlink},
    path::{Path, PathBuf},
};

use ledger_schema::StagePath;
use stagelog_replay::history::Success;

use super::{PythonSource, StagePython};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    host::{environment::python::is_python, python::is_uv, runners::Launch},
    rerun::mirror::Mirror,
    stage,
};

/// The stand-in prints this line, and leaves this file, if a command starts a Python although none was chosen.
const NO_PYTHON_LINE: &str = "stagelog: the recorded Python environment is gone";
const NO_PYTHON_MARK: &str = "python-was-started";

/// What must change about a command for it to get the chosen Python. By default nothing does.
#[derive(Default)]
pub struct PythonRoute {
    /// The folders that the command must be able to read.
    pub folders: Vec<PathBuf>,
    /// A folder of the project, and the environment that takes its place.
    pub toolchain: Option<(StagePath, PathBuf)>,
    /// A path in the command's text, and its replacement.
    rewrite: Option<(PathBuf, PathBuf)>,
    /// These folders go before the rest of PATH.
    programs_first: Vec<PathBuf>,
    /// These folders go before the rest of PYTHONPATH.
    import_first: Vec<PathBuf>,
    /// The recorded paths of the sources of editable installs. Their copies in the mirror end PYTHONPATH.
    sources: Vec<String>,
    /// Variables to set, or with `None` to remove.
    variables: BTreeMap<&'static str, Option<PathBuf>>,
}

impl StagePython {
    fn is_replaced(&self) -> bool {
        self.chosen.as_ref().is_none_or(|chosen| chosen.used.source != PythonSource::Recorded)
    }

    /// Gives the chosen Python each name by which the command may seek it. Otherwise a name that it lacks, such as
    /// `python3.11`, would be found further down PATH.
    pub(super) fn write_stand_in(&self) -> Result<()> {
        if !self.is_replaced() {
            return Ok(());
        }
        let folder = self.stand_in.join("bin");
        files::create_folder(&folder)?;
        let recorded_name = self.recorded.program.file_name().unwrap_or("python".as_ref());
        for name in ["python".as_ref(), "python3".as_ref(), recorded_name] {
            let place = folder.join(name);
            if files::occupied(&place) {
                continue;
            }
            let script = match &self.chosen {
                Some(chosen) if !chosen.interpreter.is_isolated() => {
                    symlink(&chosen.interpreter.program, &place).doing("link", &place)?;
                    continue;
                }
                // A virtualenv's Python finds its packages by the path that started it, so a link would not do.
                Some(chosen) => format!("exec {} \"$@\"", quoted(&chosen.interpreter.program)),
                None => {
                    let mark = quoted(&self.mark());
                    format!("touch {mark} 2>/dev/null; echo '{NO_PYTHON_LINE}' >&2; exit 127")
                }
            };
            fs::write(&place, format!("#!/bin/sh\n{script}\n")).doing("write", &place)?;
            fs::set_permissions(&place, fs::Permissions::from_mode(0o755)).doing("write", &place)?;
        }
        Ok(())
    }

    /// Returns where the stand-in leaves its mark. That is in the rerun's own folder, since it can write nowhere else.
    fn mark(&self) -> PathBuf {
        files::parent(&self.stand_in).join(Mirror::USUAL_NAME).join(NO_PYTHON_MARK)
    }

    /// Says whether a rerun that had no Python tried to start one. `last_lines` are those that it printed.
    pub(super) fn was_started(&self, last_lines: &[String]) -> bool {
        self.mark().exists() || last_lines.iter().any(|line| line.contains(NO_PYTHON_LINE))
    }

    /// Returns the route to this Python, with the folders `import_first` before its own packages.
    pub fn route(&self, run: &Success, import_first: &[PathBuf]) -> PythonRoute {
        let mut route = PythonRoute {
            folders: import_first.to_vec(),
            import_first: import_first.to_vec(),
            ..Default::default()
        };
        if let Some(chosen) = &self.chosen {
            route.folders.extend([chosen.interpreter.prefix.clone(), chosen.interpreter.base()]);
        }
        let recorded = &self.recorded;
        if recorded.is_named && starts_uv(run) {
            // uv would otherwise install into the chosen environment, which is the user's.
            route.variables.insert("UV_NO_SYNC", Some("1".into()));
        }
        if !self.is_replaced() {
            route.toolchain = recorded.toolchain.clone().map(|folder| (folder, recorded.prefix.clone()));
            // A shim of pyenv would choose anew in the mirror, which lacks the project's `.python-version`.
            let mut programs = run.started.environment.executables.iter();
            if recorded.is_named && programs.any(|program| program.path.contains("/shims/")) {
                route.programs_first.push(recorded.prefix.join("bin"));
            }
            return route;
        }

        route.folders.push(self.stand_in.clone());
        route.variables.extend([("VIRTUAL_ENV", None), ("CONDA_PREFIX", None), ("PYTHONHOME", None)]);
        let mut replacement = &self.stand_in;
        if let Some(chosen) = &self.chosen
            && chosen.interpreter.is_isolated()
        {
            replacement = &chosen.interpreter.prefix;
            let name = if chosen.interpreter.is_conda() { "CONDA_PREFIX" } else { "VIRTUAL_ENV" };
            route.variables.insert(name, Some(replacement.clone()));
            route.programs_first.push(replacement.join("bin"));
            if chosen.used.source == PythonSource::Rebuilt {
                route.variables.insert("PYTHONNOUSERSITE", Some("1".into()));
            }
        }
        route.programs_first.push(self.stand_in.join("bin"));
        route.sources =
            self.source_pointers().flat_map(|package| package.origin.import_paths.clone()).collect();

        route.toolchain = recorded.toolchain.clone().map(|folder| (folder, replacement.clone()));
        if recorded.toolchain.as_ref().is_some_and(StagePath::is_inside) {
            return route;
        }
        if recorded.is_isolated {
            route.rewrite = Some((recorded.prefix.clone(), replacement.clone()));
        } else if recorded.is_named && may_start_by_path(run, &recorded.program) {
            // The prefix of a system's Python holds much else, so only the interpreter is replaced.
            route.rewrite = Some((recorded.program.clone(), self.stand_in.join("bin/python")));
        }
        route
    }
}

pub fn starts_uv(run: &Success) -> bool {
    run.started.environment.executables.iter().any(|program| is_uv(Path::new(&program.path)))
}

/// Says whether a command may start `python` by its path: in its own text, or by the first line of a script.
fn may_start_by_path(run: &Success, python: &Path) -> bool {
    let settings = serde_json::to_string(&run.spec().params).expect("settings are JSON");
    let programs = &run.started.environment.executables;
    settings.contains(&*python.to_string_lossy())
        || !programs.iter().any(|program| is_python(Path::new(&program.path)))
}

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

impl PythonRoute {
    /// Says whether the route decides a variable. The value that the stage declares must then not be laid over it.
    pub fn decides(&self, name: &str) -> bool {
        match name {
            "PATH" => !self.programs_first.is_empty(),
            "PYTHONPATH" => !self.import_first.is_empty() || !self.sources.is_empty(),
            _ => self.variables.contains_key(name),
        }
    }

    /// Returns the folders to put into the mirror, each with its source. They lie in one of the `projects`, whose live
    /// files the mirror will cover.
    pub fn folders_in(&self, projects: &BTreeSet<StagePath>) -> Vec<(StagePath, PathBuf)> {
        let mut inside = Vec::new();
        for project in projects {
            for folder in &self.folders {
                if let Ok(relative) = folder.strip_prefix(project.as_str())
                    && !relative.as_os_str().is_empty()
                    && let Ok(name) = StagePath::project().join(&relative.to_string_lossy())
                {
                    inside.push((name, folder.clone()));
                }
            }
        }
        inside
    }

    pub fn add_rewrite(&self, launch: &mut Launch) {
        if let Some((from, to)) = &self.rewrite
            && from != to
        {
            launch.rewrites.push((from.to_string_lossy().into_owned(), to.to_string_lossy().into_owned()));
        }
    }

    /// Changes the variables of a launch that has all its others.
    pub fn set_variables(&self, run: &Success, mirror: &Mirror<'_>, launch: &mut Launch) -> Result<()> {
        let declared = stage::command_variables(Default::default(), run.spec());
        let given = launch.allowed_variables();
        let entries_of = |name: &str| -> Vec<PathBuf> {
            let list = declared.get(name).map(|list| launch.rewritten(list)).or(given.get(name).cloned());
            list.map(|list| std::env::split_paths(&list).collect()).unwrap_or_default()
        };
        let mut values = self.variables.clone();
        if self.decides("PATH") {
            values.insert("PATH", Some(joined(&[&self.programs_first, &entries_of("PATH")])));
        }
        if self.decides("PYTHONPATH") {
            let sources = self.mirrored_sources(run, mirror)?;
            values.insert(
                "PYTHONPATH",
                Some(joined(&[&self.import_first, &entries_of("PYTHONPATH"), &sources])),
            );
        }

        let variables = launch.variables.get_or_insert_default();
        for (name, value) in values {
            variables.retain(|(other, _)| other != name);
            variables.extend(value.map(|value| (name.into(), value.into())));
        }
        Ok(())
    }

    /// Returns where the mirror has the sources of editable installs. Only recorded inputs are there.
    fn mirrored_sources(&self, run: &Success, mirror: &Mirror<'_>) -> Result<Vec<PathBuf>> {
        let mut places = Vec::new();
        for source in &self.sources {
            match Path::new(source).strip_prefix(&run.started.environment.project) {
                Ok(inside) => places.push(mirror.workspace().root().join(inside)),
                Err(_) => places.push(mirror.place(&StagePath::project().join(source)?)?),
            }
        }
        Ok(places)
    }
}

/// Joins lists of folders into the value of a variable such as PATH.
fn joined(lists: &[&Vec<PathBuf>]) -> PathBuf {
    let entries: Vec<OsString> = lists.iter().copied().flatten().map(OsString::from).collect();
    entries.join(OsStr::new(":")).into()
}
