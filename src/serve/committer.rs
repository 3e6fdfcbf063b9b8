//! The one thread that has the ledger. Whatever waits for it while it syncs is committed as one group.
//!
//! Invariant: a parcel is admitted only after its signatures were checked, and gets its receipt only after it is
//! durable. A job that is dropped without an answer tells its client to try again.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    thread,
    time::{Duration, Instant},
};

use ledger_schema::{Entry, PrivateKey};
use tokio::sync::oneshot;

use super::{Denial, ServeError, metrics::Metrics};
use crate::{
    base::{error::Result, notice},
    store::ledger::{Checked, Ledger, Locked, Receipt},
};

const MOST_WAITING_JOBS: usize = 4096;
const MOST_JOBS_IN_GROUP: usize = 1024;
/// The lock is kept this long for more work, unless a command on this host wants it.
const IDLE_BEFORE_UNLOCK: Duration = Duration::from_secs(2);
/// How often the thread looks whether a command on this host wants the lock.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Whoever waits for the lock needs a moment to wake, before this thread takes it again.
const PAUSE_AFTER_UNLOCK: Duration = Duration::from_millis(2);

/// A parcel that is durable.
pub struct CommittedParcel {
    pub receipt: Receipt,
    /// The text of a checkpoint that covers the parcel.
    pub checkpoint: String,
}

/// Takes the answer to one parcel. An error says why the ledger's rules refuse it.
type ParcelReply = oneshot::Sender<Result<CommittedParcel>>;

enum CommitterJob {
    Append {
        parcel: Vec<Entry>,
        reply: ParcelReply,
    },
    /// The function sends its own answer.
    Read(Box<dyn FnOnce(&Locked<'_>) + Send>),
}

/// Hands work to the thread that has the ledger.
pub struct Committer {
    jobs: mpsc::SyncSender<CommitterJob>,
}

impl Committer {
    /// Starts the thread. `keys` sign the checkpoints.
    pub fn start(ledger: Arc<Ledger>, keys: Vec<PrivateKey>, metrics: Arc<Metrics>) -> Self {
        let (sender, jobs) = mpsc::sync_channel(MOST_WAITING_JOBS);
        thread::spawn(move || {
            CommitterThread { ledger: &ledger, keys: keys.iter().collect(), metrics: &metrics, jobs }.run();
        });
        Self { jobs: sender }
    }

    /// Appends a parcel, and returns once it is durable.
    pub async fn append(&self, parcel: Vec<Entry>) -> Result<CommittedParcel, Denial> {
        let (reply, answer) = oneshot::channel();
        let outcome = self.submit(CommitterJob::Append { parcel, reply }, answer).await?;
        outcome.map_err(|source| Denial::AgainstRules { source })
    }

    /// Runs `read` on the ledger, between two commits.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Locked<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T, Denial> {
        let (reply, answer) = oneshot::channel();
        let job = CommitterJob::Read(Box::new(move |locked| {
            // To send fails only if the client has gone.
            let _ = reply.send(read(locked));
        }));
        self.submit(job, answer).await?.map_err(Denial::own_failure)
    }

    async fn submit<T>(&self, job: CommitterJob, answer: oneshot::Receiver<T>) -> Result<T, Denial> {
        self.jobs.try_send(job).map_err(|_| Denial::Overloaded)?;
        // The thread drops its jobs when the ledger fails, and reports the cause itself.
        answer.await.map_err(|_| Denial::LedgerFailed)
    }
}

/// Parcels whose signatures have been checked, and that are to share one commit.
#[derive(Default)]
struct CheckedGroup {
    parcels: Checked,
    /// There is one reply for each parcel, in the same order.
    replies: Vec<ParcelReply>,
}

impl CheckedGroup {
    fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }
}

struct CommitterThread<'a> {
    ledger: &'a Ledger,
    keys: Vec<&'a PrivateKey>,
    metrics: &'a Metrics,
    jobs: mpsc::Receiver<CommitterJob>,
}

impl CommitterThread<'_> {
    fn run(&self) {
        for first in &self.jobs {
            if let Err(error) = self.ledger.locked(|locked| self.take_turn(locked, first)) {
                notice::error(&error);
            }
            thread::sleep(PAUSE_AFTER_UNLOCK);
        }
    }

    /// Does the job `first` and those that follow, until it is time to give up the ledger's lock.
    fn take_turn(&self, locked: &mut Locked<'_>, first: CommitterJob) -> Result<()> {
        locked.recover(&self.keys)?;
        locked.sign_head(&self.keys).map_err(|source| ServeError::CannotSign { source })?;
        self.metrics.size.store(locked.size(), Relaxed);

        let mut received = Some(first);
        let mut group = CheckedGroup::default();
        let mut last_work = Instant::now();
        let mut last_poll = Instant::now();
        loop {
            if received.is_some() || !group.is_empty() {
                group = self.commit_and_check_next(locked, group, received.take())?;
                last_work = Instant::now();
            }

            let mut is_lock_wanted = false;
            if last_poll.elapsed() >= LOCK_POLL_INTERVAL {
                last_poll = Instant::now();
                is_lock_wanted = self.ledger.is_wanted();
            }
            if is_lock_wanted || last_work.elapsed() >= IDLE_BEFORE_UNLOCK || locked.has_failed() {
                return self.commit(locked, group);
            }

            // A group that is ready must not wait for more work.
            if group.is_empty() {
                received = self.jobs.recv_timeout(LOCK_POLL_INTERVAL).ok();
            }
        }
    }

    /// Commits the group `ready`, while the other cores check the signatures of the next group, which is returned.
    /// That is made of the job `received` and of those that are waiting. Reads among them are answered at once.
    fn commit_and_check_next(
        &self,
        locked: &mut Locked<'_>,
        ready: CheckedGroup,
        received: Option<CommitterJob>,
    ) -> Result<CheckedGroup> {
        let mut next = CheckedGroup::default();
        let mut parcels = Vec::new();
        for job in received.into_iter().chain(self.jobs.try_iter()).take(MOST_JOBS_IN_GROUP) {
            match job {
                CommitterJob::Append { parcel, reply } => {
                    parcels.push(parcel);
                    next.replies.push(reply);
                }
                CommitterJob::Read(read) => read(locked),
            }
        }
        let unchecked = locked.with_signers(parcels)?;
        // The scope ends only when both the check and the commit have.
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| next.parcels = unchecked.check());
            self.commit(locked, ready)
        })?;
        Ok(next)
    }

    /// Makes a group durable, and then answers each of its parcels.
    fn commit(&self, locked: &mut Locked<'_>, group: CheckedGroup) -> Result<()> {
        if group.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let size_before = locked.size();
        let outcomes = locked.admit(group.parcels, &self.keys)?;
        let checkpoint = locked.checkpoint()?.note.to_string();
        self.metrics.count_commit(locked.size() - size_before, started.elapsed());
        self.metrics.size.store(locked.size(), Relaxed);

        for (reply, outcome) in group.replies.into_iter().zip(outcomes) {
            let answer = outcome.map(|receipt| CommittedParcel { receipt, checkpoint: checkpoint.clone() });
            // To send fails only if the client has gone.
            let _ = reply.send(answer);
        }
        Ok(())
    }
}
