//! `stagelog profile`: merges, extracts, audits and attaches the profile of a Slurm job.

use std::{collections::BTreeMap, num::NonZeroUsize, path::PathBuf, time::Duration};

use ledger_schema::{Digest, StageName, body::ProfileAttached};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice, quantity, text::count},
    formats::profile::{JobSteps, audit::Files, extract::ExtractLevel},
    kinds::profile::{standalone, standalone::ProfileRequest},
    store::ledger::OptionalWriter,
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
    level: Option<ExtractLevel>,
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

fn parse_level(text: &str) -> Result<ExtractLevel, String> {
    for level in [ExtractLevel::Totals, ExtractLevel::TimeSeries] {
        if level.name().eq_ignore_ascii_case(text) {
            return Ok(level);
        }
    }
    Err(format!("use {} or {}", ExtractLevel::Totals.name(), ExtractLevel::TimeSeries.name()))
}

/// What `stagelog profile --json` prints after a merge.
#[derive(Serialize, JsonSchema)]
pub struct ProfileMergeOutput {
    /// The SHA-256 of each file that was merged, by its name.
    pub files: BTreeMap<String, Digest>,
    /// How many different nodes the files are of.
    pub nodes: u64,
    /// The path of the merged file.
    pub output: String,
    /// Whether all the nodes' files were removed. One that has changed since it was merged stays.
    pub removed: bool,
    /// The SHA-256 of the merged file.
    pub sha256: Digest,
    /// How many steps the files cover.
    pub steps: u64,
}

/// What `stagelog profile --list --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ProfileListOutput {
    /// The items that every chosen table of the series has.
    pub items: Vec<String>,
}

/// What `stagelog profile --json` prints after an extract.
#[derive(Serialize, JsonSchema)]
pub struct ProfileExtractOutput {
    /// The path of the CSV file.
    pub output: String,
    /// For the extract of an item, sh5util's line about its peak in each step.
    pub peaks: Vec<String>,
    /// The SHA-256 of the CSV file.
    pub sha256: Digest,
    /// The steps that the extract covers.
    pub steps: Vec<String>,
}

/// What `stagelog profile --audit --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ProfileAuditOutput {
    /// How many checks were made.
    pub checked: u64,
    /// Whether every check held.
    pub ok: bool,
    /// A sentence for each check that did not hold.
    pub problems: Vec<String>,
}

/// What `stagelog profile --attach --json` prints: the body of the event that it appended.
#[derive(Serialize, JsonSchema)]
pub struct ProfileAttachOutput(pub ProfileAttached);

impl ProfileArgs {
    pub fn execute(mut self, common: &CommonOptions) -> Result<Exit> {
        if let Some(stage) = &self.attach {
            self.attach(stage, common)?;
            return Ok(Exit::Success);
        }
        let mut ledger = common.open_if_present()?;
        // A listing appends nothing, so it needs no key.
        if self.list {
            ledger = None;
        }
        let writer = common.optional_writer(ledger.as_ref())?;

        // A merge removes files, so any flag of another mode counts as that mode.
        if self.audit || !self.audited.paths().is_empty() {
            // An item extract and an audit share the flag `--data`.
            self.audited.data = self.data.take();
            self.audit(&writer, common.json)?;
        } else if self.list {
            self.list(common.json)?;
        } else if self.extract || self.has_flag_of_extract() {
            self.extract(&writer, common.json)?;
        } else {
            self.merge(&writer, common.json)?;
        }
        Ok(Exit::Success)
    }

    fn has_flag_of_extract(&self) -> bool {
        self.series.is_some()
            || self.data.is_some()
            || self.node.is_some()
            || self.level.is_some()
            || self.input.is_some()
    }

    fn request(&self) -> ProfileRequest<'_> {
        ProfileRequest {
            job: self.jobs.as_ref(),
            input: self.input.as_deref(),
            output: self.output.as_deref(),
            folder: self.profiledir.as_deref(),
            user: self.user.as_deref(),
            nodes: self.nodes.map(NonZeroUsize::get),
            wait: self.wait,
            keep_node_files: self.savefiles,
            series: self.series.as_deref(),
            node: self.node.as_deref(),
            item: self.data.as_deref(),
            level: self.level.unwrap_or(ExtractLevel::Totals),
        }
    }

    fn merge(&self, writer: &OptionalWriter<'_>, json: bool) -> Result<()> {
        let merged = self.request().merge(|event, evidence| writer.append(event, evidence))?;
        let event = merged.event;
        let files = count(event.files.len(), "file");
        if json {
            terminal::json(&ProfileMergeOutput {
                files: event.files,
                nodes: event.nodes,
                output: merged.output.to_string_lossy().into_owned(),
                removed: merged.has_removed_all,
                sha256: event.merged.digest,
                steps: event.steps,
            });
        }
        let removed = if merged.has_removed_all { ", and removed them" } else { "" };
        notice::note(format_args!("merged {files} into {}{removed}", merged.output.display()));
        Ok(())
    }

    fn list(&self, json: bool) -> Result<()> {
        let items = self.request().list_items()?;
        if json {
            terminal::json(&ProfileListOutput { items });
        } else {
            for item in items {
                terminal::line(item);
            }
        }
        Ok(())
    }

    fn extract(&self, writer: &OptionalWriter<'_>, json: bool) -> Result<()> {
        let extracted = self.request().extract(|event, evidence| writer.append(event, evidence))?;
        let event = extracted.event;
        if json {
            terminal::json(&ProfileExtractOutput {
                output: extracted.output.to_string_lossy().into_owned(),
                peaks: extracted.peaks,
                sha256: event.sha256,
                steps: event.steps,
            });
        } else {
            for peak in &extracted.peaks {
                terminal::line(peak);
            }
        }
        notice::note(format_args!(
            "wrote {} of {} to {}",
            event.extract,
            event.series,
            extracted.output.display()
        ));
        Ok(())
    }

    fn attach(&self, stage: &StageName, common: &CommonOptions) -> Result<()> {
        // To attach is only to append, so this mode cannot do without a ledger and a key.
        let ledger = common.open()?;
        let writer = OptionalWriter::from(common.writer(&ledger)?);
        let attached =
            self.request().attach(stage, &ledger, |event, evidence| writer.append(event, evidence))?;
        if common.json {
            terminal::json(&ProfileAttachOutput(attached));
        } else {
            super::show::describe_profile(&attached);
        }
        Ok(())
    }

    fn audit(&self, writer: &OptionalWriter<'_>, json: bool) -> Result<()> {
        let findings = standalone::audit(&self.audited, |event, evidence| writer.append(event, evidence))?;
        let ok = findings.problems.is_empty();
        if json {
            terminal::json(&ProfileAuditOutput {
                checked: findings.checked,
                ok,
                problems: findings.problems.clone(),
            });
        } else if ok {
            terminal::verdict(Tone::Good, "ok", 0, format_args!("{} hold", count(findings.checked, "check")));
        } else {
            for problem in &findings.problems {
                terminal::verdict(Tone::Bad, "wrong", 0, problem);
            }
        }
        findings.verdict()
    }
}
