//! Safe forms of the kernel's ptrace and seccomp calls.
#![expect(unsafe_code, reason = "neither std nor rustix traces a process")]

use std::io;

use libc::{c_int, c_long, pid_t, sock_filter};

/// How seccomp names the architecture: its ELF number, 64 bits, little-endian.
const ARCHITECTURE: u32 =
    0xc000_0000 | if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 } as u32;

/// Where the kernel's `seccomp_data` has the call's number, the architecture and the arguments.
const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

/// The signal with which a thread stops when a call returns.
const RETURN_SIGNAL: c_int = libc::SIGTRAP | 0x80;

/// A system call at which a traced thread has stopped.
#[derive(Clone)]
pub struct StoppedCall {
    pub thread: pid_t,
    pub number: c_long,
    pub arguments: [u64; 6],
    pub stack_pointer: u64,
}

/// A system call at which threads are to stop.
#[derive(Clone, Copy)]
pub struct WatchedCall {
    pub number: c_long,
    /// If this is set, a thread stops only where the argument with this index is not zero.
    pub needed_argument: Option<usize>,
}

impl WatchedCall {
    pub const fn always(number: c_long) -> Self {
        Self { number, needed_argument: None }
    }
}

/// What has happened to a traced thread. It stays stopped until it is resumed, unless it has ended.
pub enum ThreadEvent {
    /// The thread is about to make a watched call.
    Calls(StoppedCall),
    /// A call that [`resume_until_return`] let go on has this result, which for an error is its negated number.
    Returned(i64),
    /// The thread has started a thread or a process with this id.
    Started(pid_t),
    /// The thread has loaded a program, of which nothing has run yet.
    Loaded(LoadedProgram),
    /// The thread is about to end.
    Ends,
    Ended,
    /// The thread is new, or has been continued after a stop.
    Woke,
    /// This signal is on its way to the thread.
    Signalled(c_int),
    /// Job control has stopped the thread, as by Ctrl-Z.
    Suspended,
}

/// A program that a thread has just loaded.
pub struct LoadedProgram {
    /// The id that the thread had before. It takes the id of its process when it loads a program.
    pub former_thread: pid_t,
    /// Whether the program is of our architecture. The calls of any other are not watched.
    pub is_native: bool,
    pub stack_pointer: u64,
}

/// Turns the -1 with which a C function fails into its error.
fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// Makes this process and its descendants stop for their tracer at each of these calls.
pub fn stop_at(calls: &[WatchedCall]) -> io::Result<()> {
    let mut filter = filter_for(calls);
    if install(&mut filter).is_ok() {
        return Ok(());
    }
    // Anyone but root must first give up gaining rights by setuid.
    rustix::thread::set_no_new_privs(true)?;
    install(&mut filter)
}

/// Writes the BPF program that sends these calls to the tracer, and allows all others.
fn filter_for(calls: &[WatchedCall]) -> Vec<sock_filter> {
    let mut filter = vec![
        load(ARCHITECTURE_OFFSET),
        // Another architecture numbers its calls otherwise.
        skip_if_equal(ARCHITECTURE, 1, 0),
        decide(libc::SECCOMP_RET_ALLOW),
        load(NUMBER_OFFSET),
    ];
    for call in calls {
        let steps = match call.needed_argument {
            None => vec![decide(libc::SECCOMP_RET_TRACE)],
            Some(index) => trace_unless_zero(index),
        };
        filter.push(skip_if_equal(call.number as u32, 0, steps.len()));
        filter.extend(steps);
    }
    filter.push(decide(libc::SECCOMP_RET_ALLOW));
    filter
}

/// Makes the steps that send a call to the tracer unless one of its arguments is zero. BPF loads an argument in two
/// halves.
fn trace_unless_zero(argument: usize) -> Vec<sock_filter> {
    let offset = ARGUMENTS_OFFSET + 8 * argument as u32;
    vec![
        load(offset),
        skip_if_equal(0, 0, 3),
        load(offset + 4),
        skip_if_equal(0, 0, 1),
        decide(libc::SECCOMP_RET_ALLOW),
        decide(libc::SECCOMP_RET_TRACE),
    ]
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
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEEXIT;
    let calls = libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_TRACESYSGOOD;
    request(libc::PTRACE_SEIZE, pid, follow | calls | libc::PTRACE_O_EXITKILL)
}

fn request(request: libc::c_uint, pid: pid_t, number: c_int) -> io::Result<()> {
    // SAFETY: the callers' requests take a number, and touch none of our memory.
    check(unsafe { libc::ptrace(request, pid, 0_usize, number as usize) })?;
    Ok(())
}

/// Hands every stopped call to `on_call`, until no traced process is left.
pub fn follow(mut on_call: impl FnMut(&StoppedCall) -> io::Result<()>) -> io::Result<()> {
    while let Some((thread, event)) = next_event()? {
        if let ThreadEvent::Calls(call) = &event {
            on_call(call)?;
        }
        resume(thread, &event);
    }
    Ok(())
}

/// Waits for something to happen to a traced thread. Returns `None` once no thread is left.
pub fn next_event() -> io::Result<Option<(pid_t, ThreadEvent)>> {
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a live integer.
        let thread = match check(unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL) }) {
            Ok(thread) => thread as pid_t,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
            Err(error) => return Err(error),
        };
        match event_of(thread, status) {
            Ok(event) => return Ok(Some((thread, event))),
            // The thread has been killed since it stopped, which a later event will tell.
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            Err(error) => return Err(error),
        }
    }
}

fn event_of(thread: pid_t, status: c_int) -> io::Result<ThreadEvent> {
    if !libc::WIFSTOPPED(status) {
        return Ok(ThreadEvent::Ended);
    }
    let signal = libc::WSTOPSIG(status);
    Ok(match status >> 16 {
        0 if signal == RETURN_SIGNAL => {
            // SAFETY: the union has only integers.
            ThreadEvent::Returned(unsafe { call_info(thread)?.u.exit.sval })
        }
        0 => ThreadEvent::Signalled(signal),
        libc::PTRACE_EVENT_SECCOMP => {
            let info = call_info(thread)?;
            // SAFETY: the union has only integers.
            let call = unsafe { info.u.seccomp };
            ThreadEvent::Calls(StoppedCall {
                thread,
                number: call.nr as c_long,
                arguments: call.args,
                stack_pointer: info.stack_pointer,
            })
        }
        libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => {
            ThreadEvent::Started(other_thread(thread)?)
        }
        libc::PTRACE_EVENT_EXEC => {
            let info = call_info(thread)?;
            ThreadEvent::Loaded(LoadedProgram {
                former_thread: other_thread(thread)?,
                is_native: info.arch == ARCHITECTURE,
                stack_pointer: info.stack_pointer,
            })
        }
        libc::PTRACE_EVENT_EXIT => ThreadEvent::Ends,
        libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => ThreadEvent::Suspended,
        _ => ThreadEvent::Woke,
    })
}

/// Lets a thread go on after an event as it would with no tracer.
pub fn resume(thread: pid_t, event: &ThreadEvent) {
    // A thread may be killed at any moment, and then the request fails.
    let _ = match event {
        ThreadEvent::Ended => Ok(()),
        ThreadEvent::Signalled(signal) => request(libc::PTRACE_CONT, thread, *signal),
        // The thread must stay stopped until SIGCONT.
        ThreadEvent::Suspended => request(libc::PTRACE_LISTEN, thread, 0),
        _ => request(libc::PTRACE_CONT, thread, 0),
    };
}

/// Lets a thread make the call at which it has stopped, and stops it again when the call returns.
pub fn resume_until_return(thread: pid_t) {
    // A thread may be killed at any moment, and then the request fails.
    let _ = request(libc::PTRACE_SYSCALL, thread, 0);
}

fn call_info(thread: pid_t) -> io::Result<libc::ptrace_syscall_info> {
    // SAFETY: all zeros is a valid value, and the kernel writes at most the given size.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        check(libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, thread, size_of_val(&info), &raw mut info))?;
        Ok(info)
    }
}

/// Returns the id that comes with an event: that of a new thread, or the former one of this thread.
fn other_thread(thread: pid_t) -> io::Result<pid_t> {
    let mut message: libc::c_ulong = 0;
    // SAFETY: the kernel writes one integer of this type.
    check(unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, thread, 0_usize, &raw mut message) })?;
    Ok(message as pid_t)
}

/// Changes the result of the call from which a thread is returning.
pub fn set_result(thread: pid_t, result: i64) -> io::Result<()> {
    #[cfg(target_arch = "x86_64")]
    return edit_registers(thread, |registers| registers.rax = result as u64);
    #[cfg(target_arch = "aarch64")]
    return edit_registers(thread, |registers| registers.regs[0] = result as u64);
}

/// Changes the first or the second argument of the call at which a thread has stopped.
pub fn set_argument(thread: pid_t, index: usize, value: u64) -> io::Result<()> {
    #[cfg(target_arch = "x86_64")]
    return edit_registers(thread, |registers| *[&mut registers.rdi, &mut registers.rsi][index] = value);
    #[cfg(target_arch = "aarch64")]
    return edit_registers(thread, |registers| registers.regs[index] = value);
}

fn edit_registers(thread: pid_t, edit: impl FnOnce(&mut libc::user_regs_struct)) -> io::Result<()> {
    // SAFETY: the registers are integers, so all zeros is a valid value.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    transfer_registers(libc::PTRACE_GETREGSET, thread, &mut registers)?;
    edit(&mut registers);
    transfer_registers(libc::PTRACE_SETREGSET, thread, &mut registers)
}

fn transfer_registers(
    request: libc::c_uint,
    thread: pid_t,
    registers: &mut libc::user_regs_struct,
) -> io::Result<()> {
    let iov_len = size_of_val(registers);
    let mut buffer = libc::iovec { iov_base: std::ptr::from_mut(registers).cast(), iov_len };
    // SAFETY: the kernel touches at most `iov_len` bytes of the registers, which outlive the call.
    check(unsafe { libc::ptrace(request, thread, libc::NT_PRSTATUS as usize, &raw mut buffer) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a filter as the kernel would, and says whether it sends a call to the tracer.
    fn is_traced(filter: &[sock_filter], architecture: u32, number: u32, second_argument: u64) -> bool {
        let low_half = second_argument as u32;
        let high_half = (second_argument >> 32) as u32;
        let data = [number, architecture, 0, 0, 0, 0, low_half, high_half];
        let mut loaded = 0;
        let mut position = 0;
        loop {
            let step = filter[position];
            position += 1;
            if step.code == load(0).code {
                loaded = data[step.k as usize / 4];
            } else if step.code == decide(0).code {
                return step.k == libc::SECCOMP_RET_TRACE;
            } else {
                position += usize::from(if loaded == step.k { step.jt } else { step.jf });
            }
        }
    }

    #[test]
    fn only_a_watched_call_of_our_architecture_with_its_needed_argument_is_traced() {
        let with_timeout = WatchedCall { number: 20, needed_argument: Some(1) };
        let filter = filter_for(&[WatchedCall::always(10), with_timeout, WatchedCall::always(30)]);
        assert!(is_traced(&filter, ARCHITECTURE, 10, 0) && is_traced(&filter, ARCHITECTURE, 30, 0));
        assert!(!is_traced(&filter, ARCHITECTURE, 40, 0) && !is_traced(&filter, 3, 10, 0));
        assert!(is_traced(&filter, ARCHITECTURE, 20, 1) && is_traced(&filter, ARCHITECTURE, 20, 1 << 32));
        assert!(!is_traced(&filter, ARCHITECTURE, 20, 0));
    }
}
