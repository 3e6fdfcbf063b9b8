//! The one thread that has the ledger. Whatever waits for it while it syncs is committed as one group.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    time::{Duration, Instant},
};

use ledger_schema::{Entry, PrivateKey};
use tokio::sync::oneshot;

use super::{Denial, metrics::Metrics};
use crate::{
    error::Result,
    ledger::{Ledger, Locked, Receipt},
    terminal,
};

const MOST_WAITING: usize = 4096;
const MOST_IN_GROUP: usize = 1024;
/// Opening sled is costly, so it stays open this long for more work, unless a command on this host wants the lock.
const LINGER: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_millis(20);

/// With the checkpoint that covers it.
type Answer = Result<(Receipt, String)>;

enum Job {
    Append(Vec<Entry>, oneshot::Sender<Answer>),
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
                turn.unwrap_or_else(|error| terminal::error(&error));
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

fn take_turn(
    ledger: &Ledger,
    locked: &mut Locked<'_>,
    first: Job,
    jobs: &mpsc::Receiver<Job>,
    keys: &[&PrivateKey],
    metrics: &Metrics,
) -> Result<()> {
    locked.recover(keys)?;
    locked.sign_head(keys).map_err(|error| error.hint("restart the server with a key that has it"))?;
    let (mut glanced, mut next) = (Instant::now(), Some(first));
    while let Some(job) = next {
        let (mut parcels, mut replies) = (Vec::new(), Vec::new());
        for job in [job].into_iter().chain(jobs.try_iter()).take(MOST_IN_GROUP) {
            match job {
                Job::Read(read) => read(locked),
                Job::Append(parcel, reply) => {
                    parcels.push(parcel);
                    replies.push(reply);
                }
            }
        }
        if !parcels.is_empty() {
            let (start, size) = (Instant::now(), locked.size());
            let (receipts, checkpoint) =
                (locked.admit(&parcels, keys)?, locked.checkpoint()?.note.to_string());
            metrics.commit(locked.size() - size, start.elapsed());
            for (reply, receipt) in replies.into_iter().zip(receipts) {
                let _client_has_gone = reply.send(receipt.map(|receipt| (receipt, checkpoint.clone())));
            }
        }
        metrics.size.store(locked.size(), Relaxed);
        let idle = Instant::now();
        next = None;
        while next.is_none() && idle.elapsed() < LINGER && !locked.has_failed() {
            if glanced.elapsed() >= GLANCE && ledger.is_wanted() {
                break;
            } else if glanced.elapsed() >= GLANCE {
                glanced = Instant::now();
            }
            next = jobs.recv_timeout(GLANCE).ok();
        }
    }
    Ok(())
}
