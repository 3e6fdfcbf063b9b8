//! `profile`: merges the files of a Slurm job's profile, and extracts every series. It never removes them.
//!
//! This file is the kind of stage. `standalone` does such work for `stagelog profile`, outside any pipeline.

mod error;
pub mod standalone;

use std::{
    collections::HashMap,
    fs,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{
    Digest, StageName,
    body::{ProfileAttached, Spec},
};
use serde::{Deserialize, Serialize};

pub use self::error::ProfileWorkError;
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
        quantity,
        settings::{Invalid, one_or_more},
    },
    formats::{
        loaded_file::LoadedFile,
        profile::{
            self, JobProfile, JobSteps, Query,
            merge::Merge,
            nodes::{self, NodeFile, Search},
            summary::Subject,
        },
    },
    stage::{Context, Declaration, InputSearch, Kind, hooks::FindInputs},
};

/// The merged file has this name in the stage's output folder.
const MERGED_NAME: &str = "job.h5";
/// This variable names the job, if the stage declares it in `env`.
const JOB_VARIABLE: &str = "SLURM_JOB_ID";

/// Merges a Slurm job's profiles, and extracts their series and totals.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// The folder to search, with each user's folder in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    profiledir: Option<String>,
    /// A file that is merged already.
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<String>,
    /// `JOB` or `JOB.STEP`. By default `SLURM_JOB_ID`, if `env` has it, or else the only job there is.
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<NumberOrText>,
    /// Whose job it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    /// How many nodes' files there must be.
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<NonZeroUsize>,
    /// How long to wait for the nodes' files, such as "30s".
    #[serde(skip_serializing_if = "Option::is_none")]
    wait: Option<NumberOrText>,
    /// Items to extract from each series that has them.
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "crate::base::settings::Texts")]
    items: Vec<String>,
    /// The stage whose run gets the totals.
    #[serde(skip_serializing_if = "Option::is_none")]
    attach: Option<StageName>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a whole number, or text in quotes")]
#[schemars(rename = "Scalar")]
enum NumberOrText {
    Number(u64),
    Text(String),
}

impl NumberOrText {
    fn text(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.clone(),
        }
    }
}

/// A merged profile, both parsed and as its file.
struct LoadedProfile {
    profile: JobProfile,
    bytes: Vec<u8>,
}

impl LoadedProfile {
    fn parse(file: LoadedFile) -> Result<Self> {
        Ok(Self { profile: profile::read_merged(&file)?, bytes: file.bytes })
    }
}

impl From<Merge> for LoadedProfile {
    fn from(merge: Merge) -> Self {
        Self { profile: merge.profile, bytes: merge.bytes }
    }
}

impl Kind for Profile {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            inputs: Vec::from_iter(self.input.as_deref()),
            follows: self.attach.as_ref(),
            search: self.profiledir.as_deref().map(|folder| InputSearch { folder, finder: self }),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        let has_exactly_one_source = self.profiledir.is_some() != self.input.is_some();
        if !has_exactly_one_source {
            return Err(Invalid::new("input", "the stage needs either a `profiledir` or an `input`"));
        }
        let describes_search = self.user.is_some() || self.nodes.is_some() || self.wait.is_some();
        if self.input.is_some() && describes_search {
            return Err(Invalid::new("input", "`user`, `nodes` and `wait` are for a `profiledir`"));
        }
        if let Some(job) = &self.job
            && let Err(error) = job.text().parse::<JobSteps>()
        {
            return Err(Invalid::new("job", error));
        }
        self.wait()?;
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let mut steps = self.steps(context.spec())?;
        let (_, folder) = context.output()?;
        files::create_folder(&folder)?;

        let merged = if self.input.is_some() {
            let input = context.input(0)?;
            LoadedProfile::parse(LoadedFile::read(&input.place, &input.scan.artifact.path)?)?
        } else {
            let merge = merge_found_inputs(context)?;
            context.emit(merge.event());
            // If nothing named the job, the names of its files have.
            steps.job = Some(merge.job);
            LoadedProfile::from(merge)
        };
        context.store(&merged.bytes)?;
        fs::write(folder.join(MERGED_NAME), &merged.bytes).doing("write", &folder)?;

        merged.profile.check_has(&steps)?;
        // The user heard of the flaws when the run was recorded, so a replay does not repeat them.
        if context.recording().is_some() {
            merged.profile.warn_of_flaws(&steps);
        }
        self.extract_all(&merged, &steps, &folder, context)?;

        if let Some(stage) = &self.attach {
            let subject = find_subject(stage, steps.job, context)?;
            context.emit(subject.attach(&merged.profile, &merged.bytes, &steps)?);
        }
        Ok(())
    }
}

impl FindInputs for Profile {
    fn find_inputs(&self, folder: &Path, spec: &Spec, may_wait: bool) -> Result<Vec<PathBuf>> {
        let wait = if may_wait { self.wait()? } else { Duration::ZERO };
        let search = Search {
            folder,
            user: self.user.as_deref(),
            steps: &self.steps(spec)?,
            nodes: self.nodes.map(NonZeroUsize::get),
            wait,
        };
        Ok(search.run()?.into_iter().map(|file| file.place).collect())
    }
}

impl Profile {
    fn wait(&self) -> Result<Duration, Invalid> {
        let Some(wait) = &self.wait else { return Ok(nodes::DEFAULT_WAIT) };
        quantity::parse_wait(&wait.text())
            .map_err(|error| Invalid { key: "wait", message: error.to_string() })
    }

    /// Returns the job and the steps that the settings name, or else the job that the stage's environment names.
    fn steps(&self, spec: &Spec) -> Result<JobSteps> {
        if let Some(job) = &self.job {
            return Ok(job.text().parse()?);
        }
        match spec.variables.get(JOB_VARIABLE) {
            Some(Some(job)) => Ok(job.parse()?),
            _ => Ok(JobSteps::default()),
        }
    }

    /// Writes the time series and the totals of every series into `folder`, and each wanted item that it has.
    fn extract_all(
        &self,
        merged: &LoadedProfile,
        steps: &JobSteps,
        folder: &Path,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let digest = Digest::of(&merged.bytes);
        let mut known_items = Vec::new();
        for series in merged.profile.series(steps) {
            let selection = merged.profile.select(&Query { steps, node: None, series })?;
            let mut extracts = vec![("timeseries", selection.time_series()), ("totals", selection.totals())];
            for asked in &self.items {
                if let Some(item) = selection.find_item(asked) {
                    extracts.push((item, selection.item(item)?));
                }
            }
            for (name, extract) in extracts {
                fs::write(folder.join(format!("{series}.{name}.csv")), &extract.csv)
                    .doing("write", folder)?;
                context.emit(selection.event(digest, &extract));
            }
            known_items.extend(selection.columns().into_iter().map(str::to_owned));
        }

        for item in &self.items {
            if !known_items.iter().any(|known| known.eq_ignore_ascii_case(item)) {
                return Err(
                    ProfileWorkError::ItemInNoSeries { item: item.clone(), known: known_items }.into()
                );
            }
        }
        Ok(())
    }
}

/// Merges the nodes' files that the stage's search found. Messages name them by their recorded paths.
fn merge_found_inputs(context: &Context<'_>) -> Result<Merge> {
    let inputs = context.found_inputs();
    let mut files: Vec<NodeFile> = inputs.iter().filter_map(|input| NodeFile::at(&input.place)).collect();
    files.sort();
    let recorded_paths: HashMap<_, _> =
        inputs.iter().map(|input| (input.place.as_path(), &input.scan.artifact.path)).collect();
    Merge::of(&files, |place| recorded_paths[place].to_string())
}

/// Finds the run of `stage` that the profile is of.
fn find_subject(stage: &StageName, job: Option<u64>, context: &Context<'_>) -> Result<Subject> {
    if let Some(recording) = context.recording() {
        return Subject::find(stage, job, recording.slurm_jobs(stage)?);
    }
    // The stage may have run again since, so a replay takes the run that was recorded.
    let recorded: Option<ProfileAttached> = match context.last_run()? {
        Some(run) => run.reported(ProfileAttached::KIND).next(),
        None => None,
    };
    let Some(recorded) = recorded else { return Err(ProfileWorkError::NothingWasAttached.into()) };
    Ok(Subject { stage: stage.clone(), run: recorded.run, job: job.unwrap_or(recorded.job), step: None })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn refused_key(settings: Value) -> Option<&'static str> {
        let stage: Profile = serde_json::from_value(settings).unwrap();
        stage.validate().err().map(|invalid| invalid.key)
    }

    #[test]
    fn a_stage_either_searches_a_folder_or_reads_a_merged_file() {
        assert_eq!(refused_key(json!({"profiledir": "p", "nodes": 2})), None);
        assert_eq!(refused_key(json!({})), Some("input"));
        assert_eq!(refused_key(json!({"profiledir": "p", "input": "job.h5"})), Some("input"));
        assert_eq!(refused_key(json!({"input": "job.h5", "nodes": 2})), Some("input"));
    }

    #[test]
    fn the_job_and_the_wait_may_be_numbers_but_must_make_sense() {
        assert_eq!(refused_key(json!({"profiledir": "p", "job": 42, "wait": 0})), None);
        assert_eq!(refused_key(json!({"profiledir": "p", "job": "train"})), Some("job"));
        assert_eq!(refused_key(json!({"profiledir": "p", "wait": "soon"})), Some("wait"));
    }
}
