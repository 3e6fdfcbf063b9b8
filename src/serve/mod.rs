//! The one writer of a shared ledger, over HTTP.
//!
//! Invariant: it answers an append only once that is durable, and holds no operator's key.
//!
//! Invariant: connections, waiting work and the bytes of parcels are all bounded. Past a bound, a client is told to
//! come again.

mod committer;
mod connections;
mod denial;
mod endpoint;
mod error;
mod events;
mod gate;
mod http;
mod metrics;
mod objects;
mod routes;
pub mod witness;

use std::{sync::Arc, time::Duration};

use axum::body::Bytes;
use ledger_schema::PrivateKey;
use stagelog_replay::Logged;
use tokio::sync::{Mutex, Semaphore};

use self::{committer::Committer, metrics::Metrics};
pub use self::{
    denial::Denial,
    endpoint::{BoundPort, EndpointOptions, ServerEndpoint, TlsFiles},
    error::ServeError,
    gate::Gate,
};
use crate::{
    base::{error::Result, os::signals},
    store::ledger::{Ledger, Reservation, Writer},
};

/// How long a client may take for a handshake, a request's head, a parcel, or the next part of an object.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(20);
const MOST_UPLOADS: usize = 64;
/// How much memory all parcels may take together, with their detached bodies. A parcel is the entries of one append.
const PARCEL_MEMORY_BYTES: usize = 320 << 20;

/// What all requests share.
pub struct Server {
    ledger: Arc<Ledger>,
    committer: Committer,
    gate: Gate,
    metrics: Arc<Metrics>,
    largest_object_bytes: u64,
    /// Each upload of an object holds one permit.
    uploads: Arc<Semaphore>,
    /// A parcel holds one permit for each of its bytes.
    parcel_memory: Semaphore,
    report: Arc<Mutex<CachedReport>>,
    /// Puts an event into words for the report.
    summary: fn(&Logged) -> String,
}

/// The report's page, as it was last made.
#[derive(Default)]
struct CachedReport {
    /// The size of the log that the page shows.
    events: u64,
    html: Bytes,
}

/// Gets the writer's ledger ready to be served. No other server can serve it while the reservation lasts.
pub fn reserve(writer: &Writer<'_>) -> Result<Reservation> {
    writer.recover()?;
    let reservation = writer.ledger().reserve_whole()?;
    // The answer does not matter, but the question fails if the ledger's bucket is out of reach. Every client would
    // then wait.
    writer.ledger().owns_its_objects()?;
    Ok(reservation)
}

impl Server {
    /// `keys` sign the checkpoints, and `summary` puts an event into words for the report.
    pub fn new(
        ledger: Ledger,
        keys: Vec<PrivateKey>,
        gate: Gate,
        largest_object_bytes: u64,
        summary: fn(&Logged) -> String,
    ) -> Self {
        let ledger = Arc::new(ledger);
        let metrics = Arc::new(Metrics::default());
        Self {
            committer: Committer::start(Arc::clone(&ledger), keys, Arc::clone(&metrics)),
            ledger,
            gate,
            metrics,
            largest_object_bytes,
            uploads: Arc::new(Semaphore::new(MOST_UPLOADS)),
            parcel_memory: Semaphore::new(PARCEL_MEMORY_BYTES),
            report: Arc::default(),
            summary,
        }
    }

    /// Makes a signal to stop wait until the ledger is sealed, which spares the next start from checking its journal.
    pub fn stop_in_order(&self) -> Result<()> {
        let ledger = Arc::clone(&self.ledger);
        signals::before_dying(move || ledger.pause())
    }

    /// Answers requests. This returns only if the server cannot go on.
    pub fn serve(self, port: BoundPort) -> Result<()> {
        connections::serve(port, routes::all(Arc::new(self)))
            .map_err(|source| ServeError::CannotServe { source }.into())
    }
}
