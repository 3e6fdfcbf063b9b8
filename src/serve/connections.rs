//! Accepts the server's connections, and limits their number and how long a client may stall.

use std::{io, sync::Arc, time::Duration};

use axum::{Extension, Router};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time,
};
use tokio_rustls::TlsAcceptor;

use super::{BoundPort, CLIENT_TIMEOUT};

const MOST_CONNECTIONS: usize = 4096;
/// This many files can still be opened for the ledger when all connections are taken.
const FILES_FOR_THE_LEDGER: u64 = 512;
/// A connection has a socket, and may have an object open.
const FILES_PER_CONNECTION: u64 = 2;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(10);
const LARGEST_BUFFER_BYTES: usize = 64 << 10;

/// Answers with `routes` on every connection. This returns only if it cannot begin.
pub fn serve(port: BoundPort, routes: Router) -> io::Result<()> {
    let most_files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })?;
    let slots = Arc::new(Semaphore::new(most_connections(most_files)));

    port.listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let listener = TcpListener::from_std(port.listener)?;
        loop {
            // While all slots are taken, new clients wait in the kernel's queue.
            let slot = Arc::clone(&slots).acquire_owned().await;
            let Ok((stream, peer)) = listener.accept().await else {
                time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                continue;
            };
            let routes = routes.clone().layer(Extension(peer.ip()));
            let tls = port.tls.clone();
            tokio::spawn(async move {
                serve_client(stream, tls, routes).await;
                drop(slot);
            });
        }
    })
}

/// `most_files` is the limit on this process's open files, if it has one.
fn most_connections(most_files: Option<u64>) -> usize {
    let Some(most_files) = most_files else { return MOST_CONNECTIONS };
    let affordable = most_files.saturating_sub(FILES_FOR_THE_LEDGER) / FILES_PER_CONNECTION;
    (affordable as usize).clamp(1, MOST_CONNECTIONS)
}

async fn serve_client(stream: TcpStream, tls: Option<TlsAcceptor>, routes: Router) {
    // With this timeout, the kernel drops a client that takes no more of an answer.
    let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, 3 * CLIENT_TIMEOUT.as_millis() as u32);
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return speak_http(stream, routes).await;
    };
    if let Ok(Ok(stream)) = time::timeout(CLIENT_TIMEOUT, tls.accept(stream)).await {
        speak_http(stream, routes).await;
    }
}

async fn speak_http(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, routes: Router) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(CLIENT_TIMEOUT).max_buf_size(LARGEST_BUFFER_BYTES);
    // An error means that the client broke off, which concerns no one else.
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_leave_files_for_the_ledger() {
        assert_eq!(most_connections(Some(1024)), 256);
        assert_eq!(most_connections(Some(256)), 1);
        assert_eq!(most_connections(Some(1 << 20)), MOST_CONNECTIONS);
        assert_eq!(most_connections(None), MOST_CONNECTIONS);
    }
}
