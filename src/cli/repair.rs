use super::Setting;
use crate::{
    error::{Exit, Result},
    keys, terminal,
};

/// Restore the journal, the sled log or the checkpoint from the others
///
/// It keeps only what can be proved whole, and puts what it replaces into the ledger's `aside` folder.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog verify || stagelog repair")]
pub struct Repair;

impl Repair {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let ledger = setting.open()?;
        let done = ledger.repair(|| keys::require(&setting.key_path()?))?;
        // Any append first deals with what lies past the checkpoint.
        setting.writer(&ledger).map_or(Ok(0..0), |writer| writer.append(Vec::new()))?;
        if setting.json {
            terminal::json(&serde_json::json!({ "done": done }));
        } else {
            done.iter().for_each(terminal::line);
        }
        Ok(Exit::Success)
    }
}
