//! One request of a download: asks for the rest of the file if that is safe, and saves what comes.

use std::{
    fs::{self, File},
    io::Write as _,
    path::PathBuf,
    time::Duration,
};

use reqwest::{
    Client, Response, StatusCode,
    header::{self, HeaderMap, HeaderName},
};
use serde::{Deserialize, Serialize};

use super::{Download, DownloadError};
use crate::{
    base::{error::Doing as _, notice, notice::Meter, os::files},
    host::http::{self, PassingFailure, Setback, UnreachableReason},
};

/// What a server says of the whole file. It tells one version of the file from another.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct RemoteVersion {
    length: Option<u64>,
    /// The file's ETag, or else its date.
    tag: Option<String>,
}

/// The header `Content-Range: bytes FIRST-LAST/LENGTH`.
#[derive(Debug, PartialEq)]
struct ContentRange {
    first_byte: u64,
    /// The length of the whole file.
    length: u64,
}

impl Download<'_> {
    /// Makes one request. Returns the byte at which it started, which is above 0 if it added to an earlier part.
    pub(super) async fn attempt(&self, client: &Client) -> Result<u64, Setback> {
        let known = self.known_version().unwrap_or_default();
        let start_byte = self.resume_point(&known);
        let mut request = client.get(self.url.clone()).header(header::ACCEPT_ENCODING, "identity");
        if start_byte > 0 {
            request = request.header(header::RANGE, format!("bytes={start_byte}-"));
            if let Some(tag) = &known.tag {
                request = request.header(header::IF_RANGE, tag);
            }
        }
        let response = request.send().await.map_err(network_setback)?;

        match response.status() {
            StatusCode::OK => {
                let version =
                    RemoteVersion { length: response.content_length(), tag: tag_of(response.headers()) };
                self.warn_if_end_is_unknown(&response, &version);
                self.save(response, 0, &version).await?;
                Ok(0)
            }
            // Not every server heeds If-Range, so the version is compared here too.
            StatusCode::PARTIAL_CONTENT if continues(response.headers(), &known, start_byte) => {
                self.save(response, start_byte, &known).await?;
                Ok(start_byte)
            }
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                files::remove(&self.file());
                Err(PassingFailure::CannotResume.into())
            }
            status if http::is_passing(status) => {
                Err(PassingFailure::Answered { status, retry_after: retry_after(response.headers()) }.into())
            }
            status => Err(Setback::Final(DownloadError::Refused { status }.into())),
        }
    }

    /// Returns the file that holds the [`RemoteVersion`] of which a part has arrived.
    fn version_file(&self) -> PathBuf {
        self.partial.join("version")
    }

    fn known_version(&self) -> Option<RemoteVersion> {
        let text = fs::read(self.version_file()).ok()?;
        serde_json::from_slice(&text).ok()
    }

    /// Returns the first byte to ask for.
    fn resume_point(&self, known: &RemoteVersion) -> u64 {
        let Some(length) = known.length else { return 0 };
        let would_notice_change = known.tag.is_some() || self.pin.is_some();
        if !would_notice_change {
            return 0;
        }
        // The last byte is asked for again, so that a file which is whole has a range too.
        self.arrived().min(length.saturating_sub(1))
    }

    fn warn_if_end_is_unknown(&self, response: &Response, version: &RemoteVersion) {
        // A body that comes in chunks marks its own end.
        let is_chunked = field(response.headers(), header::TRANSFER_ENCODING).is_some();
        if version.length.is_none() && self.pin.is_none() && !is_chunked {
            notice::warn(format_args!(
                "{} gives no length, so only a `sha256` could show that it is cut short",
                self.url
            ));
        }
    }

    /// Writes the body of `response` to the file, from `start_byte` on.
    async fn save(
        &self,
        mut response: Response,
        start_byte: u64,
        version: &RemoteVersion,
    ) -> Result<(), Setback> {
        let path = self.file();
        let mut file = File::options().create(true).append(true).open(&path).doing("write", &path)?;
        // The bytes of an old version must be gone from the disk before the new version is noted.
        file.set_len(start_byte).doing("write", &path)?;
        file.sync_data().doing("write", &path)?;
        let version_text = serde_json::to_string(version).expect("a version is plain JSON");
        fs::write(self.version_file(), version_text).doing("write", &path)?;

        let mut meter = Meter::start(&self.url, start_byte, version.length);
        while let Some(chunk) = response.chunk().await.map_err(network_setback)? {
            file.write_all(&chunk).doing("write", &path)?;
            meter.advance(chunk.len() as u64);
        }
        if version.length.is_some_and(|length| length != self.arrived()) {
            return Err(PassingFailure::ShortBody.into());
        }
        Ok(())
    }
}

/// A bad redirect or certificate will be just as bad at the next try. Any other failure of the network may pass.
fn network_setback(error: reqwest::Error) -> Setback {
    let is_bad_redirect = error.is_redirect();
    let cause = PassingFailure::network(error);
    if is_bad_redirect || cause.reason() == UnreachableReason::Certificate {
        return Setback::Final(DownloadError::Untrusted { cause }.into());
    }
    Setback::Passing(cause)
}

/// Says whether a partial response holds the `known` version of the file, from `start_byte` on.
fn continues(headers: &HeaderMap, known: &RemoteVersion, start_byte: u64) -> bool {
    let Some(range) = content_range(headers) else { return false };
    let offered = RemoteVersion { length: Some(range.length), tag: tag_of(headers) };
    range.first_byte == start_byte && offered == *known
}

fn field(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn tag_of(headers: &HeaderMap) -> Option<String> {
    // A weak ETag, which starts with `W/`, does not promise equal bytes.
    if let Some(etag) = field(headers, header::ETAG)
        && !etag.starts_with("W/")
    {
        return Some(etag.to_owned());
    }
    field(headers, header::LAST_MODIFIED).map(str::to_owned)
}

fn content_range(headers: &HeaderMap) -> Option<ContentRange> {
    let value = field(headers, header::CONTENT_RANGE)?.strip_prefix("bytes ")?;
    let (range, length) = value.split_once('/')?;
    let (first_byte, _last_byte) = range.split_once('-')?;
    Some(ContentRange { first_byte: first_byte.parse().ok()?, length: length.parse().ok()? })
}

/// Returns the wait that the server asks for, or zero if it gives no number of seconds.
fn retry_after(headers: &HeaderMap) -> Duration {
    let seconds = field(headers, header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(seconds.unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(fields: &[(&'static str, &str)]) -> HeaderMap {
        let mut headers = HeaderMap::new();
        for (name, value) in fields {
            headers.insert(*name, value.parse().unwrap());
        }
        headers
    }

    #[test]
    fn a_weak_etag_gives_way_to_the_date() {
        assert_eq!(tag_of(&headers(&[("etag", "a"), ("last-modified", "Monday")])).unwrap(), "a");
        assert_eq!(tag_of(&headers(&[("etag", "W/a"), ("last-modified", "Monday")])).unwrap(), "Monday");
        assert_eq!(tag_of(&headers(&[("etag", "W/a")])), None);
    }

    #[test]
    fn only_the_same_version_from_the_right_byte_continues_a_part() {
        let known = RemoteVersion { length: Some(10), tag: Some("a".to_owned()) };
        let fits = |etag, range| continues(&headers(&[("etag", etag), ("content-range", range)]), &known, 4);
        assert!(fits("a", "bytes 4-9/10"));
        assert!(!fits("b", "bytes 4-9/10"));
        assert!(!fits("a", "bytes 0-9/10"));
        assert!(!fits("a", "bytes 4-10/11"));
        assert!(!fits("a", "bytes 4-9/*"));
    }
}
