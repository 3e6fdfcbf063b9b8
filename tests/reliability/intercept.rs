//! Stops stagelog before each of its file system calls, and lets a test decide what becomes of it.
//!
//! A seccomp filter hands each call to a listener. It is set on a thread of the test's, whose children inherit it,
//! so the binary under test is the one that users run.
#![expect(unsafe_code, reason = "neither std nor rustix listens to seccomp")]

use std::{
    collections::HashMap,
    fs::{self, File},
    os::{
        fd::{AsRawFd as _, FromRawFd as _, OwnedFd},
        unix::fs::FileExt as _,
    },
    path::{Path, PathBuf},
    sync::mpsc,
};

use libc::{c_long, seccomp_notif, seccomp_notif_resp, sock_filter};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, Signal, kill_process},
};

use crate::sandbox::{Ended, Sandbox};

#[derive(Clone, Debug)]
pub struct Call {
    pub name: &'static str,
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Proceed,
    Fail(i32),
    Kill,
}

/// Where a call has its file.
#[derive(Clone, Copy)]
enum Subject {
    /// The descriptor in the first argument.
    Open,
    /// The path in the first argument.
    Named,
    /// The path in the second, from the folder in the first.
    At,
}

macro_rules! calls {
    ($($subject:ident: $($name:ident)*;)*) => {
        &[$($((libc::$name, stringify!($name), Subject::$subject),)*)*]
    };
}

const CALLS: &[(c_long, &str, Subject)] = calls! {
    Open: SYS_read SYS_pread64 SYS_write SYS_pwrite64 SYS_writev SYS_lseek SYS_ftruncate SYS_fsync SYS_fdatasync
        SYS_syncfs SYS_flock SYS_fcntl SYS_fchmod SYS_fstat SYS_getdents64 SYS_ioctl SYS_copy_file_range;
    At: SYS_openat SYS_statx SYS_newfstatat SYS_faccessat SYS_faccessat2 SYS_mkdirat SYS_unlinkat SYS_renameat
        SYS_renameat2 SYS_linkat SYS_fchmodat SYS_readlinkat;
};
#[cfg(target_arch = "x86_64")]
const OLDER: &[(c_long, &str, Subject)] = calls! {
    Named: SYS_open SYS_stat SYS_lstat SYS_access SYS_mkdir SYS_rmdir SYS_unlink SYS_rename SYS_link SYS_chmod SYS_readlink;
};
#[cfg(not(target_arch = "x86_64"))]
const OLDER: &[(c_long, &str, Subject)] = &[];

/// Runs one stagelog command. `decide` hears its calls on files in the sandbox, but not those of its children.
pub fn run(sandbox: &Sandbox, command: &str, mut decide: impl FnMut(&Call) -> Fate) -> Ended {
    let (sender, receiver) = mpsc::channel();
    std::thread::scope(|scope| {
        let runner = scope.spawn(move || {
            sender.send(listen()).unwrap();
            sandbox.start(command).wait()
        });
        let listener = receiver.recv().unwrap();
        let mut processes = HashMap::new();
        while let Some(notice) = next(&listener) {
            let process = processes.get(&notice.pid).copied().or_else(|| stagelog_of(notice.pid));
            processes.extend(process.map(|process| (notice.pid, process)));
            let call =
                process.and_then(|_| describe(&notice)).filter(|call| call.path.starts_with(sandbox.root()));
            match call.map_or(Fate::Proceed, |call| decide(&call)) {
                Fate::Proceed => answer(&listener, notice.id, 0),
                Fate::Fail(error) => answer(&listener, notice.id, error),
                Fate::Kill => kill_process(process.unwrap(), Signal::KILL).unwrap(),
            }
        }
        runner.join().unwrap()
    })
}

fn listen() -> OwnedFd {
    let step = |code: u32, k: u32, then: usize| sock_filter { code: code as u16, jt: then as u8, jf: 0, k };
    let numbers: Vec<_> = CALLS.iter().chain(OLDER).map(|call| call.0 as u32).collect();
    let tests = numbers
        .iter()
        .enumerate()
        .map(|(at, &number)| step(libc::BPF_JMP | libc::BPF_JEQ, number, numbers.len() - at));
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_ABS, 0, 0)];
    filter.extend(tests);
    filter.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF].map(|action| step(libc::BPF_RET, action, 0)),
    );
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program outlives the call, which returns a descriptor that nothing else owns.
    unsafe {
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        assert!(listener >= 0, "this needs seccomp and Linux 5.8: {}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

/// `None` once all under the filter have ended.
fn next(listener: &OwnedFd) -> Option<seccomp_notif> {
    loop {
        let mut watched = [PollFd::new(listener, PollFlags::IN)];
        let patience = rustix::fs::Timespec { tv_sec: 120, tv_nsec: 0 };
        assert!(rustix::io::retry_on_intr(|| poll(&mut watched, Some(&patience))).unwrap() > 0, "it hangs");
        if watched[0].revents().contains(PollFlags::HUP) {
            return None;
        }
        // SAFETY: the kernel wants a zeroed value, and fills it in. It fails if the caller has just died.
        unsafe {
            let mut notice: seccomp_notif = std::mem::zeroed();
            if libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) == 0 {
                return Some(notice);
            }
        }
    }
}

fn answer(listener: &OwnedFd, id: u64, error: i32) {
    let flags = if error == 0 { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
    let mut response = seccomp_notif_resp { id, val: 0, error: -error, flags };
    // SAFETY: the request takes a pointer to such a value.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response) };
}

/// The process of a thread, if that is a stagelog which this test started.
fn stagelog_of(thread: u32) -> Option<Pid> {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<i32>().ok());
    let is_ours = field("PPid:")? == std::process::id() as i32
        && fs::read_link(format!("/proc/{thread}/exe")).ok()?.ends_with("stagelog");
    if is_ours { Pid::from_raw(field("Tgid:")?) } else { None }
}

fn describe(&seccomp_notif { pid, data, .. }: &seccomp_notif) -> Option<Call> {
    let &(number, name, subject) = CALLS.iter().chain(OLDER).find(|call| call.0 == c_long::from(data.nr))?;
    let is_lock = [libc::F_OFD_SETLK, libc::F_OFD_GETLK].contains(&(data.args[1] as i32));
    if number == libc::SYS_fcntl && !is_lock {
        return None;
    }
    let opened = |descriptor: i32| match descriptor {
        libc::AT_FDCWD => fs::read_link(format!("/proc/{pid}/cwd")).ok(),
        _ => fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok(),
    };
    let text = |address| {
        let mut bytes = [0; 1024];
        File::open(format!("/proc/{pid}/mem")).ok()?.read_at(&mut bytes, address).ok()?;
        Some(Path::new(std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?).to_owned())
    };
    let path = match subject {
        Subject::Open => opened(data.args[0] as i32)?,
        Subject::Named => opened(libc::AT_FDCWD)?.join(text(data.args[0])?),
        Subject::At => opened(data.args[0] as i32)?.join(text(data.args[1])?),
    };
    Some(Call { name: name.trim_start_matches("SYS_"), path })
}
