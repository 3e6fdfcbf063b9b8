//! What `openapi.json` describes.

use std::sync::Arc;

use axum::{
    Router,
    body::{self, Body},
    extract::{Path, State},
    http::{HeaderMap, StatusCode, Uri, header},
    middleware,
    response::{Html, IntoResponse, Response},
    routing::get,
};
use ledger_schema::{
    Entry,
    merkle::Nodes as _,
    tiles::{self, Tile},
};
use serde::Serialize;
use serde_json::json;
use stagelog_replay::snapshot;

use super::{Denial, PATIENCE, Server, gate, objects};
use crate::{
    audit::{target::AuditTarget, verify::Checks},
    base::{
        error::{Error, Result},
        text,
    },
    store::{
        ledger,
        ledger::{Ledger, Locked, PAGE_ENTRIES},
    },
    views::{report, report::Findings},
};

const LONGEST_PARCEL_BYTES: u64 = 4 << 20;
/// The bodies of a parcel are all in memory at once.
const MOST_BODY_BYTES: u64 = 260 << 20;

type Shared = State<Arc<Server>>;
type Answer = Result<Response, Denial>;

pub fn all(server: Arc<Server>) -> Router {
    let description = async || ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"));
    Router::new()
        .route("/", get(page))
        .route("/checkpoint", get(checkpoint))
        .route("/tile/{*path}", get(tile))
        .route("/objects/{folder}/{rest}", get(objects::get).head(objects::head).put(objects::put))
        .route("/v1/checkpoint", get(checkpoint))
        .route("/v1/events", get(events).post(append))
        .route("/v1/projections/{name}", get(projection))
        .route("/health", get(health))
        .route("/metrics", get(async |State(server): Shared| server.metrics.text()))
        .route("/openapi.json", get(description))
        .fallback(async || Denial::absent())
        .layer(middleware::from_fn_with_state(Arc::clone(&server), gate::pass))
        .with_state(server)
}

pub fn json(value: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text::json_line(value)).into_response()
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, Denial> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(Error::failed)??)
}

/// The length that a request states, which the connection then holds it to.
pub fn length(fields: &HeaderMap, most_bytes: u64, limit: &str) -> Result<u64, Denial> {
    let stated =
        fields.get(header::CONTENT_LENGTH).filter(|_| !fields.contains_key(header::TRANSFER_ENCODING));
    match stated.and_then(|length| length.to_str().ok()?.parse().ok()) {
        None => Err(Denial::new(StatusCode::LENGTH_REQUIRED, "the request must state its length")),
        Some(length) if length <= most_bytes => Ok(length),
        Some(length) => Err(Denial::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("{length} bytes are more than the {most_bytes} of {limit}"),
        )),
    }
}

pub fn too_slow() -> Denial {
    Denial::new(StatusCode::REQUEST_TIMEOUT, "the request's body was cut short, or came too slowly")
}

async fn append(State(server): Shared, fields: HeaderMap, body: Body) -> Answer {
    let length = length(&fields, LONGEST_PARCEL_BYTES, "a parcel")?;
    let _room = server.room.try_acquire_many(length as u32).map_err(|_| Denial::overloaded())?;
    let bytes = tokio::time::timeout(PATIENCE, body::to_bytes(body, length as usize))
        .await
        .ok()
        .and_then(Result::ok)
        .ok_or_else(too_slow)?;
    let parse = |(line, number): (&[u8], u64)| {
        Entry::parse(line).map_err(|error| {
            Denial::new(StatusCode::BAD_REQUEST, format!("line {number} is not a signed entry: {error}"))
        })
    };
    let parcel: Vec<Entry> =
        bytes.trim_ascii_end().split(|&byte| byte == b'\n').zip(1..).map(parse).collect::<Result<_, _>>()?;
    let bodies = parcel.iter().map(ledger::detached_bytes).fold(0, u64::saturating_add);
    if bodies > MOST_BODY_BYTES {
        return Err(Denial::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("its detached bodies have more than {MOST_BODY_BYTES} bytes"),
        ));
    }
    let _more_room = server.room.try_acquire_many(bodies as u32).map_err(|_| Denial::overloaded())?;
    let (receipt, checkpoint) = server.committer.append(parcel).await?.map_err(Denial::against_rules)?;
    Ok(json(&json!({ "indices": receipt.indices, "appended": receipt.appended, "checkpoint": checkpoint })))
}

async fn events(State(server): Shared, uri: Uri) -> Answer {
    let number = |name: &str, default: u64| {
        let given = uri
            .query()
            .unwrap_or_default()
            .split('&')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        given
            .map_or(Ok(default), str::parse)
            .map_err(|_| Denial::new(StatusCode::BAD_REQUEST, format!("{name} must be a number")))
    };
    let (first, count) = (number("from", 0)?, number("count", PAGE_ENTRIES)?.min(PAGE_ENTRIES));
    let read = move |locked: &Locked<'_>| {
        let lines = (first..locked.size().min(first.saturating_add(count)))
            .map(|index| Ok([locked.line(index)?, vec![b'\n']].concat()));
        Ok(lines.collect::<Result<Vec<_>>>()?.concat())
    };
    Ok(([(header::CONTENT_TYPE, "application/jsonl")], server.committer.read(read).await?).into_response())
}

async fn checkpoint(State(server): Shared) -> Answer {
    let claim = server.committer.read(|locked| locked.checkpoint()).await?;
    Ok(([(header::CACHE_CONTROL, "no-store")], claim.note.to_string()).into_response())
}

async fn tile(State(server): Shared, uri: Uri) -> Answer {
    let tile = Tile::parse(&uri.path()[1..]).ok_or_else(Denial::absent)?;
    let read = move |locked: &Locked<'_>| {
        let mut bytes = Vec::new();
        match tile.is_bundle() {
            _ if !tile.lies_in(locked.size()) => return Ok(None),
            true => tile
                .indices()
                .try_for_each(|index| locked.line(index).map(|line| tiles::add_entry(&mut bytes, &line)))?,
            false => tile
                .nodes()
                .try_for_each(|node| locked.tree().node(node).map(|hash| bytes.extend(hash.as_bytes())))?,
        }
        Ok(Some(bytes))
    };
    Ok(server.committer.read(read).await?.ok_or_else(Denial::absent)?.into_response())
}

async fn projection(State(server): Shared, Path(name): Path<String>) -> Answer {
    let &(name, version) =
        snapshot::PROJECTIONS.iter().find(|(own, _)| *own == name).ok_or_else(Denial::absent)?;
    let (events, stages) = server.committer.read(|locked| Ok((locked.size(), locked.stages()?))).await?;
    let runs: Vec<_> =
        stages.into_iter().filter(|stage| !stage.retired).filter_map(|stage| stage.success).collect();
    Ok(json(
        &json!({ "events": events, "version": version, "value": snapshot::project(name, version, &runs) }),
    ))
}

async fn health(State(server): Shared) -> Answer {
    Ok(json(
        &json!({ "ok": true, "largest_object": server.largest_object, "events": server.committer.read(|locked| Ok(locked.size())).await? }),
    ))
}

/// A page takes a whole audit, so one is made at a time, and kept until the log grows.
async fn page(State(server): Shared) -> Answer {
    let size = server.committer.read(|locked| Ok(locked.size())).await?;
    let (mut kept, ledger, summary) =
        (Arc::clone(&server.page).lock_owned().await, Arc::clone(&server.ledger), server.summary);
    let make = move || {
        if kept.0 < size {
            let source = AuditTarget::Own(Ledger::open(ledger.folder())?);
            let findings = Findings::gather(&source, &Checks::default(), summary)?;
            *kept = (size, report::page(&findings, source.objects()).into());
        }
        Ok(kept.1.clone())
    };
    Ok(Html(blocking(make).await?).into_response())
}
