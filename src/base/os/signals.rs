//! Turns signals into an orderly stop: children hear them, and the ledger records what happened.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, AtomicI32, Ordering},
};

use rustix::process::{Pid, Signal};
use signal_hook::{
    iterator::{SignalsInfo, exfiltrator::WithOrigin},
    low_level::{self, siginfo::Cause},
};

use super::process;
use crate::base::error::{Error, Result};

const STOPS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// Slurm sends these before a time limit, so that a job can save its state.
const MESSAGES: [Signal; 2] = [Signal::USR1, Signal::USR2];

static STOPPED_BY: AtomicI32 = AtomicI32::new(0);
static TYPED_INTERRUPT: AtomicBool = AtomicBool::new(false);
static CHILDREN: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// Those that our parent ignores, as `nohup` does, stay ignored.
fn catch<'a>(signals: impl Iterator<Item = &'a Signal>) -> Result<SignalsInfo<WithOrigin>> {
    let ignored =
        super::own_status("SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    SignalsInfo::new(signals.map(|signal| signal.as_raw()).filter(|signal| ignored >> (signal - 1) & 1 == 0))
        .map_err(|error| Error::unavailable(format!("cannot catch signals: {error}")))
}

/// Starts to catch signals.
pub fn watch() -> Result<()> {
    let mut signals = catch(STOPS.iter().chain(&MESSAGES))?;
    std::thread::spawn(move || {
        for origin in &mut signals {
            let signal = Signal::from_named_raw(origin.signal).expect("only named signals are caught");
            // A key press reaches the whole process group, so the children have it already.
            let typed = origin.cause == Cause::Kernel && signal != Signal::HUP;
            let stops = STOPS.contains(&signal);
            if stops {
                TYPED_INTERRUPT.store(typed && signal == Signal::INT, Ordering::SeqCst);
                STOPPED_BY.store(origin.signal, Ordering::SeqCst);
            }
            for &child in CHILDREN.lock().unwrap().iter().filter(|_| !typed) {
                process::signal_all(&if stops { process::tree(child) } else { vec![child] }, signal);
            }
        }
    });
    Ok(())
}

/// Instead of [`watch`]: a signal to stop ends us as ever, but only once we hold what `prepare` gives. A second one
/// does not wait for that.
pub fn before_dying<T>(prepare: impl FnOnce() -> T + Send + 'static) -> Result<()> {
    let mut signals = catch(STOPS.iter())?;
    std::thread::spawn(move || {
        let mut stops = signals.forever().map(|origin| origin.signal);
        let Some(first) = stops.next() else { return };
        std::thread::spawn(move || {
            let _held = prepare();
            die_of(first)
        });
        stops.for_each(die_of);
    });
    Ok(())
}

fn die_of(signal: i32) {
    // The first process of a container cannot die of a signal of its own.
    if std::process::id() != 1 {
        let _ = low_level::emulate_default_handler(signal);
    }
    low_level::exit(128 + signal)
}

/// The signal that asked us to stop, if one did.
pub fn stopped_by() -> Option<i32> {
    Some(STOPPED_BY.load(Ordering::SeqCst)).filter(|&signal| signal != 0)
}

/// Fails once we are asked to stop. Long loops call it.
pub fn check() -> Result<()> {
    stopped_by().map_or(Ok(()), |signal| Err(Error::failed(format!("interrupted by {}", name(signal)))))
}

/// Dies of Ctrl-C if that is what stopped us. A shell only leaves its loop for a child that does.
pub fn honour_typed_interrupt() {
    if TYPED_INTERRUPT.load(Ordering::SeqCst) {
        let _ = low_level::emulate_default_handler(Signal::INT.as_raw());
    }
}

pub fn name(signal: i32) -> String {
    low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// Passes signals on to a child, until dropped.
pub struct Forwarding(Pid);

impl Forwarding {
    pub fn to(child: Pid) -> Self {
        CHILDREN.lock().unwrap().push(child);
        // The signal may have come while the child was being started.
        if let Some(signal) = stopped_by().and_then(Signal::from_named_raw) {
            process::signal_all(&process::tree(child), signal);
        }
        Self(child)
    }
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        CHILDREN.lock().unwrap().retain(|&child| child != self.0);
    }
}
