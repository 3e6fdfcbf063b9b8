//! The routes that append to the log and read from it.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{self, Body},
    extract::State,
    http::{HeaderMap, Uri, header},
    response::{IntoResponse as _, Response},
};
use ledger_schema::{
    Entry,
    merkle::Nodes as _,
    tiles::{self, Tile},
};
use serde::Serialize;
use tokio::{sync::SemaphorePermit, time};

use super::{CLIENT_TIMEOUT, Denial, Server, committer::CommittedParcel, http};
use crate::{
    base::error::Result,
    store::{
        ledger,
        ledger::{Locked, PAGE_ENTRIES},
    },
};

pub const LONGEST_PARCEL_BYTES: u64 = 128 << 20;
/// A parcel may take a second longer to arrive for each so many bytes. One that is longer is parsed off the threads
/// that answer requests.
const USUAL_PARCEL_BYTES: u64 = 1 << 20;
/// The detached bodies of a parcel are all in memory at once.
const MOST_BODY_BYTES: u64 = 260 << 20;

/// The answer to an append.
#[derive(Serialize)]
struct AppendResponse {
    /// The number of entries that the log did not have before.
    appended: u64,
    /// A checkpoint that covers all of them.
    checkpoint: String,
    /// The index of each entry that was sent.
    indices: Vec<u64>,
}

/// Appends a parcel of signed entries, all or none, and answers once they are durable.
pub async fn append(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Denial> {
    let length = http::stated_length(&headers, LONGEST_PARCEL_BYTES, "a parcel")?;
    let _memory_for_entries = reserve_memory(&server, length)?;
    let patience = CLIENT_TIMEOUT + Duration::from_secs(length / USUAL_PARCEL_BYTES);
    let Ok(Ok(bytes)) = time::timeout(patience, body::to_bytes(body, length as usize)).await else {
        return Err(Denial::IncompleteBody);
    };
    let parcel = if length > USUAL_PARCEL_BYTES {
        http::blocking(move || Ok(parse_parcel(&bytes))).await.map_err(Denial::own_failure)??
    } else {
        parse_parcel(&bytes)?
    };

    let body_bytes = parcel.iter().map(ledger::detached_bytes).fold(0, u64::saturating_add);
    if body_bytes > MOST_BODY_BYTES {
        return Err(Denial::BodiesTooLong { most_bytes: MOST_BODY_BYTES });
    }
    let _memory_for_bodies = reserve_memory(&server, body_bytes)?;

    let CommittedParcel { receipt, checkpoint } = server.committer.append(parcel).await?;
    Ok(http::json(&AppendResponse { appended: receipt.appended, checkpoint, indices: receipt.indices }))
}

/// The caller has held `bytes` against a limit, so that it fits 32 bits.
fn reserve_memory(server: &Server, bytes: u64) -> Result<SemaphorePermit<'_>, Denial> {
    server.parcel_memory.try_acquire_many(bytes as u32).map_err(|_| Denial::Overloaded)
}

fn parse_parcel(bytes: &[u8]) -> Result<Vec<Entry>, Denial> {
    let mut parcel = Vec::new();
    for (line, text) in (1..).zip(bytes.trim_ascii_end().split(|&byte| byte == b'\n')) {
        parcel.push(Entry::parse(text).map_err(|source| Denial::NotAnEntry { line, source })?);
    }
    Ok(parcel)
}

/// Answers with one page of entries, as JSON Lines.
pub async fn page(State(server): State<Arc<Server>>, uri: Uri) -> Result<Response, Denial> {
    let query = uri.query().unwrap_or_default();
    let first = number_in(query, "from")?.unwrap_or(0);
    let count = number_in(query, "count")?.unwrap_or(PAGE_ENTRIES).min(PAGE_ENTRIES);
    let lines = server.committer.read(move |locked| read_lines(locked, first, count)).await?;
    Ok(([(header::CONTENT_TYPE, "application/jsonl")], lines).into_response())
}

/// Returns the first value that a query string gives for `parameter`.
fn number_in(query: &str, parameter: &'static str) -> Result<Option<u64>, Denial> {
    for (name, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
        if name == parameter {
            return value.parse().map(Some).map_err(|_| Denial::NotANumber { parameter });
        }
    }
    Ok(None)
}

fn read_lines(locked: &Locked<'_>, first: u64, count: u64) -> Result<Vec<u8>> {
    let end = first.saturating_add(count).min(locked.size());
    let mut lines = Vec::new();
    for index in first..end {
        lines.extend(locked.line(index)?);
        lines.push(b'\n');
    }
    Ok(lines)
}

/// Answers with the latest checkpoint.
pub async fn checkpoint(State(server): State<Arc<Server>>) -> Result<Response, Denial> {
    let checkpoint = server.committer.read(|locked| locked.checkpoint()).await?;
    Ok(([(header::CACHE_CONTROL, "no-store")], checkpoint.note.to_string()).into_response())
}

/// Answers with a bundle of entries or a tile of hashes, as an export would have it.
pub async fn tile(State(server): State<Arc<Server>>, uri: Uri) -> Result<Response, Denial> {
    let path_without_slash = &uri.path()[1..];
    let tile = Tile::parse(path_without_slash).ok_or(Denial::NotFound)?;
    let bytes = server.committer.read(move |locked| read_tile(locked, tile)).await?;
    Ok(bytes.ok_or(Denial::NotFound)?.into_response())
}

/// Returns `None` if the log is too short to have that tile.
fn read_tile(locked: &Locked<'_>, tile: Tile) -> Result<Option<Vec<u8>>> {
    if !tile.lies_in(locked.size()) {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    if tile.is_bundle() {
        for index in tile.indices() {
            tiles::add_entry(&mut bytes, &locked.line(index)?);
        }
    } else {
        for position in tile.nodes() {
            bytes.extend(locked.tree().node(position)?.as_bytes());
        }
    }
    Ok(Some(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_is_found_by_its_whole_name_and_must_be_a_number() {
        assert_eq!(number_in("fromage=1&from=2&from=3", "from").unwrap(), Some(2));
        assert_eq!(number_in("from", "from").unwrap(), None);
        assert!(matches!(number_in("from=-1", "from"), Err(Denial::NotANumber { parameter: "from" })));
    }

    #[test]
    fn an_empty_parcel_is_refused() {
        assert!(matches!(parse_parcel(b"\n"), Err(Denial::NotAnEntry { line: 1, .. })));
    }
}
