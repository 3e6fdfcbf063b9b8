//! The keeper: a second stagelog process that stands between stagelog and a command.
//!
//! A process whose parent ends becomes the keeper's child, so no descendant of the command can leave the keeper's
//! tree, not even a daemon. The keeper ends when the last of them has.
//!
//! Invariant: if stagelog dies, the keeper kills the whole tree, and holds the stage's reservation until that is
//! done. So nothing of a killed run can write into the next one.
//!
//! Checked by `nothing_survives_a_kill` in `tests/cli/processes.rs`.

use std::{
    ffi::OsString,
    io::{self, BufRead as _, BufReader, Write as _},
    os::{fd::RawFd, unix::net::UnixStream},
    process::Command,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::base::{
    error::{Doing as _, Result},
    os::{files, files::ListingRequest, process, signals},
};

/// How long a worker of a killed stagelog has to remove its container.
const WORKER_GRACE: Duration = Duration::from_secs(30);

/// A process may start another just as it is killed, so the tree is looked at again after this long.
const KILL_PAUSE: Duration = Duration::from_millis(20);

/// What the keeper is to run. It comes over the channel, so the keeper has neither the command's variables nor its
/// words. A `pkill -f` that is meant for the command therefore spares the keeper.
#[derive(Serialize, Deserialize)]
pub(super) struct KeeperOrder {
    pub argv: Vec<OsString>,
    pub folder: OsString,
    /// The command's whole environment.
    pub variables: Vec<(OsString, OsString)>,
    /// The command is a worker, which must get the chance to clean up.
    pub is_worker: bool,
    /// The descriptor that holds the stage's reservation.
    pub reservation: Option<RawFd>,
    /// What to list once the tree has ended.
    pub listing: Option<ListingRequest>,
}

/// What the keeper tells stagelog. Each status is as `wait` gives it.
#[derive(Serialize, Deserialize)]
pub(super) enum KeeperNews {
    /// The command could not be started. `number` is the system's error number, if there is one.
    Unstarted {
        number: Option<i32>,
        message: String,
    },
    Started {
        pid: i32,
    },
    CommandEnded {
        status: i32,
    },
    /// A process that had lost its parent has ended.
    OrphanEnded {
        pid: i32,
        status: i32,
    },
}

/// What the keeper's threads tell its main thread.
enum KeeperEvent {
    Reaped {
        pid: Pid,
        status: i32,
    },
    TreeEnded,
    /// stagelog has sent a line, which means that the rest of the tree may live on.
    Released,
    /// The channel was closed, so stagelog is dead.
    Abandoned,
}

/// The keeper's side: runs the command that comes over `channel`, and returns when its whole tree has ended.
pub fn serve(channel: RawFd) -> Result<()> {
    signals::outlast()?;
    let channel = UnixStream::from(process::take_over(channel).doing("open", "the keeper's channel")?);
    let mut incoming = BufReader::new(channel.try_clone().doing("open", "the keeper's channel")?);
    let mut line = String::new();
    incoming.read_line(&mut line).doing("read", "the keeper's order")?;
    // An order that is cut short comes from a stagelog that is dead, and there is nobody to tell.
    let Ok(order) = serde_json::from_str::<KeeperOrder>(&line) else { return Ok(()) };
    let _reservation =
        order.reservation.map(process::take_over).transpose().doing("hold", "the reservation")?;

    if let Some(listing) = &order.listing {
        // The listing from before the command would pass its work off as someone else's, if this process is killed too.
        files::remove(&listing.file);
    }
    let command = match start(&order) {
        Ok(command) => command,
        Err(error) => {
            tell(
                &channel,
                &KeeperNews::Unstarted { number: error.raw_os_error(), message: error.to_string() },
            );
            return Ok(());
        }
    };
    // The command stays in stagelog's process group, for the sake of the terminal. The keeper leaves it, so that it
    // survives a kill of the whole group, and can end the processes that have left the group too.
    let _ = rustix::process::setpgid(None, None);
    tell(&channel, &KeeperNews::Started { pid: command.as_raw_pid() });

    let events = listen(incoming);
    for event in &events {
        match event {
            KeeperEvent::Reaped { pid, status } if pid == command => {
                tell(&channel, &KeeperNews::CommandEnded { status });
            }
            KeeperEvent::Reaped { pid, status } => {
                tell(&channel, &KeeperNews::OrphanEnded { pid: pid.as_raw_pid(), status });
            }
            KeeperEvent::TreeEnded | KeeperEvent::Released => break,
            KeeperEvent::Abandoned => {
                end_tree(&events, order.is_worker);
                break;
            }
        }
    }
    if let Some(listing) = &order.listing {
        // The listing only helps a later run to resume. A disk that is too full for it is reported elsewhere.
        let _ = listing.carry_out();
    }
    Ok(())
}

fn start(order: &KeeperOrder) -> io::Result<Pid> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut command = Command::new(&order.argv[0]);
    command.args(&order.argv[1..]).current_dir(&order.folder);
    command.env_clear().envs(order.variables.iter().cloned());
    process::die_with_us(&mut command);
    Ok(Pid::from_child(&command.spawn()?))
}

fn tell(mut channel: &UnixStream, news: &KeeperNews) {
    let line = serde_json::to_string(news).expect("news is plain JSON") + "\n";
    // If stagelog is dead, the thread that reads the channel says so.
    let _ = channel.write_all(line.as_bytes());
}

/// Starts one thread that reaps the tree, and one that waits for a word from stagelog.
fn listen(mut incoming: BufReader<UnixStream>) -> Receiver<KeeperEvent> {
    let (sender, events) = mpsc::channel();
    let reaper = sender.clone();
    thread::spawn(move || reap_all(&reaper));
    thread::spawn(move || {
        let event = match incoming.read_line(&mut String::new()) {
            Ok(1..) => KeeperEvent::Released,
            Ok(0) | Err(_) => KeeperEvent::Abandoned,
        };
        let _ = sender.send(event);
    });
    events
}

fn reap_all(events: &Sender<KeeperEvent>) {
    // The wait fails once there is no child left.
    while let Ok(Some((pid, status))) =
        rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))
    {
        let _ = events.send(KeeperEvent::Reaped { pid, status: status.as_raw() });
    }
    let _ = events.send(KeeperEvent::TreeEnded);
}

/// Kills the tree of a stagelog that is dead, and waits until nothing of it is left.
fn end_tree(events: &Receiver<KeeperEvent>, is_worker: bool) {
    let signal_tree = |signal| process::signal_all(&process::descendants(rustix::process::getpid()), signal);
    if is_worker {
        signal_tree(Signal::TERM);
        if has_ended_within(events, WORKER_GRACE) {
            return;
        }
    }
    // A process in a driver's call may take long to die, so the pauses grow.
    let mut pause = KILL_PAUSE;
    loop {
        signal_tree(Signal::KILL);
        if has_ended_within(events, pause) {
            return;
        }
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

fn has_ended_within(events: &Receiver<KeeperEvent>, time: Duration) -> bool {
    let deadline = Instant::now() + time;
    loop {
        match events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(KeeperEvent::TreeEnded) | Err(RecvTimeoutError::Disconnected) => return true,
            Err(RecvTimeoutError::Timeout) => return false,
            Ok(_) => {}
        }
    }
}
