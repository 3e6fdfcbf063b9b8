//! Safe forms of the kernel's ptrace and seccomp calls.
#![expect(unsafe_code, reason = "neither std nor rustix traces a process")]

use std::io;

use libc::{c_long, pid_t, sock_filter};

/// How seccomp names the architecture: its ELF number, 64 bits, little-endian.
const ARCHITECTURE: u32 =
    0xc000_0000 | if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 } as u32;

fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    Some(result.into()).filter(|&result| result != -1).ok_or_else(io::Error::last_os_error)
}

/// Makes this process and its descendants stop for their tracer at each of these calls.
pub fn stop_at(calls: &[c_long]) -> io::Result<()> {
    const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    const IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    let step = |code: u32, k, then: usize, otherwise: usize| sock_filter {
        code: code as u16,
        jt: then as u8,
        jf: otherwise as u8,
        k,
    };

    // A `seccomp_data` has the call's number at 0, and the architecture at 4. Jumps count steps to skip.
    let mut filter =
        vec![step(LOAD, 4, 0, 0), step(IF_EQUAL, ARCHITECTURE, 0, calls.len() + 1), step(LOAD, 0, 0, 0)];
    filter
        .extend(calls.iter().enumerate().map(|(at, &call)| step(IF_EQUAL, call as u32, calls.len() - at, 0)));
    filter.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_TRACE].map(|action| step(libc::BPF_RET, action, 0, 0)),
    );

    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program points to `len` steps, which outlive the call.
    let install =
        || check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) });
    // Anyone but root must first give up gaining rights by setuid.
    install()
        .or_else(|_| rustix::thread::set_no_new_privs(true).map_err(io::Error::from).and_then(|()| install()))
        .map(drop)
}

/// Goes on in a new process that is nobody's child, and in no terminal's reach.
pub fn detach() -> io::Result<()> {
    // SAFETY: the tracer has one thread, so the fork leaves no lock held.
    check(unsafe { libc::daemon(0, 1) }).map(drop)
}

/// Traces `pid` and its descendants, which die if we do.
pub fn seize(pid: pid_t) -> io::Result<()> {
    let follow = libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEEXEC;
    request(libc::PTRACE_SEIZE, pid, follow | libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_EXITKILL)
}

fn request(request: libc::c_uint, pid: pid_t, number: libc::c_int) -> io::Result<()> {
    // SAFETY: the callers' requests take a number, and touch none of our memory.
    check(unsafe { libc::ptrace(request, pid, 0_usize, number as usize) }).map(drop)
}

/// Shows `each` every stopped call with its thread and arguments, until no traced process is left.
pub fn follow(mut each: impl FnMut(pid_t, c_long, [u64; 6]) -> io::Result<()>) -> io::Result<()> {
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a live integer.
        let thread = match check(unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(()),
            thread => thread? as pid_t,
        };
        if !libc::WIFSTOPPED(status) {
            continue;
        }
        // A thread may be killed at any moment, and then these fail.
        let _ = match (status >> 16, libc::WSTOPSIG(status)) {
            (0, signal) => request(libc::PTRACE_CONT, thread, signal),
            (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => {
                request(libc::PTRACE_LISTEN, thread, 0)
            }
            (libc::PTRACE_EVENT_SECCOMP, _) => {
                match stopped_call(thread) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    call => call.and_then(|(number, arguments)| each(thread, number, arguments))?,
                }
                request(libc::PTRACE_CONT, thread, 0)
            }
            _ => request(libc::PTRACE_CONT, thread, 0),
        };
    }
}

fn stopped_call(thread: pid_t) -> io::Result<(c_long, [u64; 6])> {
    // SAFETY: all zeros is a valid value, the kernel writes at most the given size, and the union is integers only.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        check(libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, thread, size_of_val(&info), &raw mut info))?;
        Ok((info.u.seccomp.nr as c_long, info.u.seccomp.args))
    }
}
