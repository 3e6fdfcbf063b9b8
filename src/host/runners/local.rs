//! Runs a command as a child of this process.

use std::{
    collections::BTreeMap,
    io,
    path::Path,
    process::{Command, Stdio},
    sync::{OnceLock, mpsc},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};

use super::{Echo, Launch, Logs, namespace::Entry, streams};
use crate::base::{
    error::{Doing as _, Result},
    os::{process, process::Reaped, signals::Forwarding},
};

/// How long a command has to end by itself, once its time is up.
const GRACE: Duration = Duration::from_secs(5);

pub struct Invocation<'a> {
    pub argv: &'a [String],
    pub folder: &'a Path,
    /// Set or removed, on top of the launch's environment.
    pub variables: &'a BTreeMap<String, Option<String>>,
    pub timeout: Option<Duration>,
    pub launch: &'a Launch,
    pub echo: Echo<'a>,
    /// Where logs are kept until they are stored.
    pub scratch: &'a Path,
}

pub enum Ending {
    /// It could not be started.
    Unstarted(io::Error),
    Ended(Reaped),
    TimedOut(Reaped),
}

pub fn run(invocation: &Invocation<'_>, logs: &mut Logs) -> Result<Ending> {
    let Invocation { launch, echo, scratch, .. } = *invocation;
    let entry = Entry::if_needed(launch)?;
    let mut child = match command(invocation, entry.as_ref()).spawn() {
        Ok(child) => child,
        Err(error) => return Ok(Ending::Unstarted(error)),
    };
    let pid = Pid::from_child(&child);
    let forwarding = Forwarding::to(pid);
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");

    let ended = OnceLock::new();
    let (drained, timed_out) = std::thread::scope(|scope| {
        let stdout =
            scope.spawn(|| streams::drain(stdout, io::stdout(), echo, (&mut logs.stdout, scratch), &ended));
        let stderr =
            scope.spawn(|| streams::drain(stderr, io::stderr(), echo, (&mut logs.stderr, scratch), &ended));
        let (running, end) = mpsc::channel::<()>();
        let timer = invocation.timeout.map(|timeout| scope.spawn(move || enforce(timeout, pid, &end)));

        let waited = process::wait_unreaped(&child).doing("wait for", &invocation.argv[0]);
        ended.get_or_init(Instant::now);
        drop(running);
        let drained = [stdout, stderr]
            .into_iter()
            .try_for_each(|thread| thread.join().expect("draining does not panic"));
        (waited.and(drained), timer.is_some_and(|timer| timer.join().expect("the timer does not panic")))
    });
    drop(forwarding);
    let reaped = process::reap(child).doing("wait for", &invocation.argv[0])?;
    drained?;
    Ok(match entry.and_then(Entry::failure) {
        Some(error) => Ending::Unstarted(error),
        None if timed_out => Ending::TimedOut(reaped),
        None => Ending::Ended(reaped),
    })
}

fn command(invocation: &Invocation<'_>, entry: Option<&Entry>) -> Command {
    let launch = invocation.launch;
    let mut argv = invocation.argv.iter().map(|word| launch.rewritten(word));
    let mut command = entry.map_or_else(|| Command::new(argv.next().unwrap_or_default()), Entry::command);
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
    let stdin = if matches!(invocation.echo, Echo::Streams) { Stdio::inherit() } else { Stdio::null() };
    command.env("PWD", invocation.folder).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
    process::die_with_us(&mut command);
    command
}

/// Ends the command and its descendants unless `end` hangs up in time. Returns whether it had to.
fn enforce(timeout: Duration, pid: Pid, end: &mpsc::Receiver<()>) -> bool {
    if end.recv_timeout(timeout) != Err(mpsc::RecvTimeoutError::Timeout) {
        return false;
    }
    let asked = process::tree(pid);
    process::signal_all(&asked, Signal::TERM);
    let _ = end.recv_timeout(GRACE);
    // A child that outlives its parent has left the tree, so the earlier list is needed too.
    process::signal_all(&[asked, process::tree(pid)].concat(), Signal::KILL);
    true
}
