//! Gets an export's files from a web server.

use std::{
    io::{self, Read},
    time::Duration,
};

use flate2::read::GzDecoder;
use reqwest::{StatusCode, Url, blocking::Client, header};

use crate::{
    base::{
        error::{Error, Result},
        os::signals,
    },
    host::download,
};

const ATTEMPTS: u32 = 4;
/// It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(200);

pub struct Web {
    client: Client,
    prefix: Url,
}

impl Web {
    pub fn at(text: &str) -> Result<Self> {
        let prefix = download::parse_prefix(text.trim_end_matches("/checkpoint"))?;
        Ok(Self { client: download::blocking_client(&prefix)?, prefix })
    }

    /// Hands `take` the body, anew for each attempt. `None` if the server has no such file.
    pub fn get<T>(
        &self,
        path: &str,
        mut take: impl FnMut(&mut dyn Read) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let url = self.prefix.join(path).expect("the path is plain");
        let failed =
            |cause: &dyn std::fmt::Display| Error::unavailable(format!("cannot fetch {url}: {cause}"));
        for attempt in 1.. {
            let request = self.client.get(url.clone()).header(header::ACCEPT_ENCODING, "gzip, identity");
            let request = if path == super::CHECKPOINT {
                request.header(header::CACHE_CONTROL, "no-cache")
            } else {
                request
            };
            let cause = match request.send() {
                Ok(response) if response.status() == StatusCode::NOT_FOUND => return Ok(None),
                // S3 answers so for what is absent, to those who may not list a bucket.
                Ok(response) if response.status() == StatusCode::FORBIDDEN && path != super::CHECKPOINT => {
                    return Ok(None);
                }
                Ok(mut response) if response.status() == StatusCode::OK => {
                    let is_packed = response
                        .headers()
                        .get(header::CONTENT_ENCODING)
                        .is_some_and(|coding| coding == "gzip");
                    match if is_packed { take(&mut GzDecoder::new(response)) } else { take(&mut response) } {
                        Ok(taken) => return Ok(Some(taken)),
                        Err(error) => error.to_string(),
                    }
                }
                Ok(response) if download::is_passing(response.status()) => {
                    format!("the server answered {}", response.status())
                }
                Ok(response) => {
                    return Err(failed(&format_args!("the server answered {}", response.status())).old_hint(
                        "the export must need no login; name a server that has a token with --ledger",
                    ));
                }
                Err(error) => download::cause(error),
            };
            signals::check()?;
            if attempt == ATTEMPTS {
                return Err(failed(&cause).old_hint("check the URL and the network"));
            }
            std::thread::sleep(FIRST_PAUSE * (1 << (attempt - 1)));
        }
        unreachable!("the last attempt returns")
    }
}
