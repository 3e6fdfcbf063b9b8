//! The system calls whose answers are changed, and what each asks for.

use libc::c_long;

use super::{
    Pretence,
    file_times::{STAT, STATX, StatLayout},
    waits,
};
use crate::host::runners::ptrace::WatchedCall;

/// What a call asks the kernel for.
#[derive(Clone, Copy)]
pub enum KernelQuestion {
    /// `clock_gettime`
    Clock,
    /// `gettimeofday`
    TimeOfDay,
    /// `time`, which only x86 has.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    Seconds,
    /// `getrusage`
    ResourceUsage,
    /// `times`
    ProcessTimes,
    /// A file's times, which are left at the argument with this index.
    FileTimes(usize, &'static StatLayout),
    /// A file, whose path is the argument with this index.
    Open(usize),
    /// `prctl`, which among much else gives a copy of the auxiliary vector.
    ProcessControl,
    /// `io_uring_setup`
    Ring,
    Listing,
    HostName,
    Cores,
    /// `sched_setaffinity`
    ChoiceOfCores,
    Entropy,
}

use KernelQuestion::*;

const QUESTIONS: &[(c_long, KernelQuestion)] = &[
    (libc::SYS_clock_gettime, Clock),
    (libc::SYS_gettimeofday, TimeOfDay),
    (libc::SYS_getrusage, ResourceUsage),
    (libc::SYS_times, ProcessTimes),
    (libc::SYS_fstat, FileTimes(1, &STAT)),
    (libc::SYS_newfstatat, FileTimes(2, &STAT)),
    (libc::SYS_statx, FileTimes(4, &STATX)),
    (libc::SYS_openat, Open(1)),
    (libc::SYS_prctl, ProcessControl),
    (libc::SYS_io_uring_setup, Ring),
    (libc::SYS_getdents64, Listing),
    (libc::SYS_uname, HostName),
    (libc::SYS_sched_getaffinity, Cores),
    (libc::SYS_sched_setaffinity, ChoiceOfCores),
    (libc::SYS_getrandom, Entropy),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_time, Seconds),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_stat, FileTimes(1, &STAT)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lstat, FileTimes(1, &STAT)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, Open(0)),
];

pub fn question_of(number: c_long) -> Option<KernelQuestion> {
    QUESTIONS.iter().find(|(known, _)| *known == number).map(|(_, question)| *question)
}

/// Returns the calls at which a command must stop for the sake of a pretence.
pub fn watched(pretence: &Pretence) -> Vec<WatchedCall> {
    let mut watched: Vec<_> = waits::watched().collect();
    for &(number, question) in QUESTIONS {
        let is_needed = match question {
            Listing => pretence.listing_order.is_some(),
            HostName => pretence.host_name.is_some(),
            Cores | ChoiceOfCores => pretence.cores.is_some(),
            Entropy => pretence.fixed_entropy,
            _ => true,
        };
        if is_needed {
            watched.push(WatchedCall::always(number));
        }
    }
    watched
}
