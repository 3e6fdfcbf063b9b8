use ledger_schema::body::Role;
use serde_json::json;

use super::{CommonOptions, common, terminal};
use crate::{
    base::{
        error::{Exit, Result},
        notice,
    },
    store::keys,
};

/// Restore the journal, the sled log or the checkpoint from the others
///
/// It keeps only what can be proved whole, and puts what it replaces into the ledger's `aside` folder.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog verify --objects || stagelog repair --objects")]
pub struct RepairArgs {
    /// Also put lost and damaged objects back, from files of the project that still have their digests
    #[arg(long)]
    objects: bool,
}

impl RepairArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        ledger.check_writable()?;
        let mut done = ledger.repair(|| {
            Ok(keys::load(&common.key_path()?)?.into_iter().chain(common.log_keys()?).collect())
        })?;
        // Any append first deals with what lies past the checkpoint.
        common.writer_as(&ledger, Role::ALL).map_or(Ok(0..0), |writer| writer.append(Vec::new()))?;
        let mut left = Vec::new();
        if self.objects {
            let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
            left = ledger.repair_objects(&project, &mut done)?;
        }
        if common.json {
            let left: Vec<_> = left.iter().map(|error| &error.message).collect();
            terminal::json(&json!({ "done": done, "left": left }));
        } else {
            done.iter().for_each(terminal::line);
        }
        left.iter().for_each(notice::error);
        Ok(left.iter().map(|error| error.exit).max().unwrap_or(Exit::Success))
    }
}
