//! Stands in for a Docker engine with containerd's store, in front of one with a classic store.
//!
//! As in the real one, an image's id is not the digest of its configuration, that digest finds nothing, and only an
//! export shows it. The id here is that digest with its digits in reverse.

use std::{
    io::{self, Read as _, Write as _},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

const INFO: &str =
    r#"{"Driver":"overlayfs","DriverStatus":[["driver-type","io.containerd.snapshotter.v1"]]}"#;

pub struct ContainerdStore {
    exports: Arc<AtomicUsize>,
}

impl ContainerdStore {
    pub fn listen_at(socket: &Path) -> Self {
        let listener = UnixListener::bind(socket).unwrap();
        let exports = Arc::new(AtomicUsize::new(0));
        let counted = exports.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let counted = counted.clone();
                // A client that hangs up is no failure of the engine.
                std::thread::spawn(move || relay(client, &counted).ok());
            }
        });
        Self { exports }
    }

    /// How many images have been exported.
    pub fn exports(&self) -> usize {
        self.exports.load(Ordering::SeqCst)
    }
}

fn relay(mut client: UnixStream, exports: &AtomicUsize) -> io::Result<()> {
    let host = std::env::var("DOCKER_HOST").unwrap_or_else(|_| "unix:///var/run/docker.sock".to_owned());
    let mut engine = UnixStream::connect(host.trim_start_matches("unix://"))?;
    let is_exporting = Arc::new(AtomicBool::new(false));
    let (from, to, is_verbatim) = (engine.try_clone()?, client.try_clone()?, is_exporting.clone());
    std::thread::spawn(move || relay_answers(from, to, &is_verbatim).ok());

    while let Some(mut bytes) = next_bytes(&mut client)? {
        if bytes.starts_with(b"GET ") || bytes.starts_with(b"POST ") {
            let request = String::from_utf8_lossy(&bytes);
            let path = request.split([' ', '?']).nth(1).unwrap_or_default();
            if path.ends_with("/info") {
                write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{INFO}", INFO.len())?;
                continue;
            }
            exports.fetch_add(usize::from(path.ends_with("/get")), Ordering::SeqCst);
            is_exporting.store(path.ends_with("/get") || path.ends_with("/export"), Ordering::SeqCst);
        }
        reverse_digests(&mut bytes);
        engine.write_all(&bytes)?;
    }
    engine.shutdown(Shutdown::Write)
}

fn relay_answers(mut engine: UnixStream, mut client: UnixStream, is_verbatim: &AtomicBool) -> io::Result<()> {
    while let Some(mut bytes) = next_bytes(&mut engine)? {
        if !is_verbatim.load(Ordering::SeqCst) {
            reverse_digests(&mut bytes);
        }
        client.write_all(&bytes)?;
    }
    client.shutdown(Shutdown::Both)
}

/// Reads what has arrived. The messages that hold a digest are short, and are written at once.
fn next_bytes(from: &mut UnixStream) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = vec![0; 1 << 18];
    let length = from.read(&mut bytes)?;
    bytes.truncate(length);
    Ok(if length == 0 { None } else { Some(bytes) })
}

fn reverse_digests(bytes: &mut [u8]) {
    const PREFIX: &[u8] = b"sha256:";
    for at in 0..bytes.len() {
        if bytes[at..].starts_with(PREFIX)
            && let Some(digits) = bytes[at + PREFIX.len()..].get_mut(..64)
            && digits.iter().all(u8::is_ascii_hexdigit)
        {
            digits.reverse();
        }
    }
}
