use serde_json::json;

use super::{CommonOptions, anchors::Anchors, terminal};
use crate::{
    audit::target::AuditTarget,
    base::{
        error::{Error, Exit, Result},
        notice,
        notice::Activity,
        text::count,
    },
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

impl ImportArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let (checks, folder) = (self.anchors.checks()?, common.new_ledger()?);
        let AuditTarget::Export(export) = AuditTarget::open(&self.source)? else {
            return Err(Error::bad_input(format!("{} is a ledger, and no export", self.source))
                .old_hint("`stagelog export` makes one of it"));
        };
        let activity = Activity::start("importing");
        let imported = export.import(&folder, &checks)?;
        drop(activity);
        checks.trust.is_none().then(|| notice::warn("it was only checked against itself; pass --trust KEY"));
        if imported.absent > 0 {
            notice::note(format_args!(
                "the export lacks {}, which `verify --objects` will miss; if they are in S3, run `stagelog store`",
                count(imported.absent, "object")
            ));
        }
        if common.json {
            let path = folder.to_string_lossy();
            terminal::json(
                &json!({ "path": path, "events": imported.events, "objects": imported.objects, "absent": imported.absent }),
            );
        } else {
            let (events, objects) = (count(imported.events, "event"), count(imported.objects, "object"));
            terminal::line(format_args!("imported {events} and {objects} to {}", folder.display()));
        }
        Ok(Exit::Success)
    }
}
