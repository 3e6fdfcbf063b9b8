//! Puts a process under a tracer, which is a stagelog process of its own. The process keeps its id, parent and
//! signals.

use std::{
    io::{BufRead as _, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use libc::pid_t;
use rustix::process::PTracer;

use super::{
    ptrace::{self, WatchedCall},
    trace::TracerError,
};
use crate::base::{
    error::{Doing as _, Result},
    os::{process, signals},
};

/// The line with which a tracer says that it has attached.
const READY: &str = "ready";

/// The side of the traced process: starts `stagelog internal SUBCOMMAND PID PATHS…`, and from then on stops for it at
/// each of the `watched` calls. So does all that this process will start.
pub fn start_tracer(subcommand: &str, paths: &[&Path], watched: &[WatchedCall]) -> Result<()> {
    // Where Yama is at work, only an ancestor may trace a process, unless that process says otherwise.
    let _ = rustix::process::set_ptracer(PTracer::Any);
    let answer = first_line_of_tracer(subcommand, paths)?;
    let _ = rustix::process::set_ptracer(PTracer::None);
    match answer.trim_end() {
        READY => ptrace::stop_at(watched).doing("install", "a seccomp filter"),
        "" => Err(TracerError::EndedAtOnce.into()),
        answer => Err(TracerError::Refused { answer: answer.to_owned() }.into()),
    }
}

fn first_line_of_tracer(subcommand: &str, paths: &[&Path]) -> Result<String> {
    let mut starter = Command::new(process::OWN_EXECUTABLE)
        .args(["internal", subcommand, &std::process::id().to_string()])
        .args(paths)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .doing("start", "the tracer")?;
    let stdout = starter.stdout.take().expect("it is piped");
    let mut answer = String::new();
    BufReader::new(stdout).read_line(&mut answer).doing("hear", "the tracer")?;
    // The tracer has gone on in a detached process. This one has ended, and the command must not inherit it.
    starter.wait().doing("wait for", "the tracer")?;
    Ok(answer)
}

/// The tracer's side: goes on in a detached process, calls `prepare` there, and attaches to `pid`. It calls `answer`
/// once, with the line that tells the traced process whether all that worked.
pub fn seize<T>(pid: pid_t, prepare: impl FnOnce() -> Result<T>, answer: impl Fn(&str)) -> Result<T> {
    let seized = detach_and_seize(pid, prepare);
    match &seized {
        Ok(_) => answer(READY),
        Err(error) => answer(&error.to_string()),
    }
    seized
}

fn detach_and_seize<T>(pid: pid_t, prepare: impl FnOnce() -> Result<T>) -> Result<T> {
    ptrace::detach().doing("detach", "the tracer")?;
    // The command dies with its tracer, so a signal that is sent to the stage's whole tree must not end the tracer.
    signals::outlast()?;
    let prepared = prepare()?;
    ptrace::seize(pid).doing("trace", "the command")?;
    Ok(prepared)
}
