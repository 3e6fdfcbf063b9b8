//! `stagelog handoff`: takes over a training run that another host has frozen.

use std::path::PathBuf;

use ledger_schema::{
    Digest,
    body::{HandoffFrozen, HandoffReceived, Rebuild},
};
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{
        error::Result,
        project::{Project, working_folder},
        text::count,
    },
    kinds::handoff::{HandoffReceiver, ReceiveOutcome, SignedHandoff, signature_beside},
    store::keys,
    views::tone::Tone,
};

/// The width of the word that starts each line.
const WIDTH: usize = 8;

/// Take over a training run that a handoff stage froze
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog handoff receive handoff --trust sender.key")]
pub enum HandoffArgs {
    Receive(Receive),
}

/// Check a hand-off, unpack its code, and hold the data here against its manifest
///
/// It lists all that is missing, extra or changed, and appends the result to this host's ledger.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog handoff receive handoff --trust sender.key --allow-commands")]
pub struct Receive {
    /// The folder that holds manifest.json
    #[arg(default_value = "handoff")]
    folder: PathBuf,
    /// The key that must have signed it, or a file that holds that [default: your own]
    #[arg(long, value_name = "KEY")]
    trust: Option<String>,
    /// Its signature [default: FOLDER.sig]
    #[arg(long, value_name = "FILE")]
    signature: Option<PathBuf>,
    /// Where the payload is, and the code goes
    #[arg(long, value_name = "DIR", default_value = ".")]
    into: PathBuf,
    /// Run a rebuild command that someone else's key signed, with your rights
    #[arg(long)]
    allow_commands: bool,
    /// List extra files, but do not fail for them
    #[arg(long)]
    allow_extra: bool,
    /// Move files out of the way that differ from the code
    #[arg(long)]
    set_aside: bool,
}

/// What `handoff receive --json` prints.
#[derive(Serialize, schemars::JsonSchema)]
pub struct HandoffReceiveOutput {
    /// The files whose bytes are not those that the manifest lists.
    pub changed: Vec<String>,
    /// The files that the manifest does not list, and that the sender's patterns match or the hand-off holds.
    pub extra: Vec<String>,
    /// The SHA-256 of the manifest.
    pub manifest: Digest,
    /// The files that the manifest lists and that are not here.
    pub missing: Vec<String>,
    /// Whether the hand-off passed.
    pub ok: bool,
    /// What became of the rebuild command, or null if the hand-off has none.
    pub rebuild: Option<Rebuild>,
}

impl HandoffArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let Self::Receive(receive) = self;
        receive.execute(common)
    }
}

impl Receive {
    fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let signature = match self.signature {
            Some(signature) => signature,
            None => signature_beside(&self.folder)?,
        };
        let own_key = keys::load(&common.key_path()?)?.map(|key| key.private.public());
        let trusted = match &self.trust {
            Some(key) => Some(keys::trusted(key)?),
            None => own_key,
        };
        // The signature is checked first, so that a hand-off which nobody trusts does not even create a ledger.
        let signed = SignedHandoff::open(&self.folder, &signature, trusted)?;

        let ledger = common.open_or_create(&common.ledger_folder(None)?)?;
        let writer = common.writer(&ledger)?;
        let project = Project::around(&working_folder()?, ledger.folder())?;
        let is_users_own = trusted == own_key;
        let receiver = HandoffReceiver {
            signed: &signed,
            folder: &self.folder,
            signature: &signature,
            into: &self.into,
            ledger: &ledger,
            allow_commands: self.allow_commands || is_users_own,
            allow_extra: self.allow_extra,
            set_aside: self.set_aside,
        };
        let ReceiveOutcome { received, refusal } = receiver.receive(&writer, &project)?;

        if common.json {
            print_json(received);
        } else {
            print_lines(&received, &signed.frozen);
        }
        match refusal {
            Some(refusal) => Err(refusal.into()),
            None => Ok(Exit::Success),
        }
    }
}

fn print_json(received: HandoffReceived) {
    let HandoffReceived { changed, extra, manifest, missing, passed, rebuild, .. } = received;
    terminal::json(&HandoffReceiveOutput { changed, extra, manifest, missing, ok: passed, rebuild });
}

fn print_lines(received: &HandoffReceived, frozen: &HandoffFrozen) {
    // A hand-off can pass with extra files, if the user allows them.
    let tone = if received.passed { Tone::Doubtful } else { Tone::Bad };
    for (word, paths) in
        [("missing", &received.missing), ("extra", &received.extra), ("changed", &received.changed)]
    {
        for path in paths {
            terminal::verdict(tone, word, WIDTH, path);
        }
    }
    if received.passed {
        let code = count(frozen.code_files, "code file");
        let payload = count(frozen.payload_files, "payload file");
        let rebuilt = count(frozen.rebuild_maps, "rebuilt file");
        let manifest = received.manifest;
        let summary = format!("{code}, {payload} and {rebuilt} are as manifest {manifest:.12} has them");
        terminal::verdict(Tone::Good, "ok", WIDTH, summary);
    }
}
