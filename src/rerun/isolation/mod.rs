//! Keeps a rerun's command from the live files that it could reach by absolute paths.
//!
//! Where the host allows a mount namespace, each such path is covered with the mirror's version of
//! it. Elsewhere the path is rewritten in the command, and a stage that could reach it in some other
//! way is not replayable.
//!
//! This file finds the paths. `mapping` covers or rewrites them, `views` deals with all other files, and `command` prepares
//! the command itself.

mod command;
mod mapping;
mod views;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use ledger_schema::{Artifact, StagePath};
use stagelog_replay::history::Success;

use self::mapping::PathMapper;
pub use self::views::{Loan, can_guard, check_can_seal};
use super::{mirror::Mirror, python::PythonRoute};
use crate::{
    base::{error::Result, os, os::files::os_path},
    host::{
        environment::{belongings::SYSTEM_FOLDERS, python},
        runners::{Launch, namespace},
    },
    stage::outside::Toolchain,
    store::objects::{Objects, Scan},
};

/// The live paths that a recorded command may reach.
pub struct Exposure<'a> {
    run: &'a Success,
    mirror: &'a Mirror<'a>,
    objects: &'a Objects,
    python: &'a PythonRoute,
    /// The absolute paths of the project: where it was recorded, and where it is today.
    projects: BTreeSet<StagePath>,
    /// The folders that hold the command's interpreters, which must stay visible.
    interpreter_folders: BTreeSet<PathBuf>,
    /// The absolute paths that editable installs lead to, and the links in input folders.
    indirect_targets: Vec<StagePath>,
}

impl<'a> Exposure<'a> {
    pub fn of(
        run: &'a Success,
        mirror: &'a Mirror<'a>,
        objects: &'a Objects,
        python: &'a PythonRoute,
    ) -> Result<Self> {
        let project = StagePath::project();
        let mut exposure = Self {
            run,
            mirror,
            objects,
            python,
            projects: BTreeSet::from([
                mirror.workspace().absolute(&project),
                mirror.live().absolute(&project),
            ]),
            interpreter_folders: interpreter_folders(run, mirror),
            indirect_targets: Vec::new(),
        };
        exposure.interpreter_folders.extend(python.folders.iter().cloned());
        exposure.indirect_targets = exposure.find_indirect_targets()?;
        Ok(exposure)
    }

    fn find_indirect_targets(&self) -> Result<Vec<StagePath>> {
        let mut targets = BTreeSet::<PathBuf>::new();
        for folder in &self.interpreter_folders {
            targets.extend(python::editable_installs(folder));
        }
        for input in &self.run.started.inputs {
            targets.extend(self.link_targets(input)?);
        }
        targets.retain(|target| target.is_absolute() && target.exists() && !holds_software(target));
        Ok(targets.iter().filter_map(|target| StagePath::project().join(target.to_str()?).ok()).collect())
    }

    /// Returns the live paths that the links in an input folder lead to, except for links that stay in the mirror.
    fn link_targets(&self, input: &Artifact) -> Result<Vec<PathBuf>> {
        let live_folder = self.mirror.live().absolute(&input.path);
        let mut targets = Vec::new();
        for (name, link_text) in self.objects.describe(input)?.links() {
            let link_text = os_path(link_text);
            let Ok(folder_of_link) = live_folder.join(&format!("{name}/..")) else { continue };
            let Ok(target) = folder_of_link.join(&link_text.to_string_lossy()) else { continue };
            // A relative link that stays in the project stays in the mirror too.
            let stays_in_mirror =
                !link_text.is_absolute() && input.path.is_inside() && self.is_in_project(&target);
            if !stays_in_mirror {
                targets.push(PathBuf::from(target.as_str()));
            }
        }
        Ok(targets)
    }

    fn is_in_project(&self, absolute: &StagePath) -> bool {
        self.projects.iter().any(|project| project.contains(absolute))
    }

    /// Returns the paths by which the command may reach its project.
    pub fn project_roots(&self) -> Vec<PathBuf> {
        let mut roots = vec![self.mirror.workspace().root().to_owned()];
        if namespace::is_available() {
            roots.extend(self.projects.iter().map(|project| PathBuf::from(project.as_str())));
        }
        roots
    }

    /// Returns the live paths that links and editable installs lead to. The rerun will not see what is there.
    pub fn indirect_targets(&self) -> &[StagePath] {
        &self.indirect_targets
    }

    /// Returns the folders of interpreters that are put into the mirror.
    pub fn toolchains(&self) -> Vec<Toolchain> {
        // The chosen Python comes first, because it may take the place of a recorded folder.
        let mut folders = Vec::from_iter(self.python.toolchain.clone());
        for folder in &self.run.started.environment.toolchains {
            folders.extend(locate_toolchain(self.mirror, folder).map(|source| (folder.clone(), source)));
        }
        if namespace::is_available() {
            for (folder, source) in self.python.folders_in(&self.projects) {
                if !folders.iter().any(|(other, _)| other.contains(&folder)) {
                    folders.push((folder, source));
                }
            }
        }
        folders
    }

    /// Returns a recorded folder of interpreters that this machine lacks, if there is one.
    pub fn missing_toolchain(&self) -> Option<&StagePath> {
        let toolchains = &self.run.started.environment.toolchains;
        let replaced = self.python.toolchain.as_ref().map(|(folder, _)| folder);
        toolchains
            .iter()
            .find(|folder| Some(*folder) != replaced && locate_toolchain(self.mirror, folder).is_none())
    }

    /// Finishes the mirror, whose `inputs` are in place, and says how to start the command in it.
    pub fn launch(&self, inputs: &[Scan], threads: Option<usize>, is_sealed: bool) -> Result<Launch> {
        let mut launch = Launch::default();
        let can_mount = namespace::is_available();
        let recorded_umask = self.run.started.environment.umask;
        if recorded_umask != os::umask() {
            launch.umask = Some(recorded_umask);
        }
        PathMapper { exposure: self, launch: &mut launch, can_mount }.map_all()?;
        if is_sealed {
            // A seal has a root of its own, in which each recorded path can be made.
            launch.rewrites.clear();
        }
        self.python.add_rewrite(&mut launch);
        command::check_no_input_names_rewritten_paths(self.mirror, &launch, inputs)?;
        launch.variables = Some(command::variables(self.run, self.mirror, &launch, threads)?);
        self.python.set_variables(self.run, self.mirror, &mut launch)?;
        command::check_programs_are_here(self.run, self.mirror, &launch)?;
        Ok(launch)
    }
}

/// Says whether a path lies where programs are installed for all users. A rerun may need those, so they stay visible.
fn holds_software(path: &Path) -> bool {
    path.starts_with("/opt") || SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

/// Returns the folders on this machine in which the recorded run's interpreters are installed.
fn interpreter_folders(run: &Success, mirror: &Mirror<'_>) -> BTreeSet<PathBuf> {
    let environment = &run.started.environment;
    let mut folders = BTreeSet::new();
    for program in &environment.executables {
        // A program at `<folder>/bin/<name>` keeps its libraries elsewhere in `<folder>`.
        if let Some(folder) = Path::new(&program.path).ancestors().nth(2) {
            folders.insert(folder.to_owned());
        }
    }
    for name in ["VIRTUAL_ENV", "CONDA_PREFIX"] {
        if let Some(folder) = environment.variables.get(name) {
            folders.insert(PathBuf::from(folder));
        }
    }
    folders.extend(environment.toolchains.iter().filter_map(|folder| locate_toolchain(mirror, folder)));
    folders
}

/// Finds a project's folder of interpreters on this machine: in the live project, or else where it was recorded.
fn locate_toolchain(mirror: &Mirror<'_>, folder: &StagePath) -> Option<PathBuf> {
    let live = mirror.live().locate(folder);
    let recorded = PathBuf::from(mirror.workspace().absolute(folder).as_str());
    [live, recorded].into_iter().find(|place| place.is_dir())
}
