//! `stagelog reproductions`.

use super::{CommonOptions, anchors::Anchors, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice},
    views::{reproductions, reproductions::ReproductionOutput, tone::Tone},
};

const WIDTH: usize = 14;

/// List who replayed each stage, with what verdict and on which hardware
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog reproductions train")]
pub struct ReproductionsArgs {
    /// Only these stages
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// Someone else's ledger folder, an export or its URL [default: your ledger]
    #[arg(long, value_name = "SOURCE")]
    from: Option<String>,
    #[command(flatten)]
    anchors: Anchors,
}

impl ReproductionsArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let target = common.source(self.from.as_deref())?;
        let output = reproductions::list(&target, &self.anchors.checks()?, &self.stages)?;
        if common.json {
            terminal::json(&output);
        } else if output.reproductions.is_empty() {
            notice::note("nobody has signed a verdict yet");
        } else {
            for reproduction in &output.reproductions {
                print(reproduction);
            }
        }
        Ok(Exit::Success)
    }
}

fn print(reproduction: &ReproductionOutput) {
    let ReproductionOutput { stage, of, signer, time, verdict, .. } = reproduction;
    let remark = if reproduction.latest {
        String::new()
    } else if reproduction.is_of_this_ledger {
        ", since rerun".to_owned()
    } else {
        format!(" of the ledger {:.8}", of.ledger)
    };
    let mut text = format!("{stage} (event {}{remark}): by {signer} on {:.10}", of.index, time.to_string());
    if let Some(hardware) = &reproduction.hardware {
        text.push_str(&format!(", on {hardware}"));
    }
    terminal::verdict(Tone::of(*verdict), verdict, WIDTH, text);
}
