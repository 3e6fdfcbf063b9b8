//! `profile`: merges the files of a Slurm job's profile, and extracts every series. It never removes them.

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

use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
        quantity,
        settings::{Invalid, one_or_more},
    },
    formats::{
        loaded_file::LoadedFile,
        profile,
        profile::{
            JobSteps, Query,
            merge::Merge,
            nodes,
            nodes::{NodeFile, Search},
            summary::Subject,
        },
    },
    stage::{Context, Declaration, InputSearch, Kind, hooks::FindInputs},
};

const MERGED: &str = "job.h5";
/// Names the job, if the stage declares it in `env`.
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
    job: Option<Scalar>,
    /// Whose job it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    /// How many nodes' files there must be.
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<NonZeroUsize>,
    /// How long to wait for the nodes' files, such as "30s".
    #[serde(skip_serializing_if = "Option::is_none")]
    wait: Option<Scalar>,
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
enum Scalar {
    Number(u64),
    Text(String),
}

impl Scalar {
    fn text(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.clone(),
        }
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
        let has_one = self.profiledir.is_some() != self.input.is_some();
        Invalid::unless(has_one, "input", "the stage needs either a `profiledir` or an `input`")?;
        let searches = self.user.is_some() || self.nodes.is_some() || self.wait.is_some();
        Invalid::unless(
            self.input.is_none() || !searches,
            "input",
            "`user`, `nodes` and `wait` are for a `profiledir`",
        )?;
        self.job
            .iter()
            .try_for_each(|job| job.text().parse::<JobSteps>().map(drop))
            .map_err(|message| Invalid { key: "job", message })?;
        self.wait().map(drop).map_err(|message| Invalid { key: "wait", message })
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let mut steps = self.steps(context.spec())?;
        let (_, folder) = context.output()?;
        files::create_folder(&folder)?;
        let (profile, merged) = if self.input.is_some() {
            let input = context.input(0)?;
            let file = LoadedFile::read(&input.place, &input.scan.artifact.path)?;
            (profile::read_merged(&file)?, file.bytes)
        } else {
            let merge = merge(context)?;
            context.emit(merge.event());
            steps.job = Some(merge.job);
            (merge.profile, merge.bytes)
        };
        context.store(&merged)?;
        fs::write(folder.join(MERGED), &merged).doing("write", &folder)?;
        profile.check_has(&steps)?;
        if context.recording().is_some() {
            profile.warn_of_flaws(&steps);
        }
        self.extract(&profile, Digest::of(&merged), &steps, &folder, context)?;

        if let Some(subject) =
            self.attach.as_ref().map(|stage| subject(stage, steps.job, context)).transpose()?
        {
            context.emit(subject.attach(&profile, &merged, &steps)?);
        }
        Ok(())
    }
}

impl FindInputs for Profile {
    fn find_inputs(&self, folder: &Path, spec: &Spec, may_wait: bool) -> Result<Vec<PathBuf>> {
        let wait = if may_wait { self.wait().map_err(Error::bad_input)? } else { Duration::ZERO };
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
    fn wait(&self) -> Result<Duration, String> {
        self.wait.as_ref().map_or(Ok(nodes::DEFAULT_WAIT), |wait| quantity::parse_wait(&wait.text()))
    }

    fn steps(&self, spec: &Spec) -> Result<JobSteps> {
        let job = self.job.as_ref().map(Scalar::text).or_else(|| spec.variables.get(JOB_VARIABLE)?.clone());
        job.map_or(Ok(JobSteps::default()), |job| job.parse().map_err(Error::bad_input))
    }

    fn extract(
        &self,
        profile: &profile::Profile,
        merged: Digest,
        steps: &JobSteps,
        folder: &Path,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let (mut known, mut unfound) = (Vec::new(), Vec::from_iter(&self.items));
        for series in profile.series(steps) {
            let selection = profile.select(&Query { steps, node: None, series })?;
            let mut extracts = vec![("timeseries", selection.time_series()), ("totals", selection.totals())];
            for item in self.items.iter().filter_map(|item| selection.find_item(item).ok()) {
                extracts.push((item, selection.item(item)?));
                unfound.retain(|asked| !asked.eq_ignore_ascii_case(item));
            }
            for (name, extract) in extracts {
                fs::write(folder.join(format!("{series}.{name}.csv")), &extract.csv)
                    .doing("write", folder)?;
                context.emit(selection.event(merged, &extract));
            }
            known.extend(selection.columns().into_iter().map(str::to_owned));
        }
        unfound.first().map_or(Ok(()), |item| {
            Err(Error::bad_input(format!("no series has the item {item}")).suggest(item, known))
        })
    }
}

/// Of the inputs that the search found.
fn merge(context: &Context<'_>) -> Result<Merge> {
    let inputs = context.found_inputs();
    let mut files: Vec<_> = inputs.iter().filter_map(|input| NodeFile::at(&input.place)).collect();
    files.sort();
    let names: HashMap<_, _> =
        inputs.iter().map(|input| (input.place.as_path(), &input.scan.artifact.path)).collect();
    Merge::of(&files, |place| names[place].to_string())
}

fn subject(stage: &StageName, job: Option<u64>, context: &Context<'_>) -> Result<Subject> {
    if let Some(recording) = context.recording() {
        return Subject::find(stage, job, recording.slurm_jobs(stage)?);
    }
    let recorded = context.last_run()?.and_then(|run| run.reported(ProfileAttached::KIND).next());
    let ProfileAttached { run, job: recorded_job, .. } =
        recorded.ok_or_else(|| Error::failed("the recorded run attached nothing"))?;
    Ok(Subject { stage: stage.clone(), run, job: job.unwrap_or(recorded_job), step: None })
}
