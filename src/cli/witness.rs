//! `stagelog witness`: asks witnesses for cosignatures, or runs a witness.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use ledger_schema::WitnessKey;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, anchors, exit::Exit, terminal};
use crate::{
    audit::{
        witness,
        witness::{Cosigned, RemoteWitness},
    },
    base::{error::Result, text},
    serve::{BoundPort, witness::Witness},
    store::{
        keys,
        ledger::{Ledger, SignedCheckpoint},
    },
};

/// Have checkpoints cosigned, or run a witness that cosigns them
///
/// A witness cosigns only what extends the last checkpoint that it saw, so it exposes forks and rollbacks.
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  stagelog witness serve --name auditor.example --log founder.key --state witness/
  stagelog witness ask --witness auditor.key@http://127.0.0.1:7380")]
pub enum WitnessArgs {
    /// Ask witnesses to cosign the ledger's checkpoint, which keeps their signatures until it grows
    #[command(mut_arg("witness", |witness| witness.required(true)))]
    #[command(after_help = "Example:\n  stagelog witness ask --witness auditor.key@http://127.0.0.1:7380")]
    Ask(WitnessesToAsk),
    /// Print your key as a witness's, making it if you have none
    #[command(after_help = "Example:\n  stagelog witness key --name auditor.example > auditor.key")]
    Key {
        /// The name that you cosign under, such as auditor.example/pumps
        #[arg(long)]
        name: String,
    },
    /// Cosign the checkpoints of some logs, with your key, until stopped
    #[command(
        after_help = "Example:\n  stagelog witness serve --name auditor.example --log founder.key --state witness/"
    )]
    Serve {
        /// The name that you cosign under
        #[arg(long)]
        name: String,
        /// A key that signs a log's checkpoints, as `key show` prints it in that project, or a file that holds it
        #[arg(long, value_name = "KEY", required = true)]
        log: Vec<String>,
        /// The folder for each log's latest checkpoint, and for the evidence of forks
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
        /// Where to listen
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7380")]
        listen: String,
    },
}

#[derive(clap::Args)]
pub struct WitnessesToAsk {
    /// A witness to ask for a cosignature: its key or a file that holds it, an @, and its URL
    #[arg(long, value_name = "KEY@URL", value_parser = RemoteWitness::parse)]
    witness: Vec<RemoteWitness>,
    /// How many of the witnesses must cosign [default: all]
    #[arg(long, value_name = "K", requires = "witness")]
    quorum: Option<NonZeroUsize>,
}

impl WitnessesToAsk {
    pub fn gather(&self, ledger: &Ledger, checkpoint: SignedCheckpoint) -> Result<Cosigned> {
        let quorum = anchors::quorum(self.quorum, self.witness.len())?;
        witness::gather(ledger, checkpoint, &self.witness, quorum)
    }
}

/// What `stagelog witness ask --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct WitnessAskOutput {
    /// The names of the witnesses that cosigned.
    cosigned: Vec<String>,
    /// The checkpoint, with their cosignatures.
    note: String,
    /// The number of events that the checkpoint covers.
    size: u64,
}

/// What `stagelog witness key --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct WitnessKeyOutput {
    /// The key that others pass as `--witness`.
    key: String,
}

/// What `stagelog witness serve --json` prints once it listens.
#[derive(Serialize, JsonSchema)]
pub struct WitnessServeOutput {
    /// The key that others pass as `--witness`.
    key: String,
    /// The URL at which the witness takes checkpoints.
    url: String,
}

impl WitnessArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Ask(witnesses) => ask(&witnesses, common)?,
            Self::Key { name } => show_key(&name, common)?,
            Self::Serve { name, log, state, listen } => serve(&name, &log, &state, &listen, common)?,
        }
        Ok(Exit::Success)
    }
}

fn ask(witnesses: &WitnessesToAsk, common: &CommonOptions) -> Result<()> {
    let ledger = common.open()?;
    let checkpoint = ledger.locked(|locked| locked.checkpoint())?;
    let cosigned = witnesses.gather(&ledger, checkpoint)?;

    let size = cosigned.checkpoint.head.size;
    if common.json {
        let note = cosigned.checkpoint.note.to_string();
        terminal::json(&WitnessAskOutput { cosigned: cosigned.witnesses, note, size });
    } else {
        for name in &cosigned.witnesses {
            terminal::line(format_args!("{name} cosigned the checkpoint of {}", text::count(size, "event")));
        }
    }
    Ok(())
}

fn show_key(name: &str, common: &CommonOptions) -> Result<()> {
    let private = keys::load_or_create(&common.key_path()?)?.private;
    let key = WitnessKey::new(name, private.public())?;
    if common.json {
        terminal::json(&WitnessKeyOutput { key: key.to_string() });
    } else {
        terminal::line(key);
    }
    Ok(())
}

fn serve(name: &str, logs: &[String], state: &Path, listen: &str, common: &CommonOptions) -> Result<()> {
    let log_keys = logs.iter().map(|key| keys::verifier(key, "--log")).collect::<Result<_>>()?;
    let private = keys::load_or_create(&common.key_path()?)?.private;
    let key = WitnessKey::new(name, private.public())?;
    let witness = Witness::open(name, private, log_keys, state)?;
    let port = BoundPort::plain(listen)?;

    if common.json {
        terminal::json(&WitnessServeOutput { key: key.to_string(), url: port.url.clone() });
    } else {
        terminal::line(format_args!("{key}@{}", port.url));
    }
    witness.serve(port)
}
