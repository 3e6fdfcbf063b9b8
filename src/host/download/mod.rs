//! Downloads one file over HTTP, through dropped connections and across kills.
//!
//! Invariant: two versions of a file are never joined unnoticed. A download resumes only where the server can
//! say that the file is the same, or a pin will.

mod attempt;
mod error;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::Digest;
use reqwest::Url;
use tokio::runtime::Runtime;

pub use self::error::DownloadError;
use crate::{
    base::{
        error::{Error, Result},
        hashing, notice,
        os::{files, signals},
        text,
    },
    host::http::{self, Backoff, PassingFailure, Retries, RetryPolicy},
};

/// A download is given up after this many failures in a row, with no new byte between them.
const MOST_FAILURES: u32 = 5;
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };

/// The name of the file, in the folder of a download, that holds the bytes that have arrived.
const DATA: &str = "data";

/// A parameter of a query is taken for a secret if its name ends with one of these.
const SECRET_ENDINGS: [&str; 6] = ["token", "signature", "secret", "password", "apikey", "api_key"];

/// Parses the URL of a file to download. The URL will be recorded, so one that holds a secret is refused.
pub fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).map_err(|_| DownloadError::BadUrl)?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(DownloadError::BadUrl.into());
    }
    let has_login = !url.username().is_empty() || url.password().is_some();
    if has_login || url.query_pairs().any(|(name, _)| names_secret(&name)) {
        return Err(DownloadError::SecretInUrl.into());
    }
    Ok(url)
}

fn names_secret(parameter: &str) -> bool {
    let name = parameter.to_lowercase();
    name == "sig" || SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Returns how many bytes the folder of a download holds.
pub fn arrived(partial: &Path) -> u64 {
    partial.join(DATA).metadata().map_or(0, |file| file.len())
}

/// One file to download.
pub struct Download<'a> {
    pub url: Url,
    /// The digest that the file must have, if the user gave one.
    pub pin: Option<Digest>,
    /// The folder for what has arrived. What an earlier download of the URL left there is taken up.
    pub partial: &'a Path,
}

impl Download<'_> {
    /// Downloads the file and returns its path. The caller must check the file against the pin.
    pub fn run(&self) -> Result<PathBuf> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(DownloadError::NoRuntime)?;
        let result = self.complete(&runtime);
        // A look-up of the host's name may still hang, and dropping the runtime would wait for it.
        runtime.shutdown_background();
        if let Err(error) = result {
            if self.arrived() == 0 {
                files::remove(self.partial);
            }
            return Err(error.at(format_args!("cannot download {}", self.url)));
        }
        Ok(self.file())
    }

    fn file(&self) -> PathBuf {
        self.partial.join(DATA)
    }

    fn arrived(&self) -> u64 {
        arrived(self.partial)
    }

    fn complete(&self, runtime: &Runtime) -> Result<()> {
        let client = http::async_client(&self.url)?;
        let attempt = || unless_interrupted(runtime, self.attempt(&client))?;
        let policy = DownloadPolicy { download: self, runtime, furthest_bytes: self.arrived() };
        let mut retries = Retries::under(policy);
        let start_byte = retries.run(attempt)?;

        // The part that was resumed may have been of another version, or have been torn by a power cut. So the
        // whole file is fetched once more before the server is blamed.
        if start_byte > 0 && self.misses_pin()? {
            files::remove(&self.file());
            retries.policy.furthest_bytes = 0;
            retries.run(attempt)?;
        }
        Ok(())
    }

    fn misses_pin(&self) -> Result<bool> {
        let Some(pin) = self.pin else { return Ok(false) };
        Ok(hashing::hash_file(&self.file())?.digest != pin)
    }
}

/// Goes on for as long as new bytes arrive, and tells the user of each pause.
struct DownloadPolicy<'a> {
    download: &'a Download<'a>,
    runtime: &'a Runtime,
    /// The most that has ever arrived.
    furthest_bytes: u64,
}

impl RetryPolicy for DownloadPolicy<'_> {
    fn has_advanced(&mut self) -> bool {
        let arrived = self.download.arrived();
        if arrived <= self.furthest_bytes {
            return false;
        }
        self.furthest_bytes = arrived;
        true
    }

    fn pause_after(&self, failure: PassingFailure, failures: u32) -> Result<Duration> {
        if failures == MOST_FAILURES {
            return Err(DownloadError::GaveUp { cause: failure, failures }.into());
        }
        let mut pause = BACKOFF.after(failures);
        if let PassingFailure::Answered { retry_after, .. } = failure {
            pause = retry_after.clamp(pause, BACKOFF.longest);
        }
        let later = text::duration(pause.as_millis() as u64);
        notice::note(format_args!("{}: {failure}; trying again in {later}", self.download.url));
        Ok(pause)
    }

    fn wait(&self, pause: Duration) -> Result<()> {
        // A timer can only be made inside the runtime, so it is made in an async block.
        unless_interrupted(self.runtime, async { tokio::time::sleep(pause).await })
    }
}

/// Runs `work` to its end, unless a signal asks this process to stop first.
fn unless_interrupted<T>(runtime: &Runtime, work: impl Future<Output = T>) -> Result<T> {
    runtime.block_on(async {
        tokio::select! {
            done = work => Ok(done),
            stop = interruption() => Err(stop),
        }
    })
}

async fn interruption() -> Error {
    loop {
        if let Err(stop) = signals::check() {
            return stop;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

#[cfg(test)]
mod tests {
    use reqwest::StatusCode;

    use super::*;

    #[test]
    fn a_url_with_a_secret_is_refused() {
        for text in ["https://me@h/f", "https://:word@h/f", "https://h/f?SIG=1", "https://h/f?a=1&my_token=2"]
        {
            let error = parse_url(text).unwrap_err();
            assert!(matches!(error.fact(), Some(DownloadError::SecretInUrl)), "{text}");
        }
        assert!(parse_url("https://h/f?signed=1&tokens=2").is_ok());
        assert!(matches!(parse_url("ftp://h/f").unwrap_err().fact(), Some(DownloadError::BadUrl)));
    }

    #[test]
    fn the_wait_that_a_server_asks_for_is_heeded_within_limits() {
        let url = parse_url("https://h/f").unwrap();
        let download = Download { url, pin: None, partial: Path::new("absent") };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let policy = DownloadPolicy { download: &download, runtime: &runtime, furthest_bytes: 0 };
        let pause = |asked_s, failures| {
            let retry_after = Duration::from_secs(asked_s);
            let failure = PassingFailure::Answered { status: StatusCode::BAD_GATEWAY, retry_after };
            policy.pause_after(failure, failures)
        };
        assert_eq!(pause(0, 3).unwrap().as_secs(), 2);
        assert_eq!(pause(7, 3).unwrap().as_secs(), 7);
        assert_eq!(pause(9999, 3).unwrap().as_secs(), 120);
        assert_eq!(pause(0, 5).unwrap_err().to_string(), "the server answered 502 Bad Gateway, 5 times");
    }
}
