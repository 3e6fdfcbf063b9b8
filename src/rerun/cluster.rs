//! Replays on Slurm: an array of jobs for all stages that ask for the same resources.
//!
//! The submitter has audited the ledger, and signs the verdicts. A job needs only objects, each of which it checks.

use std::{collections::BTreeMap, num::NonZeroUsize};

use ledger_schema::{KeyId, LedgerId};
use serde::{Deserialize, Serialize};
use stagelog_replay::history::Success;

use super::{Replayed, Replayer, trial};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        notice::Activity,
        os::signals,
        text,
        text::count,
    },
    host::slurm::{Cluster, Request, Submission, Watch},
    store::objects::Objects,
};

/// Slurm's default `MaxArraySize` allows so many.
const LONGEST_ARRAY: usize = 1000;

/// What an array is to do: a run for each task.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub ledger: LedgerId,
    pub own_keys: Vec<KeyId>,
    pub runs: Vec<Success>,
}

/// An array, with the positions of its runs.
type Array = (Submission, Vec<usize>);

/// Arrays that have ended. Their answers stay for a later command until they are discarded.
#[derive(Default)]
pub struct Arrays(Vec<Array>);

impl Arrays {
    pub fn discard(self) {
        self.0.into_iter().for_each(|(batch, _)| batch.discard());
    }
}

impl Replayer<'_> {
    pub fn replay_on(
        &self,
        cluster: &Cluster,
        runs: &[Success],
        at_once: Option<NonZeroUsize>,
    ) -> Result<(Vec<Replayed>, Arrays)> {
        let (mut results, mut alike) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (at, run) in runs.iter().enumerate() {
            match trial::job(run).and_then(|job| self.check_allowed(run, &job).map(|()| job)) {
                Ok(job) => alike.entry(job.slurm_request(self.run_options.device)).or_default().push(at),
                Err(refusal) => drop(results.insert(at, self.not_replayed(run, refusal))),
            }
        }
        let mut arrays = Vec::new();
        for (request, positions) in
            alike.iter().flat_map(|(request, all)| all.chunks(LONGEST_ARRAY).map(move |some| (request, some)))
        {
            let own = positions.iter().map(|&at| runs[at].clone()).collect();
            let mut request = request.clone().array_of(positions.len(), at_once);
            // Slurm's limit holds for one array.
            request
                .after_end
                .extend(arrays.last().filter(|_| at_once.is_some()).map(|(batch, _): &Array| batch.id));
            match self.begin(cluster, own, request)? {
                Ok(batch) => arrays.push((batch, positions.to_vec())),
                Err(error) => results
                    .extend(positions.iter().map(|&at| (at, self.not_replayed(&runs[at], error.clone())))),
            }
        }

        let (mut watch, activity) = (Watch::default(), Activity::start("Slurm"));
        let is_open =
            |(batch, positions): &Array| (0..positions.len()).any(|task| !batch.state(task).is_over());
        while arrays.iter().any(is_open) {
            watch.next(arrays.iter_mut().filter(|array| is_open(array)).map(|(batch, _)| batch))?;
            let tasks = arrays
                .iter()
                .flat_map(|(batch, positions)| (0..positions.len()).map(move |task| (batch, task)));
            let open: Vec<_> = tasks.filter(|(batch, task)| !batch.state(*task).is_over()).collect();
            open.first().inspect(|(batch, task)| {
                activity.say(&format!("{} left; {}", open.len(), batch.progress(*task)))
            });
        }
        for (batch, positions) in &mut arrays {
            for (task, &at) in positions.iter().enumerate() {
                results.insert(at, self.collect(batch, task, &runs[at])?);
            }
        }
        Ok((results.into_values().collect(), Arrays(arrays)))
    }

    /// The inner error is Slurm's refusal.
    fn begin(&self, cluster: &Cluster, runs: Vec<Success>, request: Request) -> Result<Result<Submission>> {
        let (stages, order) = (
            count(runs.len(), "stage"),
            Order { ledger: self.ledger, own_keys: self.own_keys.clone(), runs },
        );
        // Only the very same command may take an array's answers for its own.
        let subject =
            format!("{:?} {}", Vec::from_iter(std::env::args_os().skip(1)), text::json_line(&order));
        if let Some(batch) = cluster.resume(&subject)? {
            notice::note(format_args!("picked up job {}, with {stages}", batch.id));
            return Ok(Ok(batch));
        }
        let submitted = cluster.submit(&subject, "replay", &order, &request);
        Ok(submitted.inspect(|batch| notice::note(format_args!("submitted {stages} as job {}", batch.id))))
    }

    fn collect(&self, batch: &mut Submission, task: usize, run: &Success) -> Result<Replayed> {
        let (report, answer) = batch.answer::<Replayed>(task);
        let mut replayed = answer.unwrap_or_else(|error: Error| {
            let mut replayed = self.not_replayed(run, error);
            replayed.explanation.last_lines = batch.new_lines(task);
            replayed
        });
        let (theirs, ours) = (Objects::lockless(batch.folder()), self.evidence.batch());
        let logs = replayed
            .event
            .evidence
            .iter_mut()
            .flat_map(|evidence| [&mut evidence.stdout, &mut evidence.stderr]);
        for log in logs {
            // After Ctrl-C nothing is copied any more, and the verdict is still worth keeping.
            *log = log.filter(|_| signals::stopped_by().is_none());
            log.iter().try_for_each(|log| ours.put_from(&theirs, log))?;
        }
        replayed.explanation.job = Some(report);
        ours.commit().map(|()| replayed)
    }
}
