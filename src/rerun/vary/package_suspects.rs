//! Prepares a way to undo the change of each Python package that differs from the recorded one.
//!
//! A package of pip or uv gets a folder that undoes its change when it comes first on the import path. The folder has
//! the recorded version, or for a package that was added, modules that refuse to be imported. A conda package is undone
//! in a copy of the environment. The environment itself is never touched.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::body::{LockedPackage, OriginKind, PackageOrigin, PythonLock};

use super::lab::Lab;
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    host::python::{PythonError, changes::PackageChange, conda_copy::CondaCopy, is_seed, minor_version},
    rerun::{
        python::{ChosenPython, CondaMix, StagePython},
        trial::Conditions,
    },
};

const CANNOT_MIX: &str = "conda packages are varied only in a conda environment with the recorded minor version of Python; try --rebuild";

/// The packages that differ.
#[derive(Default)]
pub struct PackageSuspects<'a> {
    /// Those whose change can be undone.
    pub all: Vec<PackageSuspect<'a>>,
    /// Why the change of any other cannot.
    pub faults: Vec<String>,
    /// This is present if a suspect is a conda package. All experiments on packages then run in it.
    pub conda: Option<CondaMix>,
}

pub struct PackageSuspect<'a> {
    pub change: &'a PackageChange,
    /// What gives the user's own environment the package as it was recorded.
    pub pin: String,
    /// The folder that undoes the change. A conda package has none.
    folder: Option<PathBuf>,
}

impl<'a> PackageSuspects<'a> {
    pub fn gather(lab: &Lab<'_>, python: &StagePython, chosen: &'a ChosenPython) -> Result<Self> {
        let mut suspects = Self::default();
        let work_folder = lab.trials.work_folder;
        let mut copy = CondaCopy::new(&chosen.interpreter.prefix, &chosen.lock, work_folder.join("conda"));
        let recorded_lock = python.recorded_lock.as_ref();
        let was_conda = recorded_lock.is_some_and(|lock| lock.packages.iter().any(is_conda));
        let can_mix = was_conda && chosen.interpreter.is_conda() && is_same_python(chosen);

        for (position, change) in chosen.used.changes.iter().enumerate() {
            let name = &change.name;
            let recorded =
                change.recorded.as_ref().map(|version| recorded_package(recorded_lock, name, version));
            let is_present_in_conda = chosen.lock.packages.iter().any(|package| {
                package.name == *name
                    && Some(&package.version) == change.present.as_ref()
                    && is_conda(package)
            });
            let own_folder = work_folder.join(format!("packages/{position}"));
            let mut folder = None;
            let fault = match &recorded {
                Some(package) if is_conda(package) && can_mix => {
                    copy.add_recorded(package, &lab.trials.replayer.python.builder.source)?
                }
                Some(package) if is_conda(package) => Some(CANNOT_MIX.to_owned()),
                None if is_present_in_conda && can_mix => copy.add_removal(name),
                Some(package) => fetch(lab, chosen, package, folder.insert(own_folder))?,
                None => hide(change, chosen, folder.insert(own_folder))?,
            };
            match fault {
                None => {
                    suspects.all.push(PackageSuspect { change, pin: pin(name, recorded.as_ref()), folder })
                }
                Some(fault) if is_seed(name) || suspects.faults.contains(&fault) => {}
                Some(fault) => suspects.faults.push(fault),
            }
        }
        if !copy.is_empty() {
            suspects.conda = Some(CondaMix::new(copy, python, chosen)?);
        }
        Ok(suspects)
    }

    /// Returns the conditions under which just these suspects are as they were recorded.
    pub fn undoing(&self, undone: &[&PackageSuspect<'_>]) -> Conditions {
        let mut conditions = Conditions::default();
        let mut conda_names = BTreeSet::new();
        for suspect in undone {
            if let Some(folder) = &suspect.folder {
                conditions.import_first.push(folder.clone());
            } else {
                conda_names.insert(suspect.change.name.clone());
            }
        }
        conditions.conda = self.conda.as_ref().map(|mix| mix.undoing(conda_names));
        conditions
    }
}

fn is_conda(package: &LockedPackage) -> bool {
    package.origin.kind == OriginKind::Conda
}

/// Another minor version of Python takes other builds of a package, which cannot have the recorded files.
fn is_same_python(chosen: &ChosenPython) -> bool {
    let used = &chosen.used;
    used.version.as_deref().map(minor_version) == used.recorded_version.as_deref().map(minor_version)
}

fn recorded_package(lock: Option<&PythonLock>, name: &str, version: &str) -> LockedPackage {
    let mut locked = lock.iter().flat_map(|lock| &lock.packages);
    match locked.find(|package| package.name == name && package.version == version) {
        Some(package) => package.clone(),
        // A record with no lock has only the version.
        None => {
            let origin = PackageOrigin::builder().kind(OriginKind::Index).build();
            LockedPackage::builder().name(name).version(version).origin(origin).build()
        }
    }
}

fn pin(name: &str, recorded: Option<&LockedPackage>) -> String {
    let Some(package) = recorded else { return format!("uninstall {name}") };
    match conda_build(package) {
        Some(build) => format!("install {name}={}={build}", package.version),
        None => format!("install {name}=={}", package.version),
    }
}

/// Returns which build of its version a conda package is. Its archive is named `NAME-VERSION-BUILD`.
fn conda_build(package: &LockedPackage) -> Option<&str> {
    if !is_conda(package) {
        return None;
    }
    let url = package.origin.url.as_deref()?;
    let stem = url.strip_suffix(".conda").or(url.strip_suffix(".tar.bz2"))?;
    Some(stem.rsplit_once('-')?.1)
}

/// Installs the recorded version of a package into `folder`. Returns what is wrong if that cannot be done.
fn fetch(
    lab: &Lab<'_>,
    chosen: &ChosenPython,
    package: &LockedPackage,
    folder: &Path,
) -> Result<Option<String>> {
    files::create_folder(folder)?;
    let builder = &lab.trials.replayer.python.builder;
    match builder.package(package, &chosen.interpreter, folder, is_same_python(chosen)) {
        Err(error) if error.fact::<PythonError>().is_some() => {
            Ok(Some(format!("{} {} cannot be had ({error})", package.name, package.version)))
        }
        result => result,
    }
}

/// Fills `folder` with modules that make an added package look absent. Returns what is wrong if that cannot be done.
fn hide(change: &PackageChange, chosen: &ChosenPython, folder: &Path) -> Result<Option<String>> {
    if !chosen.packages.versions.contains_key(&change.name) {
        return Ok(Some(format!("{change}, and cannot be hidden")));
    }
    files::create_folder(folder)?;
    let mut modules = chosen.packages.modules.get(&change.name).cloned().unwrap_or_default();
    modules.push(change.name.replace('-', "_"));
    // Several packages may share a top-level name, such as `google`. Hiding that would hide them all.
    let is_shared = |module: &String| {
        let mut owners = chosen.packages.modules.iter().filter(|(_, modules)| modules.contains(module));
        owners.any(|(owner, _)| *owner != change.name)
    };
    for module in modules.iter().filter(|module| !is_shared(module)) {
        let file = folder.join(format!("{module}.py"));
        let text = "raise ModuleNotFoundError('No module named %r' % __name__, name=__name__)\n";
        fs::write(&file, text).doing("write", &file)?;
    }
    Ok(None)
}
