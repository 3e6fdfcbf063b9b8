//! A small witness.
//!
//! Invariant: it never cosigns two checkpoints that conflict. A request is checked and its checkpoint made durable
//! under one lock, and only then answered.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{SystemTime, UNIX_EPOCH},
};

use axum::{
    Router,
    body::Bytes,
    extract::{self, DefaultBodyLimit, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use ledger_schema::{
    Checkpoint, Digest, NoteError, PrivateKey, VerifierKey,
    merkle::{self, Tree},
};

use crate::{
    audit::witness::{ADD_CHECKPOINT, Request},
    base::{
        error::{Doing as _, Error, Result},
        notice,
        os::{files, files::Durability},
    },
    store::ledger::SignedCheckpoint,
};

const LONGEST_REQUEST_BYTES: usize = 64 << 10;

pub struct Witness {
    name: String,
    key: PrivateKey,
    /// Each is named after its log's origin.
    logs: Vec<VerifierKey>,
    /// Holds the latest checkpoint of each log, and the evidence of forks.
    folder: PathBuf,
    /// Its lock keeps other processes out, and the mutex other requests.
    lock: Mutex<File>,
}

impl Witness {
    pub fn open(name: &str, key: PrivateKey, logs: Vec<VerifierKey>, folder: &Path) -> Result<Self> {
        files::create_folder(folder)?;
        files::sync_upward(folder)?;
        let lock = File::open(folder).doing("open", folder)?;
        lock.try_lock()
            .map_err(|_| Error::unavailable(format!("another witness is using {}", folder.display())))?;
        Ok(Self { name: name.to_owned(), key, logs, folder: folder.to_owned(), lock: lock.into() })
    }

    /// Returns only if it cannot go on.
    pub fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        let add =
            async |State(witness): State<Arc<Self>>, body: Bytes| answer(move || witness.add(&body)).await;
        let show = async |State(witness): State<Arc<Self>>, extract::Path(origin): extract::Path<String>| {
            answer(move || {
                let latest = origin.parse().ok().map(|origin| witness.latest(origin)).transpose()?.flatten();
                Ok(latest.map_or(StatusCode::NOT_FOUND.into_response(), |latest| {
                    latest.note.to_string().into_response()
                }))
            })
            .await
        };
        let routes = Router::new()
            .route(&format!("/{ADD_CHECKPOINT}"), post(add))
            .route("/{origin}/checkpoint", get(show));
        let routes = routes.layer(DefaultBodyLimit::max(LONGEST_REQUEST_BYTES)).with_state(Arc::new(self));
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await })
    }

    fn file(&self, origin: Digest) -> PathBuf {
        self.folder.join(format!("{origin}.checkpoint"))
    }

    fn latest(&self, origin: Digest) -> Result<Option<SignedCheckpoint>> {
        let path = self.file(origin);
        let bytes = files::if_present(fs::read(&path)).doing("read", &path)?;
        bytes
            .map(|bytes| {
                SignedCheckpoint::parse(&bytes).map_err(|error| Error::damaged(error).at(path.display()))
            })
            .transpose()
    }

    fn add(&self, body: &[u8]) -> Result<Response> {
        let refuse = |status: StatusCode, why: &str| Ok((status, format!("{why}\n")).into_response());
        let Some(Request { old_size, proof, checkpoint: SignedCheckpoint { note, head } }) =
            Request::parse(body)
        else {
            return refuse(StatusCode::BAD_REQUEST, "it is not an old size, a proof and a checkpoint");
        };
        let origin = Checkpoint::claimed(&note).expect("it was parsed").origin;
        let keys: Vec<_> = self.logs.iter().filter(|key| key.name() == origin).cloned().collect();
        let opened: Vec<_> = keys.iter().map(|key| Checkpoint::open(&note, key)).collect();
        if keys.is_empty() {
            return refuse(StatusCode::NOT_FOUND, "the log is unknown");
        }
        if opened.iter().all(Result::is_err) || opened.contains(&Err(NoteError::BadSignature)) {
            return refuse(StatusCode::FORBIDDEN, "no key of the log has signed it");
        }
        if old_size > head.size {
            return refuse(StatusCode::BAD_REQUEST, "the old size is the larger");
        }

        let _turn = self.lock.lock().unwrap();
        let (latest, empty) = (self.latest(Digest::of(&origin))?, Tree::default().head());
        let old = latest.as_ref().map_or(empty, |latest| latest.head);
        let is_consistent = match old.size {
            size if size == head.size => old == head,
            0 => true,
            _ => merkle::verify_consistency(&old, &head, &proof).is_ok(),
        };
        // Two roots for one size prove a fork, whatever the request says of the old one.
        if !is_consistent && (old.size == head.size || old.size == old_size) {
            // Anyone can send a sound checkpoint with a bad proof.
            let (label, what) = if old.size == head.size {
                ("fork", "conflicts with")
            } else {
                ("unproved", "is not shown to extend")
            };
            let folder = crate::store::ledger::keep_evidence(
                &self.folder,
                label,
                latest.as_ref().map(|latest| &latest.note),
                &note,
            )?;
            notice::warn(format_args!(
                "a checkpoint of {origin} {what} its last; both are in {}",
                folder.display()
            ));
        }
        if old.size != old_size {
            let size = format!("{}\n", old.size);
            return Ok(
                (StatusCode::CONFLICT, [(header::CONTENT_TYPE, "text/x.tlog.size")], size).into_response()
            );
        }
        if !is_consistent || (!proof.is_empty() && [0, head.size].contains(&old.size)) {
            return refuse(StatusCode::UNPROCESSABLE_ENTITY, "it is not shown to extend the last checkpoint");
        }

        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(1, |since| since.as_secs());
        let cosigned =
            note.only_by(&keys).cosign(&self.name, &self.key, now).map_err(Error::bad_input)?.to_string();
        files::replace(&self.file(Digest::of(&origin)), cosigned.as_bytes(), Durability::Synced)?;
        Ok(format!("{}\n", cosigned.lines().next_back().expect("it has a signature")).into_response())
    }
}

async fn answer(work: impl FnOnce() -> Result<Response> + Send + 'static) -> Response {
    let answered = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(Error::failed(panic)));
    answered.inspect_err(notice::error).unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
