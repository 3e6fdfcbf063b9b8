//! Does for child processes what the standard library does not offer.

use std::{
    fmt::Display,
    fs, io,
    os::{
        fd::{BorrowedFd, FromRawFd as _, OwnedFd, RawFd},
        unix::process::{CommandExt as _, ExitStatusExt as _},
    },
    process::{Child, Command, ExitStatus},
};

use rustix::{
    io::FdFlags,
    process::{Pid, Signal},
};

/// This path leads to this very program, even if an upgrade has replaced its file.
pub const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// How a child ended, and what it and the children that it waited for used.
pub struct Reaped {
    pub status: ExitStatus,
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
}

/// Has the kernel kill the child if this process is killed, so that it cannot go on writing
/// outputs that nobody records.
#[expect(unsafe_code, reason = "only `pre_exec` runs between fork and exec")]
pub fn die_with_us(command: &mut Command) {
    let ask_to_be_killed = || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(ask_to_be_killed) };
}

/// Lets the child inherit a descriptor, which must stay open until the child is started. No other child gets it.
#[expect(unsafe_code, reason = "only `pre_exec` runs between fork and exec")]
pub fn hand_down(command: &mut Command, descriptor: RawFd) {
    let keep_open = move || {
        // SAFETY: the caller keeps the descriptor open, so the fork has it too.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        rustix::io::fcntl_setfd(descriptor, FdFlags::empty())?;
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(keep_open) };
}

/// Takes over a descriptor that the parent gave to [`hand_down`]. This process's own children do not inherit it.
#[expect(unsafe_code, reason = "an inherited descriptor is known only by its number")]
pub fn take_over(descriptor: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call takes only numbers, and fails unless the descriptor is open.
    if unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is open, and was inherited, so nothing else in this process owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// Waits for a child to end, and reaps it.
#[expect(unsafe_code, reason = "only `wait4` gives the usage of one child among several")]
pub fn reap(child: Child) -> io::Result<Reaped> {
    let mut status = 0;
    // SAFETY: all zeros is a valid `rusage`.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers outlive the call.
    while unsafe { libc::wait4(child.id().cast_signed(), &raw mut status, 0, &raw mut usage) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(Reaped {
        status: ExitStatus::from_raw(status),
        cpu_ms: milliseconds(usage.ru_utime) + milliseconds(usage.ru_stime),
        peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
    })
}

fn milliseconds(time: libc::timeval) -> u64 {
    time.tv_sec as u64 * 1000 + time.tv_usec as u64 / 1000
}

/// Returns the largest resident size that a living process has had.
pub fn peak_memory_bytes(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let peak = super::field(&status, "VmHWM")?;
    let kib: u64 = peak.strip_suffix(" kB")?.parse().ok()?;
    Some(kib * 1024)
}

/// Returns `root` and all its descendants, each parent before its children.
///
/// Children stay in our process group, so that they keep the terminal and job control. The tree is
/// then the only way to tell one stage's processes from another's.
pub fn tree(root: Pid) -> Vec<Pid> {
    let processes = all_processes();
    let mut tree = vec![root];
    let mut next = 0;
    while let Some(&ancestor) = tree.get(next) {
        for process in &processes {
            if process.parent == ancestor {
                tree.push(process.pid);
            }
        }
        next += 1;
    }
    tree
}

/// Returns the descendants of `root`, without `root` itself.
pub fn descendants(root: Pid) -> Vec<Pid> {
    tree(root).split_off(1)
}

/// Returns this process's parent, that one's parent, and so on.
pub fn ancestors() -> Vec<Pid> {
    let parent_of = |pid: &Pid| ProcStat::of(pid.as_raw_pid())?.parent;
    std::iter::successors(rustix::process::getppid(), parent_of).collect()
}

/// Returns the program and the arguments of a process. One that has ended has none.
pub fn arguments(pid: Pid) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{}/cmdline", pid.as_raw_pid())).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
}

/// Returns the processor time that some processes, and the children that they have reaped, have used so far.
pub fn cpu_ms(processes: &[Pid]) -> u64 {
    // Linux reports these times in hundredths of a second, whatever its own clock.
    const MS_PER_TICK: u64 = 10;
    let stats = processes.iter().filter_map(|pid| ProcStat::of(pid.as_raw_pid()));
    stats.map(|stat| stat.cpu_ticks * MS_PER_TICK).sum()
}

/// Says whether a process has left this one's session, as a daemon does.
pub fn is_detached(pid: Pid) -> bool {
    let session_of = |process: &dyn Display| Some(ProcStat::of(process)?.session);
    session_of(&pid.as_raw_pid()).is_some_and(|session| Some(session) != session_of(&"self"))
}

struct ProcessWithParent {
    pid: Pid,
    parent: Pid,
}

/// Lists the processes in `/proc`. One that ends meanwhile, or has no parent, is left out.
fn all_processes() -> Vec<ProcessWithParent> {
    let Ok(entries) = fs::read_dir("/proc") else { return Vec::new() };
    entries.flatten().filter_map(|entry| process_at(&entry)).collect()
}

fn process_at(entry: &fs::DirEntry) -> Option<ProcessWithParent> {
    let pid = parse_pid(entry.file_name().to_str()?)?;
    let parent = ProcStat::of(pid.as_raw_pid())?.parent?;
    Some(ProcessWithParent { pid, parent })
}

/// Linux writes 0 or -1 where it has no id to give. Neither is the id of a process.
fn parse_pid(text: &str) -> Option<Pid> {
    let number: i32 = text.parse().ok()?;
    if number < 0 {
        return None;
    }
    Pid::from_raw(number)
}

/// Signals each process that is still there.
pub fn signal_all(processes: &[Pid], signal: Signal) {
    for &pid in processes {
        // A process may have ended since it was listed.
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// Returns the id and the starting time of a living process. A later process may get the same id, but never the
/// same pair.
pub fn identity(pid: &str) -> Option<String> {
    let stat = ProcStat::of(pid)?;
    if stat.has_ended {
        return None;
    }
    Some(format!("{pid} {}", stat.start_time?))
}

/// What `/proc/PID/stat` says of a process.
struct ProcStat {
    /// The process is a zombie, or its parent is reaping it at this moment.
    has_ended: bool,
    parent: Option<Pid>,
    session: Option<Pid>,
    /// The processor time of the process and of the children that it has reaped.
    cpu_ticks: u64,
    /// When the process started, in clock ticks since boot.
    start_time: Option<String>,
}

impl ProcStat {
    fn of(pid: impl Display) -> Option<Self> {
        Self::parse(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(line: &str) -> Option<Self> {
        // The program's name, in parentheses, may hold anything, so the fields are counted from its end.
        let (_, after_name) = line.rsplit_once(')')?;
        let fields: Vec<&str> = after_name.split_whitespace().collect();
        Some(Self {
            has_ended: matches!(*fields.first()?, "Z" | "X"),
            parent: fields.get(1).and_then(|parent| parse_pid(parent)),
            session: fields.get(3).and_then(|session| parse_pid(session)),
            cpu_ticks: fields.get(11..15)?.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
            start_time: fields.get(19).map(|time| time.to_string()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_cannot_shift_the_fields() {
        let stat =
            ProcStat::parse("7 (a) Z 9 (b) S 42 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 777 20").unwrap();
        assert!(!stat.has_ended);
        assert_eq!(stat.parent, Pid::from_raw(42));
        assert_eq!(stat.session, Pid::from_raw(3));
        assert_eq!(stat.cpu_ticks, 11 + 12 + 13 + 14);
        assert_eq!(stat.start_time.as_deref(), Some("777"));
    }

    #[test]
    fn a_process_that_is_being_reaped_has_no_parent_and_no_session() {
        let line = "3785 (true) X 0 -1 -1 0 -1 4227084 48 0 0 0 0 0 0 0 20 0 0 0 17101 0 0";
        let stat = ProcStat::parse(line).unwrap();
        assert!(stat.has_ended);
        assert_eq!(stat.parent, None);
        assert_eq!(stat.session, None);
    }

    #[test]
    fn only_a_living_process_has_an_identity() {
        let own = std::process::id().to_string();
        assert!(identity(&own).unwrap().starts_with(&format!("{own} ")));
        assert_eq!(identity("0"), None);
    }
}
