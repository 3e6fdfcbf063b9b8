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
/// Opening sled costs more than waiting this long for more work.
const LINGER: Duration = Duration::from_millis(100);
/// Then commands on this host get their turn at the lock.
const LONGEST_TURN: Duration = Duration::from_secs(2);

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
                let turn = ledger.locked(|locked| take_turn(locked, first, &jobs, &keys, &metrics));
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
    locked: &mut Locked<'_>,
    first: Job,
    jobs: &mpsc::Receiver<Job>,
    keys: &[&PrivateKey],
    metrics: &Metrics,
) -> Result<()> {
    locked.recover(keys)?;
    locked.sign_head(keys).map_err(|error| error.hint("restart the server with a key that has it"))?;
    let (began, mut next) = (Instant::now(), Some(first));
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
        let goes_on = began.elapsed() < LONGEST_TURN && !locked.has_failed();
        next = goes_on.then(|| jobs.recv_timeout(LINGER).ok()).flatten();
    }
    Ok(())
}
