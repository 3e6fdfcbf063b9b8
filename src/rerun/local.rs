//! Replays on this host, several stages at a time.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering},
};

use super::{ReplayTask, Replayed, Replayer, RunPart};
use crate::base::notice::Activity;

impl Replayer<'_> {
    /// Returns one result for each task, in their order.
    ///
    /// The tasks begin in that order too. A chain relies on this, since each of its stages waits for earlier ones.
    pub(super) fn replay_on_this_host(&self, tasks: &[ReplayTask<'_>], at_once: usize) -> Vec<Replayed> {
        let next_position = AtomicUsize::new(0);
        let results = Mutex::new(Vec::new());
        let work = || {
            loop {
                let position = next_position.fetch_add(1, Ordering::Relaxed);
                let Some(&task) = tasks.get(position) else { break };
                let activity = Activity::start(label(task));
                let replayed = self.replay(task, &|line| activity.say(line));
                results.lock().unwrap().push((position, replayed));
            }
        };
        // Stages wait on child processes, so they get threads of their own and leave rayon's pool to arithmetic.
        std::thread::scope(|scope| {
            for _ in 0..at_once.min(tasks.len()) {
                scope.spawn(work);
            }
        });

        let mut results = results.into_inner().unwrap();
        results.sort_by_key(|(position, _)| *position);
        results.into_iter().map(|(_, replayed)| replayed).collect()
    }
}

fn label(task: ReplayTask<'_>) -> String {
    let name = &task.run.name;
    match task.part {
        None => name.to_string(),
        Some(RunPart::Ends) => format!("{name} start and end"),
        Some(RunPart::Span(span)) => format!("{name} {}..{}", span.from, span.to),
    }
}
