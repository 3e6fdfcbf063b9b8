use std::path::PathBuf;

use indicatif::HumanBytes;
use serde_json::json;

use super::{CommonOptions, terminal, witness::Asked};
use crate::{
    audit::{export, export::Cargo},
    base::{
        error::{Exit, Result},
        notice::Activity,
        text::count,
    },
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
    objects: Cargo,
    #[command(flatten)]
    witnesses: Asked,
}

impl ExportArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let (ledger, activity, mut cosigners) = (common.open()?, Activity::start("exporting"), Vec::new());
        let written = export::write(&ledger, &self.to, self.objects, |checkpoint| {
            let cosigned;
            (cosigned, cosigners) = self.witnesses.gather(&ledger, checkpoint)?;
            Ok(cosigned)
        })?;
        drop(activity);
        let (events, new_events, objects) =
            (written.checkpoint.head.size, written.new_events, written.objects);
        if common.json {
            terminal::json(&json!({
                "path": self.to.to_string_lossy(), "events": events, "new_events": new_events, "objects": objects,
                "new_bytes": written.new_bytes, "cosigned": cosigners,
            }));
        } else {
            let (events, objects, bytes) =
                (count(events, "event"), count(objects, "object"), HumanBytes(written.new_bytes));
            terminal::line(format_args!(
                "exported {events} ({new_events} new) and {objects} ({bytes} new) to {}",
                self.to.display()
            ));
            cosigners.iter().for_each(|name| terminal::line(format_args!("cosigned by {name}")));
        }
        Ok(Exit::Success)
    }
}
