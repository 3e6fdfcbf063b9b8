//! Turns signals into an orderly stop: children hear them, and the ledger records what happened.

use std::{
    io,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, AtomicI32, Ordering},
    },
};

use rustix::process::{Pid, Signal};
use signal_hook::{
    iterator::{SignalsInfo, exfiltrator::WithOrigin},
    low_level::{
        self,
        siginfo::{Cause, Origin},
    },
};

use super::process;
use crate::base::error::{ErrorKind, Fact, Result};

/// These signals ask us to stop.
const STOPS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// Slurm sends these signals before a time limit, so that a job can save its state. They are only passed on.
const MESSAGES: [Signal; 2] = [Signal::USR1, Signal::USR2];

/// Whether a signal has asked us to stop. The handler itself sets this, a moment before the watching thread wakes.
static STOP_WAS_CAUGHT: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// The number of the latest signal that asked us to stop, or 0 if none has.
static STOPPED_BY: AtomicI32 = AtomicI32::new(0);
/// Whether the latest signal that asked us to stop was a Ctrl-C at the terminal.
static TYPED_INTERRUPT: AtomicBool = AtomicBool::new(false);
/// The commands to which signals are passed on. Each is here for as long as its [`Forwarding`] lives.
static COMMANDS: Mutex<Vec<KeptCommand>> = Mutex::new(Vec::new());

/// A command, and the child of ours below which it and all its descendants stay.
#[derive(Clone, Copy, PartialEq)]
struct KeptCommand {
    keeper: Pid,
    command: Pid,
}

#[derive(Debug, thiserror::Error)]
pub enum SignalError {
    #[error("cannot catch signals: {source}")]
    CannotCatch { source: io::Error },
    #[error("interrupted by {}", name(*signal))]
    Interrupted { signal: i32 },
}

impl Fact for SignalError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::CannotCatch { .. } => ErrorKind::Unavailable,
            Self::Interrupted { .. } => ErrorKind::Failed,
        }
    }
}

/// Returns the numbers of those `signals` that we may catch. One that our parent had us ignore, as `nohup` does,
/// stays ignored.
fn not_ignored<'a>(signals: impl Iterator<Item = &'a Signal>) -> Vec<i32> {
    // Bit n − 1 of this mask is set if signal n is ignored.
    let ignored_mask = match super::own_status("SigIgn") {
        Some(hex) => u64::from_str_radix(&hex, 16).unwrap_or(0),
        None => 0,
    };
    let is_ignored = |signal: i32| (ignored_mask >> (signal - 1)) & 1 == 1;
    signals.map(|signal| signal.as_raw()).filter(|&signal| !is_ignored(signal)).collect()
}

/// Installs handlers for `signals`.
fn catch<'a>(signals: impl Iterator<Item = &'a Signal>) -> Result<SignalsInfo<WithOrigin>> {
    SignalsInfo::new(not_ignored(signals)).map_err(|source| SignalError::CannotCatch { source }.into())
}

/// Starts to catch signals. From then on a signal does not end this process: it is passed on to the children,
/// and makes [`check`] fail.
pub fn watch() -> Result<()> {
    let mut signals = catch(STOPS.iter().chain(&MESSAGES))?;
    std::thread::spawn(move || {
        for origin in &mut signals {
            note_and_forward(&origin);
        }
    });
    for signal in not_ignored(STOPS.iter()) {
        signal_hook::flag::register(signal, Arc::clone(&STOP_WAS_CAUGHT))
            .map_err(|source| SignalError::CannotCatch { source })?;
    }
    Ok(())
}

fn note_and_forward(origin: &Origin) {
    let signal = Signal::from_named_raw(origin.signal).expect("only named signals are caught");
    let is_typed = origin.cause == Cause::Kernel && signal != Signal::HUP;
    let is_stop = STOPS.contains(&signal);

    // The stop is noted before the children are listed. A child that is added later finds the note, in
    // `Forwarding::to`.
    if is_stop {
        TYPED_INTERRUPT.store(is_typed && signal == Signal::INT, Ordering::SeqCst);
        STOPPED_BY.store(origin.signal, Ordering::SeqCst);
    }
    // A key press reaches the whole process group, so the children have it already.
    if is_typed {
        return;
    }
    for kept in COMMANDS.lock().unwrap().iter() {
        let mut hearers = process::descendants(kept.keeper);
        // A message would kill the processes that do not expect it, so only the command itself gets one.
        if !is_stop {
            hearers.retain(|&pid| pid == kept.command);
        }
        process::signal_all(&hearers, signal);
    }
}

/// Is called instead of [`watch`], by a process that must outlive a command which is asked to stop. The signals
/// are caught and not ignored, because the programs that this process starts would go on ignoring them.
pub fn outlast() -> Result<()> {
    for signal in not_ignored(STOPS.iter().chain(&MESSAGES)) {
        signal_hook::flag::register(signal, Arc::default())
            .map_err(|source| SignalError::CannotCatch { source })?;
    }
    Ok(())
}

/// Is called instead of [`watch`]. A signal to stop then ends this process as usual, but only once `prepare` has
/// returned, and while its result is still held. A second signal does not wait for that.
pub fn before_dying<T>(prepare: impl FnOnce() -> T + Send + 'static) -> Result<()> {
    let mut signals = catch(STOPS.iter())?;
    std::thread::spawn(move || {
        let mut stops = signals.forever();
        let Some(first) = stops.next() else { return };
        // `prepare` may block, so it gets a thread of its own, and this one goes on listening.
        std::thread::spawn(move || {
            let _held = prepare();
            die_of(first.signal);
        });
        if let Some(second) = stops.next() {
            die_of(second.signal);
        }
    });
    Ok(())
}

fn die_of(signal: i32) -> ! {
    // The first process of a container cannot die of a signal of its own.
    if std::process::id() != 1 {
        let _ = low_level::emulate_default_handler(signal);
    }
    // A shell reports death by a signal with this code.
    low_level::exit(128 + signal)
}

/// Returns the signal that asked us to stop, if one did.
pub fn stopped_by() -> Option<i32> {
    // Ctrl-C ends a child at once, which we may see before the watching thread has noted the signal. Without this
    // wait, the stage would be recorded as failed instead of interrupted.
    while STOP_WAS_CAUGHT.load(Ordering::SeqCst) && STOPPED_BY.load(Ordering::SeqCst) == 0 {
        std::thread::yield_now();
    }
    match STOPPED_BY.load(Ordering::SeqCst) {
        0 => None,
        signal => Some(signal),
    }
}

/// Fails once we are asked to stop. Long loops call it.
pub fn check() -> Result<()> {
    match stopped_by() {
        Some(signal) => Err(SignalError::Interrupted { signal }.into()),
        None => Ok(()),
    }
}

/// Dies of Ctrl-C if that is what stopped us. A shell only leaves its loop for a child that does.
pub fn honour_typed_interrupt() {
    if TYPED_INTERRUPT.load(Ordering::SeqCst) {
        let _ = low_level::emulate_default_handler(Signal::INT.as_raw());
    }
}

/// Returns a signal's name, such as `SIGTERM`.
pub fn name(signal: i32) -> String {
    match low_level::signal_name(signal) {
        Some(name) => name.to_owned(),
        None => format!("signal {signal}"),
    }
}

/// Passes signals on to a command and its descendants, until this value is dropped.
pub struct Forwarding(KeptCommand);

impl Forwarding {
    pub fn to(keeper: Pid, command: Pid) -> Self {
        let kept = KeptCommand { keeper, command };
        COMMANDS.lock().unwrap().push(kept);
        // The signal may have come while the command was being started.
        if let Some(signal) = stopped_by().and_then(Signal::from_named_raw) {
            process::signal_all(&process::descendants(keeper), signal);
        }
        Self(kept)
    }
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        COMMANDS.lock().unwrap().retain(|&kept| kept != self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interruption_gives_the_signals_name_or_else_its_number() {
        assert_eq!(SignalError::Interrupted { signal: libc::SIGTERM }.to_string(), "interrupted by SIGTERM");
        assert_eq!(SignalError::Interrupted { signal: 200 }.to_string(), "interrupted by signal 200");
    }
}
