//! Finds the files that a command and its children open.
//!
//! A seccomp filter stops the command at each system call that takes a path, and at no other. A tracer, which
//! is a process of its own, notes the path and lets it go on. The command keeps its id, parent and signals.

mod calls;
mod ptrace;
mod tracer;

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead as _, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
    sync::LazyLock,
};

use rustix::process::PTracer;
use serde::{Deserialize, Serialize};

pub use tracer::serve;

use super::{Launch, namespace};
use crate::base::{
    error::{Doing as _, Error, Result},
    os::{files, files::Stamp, process},
};

const LOG: &str = "log";

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// Each is a path of the project.
    pub roots: Vec<PathBuf>,
    /// Gets the log, and copies of files that are changed after they were read.
    pub folder: PathBuf,
}

/// What a command did with one path.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Use {
    /// What stood there when it was first touched.
    pub before: Option<Stamp>,
    pub was_folder: bool,
    /// It was opened, or as a folder listed, before any write.
    pub read: bool,
    /// It was opened for writing, made, or removed.
    pub touched: bool,
    /// What stood there is gone.
    pub replaced: bool,
    /// What was read, if that may have changed since.
    pub copy: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
enum Note {
    /// The path is from the project's folder, or else absolute. A later note replaces an earlier one.
    Used(String, Use),
    Blind(String),
}

#[derive(Default)]
pub struct Traced {
    pub uses: BTreeMap<String, Use>,
    /// What the trace could not see.
    pub blind: Vec<String>,
}

impl Plan {
    pub fn read(&self) -> Result<Traced> {
        let (path, mut traced) = (self.folder.join(LOG), Traced::default());
        let log = fs::read(&path).doing("read", &path)?;
        // A child that is still running may be adding a line.
        for note in serde_json::Deserializer::from_slice(&log).into_iter().map_while(Result::ok) {
            match note {
                Note::Used(path, used) => drop(traced.uses.insert(path, used)),
                Note::Blind(what) => traced.blind.push(what),
            }
        }
        Ok(traced)
    }
}

/// Fails where this host lets no process trace another.
pub fn check_allowed() -> Result<()> {
    static REFUSAL: LazyLock<Result<Option<String>>> = LazyLock::new(|| {
        let folder = files::temporary_in(&std::env::temp_dir())?;
        let trace = Some(Plan { roots: Vec::new(), folder: folder.path().to_owned() });
        Ok(namespace::refusal(&Launch { trace, ..Launch::default() }))
    });
    REFUSAL.clone()?.map_or(Ok(()), |reason| {
        Err(Error::unavailable(format!("tracing is not allowed here: {reason}"))
            .old_hint("it needs Linux 5.3, ptrace, and no debugger around stagelog; or declare the files with --in and --out"))
    })
}

/// Puts this process, and all that it will start, under a new tracer.
pub(super) fn submit(plan: &Plan) -> Result<()> {
    // Where Yama is at work, only an ancestor may trace unless it is told otherwise.
    let _ = rustix::process::set_ptracer(PTracer::Any);
    let mut command = Command::new(process::OWN_EXECUTABLE);
    command.args(["internal", "trace", &std::process::id().to_string()]).arg(&plan.folder).args(&plan.roots);
    let mut starter = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .doing("start", "the tracer")?;
    let mut answer = String::new();
    BufReader::new(starter.stdout.take().expect("it is piped"))
        .read_line(&mut answer)
        .doing("hear", "the tracer")?;
    starter.wait().doing("wait for", "the tracer")?;
    let _ = rustix::process::set_ptracer(PTracer::None);
    match answer.trim_end() {
        tracer::READY => ptrace::stop_at(&calls::numbers()).doing("install", "a seccomp filter"),
        "" => Err(Error::unavailable("the tracer ended at once")),
        refusal => Err(Error::unavailable(refusal)),
    }
}
