//! Keeps a rerun's command from the live files that it could reach by absolute paths.
//!
//! Where the host allows a mount namespace, each such path is covered with the mirror's version of
//! it. Elsewhere the path is rewritten in the command, and a stage that could reach it in some other
//! way is not replayable.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{StagePath, manifest::Node};
use stagelog_replay::history::Success;

use super::mirror::Mirror;
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os,
        os::{files, files::os_path},
    },
    host::{
        environment,
        environment::{pins::THREAD_COUNTS, programs, python},
        runners::{Launch, namespace, namespace::Mount},
    },
    store::objects::{Objects, Scan},
};

/// Programs need these to find their own files. They are the replaying user's.
const PERSONAL: &[&str] = &["HOME", "USER", "LOGNAME"];
/// Larger files are data, and are not searched for paths.
const LONGEST_SCRIPT_BYTES: u64 = 1 << 20;
const NO_NAMESPACE: &str =
    "replay on a host that allows user namespaces, or have the stage use relative paths and declared inputs";

/// The live paths that a recorded command may reach.
pub struct Exposure<'a> {
    run: &'a Success,
    mirror: &'a Mirror<'a>,
    objects: &'a Objects,
    /// Where the project was recorded, and where it is now.
    projects: BTreeSet<StagePath>,
    /// The folders that hold its interpreters, which must stay visible.
    prefixes: BTreeSet<PathBuf>,
    /// The targets of editable installs, and of links in input folders.
    side_doors: Vec<StagePath>,
}

impl<'a> Exposure<'a> {
    pub fn of(run: &'a Success, mirror: &'a Mirror<'a>, objects: &'a Objects) -> Result<Self> {
        let environment = &run.started.environment;
        let root = StagePath::project();
        let projects = BTreeSet::from([mirror.workspace().absolute(&root), mirror.live().absolute(&root)]);
        let programs =
            environment.executables.iter().filter_map(|program| Path::new(&program.path).ancestors().nth(2));
        let named = ["VIRTUAL_ENV", "CONDA_PREFIX"]
            .into_iter()
            .filter_map(|name| environment.variables.get(name))
            .map(Path::new);
        let mut exposure = Self {
            run,
            mirror,
            objects,
            projects,
            prefixes: programs.chain(named).map(Path::to_owned).collect(),
            side_doors: Vec::new(),
        };
        exposure.prefixes.extend(
            environment.toolchains.iter().filter_map(|folder| exposure.toolchain(folder)).collect::<Vec<_>>(),
        );

        let mut doors: BTreeSet<_> =
            exposure.prefixes.iter().flat_map(|prefix| python::editable_installs(prefix)).collect();
        for input in &run.started.inputs {
            let folder = mirror.live().absolute(&input.path);
            for (name, target) in objects.describe(input)?.links() {
                let Ok(door) = folder
                    .join(&format!("{name}/.."))
                    .and_then(|above| above.join(&os_path(target).to_string_lossy()))
                else {
                    continue;
                };
                // A relative link that stays in the project stays in the mirror too.
                let stays =
                    input.path.is_inside() && exposure.projects.iter().any(|project| project.contains(&door));
                doors.extend((os_path(target).is_absolute() || !stays).then(|| door.as_str().into()));
            }
        }
        doors.retain(|door| door.is_absolute() && door.exists() && !environment::is_system(door));
        exposure.side_doors = doors.iter().filter_map(|door| root.join(door.to_str()?).ok()).collect();
        Ok(exposure)
    }

    /// The paths by which the command may reach its project.
    pub fn roots(&self) -> Vec<PathBuf> {
        let covered =
            self.projects.iter().filter(|_| namespace::is_available()).map(|project| project.as_str().into());
        [self.mirror.workspace().root().to_owned()].into_iter().chain(covered).collect()
    }

    pub fn covered(&self) -> &[StagePath] {
        &self.side_doors
    }

    /// Finishes the mirror, whose `inputs` are in place, and says how to start the command in it.
    pub fn launch(&self, inputs: &[Scan], threads: Option<usize>) -> Result<Launch> {
        let covers = namespace::is_available();
        let mut launch = Launch {
            umask: Some(self.run.started.environment.umask)
                .filter(|&umask| umask != crate::base::os::umask()),
            ..Launch::default()
        };
        self.add_toolchains(&mut launch, covers)?;
        let intact = self.add_outside_inputs(&mut launch, covers)?;

        let in_project = |path: &StagePath| self.projects.iter().any(|project| project.contains(path));
        for door in self.side_doors.iter().filter(|door| !intact.iter().any(|input| input.contains(door))) {
            if !covers {
                return Err(Error::unavailable(format!("an editable install or a link leads to {door}, which is not a recorded input as it stands"))
                    .old_hint(NO_NAMESPACE));
            }
            if !in_project(door) {
                self.cover(&mut launch, door)?;
            }
        }
        self.cover_linked_outputs(&mut launch, covers)?;
        // Inner ones first, while they can still be found.
        for project in self.projects.iter().rev() {
            let source = self.mirror.workspace().root().to_owned();
            if covers
                && Path::new(project.as_str()).is_dir()
                && !self.mirror.scratch().starts_with(project.as_str())
            {
                launch.mounts.push(Mount { source, target: project.as_str().into(), read_only: false });
            } else {
                launch.rewrites.push((project.to_string(), source.to_string_lossy().into_owned()));
            }
        }
        self.check_no_script_names(&launch, inputs)?;
        self.set_variables(&mut launch, threads)?;
        self.check_programs(&launch)?;
        Ok(launch)
    }

    /// Where a folder of interpreters in the project is on this machine.
    fn toolchain(&self, folder: &StagePath) -> Option<PathBuf> {
        let recorded = PathBuf::from(self.mirror.workspace().absolute(folder).as_str());
        [self.mirror.live().locate(folder), recorded].into_iter().find(|place| place.is_dir())
    }

    fn add_toolchains(&self, launch: &mut Launch, covers: bool) -> Result<()> {
        for folder in &self.run.started.environment.toolchains {
            let target = self.mirror.place(folder)?;
            let Some(source) = self.toolchain(folder).filter(|_| !files::occupied(&target)) else { continue };
            if covers {
                files::create_folder(&target)?;
                launch.mounts.push(Mount { source, target, read_only: true });
            } else {
                files::create_folder(files::parent(&target))?;
                std::os::unix::fs::symlink(source, &target).doing("link", &target)?;
            }
        }
        Ok(())
    }

    /// Maps the inputs that lie outside the project. Returns the live paths that are known to be as
    /// recorded, or that show the recorded copy.
    fn add_outside_inputs(&self, launch: &mut Launch, covers: bool) -> Result<Vec<StagePath>> {
        let mut intact = Vec::new();
        let mut inputs: Vec<_> = self.run.started.inputs.iter().collect();
        inputs.sort_by_key(|input| &input.path);
        for input in inputs {
            let absolute = self.mirror.live().absolute(&input.path);
            let (live, copy) =
                (self.mirror.live().locate(&input.path), self.mirror.workspace().locate(&input.path));
            let is_unchanged = || {
                self.mirror
                    .live()
                    .changes(self.run.spec(), input, self.objects)
                    .is_ok_and(|changes| changes.is_empty())
            };
            if covers && input.path.is_inside() {
                continue;
            } else if covers
                && live.exists()
                && live.is_dir() == copy.is_dir()
                && !self.mirror.scratch().starts_with(&live)
            {
                let read_only = copy.is_symlink();
                launch.mounts.push(Mount { source: copy, target: live, read_only });
            } else if !is_unchanged() {
                if input.path.as_str().starts_with('/') {
                    launch.rewrites.push((input.path.to_string(), copy.to_string_lossy().into_owned()));
                }
                continue;
            }
            intact.push(absolute);
        }
        Ok(intact)
    }

    /// An output may lie behind a link in the project, and the command may know where that leads.
    fn cover_linked_outputs(&self, launch: &mut Launch, covers: bool) -> Result<()> {
        let live = self.mirror.live();
        for output in &self.run.spec().outputs {
            let inside = live.locate(&output.path).join("any");
            let Some(link) = files::link_above(live.root(), &inside) else { continue };
            let Some(target) = link.canonicalize().ok().filter(|real| !real.starts_with(live.root())) else {
                continue;
            };
            let copy =
                self.mirror.workspace().root().join(link.strip_prefix(live.root()).expect("it lies below"));
            let inputs = self.run.started.inputs.iter().filter(|input| !input.path.is_inside());
            let mut needed =
                inputs.map(|input| live.locate(&input.path)).chain(self.prefixes.iter().cloned());
            if !covers || self.mirror.scratch().starts_with(&target) {
                launch.rewrites.push((target.to_string_lossy().into(), copy.to_string_lossy().into()));
            } else if copy.is_dir() && !needed.any(|path| path.starts_with(&target)) {
                launch.mounts.push(Mount { source: copy, target, read_only: false });
            } else {
                launch.mounts.push(Mount { source: target.clone(), target, read_only: true });
            }
        }
        Ok(())
    }

    /// The recorded folders of interpreters that this machine lacks.
    pub fn missing_toolchains(&self) -> Vec<&StagePath> {
        self.run
            .started
            .environment
            .toolchains
            .iter()
            .filter(|folder| self.toolchain(folder).is_none())
            .collect()
    }

    /// Shows the mirror's version of `door`: only the recorded inputs and interpreters in it.
    fn cover(&self, launch: &mut Launch, door: &StagePath) -> Result<()> {
        let (source, target) = (self.mirror.place(door)?, PathBuf::from(door.as_str()));
        if self.mirror.scratch().starts_with(&target) {
            return Err(Error::unavailable(format!(
                "an editable install or a link leads to {door}, which holds the replay's own folder"
            ))
            .old_hint("set TMPDIR to a folder outside it"));
        }
        files::create_folder(if target.is_dir() { &source } else { files::parent(&source) })?;
        if !files::occupied(&source) {
            fs::write(&source, "").doing("write", &source)?;
        }
        let in_project =
            |prefix: &Path| self.projects.iter().any(|project| prefix.starts_with(project.as_str()));
        for prefix in self
            .prefixes
            .iter()
            .filter(|prefix| prefix.starts_with(&target) && **prefix != target && !in_project(prefix))
        {
            let inner = self.mirror.place(&door.join(&prefix.to_string_lossy())?)?;
            files::create_folder(&inner)?;
            launch.mounts.push(Mount { source: prefix.clone(), target: inner, read_only: true });
        }
        launch.mounts.push(Mount { source, target, read_only: false });
        Ok(())
    }

    /// A rewrite reaches the command's own text only. A script that spells the path would escape it.
    fn check_no_script_names(&self, launch: &Launch, inputs: &[Scan]) -> Result<()> {
        for Scan { artifact, manifest, .. } in inputs.iter().filter(|_| !launch.rewrites.is_empty()) {
            let place = self.mirror.workspace().locate(&artifact.path);
            let inner = manifest
                .iter()
                .flatten()
                .filter(|(_, node)| matches!(node, Node::File { .. }))
                .map(|(name, _)| place.join(os_path(name)));
            for file in inner.chain(manifest.is_none().then(|| place.clone())) {
                let is_short = file.metadata().is_ok_and(|metadata| metadata.len() <= LONGEST_SCRIPT_BYTES);
                let text = is_short.then(|| fs::read_to_string(&file).ok()).flatten().unwrap_or_default();
                if launch.rewritten(&text) != text {
                    let paths: Vec<_> = launch
                        .rewrites
                        .iter()
                        .map(|(path, _)| path)
                        .filter(|path| text.contains(*path))
                        .collect();
                    let (input, paths) = (&artifact.path, crate::base::text::some_of(&paths, 3));
                    return Err(Error::unavailable(format!(
                        "the input {input} names {paths}, which cannot be mapped to the recorded copy here"
                    ))
                    .old_hint(NO_NAMESPACE));
                }
            }
        }
        Ok(())
    }

    fn set_variables(&self, launch: &mut Launch, threads: Option<usize>) -> Result<()> {
        let mut variables = self.run.started.environment.variables.clone();
        // On another machine, programs may be in other places.
        let search_path = [variables.remove("PATH"), os::variable("PATH")]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(":");
        variables.extend((!search_path.is_empty()).then(|| ("PATH".to_owned(), search_path)));
        variables.values_mut().for_each(|value| *value = launch.rewritten(value));
        variables.extend(threads.iter().flat_map(|threads| {
            THREAD_COUNTS.iter().map(move |&name| (name.to_owned(), threads.to_string()))
        }));

        let temporary = self.mirror.scratch().join("tmp");
        files::create_folder(&temporary)?;
        let passed = PERSONAL.iter().copied().chain(self.run.spec().secrets.iter().map(String::as_str));
        let passed = passed.filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        launch.variables =
            Some(variables.chain(passed).chain([("TMPDIR".into(), temporary.into())]).collect());
        Ok(())
    }

    /// A program that this machine lacks says nothing against the stage.
    fn check_programs(&self, launch: &Launch) -> Result<()> {
        let environment = &self.run.started.environment;
        let search_path = launch.allowed_variables().remove("PATH");
        for program in &environment.executables {
            let path = Path::new(&program.path);
            let in_project = path.strip_prefix(&environment.project).is_ok_and(|inside| {
                self.mirror.live().root().join(inside).exists()
                    || self.mirror.workspace().root().join(inside).exists()
            });
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if !in_project
                && !path.exists()
                && programs::resolve(&name, Path::new("/"), search_path.as_deref()).is_none()
            {
                return Err(Error::unavailable(format!(
                    "the program {} is not on this machine",
                    program.path
                ))
                .old_hint("install it, or put it on PATH"));
            }
        }
        Ok(())
    }
}
