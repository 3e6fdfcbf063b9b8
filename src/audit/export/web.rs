//! Gets an export's files from a web server.

use std::{
    io::{self, Read},
    time::Duration,
};

use flate2::read::GzDecoder;
use reqwest::{
    StatusCode, Url,
    blocking::{Client, Response},
    header,
};

use crate::{
    base::{error::Result, os::signals},
    host::http::{self, Backoff, PassingFailure, Retries, RetryPolicy, Setback, WebError},
};

const ATTEMPTS: u32 = 4;
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::MAX };

/// The place on a web server where an export lies.
pub struct Web {
    client: Client,
    prefix: Url,
}

impl Web {
    /// Takes the URL of the export's folder, or of its checkpoint.
    pub fn at(text: &str) -> Result<Self> {
        let prefix = http::parse_prefix(text.trim_end_matches("/checkpoint"))?;
        let client = http::blocking_client(&prefix)?;
        Ok(Self { client, prefix })
    }

    /// Hands the body of a file to `take`, anew for each attempt. Returns `None` if the server has no such file.
    pub fn get<T>(
        &self,
        path: &str,
        mut take: impl FnMut(&mut dyn Read) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let url = self.prefix.join(path).expect("the path is plain");
        let is_checkpoint = path == super::CHECKPOINT;
        Retries::under(WebPolicy { url: &url }).run(|| {
            let Some(response) = self.request(&url, is_checkpoint)? else { return Ok(None) };
            let taken = take(&mut decoded(response)).map_err(PassingFailure::UnreadableBody)?;
            Ok(Some(taken))
        })
    }

    /// Makes one request. Returns `None` if the server has no such file.
    fn request(&self, url: &Url, is_checkpoint: bool) -> Result<Option<Response>, Setback> {
        let mut request = self.client.get(url.clone()).header(header::ACCEPT_ENCODING, "gzip, identity");
        // The checkpoint changes as the ledger grows, so a cached copy may be stale.
        if is_checkpoint {
            request = request.header(header::CACHE_CONTROL, "no-cache");
        }
        let response = request.send().map_err(PassingFailure::network)?;
        match response.status() {
            StatusCode::OK => Ok(Some(response)),
            StatusCode::NOT_FOUND => Ok(None),
            // S3 answers 403 for an absent file to those who may not list the bucket.
            StatusCode::FORBIDDEN if !is_checkpoint => Ok(None),
            status if http::is_passing(status) => {
                Err(PassingFailure::Answered { status, retry_after: Duration::ZERO }.into())
            }
            status => Err(Setback::Final(WebError::Refused { url: url.clone(), status }.into())),
        }
    }
}

/// Returns the body of a response, unpacked if the server has compressed it.
fn decoded(response: Response) -> Box<dyn Read> {
    let encoding = response.headers().get(header::CONTENT_ENCODING);
    if encoding.is_some_and(|encoding| encoding == "gzip") {
        Box::new(GzDecoder::new(response))
    } else {
        Box::new(response)
    }
}

/// Tries a few times in quick succession, and says nothing meanwhile.
struct WebPolicy<'a> {
    url: &'a Url,
}

impl RetryPolicy for WebPolicy<'_> {
    fn pause_after(&self, failure: PassingFailure, failures: u32) -> Result<Duration> {
        signals::check()?;
        if failures == ATTEMPTS {
            return Err(WebError::GaveUp { url: self.url.clone(), cause: failure }.into());
        }
        Ok(BACKOFF.after(failures))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fourth_failure_is_the_last() {
        let url = Url::parse("https://lab.example/checkpoint").unwrap();
        let after = |failures| WebPolicy { url: &url }.pause_after(PassingFailure::ShortBody, failures);
        assert_eq!(after(3).unwrap(), Duration::from_millis(800));
        assert_eq!(
            after(4).unwrap_err().to_string(),
            "cannot fetch https://lab.example/checkpoint: the server sent only a part"
        );
    }
}
