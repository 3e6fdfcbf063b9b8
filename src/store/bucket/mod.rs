//! Files under a prefix in an S3-compatible store.
//!
//! Invariant: the endpoint and the credentials come from the user's environment alone. A URL in someone else's
//! ledger can so name a bucket, and never where a secret is sent.

mod connection;

use std::{
    fs::File,
    io::{self, Read as _, Write},
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use object_store::{
    ClientConfigKey, ObjectStore as _, ObjectStoreExt as _, RetryConfig, WriteMultipart,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use tokio::runtime::Runtime;

use crate::base::{
    error::{Doing as _, Error, Result},
    os,
    os::signals,
};

/// With none of these, the client would try a metadata address that only EC2 has.
const WAYS_IN: [&str; 6] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
    "AWS_SKIP_SIGNATURE",
];

const SCHEME: &str = "s3://";
/// A longer file goes in parts.
const PART_BYTES: u64 = 16 << 20;
const MOST_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;
const SMALL_FILES_AT_ONCE: usize = 32;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.expect("threads can be started")
});

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Once this process has named a bucket, these variables are secrets of every stage.
pub fn credentials_in_use() -> &'static [&'static str] {
    if IS_IN_USE.load(Ordering::Relaxed) { &["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"] } else { &[] }
}

pub struct Bucket {
    name: String,
    prefix: Path,
    /// Made at the first request, so that a command which needs no object needs no credentials.
    client: OnceLock<Result<AmazonS3>>,
}

impl Bucket {
    pub fn is_named_by(place: &str) -> bool {
        place.starts_with(SCHEME)
    }

    pub fn at(url: &str) -> Result<Self> {
        IS_IN_USE.store(true, Ordering::Relaxed);
        let parse = || {
            let rest = url.strip_prefix(SCHEME)?;
            let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
            (name.starts_with(char::is_alphanumeric) && name.bytes().all(is_plain)).then_some(())?;
            Some(Self { name: name.to_owned(), prefix: Path::parse(prefix).ok()?, client: OnceLock::new() })
        };
        // What is wrong with it may be that it holds a password.
        parse().ok_or_else(|| {
            Error::bad_input("that is not the URL of a place in S3")
                .old_hint("write s3://BUCKET/PREFIX, and name another host than AWS in AWS_ENDPOINT_URL")
        })
    }

    /// The length of a file, if it is there.
    pub fn length(&self, name: &str) -> Result<Option<u64>> {
        self.ask("look up", name, async |client| {
            Ok(present(client.head(&self.path(name)).await)?.map(|file| file.size))
        })
    }

    /// Writes a file to `to`, cut just past `most_bytes`, and gives its length. A broken transfer is taken up again.
    pub fn read(&self, name: &str, most_bytes: u64, to: &mut impl Write) -> Result<Option<u64>> {
        self.ask("fetch", name, async |client| {
            let Some(file) = present(client.get(&self.path(name)).await)? else { return Ok(None) };
            let (mut chunks, mut length) = (file.into_stream(), 0);
            while length <= most_bytes
                && let Some(chunk) = chunks.try_next().await?
            {
                length += io::copy(&mut chunk.take((most_bytes - length).saturating_add(1)), to)?;
            }
            Ok(Some(length))
        })
    }

    /// A short file.
    pub fn read_text(&self, name: &str) -> Result<Option<String>> {
        let mut bytes = Vec::new();
        Ok(self.read(name, 1 << 20, &mut bytes)?.map(|_| String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn write(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.ask("store", name, async |client| {
            Ok(client.put(&self.path(name), bytes.into()).await.map(drop)?)
        })
    }

    /// Stores each file under its name. None is ever seen in part.
    pub fn upload<'a>(&self, files: impl IntoIterator<Item = (String, &'a std::path::Path)>) -> Result<()> {
        let mut small = Vec::new();
        for (name, path) in files {
            match path.metadata().doing("read", path)?.len() {
                ..=0x10_0000 => small.push((name, path)),
                length => self.upload_large(&name, File::open(path).doing("read", path)?, length)?,
            }
        }
        if small.is_empty() {
            return Ok(());
        }
        self.ask("store in", "", async |client| {
            let put = async |(name, path): (String, _)| {
                Ok(client.put(&self.path(&name), std::fs::read(path)?.into()).await.map(drop)?)
            };
            stream::iter(small).map(Ok).try_for_each_concurrent(SMALL_FILES_AT_ONCE, put).await
        })
    }

    fn upload_large(&self, name: &str, file: File, length: u64) -> Result<()> {
        let part_bytes = PART_BYTES.max(length.div_ceil(MOST_PARTS));
        let next_part = || {
            let mut part = Vec::with_capacity(part_bytes.min(length) as usize);
            (&file).take(part_bytes).read_to_end(&mut part).map(|_| part)
        };
        if length <= part_bytes {
            return self.write(name, next_part().doing("read", name)?);
        }
        let upload =
            self.ask("store", name, async |client| Ok(client.put_multipart(&self.path(name)).await?))?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
        let sent = self.ask("store", name, async |_| {
            for _ in 0..length.div_ceil(part_bytes) {
                upload.wait_for_capacity(PARTS_AT_ONCE).await?;
                upload.put(next_part()?.into());
            }
            Ok(upload.wait_for_capacity(0).await?)
        });
        if sent.is_err() {
            // The store would charge for its parts.
            let _ = RUNTIME
                .block_on(async { tokio::time::timeout(Duration::from_secs(5), upload.abort()).await });
            return sent;
        }
        self.ask("store", name, async |_| Ok(upload.finish().await.map(drop)?))
    }

    /// The names and lengths of up to `most` files below `folder`, which may be empty.
    pub fn list(&self, folder: &str, most: usize) -> Result<Vec<(String, u64)>> {
        let top = self.path(folder);
        let describe = |file: object_store::ObjectMeta| {
            let below = file.location.as_ref().get(top.as_ref().len()..).unwrap_or_default();
            (below.trim_start_matches('/').to_owned(), file.size)
        };
        self.ask("list", folder, async |client| {
            Ok(client.list(Some(&top)).take(most).map_ok(describe).try_collect().await?)
        })
    }

    pub fn remove(&self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let paths: Vec<_> = names.into_iter().map(|name| Ok(self.path(&name))).collect();
        self.ask("remove from", "", async |client| {
            let removed = client.delete_stream(stream::iter(paths).boxed()).map(present);
            Ok(removed.try_for_each(async |_| Ok(())).await?)
        })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    /// Waits for `work`, unless we are asked to stop.
    fn ask<T>(
        &self,
        verb: &str,
        name: &str,
        work: impl AsyncFnOnce(&AmazonS3) -> io::Result<T>,
    ) -> Result<T> {
        let client = self.client.get_or_init(|| connect(&self.name)).as_ref();
        let client = client.map_err(|error| error.clone().at(self))?;
        let stop = async {
            loop {
                tokio::time::sleep(Duration::from_millis(100)).await;
                signals::check()?;
            }
        };
        RUNTIME.block_on(async {
            tokio::select! {
                stopped = stop => stopped,
                done = work(client) => done.map_err(|cause| failure(verb, &format!("{self}/{name}"), cause)),
            }
        })
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(format!("{SCHEME}{}/{}", self.name, self.prefix).trim_end_matches('/'))
    }
}

fn connect(bucket: &str) -> Result<AmazonS3> {
    if WAYS_IN.into_iter().all(|name| os::variable(name).is_none()) {
        return Err(Error::unavailable("there are no credentials").old_hint(
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket",
        ));
    }
    let option = AmazonS3ConfigKey::Client;
    let client = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_http_connector(connection::Connector)
        // Only an endpoint that the user wrote can start with http.
        .with_allow_http(true)
        // A transfer may take hours, but must not stand still.
        .with_config(option(ClientConfigKey::Timeout), "30days")
        .with_config(option(ClientConfigKey::ReadTimeout), "10min")
        .with_retry(RetryConfig { retry_timeout: Duration::MAX, ..RetryConfig::default() });
    let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint];
    for endpoint in endpoints.iter().filter_map(|key| client.get_config_value(key)) {
        crate::host::download::parse_prefix(&endpoint).map_err(|error| error.at("AWS_ENDPOINT_URL"))?;
    }
    client
        .build()
        .map_err(|error| Error::bad_input(error).old_hint("check the variables that start with AWS_"))
}

fn present<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { source, .. }) if !source.to_string().contains("NoSuchBucket") => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

fn failure(verb: &str, url: &str, cause: io::Error) -> Error {
    let url = url.trim_end_matches('/');
    if cause.raw_os_error().is_some() {
        return Err::<(), _>(cause).doing(verb, url).expect_err("it is one");
    }
    let causes = std::iter::successors(Some(&cause as &dyn std::error::Error), |cause| cause.source());
    let root = causes.last().expect("it has itself").to_string();
    // The rest of S3's answer may repeat the request, with its token.
    let code = root.split_once("<Code>").and_then(|(_, rest)| Some(rest.split_once('<')?.0));
    Error::unavailable(format!("cannot {verb} {url}: {}", code.unwrap_or(root.trim_end_matches([':', ' ']))))
        .old_hint("check the bucket's name, AWS_ENDPOINT_URL, AWS_REGION and the credentials")
}
