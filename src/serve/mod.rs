//! The one writer of a shared ledger, over HTTP.
//!
//! Invariant: it answers an append only once that is durable, and holds no operator's key.
//!
//! Invariant: connections, waiting work and the bytes of parcels are all bounded. Past a bound, a client is told to
//! come again.

mod committer;
mod denial;
mod gate;
mod metrics;
mod objects;
mod routes;
pub mod witness;

use std::{io, net::TcpListener, path::Path, sync::Arc, time::Duration};

use axum::{Extension, Router, body::Bytes};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use ledger_schema::PrivateKey;
use stagelog_replay::Logged;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Mutex, Semaphore},
    time,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
    },
};

pub use self::gate::Gate;
use self::{committer::Committer, denial::Denial, metrics::Metrics};
use crate::{
    base::{
        error::{Error, Result},
        os::{files, signals},
    },
    store::ledger::Ledger,
};

/// How long a client may take for a handshake, a request's head, a parcel, or the next part of an object.
const PATIENCE: Duration = Duration::from_secs(20);
const MOST_CONNECTIONS: usize = 4096;
const MOST_UPLOADS: usize = 64;
const PARCEL_ROOM_BYTES: usize = 320 << 20;

pub struct Server {
    ledger: Arc<Ledger>,
    committer: Committer,
    gate: Gate,
    metrics: Arc<Metrics>,
    largest_object: u64,
    uploads: Arc<Semaphore>,
    room: Semaphore,
    /// The report, with the size of the log that it shows.
    page: Arc<Mutex<(u64, Bytes)>>,
    summary: fn(&Logged) -> String,
}

impl Server {
    /// `keys` sign the checkpoints, and `summary` words an event for the report.
    pub fn new(
        ledger: Ledger,
        keys: Vec<PrivateKey>,
        gate: Gate,
        largest_object: u64,
        summary: fn(&Logged) -> String,
    ) -> Self {
        let (ledger, metrics) = (Arc::new(ledger), Arc::<Metrics>::default());
        Self {
            committer: Committer::start(Arc::clone(&ledger), keys, Arc::clone(&metrics)),
            ledger,
            gate,
            metrics,
            largest_object,
            uploads: Semaphore::new(MOST_UPLOADS).into(),
            room: Semaphore::new(PARCEL_ROOM_BYTES),
            page: Arc::default(),
            summary,
        }
    }

    /// Has a signal to stop wait for sled to be closed, which spares the next start a new index.
    pub fn stop_in_order(&self) -> Result<()> {
        let ledger = Arc::clone(&self.ledger);
        signals::before_dying(move || ledger.pause())
    }

    /// Returns only if it cannot go on.
    pub fn serve(self, listener: TcpListener, tls: Option<TlsAcceptor>) -> io::Result<()> {
        // Files for the ledger must be left when all connections are taken.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: limit.maximum, ..limit },
        )?;
        let spare = limit.maximum.map_or(usize::MAX, |files| (files.saturating_sub(512) / 2).max(1) as usize);
        let (routes, places) =
            (routes::all(Arc::new(self)), Arc::new(Semaphore::new(MOST_CONNECTIONS.min(spare))));

        listener.set_nonblocking(true)?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            loop {
                let place = Arc::clone(&places).acquire_owned().await;
                let Ok((stream, peer)) = listener.accept().await else {
                    time::sleep(Duration::from_millis(10)).await;
                    continue;
                };
                let (routes, tls) = (routes.clone().layer(Extension(peer.ip())), tls.clone());
                // The kernel drops a client that takes no more of an answer.
                let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, 3 * PATIENCE.as_millis() as u32);
                let _ = stream.set_nodelay(true);
                tokio::spawn(async move {
                    match tls {
                        None => talk(stream, routes).await,
                        Some(tls) => {
                            if let Ok(Ok(stream)) = time::timeout(PATIENCE, tls.accept(stream)).await {
                                talk(stream, routes).await;
                            }
                        }
                    }
                    drop(place);
                });
            }
        })
    }
}

async fn talk(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, routes: Router) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(64 << 10);
    let _the_client_broke_off =
        http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await;
}

/// From a chain of certificates and its private key, both in PEM.
pub fn tls(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain_text = files::read_text(chain)?;
    let certificates = CertificateDer::pem_slice_iter(chain_text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|all| !all.is_empty());
    let certificates = certificates
        .ok_or_else(|| Error::bad_input(format!("{} holds no certificate in PEM", chain.display())))?;
    let private = PrivateKeyDer::from_pem_slice(files::read_text(key)?.as_bytes());
    let private =
        private.map_err(|_| Error::bad_input(format!("{} holds no private key in PEM", key.display())))?;
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions();
    let config =
        config.and_then(|config| config.with_no_client_auth().with_single_cert(certificates, private));
    Ok(Arc::new(
        config.map_err(|error| {
            Error::bad_input(format!("the certificate and its key do not serve: {error}"))
        })?,
    )
    .into())
}
