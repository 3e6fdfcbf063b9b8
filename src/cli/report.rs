use std::path::PathBuf;

use serde_json::json;

use super::{CommonOptions, anchors::Anchors, terminal};
use crate::{
    audit::verify::Checks,
    base::{
        error::{Exit, Result},
        notice,
        notice::Activity,
        os::files,
    },
    views::{report, report::Findings},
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
    #[command(flatten)]
    anchors: Anchors,
}

impl ReportArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        files::check_spares(&self.output, "<!DOCTYPE html>")?;
        let checks = Checks { objects: self.objects, second_copy: true, ..self.anchors.checks()? };
        let (source, activity) = (common.source(self.source.as_deref())?, Activity::start("verifying"));
        let findings = Findings::gather(&source, &checks, super::log::summary)?;
        files::save(&self.output, report::page(&findings, source.objects()).as_bytes())?;
        drop(activity);
        self.anchors.keep_evidence(&findings.audit);
        findings.audit.problems.iter().for_each(|problem| notice::error(&problem.error));
        let (exit, headline) = (findings.audit.exit(), findings.headline().1);
        match common.json {
            true => terminal::json(
                &json!({ "ok": exit == Exit::Success, "path": self.output.to_string_lossy(), "headline": headline }),
            ),
            false => terminal::line(format_args!("wrote {}: {headline}", self.output.display())),
        }
        Ok(exit)
    }
}
