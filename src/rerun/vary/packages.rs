//! Finds which of the Python packages that differ from the recorded ones change a stage's outputs.
//!
//! Each such package gets a folder that undoes its change when it comes first on the import path. The folder has the
//! recorded version, or for a package that was added, modules that refuse to be imported. The environment itself is
//! never touched.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::body::{LockedPackage, OriginKind, PackageOrigin};

use super::{
    FoundCause, Variation,
    bisection::smallest_sufficient,
    control::{ControlGroup, FactorFinding},
    lab::{Lab, Sample},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
        text,
    },
    host::python::{PythonError, changes::PackageChange, is_seed, minor_version},
    rerun::{
        python::{ChosenPython, StagePython},
        trial::Conditions,
    },
};

const CAUSE: &str = "package";

/// A package that differs, and the folder that undoes that.
struct PackageSuspect<'a> {
    change: &'a PackageChange,
    folder: PathBuf,
}

/// Adds to `found` what the packages have to do with a rerun that diverged.
pub fn seek(lab: &Lab<'_>, found: &mut Variation) -> Result<()> {
    let Some(python) = lab.trials.python else { return Ok(()) };
    let Some(chosen) = &python.chosen else { return Ok(()) };
    let suspects = gather(lab, python, chosen, found)?;
    if suspects.is_empty() {
        return Ok(());
    }
    let all: Vec<_> = suspects.iter().collect();
    let restored = lab.sample(&undoing(&all))?;
    let present = ControlGroup::around(lab, Conditions::default(), lab.sample(&Conditions::default())?)?;

    // If the recorded packages do not bring the record back, something else differs too. Any effect then counts.
    let is_cured = passes(lab, &restored)?;
    if !is_cured && restored.has_failed() && !present.reference.has_failed() {
        found.leave_open(CAUSE, "the rerun fails with the recorded packages in this Python; try --rebuild");
        return Ok(());
    }
    if present.effect_of(&restored)?.is_empty() {
        if present.is_all_hidden_by(&present.background()) {
            found.leave_open(CAUSE, "the output also changes by itself");
        } else if !found.not_varied.iter().any(|unvaried| unvaried.factor == CAUSE) {
            found.no_effect.push(CAUSE.to_owned());
        }
        return Ok(());
    }
    let mut suffices = |undone: &[&PackageSuspect<'_>]| {
        let sample = lab.sample(&undoing(undone))?;
        if is_cured {
            return passes(lab, &sample);
        }
        Ok(sample.has_failed() == restored.has_failed() && !present.effect_of(&sample)?.is_empty())
    };
    let culprits = smallest_sufficient(&[], &all, &mut suffices)?;
    for culprit in &culprits {
        confirm(lab, culprit, &culprits, found)?;
    }
    Ok(())
}

/// Makes the folder of each package that differs. Those that cannot be had are noted as not varied.
fn gather<'a>(
    lab: &Lab<'_>,
    python: &StagePython,
    chosen: &'a ChosenPython,
    found: &mut Variation,
) -> Result<Vec<PackageSuspect<'a>>> {
    let mut suspects = Vec::new();
    for (position, change) in chosen.used.changes.iter().enumerate() {
        let folder = lab.trials.work_folder.join(format!("packages/{position}"));
        files::create_folder(&folder)?;
        let fault = match &change.recorded {
            Some(version) => fetch(lab, python, chosen, &change.name, version, &folder)?,
            None => hide(change, chosen, &folder)?,
        };
        match fault {
            None => suspects.push(PackageSuspect { change, folder }),
            Some(_) if is_seed(&change.name) => {}
            Some(fault) => found.skip(CAUSE, &fault),
        }
    }
    Ok(suspects)
}

/// Installs the recorded version of a package into `folder`. Returns what is wrong if that cannot be done.
fn fetch(
    lab: &Lab<'_>,
    python: &StagePython,
    chosen: &ChosenPython,
    name: &str,
    version: &str,
    folder: &Path,
) -> Result<Option<String>> {
    let mut locked = python.recorded_lock.iter().flat_map(|lock| &lock.packages);
    let package = match locked.find(|package| package.name == name && package.version == version) {
        Some(package) => package.clone(),
        // A record with no lock has only the version.
        None => {
            let origin = PackageOrigin::builder().kind(OriginKind::Index).build();
            LockedPackage::builder().name(name).version(version).origin(origin).build()
        }
    };
    // Another minor version of Python takes other wheels, which cannot have the recorded files.
    let used = &chosen.used;
    let is_same_python =
        used.version.as_deref().map(minor_version) == used.recorded_version.as_deref().map(minor_version);
    match lab.trials.replayer.python.builder.package(&package, &chosen.interpreter, folder, is_same_python) {
        Err(error) if error.fact::<PythonError>().is_some() => {
            Ok(Some(format!("{name} {version} cannot be had ({error})")))
        }
        result => result,
    }
}

/// Fills `folder` with modules that make an added package look absent. Returns what is wrong if that cannot be done.
fn hide(change: &PackageChange, chosen: &ChosenPython, folder: &Path) -> Result<Option<String>> {
    if !chosen.packages.versions.contains_key(&change.name) {
        return Ok(Some(format!("{change}, and cannot be hidden")));
    }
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

fn undoing(suspects: &[&PackageSuspect<'_>]) -> Conditions {
    Conditions {
        import_first: suspects.iter().map(|suspect| suspect.folder.clone()).collect(),
        ..Default::default()
    }
}

/// Says whether a sample keeps the contracts of all outputs.
fn passes(lab: &Lab<'_>, sample: &Sample) -> Result<bool> {
    let Ok(outputs) = &sample.outputs else { return Ok(false) };
    let judged = lab.trials.replayer.judge_outputs(lab.trials.run, outputs)?;
    Ok(judged.iter().all(|output| output.verdict.verdict.passes()))
}

/// Tests one culprit against controls in which only the other `culprits` are undone.
fn confirm(
    lab: &Lab<'_>,
    culprit: &PackageSuspect<'_>,
    culprits: &[&PackageSuspect<'_>],
    found: &mut Variation,
) -> Result<()> {
    let mut others = culprits.to_vec();
    others.retain(|other| other.folder != culprit.folder);
    let mut control = ControlGroup::around(lab, undoing(&others), lab.sample(&undoing(&others))?)?;
    let treated = undoing(culprits);
    let sample = lab.sample(&treated)?;
    let PackageChange { name, recorded, .. } = culprit.change;
    let FactorFinding::Confirmed(confirmed) = control.examine(&treated, &sample)? else {
        found.leave_open(CAUSE, &format!("{name} seemed to matter, but that could not be told from chance"));
        return Ok(());
    };

    let mut when = format!("{}; with that undone", culprit.change);
    if !others.is_empty() {
        let names: Vec<_> = others.iter().map(|other| &other.change.name).collect();
        when += &format!(", and {} as recorded too", text::some_of(&names, 5));
    }
    let mut cause = FoundCause::of_effect(lab, CAUSE, &when, &confirmed.effect)?;
    let is_cured = passes(lab, &sample)?;
    if is_cured {
        if control.reference.has_failed() {
            cause.sensitivity.evidence = format!("{when}, the rerun no longer fails");
        }
        cause.sensitivity.evidence += ", and the replay passes";
    }
    cause.sensitivity.name = Some(name.clone());
    cause.sensitivity.pin = Some(match recorded {
        Some(version) => format!("install {name}=={version}"),
        None => format!("uninstall {name}"),
    });
    cause.pin_tried = is_cured;
    cause.pair = Some([treated, control.conditions]);
    cause.confirming_reruns = Some(confirmed.reruns);
    found.causes.push(cause);
    Ok(())
}
