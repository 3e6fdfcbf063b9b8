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
    header,
};
use serde::{Deserialize, Serialize};

use super::{LONGEST_NOTE_BYTES, Receipt, SignedCheckpoint};
use crate::{
    base::{
        error::{Doing as _, Error, ErrorKind, Relayed, Result},
        hashing, notice, os,
        os::signals,
    },
    host::http::{self, Backoff, PassingFailure, RemoteError, Retries, RetryPolicy, Setback},
    store::objects,
};

/// How many entries one read may ask for.
pub const PAGE_ENTRIES: u64 = 1024;
/// How often a server that has never answered is tried. Its URL is most likely mistyped.
const FIRST_ATTEMPTS: u32 = 4;
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(3) };
/// An upload that is slower than this is started again.
const SLOWEST_BYTES_A_SECOND: u64 = 100_000;
const LONGEST_RECEIPT_BYTES: u64 = 4 << 20;
/// The most that is read of a refusal, or of the server's report on its health.
const LONGEST_REPORT_BYTES: u64 = 1 << 16;

/// The body of any answer but a success.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub error: String,
    pub hint: Option<String>,
}

/// A ledger that a server keeps.
pub struct Remote {
    client: Client,
    prefix: Url,
    token: Option<String>,
    /// Whether a stagelog server is known to be at this URL.
    has_answered: AtomicBool,
    limits: OnceLock<ServerLimits>,
}

/// What a server says that it takes, in bytes. An earlier release may state neither.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct ServerLimits {
    largest_object: Option<u64>,
    pub largest_parcel: Option<u64>,
}

impl Remote {
    /// Prepares to talk to the server at `url`. No request is made yet.
    pub fn at(url: &str) -> Result<Self> {
        let prefix = http::parse_prefix(url)?;
        let token = token()?;
        Ok(Self {
            client: http::blocking_client(&prefix)?,
            prefix,
            token,
            has_answered: AtomicBool::new(false),
            limits: OnceLock::new(),
        })
    }

    /// Returns the folder in which this host keeps its mirror of the ledger at `url`.
    pub fn mirror_of(url: &str) -> Result<PathBuf> {
        let state = state_folder().ok_or(RemoteError::NoHome)?;
        let prefix = http::parse_prefix(url)?;
        Ok(state.join(format!("stagelog/{:.16}", Digest::of(prefix.as_str()))))
    }

    /// Fetches the server's latest checkpoint.
    pub fn checkpoint(&self) -> Result<SignedCheckpoint> {
        if let Some(bytes) = self.get("v1/checkpoint", LONGEST_NOTE_BYTES)?
            && let Ok(checkpoint) = SignedCheckpoint::parse(&bytes)
        {
            return Ok(checkpoint);
        }
        Err(RemoteError::NotStagelog { url: self.prefix.clone() }.into())
    }

    /// Fetches at least one of the entries from `first` up to `size`. Nothing about them is checked.
    pub fn lines(&self, first: u64, size: u64) -> Result<Vec<Vec<u8>>> {
        let count = PAGE_ENTRIES.min(size - first);
        let longest_line_bytes = ledger_schema::MAX_ENTRY_BYTES as u64 + 1;
        let path = format!("v1/events?from={first}&count={count}");
        let page = self.get(&path, count * longest_line_bytes)?.unwrap_or_default();
        let lines = page.trim_ascii_end().split(|&byte| byte == b'\n');
        Ok(lines.take(count as usize).map(<[u8]>::to_vec).collect())
    }

    /// Asks the server to append these entries.
    pub fn deliver(&self, parcel: &[Entry]) -> Result<Receipt> {
        let mut text = String::new();
        for entry in parcel {
            text += entry.line();
            text.push('\n');
        }
        let patience = Duration::from_secs(60 + text.len() as u64 / SLOWEST_BYTES_A_SECOND);
        let add_entries = |request: RequestBuilder| Ok(request.timeout(patience).body(text.clone()));
        let read_receipt = |response| body(response, LONGEST_RECEIPT_BYTES);
        if let Some(answer) = self.ask(Method::POST, "v1/events", add_entries, read_receipt)?
            && let Ok(receipt) = serde_json::from_slice::<Receipt>(&answer)
            && receipt.indices.len() == parcel.len()
        {
            return Ok(receipt);
        }
        Err(RemoteError::NoReceipt.into())
    }

    pub fn has(&self, object: &ObjectRef) -> Result<bool> {
        let answer = self.ask(Method::HEAD, &object_path(object), Ok, |_| Ok(()))?;
        Ok(answer.is_some())
    }

    /// Sends the file at `path` to the server, as `object`.
    pub fn upload(&self, object: &ObjectRef, path: &Path) -> Result<()> {
        // The server would hang up in the middle of an object that is too large, and its refusal would be lost.
        if object.size > self.limits()?.largest_object.unwrap_or(u64::MAX) {
            return Err(RemoteError::ObjectTooLarge { size_bytes: object.size }.into());
        }
        let patience = Duration::from_secs(60 + object.size / SLOWEST_BYTES_A_SECOND);
        let add_file = |request: RequestBuilder| {
            let file = File::open(path).doing("read", path)?;
            Ok(request.timeout(patience).body(file))
        };
        match self.ask(Method::PUT, &object_path(object), add_file, |_| Ok(()))? {
            Some(()) => Ok(()),
            None => Err(RemoteError::TakesNoObjects.into()),
        }
    }

    pub fn limits(&self) -> Result<ServerLimits> {
        if let Some(&known) = self.limits.get() {
            return Ok(known);
        }
        let health = self.get("health", LONGEST_REPORT_BYTES)?.unwrap_or_default();
        Ok(*self.limits.get_or_init(|| serde_json::from_slice(&health).unwrap_or_default()))
    }

    /// Fetches an object into `file`, and checks its digest. Returns false if the server lacks it.
    pub fn download(&self, object: &ObjectRef, file: &mut File) -> Result<bool> {
        let save = |response: Response| {
            // An earlier attempt may have left a part in the file.
            file.set_len(0)?;
            file.rewind()?;
            // One byte too many is enough to make the digest differ.
            io::copy(&mut response.take(object.size.saturating_add(1)), file)?;
            file.sync_all()?;
            file.rewind()?;
            hashing::hash_stream(&*file)
        };
        let Some(saved) = self.ask(Method::GET, &object_path(object), Ok, save)? else { return Ok(false) };
        if saved.digest != object.digest {
            return Err(RemoteError::DamagedObject { digest: object.digest }.into());
        }
        Ok(true)
    }

    /// Fetches up to `most_bytes` from `path`. Returns `None` if the server has no such thing.
    fn get(&self, path: &str, most_bytes: u64) -> Result<Option<Vec<u8>>> {
        self.ask(Method::GET, path, Ok, |response| body(response, most_bytes))
    }

    /// Makes a request until it is answered. For each attempt, `fill` completes the request, and `take` reads a
    /// successful response. Returns `None` if the server has no such thing.
    fn ask<T>(
        &self,
        method: Method,
        path: &str,
        fill: impl Fn(RequestBuilder) -> Result<RequestBuilder>,
        mut take: impl FnMut(Response) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let url = self.prefix.join(path).expect("the path is plain");
        let policy = RemotePolicy { prefix: &self.prefix, has_answered: &self.has_answered };
        Retries::under(policy).run(|| {
            let mut request = self.client.request(method.clone(), url.clone());
            if let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            let Some(response) = self.send(fill(request)?)? else { return Ok(None) };
            match take(response) {
                Ok(taken) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    Ok(Some(taken))
                }
                // An error with a number comes from this host's disk, and not from the network.
                Err(error) if error.raw_os_error().is_some() => {
                    Err(error).doing("store", path).map_err(Setback::Final)
                }
                Err(error) => Err(PassingFailure::UnreadableBody(error).into()),
            }
        })
    }

    /// Sends one request, and returns the response if it is a success. Returns `None` if the server has no such
    /// thing.
    fn send(&self, request: RequestBuilder) -> Result<Option<Response>, Setback> {
        let response = request.send().map_err(PassingFailure::network)?;
        let status = response.status();
        if status.is_success() {
            return Ok(Some(response));
        }
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        if !http::is_passing(status) {
            return Err(Setback::Final(refusal(response)));
        }
        // A server that says when to come back is there, and worth waiting for.
        if response.headers().contains_key(header::RETRY_AFTER) {
            self.has_answered.store(true, Ordering::Relaxed);
        }
        Err(PassingFailure::Explained { refusal: refusal(response) }.into())
    }
}

/// Gives up soon on a server that has never answered, and waits without end for one that has.
struct RemotePolicy<'a> {
    prefix: &'a Url,
    has_answered: &'a AtomicBool,
}

impl RetryPolicy for RemotePolicy<'_> {
    fn pause_after(&self, failure: PassingFailure, failures: u32) -> Result<Duration> {
        if failures == FIRST_ATTEMPTS {
            if !self.has_answered.load(Ordering::Relaxed) {
                let reason = failure.reason();
                let url = self.prefix.clone();
                return Err(RemoteError::Unreachable { url, cause: failure, reason }.into());
            }
            notice::note(format_args!("waiting for {}: {failure}", self.prefix));
        }
        signals::check()?;
        // The pause varies by half either way, so that hundreds of jobs do not all come back at once.
        let [random_byte] = os::random();
        let jitter = 0.5 + f64::from(random_byte) / 256.0;
        Ok(BACKOFF.after(failures).mul_f64(jitter))
    }
}

/// Returns the user's token for the server, if there is one. It must be fit for an HTTP header.
fn token() -> Result<Option<String>> {
    let Some(token) = os::variable(objects::SERVER_TOKEN) else { return Ok(None) };
    let token = token.trim();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(RemoteError::BadToken.into());
    }
    Ok(Some(token.to_owned()))
}

/// Returns the folder for state that the XDG specification names. That says to ignore a relative path.
fn state_folder() -> Option<PathBuf> {
    if let Some(folder) = os::variable("XDG_STATE_HOME")
        && Path::new(&folder).is_absolute()
    {
        return Some(folder.into());
    }
    Some(std::env::home_dir()?.join(".local/state"))
}

fn object_path(object: &ObjectRef) -> String {
    format!("objects/{}", objects::name(&object.digest))
}

fn body(response: Response, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    response.take(most_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Turns an answer that is no success into an error.
fn refusal(response: Response) -> Error {
    let status = response.status();
    let bytes = body(response, LONGEST_REPORT_BYTES).unwrap_or_default();
    parse_refusal(status, &bytes)
}

fn parse_refusal(status: StatusCode, body: &[u8]) -> Error {
    let kind = match status {
        StatusCode::UNPROCESSABLE_ENTITY => ErrorKind::Damaged,
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => ErrorKind::BadInput,
        _ => ErrorKind::Unavailable,
    };
    match serde_json::from_slice(body) {
        Ok(Refusal { error, hint }) => Error::from(Relayed { kind, message: error, hint }).at("the server"),
        // A proxy in front of the server answers in its own way.
        Err(_) => RemoteError::Unexplained { status, kind }.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::http::UnreachableReason;

    fn pause_after(failures: u32, has_answered: bool) -> Result<Duration> {
        let prefix = Url::parse("https://lab.example/").unwrap();
        let policy = RemotePolicy { prefix: &prefix, has_answered: &AtomicBool::new(has_answered) };
        let cause = "invalid peer certificate".to_owned();
        policy
            .pause_after(PassingFailure::Network { cause, reason: UnreachableReason::Certificate }, failures)
    }

    #[test]
    fn a_server_that_has_never_answered_is_given_up() {
        assert!(pause_after(FIRST_ATTEMPTS - 1, false).is_ok());
        let error = pause_after(FIRST_ATTEMPTS, false).unwrap_err();
        assert!(matches!(
            error.fact(),
            Some(RemoteError::Unreachable { reason: UnreachableReason::Certificate, .. })
        ));
    }

    #[test]
    fn a_server_that_has_answered_is_waited_for() {
        assert!(pause_after(FIRST_ATTEMPTS, true).is_ok());
        let pause_ms = pause_after(1000, true).unwrap().as_millis();
        assert!((1500..4500).contains(&pause_ms), "{pause_ms}");
    }

    #[test]
    fn a_refusal_has_the_kind_of_its_status_and_the_words_of_the_server() {
        let error = parse_refusal(StatusCode::UNPROCESSABLE_ENTITY, br#"{"error":"no","hint":null}"#);
        assert_eq!(error.kind(), ErrorKind::Damaged);
        assert_eq!(error.to_string(), "the server: no");

        let error = parse_refusal(StatusCode::PAYLOAD_TOO_LARGE, b"<html>");
        assert_eq!(error.kind(), ErrorKind::BadInput);
        assert_eq!(error.to_string(), "the server: it answered 413 Payload Too Large");
    }
}
