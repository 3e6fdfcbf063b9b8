//! The tracer's side: follows the threads of a command, and corrects the answer to each of their watched calls.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Write as _},
    mem::offset_of,
    path::Path,
};

use libc::pid_t;

use super::{
    InterceptorNote, LOG, Pretence,
    calls::{self, KernelQuestion},
    clock::{ClockSort, MILLISECOND, SECOND, ThreadClock},
    file_times::NewFileTimes,
    memory::{TimeLayout, TracedMemory},
    read_pretence,
    substitutes::{self, RedirectedOpen, SubstituteFiles},
    vdso,
    waits::TimedWait,
};
use crate::{
    base::error::{Doing as _, Result},
    host::runners::{
        attach,
        ptrace::{self, LoadedProgram, StoppedCall, ThreadEvent},
    },
};

/// The unit in which `times` counts.
const CLOCK_TICK_NS: i128 = 10 * MILLISECOND;
/// No path that the tracer looks for is longer.
const LONGEST_PATH_BYTES: usize = 64;
/// A program can learn the real time from these files, or find the vDSO by them.
const TELLTALE_FILES: [&str; 2] = ["/proc/self/auxv", "/proc/uptime"];

/// Serves `pid` until it and all its descendants have ended. It calls `answer` once, with the line that tells its
/// parent whether it could.
pub fn serve(pid: pid_t, folder: &Path, answer: impl Fn(&str)) -> Result<()> {
    let mut interceptor = attach::seize(pid, || Interceptor::new(pid, folder), answer)?;
    while let Some((thread, event)) = ptrace::next_event().doing("trace", "the command")? {
        interceptor.on_event(thread, &event).doing("write in", folder)?;
    }
    Ok(())
}

struct Interceptor {
    pretence: Pretence,
    log: File,
    substitutes: SubstituteFiles,
    file_times: NewFileTimes,
    threads: HashMap<pid_t, InterceptedThread>,
    /// New threads that are kept waiting until it is known who started them, and so what time it is for them.
    unclaimed: HashSet<pid_t>,
    /// The checksum of all times that have been told. It is a sum, so that the order of the threads does not count.
    clock_readings: u64,
    /// What has been reported as beyond reach.
    unreached: HashSet<String>,
}

struct InterceptedThread {
    clock: ThreadClock,
    /// Each request for fixed random numbers moves this on, so that the next gets others.
    entropy_draw: u64,
    /// The call that the thread is in, and what is to be done when it returns.
    pending: Option<(StoppedCall, OnReturn)>,
}

enum OnReturn {
    Correct(KernelQuestion),
    EndWait(TimedWait),
    Undo(RedirectedOpen),
}

impl Interceptor {
    fn new(pid: pid_t, folder: &Path) -> Result<Self> {
        let pretence = read_pretence(folder)?;
        let first =
            InterceptedThread { clock: ThreadClock::new(pretence.clock), entropy_draw: 0, pending: None };
        Ok(Self {
            log: File::create(folder.join(LOG)).doing("write in", folder)?,
            substitutes: SubstituteFiles::write(&pretence, folder)?,
            file_times: NewFileTimes::new(pretence.clock),
            threads: HashMap::from([(pid, first)]),
            unclaimed: HashSet::new(),
            clock_readings: 0,
            unreached: HashSet::new(),
            pretence,
        })
    }

    /// Deals with an event, and lets its thread go on. Only a failure to write the log is an error.
    fn on_event(&mut self, thread: pid_t, event: &ThreadEvent) -> io::Result<()> {
        let outcome = match event {
            ThreadEvent::Calls(call) => self.on_call(call),
            ThreadEvent::Returned(result) => self.on_return(thread, *result),
            ThreadEvent::Loaded(program) => self.on_new_program(thread, program),
            ThreadEvent::Started(child) => {
                self.on_new_thread(thread, *child);
                Ok(())
            }
            ThreadEvent::Woke if !self.threads.contains_key(&thread) => {
                self.unclaimed.insert(thread);
                return Ok(());
            }
            // The note is written while the thread still lives, so that it is there when the command has ended.
            ThreadEvent::Ends => return self.note_readings_and_resume(thread, event),
            ThreadEvent::Ended => {
                self.threads.remove(&thread);
                self.unclaimed.remove(&thread);
                Ok(())
            }
            ThreadEvent::Woke | ThreadEvent::Signalled(_) | ThreadEvent::Suspended => Ok(()),
        };
        // Any other error means that the thread was killed, or gave an address that the kernel will refuse too.
        if let Err(error) = outcome
            && error.kind() == io::ErrorKind::PermissionDenied
        {
            self.note_unreached(thread, "may not be inspected")?;
        }

        if self.threads.get(&thread).is_some_and(|known| known.pending.is_some()) {
            ptrace::resume_until_return(thread);
        } else {
            ptrace::resume(thread, event);
        }
        Ok(())
    }

    fn note_readings_and_resume(&mut self, thread: pid_t, event: &ThreadEvent) -> io::Result<()> {
        self.write(&InterceptorNote::ClockReadings(self.clock_readings))?;
        ptrace::resume(thread, event);
        Ok(())
    }

    fn on_new_thread(&mut self, parent: pid_t, child: pid_t) {
        let Some(parent) = self.threads.get_mut(&parent) else { return };
        // The child's random numbers must not be those that its parent or a sibling will get.
        parent.entropy_draw = parent.entropy_draw.wrapping_add(1);
        let entropy_draw = parent.entropy_draw.wrapping_mul(1_000_003);
        let clock = parent.clock.for_child();
        self.threads.insert(child, InterceptedThread { clock, entropy_draw, pending: None });
        if self.unclaimed.remove(&child) {
            ptrace::resume(child, &ThreadEvent::Woke);
        }
    }

    fn on_new_program(&mut self, thread: pid_t, program: &LoadedProgram) -> io::Result<()> {
        if let Some(former) = self.threads.remove(&program.former_thread) {
            self.threads.insert(thread, former);
        }
        if !program.is_native {
            return self.note_unreached(thread, "is built for another architecture");
        }
        vdso::hide_from_new_program(&TracedMemory::of(thread)?, program.stack_pointer)
    }

    fn on_call(&mut self, call: &StoppedCall) -> io::Result<()> {
        let on_return = match calls::question_of(call.number) {
            Some(KernelQuestion::Ring) => return self.note_unreached(call.thread, "uses io_uring"),
            Some(KernelQuestion::ProcessControl) if call.arguments[0] as i32 != vdso::PR_GET_AUXV => None,
            Some(KernelQuestion::Open(index)) => self.on_open(call, index)?.map(OnReturn::Undo),
            Some(question) => Some(OnReturn::Correct(question)),
            None => {
                let memory = TracedMemory::of(call.thread)?;
                TimedWait::begin(call, &memory, &self.thread(call.thread)?.clock)?.map(OnReturn::EndWait)
            }
        };
        if let Some(on_return) = on_return {
            self.thread(call.thread)?.pending = Some((call.clone(), on_return));
        }
        Ok(())
    }

    fn on_open(&mut self, call: &StoppedCall, index: usize) -> io::Result<Option<RedirectedOpen>> {
        let memory = TracedMemory::of(call.thread)?;
        let path = memory.read_string(call.arguments[index], LONGEST_PATH_BYTES)?;
        let path = String::from_utf8_lossy(&path);
        if TELLTALE_FILES.contains(&&*path) {
            self.note_unreached(call.thread, &format!("reads {path}"))?;
        }
        self.substitutes.redirect(call, index, &path, &memory)
    }

    fn on_return(&mut self, thread: pid_t, result: i64) -> io::Result<()> {
        let Some((call, on_return)) = self.thread(thread)?.pending.take() else { return Ok(()) };
        match on_return {
            // OpenMP moves to each core that it was told of, and gives up if the kernel does not know one.
            OnReturn::Correct(KernelQuestion::ChoiceOfCores) if result == -i64::from(libc::EINVAL) => {
                ptrace::set_result(thread, 0)
            }
            // A call that failed has left no answer.
            OnReturn::Correct(_) if result < 0 => Ok(()),
            OnReturn::Correct(question) => self.correct(&call, question, result as usize),
            OnReturn::EndWait(wait) => {
                wait.end(result, &TracedMemory::of(thread)?, &mut self.thread(thread)?.clock)
            }
            OnReturn::Undo(redirected) => redirected.undo(&call, &TracedMemory::of(thread)?),
        }
    }

    /// Replaces the answer that the kernel has given to a call.
    fn correct(&mut self, call: &StoppedCall, question: KernelQuestion, result: usize) -> io::Result<()> {
        let thread = call.thread;
        let memory = TracedMemory::of(thread)?;
        let [first, second, third, ..] = call.arguments;
        match question {
            KernelQuestion::Clock => {
                let time_ns = self.read_clock(thread, ClockSort::of(first as libc::clockid_t))?;
                memory.write_time(second, TimeLayout::Timespec, time_ns)
            }
            KernelQuestion::TimeOfDay => {
                memory.write_time(first, TimeLayout::Timeval, self.read_clock(thread, ClockSort::TimeOfDay)?)
            }
            KernelQuestion::Seconds => {
                let seconds = (self.read_clock(thread, ClockSort::TimeOfDay)? / SECOND) as i64;
                ptrace::set_result(thread, seconds)?;
                if first == 0 { Ok(()) } else { memory.write_word(first, seconds) }
            }
            KernelQuestion::ResourceUsage => {
                // The answer starts with the time spent in the program, and the time spent in the kernel.
                let used_ns = self.read_clock(thread, ClockSort::ProcessorTime)?;
                memory.write_time(second, TimeLayout::Timeval, used_ns)?;
                memory.write_time(second + size_of::<libc::timeval>() as u64, TimeLayout::Timeval, used_ns)
            }
            KernelQuestion::ProcessTimes => {
                let uptime_ticks = self.read_clock(thread, ClockSort::Uptime)? / CLOCK_TICK_NS;
                ptrace::set_result(thread, uptime_ticks as i64)?;
                let used_ticks = (self.read_clock(thread, ClockSort::ProcessorTime)? / CLOCK_TICK_NS) as i64;
                if first == 0 { Ok(()) } else { memory.write(first, &used_ticks.to_ne_bytes().repeat(4)) }
            }
            KernelQuestion::FileTimes(index, layout) => {
                self.file_times.correct(&memory, call.arguments[index], layout)
            }
            KernelQuestion::ProcessControl => vdso::hide_in_vector(&memory, second, third),
            KernelQuestion::Listing => match self.pretence.listing_order {
                Some(order) => order.apply(call, result, &memory),
                None => Ok(()),
            },
            KernelQuestion::HostName => match &self.pretence.host_name {
                Some(name) => {
                    let address = first + offset_of!(libc::utsname, nodename) as u64;
                    memory.write(address, format!("{name}\0").as_bytes())
                }
                None => Ok(()),
            },
            KernelQuestion::Cores => match self.pretence.cores {
                Some(cores) => {
                    let mask = core_mask(cores, result, second as usize);
                    memory.write(third, &mask)?;
                    ptrace::set_result(thread, mask.len() as i64)
                }
                None => Ok(()),
            },
            KernelQuestion::Entropy => {
                let draw = &mut self.thread(thread)?.entropy_draw;
                *draw = draw.wrapping_add(1);
                memory.write(first, &substitutes::fixed_entropy(*draw, result))
            }
            KernelQuestion::Open(_) | KernelQuestion::Ring | KernelQuestion::ChoiceOfCores => Ok(()),
        }
    }

    fn read_clock(&mut self, thread: pid_t, sort: ClockSort) -> io::Result<i128> {
        let time_ns = self.thread(thread)?.clock.read(sort);
        self.clock_readings = self.clock_readings.wrapping_add(time_ns as u64);
        Ok(time_ns)
    }

    fn thread(&mut self, thread: pid_t) -> io::Result<&mut InterceptedThread> {
        self.threads.get_mut(&thread).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Notes that the program which a thread runs may escape the pretence. `why` ends a sentence about the program.
    fn note_unreached(&mut self, thread: pid_t, why: &str) -> io::Result<()> {
        let name = fs::read_to_string(format!("/proc/{thread}/comm")).unwrap_or_else(|_| "a program".into());
        let what = format!("{} {why}", name.trim_end());
        if self.unreached.insert(what.clone()) {
            self.write(&InterceptorNote::Unreached(what))?;
        }
        Ok(())
    }

    fn write(&mut self, note: &InterceptorNote) -> io::Result<()> {
        self.log.write_all(&serde_json::to_vec(note)?)
    }
}

/// Returns a mask with one bit for each of so many cores. It covers the kernel's own, and fits into the room given.
fn core_mask(cores: usize, kernel_bytes: usize, room_bytes: usize) -> Vec<u8> {
    let mut mask = vec![0; kernel_bytes.max(cores.div_ceil(64) * 8)];
    for core in 0..cores {
        mask[core / 8] |= 1 << (core % 8);
    }
    mask.truncate(room_bytes);
    mask
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_of_cores_grows_only_as_far_as_there_is_room() {
        assert_eq!(core_mask(9, 8, 128), [255, 1, 0, 0, 0, 0, 0, 0]);
        assert_eq!(core_mask(65, 8, 128).len(), 16);
        assert_eq!(core_mask(65, 8, 8), [255; 8]);
    }
}
