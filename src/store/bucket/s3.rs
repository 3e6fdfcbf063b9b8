//! Makes the requests to S3.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read as _, Write},
    path::Path,
    sync::{LazyLock, Once, OnceLock, atomic::Ordering},
    time::Duration,
};

use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use object_store::{
    Attribute, Attributes, ObjectMeta, ObjectStore as _, ObjectStoreExt as _, WriteMultipart, aws::AmazonS3,
    path::Path as S3Path,
};
use tokio::runtime::Runtime;

use super::{BucketError, IS_IN_USE, SCHEME, connection, error};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::signals,
    },
    store::ledger::BUCKET_OWNER,
};

/// The one file of an export that changes.
const CHECKPOINT: &str = "checkpoint";
const LONGEST_TEXT_BYTES: u64 = 1 << 20;
/// Files up to this length are uploaded many at a time.
const SMALL_FILE_BYTES: u64 = 1 << 20;
const SMALL_FILES_AT_ONCE: usize = 32;
/// A file that is longer than this is uploaded in parts.
const PART_BYTES: u64 = 16 << 20;
/// S3 takes no more parts for one file.
const MOST_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.expect("threads can be started")
});

/// The user hears once that a refusal is taken for an absent file.
static HIDDEN_ABSENCE: Once = Once::new();

/// A prefix in a bucket. It is shown as its `s3://` URL.
pub struct Bucket {
    name: String,
    prefix: S3Path,
    /// The client is made at the first request, so that a command which needs no object needs no credentials.
    client: OnceLock<Result<AmazonS3>>,
}

impl Bucket {
    /// Reads `s3://BUCKET/PREFIX`. No request is sent yet.
    pub fn at(url: &str) -> Result<Self> {
        IS_IN_USE.store(true, Ordering::Relaxed);
        Ok(Self::parse(url).ok_or(BucketError::BadUrl)?)
    }

    fn parse(url: &str) -> Option<Self> {
        let rest = url.strip_prefix(SCHEME)?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        if !is_plain || !name.starts_with(char::is_alphanumeric) {
            return None;
        }
        Some(Self { name: name.to_owned(), prefix: S3Path::parse(prefix).ok()?, client: OnceLock::new() })
    }

    /// Returns the length of a file, if it is there.
    pub fn length(&self, name: &str) -> Result<Option<u64>> {
        self.request("look up", name, async |client| match client.head(&self.path(name)).await {
            Err(error) if self.stands_for_absence(client, &error).await => Ok(None),
            answer => Ok(if_found(answer)?.map(|file| file.size)),
        })
    }

    /// Writes a file to `to`, and returns how many bytes that were. A file that is longer than `most_bytes` is cut
    /// one byte past that. A broken transfer is taken up again.
    pub fn read(&self, name: &str, most_bytes: u64, to: &mut impl Write) -> Result<Option<u64>> {
        self.request("fetch", name, async |client| {
            let answer = match client.get(&self.path(name)).await {
                Err(error) if self.stands_for_absence(client, &error).await => {
                    HIDDEN_ABSENCE.call_once(|| {
                        notice::note(format_args!(
                            "{self} may not be listed, so a file that it refuses is taken to be absent"
                        ));
                    });
                    return Ok(None);
                }
                answer => answer,
            };
            let Some(file) = if_found(answer)? else { return Ok(None) };
            let mut chunks = file.into_stream();
            let mut length = 0;
            while length <= most_bytes
                && let Some(chunk) = chunks.try_next().await?
            {
                let room = (most_bytes - length).saturating_add(1);
                length += io::copy(&mut chunk.take(room), to)?;
            }
            Ok(Some(length))
        })
    }

    /// Says whether an error is the 403 that S3 gives for an absent file to those who may not list the bucket. Bad
    /// credentials get the same answer, so ours must be able to read a file that every ledger or export has.
    async fn stands_for_absence(&self, client: &AmazonS3, error: &object_store::Error) -> bool {
        if !matches!(error, object_store::Error::PermissionDenied { .. }) {
            return false;
        }
        // A listing reports a refusal as a general error, which has S3's answer in its text.
        let Some(Err(refusal)) = client.list(Some(&self.prefix)).next().await else { return false };
        if !refusal.to_string().contains("AccessDenied") {
            return false;
        }
        for name in [BUCKET_OWNER, CHECKPOINT] {
            if client.head(&self.path(name)).await.is_ok() {
                return true;
            }
        }
        false
    }

    /// Reads a short file, if it is there.
    pub fn read_text(&self, name: &str) -> Result<Option<String>> {
        let mut bytes = Vec::new();
        if self.read(name, LONGEST_TEXT_BYTES, &mut bytes)?.is_none() {
            return Ok(None);
        }
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn write(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.request("store", name, async |client| {
            client.put_opts(&self.path(name), bytes.into(), web_headers(name).into()).await?;
            Ok(())
        })
    }

    /// Stores each file under its name. No reader ever sees part of one.
    pub fn upload<'a>(&self, files: impl IntoIterator<Item = (String, &'a Path)>) -> Result<()> {
        let mut small = Vec::new();
        for (name, path) in files {
            let length = path.metadata().doing("read", path)?.len();
            if length <= SMALL_FILE_BYTES {
                small.push((name, path));
            } else {
                self.upload_large(&name, &File::open(path).doing("read", path)?, length)?;
            }
        }
        if small.is_empty() {
            return Ok(());
        }
        self.request("store in", "", async |client| {
            let put = async |(name, path): (String, &Path)| {
                client.put_opts(&self.path(&name), fs::read(path)?.into(), web_headers(&name).into()).await?;
                Ok(())
            };
            stream::iter(small).map(Ok).try_for_each_concurrent(SMALL_FILES_AT_ONCE, put).await
        })
    }

    fn upload_large(&self, name: &str, file: &File, length: u64) -> Result<()> {
        let part_bytes = PART_BYTES.max(length.div_ceil(MOST_PARTS));
        let next_part = || -> io::Result<Vec<u8>> {
            let mut part = Vec::with_capacity(part_bytes.min(length) as usize);
            file.take(part_bytes).read_to_end(&mut part)?;
            Ok(part)
        };
        if length <= part_bytes {
            return self.write(name, next_part().doing("read", name)?);
        }

        let upload = self.request("store", name, async |client| {
            Ok(client.put_multipart_opts(&self.path(name), web_headers(name).into()).await?)
        })?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
        let sent = self.request("store", name, async |_| {
            for _ in 0..length.div_ceil(part_bytes) {
                upload.wait_for_capacity(PARTS_AT_ONCE).await?;
                upload.put(next_part()?.into());
            }
            // This waits until no part is in flight.
            upload.wait_for_capacity(0).await?;
            Ok(())
        });
        if let Err(error) = sent {
            // The store would charge for the parts of an upload that is neither finished nor aborted.
            let _ = RUNTIME.block_on(async { tokio::time::timeout(ABORT_TIMEOUT, upload.abort()).await });
            return Err(error);
        }
        self.request("store", name, async |_| {
            upload.finish().await?;
            Ok(())
        })
    }

    /// Returns the names and lengths of up to `most` files below `folder`. An empty `folder` is the whole prefix.
    pub fn list(&self, folder: &str, most: usize) -> Result<Vec<(String, u64)>> {
        let top = self.path(folder);
        let name_and_length = |file: ObjectMeta| {
            let below_top = file.location.as_ref().get(top.as_ref().len()..).unwrap_or_default();
            (below_top.trim_start_matches('/').to_owned(), file.size)
        };
        self.request("list", folder, async |client| {
            Ok(client.list(Some(&top)).take(most).map_ok(name_and_length).try_collect().await?)
        })
    }

    /// Removes files. It is no error if one is not there.
    pub fn remove(&self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let paths: Vec<_> = names.into_iter().map(|name| Ok(self.path(&name))).collect();
        self.request("remove from", "", async |client| {
            let mut removals = client.delete_stream(stream::iter(paths).boxed());
            while let Some(removal) = removals.next().await {
                if_found(removal)?;
            }
            Ok(())
        })
    }

    fn path(&self, name: &str) -> S3Path {
        self.prefix.parts().chain(S3Path::from(name).parts()).collect()
    }

    /// Runs `work` and waits for it, unless a signal asks this process to stop. `verb` and `name` are for the
    /// message if it fails.
    fn request<T>(
        &self,
        verb: &'static str,
        name: &str,
        work: impl AsyncFnOnce(&AmazonS3) -> io::Result<T>,
    ) -> Result<T> {
        let client = match self.client.get_or_init(|| connection::connect(&self.name)) {
            Ok(client) => client,
            Err(error) => return Err(error.clone().at(self)),
        };
        let until_signalled = async {
            loop {
                tokio::time::sleep(SIGNAL_CHECK_INTERVAL).await;
                signals::check()?;
            }
        };
        RUNTIME.block_on(async {
            tokio::select! {
                stopped = until_signalled => stopped,
                done = work(client) => {
                    done.map_err(|cause| error::request_failure(verb, &format!("{self}/{name}"), cause))
                }
            }
        })
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = format!("{SCHEME}{}/{}", self.name, self.prefix);
        f.write_str(url.trim_end_matches('/'))
    }
}

/// Returns the headers with which S3 is to serve a file on the web. c2sp.org/tlog-tiles gives the types.
fn web_headers(name: &str) -> Attributes {
    let mut headers = Attributes::new();
    if name == CHECKPOINT {
        headers.insert(Attribute::ContentType, "text/plain; charset=utf-8".into());
        headers.insert(Attribute::CacheControl, "no-cache".into());
    } else {
        headers.insert(Attribute::ContentType, "application/octet-stream".into());
    }
    headers
}

/// Turns the error for an absent file into `None`. An absent bucket stays an error, though S3 gives both the same
/// status.
fn if_found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(object_store::Error::NotFound { source, .. }) if !source.to_string().contains("NoSuchBucket") => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_without_a_last_slash() {
        assert_eq!(Bucket::parse("s3://lab/pumps/").unwrap().to_string(), "s3://lab/pumps");
        assert_eq!(Bucket::parse("s3://lab").unwrap().to_string(), "s3://lab");
    }

    #[test]
    fn a_url_can_name_neither_a_login_nor_a_port() {
        for url in ["s3://user:password@lab/a", "s3://lab:9000/a", "s3:///a", "s3://.lab", "s3://lab/../a"] {
            assert!(Bucket::parse(url).is_none(), "{url}");
        }
    }
}
