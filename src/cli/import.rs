//! `stagelog import`: makes a working ledger from an export.

use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, anchors::Anchors, exit::Exit, terminal};
use crate::{
    audit::target::AuditTarget,
    base::{error::Result, notice, notice::Activity, text::count},
};

/// Make a working ledger in this folder from an export
///
/// The export is verified first. `stagelog restore` then brings back the outputs.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog import https://lab.example/ledger --trust founder.key")]
pub struct ImportArgs {
    /// An export's folder, .zip file, URL or s3://BUCKET/PREFIX
    source: String,
    #[command(flatten)]
    anchors: Anchors,
}

/// What `stagelog import --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ImportOutput {
    /// The number of objects that events refer to, and that the export lacks.
    absent: usize,
    /// The number of events in the new ledger.
    events: u64,
    /// The number of objects that were copied.
    objects: usize,
    /// The folder of the new ledger.
    path: String,
}

impl ImportArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let checks = self.anchors.checks()?;
        let folder = common.new_ledger()?;
        let export = AuditTarget::open_export(&self.source)?;
        let activity = Activity::start("importing");
        let imported = export.import(&folder, &checks)?;
        drop(activity);

        if checks.trust.is_none() {
            notice::warn("it was only checked against itself; pass --trust KEY");
        }
        if imported.absent > 0 {
            notice::note(format_args!(
                "the export lacks {}; `verify --objects` reports those that no `gc` has dropped, \
                 and `stagelog store` finds them if they are in S3",
                count(imported.absent, "object")
            ));
        }
        if common.json {
            terminal::json(&ImportOutput {
                absent: imported.absent,
                events: imported.events,
                objects: imported.objects,
                path: folder.to_string_lossy().into_owned(),
            });
        } else {
            let events = count(imported.events, "event");
            let objects = count(imported.objects, "object");
            terminal::line(format_args!("imported {events} and {objects} to {}", folder.display()));
        }
        Ok(Exit::Success)
    }
}
