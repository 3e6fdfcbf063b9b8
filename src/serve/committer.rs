//! The one thread that has the ledger. Whatever waits for it while it syncs is committed as one group.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    time::{Duration, Instant},
};

use ledger_schema::{Entry, PrivateKey};
use tokio::sync::oneshot;

use super::{Denial, metrics::Metrics};
use crate::{
    base::{error::Result, notice},
    store::ledger::{Checked, Ledger, Locked, Receipt},
};

const MOST_WAITING: usize = 4096;
const MOST_IN_GROUP: usize = 1024;
/// Opening sled is costly, so it stays open this long for more work, unless a command on this host wants the lock.
const LINGER: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_millis(20);

/// With the checkpoint that covers it.
type Answer = Result<(Receipt, String)>;
type Reply = oneshot::Sender<Answer>;

enum Job {
    Append(Vec<Entry>, Reply),
    Read(Box<dyn FnOnce(&Locked<'_>) + Send>),
}

pub struct Committer(mpsc::SyncSender<Job>);

impl Committer {
    pub fn start(ledger: Arc<Ledger>, keys: Vec<PrivateKey>, metrics: Arc<Metrics>) -> Self {
        let (sender, jobs) = mpsc::sync_channel(MOST_WAITING);
        std::thread::spawn(move || {
            let keys = Vec::from_iter(&keys);
            // A job that is dropped tells its client to try again.
            for first in &jobs {
                let turn = ledger.locked(|locked| take_turn(&ledger, locked, first, &jobs, &keys, &metrics));
                turn.unwrap_or_else(|error| notice::error(&error));
                // Whoever waits for the lock needs a moment to wake.
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        Self(sender)
    }

    /// Answers once the parcel is durable.
    pub async fn append(&self, parcel: Vec<Entry>) -> Result<Answer, Denial> {
        let (reply, answer) = oneshot::channel();
        self.submit(Job::Append(parcel, reply), answer).await
    }

    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Locked<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T, Denial> {
        let (reply, answer) = oneshot::channel();
        Ok(self.submit(Job::Read(Box::new(move |locked| drop(reply.send(read(locked))))), answer).await??)
    }

    async fn submit<T>(&self, job: Job, answer: oneshot::Receiver<T>) -> Result<T, Denial> {
        self.0.try_send(job).map_err(|_| Denial::overloaded())?;
        answer.await.map_err(|_| Denial::later("its ledger has failed; its own log says why"))
    }
}

/// One group is committed while the other cores check the signatures of the next.
fn take_turn(
    ledger: &Ledger,
    locked: &mut Locked<'_>,
    first: Job,
    jobs: &mpsc::Receiver<Job>,
    keys: &[&PrivateKey],
    metrics: &Metrics,
) -> Result<()> {
    locked.recover(keys)?;
    locked.sign_head(keys).map_err(|error| error.old_hint("restart the server with a key that has it"))?;
    metrics.size.store(locked.size(), Relaxed);
    let (mut next, mut group) = (Some(first), Group::default());
    let (mut glanced, mut worked) = (Instant::now(), Instant::now());
    loop {
        if next.is_some() || !group.replies.is_empty() {
            let (parcels, replies) = gather(locked, next.into_iter().chain(jobs.try_iter()));
            let unchecked = locked.with_signers(parcels)?;
            let ready = std::mem::replace(&mut group, Group { replies, parcels: Checked::default() });
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| group.parcels = unchecked.check());
                ready.commit(locked, keys, metrics)
            })?;
            worked = Instant::now();
        }
        let is_wanted = glanced.elapsed() >= GLANCE && {
            glanced = Instant::now();
            ledger.is_wanted()
        };
        if is_wanted || worked.elapsed() >= LINGER || locked.has_failed() {
            return group.commit(locked, keys, metrics);
        }
        next = if group.replies.is_empty() { jobs.recv_timeout(GLANCE).ok() } else { None };
    }
}

/// Answers the reads at once, and gives the parcels.
fn gather(locked: &Locked<'_>, jobs: impl Iterator<Item = Job>) -> (Vec<Vec<Entry>>, Vec<Reply>) {
    let parcel = |job| match job {
        Job::Append(parcel, reply) => Some((parcel, reply)),
        Job::Read(read) => {
            read(locked);
            None
        }
    };
    jobs.take(MOST_IN_GROUP).filter_map(parcel).unzip()
}

/// The parcels of one commit, and whom to answer for each.
#[derive(Default)]
struct Group {
    parcels: Checked,
    replies: Vec<Reply>,
}

impl Group {
    fn commit(self, locked: &mut Locked<'_>, keys: &[&PrivateKey], metrics: &Metrics) -> Result<()> {
        if self.replies.is_empty() {
            return Ok(());
        }
        let (start, size) = (Instant::now(), locked.size());
        let (receipts, checkpoint) =
            (locked.admit(self.parcels, keys)?, locked.checkpoint()?.note.to_string());
        metrics.commit(locked.size() - size, start.elapsed());
        metrics.size.store(locked.size(), Relaxed);
        for (reply, receipt) in self.replies.into_iter().zip(receipts) {
            let _client_has_gone = reply.send(receipt.map(|receipt| (receipt, checkpoint.clone())));
        }
        Ok(())
    }
}
