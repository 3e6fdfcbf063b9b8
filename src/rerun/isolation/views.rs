//! Chooses what a rerun's command sees of this host: all of it behind a guard, or under a seal only the record and
//! its environment.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use super::Exposure;
use crate::{
    base::{error::Result, os::files},
    host::{
        environment::belongings::Installations,
        runners::{
            Launch,
            namespace::{self, FileSystemView, Mount},
            trace,
            view::SealPlan,
        },
    },
    rerun::RerunError,
};

/// What an experiment lets a sealed command have of this host.
#[derive(Clone, Default)]
pub struct Loan {
    /// These files and folders are visible, and read-only.
    pub files: Vec<PathBuf>,
    pub network: bool,
}

/// Says whether this host can keep a command from writing to its files. It is tried only once.
pub fn can_guard() -> bool {
    static CAN_GUARD: LazyLock<bool> =
        LazyLock::new(|| try_view(|scratch| FileSystemView::Guarded { scratch }).is_ok());
    *CAN_GUARD
}

/// Fails if this host cannot seal a command in, and see what it tries to reach. It is tried only once.
pub fn check_can_seal() -> Result<()> {
    static VERDICT: LazyLock<Result<()>> = LazyLock::new(|| {
        let view = |scratch| {
            FileSystemView::Sealed(SealPlan {
                scratch,
                visible: Vec::new(),
                home: None,
                lends_network: false,
            })
        };
        try_view(view)
            .and_then(|()| trace::check_allowed())
            .map_err(|cause| RerunError::CannotSeal { cause }.into())
    });
    VERDICT.clone()
}

fn try_view(view_with_scratch: impl FnOnce(PathBuf) -> FileSystemView) -> Result<()> {
    let scratch = files::temporary_in(&std::env::temp_dir())?;
    let tried = namespace::check_view(view_with_scratch(files::behind_link(scratch.path())));
    // An overlay leaves a folder that not even its owner may read.
    files::remove(scratch.path());
    tried
}

impl Exposure<'_> {
    /// Returns the installations that the command uses when it has this launch and these `programs`.
    pub fn installations(&self, launch: &Launch, programs: &[PathBuf]) -> Installations {
        let mut variables = launch.allowed_variables();
        for (name, value) in &self.run.spec().variables {
            variables.extend(value.clone().map(|value| (name.clone(), value)));
        }
        // The folder above a program's own is known only by its place, and may hold anything.
        let mut prefixes: Vec<PathBuf> = self.interpreter_folders.iter().cloned().collect();
        prefixes.retain(|folder| folder.join("lib").is_dir() || self.is_toolchain(folder));
        prefixes.extend(self.python.folders.iter().cloned());
        let mut projects: Vec<PathBuf> =
            self.projects.iter().map(|project| project.as_str().into()).collect();
        projects.push(self.mirror.scratch().to_owned());
        Installations::find(&variables, programs, &prefixes, &projects)
    }

    fn is_toolchain(&self, folder: &Path) -> bool {
        self.run.started.environment.toolchains.iter().any(|toolchain| folder.ends_with(toolchain.as_str()))
    }

    /// Returns the paths outside the mirror at which the command may find its project or its recorded inputs.
    pub fn recorded_places(&self) -> Vec<PathBuf> {
        let mut places = self.project_roots();
        for input in self.run.started.inputs.iter().filter(|input| !input.path.is_inside()) {
            places.push(self.mirror.live().locate(&input.path));
            places.push(self.mirror.workspace().absolute(&input.path).as_str().into());
        }
        places
    }

    pub fn guard(&self, launch: &mut Launch) {
        if can_guard() {
            launch.view = FileSystemView::Guarded { scratch: self.mirror.scratch().to_owned() };
        }
    }

    /// Leaves the command only its `installations`, its recorded files, and what an experiment lends it.
    pub fn seal(&self, launch: &mut Launch, installations: &Installations, loan: &Loan) {
        let workspace = self.mirror.workspace();
        let mut visible = Vec::new();
        let mut show = |source: &Path, target: &Path, read_only| {
            visible.push(Mount { source: source.to_owned(), target: target.to_owned(), read_only });
        };
        for place in installations.places().chain(loan.files.iter().map(PathBuf::as_path)) {
            show(place, place, true);
        }
        for project in &self.projects {
            show(workspace.root(), Path::new(project.as_str()), false);
        }
        for input in self.run.started.inputs.iter().filter(|input| !input.path.is_inside()) {
            // For data that was not stored, the copy is a link to the live data, which must not be written.
            let copy = workspace.locate(&input.path);
            show(&copy, Path::new(workspace.absolute(&input.path).as_str()), copy.is_symlink());
            show(&copy, &self.mirror.live().locate(&input.path), copy.is_symlink());
        }
        // These mounts lead other paths to the mirror, such as that of an editable install.
        for mount in launch.mounts.iter().filter(|mount| mount.source.starts_with(self.mirror.scratch())) {
            show(&mount.source, &mount.target, mount.read_only);
        }

        let recorded_home = self.run.started.environment.home.as_ref().map(PathBuf::from);
        let home = recorded_home.filter(|home| is_plain(home)).or_else(std::env::home_dir);
        if let (Some(home), Some(variables)) = (&home, &mut launch.variables) {
            variables.push(("HOME".into(), home.into()));
        }
        launch.view = FileSystemView::Sealed(SealPlan {
            scratch: self.mirror.scratch().to_owned(),
            visible,
            home,
            lends_network: loan.network,
        });
    }
}

/// Says whether a path from the record is absolute, and cannot climb out of a new root.
fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.iter().all(|name| name != "..")
}
