use std::{net::TcpListener, num::NonZeroUsize, path::PathBuf};

use ledger_schema::WitnessKey;
use serde_json::json;

use super::{CommonOptions, anchors, terminal};
use crate::{
    audit::{witness, witness::RemoteWitness},
    base::{
        error::{Doing as _, Error, Exit, Result},
        text,
    },
    serve,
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
    Ask(Asked),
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
pub struct Asked {
    /// A witness to ask for a cosignature: its key or a file that holds it, an @, and its URL
    #[arg(long, value_name = "KEY@URL", value_parser = RemoteWitness::parse)]
    witness: Vec<RemoteWitness>,
    /// How many of the witnesses must cosign [default: all]
    #[arg(long, value_name = "K", requires = "witness")]
    quorum: Option<NonZeroUsize>,
}

impl Asked {
    pub fn gather(
        &self,
        ledger: &Ledger,
        checkpoint: SignedCheckpoint,
    ) -> Result<(SignedCheckpoint, Vec<String>)> {
        witness::gather(ledger, checkpoint, &self.witness, anchors::quorum(self.quorum, self.witness.len())?)
    }
}

impl WitnessArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Ask(asked) => {
                let ledger = common.open()?;
                let (claim, names) = asked.gather(&ledger, ledger.locked(|locked| locked.checkpoint())?)?;
                let events = text::count(claim.head.size, "event");
                match common.json {
                    true => terminal::json(
                        &json!({ "size": claim.head.size, "cosigned": names, "note": claim.note.to_string() }),
                    ),
                    false => names.iter().for_each(|name| {
                        terminal::line(format_args!("{name} cosigned the checkpoint of {events}"))
                    }),
                }
            }
            Self::Key { name } => {
                let key =
                    WitnessKey::new(&name, keys::load_or_create(&common.key_path()?)?.private.public())?;
                if common.json {
                    terminal::json(&json!({ "key": key.to_string() }))
                } else {
                    terminal::line(key)
                }
            }
            Self::Serve { name, log, state, listen } => {
                let logs = log.iter().map(|key| keys::verifier(key, "--log")).collect::<Result<_>>()?;
                let private = keys::load_or_create(&common.key_path()?)?.private;
                let key = WitnessKey::new(&name, private.public())?;
                let witness = serve::witness::Witness::open(&name, private, logs, &state)?;
                let listener = TcpListener::bind(&listen)
                    .doing("listen on", &listen)
                    .map_err(|error| error.old_hint("choose another --listen"))?;
                let url = format!("http://{}", listener.local_addr().doing("listen on", &listen)?);
                match common.json {
                    true => terminal::json(&json!({ "key": key.to_string(), "url": url })),
                    false => terminal::line(format_args!("{key}@{url}")),
                }
                witness.serve(listener).map_err(Error::unavailable)?;
            }
        }
        Ok(Exit::Success)
    }
}
