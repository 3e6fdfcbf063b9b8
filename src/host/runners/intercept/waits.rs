//! Keeps the calls that wait in step with the stepped clock.
//!
//! A wait takes as long as the program means it to. So a deadline, which the program has worked out from the stepped
//! clock, is turned into a real one. A wait that runs to its end then moves the stepped clock past it. Otherwise a
//! program that waits until its clock shows some time would wait for ever.

use std::io;

use libc::{c_long, clockid_t};

use super::{
    clock::{ClockSort, MILLISECOND, SECOND, ThreadClock},
    memory::{TimeLayout, TracedMemory},
};
use crate::host::runners::ptrace::{StoppedCall, WatchedCall};

/// How a call is told how long to wait.
#[derive(Clone, Copy)]
enum TimeoutForm {
    Milliseconds,
    /// The argument points to a time.
    Pointer(TimeLayout),
    /// The argument points to a timer's interval, after which comes the time at which it first goes off.
    Timer,
}

/// A call that waits, or that sets a timer.
struct WaitingCall {
    number: c_long,
    /// The index of the argument with the timeout.
    argument: usize,
    form: TimeoutForm,
    /// What the call returns if it waits to the end. A timer has no such result.
    result_at_end: Option<i32>,
}

const fn call(number: c_long, argument: usize, form: TimeoutForm, result_at_end: i32) -> WaitingCall {
    WaitingCall { number, argument, form, result_at_end: Some(result_at_end) }
}

const TIMESPEC: TimeoutForm = TimeoutForm::Pointer(TimeLayout::Timespec);

const WAITING_CALLS: &[WaitingCall] = &[
    call(libc::SYS_nanosleep, 0, TIMESPEC, 0),
    call(libc::SYS_clock_nanosleep, 2, TIMESPEC, 0),
    call(libc::SYS_futex, 3, TIMESPEC, -libc::ETIMEDOUT),
    call(libc::SYS_ppoll, 2, TIMESPEC, 0),
    call(libc::SYS_pselect6, 4, TIMESPEC, 0),
    call(libc::SYS_epoll_pwait, 3, TimeoutForm::Milliseconds, 0),
    call(libc::SYS_epoll_pwait2, 3, TIMESPEC, 0),
    call(libc::SYS_rt_sigtimedwait, 2, TIMESPEC, -libc::EAGAIN),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_poll, 2, TimeoutForm::Milliseconds, 0),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_epoll_wait, 3, TimeoutForm::Milliseconds, 0),
    #[cfg(target_arch = "x86_64")]
    call(libc::SYS_select, 4, TimeoutForm::Pointer(TimeLayout::Timeval), 0),
    WaitingCall {
        number: libc::SYS_timerfd_settime,
        argument: 2,
        form: TimeoutForm::Timer,
        result_at_end: None,
    },
];

/// Returns the calls that wait. One that has no timeout does not stop.
pub fn watched() -> impl Iterator<Item = WatchedCall> {
    WAITING_CALLS.iter().map(|call| WatchedCall { number: call.number, needed_argument: Some(call.argument) })
}

/// A wait that is under way.
pub struct TimedWait {
    sort: ClockSort,
    length_ns: i128,
    is_sleep: bool,
    result_at_end: Option<i32>,
    /// The address of a deadline that was changed, and the deadline that the program had put there.
    changed_deadline: Option<(u64, i128)>,
}

impl TimedWait {
    /// Prepares a call that is about to wait. Returns `None` if it is some other call, or has no timeout.
    pub fn begin(call: &StoppedCall, memory: &TracedMemory, clock: &ThreadClock) -> io::Result<Option<Self>> {
        let Some(waiting) = WAITING_CALLS.iter().find(|waiting| waiting.number == call.number) else {
            return Ok(None);
        };
        if call.number == libc::SYS_futex && !is_futex_wait(call) {
            return Ok(None);
        }
        let mut argument = call.arguments[waiting.argument];
        let timeout_ns = match waiting.form {
            TimeoutForm::Milliseconds => i128::from(argument as i32) * MILLISECOND,
            TimeoutForm::Pointer(layout) => memory.read_time(argument, layout)?,
            TimeoutForm::Timer => {
                argument += size_of::<libc::timespec>() as u64;
                memory.read_time(argument, TimeLayout::Timespec)?
            }
        };
        if timeout_ns <= 0 {
            return Ok(None);
        }

        let mut wait = Self {
            sort: ClockSort::Uptime,
            length_ns: timeout_ns,
            is_sleep: matches!(call.number, libc::SYS_nanosleep | libc::SYS_clock_nanosleep),
            result_at_end: waiting.result_at_end,
            changed_deadline: None,
        };
        if let Some(id) = clock_of_deadline(call)? {
            wait.sort = ClockSort::of(id);
            wait.length_ns = (timeout_ns - clock.peek(wait.sort)).max(0);
            memory.write_time(argument, TimeLayout::Timespec, real_reading_ns(id) + wait.length_ns)?;
            wait.changed_deadline = Some((argument, timeout_ns));
        }
        Ok(Some(wait))
    }

    /// Puts the program's own deadline back, and moves the clock if the call waited to the end.
    pub fn end(self, result: i64, memory: &TracedMemory, clock: &mut ThreadClock) -> io::Result<()> {
        if let Some((address, deadline_ns)) = self.changed_deadline {
            memory.write_time(address, TimeLayout::Timespec, deadline_ns)?;
        }
        if self.result_at_end.map(i64::from) == Some(result) {
            clock.pass(self.sort, self.length_ns, self.is_sleep);
        }
        Ok(())
    }
}

/// Says whether a `futex` call has a timeout. Its other operations keep a count in that argument.
fn is_futex_wait(call: &StoppedCall) -> bool {
    let operation = call.arguments[1] as i32 & libc::FUTEX_CMD_MASK;
    matches!(operation, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET | libc::FUTEX_LOCK_PI)
}

/// Returns the clock on which a call's timeout is a point in time, or `None` if the timeout is a length of time.
fn clock_of_deadline(call: &StoppedCall) -> io::Result<Option<clockid_t>> {
    let flags = call.arguments[1] as i32;
    Ok(match call.number {
        libc::SYS_clock_nanosleep if flags & libc::TIMER_ABSTIME != 0 => Some(call.arguments[0] as clockid_t),
        libc::SYS_timerfd_settime if flags & libc::TFD_TIMER_ABSTIME != 0 => Some(clock_of_timer(call)?),
        libc::SYS_futex => match flags & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAIT => None,
            libc::FUTEX_WAIT_BITSET if flags & libc::FUTEX_CLOCK_REALTIME == 0 => Some(libc::CLOCK_MONOTONIC),
            _ => Some(libc::CLOCK_REALTIME),
        },
        _ => None,
    })
}

fn clock_of_timer(call: &StoppedCall) -> io::Result<clockid_t> {
    let descriptor = call.arguments[0] as i32;
    let facts = std::fs::read_to_string(format!("/proc/{}/fdinfo/{descriptor}", call.thread))?;
    let id = facts.lines().find_map(|line| line.strip_prefix("clockid:")?.trim().parse().ok());
    id.ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

#[expect(unsafe_code, reason = "std has no way to read a clock by its id")]
fn real_reading_ns(id: clockid_t) -> i128 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`. A bad id leaves it as it is, and fails the program's call too.
    unsafe { libc::clock_gettime(id, &raw mut time) };
    i128::from(time.tv_sec) * SECOND + i128::from(time.tv_nsec)
}
