//! Downloads one file over HTTP, through dropped connections and across kills.
//!
//! Invariant: two versions of a file are never joined unnoticed. A download resumes only where the server can
//! say that the file is the same, or a pin will.

use std::{
    error::Error as _,
    fs::{self, File},
    io::Write as _,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::Digest;
use reqwest::{Client, ClientBuilder, Response, StatusCode, Url, blocking, header, redirect};
use serde::{Deserialize, Serialize};

use crate::base::{
    error::{Doing as _, Error, Result},
    hashing, notice,
    notice::Meter,
    os::{files, signals},
    text,
};

/// In a row, with no new byte between them.
const MOST_FAILURES: u32 = 5;
/// It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// How long a server may be silent.
const PATIENCE: Duration = Duration::from_secs(60);
const MOST_REDIRECTS: usize = 10;

const DATA: &str = "data";

pub struct Download<'a> {
    pub url: Url,
    pub pin: Option<Digest>,
    /// The folder for what has arrived. What an earlier download of the URL left there is taken up.
    pub partial: &'a Path,
}

enum Setback {
    /// Worth another try, after at least this long.
    Passing(String, Duration),
    Final(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<reqwest::Error> for Setback {
    fn from(error: reqwest::Error) -> Self {
        let (is_redirect, cause) = (error.is_redirect(), cause(error));
        if is_redirect || cause.contains("certificate") {
            Error::unavailable(cause).into()
        } else {
            Self::Passing(cause, Duration::ZERO)
        }
    }
}

/// A redirect's URL may hold a token, so only the innermost cause is told.
pub fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    cause.map_or_else(|| error.to_string(), ToString::to_string)
}

/// Whether a request with this answer is worth another try.
pub fn is_passing(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
}

pub fn is_url(text: &str) -> bool {
    ["http://", "https://"].iter().any(|scheme| text.starts_with(scheme))
}

/// Refuses `HOST:PORT…` as the name of a folder that is not there.
pub fn check_has_scheme(place: &str) -> Result<()> {
    let address = place.split('/').next().and_then(|start| start.rsplit_once(':'));
    let is_host = |name: &str| name == "localhost" || name.contains('.') || name.starts_with('[');
    if address.is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok())
        && !Path::new(place).exists()
    {
        return Err(Error::bad_input(format!("{place} looks like a server's address"))
            .old_hint("put https:// or http:// before it, or ./ for a folder"));
    }
    Ok(())
}

/// A URL to which paths are joined.
pub fn parse_prefix(text: &str) -> Result<Url> {
    let url = Url::parse(&format!("{}/", text.trim_end_matches('/'))).ok().filter(|_| is_url(text));
    let url = url.filter(|url| url.query().is_none() && url.fragment().is_none() && url.password().is_none());
    url.ok_or_else(|| {
        Error::bad_input("that is not a URL that starts with https:// or http://, with no query or password")
    })
}

pub fn blocking_client(url: &Url) -> Result<blocking::Client> {
    client(url, |builder| blocking::ClientBuilder::from(builder).timeout(PATIENCE).build())
}

fn client<C>(url: &Url, build: impl Fn(ClientBuilder) -> reqwest::Result<C>) -> Result<C> {
    let builder = || {
        let redirects = redirect::Policy::custom(|step| match step.previous() {
            trail if trail.len() > MOST_REDIRECTS => step.error("it redirects in a circle"),
            [.., last] if last.scheme() == "https" && step.url().scheme() != "https" => {
                step.error("it redirects from https to http")
            }
            _ => step.follow(),
        });
        Client::builder()
            .user_agent(concat!("stagelog/", env!("CARGO_PKG_VERSION")))
            .redirect(redirects)
            .referer(false)
            .connect_timeout(PATIENCE)
    };
    build(builder()).or_else(|_| match url.scheme() {
        "http" => build(builder().tls_certs_only([])).map_err(Error::unavailable),
        _ => Err(Error::unavailable("this host has no certificates to trust")
            .old_hint("install ca-certificates, or set SSL_CERT_FILE")),
    })
}

/// The text is not repeated in errors, in case it holds a password.
pub fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url =
        url.ok_or_else(|| Error::bad_input("that is not a URL that starts with https:// or http://"))?;
    let is_secret = |name: &str| {
        name == "sig"
            || ["token", "signature", "secret", "password", "apikey", "api_key"]
                .iter()
                .any(|word| name.ends_with(word))
    };
    if url.username().is_empty()
        && url.password().is_none()
        && !url.query_pairs().any(|(name, _)| is_secret(&name.to_lowercase()))
    {
        return Ok(url);
    }
    Err(Error::bad_input(
        "a URL is recorded, so it must hold no user, password or token; use a command with `secrets`",
    ))
}

/// How many bytes the folder of a download holds.
pub fn arrived(partial: &Path) -> u64 {
    partial.join(DATA).metadata().map_or(0, |file| file.len())
}

/// What a server says of the whole file.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Version {
    /// Its ETag, or its date.
    tag: Option<String>,
    length: Option<u64>,
}

impl Download<'_> {
    /// Gives the whole file's path. The caller holds it against the pin.
    pub fn run(&self) -> Result<PathBuf> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::unavailable)?;
        let result = runtime.block_on(async {
            tokio::select! {
                done = self.complete() => done,
                stop = interruption() => Err(stop),
            }
        });
        // A look-up of the host's name may still hang.
        runtime.shutdown_background();
        if result.is_err() && self.arrived() == 0 {
            files::remove(self.partial);
        }
        result.map(|()| self.file()).map_err(|error| error.at(format_args!("cannot download {}", self.url)))
    }

    fn file(&self) -> PathBuf {
        self.partial.join(DATA)
    }

    /// Holds the [`Version`] of which a part has arrived.
    fn version_file(&self) -> PathBuf {
        self.partial.join("version")
    }

    fn arrived(&self) -> u64 {
        arrived(self.partial)
    }

    async fn complete(&self) -> Result<()> {
        let client = client(&self.url, |builder| builder.read_timeout(PATIENCE).build())?;
        let (mut failures, mut furthest, mut may_restart) = (0, self.arrived(), true);
        loop {
            let (cause, asked) = match self.attempt(&client).await {
                // The part may have been of another version, or have been torn by a power cut.
                Ok(resumed) if resumed && may_restart && self.misses_pin()? => {
                    files::remove(&self.file());
                    (furthest, may_restart) = (0, false);
                    continue;
                }
                Ok(_) => return Ok(()),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing(cause, asked)) => (cause, asked),
            };
            failures = if self.arrived() > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(self.arrived());
            if failures == MOST_FAILURES {
                return Err(Error::unavailable(format!("{cause}, {MOST_FAILURES} times"))
                    .old_hint("check the network, and run the stage again: it takes up what has arrived"));
            }
            let pause = asked.clamp(FIRST_PAUSE * (1 << (failures - 1)), LONGEST_PAUSE);
            let later = text::duration(pause.as_millis() as u64);
            notice::note(format_args!("{}: {cause}; trying again in {later}", self.url));
            tokio::time::sleep(pause).await;
        }
    }

    fn misses_pin(&self) -> Result<bool> {
        self.pin.map_or(Ok(false), |pin| Ok(hashing::hash_file(&self.file())?.digest != pin))
    }

    /// Makes one request. Says whether it added to an earlier part.
    async fn attempt(&self, client: &Client) -> Result<bool, Setback> {
        let known = fs::read(self.version_file()).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let known: Version = known.unwrap_or_default();
        let can_tell = known.tag.is_some() || self.pin.is_some();
        // The last byte is asked for again, so that a file which is whole has a range too.
        let start = known
            .length
            .filter(|_| can_tell)
            .map_or(0, |length| self.arrived().min(length.saturating_sub(1)));
        let mut request = client.get(self.url.clone()).header(header::ACCEPT_ENCODING, "identity");
        if start > 0 {
            request = request.header(header::RANGE, format!("bytes={start}-"));
            request = known.tag.iter().fold(request, |request, tag| request.header(header::IF_RANGE, tag));
        }
        let response = request.send().await?;

        let version = |length| Version { tag: tag_of(&response).map(str::to_owned), length };
        let (start, version) = match (response.status(), content_range(&response)) {
            (StatusCode::OK, _) => (0, version(response.content_length())),
            // Not every server heeds If-Range.
            (StatusCode::PARTIAL_CONTENT, Some((first, length)))
                if first == start && version(Some(length)) == known =>
            {
                (start, known)
            }
            (StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE, _) => {
                files::remove(&self.file());
                return Err(Setback::Passing(
                    "the server cannot continue the part that arrived".into(),
                    Duration::ZERO,
                ));
            }
            _ => return Err(refusal(&response)),
        };
        if version.length.is_none()
            && self.pin.is_none()
            && field(&response, header::TRANSFER_ENCODING).is_none()
        {
            notice::warn(format_args!(
                "{} gives no length, so only a `sha256` could show that it is cut short",
                self.url
            ));
        }
        self.save(response, start, &version).await.map(|()| start > 0)
    }

    async fn save(&self, mut response: Response, start: u64, version: &Version) -> Result<(), Setback> {
        let (path, length) = (self.file(), version.length);
        let mut file = File::options().create(true).append(true).open(&path).doing("write", &path)?;
        file.set_len(start).and_then(|()| file.sync_data()).doing("write", &path)?;
        fs::write(self.version_file(), serde_json::json!(version).to_string()).doing("write", &path)?;
        let mut meter = Meter::start(&self.url, start, length);
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk).doing("write", &path)?;
            meter.advance(chunk.len() as u64);
        }
        match length.filter(|&length| length != self.arrived()) {
            Some(_) => Err(Setback::Passing("the server sent only a part".into(), Duration::ZERO)),
            None => Ok(()),
        }
    }
}

async fn interruption() -> Error {
    loop {
        if let Err(stop) = signals::check() {
            return stop;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn field(response: &Response, name: header::HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// A weak ETag does not promise equal bytes.
fn tag_of(response: &Response) -> Option<&str> {
    field(response, header::ETAG)
        .filter(|tag| !tag.starts_with("W/"))
        .or(field(response, header::LAST_MODIFIED))
}

/// The first byte and the file's length, from `bytes FIRST-LAST/LENGTH`.
fn content_range(response: &Response) -> Option<(u64, u64)> {
    let (range, length) = field(response, header::CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, length.parse().ok()?))
}

fn refusal(response: &Response) -> Setback {
    let (status, cause) = (response.status(), format!("the server answered {}", response.status()));
    if is_passing(status) {
        let seconds = field(response, header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
        return Setback::Passing(cause, Duration::from_secs(seconds.unwrap_or(0)));
    }
    Error::unavailable(cause)
        .old_hint("check the URL; it must lead to the file itself, and need no login")
        .into()
}
