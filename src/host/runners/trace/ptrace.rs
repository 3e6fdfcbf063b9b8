//! Safe forms of the kernel's ptrace and seccomp calls.
#![expect(unsafe_code, reason = "neither std nor rustix traces a process")]

use std::io;

use libc::{c_long, pid_t, sock_filter};

/// How seccomp names the architecture: its ELF number, 64 bits, little-endian.
const ARCHITECTURE: u32 =
    0xc000_0000 | if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 } as u32;

/// Where the kernel's `seccomp_data` has the call's number and the architecture.
const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;

/// A system call at which a traced thread has stopped.
pub struct StoppedCall {
    pub thread: pid_t,
    pub number: c_long,
    pub arguments: [u64; 6],
}

/// Turns the -1 with which a C function fails into its error.
fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// Makes this process and its descendants stop for their tracer at each of these calls.
pub fn stop_at(calls: &[c_long]) -> io::Result<()> {
    let mut filter = filter_for(calls);
    if install(&mut filter).is_ok() {
        return Ok(());
    }
    // Anyone but root must first give up gaining rights by setuid.
    rustix::thread::set_no_new_privs(true)?;
    install(&mut filter)
}

/// Writes the BPF program that sends these calls to the tracer, and allows all others.
fn filter_for(calls: &[c_long]) -> Vec<sock_filter> {
    let mut filter = vec![
        load(ARCHITECTURE_OFFSET),
        // Another architecture numbers its calls otherwise, so that jumps to the step that allows the call.
        skip_if_equal(ARCHITECTURE, 0, calls.len() + 1),
        load(NUMBER_OFFSET),
    ];
    for (position, &call) in calls.iter().enumerate() {
        // A match skips the remaining comparisons, and the step that allows the call.
        filter.push(skip_if_equal(call as u32, calls.len() - position, 0));
    }
    filter.push(decide(libc::SECCOMP_RET_ALLOW));
    filter.push(decide(libc::SECCOMP_RET_TRACE));
    filter
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

/// Makes a step that skips some of the next steps, by whether what was loaded is `value`.
fn skip_if_equal(value: u32, steps_if_equal: usize, steps_otherwise: usize) -> sock_filter {
    let code = (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16;
    sock_filter { code, jt: steps_if_equal as u8, jf: steps_otherwise as u8, k: value }
}

fn decide(action: u32) -> sock_filter {
    sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: action }
}

fn install(filter: &mut [sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program points to `len` steps, which outlive the call.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) })?;
    Ok(())
}

/// Goes on in a new process that is nobody's child, and in no terminal's reach.
pub fn detach() -> io::Result<()> {
    // SAFETY: the tracer has one thread, so the fork leaves no lock held.
    check(unsafe { libc::daemon(0, 1) })?;
    Ok(())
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
    check(unsafe { libc::ptrace(request, pid, 0_usize, number as usize) })?;
    Ok(())
}

/// Hands every stopped call to `on_call`, until no traced process is left.
pub fn follow(mut on_call: impl FnMut(&StoppedCall) -> io::Result<()>) -> io::Result<()> {
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a live integer.
        let thread = match check(unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL) }) {
            Ok(thread) => thread as pid_t,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(()),
            Err(error) => return Err(error),
        };
        if !libc::WIFSTOPPED(status) {
            continue;
        }
        let event = status >> 16;
        if event == libc::PTRACE_EVENT_SECCOMP {
            match stopped_call(thread) {
                Ok(call) => on_call(&call)?,
                // The thread has been killed since it stopped.
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => return Err(error),
            }
        }
        // A thread may be killed at any moment, and then this fails.
        let _ = resume(thread, event, libc::WSTOPSIG(status));
    }
}

/// Lets a stopped thread go on as it would with no tracer.
fn resume(thread: pid_t, event: libc::c_int, signal: libc::c_int) -> io::Result<()> {
    match event {
        // With no event, a signal is on its way to the thread, and must be passed on.
        0 => request(libc::PTRACE_CONT, thread, signal),
        // Job control has stopped the thread, as by Ctrl-Z. It must stay stopped until SIGCONT.
        libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => request(libc::PTRACE_LISTEN, thread, 0),
        _ => request(libc::PTRACE_CONT, thread, 0),
    }
}

fn stopped_call(thread: pid_t) -> io::Result<StoppedCall> {
    // SAFETY: all zeros is a valid value, the kernel writes at most the given size, and the union is integers only.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        check(libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, thread, size_of_val(&info), &raw mut info))?;
        Ok(StoppedCall { thread, number: info.u.seccomp.nr as c_long, arguments: info.u.seccomp.args })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_call_jumps_to_the_tracer_and_another_architecture_is_allowed() {
        let filter = filter_for(&[10, 20, 30]);
        let action_after = |step: usize, skipped: u8| filter[step + 1 + usize::from(skipped)].k;
        assert_eq!(action_after(1, filter[1].jf), libc::SECCOMP_RET_ALLOW);
        for step in [3, 4, 5] {
            assert_eq!(action_after(step, filter[step].jt), libc::SECCOMP_RET_TRACE);
        }
        assert_eq!(action_after(5, filter[5].jf), libc::SECCOMP_RET_ALLOW);
    }
}
