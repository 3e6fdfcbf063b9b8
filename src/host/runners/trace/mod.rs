//! Finds the files that a command and its children open, and whom they call.
//!
//! A seccomp filter stops the command at each system call that takes a path or an address, and at no other. A tracer,
//! which is a process of its own, notes that and lets it go on. The command keeps its id, parent and signals.

mod calls;
mod contacts;
mod operands;
mod tracer;

use std::{collections::BTreeMap, fs, path::PathBuf, sync::LazyLock};

use serde::{Deserialize, Serialize};

pub use tracer::serve;

use super::{Launch, attach, namespace, ptrace::WatchedCall};
use crate::base::{
    error::{Doing as _, Error, ErrorKind, Fact, Result},
    os::{files, files::Stamp},
};

/// The name of the tracer's log in its folder. The log is a series of [`TraceNote`]s in JSON.
const LOG: &str = "log";

/// What the tracer is told.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// The paths by which the command may reach the project's folder.
    pub roots: Vec<PathBuf>,
    /// Gets the log, and copies of files that are changed after they were read.
    pub folder: PathBuf,
}

/// What a command did with one path.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Use {
    /// What stood at the path when the command first named it.
    pub before: Option<Stamp>,
    pub was_folder: bool,
    /// The file was opened, or as a folder listed, before any write.
    pub read: bool,
    /// The command saw that the file was there, before any write.
    pub looked: bool,
    /// The file was opened for writing, made, or removed.
    pub touched: bool,
    /// What stood at the path is gone.
    pub replaced: bool,
    /// A copy of what was read, if the file may have changed since.
    pub copy: Option<PathBuf>,
}

/// An address that the command called, and at which it does not wait itself.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Contact {
    pub name: String,
    /// It is an address on a network, and not a Unix socket.
    pub is_on_network: bool,
    /// This is false if it is on this host, and nobody waited there.
    pub may_answer: bool,
}

/// The blind spot of a command that tries to trace a process itself. That fails, since a process has only one tracer.
pub const OWN_TRACER: &str = "a program that traces others, as a debugger does";

#[derive(Serialize, Deserialize)]
enum TraceNote {
    Called(Contact),
    /// The path is from the project's folder, or else absolute. A later note replaces an earlier one.
    Used(String, Use),
    /// Describes something that the tracer cannot see.
    Blind(String),
}

/// All that a trace found.
#[derive(Default)]
pub struct Traced {
    /// What was done with each path. A path is from the project's folder, or else absolute.
    pub uses: BTreeMap<String, Use>,
    /// Whom the command called.
    pub contacts: Vec<Contact>,
    /// What the trace could not see.
    pub blind: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum TracerError {
    #[error("tracing is not allowed here: {cause}")]
    NotAllowed { cause: Error },
    #[error("the tracer ended at once")]
    EndedAtOnce,
    /// The tracer's process could not attach, and has sent this line in place of its greeting.
    #[error("{answer}")]
    Refused { answer: String },
}

impl Fact for TracerError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

impl Plan {
    /// Reads what the tracer has noted so far.
    pub fn read(&self) -> Result<Traced> {
        let path = self.folder.join(LOG);
        let log = fs::read(&path).doing("read", &path)?;
        let mut traced = Traced::default();
        for note in serde_json::Deserializer::from_slice(&log).into_iter() {
            match note {
                Ok(TraceNote::Used(path, used)) => {
                    traced.uses.insert(path, used);
                }
                Ok(TraceNote::Called(contact)) => traced.contacts.push(contact),
                Ok(TraceNote::Blind(what)) => traced.blind.push(what),
                // A child of the command may still be running, and the tracer may be in the middle of a note.
                Err(_) => break,
            }
        }
        Ok(traced)
    }
}

/// Fails where this host lets no process trace another. The host is tried only once.
pub fn check_allowed() -> Result<()> {
    static VERDICT: LazyLock<Result<()>> = LazyLock::new(try_tracing);
    VERDICT.clone()
}

fn try_tracing() -> Result<()> {
    let folder = files::temporary_in(&std::env::temp_dir())?;
    let plan = Plan { roots: Vec::new(), folder: folder.path().to_owned() };
    let launch = Launch { trace: Some(plan), ..Launch::default() };
    namespace::try_launch(&launch).map_err(|cause| TracerError::NotAllowed { cause }.into())
}

/// Puts this process, and all that it will start, under a new tracer.
pub(super) fn trace_this_process(plan: &Plan) -> Result<()> {
    let mut paths = vec![plan.folder.as_path()];
    paths.extend(plan.roots.iter().map(PathBuf::as_path));
    let mut watched: Vec<_> = calls::numbers().into_iter().map(WatchedCall::always).collect();
    watched.extend(contacts::WATCHED);
    attach::start_tracer("trace", &paths, &watched)
}
