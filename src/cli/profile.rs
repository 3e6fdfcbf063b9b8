use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{Digest, StageName};
use serde_json::json;

use super::{CommonOptions, scribe::Scribe, terminal};
use crate::{
    base::{
        error::{Error, Exit, Result},
        notice, os,
        os::files,
        quantity,
        text::count,
    },
    formats::{
        loaded_file::LoadedFile,
        profile,
        profile::{
            JobSteps, Query,
            audit::Files,
            extract::{TIME_SERIES, TOTALS},
            merge::Merge,
            nodes,
            nodes::Search,
            summary::Subject,
        },
    },
    views::tone::Tone,
};

/// Merge, extract and audit the profile of a Slurm job, with sh5util's flags
///
/// With no mode, it merges the job's files, one for each step and node, and then removes them.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog profile -j 42 -p /var/spool/profiles --savefiles --nodes 16
  stagelog profile -j 42.0 -E -s Tasks -l Node:TimeSeries -o samples.csv
  stagelog profile --audit --totals totals.csv --timeseries samples.csv
  stagelog profile --attach train -i job_42.h5")]
pub struct ProfileArgs {
    /// The job, or some of its steps: 42, 42.batch or 42.0,42.1
    #[arg(short, long = "jobs", visible_alias = "job", value_name = "JOB[.STEP]")]
    jobs: Option<JobSteps>,
    /// The merged file to read [default: job_JOB.h5]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The file to write [default: job_JOB.h5 for a merge, and extract_JOB.csv for an extract]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// List the items of a series
    #[arg(short = 'L', long, group = "mode", help_heading = "Modes")]
    list: bool,
    /// Extract a series
    #[arg(short = 'E', long, group = "mode", help_heading = "Modes")]
    extract: bool,
    /// Extract one item of a series, across the nodes
    #[arg(short = 'I', long, group = "mode", requires = "data", help_heading = "Modes")]
    item_extract: bool,
    /// Hold extracts against each other
    #[arg(long, group = "mode", help_heading = "Modes")]
    audit: bool,
    /// Keep the profile with the run of a stage under Slurm, for `show`; the nodes' files stay
    #[arg(long, group = "mode", value_name = "STAGE", help_heading = "Modes")]
    attach: Option<StageName>,

    /// The folder of the nodes' files, or of the user's folder with them [default: Slurm's ProfileHDF5Dir]
    #[arg(short, long, value_name = "DIR", help_heading = "Merge")]
    profiledir: Option<PathBuf>,
    /// Who ran the job [default: you]
    #[arg(short, long, help_heading = "Merge")]
    user: Option<String>,
    /// Keep the nodes' files
    #[arg(short = 'S', long, help_heading = "Merge")]
    savefiles: bool,
    /// Wait for the files of this many nodes, or fail
    #[arg(long, value_name = "N", help_heading = "Merge")]
    nodes: Option<NonZeroUsize>,
    /// For how long [default: 30s]
    #[arg(long, value_name = "DURATION", requires = "nodes", value_parser = quantity::parse_wait, help_heading = "Merge")]
    wait: Option<Duration>,

    /// Tasks, Task_N, Energy, Filesystem or Network
    #[arg(short, long, help_heading = "Extract")]
    series: Option<String>,
    /// Node:Totals, the default, or Node:TimeSeries
    #[arg(short, long, value_parser = parse_level, conflicts_with = "data", help_heading = "Extract")]
    level: Option<&'static str>,
    /// The item, such as RSS
    #[arg(short, long, value_name = "ITEM", conflicts_with_all = ["extract", "list"], help_heading = "Extract")]
    data: Option<String>,
    /// Only this node
    #[arg(short = 'N', long, help_heading = "Extract")]
    node: Option<String>,

    #[command(flatten)]
    audited: Files,
    /// sh5util's, and of no effect.
    #[arg(short, long, hide = true, action = clap::ArgAction::Count)]
    verbose: u8,
    #[arg(long, hide = true, action = clap::ArgAction::HelpShort)]
    usage: Option<bool>,
}

fn parse_level(text: &str) -> Result<&'static str, String> {
    [TOTALS, TIME_SERIES]
        .into_iter()
        .find(|level| level.eq_ignore_ascii_case(text))
        .ok_or(format!("use {TOTALS} or {TIME_SERIES}"))
}

impl ProfileArgs {
    pub fn execute(mut self, common: &CommonOptions) -> Result<Exit> {
        if let Some(stage) = &self.attach {
            return self.attach(stage, common).map(|()| Exit::Success);
        }
        let ledger = common.open_if_present()?.filter(|_| !self.list);
        let scribe = common.scribe(ledger.as_ref())?;
        // A merge removes files, so any flag of another mode counts as that mode.
        let reads = [&self.series, &self.data, &self.node].iter().any(|flag| flag.is_some())
            || self.level.is_some()
            || self.input.is_some();
        if self.audit || !self.audited.paths().is_empty() {
            self.audited.data = self.data.take();
            audit(&self.audited, &scribe, common.json)?;
        } else if self.list || self.extract || reads {
            self.read(&scribe, common.json)?;
        } else {
            self.merge(&scribe, common.json)?;
        }
        Ok(Exit::Success)
    }

    fn steps(&self) -> JobSteps {
        self.jobs.clone().unwrap_or_default()
    }

    /// The file that a flag gave, or else one that is named after the job.
    fn file(&self, given: Option<&PathBuf>, flag: &str, [start, extension]: [&str; 2]) -> Result<PathBuf> {
        let default = self.steps().job.map(|job| format!("{start}_{job}.{extension}").into());
        given
            .cloned()
            .or(default)
            .ok_or_else(|| Error::bad_input(format!("name the job with -j, or the file with {flag}")))
    }

    fn gather(&self, steps: &JobSteps) -> Result<Merge> {
        let folder = self.profiledir.clone().or_else(nodes::configured_folder).ok_or_else(|| {
            Error::bad_input("this host has no acct_gather.conf to say where profiles are")
                .old_hint("name the folder with -p")
        })?;
        let user = self.user.clone().or_else(os::user_name).unwrap_or_default();
        let (nodes, wait) = (self.nodes.map(NonZeroUsize::get), self.wait.unwrap_or(nodes::DEFAULT_WAIT));
        let files = Search { folder: &folder, user: Some(&user), steps, nodes, wait }.run()?;
        Merge::of(&files, |place| place.display().to_string())
    }

    fn merge(&self, scribe: &Scribe<'_>, json: bool) -> Result<()> {
        let steps = self
            .jobs
            .as_ref()
            .ok_or_else(|| Error::bad_input("a merge needs its job").old_hint("name it with -j"))?;
        let (output, mut merge) =
            (self.file(self.output.as_ref(), "-o", ["job", "h5"])?, self.gather(steps)?);
        merge.profile.warn_of_flaws(steps);
        merge.save(&output)?;
        let event = merge.event();
        scribe.append(event.clone(), [merge.bytes.as_slice()])?;
        if !self.savefiles {
            merge.remove_inputs(&output)?;
        }
        if json {
            terminal::json(&json!({
                "output": output.to_string_lossy(), "sha256": event.merged.digest, "files": event.files,
                "steps": event.steps, "nodes": event.nodes, "removed": !self.savefiles,
            }));
        }
        let removed = if self.savefiles { "" } else { ", and removed them" };
        notice::note(format_args!(
            "merged {} into {}{removed}",
            count(event.files.len(), "file"),
            output.display()
        ));
        Ok(())
    }

    fn read(&self, scribe: &Scribe<'_>, json: bool) -> Result<()> {
        let (steps, input) = (self.steps(), self.file(self.input.as_ref(), "-i", ["job", "h5"])?);
        let file = LoadedFile::at(&input)
            .map_err(|error| error.old_hint("merge the job first, or name its file with -i"))?;
        let profile = profile::read_merged(&file)?;
        let series = self
            .series
            .as_deref()
            .ok_or_else(|| Error::bad_input("name a series with -s").suggest("", profile.series(&steps)))?;
        let selection = profile.select(&Query { steps: &steps, node: self.node.as_deref(), series })?;
        profile.warn_of_flaws(&steps);
        if self.list {
            match json {
                true => terminal::json(&json!({ "items": selection.columns() })),
                false => selection.columns().into_iter().for_each(terminal::line),
            }
            return Ok(());
        }

        let extract = match (&self.data, self.level) {
            (Some(item), _) => selection.item(item)?,
            (None, Some(TIME_SERIES)) => selection.time_series(),
            (None, _) => selection.totals(),
        };
        let output = self.file(self.output.as_ref(), "-o", ["extract", "csv"])?;
        if files::is_replaceable(&output) && hdf5_pure::is_hdf5(&output).unwrap_or(false) {
            return Err(Error::bad_input(format!(
                "{} is a profile, and an extract would overwrite it",
                output.display()
            ))
            .old_hint("choose another with -o"));
        }
        files::save(&output, extract.csv.as_bytes())?;
        let event = selection.event(Digest::of(&file.bytes), &extract);
        scribe.append(event.clone(), [])?;
        if json {
            terminal::json(
                &json!({ "output": output.to_string_lossy(), "sha256": event.sha256, "steps": event.steps, "peaks": extract.peaks }),
            );
        } else {
            extract.peaks.iter().for_each(terminal::line);
        }
        notice::note(format_args!("wrote {} of {} to {}", event.extract, event.series, output.display()));
        Ok(())
    }

    fn attach(&self, stage: &StageName, common: &CommonOptions) -> Result<()> {
        let (ledger, mut steps) = (common.open()?, self.steps());
        let (scribe, subject) = (
            Scribe::from(common.writer(&ledger)?),
            Subject::find(stage, steps.job, ledger.slurm_jobs(stage)?)?,
        );
        if self.jobs.is_none() {
            steps = JobSteps { job: Some(subject.job), steps: subject.step.iter().cloned().collect() };
        }
        let merged = PathBuf::from(format!("job_{}.h5", subject.job));
        let (profile, bytes) = match self
            .input
            .as_ref()
            .or(Some(&merged).filter(|file| file.exists() && self.profiledir.is_none()))
        {
            Some(input) => {
                LoadedFile::at(input).and_then(|file| Ok((profile::read_merged(&file)?, file.bytes)))?
            }
            None => self.gather(&steps).map(|merge| (merge.profile, merge.bytes))?,
        };
        let attached = subject.attach(&profile, &bytes, &steps)?;
        profile.warn_of_flaws(&steps);
        scribe.append(attached.clone(), [bytes.as_slice()])?;
        if common.json {
            terminal::json(&attached)
        } else {
            super::show::describe_profile(&attached)
        }
        Ok(())
    }
}

fn audit(files: &Files, scribe: &Scribe<'_>, json: bool) -> Result<()> {
    files.validate().map_err(|invalid| {
        Error::from(invalid).old_hint("name the files with --timeseries, --totals and --item")
    })?;
    let exhibits =
        files.paths().into_iter().map(|path| LoadedFile::at(Path::new(path))).collect::<Result<Vec<_>>>()?;
    let findings = files.audit(&exhibits)?;
    scribe.append(findings.event(&exhibits), exhibits.iter().map(|file| file.bytes.as_slice()))?;
    if json {
        terminal::json(
            &json!({ "ok": findings.problems.is_empty(), "checked": findings.checked, "problems": findings.problems }),
        );
    } else if findings.problems.is_empty() {
        terminal::verdict(Tone::Good, "ok", 0, format_args!("{} hold", count(findings.checked, "check")));
    } else {
        findings.problems.iter().for_each(|problem| terminal::verdict(Tone::Bad, "wrong", 0, problem));
    }
    findings.verdict()
}
