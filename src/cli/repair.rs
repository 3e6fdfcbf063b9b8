use ledger_schema::body::Role;
use serde_json::json;

use super::{Setting, setting, terminal};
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
pub struct Repair {
    /// Also put lost and damaged objects back, from files of the project that still have their digests
    #[arg(long)]
    objects: bool,
}

impl Repair {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let ledger = setting.open()?;
        ledger.check_writable()?;
        let mut done = ledger.repair(|| {
            Ok(keys::load(&setting.key_path()?)?.into_iter().chain(setting.log_keys()?).collect())
        })?;
        // Any append first deals with what lies past the checkpoint.
        setting.writer_as(&ledger, Role::ALL).map_or(Ok(0..0), |writer| writer.append(Vec::new()))?;
        let mut left = Vec::new();
        if self.objects {
            let project = setting::project(setting::pipeline_file(None)?.as_deref(), ledger.folder())?;
            left = ledger.repair_objects(&project, &mut done)?;
        }
        if setting.json {
            let left: Vec<_> = left.iter().map(|error| &error.message).collect();
            terminal::json(&json!({ "done": done, "left": left }));
        } else {
            done.iter().for_each(terminal::line);
        }
        left.iter().for_each(notice::error);
        Ok(left.iter().map(|error| error.exit).max().unwrap_or(Exit::Success))
    }
}
