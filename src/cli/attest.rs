//! `stagelog attest`.

use std::path::PathBuf;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, os::files, text},
    store::keys,
    views::attestation,
};

/// Give a stage as an in-toto Statement with SLSA provenance, in a DSSE envelope that your key signs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog attest train --output train.intoto.jsonl")]
pub struct AttestArgs {
    /// The stage, whose latest success is meant
    stage: String,
    /// Take the run whose id starts so instead
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Where the envelope goes [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl AttestArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let key = keys::require(&common.key_path()?)?;
        let envelope = attestation::attest(&ledger, &key, &self.stage, self.run.as_deref())?;
        let line = text::json_line(&envelope);
        match &self.output {
            Some(output) => {
                // Only an earlier envelope may be overwritten.
                files::check_spares(output, r#"{"payload"#)?;
                files::save(output, line.as_bytes())?;
            }
            None => terminal::raw(line.as_bytes()),
        }
        Ok(Exit::Success)
    }
}
