//! `stagelog attest`.

use std::path::PathBuf;

use super::{CommonOptions, common, exit::Exit, terminal};
use crate::{
    base::{error::Result, os::files, text},
    stage::Workspace,
    store::keys,
    views::{
        attestation::{self, Attestation},
        present::PresentFiles,
    },
};

/// Give a stage as an in-toto Statement with SLSA provenance, in a DSSE envelope that your key signs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog attest train --output train.intoto.jsonl")]
pub struct AttestArgs {
    /// The stage, of which the run whose outputs are in the project is meant, or else the latest
    stage: String,
    /// Take the run whose id starts so instead
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Where the envelope goes [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also write a CycloneDX ML-BOM of what the stage made, with its data, packages and verdicts
    #[arg(long, value_name = "FILE")]
    bom: Option<PathBuf>,
}

impl AttestArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let key = keys::require(&common.key_path()?)?;
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        let workspace = Workspace::live(&project, &ledger);
        let present = PresentFiles::of(&workspace);
        let Attestation { envelope, bill } = attestation::attest(
            &ledger,
            &key,
            &self.stage,
            self.run.as_deref(),
            &present,
            self.bom.is_some(),
        )?;
        if let (Some(path), Some(bill)) = (&self.bom, &bill) {
            // Only an earlier bill may be overwritten.
            files::check_spares(path, r#"{"bomFormat"#)?;
            files::save(path, text::json_line(bill).as_bytes())?;
        }
        if let Some(output) = &self.output {
            // Only an earlier envelope may be overwritten.
            files::check_spares(output, r#"{"payload"#)?;
            files::save(output, text::json_line(&envelope).as_bytes())?;
        }
        if common.json || self.output.is_none() {
            terminal::json(&envelope);
        }
        Ok(Exit::Success)
    }
}
