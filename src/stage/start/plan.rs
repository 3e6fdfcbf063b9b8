//! Decides what stays at a command's output before it runs, and what is set aside. Nothing here moves a file.

use std::{
    cell::OnceCell,
    collections::BTreeSet,
    fs,
    ops::Bound::{Included, Unbounded},
    path::{Path, PathBuf},
};

use ledger_schema::{
    StageName, StagePath,
    body::{KeptBecause, Output},
};
use stagelog_replay::history::Success;

use super::{
    links::{self, LinkOwner},
    unfinished::UnfinishedRun,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::{self, FolderListing},
    },
    stage::{Execution, Recording, StageOutputError},
};

/// What is done at one output.
pub struct OutputPlan<'a> {
    pub path: &'a StagePath,
    /// Where `path` is on this host.
    pub declared_place: PathBuf,
    /// The place that is cleared. It has no links, so behind a link of the user's it is that link's target.
    pub place: PathBuf,
    pub moved: MovedPart,
    /// Why something stays that is not an input.
    pub kept_because: Option<KeptBecause>,
    /// Another stage whose output stays there.
    pub other_stage: Option<StageName>,
    /// A folder stands ready at the output, and not because an earlier run has made it.
    pub keeps_folder: bool,
}

#[derive(Debug, PartialEq)]
pub enum MovedPart {
    Nothing,
    Whole,
    /// These paths from the output's folder are moved, and the folder itself stays.
    Entries(Vec<PathBuf>),
}

pub struct Planner<'a> {
    execution: &'a Execution<'a>,
    recording: &'a Recording<'a>,
    last_run: Option<&'a Success>,
    unfinished: Option<&'a UnfinishedRun>,
    /// The unfinished run did the same work as this one, and the user has not forced a clean start.
    may_resume: bool,
    /// The places that are never moved, with their links resolved.
    in_use: OnceCell<BTreeSet<PathBuf>>,
    /// The last successes of the other stages.
    other_runs: OnceCell<Result<Vec<Success>>>,
}

impl<'a> Planner<'a> {
    pub fn new(
        execution: &'a Execution<'a>,
        recording: &'a Recording<'a>,
        last_run: Option<&'a Success>,
        unfinished: Option<&'a UnfinishedRun>,
        has_kept_state: bool,
    ) -> Self {
        let is_forced = execution.setup.run_options.forced.contains(&execution.job.name);
        // A kept state has the outputs as they were at its step. What the run left is later than that.
        let may_resume =
            !is_forced && !has_kept_state && unfinished.is_some_and(|run| run.is_continued_by(execution));
        Self {
            execution,
            recording,
            last_run,
            unfinished,
            may_resume,
            in_use: OnceCell::new(),
            other_runs: OnceCell::new(),
        }
    }

    pub fn plan<'o>(&self, output: &'o Output) -> Result<OutputPlan<'o>> {
        let path = &output.path;
        let declared_place = self.execution.workspace.locate(path);
        let mut plan = OutputPlan {
            path,
            place: files::real_place(&declared_place),
            declared_place,
            moved: MovedPart::Nothing,
            kept_because: None,
            other_stage: None,
            keeps_folder: false,
        };
        if !files::occupied(&plan.place) || self.in_use().contains(&plan.place) {
            return Ok(plan);
        }
        if output.persist {
            plan.kept_because = Some(KeptBecause::Persist);
            return Ok(plan);
        }

        let is_behind_link = plan.place.is_symlink();
        if is_behind_link {
            match links::owner(path, self.execution, self.last_run, self.unfinished) {
                LinkOwner::Stage => return Ok(OutputPlan { moved: MovedPart::Whole, ..plan }),
                LinkOwner::Unknown if self.execution.job.spec.strict => {
                    return Err(StageOutputError::UnknownLink { path: path.clone() }.into());
                }
                LinkOwner::Unknown => {
                    return Ok(OutputPlan { kept_because: Some(KeptBecause::BehindLink), ..plan });
                }
                LinkOwner::User => match plan.place.canonicalize() {
                    Ok(target) if !self.in_use().contains(&target) => plan.place = target,
                    Ok(_) | Err(_) => return Ok(plan),
                },
            }
        }
        plan.keeps_folder = plan.place.is_dir() && (is_behind_link || self.folder_stood_ready(&plan));

        if let Some(strays) = self.strays_beside_unfinished_work(&plan) {
            plan.kept_because = Some(KeptBecause::Unfinished);
            let staying = self.staying(&mut plan)?;
            plan.moved = MovedPart::Entries(movable_entries(&plan.place, strays, &staying)?);
            return Ok(plan);
        }
        let staying = self.staying(&mut plan)?;
        if staying.contains(&plan.place) {
            return Ok(plan);
        }
        plan.moved = if plan.keeps_folder || !staying.is_empty() {
            MovedPart::Entries(movable_entries(&plan.place, names_in(&plan.place)?, &staying)?)
        } else {
            MovedPart::Whole
        };
        Ok(plan)
    }

    /// Says whether the folder at an output is one that the command expects, as opposed to one that it makes. A
    /// `mkdir` fails if the folder is there, and a `cp` into it fails if it is not.
    fn folder_stood_ready(&self, plan: &OutputPlan<'_>) -> bool {
        if let Some((at_start, at_end)) = self.unfinished.and_then(|run| run.output(&plan.declared_place)) {
            // If the unfinished run left nothing, then someone else has made this folder since.
            let left_nothing = at_end.is_some_and(|listing| *listing == FolderListing::default());
            if !left_nothing {
                return at_start.had_folder;
            }
        }
        let job = self.execution.job;
        if job.clears_folders {
            return false;
        }
        let Some(last_run) = self.last_run else { return true };
        let Some(recorded) = last_run.finished.outputs.iter().find(|output| output.path == *plan.path) else {
            // A path that has a parameter in it comes back with that parameter's value, and is then an older output.
            return job.spec.parameters.is_empty() || files::is_empty_folder(&plan.place);
        };
        let was_emptied = || {
            let changes = self.execution.workspace.changes(last_run.spec(), recorded, self.execution.objects);
            files::is_empty_folder(&plan.place) && changes.is_ok_and(|changes| !changes.is_empty())
        };
        last_run.started.folders.contains(plan.path) || was_emptied()
    }

    /// If the output holds work of the unfinished run to resume from, returns what others have added to it since.
    fn strays_beside_unfinished_work(&self, plan: &OutputPlan<'_>) -> Option<Vec<PathBuf>> {
        if !self.may_resume {
            return None;
        }
        let (_, left) = self.unfinished?.output(&plan.declared_place)?;
        let now = FolderListing::of(&plan.declared_place);
        let strays = match left {
            Some(left) => now.additions_since(left)?,
            // The output was cleared when that run started, and nothing says that anyone else has written there.
            None => Vec::new(),
        };
        // Empty files and folders are no work, and would only make a `mkdir` fail.
        let is_work = |file: &Path| {
            !strays.iter().any(|stray| file.starts_with(stray))
                && !self.is_in_use(&plan.place.join(file), plan)
        };
        let has_work = now.files_with_data().any(is_work);
        has_work.then_some(strays)
    }

    /// Returns what must stay at or in the plan's place, and notes if that includes another stage's output.
    fn staying(&self, plan: &mut OutputPlan<'_>) -> Result<BTreeSet<PathBuf>> {
        let mut staying: BTreeSet<PathBuf> = at_or_below(self.in_use(), &plan.place).cloned().collect();
        for (other, owner) in self.other_stages_outputs(plan)? {
            // An output that is read is recorded as an input already.
            if !self.is_in_use(&other, plan) {
                // Two stages may well share a folder. But at the very same place, one could pass the other's work off
                // as its own.
                if other == plan.place && self.execution.job.spec.strict {
                    return Err(StageOutputError::OfAnotherStage { path: plan.path.clone(), owner }.into());
                }
                plan.kept_because.get_or_insert(KeptBecause::OtherStage);
                plan.other_stage = Some(owner);
            }
            staying.insert(other);
        }
        Ok(staying)
    }

    /// Returns the places at or in the plan's place that belong to other stages, each with its stage.
    fn other_stages_outputs(&self, plan: &OutputPlan<'_>) -> Result<Vec<(PathBuf, StageName)>> {
        let Execution { job, workspace, objects, .. } = self.execution;
        let other_runs = self.other_runs.get_or_init(|| self.recording.runs_beside(job));
        let mut places = Vec::new();
        for run in other_runs.as_ref().map_err(Clone::clone)? {
            let is_later = self.last_run.is_none_or(|own| run.index > own.index);
            for theirs in &run.finished.outputs {
                if let Some(inside) = plan.path.path_to(&theirs.path) {
                    places.push((plan.place.join(inside), run.name.clone()));
                    continue;
                }
                // Where both stages write the same place, it belongs to the one whose bytes are there.
                if is_later && theirs.path.contains(plan.path) && !self.was_left_untouched(run, plan.path) {
                    let changes = workspace.changes(run.spec(), theirs, objects)?;
                    let overlaps = |changed: &Path| {
                        changed.starts_with(plan.path.as_str())
                            || Path::new(plan.path.as_str()).starts_with(changed)
                    };
                    if !changes.iter().any(|change| overlaps(Path::new(&change.path))) {
                        places.push((plan.place.clone(), run.name.clone()));
                    }
                }
            }
        }
        places.retain(|(place, _)| files::occupied(place));
        Ok(places)
    }

    /// Says whether another stage's run merely found this stage's output in its folder.
    fn was_left_untouched(&self, run: &Success, path: &StagePath) -> bool {
        self.last_run.is_some()
            && run.finished.leftovers.iter().any(|old| Path::new(old).starts_with(path.as_str()))
    }

    /// Says whether a place in an output is in use. An input folder that holds the output does not count, since
    /// the output is no part of it.
    fn is_in_use(&self, place: &Path, plan: &OutputPlan<'_>) -> bool {
        let mut inside_output = place.ancestors().take_while(|above| above.starts_with(&plan.place));
        inside_output.any(|above| self.in_use().contains(above))
    }

    /// Returns the stage's inputs and the files that stagelog itself is using.
    fn in_use(&self) -> &BTreeSet<PathBuf> {
        self.in_use.get_or_init(|| {
            let Execution { job, workspace, inputs, .. } = self.execution;
            let paths = inputs.iter().map(|input| &input.artifact.path).chain(&job.pipeline);
            let mut places: Vec<PathBuf> = paths.map(|path| workspace.locate(path)).collect();
            places.extend(workspace.ledger_folders().iter().cloned());
            places.push(self.recording.writer.key().path.clone());
            // The user's shell, or Slurm, may have put this process's log into an output folder.
            places.extend(["/proc/self/fd/0", "/proc/self/fd/1", "/proc/self/fd/2"].map(PathBuf::from));

            let mut real_places = BTreeSet::new();
            for place in places {
                real_places.extend(place.canonicalize());
                real_places.insert(files::real_place(&place));
            }
            real_places
        })
    }
}

fn at_or_below<'s>(places: &'s BTreeSet<PathBuf>, folder: &'s Path) -> impl Iterator<Item = &'s PathBuf> {
    places.range::<Path, _>((Included(folder), Unbounded)).take_while(move |place| place.starts_with(folder))
}

fn names_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).doing("read", folder)? {
        names.push(entry.doing("read", folder)?.file_name().into());
    }
    Ok(names)
}

/// Returns those of the `candidates`, or of what they hold, that can leave `folder` while all of `staying` stays.
fn movable_entries(
    folder: &Path,
    mut candidates: Vec<PathBuf>,
    staying: &BTreeSet<PathBuf>,
) -> Result<Vec<PathBuf>> {
    let mut movable = Vec::new();
    while let Some(candidate) = candidates.pop() {
        let place = folder.join(&candidate);
        // What was set aside earlier lies here if no rename could take it further.
        if staying.contains(&place) || files::has_own_name(&place) {
            continue;
        }
        if at_or_below(staying, &place).next().is_none() {
            movable.push(candidate);
        } else if !place.is_symlink() {
            candidates.extend(names_in(&place)?.into_iter().map(|name| candidate.join(name)));
        }
    }
    movable.sort();
    Ok(movable)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::TestProject;

    #[test]
    fn a_folder_is_entered_only_as_far_as_something_in_it_must_stay() {
        let project = TestProject::new();
        for name in ["out/a/input", "out/a/old", "out/b/old", "out/c", "out/.stagelog-aside-c"] {
            project.write(name, "");
        }
        let folder = project.place("out");
        let staying = BTreeSet::from([project.place("out/a/input"), project.place("outer")]);
        let movable = movable_entries(&folder, names_in(&folder).unwrap(), &staying).unwrap();
        assert_eq!(movable, ["a/old", "b", "c"].map(PathBuf::from));
    }
}
