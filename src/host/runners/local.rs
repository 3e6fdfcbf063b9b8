//! Runs a command on this host, under a keeper, until all of it has ended.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io::{self, Write as _},
    os::{
        fd::{AsRawFd as _, BorrowedFd},
        unix::net::UnixStream,
    },
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::OnceLock,
    time::Duration,
};

use rustix::process::Pid;

pub use super::tree::{IDLE_SECONDS, StragglerPolicy, StragglerTrouble, WATCHED_SCRIPT_START};
use super::{
    Echo, Launch, Logs, OutputStream,
    keeper::KeeperOrder,
    namespace::EnterCall,
    streams::PipeDrain,
    tree::{ProcessTree, TreeEnding},
};
use crate::base::{
    error::{Doing as _, ErrorKind, Fact, Result},
    os::{files::ListingRequest, process, process::Reaped},
};

/// One run of a command.
pub struct Invocation<'a> {
    pub argv: &'a [String],
    pub folder: &'a Path,
    /// Variables to set, or with `None` to remove, on top of the launch's environment.
    pub variables: &'a BTreeMap<String, Option<String>>,
    /// How long the command and all its descendants may take.
    pub timeout: Option<Duration>,
    pub launch: &'a Launch,
    pub echo: Echo<'a>,
    /// Where logs are kept until they are stored.
    pub scratch: &'a Path,
    pub stragglers: StragglerPolicy,
    /// A descriptor that stays open until the last process has ended, even if stagelog is killed.
    pub reservation: Option<BorrowedFd<'a>>,
    /// Places that are listed when the last process has ended, even if stagelog is killed.
    pub listing: Option<&'a ListingRequest>,
}

/// How a run of a command came to its end.
pub enum Ending {
    /// The command could not be started.
    Unstarted(io::Error),
    Ended(Reaped, Vec<StragglerTrouble>),
    TimedOut(Reaped),
}

#[derive(Debug, thiserror::Error)]
#[error("the process that watches over the command was lost, with {status}")]
pub struct KeeperLost {
    status: ExitStatus,
}

impl Fact for KeeperLost {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// Runs a command and all that it starts to their end, and adds what they print to `logs`.
pub fn run(invocation: &Invocation<'_>, logs: &mut Logs) -> Result<Ending> {
    let enter = EnterCall::if_needed(invocation.launch)?;
    let (mut keeper, channel) =
        start_keeper(invocation, enter.as_ref()).doing("start", "the command's keeper")?;
    let tree = ProcessTree::below(Pid::from_child(&keeper), channel, invocation.timeout);
    let followed = follow(&mut keeper, tree, invocation, logs);
    // The keeper has reaped the whole tree, so its usage is that of them all.
    let reaped = process::reap(keeper).doing("wait for", &invocation.argv[0])?;

    match followed? {
        TreeEnding::Unstarted(error) => Ok(Ending::Unstarted(error)),
        TreeEnding::Ended { status, timed_out, troubles } if reaped.status.success() => {
            if let Some(error) = enter.and_then(EnterCall::failure) {
                return Ok(Ending::Unstarted(error));
            }
            let reaped = Reaped { status, ..reaped };
            Ok(if timed_out { Ending::TimedOut(reaped) } else { Ending::Ended(reaped, troubles) })
        }
        // Without its keeper, nobody knows whether the whole tree has ended.
        TreeEnding::Ended { .. } | TreeEnding::Unknown => Err(KeeperLost { status: reaped.status }.into()),
    }
}

/// Reads the output of the tree until that has ended.
fn follow(
    keeper: &mut Child,
    tree: ProcessTree,
    invocation: &Invocation<'_>,
    logs: &mut Logs,
) -> Result<TreeEnding> {
    let stdout = keeper.stdout.take().expect("it is piped");
    let stderr = keeper.stderr.take().expect("it is piped");
    let ended = OnceLock::new();
    let pipes = PipeDrain { echo: invocation.echo, scratch: invocation.scratch, ended: &ended };

    std::thread::scope(|scope| {
        let stdout_reader = scope.spawn(|| pipes.drain(stdout, OutputStream::Stdout, &mut logs.stdout));
        let stderr_reader = scope.spawn(|| pipes.drain(stderr, OutputStream::Stderr, &mut logs.stderr));
        let ending = tree.follow(invocation.stragglers);
        ended.get_or_init(|| ());
        stdout_reader.join().expect("draining does not panic")?;
        stderr_reader.join().expect("draining does not panic")?;
        Ok(ending)
    })
}

/// Starts a keeper with the command's streams, and sends it its order.
fn start_keeper(invocation: &Invocation<'_>, enter: Option<&EnterCall>) -> io::Result<(Child, UnixStream)> {
    let order = KeeperOrder {
        argv: whole_argv(invocation, enter),
        folder: invocation.folder.into(),
        variables: whole_environment(invocation),
        is_worker: invocation.argv[0] == process::OWN_EXECUTABLE,
        reservation: invocation.reservation.map(|descriptor| descriptor.as_raw_fd()),
        listing: invocation.listing.cloned(),
    };
    let line = serde_json::to_string(&order)? + "\n";

    let (mut channel, keepers_end) = UnixStream::pair()?;
    let mut command = Command::new(process::OWN_EXECUTABLE);
    command.args(["internal", "keep", &keepers_end.as_raw_fd().to_string()]);
    process::hand_down(&mut command, keepers_end.as_raw_fd());
    if let Some(reservation) = order.reservation {
        process::hand_down(&mut command, reservation);
    }
    let stdin = match invocation.echo {
        Echo::Streams(_) => Stdio::inherit(),
        Echo::Lines(_) => Stdio::null(),
    };
    let keeper = command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    drop(keepers_end);
    // A keeper that does not take its order has died, which the caller learns from the channel.
    let _ = channel.write_all(line.as_bytes());
    Ok((keeper, channel))
}

/// Returns the command's words, after those of the process that sets up its launch, if it needs one.
fn whole_argv(invocation: &Invocation<'_>, enter: Option<&EnterCall>) -> Vec<OsString> {
    let mut argv = Vec::new();
    if let Some(enter) = enter {
        let command = enter.command();
        argv.push(command.get_program().to_owned());
        argv.extend(command.get_args().map(OsString::from));
    }
    argv.extend(invocation.argv.iter().map(|word| invocation.launch.rewritten(word).into()));
    argv
}

fn whole_environment(invocation: &Invocation<'_>) -> Vec<(OsString, OsString)> {
    let launch = invocation.launch;
    let mut variables: BTreeMap<OsString, OsString> = match &launch.variables {
        Some(variables) => variables.iter().cloned().collect(),
        None => std::env::vars_os().collect(),
    };
    for (name, value) in invocation.variables {
        match value {
            Some(value) => variables.insert(name.into(), launch.rewritten(value).into()),
            None => variables.remove(&OsString::from(name)),
        };
    }
    if let Some(channel) = &launch.channel {
        let python_path = variables.get(&OsString::from("PYTHONPATH")).cloned();
        variables.extend(channel.variables(python_path.as_deref()));
    }
    variables.insert("PWD".into(), invocation.folder.into());
    variables.into_iter().collect()
}
