//! `stagelog push`: delivers spools to the ledger.

use std::path::PathBuf;

use ledger_schema::body::Role;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{
        error::{ErrorKind, Fact, Hint, Result},
        notice,
        notice::Activity,
        text::count,
    },
    store::ledger::{Ledger, Pushed, Spool},
};

/// Deliver the events and objects of spools to the ledger
///
/// Each event arrives once, however often this is repeated. A spool is never changed: remove it once it is delivered
/// and its job has ended.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog run --spool spools/$SLURM_JOB_ID
  stagelog push spools/*")]
pub struct PushArgs {
    /// The spools [default: that of --spool]
    #[arg(value_name = "SPOOL")]
    spools: Vec<PathBuf>,
    /// As an admin, keep a spool that the ledger refuses as evidence, which satisfies no rule
    #[arg(long)]
    adopt: bool,
}

/// What `stagelog push` has done with each spool.
#[derive(Serialize, JsonSchema)]
pub struct PushOutput {
    /// Whether every spool was delivered with all its objects, or adopted.
    ok: bool,
    /// The spools, in the order in which they were named.
    spools: Vec<PushOutputSpool>,
}

/// What became of one spool.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum PushOutputSpool {
    /// The ledger has all events of the spool.
    Delivered {
        /// How many objects its events refer to that neither the spool nor the ledger has.
        absent_objects: usize,
        /// How many of its events the ledger did not have before.
        appended: u64,
        /// How many events the spool holds.
        events: usize,
        /// How many of its objects the ledger did not have before.
        new_objects: usize,
        /// The spool's folder, as it was named.
        path: String,
    },
    /// The ledger refuses the spool, and has kept it as evidence.
    Adopted {
        /// The index of the event that holds the evidence.
        adopted: u64,
        /// The spool's folder, as it was named.
        path: String,
    },
    /// The spool was neither delivered nor adopted.
    Failed {
        /// What went wrong.
        error: String,
        /// The spool's folder, as it was named.
        path: String,
    },
}

#[derive(Debug, thiserror::Error)]
enum PushCommandError {
    #[error("there is no spool to push")]
    NoSpool,
    #[error("the spool lacks {}", count(*objects, "object"))]
    ObjectsAbsent { objects: usize },
}

impl Fact for PushCommandError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSpool => ErrorKind::BadInput,
            Self::ObjectsAbsent { .. } => ErrorKind::Unavailable,
        }
    }
}

impl Hint for PushCommandError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoSpool => "name one, or set STAGELOG_SPOOL",
            Self::ObjectsAbsent { .. } => "if it was copied in part, complete it and push again",
        };
        Some(hint.into())
    }
}

impl PushArgs {
    /// `default` is the spool that `--spool` or its variable names.
    pub fn execute(mut self, common: &CommonOptions, default: Option<PathBuf>) -> Result<Exit> {
        if self.spools.is_empty() {
            self.spools.push(default.ok_or(PushCommandError::NoSpool)?);
        }
        // A mistyped name is found before anything is delivered.
        let spools = self.spools.iter().map(|folder| Spool::open(folder)).collect::<Result<Vec<_>>>()?;
        let ledger = common.open()?;

        let mut exit = Exit::Success;
        let mut outputs = Vec::new();
        for (spool, folder) in spools.iter().zip(&self.spools) {
            let path = folder.to_string_lossy().into_owned();
            let output = match self.deliver(&ledger, spool, &path, common) {
                Ok(output) => output,
                // One job's spool does not hold up the others.
                Err(error) => {
                    notice::error(&error);
                    exit = exit.max(error.kind().into());
                    PushOutputSpool::Failed { error: error.to_string(), path }
                }
            };
            if let PushOutputSpool::Delivered { absent_objects: 1.., .. } = output {
                exit = exit.max(Exit::Unavailable);
            }
            if !common.json {
                print(&output);
            }
            outputs.push(output);
        }
        if common.json {
            terminal::json(&PushOutput { ok: exit == Exit::Success, spools: outputs });
        }
        Ok(exit)
    }

    /// Pushes or adopts one spool, which the user named as `path`.
    fn deliver(
        &self,
        ledger: &Ledger,
        spool: &Spool,
        path: &str,
        common: &CommonOptions,
    ) -> Result<PushOutputSpool> {
        let _activity = Activity::start(path);
        let path = path.to_owned();
        if self.adopt {
            let adopted = ledger.adopt(spool, &common.writer_as(ledger, &[Role::Admin])?)?;
            return Ok(PushOutputSpool::Adopted { adopted, path });
        }
        let Pushed { events, appended, new_objects, absent_objects } =
            ledger.push(spool, || common.writer_as(ledger, Role::ALL))?;
        if absent_objects > 0 {
            notice::error(&PushCommandError::ObjectsAbsent { objects: absent_objects }.into());
        }
        Ok(PushOutputSpool::Delivered { absent_objects, appended, events, new_objects, path })
    }
}

fn print(output: &PushOutputSpool) {
    match output {
        PushOutputSpool::Delivered { appended, events, new_objects, path, .. } => {
            terminal::line(format_args!(
                "{path}: delivered {} ({appended} new) and {}",
                count(*events, "event"),
                count(*new_objects, "new object")
            ))
        }
        PushOutputSpool::Adopted { adopted, path } => {
            terminal::line(format_args!("{path}: kept as evidence in event {adopted}"));
        }
        // Its error is on stderr.
        PushOutputSpool::Failed { .. } => {}
    }
}
