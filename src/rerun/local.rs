//! Replays on this host, several stages at a time.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering},
};

use stagelog_replay::history::Success;

use super::{Replayed, Replayer};
use crate::base::notice::Activity;

impl Replayer<'_> {
    /// Stages wait on children, so they get threads of their own and leave the pool to the arithmetic.
    pub fn replay_all(&self, runs: &[Success], jobs: usize) -> Vec<Replayed> {
        let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            while let at = next.fetch_add(1, Ordering::Relaxed)
                && let Some(run) = runs.get(at)
            {
                let activity = Activity::start(&run.name);
                let replayed = self.replay(run, &|line| activity.say(line));
                results.lock().unwrap().push((at, replayed));
            }
        };
        std::thread::scope(|scope| (0..jobs.min(runs.len())).for_each(|_| drop(scope.spawn(work))));
        let mut results = results.into_inner().unwrap();
        results.sort_by_key(|(at, _)| *at);
        results.into_iter().map(|(_, replayed)| replayed).collect()
    }
}
