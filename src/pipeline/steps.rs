//! A pipeline file once it is read: its stages as steps, in an order in which they can run.

use std::path::{Path, PathBuf};

use ledger_schema::{StageName, StagePath, body::Requirements};
use stagelog_replay::{history::Stage, protocol};

use super::{FILE_NAME, PipelineRunError, file_text::FileText, graph, sweep::SweepAxis, tried::TriedValues};
use crate::{
    base::{
        error::{Error, Result},
        names,
        os::files,
        project::Project,
    },
    stage::{InputPattern, Job, LOCK, Workspace},
};

pub struct Pipeline {
    /// The pipeline file, as it is recorded.
    pub path: StagePath,
    pub project: Project,
    /// What the host must have. It is checked once, before the first stage that has to run.
    pub requirements: Requirements,
    /// The steps are in the file's order, except that each comes after all that it needs.
    pub steps: Vec<PipelineStep>,
    pub(super) text: String,
    pub(super) axes: Vec<SweepAxis>,
    pub(super) tried: TriedValues,
    /// The stages that the file has without `--set`. A point that is left out for one run does not retire.
    pub(super) resting_stages: Vec<StageName>,
}

pub struct PipelineStep {
    pub job: Job,
    /// The positions of the steps that must succeed first.
    pub needs: Vec<usize>,
    /// Whether it is a point of a sweep.
    pub is_point: bool,
    /// The cores that it declares, if it is a point that runs on the host.
    pub(super) cores: Option<f64>,
    /// Another stage writes one of its parameter files, so its job is known only once that stage has ended.
    pub(super) awaits_parameters: bool,
    /// Why such a file could not be read. The job then lacks those parameters, and must not be run.
    pub(super) unread_parameters: Option<Error>,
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
        Self::parse_with(path, text, project, TriedValues::default())
    }

    fn parse_with(path: StagePath, text: &str, project: &Project, tried: TriedValues) -> Result<Self> {
        let file = FileText { path: &path, text };
        let parsed = file.parse_pipeline(project, &tried)?;
        let steps = graph::order(parsed.stages, &file)?;
        Ok(Self {
            path,
            project: project.clone(),
            requirements: parsed.requirements,
            steps,
            text: text.to_owned(),
            axes: parsed.axes,
            tried,
            resting_stages: Vec::new(),
        })
    }

    /// Returns this pipeline with the values that its parameter files have now.
    pub(super) fn reread(&self) -> Result<Self> {
        self.reread_with(self.tried.clone())
    }

    pub(super) fn reread_with(&self, tried: TriedValues) -> Result<Self> {
        Self::parse_with(self.path.clone(), &self.text, &self.project, tried)
    }

    pub(super) fn job_named(&self, name: &StageName) -> Option<&Job> {
        self.steps.iter().map(|step| &step.job).find(|job| job.name == *name)
    }

    /// Returns the first output of a stage that is not there.
    pub(super) fn missing_output<'j>(&self, job: &'j Job) -> Option<&'j StagePath> {
        let mut outputs = job.spec.outputs.iter().map(|output| &output.path);
        outputs.find(|path| !files::occupied(&self.project.locate(path)))
    }

    /// Says whether a stage is frozen, and has outputs that are all there.
    fn stands_frozen(&self, job: &Job) -> bool {
        job.is_frozen && !job.spec.outputs.is_empty() && self.missing_output(job).is_none()
    }

    /// Says whether a frozen stage is left as it is. One that has neither a run nor its outputs must run once.
    pub(super) fn is_held(&self, job: &Job, stage: Option<&Stage>) -> bool {
        let has_succeeded = stage.is_some_and(|stage| stage.success.is_some());
        (job.is_frozen && has_succeeded) || self.stands_frozen(job)
    }

    /// Returns the names of the stages, in the order of the steps.
    pub fn names(&self) -> impl Iterator<Item = &StageName> {
        self.steps.iter().map(|step| &step.job.name)
    }

    /// Returns the stages that `names` mean. With no names, it returns all that are not frozen.
    pub fn named(&self, names: &[String]) -> Vec<StageName> {
        if names.is_empty() {
            return self
                .steps
                .iter()
                .filter(|step| !step.job.is_frozen)
                .map(|step| step.job.name.clone())
                .collect();
        }
        let positions = names.iter().flat_map(|name| names::meant_by(name, self.names()));
        positions.map(|position| self.steps[position].job.name.clone()).collect()
    }

    /// Returns the positions of the named stages and of all that they need, or of all if there are no names.
    pub fn select(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut is_named = vec![names.is_empty(); self.steps.len()];
        for name in names {
            for position in self.positions_of(name)? {
                is_named[position] = true;
            }
        }
        // A step comes after all that it needs, so one pass from the end also finds the needs of needs.
        let mut wanted = is_named.clone();
        for (position, step) in self.steps.iter().enumerate().rev() {
            // What lies before a frozen stage cannot change what comes after it.
            if is_named[position] || (wanted[position] && !self.stands_frozen(&step.job)) {
                for &need in &step.needs {
                    wanted[need] = true;
                }
            }
        }
        Ok((0..wanted.len()).filter(|&position| wanted[position]).collect())
    }

    fn positions_of(&self, name: &str) -> Result<Vec<usize>> {
        let positions = names::meant_by(name, self.names());
        if !positions.is_empty() {
            return Ok(positions);
        }
        let known = names::choices(self.names(), name);
        Err(PipelineRunError::UnknownStage { file: self.path.clone(), name: name.to_owned(), known }.into())
    }

    /// Returns the inputs of a step that are not there, and that no stage writes.
    pub fn missing_inputs(&self, step: usize, workspace: &Workspace) -> Vec<StagePath> {
        let PipelineStep { job, needs, .. } = &self.steps[step];
        let written: Vec<_> = needs.iter().flat_map(|&need| self.steps[need].job.written_paths()).collect();
        let mut missing = Vec::new();
        for input in &job.spec.inputs {
            if !workspace.locate(input).exists()
                && !written.iter().any(|output| output.contains(input) || input.contains(output))
            {
                missing.push(input.clone());
            }
        }
        for text in &job.spec.patterns {
            let Ok(pattern) = InputPattern::new(text) else { continue };
            let may_be_written =
                written.iter().any(|output| pattern.needs(output) || pattern.may_lie_in(output));
            if !may_be_written && job.matches_of(text, workspace).is_err() {
                missing.push(text.clone());
            }
        }
        missing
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
