//! The routes that stream objects in and out.

use std::{
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use axum::{
    body::{Body, BodyDataStream, Bytes},
    extract::{Path, State},
    http::{HeaderMap, HeaderName, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt as _, stream};
use ledger_schema::{Digest, ObjectRef, ObjectType};
use tokio::{runtime::Handle, task, time};

use super::{CLIENT_TIMEOUT, Denial, Server, http};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    store::objects::Objects,
};

const CHUNK_BYTES: u64 = 256 << 10;

/// The two parts of a URL after `/objects/`: the first two digits of a digest, and the rest.
type ObjectUrlParts = Path<(String, String)>;

fn digest_in(Path((folder, rest)): ObjectUrlParts) -> Result<Digest, Denial> {
    if folder.len() != 2 {
        return Err(Denial::NotFound);
    }
    format!("{folder}{rest}").parse().map_err(|_| Denial::NotFound)
}

fn object_headers(size: u64) -> [(HeaderName, String); 2] {
    [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, size.to_string()),
    ]
}

/// Answers with an object's length. Nothing is fetched from a bucket.
pub async fn head(State(server): State<Arc<Server>>, url: ObjectUrlParts) -> Result<Response, Denial> {
    let digest = digest_in(url)?;
    let size = http::blocking(move || server.ledger.objects().length(&digest)).await;
    let size = size.map_err(Denial::own_failure)?.ok_or(Denial::NotFound)?;
    Ok((object_headers(size), Body::empty()).into_response())
}

/// Answers with an object. It is not hashed here, since the client must check its digest anyway.
pub async fn get(State(server): State<Arc<Server>>, url: ObjectUrlParts) -> Result<Response, Denial> {
    let digest = digest_in(url)?;
    let opened = http::blocking(move || open_unchecked(server.ledger.objects(), digest)).await;
    let OpenObject { chunks, size } = opened.map_err(Denial::own_failure)?.ok_or(Denial::NotFound)?;
    let body =
        stream::try_unfold(chunks, async |chunks| task::spawn_blocking(move || next_chunk(chunks)).await?);
    Ok((object_headers(size), Body::from_stream(body)).into_response())
}

type ObjectChunks = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>;

struct OpenObject {
    chunks: ObjectChunks,
    size: u64,
}

fn open_unchecked(objects: &Objects, digest: Digest) -> Result<Option<OpenObject>> {
    let Some(size) = objects.length(&digest)? else { return Ok(None) };
    let object = ObjectRef { r#type: ObjectType::File, digest, size };
    // This question brings an object that is only in a bucket into the folder.
    objects.is_present(&object)?;
    let path = objects.path(&digest);
    let chunks: ObjectChunks = match files::if_present(File::open(&path)).doing("read", &path)? {
        Some(file) => Box::new(std::iter::from_fn(move || read_chunk(&file).transpose())),
        None if objects.is_packed(&object) => {
            Box::new(objects.unpacked(&object)?.map(|piece| piece.map_err(io::Error::other)))
        }
        None => return Ok(None),
    };
    Ok(Some(OpenObject { chunks, size }))
}

/// Returns `None` at the file's end.
fn read_chunk(file: &File) -> io::Result<Option<Vec<u8>>> {
    let mut chunk = Vec::new();
    file.take(CHUNK_BYTES).read_to_end(&mut chunk)?;
    Ok(if chunk.is_empty() { None } else { Some(chunk) })
}

/// Takes a chunk, and hands the rest back for the next one.
fn next_chunk(mut chunks: ObjectChunks) -> io::Result<Option<(Vec<u8>, ObjectChunks)>> {
    Ok(chunks.next().transpose()?.map(|chunk| (chunk, chunks)))
}

/// Stores an object, and answers once it is durable.
pub async fn put(
    State(server): State<Arc<Server>>,
    url: ObjectUrlParts,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode, Denial> {
    let digest = digest_in(url)?;
    http::stated_length(&headers, server.largest_object_bytes, "--largest-object")?;
    let permit = Arc::clone(&server.uploads).try_acquire_owned().map_err(|_| Denial::Overloaded)?;
    let upload = UploadReader::new(body);
    let work = move || {
        // The permit moves to the thread, which goes on for a while even if the client goes away.
        let _permit = permit;
        Ok(store_upload(server.ledger.objects(), upload, digest))
    };
    let stored = http::blocking(work).await.map_err(Denial::own_failure)?;
    stored.map(|()| StatusCode::NO_CONTENT)
}

/// Stores what a client sends, unless it has another digest than the client said.
fn store_upload(objects: &Objects, mut upload: UploadReader, digest: Digest) -> Result<(), Denial> {
    let batch = objects.batch();
    let object = match batch.put_stream(&mut upload) {
        Ok(object) => object,
        Err(_) if upload.was_cut_short => return Err(Denial::IncompleteBody),
        Err(error) => return Err(Denial::own_failure(error)),
    };
    if object.digest != digest {
        return Err(Denial::WrongDigest);
    }
    batch.commit().map_err(Denial::own_failure)
}

/// Lets a thread that may block read a request's body.
struct UploadReader {
    runtime: Handle,
    chunks: BodyDataStream,
    /// What is left of the last chunk that arrived.
    unread: Bytes,
    /// Whether a read has failed by the client's fault, and not by the server's.
    was_cut_short: bool,
}

impl UploadReader {
    fn new(body: Body) -> Self {
        Self {
            runtime: Handle::current(),
            chunks: body.into_data_stream(),
            unread: Bytes::new(),
            was_cut_short: false,
        }
    }
}

impl Read for UploadReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            match self.runtime.block_on(async { time::timeout(CLIENT_TIMEOUT, self.chunks.next()).await }) {
                Ok(Some(Ok(chunk))) => self.unread = chunk,
                Ok(None) => return Ok(0),
                Ok(Some(Err(_))) | Err(_) => {
                    self.was_cut_short = true;
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        }
        let length = buffer.len().min(self.unread.len());
        buffer[..length].copy_from_slice(&self.unread.split_to(length));
        Ok(length)
    }
}
