//! Child processes: what the standard library does not offer.

use std::{
    fs, io,
    os::unix::process::{CommandExt as _, ExitStatusExt as _},
    process::{Child, Command, ExitStatus},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

/// This very program, even if an upgrade has replaced its file.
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
    let arm = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(arm) };
}

/// Waits for the child to end. Until it is reaped, no other process can get its id.
pub fn wait_unreaped(child: &Child) -> io::Result<()> {
    let wait = || {
        rustix::process::waitid(
            WaitId::Pid(Pid::from_child(child)),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )
    };
    Ok(rustix::io::retry_on_intr(wait).map(drop)?)
}

/// Reaps a child that has ended.
#[expect(unsafe_code, reason = "only `wait4` gives the usage of one child among several")]
pub fn reap(child: Child) -> io::Result<Reaped> {
    let mut status = 0;
    // SAFETY: all zeros is a valid `rusage`, and both pointers outlive the call.
    let (reaped, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(child.id().cast_signed(), &raw mut status, 0, &raw mut usage), usage)
    };
    if reaped < 0 {
        return Err(io::Error::last_os_error());
    }
    let ms = |time: libc::timeval| time.tv_sec as u64 * 1000 + time.tv_usec as u64 / 1000;
    Ok(Reaped {
        status: ExitStatus::from_raw(status),
        cpu_ms: ms(usage.ru_utime) + ms(usage.ru_stime),
        peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
    })
}

/// The largest resident size that a living process has had.
pub fn peak_memory_bytes(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(super::field(&status, "VmHWM")?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// `root` and all its descendants.
///
/// Children stay in our process group, so that they keep the terminal and job control. The tree is
/// then the only way to tell one stage's processes from another's.
pub fn tree(root: Pid) -> Vec<Pid> {
    let with_parent = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        Some((pid, Pid::from_raw(stat(pid.as_raw_pid())?.get(1)?.parse().ok()?)?))
    };
    let all: Vec<_> = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent).collect();
    let (mut tree, mut next) = (vec![root], 0);
    while let Some(&ancestor) = tree.get(next) {
        tree.extend(all.iter().filter(|(_, parent)| *parent == ancestor).map(|(pid, _)| *pid));
        next += 1;
    }
    tree
}

/// Signals each process that is still there.
pub fn signal_all(processes: &[Pid], signal: Signal) {
    for &pid in processes {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// The id and the starting time of a living process. Unlike the id alone, no later one has the same.
pub fn identity(pid: &str) -> Option<String> {
    let fields = stat(pid).filter(|fields| fields.first().is_some_and(|state| state != "Z"))?;
    Some(format!("{pid} {}", fields.get(19)?))
}

/// The fields of `/proc/PID/stat` that follow the name: the state, the parent and so on.
fn stat(pid: impl std::fmt::Display) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The name, in parentheses, may hold anything.
    Some(stat.rsplit_once(')')?.1.split_whitespace().map(str::to_owned).collect())
}
