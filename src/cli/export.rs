//! `stagelog export`: writes the ledger as static files.

use std::path::PathBuf;

use indicatif::HumanBytes;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal, witness::WitnessesToAsk};
use crate::{
    audit::{export, export::ExportedObjects},
    base::{error::Result, notice, notice::Activity, text::count},
};

/// Write the ledger as static files that any web server can host
///
/// The ledger is verified first. An export that is there already is brought up to date. Anyone who can read an
/// export can read the commands, paths and host names in its events, and the files that go along.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog export /srv/www/ledger\n  stagelog export audit.zip --objects none"
)]
pub struct ExportArgs {
    /// A folder, a file that ends in .zip, or s3://BUCKET/PREFIX
    #[arg(value_name = "DIR")]
    to: PathBuf,
    /// Which stored files go along
    #[arg(long, value_name = "WHICH", default_value = "replay")]
    objects: ExportedObjects,
    #[command(flatten)]
    witnesses: WitnessesToAsk,
}

/// What `stagelog export --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ExportOutput {
    /// The names of the witnesses that cosigned the checkpoint.
    cosigned: Vec<String>,
    /// The number of events in the export.
    events: u64,
    /// The bytes of the objects that had to be written.
    new_bytes: u64,
    /// The number of events that the export did not have before.
    new_events: u64,
    /// The number of objects that go along, new or not.
    objects: usize,
    /// Where the export was written.
    path: String,
}

impl ExportArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let activity = Activity::start("exporting");
        let cosign = |checkpoint| self.witnesses.gather(&ledger, checkpoint);
        let written = export::write(&ledger, &self.to, self.objects, cosign)?;
        drop(activity);

        if written.lost_objects > 0 {
            notice::warn(format_args!(
                "the store lacks {} that no `gc` has dropped; `stagelog verify --objects` names each. An export \
                 fails its audit without those of a pinned run",
                count(written.lost_objects, "object")
            ));
        }
        let output = ExportOutput {
            cosigned: written.witnesses,
            events: written.events,
            new_bytes: written.new_bytes,
            new_events: written.new_events,
            objects: written.objects,
            path: self.to.to_string_lossy().into_owned(),
        };
        if common.json {
            terminal::json(&output);
        } else {
            output.print();
        }
        Ok(Exit::Success)
    }
}

impl ExportOutput {
    fn print(&self) {
        terminal::line(format_args!(
            "exported {} ({} new) and {} ({} new) to {}",
            count(self.events, "event"),
            self.new_events,
            count(self.objects, "object"),
            HumanBytes(self.new_bytes),
            self.path
        ));
        for name in &self.cosigned {
            terminal::line(format_args!("cosigned by {name}"));
        }
    }
}
