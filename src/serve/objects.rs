//! Objects, streamed in and out.

use std::{
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use axum::{
    body::{Body, BodyDataStream, Bytes},
    extract::{Path, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt as _, stream};
use ledger_schema::{Digest, ObjectRef, ObjectType};
use tokio::{runtime::Handle, task, time};

use super::{Denial, PATIENCE, Server, routes};
use crate::base::{error::Doing as _, os::files};

const CHUNK_BYTES: u64 = 256 << 10;

type Name = Path<(String, String)>;

fn digest(Path((folder, rest)): Name) -> Result<Digest, Denial> {
    format!("{folder}{rest}").parse().ok().filter(|_| folder.len() == 2).ok_or_else(Denial::absent)
}

/// Fetches nothing from a bucket.
pub async fn head(State(server): State<Arc<Server>>, name: Name) -> Result<Response, Denial> {
    let digest = digest(name)?;
    let size = routes::blocking(move || server.ledger.objects().length(&digest)).await?;
    Ok((fields(size.ok_or_else(Denial::absent)?), Body::empty()).into_response())
}

fn fields(size: u64) -> [(header::HeaderName, String); 2] {
    [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, size.to_string()),
    ]
}

/// The client checks the digest.
pub async fn get(State(server): State<Arc<Server>>, name: Name) -> Result<Response, Denial> {
    let digest = digest(name)?;
    let opened = routes::blocking(move || {
        let (objects, path) = (server.ledger.objects(), server.ledger.objects().path(&digest));
        let Some(size) = objects.length(&digest)? else { return Ok(None) };
        objects.is_present(&ObjectRef { r#type: ObjectType::File, digest, size })?;
        Ok(files::if_present(File::open(&path)).doing("read", &path)?.map(|file| (size, file)))
    });
    let (size, file) = opened.await?.ok_or_else(Denial::absent)?;
    let chunks = stream::try_unfold(file, async |file| {
        let read = task::spawn_blocking(move || {
            let mut chunk = Vec::new();
            (&file)
                .take(CHUNK_BYTES)
                .read_to_end(&mut chunk)
                .map(|length| (length > 0).then_some((chunk, file)))
        });
        read.await?
    });
    Ok((fields(size), Body::from_stream(chunks)).into_response())
}

/// Answers once the object is durable.
pub async fn put(
    State(server): State<Arc<Server>>,
    name: Name,
    fields: HeaderMap,
    body: Body,
) -> Result<StatusCode, Denial> {
    let digest = digest(name)?;
    routes::length(&fields, server.largest_object, "--largest-object")?;
    let turn = Arc::clone(&server.uploads).try_acquire_owned().map_err(|_| Denial::overloaded())?;
    let mut upload = Upload {
        runtime: Handle::current(),
        chunks: body.into_data_stream(),
        rest: Bytes::new(),
        is_cut: false,
    };
    let store = move || {
        let (batch, _turn) = (server.ledger.objects().batch(), turn);
        Ok(match batch.put_stream(&mut upload) {
            Err(_) if upload.is_cut => Err(routes::too_slow()),
            Ok(object) if object.digest != digest => {
                Err(Denial::new(StatusCode::UNPROCESSABLE_ENTITY, "the object does not have its digest"))
            }
            stored => Ok(stored.and_then(|_| batch.commit()).map(|()| StatusCode::NO_CONTENT)?),
        })
    };
    routes::blocking(store).await?
}

/// A request's body, for a thread that may block.
struct Upload {
    runtime: Handle,
    chunks: BodyDataStream,
    rest: Bytes,
    is_cut: bool,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            match self.runtime.block_on(async { time::timeout(PATIENCE, self.chunks.next()).await }) {
                Ok(Some(Ok(chunk))) => self.rest = chunk,
                Ok(None) => return Ok(0),
                _ => {
                    self.is_cut = true;
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        }
        (&*self.rest.split_to(buffer.len().min(self.rest.len()))).read(buffer)
    }
}
