//! The client of `stagelog serve`.
//!
//! Invariant: every request can be sent again to no harm. So once a server has answered, its absence is waited out.

use std::{
    fs::File,
    io::{self, Read as _, Seek as _},
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use ledger_schema::{Digest, Entry, ObjectRef};
use reqwest::{
    Method, StatusCode, Url,
    blocking::{Client, RequestBuilder, Response},
};
use serde::{Deserialize, Serialize};

use super::{LONGEST_NOTE_BYTES, Receipt, SignedCheckpoint};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing, notice, os,
        os::signals,
    },
    host::download,
    store::objects,
};

/// How many entries one read may ask for.
pub const PAGE_ENTRIES: u64 = 1024;
/// A server that has never answered is more likely a mistyped URL.
const FIRST_ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// An upload that is slower is started again.
const SLOWEST_BYTES_A_SECOND: u64 = 100_000;

/// The body of any answer but a success.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub error: String,
    pub hint: Option<String>,
}

pub struct Remote {
    client: Client,
    prefix: Url,
    token: Option<String>,
    has_answered: AtomicBool,
    largest_object: OnceLock<u64>,
}

impl Remote {
    pub fn at(url: &str) -> Result<Self> {
        let (prefix, token) = (download::parse_prefix(url)?, os::variable(objects::SERVER_TOKEN));
        let token = token.map(|token| token.trim().to_owned());
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::bad_input("STAGELOG_TOKEN has a space or a character that is not ASCII"));
        }
        Ok(Self {
            client: download::blocking_client(&prefix)?,
            prefix,
            token,
            has_answered: false.into(),
            largest_object: OnceLock::new(),
        })
    }

    /// Where this host keeps its mirror of the ledger at `url`.
    pub fn mirror_of(url: &str) -> Result<PathBuf> {
        let configured =
            os::variable("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let state = configured.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let state = state.ok_or_else(|| {
            Error::bad_input("there is no home folder for a mirror").old_hint("set XDG_STATE_HOME")
        })?;
        Ok(state.join(format!("stagelog/{:.16}", Digest::of(download::parse_prefix(url)?.as_str()))))
    }

    pub fn checkpoint(&self) -> Result<SignedCheckpoint> {
        let none = || {
            Error::bad_input(format!("{} is no stagelog server", self.prefix))
                .old_hint("give the URL that `stagelog serve` prints")
        };
        let bytes =
            self.ask(Method::GET, "v1/checkpoint", Ok, |response| body(response, LONGEST_NOTE_BYTES))?;
        SignedCheckpoint::parse(&bytes.ok_or_else(none)?).map_err(|_| none())
    }

    /// At least one of the entries from `first` up to `size`. Nothing about them is checked.
    pub fn lines(&self, first: u64, size: u64) -> Result<Vec<Vec<u8>>> {
        let count = PAGE_ENTRIES.min(size - first);
        let read = |response| body(response, count * (ledger_schema::MAX_ENTRY_BYTES as u64 + 1));
        let bytes = self
            .ask(Method::GET, &format!("v1/events?from={first}&count={count}"), Ok, read)?
            .unwrap_or_default();
        Ok(bytes
            .trim_ascii_end()
            .split(|&byte| byte == b'\n')
            .take(count as usize)
            .map(<[u8]>::to_vec)
            .collect())
    }

    pub fn deliver(&self, parcel: &[Entry]) -> Result<Receipt> {
        let text: String = parcel.iter().flat_map(|entry| [entry.line(), "\n"]).collect();
        let answer = self.ask(
            Method::POST,
            "v1/events",
            |request| Ok(request.body(text.clone())),
            |response| body(response, 4 << 20),
        )?;
        let receipt = answer.and_then(|answer| serde_json::from_slice::<Receipt>(&answer).ok());
        receipt
            .filter(|receipt| receipt.indices.len() == parcel.len())
            .ok_or_else(|| Error::damaged("the server's answer is no receipt"))
    }

    pub fn has(&self, object: &ObjectRef) -> Result<bool> {
        Ok(self.ask(Method::HEAD, &place(object), Ok, |_| Ok(()))?.is_some())
    }

    pub fn upload(&self, object: &ObjectRef, path: &Path) -> Result<()> {
        // The server would hang up in the middle, and its refusal would be lost.
        if object.size > self.largest_object()? {
            return Err(Error::bad_input(format!(
                "a file of {} bytes is more than the server's --largest-object",
                object.size
            ))
            .old_hint("have that raised, or record the stage with --no-store"));
        }
        let patience = Duration::from_secs(60 + object.size / SLOWEST_BYTES_A_SECOND);
        let fill = |request: RequestBuilder| {
            Ok(request.timeout(patience).body(File::open(path).doing("read", path)?))
        };
        self.ask(Method::PUT, &place(object), fill, |_| Ok(()))?
            .ok_or_else(|| Error::unavailable("the server takes no objects"))
    }

    fn largest_object(&self) -> Result<u64> {
        if let Some(&known) = self.largest_object.get() {
            return Ok(known);
        }
        let health =
            self.ask(Method::GET, "health", Ok, |response| body(response, 1 << 16))?.unwrap_or_default();
        let stated = serde_json::from_slice::<serde_json::Value>(&health)
            .ok()
            .and_then(|health| health["largest_object"].as_u64());
        Ok(*self.largest_object.get_or_init(|| stated.unwrap_or(u64::MAX)))
    }

    /// False if the server lacks it.
    pub fn download(&self, object: &ObjectRef, file: &mut File) -> Result<bool> {
        let save = |response: Response| {
            file.set_len(0).and_then(|()| file.rewind())?;
            io::copy(&mut response.take(object.size.saturating_add(1)), file)?;
            file.sync_all().and_then(|()| file.rewind())?;
            hashing::hash_stream(&*file)
        };
        match self.ask(Method::GET, &place(object), Ok, save)? {
            Some(found) if found.digest != object.digest => {
                Err(Error::damaged(format!("the server's object {} is damaged", object.digest))
                    .old_hint("its keeper can run `stagelog verify --objects`"))
            }
            found => Ok(found.is_some()),
        }
    }

    /// `None` if the server has no such thing.
    fn ask<T>(
        &self,
        method: Method,
        path: &str,
        fill: impl Fn(RequestBuilder) -> Result<RequestBuilder>,
        mut take: impl FnMut(Response) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let (url, mut pause, mut attempts) =
            (self.prefix.join(path).expect("the path is plain"), FIRST_PAUSE, 0);
        loop {
            let request = self
                .token
                .iter()
                .fold(self.client.request(method.clone(), url.clone()), RequestBuilder::bearer_auth);
            let cause = match fill(request)?.send() {
                Ok(response) if response.status().is_success() => match take(response) {
                    Ok(taken) => {
                        self.has_answered.store(true, Ordering::Relaxed);
                        return Ok(Some(taken));
                    }
                    // This host's disk, and not the network.
                    Err(error) if error.raw_os_error().is_some() => return Err(error).doing("store", path),
                    Err(error) => error.to_string(),
                },
                Ok(response) if response.status() == StatusCode::NOT_FOUND => return Ok(None),
                Ok(response) if download::is_passing(response.status()) => {
                    self.has_answered
                        .fetch_or(response.headers().contains_key("retry-after"), Ordering::Relaxed);
                    refusal(response).message
                }
                Ok(response) => return Err(refusal(response)),
                Err(error) => download::cause(error),
            };
            attempts += 1;
            match (attempts == FIRST_ATTEMPTS, self.has_answered.load(Ordering::Relaxed)) {
                (true, false) => {
                    let cure = match &cause {
                        cause if cause.contains("certificate") => {
                            "set SSL_CERT_FILE to the authority that signed its certificate, which must name this host and be no authority itself"
                        }
                        cause if cause.contains("invalid HTTP") => "if it has TLS, write https://",
                        _ => "check the URL, and that the server runs",
                    };
                    return Err(
                        Error::unavailable(format!("cannot reach {}: {cause}", self.prefix)).old_hint(cure)
                    );
                }
                (true, true) => notice::note(format_args!("waiting for {}: {cause}", self.prefix)),
                _ => {}
            }
            signals::check()?;
            // Hundreds of jobs must not all come back at once.
            std::thread::sleep(pause.mul_f64(0.5 + f64::from(os::random::<1>()[0]) / 256.0));
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

fn place(object: &ObjectRef) -> String {
    format!("objects/{}", objects::name(&object.digest))
}

fn body(response: Response, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    response.take(most_bytes).read_to_end(&mut bytes).map(|_| bytes)
}

fn refusal(response: Response) -> Error {
    let status = response.status();
    let said = body(response, 1 << 16).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let Refusal { error, hint } =
        said.unwrap_or(Refusal { error: format!("it answered {status}"), hint: None });
    let error = match status {
        StatusCode::UNPROCESSABLE_ENTITY => Error::damaged(error),
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => Error::bad_input(error),
        _ => Error::unavailable(error),
    };
    Error { hint, ..error.at("the server") }
}
