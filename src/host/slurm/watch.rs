//! Waits for jobs: paces the questions to Slurm, and turns a signal into what it means for the jobs.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    SlurmError, Submission,
    client::{self, SlurmTask},
};
use crate::base::{error::Result, notice, os::signals};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The controller serves a whole cluster, so a long job is asked about rarely.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// One command's wait for its jobs.
#[derive(Default)]
pub struct Watch {
    /// How often Slurm has been asked. The pause grows with it.
    rounds: u32,
    has_cancelled: bool,
    /// Whether Slurm gave no answer last time. The user hears of each outage once.
    is_cut_off: bool,
}

impl Watch {
    /// Waits a while, and brings the submissions' states up to date. Ctrl-C cancels them. Any other signal, as from
    /// a lost terminal, leaves them running and is an error.
    pub fn next<'a>(&mut self, submissions: impl Iterator<Item = &'a mut Submission>) -> Result<()> {
        let mut submissions: Vec<_> = submissions.collect();
        self.pause();
        self.heed_signal(&submissions)?;
        self.refresh(&mut submissions)
    }

    fn pause(&mut self) {
        let pause = (FIRST_PAUSE + FIRST_PAUSE * self.rounds / 8).min(LONGEST_PAUSE);
        self.rounds += 1;
        let since = Instant::now();
        while since.elapsed() < pause {
            // A signal stays set, so it cuts the pause short only until it has been acted on.
            if signals::stopped_by().is_some() && !self.has_cancelled {
                return;
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    fn heed_signal(&mut self, submissions: &[&mut Submission]) -> Result<()> {
        let Some(signal) = signals::stopped_by() else { return Ok(()) };
        if signal != libc::SIGINT {
            return signals::check().map_err(|source| SlurmError::LeftRunning { source }.into());
        }
        if !self.has_cancelled {
            for (cluster, submissions) in by_cluster(submissions) {
                let ids: Vec<_> = submissions.iter().map(|submission| submission.id).collect();
                client::cancel(&ids, cluster)?;
            }
            notice::note("cancelled the jobs; waiting for them to end");
            self.has_cancelled = true;
            // The jobs will end soon, so the pauses start short again.
            self.rounds = 0;
        }
        Ok(())
    }

    fn refresh(&mut self, submissions: &mut [&mut Submission]) -> Result<()> {
        match tasks_of(submissions) {
            Ok(tasks) => {
                for submission in submissions {
                    submission.update(&tasks);
                }
                self.is_cut_off = false;
            }
            // The user wants to leave, and must not be kept waiting for a controller that is down.
            Err(error) if self.has_cancelled => return Err(error),
            Err(error) => {
                if !self.is_cut_off {
                    notice::note(format_args!("waiting for Slurm: {error}"));
                }
                self.is_cut_off = true;
            }
        }
        Ok(())
    }
}

/// Asks each cluster for the tasks of the submissions that it has.
fn tasks_of(submissions: &[&mut Submission]) -> Result<Vec<SlurmTask>> {
    let mut tasks = Vec::new();
    for (cluster, submissions) in by_cluster(submissions) {
        let names: Vec<_> = submissions.iter().map(|submission| submission.name.as_str()).collect();
        tasks.extend(client::tasks(&names, cluster)?);
    }
    Ok(tasks)
}

fn by_cluster<'a>(submissions: &'a [&mut Submission]) -> BTreeMap<Option<&'a str>, Vec<&'a Submission>> {
    let mut groups: BTreeMap<_, Vec<&Submission>> = BTreeMap::new();
    for submission in submissions {
        groups.entry(submission.cluster.as_deref()).or_default().push(submission);
    }
    groups
}
