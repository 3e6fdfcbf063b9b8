//! Changes what the kernel tells a command: the time, the order of listings, the names of the host and the user, the
//! number of cores, and random numbers. Experiments use this to vary what no variable reaches.
//!
//! A seccomp filter stops the command at each call that asks for one of those. A tracer lets the kernel do the call,
//! and then corrects its answer. The tracer also hides the vDSO from each new program, which must then ask the kernel
//! for the time. So this reaches static programs and those in Go too, needs no rights, and changes nothing outside
//! the command.
//!
//! Invariant: a program that is known to be beyond the tracer's reach is named in the [`InterceptionReport`].

mod calls;
mod clock;
mod file_times;
mod interceptor;
mod listing;
mod memory;
pub mod redirect;
mod substitutes;
mod vdso;
mod waits;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use self::{clock::SteppedClock, interceptor::serve, listing::ListingOrder};
use super::attach;
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// The names of the two files in the tracer's folder: its [`Pretence`], and its log of [`InterceptorNote`]s.
const PRETENCE: &str = "pretence";
const LOG: &str = "log";

/// What a command is told in place of the truth. What is `None` is left as it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pretence {
    pub clock: SteppedClock,
    pub listing_order: Option<ListingOrder>,
    pub host_name: Option<String>,
    /// The name that `/etc/passwd` has for the command's user.
    pub user_name: Option<String>,
    pub cores: Option<usize>,
    /// Whether the system gives the same random numbers in each run.
    pub fixed_entropy: bool,
}

impl Pretence {
    /// Returns a pretence that changes only the clock.
    pub fn of(clock: SteppedClock) -> Self {
        Self {
            clock,
            listing_order: None,
            host_name: None,
            user_name: None,
            cores: None,
            fixed_entropy: false,
        }
    }
}

/// A pretence for one run of a command.
#[derive(Clone, Serialize, Deserialize)]
pub struct Interception {
    pub pretence: Pretence,
    /// This empty folder gets the tracer's files.
    pub folder: PathBuf,
}

/// What the tracer saw of one run.
#[derive(Default)]
pub struct InterceptionReport {
    /// A checksum of all times that the command was told. Threads that wait for each other may read the clock more
    /// often in one run than in another, and then this differs.
    pub clock_readings: u64,
    /// What the tracer could not reach, in words.
    pub unreached: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
enum InterceptorNote {
    /// The checksum of the times that have been told so far.
    ClockReadings(u64),
    Unreached(String),
}

impl Interception {
    /// Puts this process, and all that it will start, under a new tracer.
    pub(super) fn apply_to_this_process(&self) -> Result<()> {
        let path = self.folder.join(PRETENCE);
        let text = serde_json::to_vec(&self.pretence).doing("write", &path)?;
        fs::write(&path, text).doing("write", &path)?;
        attach::start_tracer("intercept", &[&self.folder], &calls::watched(&self.pretence))
    }

    /// Reads what the tracer has noted. Call this once the command has ended.
    pub fn report(&self) -> Result<InterceptionReport> {
        let path = self.folder.join(LOG);
        // A stage may fail before its command starts, and then there is no log.
        let log = files::if_present(fs::read(&path)).doing("read", &path)?.unwrap_or_default();
        let mut report = InterceptionReport::default();
        for note in serde_json::Deserializer::from_slice(&log).into_iter() {
            match note {
                Ok(InterceptorNote::ClockReadings(checksum)) => report.clock_readings = checksum,
                Ok(InterceptorNote::Unreached(what)) => {
                    report.unreached.insert(what);
                }
                // A child of the command may still be running, and the tracer may be in the middle of a note.
                Err(_) => break,
            }
        }
        Ok(report)
    }
}

fn read_pretence(folder: &Path) -> Result<Pretence> {
    let path = folder.join(PRETENCE);
    let text = fs::read(&path).doing("read", &path)?;
    serde_json::from_slice(&text).doing("read", &path)
}
