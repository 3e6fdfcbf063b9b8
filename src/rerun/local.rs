//! Replays on this host, several stages at a time.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering},
};

use stagelog_replay::history::Success;

use super::{Replayed, Replayer};
use crate::base::notice::Activity;

impl Replayer<'_> {
    /// Returns one result for each run, in the order of `runs`.
    ///
    /// The runs begin in that order too. A chain relies on this, since each of its stages waits for earlier ones.
    pub(super) fn replay_on_this_host(&self, runs: &[Success], at_once: usize) -> Vec<Replayed> {
        let next_position = AtomicUsize::new(0);
        let results = Mutex::new(Vec::new());
        let work = || {
            loop {
                let position = next_position.fetch_add(1, Ordering::Relaxed);
                let Some(run) = runs.get(position) else { break };
                let activity = Activity::start(&run.name);
                let replayed = self.replay(run, &|line| activity.say(line));
                results.lock().unwrap().push((position, replayed));
            }
        };
        // Stages wait on child processes, so they get threads of their own and leave rayon's pool to arithmetic.
        std::thread::scope(|scope| {
            for _ in 0..at_once.min(runs.len()) {
                scope.spawn(work);
            }
        });

        let mut results = results.into_inner().unwrap();
        results.sort_by_key(|(position, _)| *position);
        results.into_iter().map(|(_, replayed)| replayed).collect()
    }
}
