//! A pipeline file once it is read: its stages as steps, in an order in which they can run.

use std::path::{Path, PathBuf};

use ledger_schema::{StageName, StagePath, body::Requirements};
use stagelog_replay::protocol;

use super::{FILE_NAME, PipelineRunError, file_text::FileText, graph};
use crate::{
    base::{error::Result, os::files, project::Project},
    stage::{Job, LOCK},
};

pub struct Pipeline {
    /// The pipeline file, as it is recorded.
    pub path: StagePath,
    pub project: Project,
    /// What the host must have. It is checked once, before the first stage that has to run.
    pub requirements: Requirements,
    /// The steps are in the file's order, except that each comes after all that it needs.
    pub steps: Vec<PipelineStep>,
}

pub struct PipelineStep {
    pub job: Job,
    /// The positions of the steps that must succeed first.
    pub needs: Vec<usize>,
}

impl Pipeline {
    /// Returns the nearest pipeline file in `folder` or above it.
    pub fn nearest(folder: &Path) -> Option<PathBuf> {
        for above in folder.ancestors() {
            let file = above.join(FILE_NAME);
            if file.is_file() {
                return Some(file);
            }
            // A ledger marks the top of a project. What lies above belongs to another.
            if above.join(files::OWN_PREFIX).is_dir() {
                break;
            }
        }
        None
    }

    /// Reads a pipeline file, checks it, and orders its stages.
    pub fn load(file: &Path, project: &Project) -> Result<Self> {
        let text = files::read_text(file)?;
        Self::parse(project.name_of(file)?, &text, project)
    }

    pub(super) fn parse(path: StagePath, text: &str, project: &Project) -> Result<Self> {
        let file = FileText { path: &path, text };
        let parsed = file.parse_pipeline(project)?;
        let steps = graph::order(parsed.stages, &file)?;
        Ok(Self { path, project: project.clone(), requirements: parsed.requirements, steps })
    }

    /// Returns the names of the stages, in the order of the steps.
    pub fn names(&self) -> impl Iterator<Item = &StageName> {
        self.steps.iter().map(|step| &step.job.name)
    }

    /// Returns those stages that are among `names`, or all if there are no names.
    pub fn named(&self, names: &[String]) -> Vec<StageName> {
        let is_named = |stage: &StageName| names.iter().any(|name| name == stage.as_str());
        self.names().filter(|stage| names.is_empty() || is_named(stage)).cloned().collect()
    }

    /// Returns the positions of the named stages and of all that they need, or of all if there are no names.
    pub fn select(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut wanted = vec![names.is_empty(); self.steps.len()];
        for name in names {
            wanted[self.position_of(name)?] = true;
        }
        // A step comes after all that it needs, so one pass from the end also finds the needs of needs.
        for (position, step) in self.steps.iter().enumerate().rev() {
            if wanted[position] {
                for &need in &step.needs {
                    wanted[need] = true;
                }
            }
        }
        Ok((0..wanted.len()).filter(|&position| wanted[position]).collect())
    }

    fn position_of(&self, name: &str) -> Result<usize> {
        if let Some(position) = self.names().position(|known| known.as_str() == name) {
            return Ok(position);
        }
        let known = self.names().map(StageName::to_string).collect();
        Err(PipelineRunError::UnknownStage { file: self.path.clone(), name: name.to_owned(), known }.into())
    }

    /// Says whether `step` downloads, and `other` is a lock that comes before it. The download must then wait:
    /// if it overtook the lock, it would lose its phase for good.
    pub(super) fn waits_for_lock(&self, step: usize, other: usize) -> bool {
        other < step
            && self.steps[other].job.spec.kind == LOCK
            && protocol::downloads(&self.steps[step].job.spec)
    }
}

#[cfg(test)]
impl Pipeline {
    /// Reads a pipeline from a text, in a project that does not exist.
    pub(super) fn of_text(text: &str) -> Result<Self> {
        Self::parse(FILE_NAME.parse()?, text, &Project::at("/nonexistent/project".into())?)
    }

    /// Returns the message with which a pipeline's text is refused.
    pub(super) fn refusal_of(text: &str) -> String {
        Self::of_text(text).err().expect("the text is refused").to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_selection_has_all_that_it_needs_and_no_more() {
        let pipeline = Pipeline::of_text(
            "stage.a = { run = 'x', out = 'a' }
             stage.other = { run = 'x' }
             stage.b = { run = 'x', in = 'a', out = 'b' }
             stage.c = { run = 'x', in = 'b' }",
        )
        .unwrap();
        assert_eq!(pipeline.select(&["c".to_owned()]).unwrap(), [0, 2, 3]);
        assert_eq!(pipeline.select(&[]).unwrap(), [0, 1, 2, 3]);
        let error = pipeline.select(&["d".to_owned()]).unwrap_err();
        assert!(matches!(error.fact(), Some(PipelineRunError::UnknownStage { .. })));
    }

    #[test]
    fn the_search_for_a_file_stops_at_a_ledger() {
        let top = tempfile::tempdir().unwrap();
        let inner = top.path().join("inner");
        fs::create_dir(&inner).unwrap();
        fs::write(top.path().join(FILE_NAME), "").unwrap();
        assert_eq!(Pipeline::nearest(&inner), Some(top.path().join(FILE_NAME)));

        fs::create_dir(inner.join(files::OWN_PREFIX)).unwrap();
        assert_eq!(Pipeline::nearest(&inner), None);
    }
}
