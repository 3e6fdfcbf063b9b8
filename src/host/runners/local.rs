//! Runs a command as a child of this process.

use std::{
    collections::BTreeMap,
    io,
    path::Path,
    process::{Child, Command, Stdio},
    sync::{OnceLock, mpsc},
    time::Duration,
};

use rustix::process::{Pid, Signal};

use super::{Echo, Launch, Logs, OutputStream, namespace::EnterCall, streams::PipeDrain};
use crate::base::{
    error::{Doing as _, Result},
    os::{process, process::Reaped, signals::Forwarding},
};

/// How long a command has to end by itself, once its time is up.
const GRACE: Duration = Duration::from_secs(5);

/// One run of a command.
pub struct Invocation<'a> {
    pub argv: &'a [String],
    pub folder: &'a Path,
    /// Variables to set, or with `None` to remove, on top of the launch's environment.
    pub variables: &'a BTreeMap<String, Option<String>>,
    pub timeout: Option<Duration>,
    pub launch: &'a Launch,
    pub echo: Echo<'a>,
    /// Where logs are kept until they are stored.
    pub scratch: &'a Path,
}

/// How a run of a command came to its end.
pub enum Ending {
    /// The command could not be started.
    Unstarted(io::Error),
    Ended(Reaped),
    TimedOut(Reaped),
}

/// Runs a command to its end, and adds what it prints to `logs`.
pub fn run(invocation: &Invocation<'_>, logs: &mut Logs) -> Result<Ending> {
    let enter = EnterCall::if_needed(invocation.launch)?;
    let mut child = match command(invocation, enter.as_ref()).spawn() {
        Ok(child) => child,
        Err(error) => return Ok(Ending::Unstarted(error)),
    };
    let forwarding = Forwarding::to(Pid::from_child(&child));
    let supervised = supervise(&mut child, invocation, logs);
    // Once the child is reaped, another process may get its id, and must not get its signals.
    drop(forwarding);
    let reaped = process::reap(child).doing("wait for", &invocation.argv[0])?;
    let timed_out = supervised?;

    if let Some(error) = enter.and_then(EnterCall::failure) {
        return Ok(Ending::Unstarted(error));
    }
    Ok(if timed_out { Ending::TimedOut(reaped) } else { Ending::Ended(reaped) })
}

/// Reads the child's output and keeps it to its timeout, until it has ended. Returns whether it timed out.
fn supervise(child: &mut Child, invocation: &Invocation<'_>, logs: &mut Logs) -> Result<bool> {
    let pid = Pid::from_child(child);
    let stdout = child.stdout.take().expect("it is piped");
    let stderr = child.stderr.take().expect("it is piped");
    let ended = OnceLock::new();
    let pipes = PipeDrain { echo: invocation.echo, scratch: invocation.scratch, ended: &ended };

    std::thread::scope(|scope| {
        let stdout_reader = scope.spawn(|| pipes.drain(stdout, OutputStream::Stdout, &mut logs.stdout));
        let stderr_reader = scope.spawn(|| pipes.drain(stderr, OutputStream::Stderr, &mut logs.stderr));
        // Nothing is sent on this channel. Dropping `running` is what tells the timer that the command has ended.
        let (running, end) = mpsc::channel::<()>();
        let timer =
            invocation.timeout.map(|timeout| scope.spawn(move || enforce_timeout(timeout, pid, &end)));

        let waited = process::wait_unreaped(child).doing("wait for", &invocation.argv[0]);
        ended.get_or_init(|| ());
        drop(running);

        waited?;
        stdout_reader.join().expect("draining does not panic")?;
        stderr_reader.join().expect("draining does not panic")?;
        match timer {
            Some(timer) => Ok(timer.join().expect("the timer does not panic")),
            None => Ok(false),
        }
    })
}

fn command(invocation: &Invocation<'_>, enter: Option<&EnterCall>) -> Command {
    let launch = invocation.launch;
    let mut argv = invocation.argv.iter().map(|word| launch.rewritten(word));
    let mut command = match enter {
        Some(enter) => enter.command(),
        None => Command::new(argv.next().unwrap_or_default()),
    };
    command.args(argv).current_dir(invocation.folder);

    if let Some(variables) = &launch.variables {
        command.env_clear().envs(variables.iter().cloned());
    }
    for (name, value) in invocation.variables {
        match value {
            Some(value) => command.env(name, launch.rewritten(value)),
            None => command.env_remove(name),
        };
    }
    command.env("PWD", invocation.folder);

    let stdin = match invocation.echo {
        Echo::Streams(_) => Stdio::inherit(),
        Echo::Lines(_) => Stdio::null(),
    };
    command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
    process::die_with_us(&mut command);
    command
}

/// Ends the command and its descendants unless `end` hangs up in time. Returns whether it had to.
fn enforce_timeout(timeout: Duration, pid: Pid, end: &mpsc::Receiver<()>) -> bool {
    if end.recv_timeout(timeout) != Err(mpsc::RecvTimeoutError::Timeout) {
        return false;
    }
    let mut processes = process::tree(pid);
    process::signal_all(&processes, Signal::TERM);
    let _ = end.recv_timeout(GRACE);
    // A child that outlives its parent has left the tree, so the earlier list is kept too.
    processes.extend(process::tree(pid));
    process::signal_all(&processes, Signal::KILL);
    true
}
