//! stagelog's side of a keeper: follows a command and all its descendants until the last of them has ended.

use std::{
    collections::{HashMap, HashSet},
    io::{self, BufRead as _, BufReader, Write as _},
    os::unix::{net::UnixStream, process::ExitStatusExt as _},
    process::ExitStatus,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};

use super::keeper::KeeperNews;
use crate::base::{
    notice,
    os::{process, signals, signals::Forwarding, sockets},
    text,
};

/// The processes that outlive a command are looked at this often. Waits are counted in such looks and not by the
/// clock, so that time in which stagelog was suspended does not count.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A wait is announced after this many looks.
const SILENT_LOOKS: u32 = 10;

/// Processes are idle if they use less than [`BUSY_MS_PER_SECOND`] for this long.
pub const IDLE_SECONDS: u32 = 10;

/// After a signal to stop, processes that save their state are waited for until they are idle for this long.
const IDLE_SECONDS_AFTER_STOP: u32 = 1;

/// Nor are they waited for longer than this.
const LONGEST_WAIT_AFTER_STOP: Duration = Duration::from_secs(60);

const BUSY_MS_PER_SECOND: u64 = 5;

/// How long processes have to end by themselves after `SIGTERM`.
const GRACE: Duration = Duration::from_secs(5);

/// A process that has survived `SIGKILL` for this long belongs to another user, or hangs in a driver.
const LONGEST_DEATH: Duration = Duration::from_secs(30);

/// A script that was rewritten to report its failures starts with these words.
pub const WATCHED_SCRIPT_START: &str = "stagelog_report()";

/// Each subshell of such a script has the whole rewritten text as its command line, so it is given this name.
const WATCHED_SUBSHELL: &str = "a part of the script";

const LONGEST_NAME_CHARS: usize = 80;

/// What becomes of the processes that are left when a command has succeeded.
#[derive(Clone, Copy, PartialEq)]
pub enum StragglerPolicy {
    Stop,
    Wait,
    /// They are waited for while they work, and ended once they are idle.
    WaitWhileBusy,
    /// They are waited for a little, and then live on.
    WaitThenLeave,
}

/// Something that went wrong with the processes that outlived a command.
pub enum StragglerTrouble {
    Failed {
        process: String,
        status: ExitStatus,
    },
    /// These were idle, and were ended. A service is a daemon, as ssh and compilers start, or a server.
    EndedIdle {
        processes: Vec<String>,
        are_services: bool,
    },
    LeftRunning {
        processes: Vec<String>,
    },
}

/// How a command and its descendants ended.
pub enum TreeEnding {
    Unstarted(io::Error),
    Ended {
        status: ExitStatus,
        timed_out: bool,
        troubles: Vec<StragglerTrouble>,
    },
    /// The keeper died before it could say.
    Unknown,
}

/// The processes below one keeper.
pub struct ProcessTree {
    keeper: Pid,
    channel: BufReader<UnixStream>,
    /// The part of a line that has arrived so far.
    line: String,
    deadline: Option<Instant>,
    timed_out: bool,
    /// The keeper has closed the channel, so the tree is empty.
    has_ended: bool,
    status: Option<ExitStatus>,
    /// The processes that had lost their parents, and have ended with another status than success.
    orphans: Vec<(i32, ExitStatus)>,
    /// The command line of each process that was seen to outlive the command.
    names: HashMap<i32, String>,
}

impl ProcessTree {
    pub fn below(keeper: Pid, channel: UnixStream, timeout: Option<Duration>) -> Self {
        Self {
            keeper,
            channel: BufReader::new(channel),
            line: String::new(),
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            timed_out: false,
            has_ended: false,
            status: None,
            orphans: Vec::new(),
            names: HashMap::new(),
        }
    }

    /// Waits for the command, and then deals with what it has left.
    pub fn follow(mut self, policy: StragglerPolicy) -> TreeEnding {
        let command = match self.next_news(None) {
            Some(KeeperNews::Started { pid }) => Pid::from_raw(pid).expect("a process has an id"),
            Some(KeeperNews::Unstarted { number: Some(number), .. }) => {
                return TreeEnding::Unstarted(io::Error::from_raw_os_error(number));
            }
            Some(KeeperNews::Unstarted { message, .. }) => {
                return TreeEnding::Unstarted(io::Error::other(message));
            }
            _ => return TreeEnding::Unknown,
        };
        let _forwarding = Forwarding::to(self.keeper, command);

        while self.status.is_none() && !self.has_ended && !self.check_deadline() {
            self.take_news(self.deadline);
        }
        let mut troubles = Vec::new();
        if self.status.is_some_and(|status| status.success()) && policy != StragglerPolicy::Stop {
            troubles = self.await_stragglers(policy);
        }
        if signals::stopped_by().is_some() {
            self.await_last_words();
        }
        self.end_all();

        match self.status {
            Some(status) => TreeEnding::Ended { status, timed_out: self.timed_out, troubles },
            None => TreeEnding::Unknown,
        }
    }

    /// Waits for the processes that have outlived a successful command, for as long as `policy` says.
    fn await_stragglers(&mut self, policy: StragglerPolicy) -> Vec<StragglerTrouble> {
        let mut troubles = Vec::new();
        let mut activity = CpuActivity::over(IDLE_SECONDS);
        let mut looks = 0;
        while !self.ends_within(LOOK_EVERY) && !self.check_deadline() && signals::stopped_by().is_none() {
            looks += 1;
            let stragglers = self.stragglers();
            let processes: Vec<String> =
                stragglers.iter().map(|pid| self.names[&pid.as_raw_pid()].clone()).collect();
            if processes.is_empty() {
                continue;
            }
            if looks == SILENT_LOOKS {
                let processes = text::some_of(&processes, 3);
                notice::note(format_args!("the command has ended; waiting for what it started: {processes}"));
            }

            if policy == StragglerPolicy::WaitThenLeave && looks >= looks_in(IDLE_SECONDS) {
                troubles.push(StragglerTrouble::LeftRunning { processes });
                self.release();
                break;
            }
            if policy == StragglerPolicy::WaitWhileBusy && activity.has_ceased(self.keeper) {
                let are_services = are_all_services(&stragglers);
                troubles.push(StragglerTrouble::EndedIdle { processes, are_services });
                break;
            }
        }

        for &(pid, status) in &self.orphans {
            let name = self.names.get(&pid);
            // A command may kill its helper, but not once it has ended itself. Then it is most often the kernel's
            // doing, for want of memory.
            let was_killed_later = name.is_some() && was_killed(status);
            if is_own_failure(status) || was_killed_later {
                let process = name.map_or("a process", String::as_str).to_owned();
                troubles.push(StragglerTrouble::Failed { process, status });
            }
        }
        troubles
    }

    /// Gives the processes time to save their state. They have had the signal that asked this process to stop, and
    /// a shell dies of it at once, while the training below it still writes a checkpoint.
    fn await_last_words(&mut self) {
        let began = Instant::now();
        let mut activity = CpuActivity::over(IDLE_SECONDS_AFTER_STOP);
        while !self.ends_within(LOOK_EVERY) && began.elapsed() < LONGEST_WAIT_AFTER_STOP {
            if activity.has_ceased(self.keeper) {
                break;
            }
        }
    }

    /// Ends what is left of the tree, first gently and then by force.
    fn end_all(&mut self) {
        // Most often nothing is left, or only a program that is about to write the command's last lines.
        if self.ends_within(LOOK_EVERY) {
            return;
        }
        process::signal_all(&process::descendants(self.keeper), Signal::TERM);
        if self.ends_within(GRACE) {
            return;
        }
        let began = Instant::now();
        while began.elapsed() < LONGEST_DEATH {
            process::signal_all(&process::descendants(self.keeper), Signal::KILL);
            if self.ends_within(LOOK_EVERY) {
                return;
            }
        }
        notice::warn("a process of the stage cannot be killed, and lives on");
        self.release();
    }

    /// Lets the keeper end, although some of the tree is still alive.
    fn release(&mut self) {
        // A keeper that cannot be written to has ended already.
        let _ = self.channel.get_ref().write_all(b"\n");
        while !self.has_ended {
            self.take_news(None);
        }
    }

    /// Returns the living processes of the tree, apart from stagelog's own, and notes their names.
    fn stragglers(&mut self) -> Vec<Pid> {
        let mut stragglers = Vec::new();
        for pid in process::descendants(self.keeper) {
            let arguments = process::arguments(pid);
            if arguments.first().is_some_and(|program| program != process::OWN_EXECUTABLE) {
                let name = if arguments.iter().any(|word| word.starts_with(WATCHED_SCRIPT_START)) {
                    WATCHED_SUBSHELL.to_owned()
                } else {
                    format!("`{}`", text::abridged(&arguments.join(" "), LONGEST_NAME_CHARS))
                };
                self.names.insert(pid.as_raw_pid(), name);
                stragglers.push(pid);
            }
        }
        stragglers
    }

    /// Notes whether the stage's time is up, and returns that.
    fn check_deadline(&mut self) -> bool {
        self.timed_out = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.timed_out
    }

    /// Takes the keeper's news for at most this long, and says whether the whole tree has ended.
    fn ends_within(&mut self, time: Duration) -> bool {
        let until = Instant::now() + time;
        while !self.has_ended && Instant::now() < until {
            self.take_news(Some(until));
        }
        self.has_ended
    }

    fn take_news(&mut self, until: Option<Instant>) {
        match self.next_news(until) {
            Some(KeeperNews::CommandEnded { status }) => self.status = Some(ExitStatus::from_raw(status)),
            Some(KeeperNews::OrphanEnded { pid, status }) if status != 0 => {
                self.orphans.push((pid, ExitStatus::from_raw(status)));
            }
            _ => {}
        }
    }

    /// Returns `None` if the time `until` has come, or the keeper has ended.
    fn next_news(&mut self, until: Option<Instant>) -> Option<KeeperNews> {
        // A socket takes no timeout of zero.
        let shortest = Duration::from_millis(1);
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()).max(shortest));
        self.channel.get_ref().set_read_timeout(timeout).expect("the timeout is not zero");
        match self.channel.read_line(&mut self.line) {
            Ok(1..) => serde_json::from_str(&std::mem::take(&mut self.line)).ok(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Ok(0) | Err(_) => {
                self.has_ended = true;
                None
            }
        }
    }
}

fn looks_in(seconds: u32) -> u32 {
    seconds * (1000 / LOOK_EVERY.as_millis() as u32)
}

/// Says whether a process has failed, as opposed to having been told to end. A command often ends by killing a
/// helper that it has started, and a shell reports that with a code above 128.
fn is_own_failure(status: ExitStatus) -> bool {
    match status.signal() {
        Some(signal) => {
            [libc::SIGSEGV, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL].contains(&signal)
        }
        None => matches!(status.code(), Some(1..=128)),
    }
}

/// Says whether `SIGKILL` has ended a process, or the last command of a shell.
fn was_killed(status: ExitStatus) -> bool {
    status.signal() == Some(libc::SIGKILL) || status.code() == Some(128 + libc::SIGKILL)
}

/// Says whether each of the processes is a daemon, a server, or started or was started by a server.
fn are_all_services(processes: &[Pid]) -> bool {
    let mut others: HashSet<Pid> =
        processes.iter().copied().filter(|&pid| !process::is_detached(pid)).collect();
    for &pid in processes {
        let family = process::tree(pid);
        if family.iter().copied().any(sockets::is_listening) {
            others.retain(|other| !family.contains(other));
        }
    }
    others.is_empty()
}

/// Tells when a tree of processes has stopped using the processor.
struct CpuActivity {
    seconds: u32,
    looks: u32,
    /// The processor time that the tree had used at the start of the present span.
    earlier_ms: u64,
}

impl CpuActivity {
    fn over(seconds: u32) -> Self {
        Self { seconds, looks: 0, earlier_ms: 0 }
    }

    /// Is called at each look. Says whether a whole span has just passed in which the tree was idle.
    fn has_ceased(&mut self, keeper: Pid) -> bool {
        let is_first_look = self.looks == 0;
        let ends_span = self.looks.is_multiple_of(looks_in(self.seconds));
        self.looks += 1;
        if !ends_span {
            return false;
        }
        let used_ms = process::cpu_ms(&process::tree(keeper));
        let earlier_ms = std::mem::replace(&mut self.earlier_ms, used_ms);
        !is_first_look && used_ms.abs_diff(earlier_ms) < BUSY_MS_PER_SECOND * u64::from(self.seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_was_told_to_end_has_not_failed() {
        let exited = |code: i32| is_own_failure(ExitStatus::from_raw(code << 8));
        assert!(exited(1) && exited(127));
        assert!(!exited(0) && !exited(128 + libc::SIGTERM));
        assert!(is_own_failure(ExitStatus::from_raw(libc::SIGSEGV)));
        assert!(!is_own_failure(ExitStatus::from_raw(libc::SIGTERM)));
    }
}
