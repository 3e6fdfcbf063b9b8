//! Replays on Slurm, with one array of jobs for all stages that ask for the same resources.
//!
//! The submitter has audited the ledger, and signs the verdicts. A job needs only objects, each of which it checks.

use std::{collections::BTreeMap, num::NonZeroUsize};

use ledger_schema::{KeyId, LedgerId, ObjectRef};
use serde::{Deserialize, Serialize};
use stagelog_replay::history::Success;

use super::{ReplayTask, Replayed, Replayer, RunPart};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        notice::Activity,
        os::signals,
        text,
    },
    host::slurm::{Cluster, SlurmRequest, Submission, Watch},
    store::objects::Objects,
};

/// Slurm's default `MaxArraySize` allows this many tasks in an array.
const LONGEST_ARRAY: usize = 1000;

/// What an array is to do.
#[derive(Serialize, Deserialize)]
pub struct ReplayOrder {
    pub ledger: LedgerId,
    pub own_keys: Vec<KeyId>,
    runs: Vec<Success>,
    /// For each task, the position of its run, and the part of that run. An earlier release has one run for each task.
    #[serde(default)]
    tasks: Vec<(usize, Option<RunPart>)>,
}

impl ReplayOrder {
    pub fn task(&self, number: usize) -> ReplayTask<'_> {
        let (position, part) = self.tasks.get(number).copied().unwrap_or((number, None));
        ReplayTask { run: &self.runs[position], part }
    }
}

/// An array that Slurm has accepted.
struct ReplayArray {
    submission: Submission,
    /// For each task, its position among all tasks of the replay.
    positions: Vec<usize>,
}

impl ReplayArray {
    /// Returns the numbers of the tasks that have not ended.
    fn open_tasks(&self) -> impl Iterator<Item = usize> {
        (0..self.positions.len()).filter(|&task| !self.submission.state(task).is_over())
    }

    fn is_open(&self) -> bool {
        self.open_tasks().next().is_some()
    }
}

/// Arrays that have ended. Their answers stay on disk for a later command until they are discarded.
#[derive(Default)]
pub struct ReplayArrays(Vec<ReplayArray>);

impl ReplayArrays {
    /// Removes the answers. Call this only when their verdicts are signed or reported.
    pub fn discard(self) {
        for array in self.0 {
            array.submission.discard();
        }
    }
}

/// How an attempt to start an array went.
enum ArrayStart {
    Accepted(Box<Submission>),
    /// Slurm did not take the array. Its stages are not replayable, and the other arrays go on.
    Refused(Error),
}

impl Replayer<'_> {
    /// Returns one result for each task, in their order.
    pub(super) fn replay_on_cluster(
        &self,
        cluster: &Cluster,
        tasks: &[ReplayTask<'_>],
        at_once: Option<NonZeroUsize>,
    ) -> Result<(Vec<Replayed>, ReplayArrays)> {
        let mut results_by_position = BTreeMap::new();
        let mut positions_by_request = BTreeMap::<SlurmRequest, Vec<usize>>::new();
        for (position, &ReplayTask { run, .. }) in tasks.iter().enumerate() {
            match self.allowed_job(run) {
                Ok(job) => {
                    let request = job.slurm_request(self.run_options.device);
                    positions_by_request.entry(request).or_default().push(position);
                }
                Err(refusal) => {
                    results_by_position.insert(position, self.not_replayed(run, refusal));
                }
            }
        }

        let mut arrays: Vec<ReplayArray> = Vec::new();
        for (request, all_positions) in &positions_by_request {
            for positions in all_positions.chunks(LONGEST_ARRAY) {
                let mut request = request.clone().array_of(positions.len(), at_once);
                // Slurm limits the running tasks of each array apart, so under a limit the arrays take turns.
                if at_once.is_some()
                    && let Some(previous) = arrays.last()
                {
                    request.after_end.extend([previous.submission.id]);
                }
                let array_tasks: Vec<_> = positions.iter().map(|&position| tasks[position]).collect();
                match self.start_array(cluster, &array_tasks, &request)? {
                    ArrayStart::Accepted(submission) => {
                        arrays.push(ReplayArray { submission: *submission, positions: positions.to_vec() });
                    }
                    ArrayStart::Refused(refusal) => {
                        for &position in positions {
                            results_by_position
                                .insert(position, self.not_replayed(tasks[position].run, refusal.clone()));
                        }
                    }
                }
            }
        }

        let activity = Activity::start("Slurm");
        await_arrays(&mut arrays, &activity)?;
        for ReplayArray { submission, positions } in &mut arrays {
            for (task, &position) in positions.iter().enumerate() {
                results_by_position
                    .insert(position, self.collect_answer(submission, task, tasks[position].run)?);
            }
        }
        Ok((results_by_position.into_values().collect(), ReplayArrays(arrays)))
    }

    /// Submits an array, or picks up the one that an earlier command left.
    fn start_array(
        &self,
        cluster: &Cluster,
        tasks: &[ReplayTask<'_>],
        request: &SlurmRequest,
    ) -> Result<ArrayStart> {
        let mut order = ReplayOrder {
            ledger: self.ledger,
            own_keys: self.own_keys.clone(),
            runs: Vec::new(),
            tasks: Vec::new(),
        };
        for task in tasks {
            // The parts of one run follow each other, and share its record.
            if order.runs.last().is_none_or(|last| last.index != task.run.index) {
                order.runs.push(task.run.clone());
            }
            order.tasks.push((order.runs.len() - 1, task.part));
        }
        let noun = if order.runs.len() == tasks.len() { "stage" } else { "rerun" };
        let stages = text::count(tasks.len(), noun);
        // Only the very same command may take an array's answers for its own.
        let arguments: Vec<_> = std::env::args_os().skip(1).collect();
        let subject = format!("{arguments:?} {}", text::json_line(&order));

        if let Some(submission) = cluster.resume(&subject)? {
            notice::note(format_args!("picked up job {}, with {stages}", submission.id));
            return Ok(ArrayStart::Accepted(Box::new(submission)));
        }
        match cluster.submit(&subject, "replay", &order, request) {
            Ok(submission) => {
                notice::note(format_args!("submitted {stages} as job {}", submission.id));
                Ok(ArrayStart::Accepted(Box::new(submission)))
            }
            Err(refusal) => Ok(ArrayStart::Refused(refusal)),
        }
    }

    /// Reads the answer of a task that has ended, and copies its logs into the store for evidence.
    fn collect_answer(&self, submission: &mut Submission, task: usize, run: &Success) -> Result<Replayed> {
        let (report, answer) = submission.answer::<Replayed>(task);
        let mut replayed = match answer {
            Ok(replayed) => replayed,
            Err(error) => {
                let mut replayed = self.not_replayed(run, error);
                replayed.explanation.last_lines = submission.new_lines(task);
                replayed
            }
        };
        replayed.explanation.job = Some(report);

        let job_store = Objects::lockless(submission.folder());
        let batch = self.evidence.batch();
        let copy_log = |log: &mut Option<ObjectRef>| -> Result<()> {
            // After Ctrl-C nothing can be copied any more, and the verdict is still worth keeping.
            if signals::stopped_by().is_some() {
                *log = None;
            }
            if let Some(log) = log {
                batch.put_from(&job_store, log)?;
            }
            Ok(())
        };
        if let Some(evidence) = &mut replayed.event.evidence {
            copy_log(&mut evidence.stdout)?;
            copy_log(&mut evidence.stderr)?;
        }
        batch.commit()?;
        Ok(replayed)
    }
}

/// Waits until every task has ended, and shows how many are left.
fn await_arrays(arrays: &mut [ReplayArray], activity: &Activity) -> Result<()> {
    let mut watch = Watch::default();
    while arrays.iter().any(ReplayArray::is_open) {
        let open_arrays = arrays.iter_mut().filter(|array| array.is_open());
        watch.next(open_arrays.map(|array| &mut array.submission))?;

        let tasks_left: usize = arrays.iter().map(|array| array.open_tasks().count()).sum();
        for array in arrays.iter() {
            if let Some(task) = array.open_tasks().next() {
                activity.say(&format!("{tasks_left} left; {}", array.submission.progress(task)));
                break;
            }
        }
    }
    Ok(())
}
