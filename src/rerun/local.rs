//! Replays on this host, several stages at a time.

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering},
};

use stagelog_replay::steps::RecordedSteps;

use super::{ReplayTask, Replayed, Replayer, RunPart};
use crate::base::notice::Activity;

impl Replayer<'_> {
    /// Returns one result for each task, in their order.
    ///
    /// The tasks begin in that order too. A chain relies on this, since each of its stages waits for earlier ones.
    pub(super) fn replay_on_this_host(&self, tasks: &[ReplayTask<'_>], at_once: usize) -> Vec<Replayed> {
        // Two reruns of one distributed training would meet at its port, unless each has a network of its own.
        let at_once = if !self.sealed && tasks.iter().any(is_part_of_distributed) { 1 } else { at_once };
        let next_position = AtomicUsize::new(0);
        let results = Mutex::new(Vec::new());
        let work = || {
            loop {
                let position = next_position.fetch_add(1, Ordering::Relaxed);
                let Some(&task) = tasks.get(position) else { break };
                let replayed = self.replay_shown(task);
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
        if at_once > 1 {
            // The parts of one run may have fought over memory or a port, which says nothing against the record.
            for (position, replayed) in &mut results {
                if tasks[*position].part.is_some() && replayed.explanation.has_crashed {
                    *replayed = self.replay_shown(tasks[*position]);
                }
            }
        }
        results.into_iter().map(|(_, replayed)| replayed).collect()
    }

    fn replay_shown(&self, task: ReplayTask<'_>) -> Replayed {
        let activity = Activity::start(label(task));
        self.replay(task, &|line| activity.say(line))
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

fn is_part_of_distributed(task: &ReplayTask<'_>) -> bool {
    task.part.is_some() && matches!(RecordedSteps::of(task.run), Some(Ok(steps)) if steps.ranks().len() > 1)
}
