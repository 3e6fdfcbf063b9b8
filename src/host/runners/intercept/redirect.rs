//! Leads a command to one file when it asks for another, on a host that allows no mount namespace.
//!
//! A tracer stops each call that opens or examines a path, and holds that path against the covered files by their
//! inodes. So any spelling of a path is led astray, and any link to it.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use libc::{c_long, pid_t};

use super::{memory::TracedMemory, substitutes::RedirectedOpen};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::Stamp,
    },
    host::runners::{
        attach,
        namespace::Mount,
        ptrace::{self, StoppedCall, ThreadEvent, WatchedCall},
    },
};

/// Each call, with the index of its path. A path at index 1 starts from the folder at index 0.
const CALLS: &[(c_long, usize)] = &[
    (libc::SYS_openat, 1),
    (libc::SYS_openat2, 1),
    (libc::SYS_newfstatat, 1),
    (libc::SYS_statx, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 0),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_stat, 0),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lstat, 0),
];

/// Puts this process, and all that it will start, under a tracer that gives each source in place of its target.
pub fn apply_to_this_process(covers: &[Mount]) -> Result<()> {
    let paths: Vec<&Path> = covers.iter().flat_map(|cover| [cover.target.as_path(), &cover.source]).collect();
    let watched: Vec<_> = CALLS.iter().map(|&(number, _)| WatchedCall::always(number)).collect();
    attach::start_tracer("redirect", &paths, &watched)
}

/// Serves `pid` until it and all its descendants have ended. `paths` has each covered file, and then its cover. It
/// calls `answer` once, with the line that tells its parent whether it could.
pub fn serve(pid: pid_t, paths: &[PathBuf], answer: impl Fn(&str)) -> Result<()> {
    attach::seize(pid, || Ok(()), answer)?;
    let mut pending: HashMap<pid_t, (StoppedCall, RedirectedOpen)> = HashMap::new();
    while let Some((thread, event)) = ptrace::next_event().doing("trace", "the command")? {
        match &event {
            ThreadEvent::Calls(call) => match redirect(call, paths.as_chunks().0) {
                Ok(Some(redirected)) => {
                    pending.insert(thread, (call.clone(), redirected));
                }
                // A program that hides its memory could read the wrong file unseen, so it must not go on.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => kill(thread),
                // Any other error means that the thread is gone, or gave an address that the kernel will refuse too.
                Ok(None) | Err(_) => {}
            },
            ThreadEvent::Returned(_) | ThreadEvent::Ended => {
                if let Some((call, redirected)) = pending.remove(&thread)
                    && let Ok(memory) = TracedMemory::of(thread)
                {
                    // The thread may be killed at any moment, and then there is nothing to undo.
                    let _ = redirected.undo(&call, &memory);
                }
            }
            _ => {}
        }
        if pending.contains_key(&thread) && matches!(event, ThreadEvent::Calls(_)) {
            ptrace::resume_until_return(thread);
        } else {
            ptrace::resume(thread, &event);
        }
    }
    Ok(())
}

fn kill(thread: pid_t) {
    if let Some(pid) = rustix::process::Pid::from_raw(thread) {
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
    }
}

fn redirect(call: &StoppedCall, covers: &[[PathBuf; 2]]) -> io::Result<Option<RedirectedOpen>> {
    let Some(&(_, index)) = CALLS.iter().find(|(number, _)| *number == call.number) else { return Ok(None) };
    let thread = call.thread;
    let memory = TracedMemory::of(thread)?;
    let given = memory.read_string(call.arguments[index], libc::PATH_MAX as usize)?;
    let folder = match call.arguments[0] as i32 {
        descriptor if index == 1 && descriptor != libc::AT_FDCWD => format!("/proc/{thread}/fd/{descriptor}"),
        _ => format!("/proc/{thread}/cwd"),
    };
    // An absolute path replaces the folder.
    let path = Path::new(&folder).join(OsStr::from_bytes(&given));
    let Ok(asked) = path.metadata() else { return Ok(None) };
    let is_asked_for =
        |covered: &Path| covered.metadata().is_ok_and(|own| Stamp::of(&own).is_same_file(&Stamp::of(&asked)));
    match covers.iter().find(|[covered, _]| !given.is_empty() && is_asked_for(covered)) {
        Some([_, cover]) => RedirectedOpen::to(cover.as_os_str().as_bytes(), call, index, &memory).map(Some),
        None => Ok(None),
    }
}
