use ledger_schema::VerifierKey;
use serde_json::json;

use super::Setting;
use crate::{
    error::{Exit, Result},
    keys,
    ledger::Ledger,
    terminal,
};

/// Work with your signing key
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog key show > founder.key")]
pub enum Key {
    /// Print your public key, as a signed-note verifier key for `verify --trust`
    Show,
}

impl Key {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let key = keys::require(&setting.key_path()?)?;
        let public = key.private.public();
        let folder = setting.ledger_folder(None)?;
        let rules = Ledger::exists(&folder).then(|| Ledger::open(&folder)?.rules()).transpose()?;
        // Named after the ledger's origin, it verifies checkpoints in any signed-note library.
        let named =
            VerifierKey::new(rules.as_ref().map_or("stagelog", |rules| rules.founder().name()), public)?;
        if setting.json {
            let admitted = rules.map(|rules| rules.admitted(public.id()).is_some());
            terminal::json(
                &json!({ "key": named.to_string(), "keyid": public.id(), "path": key.path.to_string_lossy(), "admitted": admitted }),
            );
        } else {
            terminal::line(named);
        }
        Ok(Exit::Success)
    }
}
