//! `stagelog report`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, anchors::Anchors, common, exit::Exit, terminal};
use crate::{
    audit::{
        policy::{self, Policy},
        target::AuditTarget,
        verify::Checks,
    },
    base::{
        error::{ErrorKind, Result},
        notice,
        notice::Activity,
        os::files,
    },
    stage::Workspace,
    views::{present::PresentFiles, report, report::Findings, summary::summary},
};

/// Verify a ledger, and write what it shows as one HTML file that works offline
///
/// It reruns nothing: the verdicts in it are those that were signed into the ledger.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog replay; stagelog report --output report.html")]
pub struct ReportArgs {
    /// Someone else's ledger folder, an export or its URL [default: your ledger]
    source: Option<String>,
    /// Where the page goes
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    /// Rehash the stored objects too
    #[arg(long)]
    objects: bool,
    /// Show each rule in this file of yours and its result, as `verify --policy` finds it
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    anchors: Anchors,
}

/// What `stagelog report --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ReportOutput {
    /// The overall verdict, as the page gives it.
    headline: String,
    /// Whether the ledger passed verification, and any policy. This says nothing of its stages.
    ok: bool,
    /// The file of the page.
    path: String,
}

impl ReportArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        // Only an earlier page may be overwritten.
        files::check_spares(&self.output, "<!DOCTYPE html>")?;
        let checks = Checks { objects: self.objects, second_copy: true, ..self.anchors.checks()? };
        let policy = self.policy.as_deref().map(Policy::read).transpose()?;
        let target = common.source(self.source.as_deref())?;

        let workspace = match &target {
            AuditTarget::Own(ledger) => {
                let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
                Some(Workspace::live(&project, ledger))
            }
            AuditTarget::Foreign(_) | AuditTarget::Export(_) => None,
        };
        let present = workspace.as_ref().map(PresentFiles::of);

        let activity = Activity::start("verifying");
        let findings = Findings::gather(&target, &checks, policy.as_ref(), summary, present.as_ref())?;
        files::save(&self.output, report::page(&findings, target.objects())?.as_bytes())?;
        drop(activity);

        self.anchors.keep_evidence(&findings.audit);
        for other_version in &findings.other_versions {
            notice::warn(other_version);
        }
        let mut exit = Exit::Success;
        for problem in &findings.audit.problems {
            notice::error(&problem.error);
            exit = exit.max(problem.error.kind().into());
        }
        if policy::breach(&findings.policy).is_some() {
            exit = ErrorKind::Damaged.into();
        }
        let headline = findings.headline().text;
        if common.json {
            let path = self.output.to_string_lossy().into_owned();
            terminal::json(&ReportOutput { headline, ok: exit == Exit::Success, path });
        } else {
            terminal::line(format_args!("wrote {}: {headline}", self.output.display()));
        }
        Ok(exit)
    }
}
