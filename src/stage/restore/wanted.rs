//! Works out which recorded files a user means, and which version counts where several runs have one path.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    path::Path,
};

use ledger_schema::{Artifact, StagePath};
use stagelog_replay::history::Success;

use super::RestoreError;
use crate::{
    base::{
        error::{Error, Result},
        names, notice,
        project::{Project, plain_path},
    },
    store::objects::Objects,
};

/// What a file or folder was to its stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileRole {
    Input,
    Output,
}

/// A recorded file or folder, with the run that read or wrote it.
#[derive(Clone, Copy)]
pub struct WantedFile<'a> {
    pub run: &'a Success,
    pub artifact: &'a Artifact,
    pub role: FileRole,
}

impl<'a> WantedFile<'a> {
    pub fn path(&self) -> &'a StagePath {
        &self.artifact.path
    }

    pub fn plain_path(&self) -> &'a Path {
        plain_path(self.path())
    }

    /// Returns the text of the link, if this is a link that the stage made.
    pub fn made_link(&self) -> Option<&str> {
        if self.role == FileRole::Output && self.run.finished.made_links.contains(self.path()) {
            return self.artifact.link.as_deref();
        }
        None
    }

    /// Says whether this version was recorded after `other`. A stage writes its outputs after it reads its inputs.
    fn is_later_than(&self, other: &Self) -> bool {
        (self.run.index, self.role) > (other.run.index, other.role)
    }
}

/// Returns all inputs and outputs of the runs.
pub fn files_of(runs: &[Success]) -> impl Iterator<Item = WantedFile<'_>> {
    runs.iter().flat_map(|run| {
        let inputs = run.started.inputs.iter().map(|artifact| (artifact, FileRole::Input));
        let outputs = run.finished.outputs.iter().map(|artifact| (artifact, FileRole::Output));
        inputs.chain(outputs).map(move |(artifact, role)| WantedFile { run, artifact, role })
    })
}

/// Returns what the subjects mean, as they were typed in the folder `here`. Each must mean something.
pub fn select<'a>(
    runs: &'a [Success],
    subjects: &[String],
    with_inputs: bool,
    project: &Project,
    here: &StagePath,
) -> Result<Vec<WantedFile<'a>>> {
    let is_offered = |file: &WantedFile<'_>| with_inputs || file.role == FileRole::Output;
    if subjects.is_empty() {
        return Ok(files_of(runs).filter(is_offered).collect());
    }

    let mut selected = Vec::new();
    for subject in subjects {
        // A word that names both a stage and a path means the stage.
        let stages = names::meant_by(subject, runs.iter().map(|run| &run.name));
        let is_stage = !stages.is_empty();
        let meant = if is_stage {
            stages.iter().flat_map(|&stage| files_of(&runs[stage..=stage])).collect()
        } else {
            match project.name(here, subject) {
                Ok(path) => meant_by_path(runs, &path),
                Err(_) => Vec::new(),
            }
        };
        if meant.iter().any(is_offered) {
            selected.extend(meant.into_iter().filter(is_offered));
        } else if is_stage {
            return Err(RestoreError::NoOutputs { stage: subject.clone() }.into());
        } else if !meant.is_empty() {
            return Err(RestoreError::OnlyAnInput { subject: subject.clone() }.into());
        } else {
            let offered = files_of(runs).filter(is_offered);
            let known =
                offered.flat_map(|file| [file.run.name.to_string(), file.path().to_string()]).collect();
            return Err(RestoreError::UnknownSubject { subject: subject.clone(), known }.into());
        }
    }
    Ok(selected)
}

/// Explains an error of [`select`] if its subject means something among the runs of `retired` stages.
pub fn blame_retirement(
    error: Error,
    retired: &[Success],
    with_inputs: bool,
    project: &Project,
    here: &StagePath,
) -> Error {
    if let Some(RestoreError::UnknownSubject { subject, .. }) = error.fact()
        && let Ok(meant) = select(retired, std::slice::from_ref(subject), with_inputs, project, here)
        && let Some(latest) = meant.iter().max_by_key(|file| file.run.index)
    {
        return RestoreError::Retired { stage: latest.run.name.clone(), run: latest.run.run }.into();
    }
    error
}

/// Returns the outputs at, in or around `path`, with the inputs of the stages that wrote them. If there are no such
/// outputs, it returns the inputs at, in or around that path.
fn meant_by_path<'a>(runs: &'a [Success], path: &StagePath) -> Vec<WantedFile<'a>> {
    let overlaps = |file: &WantedFile<'_>| path.contains(file.path()) || file.path().contains(path);
    let mut meant: Vec<_> =
        files_of(runs).filter(|file| file.role == FileRole::Output && overlaps(file)).collect();
    if meant.is_empty() {
        return files_of(runs).filter(overlaps).collect();
    }
    let writers: Vec<u64> = meant.iter().map(|output| output.run.index).collect();
    meant.extend(
        files_of(runs).filter(|file| file.role == FileRole::Input && writers.contains(&file.run.index)),
    );
    meant
}

/// Keeps one version of each path. They stay in their order, except that a folder comes before what lies in it, and
/// that links come last, since they need their targets.
pub fn in_order<'a>(files: &[WantedFile<'a>], objects: &Objects) -> Vec<WantedFile<'a>> {
    // The latest come first, so whatever could supersede a file has been looked at before it.
    let mut latest_first: Vec<usize> = (0..files.len()).collect();
    latest_first.sort_by_key(|&position| Reverse((files[position].run.index, files[position].role)));
    let mut chosen: BTreeMap<&Path, usize> = BTreeMap::new();
    for position in latest_first {
        let file = &files[position];
        let path = file.plain_path();
        if let Some(later) = chosen.get(path).map(|&later| &files[later]) {
            let is_same = later.artifact.is_same_as(file.artifact);
            if is_same && file.role == FileRole::Output && later.role == FileRole::Input {
                // The stage that wrote a file knows best what it is, such as a link.
                chosen.insert(path, position);
            } else if !is_same && file.role == FileRole::Input {
                note_other_version(file, later);
            }
            continue;
        }
        let mut outer_files = path.ancestors().filter_map(|above| chosen.get(above));
        if !outer_files.any(|&outer| is_brought_along(file, &files[outer], objects)) {
            chosen.insert(path, position);
        }
    }

    // An input that is just a part of an output folder comes back with that folder.
    let all_chosen = chosen.clone();
    chosen.retain(|path, &mut position| {
        let mut outer_files = path.ancestors().skip(1).filter_map(|above| all_chosen.get(above));
        !outer_files.any(|&outer| is_part_of(&files[position], &files[outer], objects))
    });

    let depth = |file: &WantedFile<'_>| {
        file.plain_path().ancestors().filter(|above| chosen.contains_key(above)).count()
    };
    let mut positions: Vec<usize> = chosen.values().copied().collect();
    positions.sort_by_cached_key(|&position| {
        (files[position].made_link().is_some(), depth(&files[position]), position)
    });
    positions.into_iter().map(|position| files[position]).collect()
}

/// Says whether `file` lies in the output folder `outer`, which was recorded later and has an entry of that name.
fn is_brought_along(file: &WantedFile<'_>, outer: &WantedFile<'_>, objects: &Objects) -> bool {
    let Some(name) = outer.path().path_to(file.path()) else { return false };
    if outer.role != FileRole::Output || !outer.is_later_than(file) {
        return false;
    }
    let manifest = objects.manifest(&outer.artifact.object());
    manifest.is_ok_and(|manifest| manifest.contains_key(&name.as_bytes().into()))
}

/// Says whether the output folder `outer` has each file of `input`, with the same bytes.
fn is_part_of(input: &WantedFile<'_>, outer: &WantedFile<'_>, objects: &Objects) -> bool {
    if input.role != FileRole::Input || outer.role != FileRole::Output {
        return false;
    }
    let Ok(part) = objects.describe(input.artifact) else { return false };
    let Ok(whole) = objects.describe(outer.artifact) else { return false };
    let in_whole: HashSet<_> = whole.files(outer.plain_path()).collect();
    part.files(input.plain_path()).all(|file| in_whole.contains(&file))
}

fn note_other_version(input: &WantedFile<'_>, later: &WantedFile<'_>) {
    let did = if later.role == FileRole::Output { "wrote" } else { "read" };
    notice::warn(format_args!(
        "{} is restored as {} {did} it; {} had read another version",
        input.path(),
        later.run.name,
        input.run.name
    ));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::{TestProject, spec, success};

    /// Returns two runs. The stage `test` wrote `out` from `in`, and then the stage `later` wrote `out` again.
    fn two_writers(project: &TestProject) -> [Success; 2] {
        project.write("in", "");
        project.write("out", "");
        let mut earlier = success(spec(&["in"], &["out"]), vec![project.artifact("out")], &[]);
        let mut later = earlier.clone();
        earlier.started.inputs.push(project.artifact("in"));
        later.name = "later".parse().unwrap();
        later.index += 1;
        [earlier, later]
    }

    #[test]
    fn the_later_of_two_writers_counts_unless_the_earlier_is_named() {
        let project = TestProject::new();
        let runs = two_writers(&project);
        let meant = |subject: &str, with_inputs| -> Result<Vec<String>> {
            let subjects = [subject.to_owned()];
            let files = select(&runs, &subjects, with_inputs, &project.project, &StagePath::project())?;
            let files = in_order(&files, &project.objects);
            Ok(files.iter().map(|file| format!("{}:{}", file.run.name, file.path())).collect())
        };

        assert_eq!(meant("out", false).unwrap(), ["later:out"]);
        assert_eq!(meant("test", false).unwrap(), ["test:out"]);
        assert_eq!(meant("test", true).unwrap(), ["test:in", "test:out"]);
        assert_eq!(meant("in", true).unwrap(), ["test:in"]);
        assert!(matches!(meant("in", false).unwrap_err().fact(), Some(RestoreError::OnlyAnInput { .. })));
        assert!(matches!(
            meant("other", true).unwrap_err().fact(),
            Some(RestoreError::UnknownSubject { .. })
        ));
    }
}
