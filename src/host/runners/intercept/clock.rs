//! A clock that ticks in fixed steps, so that a program which does the same is told the same times.
//!
//! Each thread has a clock of its own, because threads that shared one would get their times in an order that
//! differs from run to run. A new thread starts with the time of the one that started it.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

pub const MICROSECOND: i128 = 1000;
pub const MILLISECOND: i128 = 1000 * MICROSECOND;
pub const SECOND: i128 = 1000 * MILLISECOND;

/// How far a clock moves each time that it is read. It has digits in each place, so that it shows in any unit.
const STEP_NS: i128 = 1_012_347;
/// A shorter wait moves only the clock that it was measured on. Python's threads wait 5 ms for their turn, as often
/// as chance has it, and that must not show in the time of day.
const LONG_WAIT_NS: i128 = 20 * MILLISECOND;
/// The host seems to have been started at most this long ago.
const LONGEST_UPTIME_NS: i128 = 30 * 24 * 3600 * SECOND;

/// The settings of a command's clocks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SteppedClock {
    /// The time at which the command starts, in nanoseconds since 1970.
    pub start_ns: i64,
    /// Each step, and each wait, moves the clock this many times as far as usual.
    pub pace: u32,
    /// A file whose real time is later than this was written during the experiments, and shows the start as its time.
    pub new_files_since_ns: i64,
}

impl SteppedClock {
    /// Returns a clock that starts at the present second, and has the usual pace.
    pub fn starting_now() -> Self {
        let start_ns = (real_time_ns() / SECOND * SECOND) as i64;
        // The kernel stamps files by a clock that lags a little.
        Self { start_ns, pace: 1, new_files_since_ns: start_ns - SECOND as i64 }
    }
}

/// Returns the true time, in nanoseconds since 1970.
pub fn real_time_ns() -> i128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i128
}

/// What a clock measures. Reading one sort does not move the others.
#[derive(Clone, Copy, PartialEq)]
pub enum ClockSort {
    TimeOfDay,
    Uptime,
    ProcessorTime,
}

impl ClockSort {
    pub fn of(id: libc::clockid_t) -> Self {
        match id {
            libc::CLOCK_REALTIME
            | libc::CLOCK_REALTIME_COARSE
            | libc::CLOCK_REALTIME_ALARM
            | libc::CLOCK_TAI => Self::TimeOfDay,
            // A negative id names the processor time of some other process or thread.
            libc::CLOCK_PROCESS_CPUTIME_ID | libc::CLOCK_THREAD_CPUTIME_ID | ..0 => Self::ProcessorTime,
            _ => Self::Uptime,
        }
    }
}

/// The clocks of one thread.
#[derive(Clone)]
pub struct ThreadClock {
    pace: i128,
    /// What each [`ClockSort`] shows, in the order of that enum.
    times_ns: [i128; 3],
}

impl ThreadClock {
    pub fn new(settings: SteppedClock) -> Self {
        let start_ns = i128::from(settings.start_ns);
        Self { pace: settings.pace.into(), times_ns: [start_ns, start_ns % LONGEST_UPTIME_NS, 0] }
    }

    /// Returns what a clock shows, without moving it.
    pub fn peek(&self, sort: ClockSort) -> i128 {
        self.times_ns[sort as usize]
    }

    /// Moves a clock by one step, and returns what it then shows.
    pub fn read(&mut self, sort: ClockSort) -> i128 {
        self.times_ns[sort as usize] += STEP_NS * self.pace;
        self.peek(sort)
    }

    /// Returns the clocks of a new thread or process. Starting one takes a step, so that a script which runs `date`
    /// twice sees time pass.
    pub fn for_child(&mut self) -> Self {
        self.read(ClockSort::TimeOfDay);
        self.read(ClockSort::Uptime);
        self.clone()
    }

    /// Moves the clocks past a wait that ran to its end, which was measured on the clock `sort`.
    pub fn pass(&mut self, sort: ClockSort, waited_ns: i128, is_sleep: bool) {
        for moved in [ClockSort::TimeOfDay, ClockSort::Uptime] {
            if moved == sort || is_sleep || waited_ns >= LONG_WAIT_NS {
                self.times_ns[moved as usize] += waited_ns * self.pace;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{ClockSort::*, *};

    fn clock(pace: u32) -> ThreadClock {
        ThreadClock::new(SteppedClock { start_ns: 0, pace, new_files_since_ns: 0 })
    }

    #[test]
    fn a_reading_moves_only_its_own_clock_and_by_the_pace() {
        let mut clock = clock(3);
        clock.read(Uptime);
        assert_eq!([clock.read(TimeOfDay), clock.read(TimeOfDay)], [3 * STEP_NS, 6 * STEP_NS]);
    }

    #[test]
    fn a_short_wait_for_a_lock_does_not_show_in_the_time_of_day() {
        let mut clock = clock(1);
        clock.pass(Uptime, 5 * MILLISECOND, false);
        assert_eq!([clock.peek(TimeOfDay), clock.peek(Uptime)], [0, 5 * MILLISECOND]);
        clock.pass(Uptime, 5 * MILLISECOND, true);
        clock.pass(Uptime, SECOND, false);
        assert_eq!(clock.peek(TimeOfDay), SECOND + 5 * MILLISECOND);
    }
}
