//! The table of the server's routes, which `openapi.json` describes, and the routes that report on the ledger.

use std::sync::Arc;

use axum::{
    Router,
    extract::{Path, State},
    http::header,
    middleware,
    response::{Html, IntoResponse, Response},
    routing::get,
};
use serde::Serialize;
use stagelog_replay::snapshot;

use super::{CachedReport, Denial, Server, events, gate, http, objects};
use crate::{
    audit::{target::AuditTarget, verify::Checks},
    base::error::Result,
    store::ledger::Ledger,
    views::{report, report::Findings},
};

pub fn all(server: Arc<Server>) -> Router {
    Router::new()
        .route("/", get(report_page))
        .route("/checkpoint", get(events::checkpoint))
        .route("/tile/{*path}", get(events::tile))
        .route("/objects/{folder}/{rest}", get(objects::get).head(objects::head).put(objects::put))
        .route("/v1/checkpoint", get(events::checkpoint))
        .route("/v1/events", get(events::page).post(events::append))
        .route("/v1/projections/{name}", get(projection))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/openapi.json", get(openapi))
        .fallback(async || Denial::NotFound)
        .layer(middleware::from_fn_with_state(Arc::clone(&server), gate::pass))
        .with_state(server)
}

async fn openapi() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))
}

async fn metrics(State(server): State<Arc<Server>>) -> String {
    server.metrics.text()
}

#[derive(Serialize)]
struct HealthResponse {
    /// The size of the log.
    events: u64,
    /// The length in bytes of the largest object that the server takes.
    largest_object: u64,
    /// The length in bytes of the most entries that it takes in one request.
    largest_parcel: u64,
    ok: bool,
}

/// The size is read through the committer, so that an answer shows that the ledger works.
async fn health(State(server): State<Arc<Server>>) -> Result<Response, Denial> {
    let events = server.committer.read(|locked| Ok(locked.size())).await?;
    Ok(http::json(&HealthResponse {
        events,
        largest_object: server.largest_object_bytes,
        largest_parcel: events::LONGEST_PARCEL_BYTES,
        ok: true,
    }))
}

#[derive(Serialize)]
struct ProjectionResponse {
    /// The size of the log that the value was made from.
    events: u64,
    value: Option<serde_json::Value>,
    /// The version of the projection.
    version: u32,
}

/// Answers with one of the projections that `stagelog snapshot` knows.
async fn projection(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Response, Denial> {
    let Some(&(name, version)) = snapshot::PROJECTIONS.iter().find(|(known, _)| *known == name) else {
        return Err(Denial::NotFound);
    };
    let (events, stages) = server.committer.read(|locked| Ok((locked.size(), locked.stages()?))).await?;
    let current = stages.into_iter().filter(|stage| !stage.retired);
    let runs: Vec<_> = current.filter_map(|stage| stage.success).collect();
    Ok(http::json(&ProjectionResponse { events, value: snapshot::project(name, version, &runs), version }))
}

/// Answers with the report. That takes a whole audit, so one is made at a time, and kept until the log grows.
async fn report_page(State(server): State<Arc<Server>>) -> Result<Response, Denial> {
    let events = server.committer.read(|locked| Ok(locked.size())).await?;
    // The lock moves to the thread, so it is held until the page is made even if this client goes away.
    let mut cached = Arc::clone(&server.report).lock_owned().await;
    let refresh = move || {
        if cached.events < events {
            *cached = CachedReport { events, html: render_report(&server)?.into() };
        }
        Ok(cached.html.clone())
    };
    let html = http::blocking(refresh).await.map_err(Denial::own_failure)?;
    Ok(Html(html).into_response())
}

fn render_report(server: &Server) -> Result<String> {
    let target = AuditTarget::Own(Ledger::open(server.ledger.folder())?);
    let findings = Findings::gather(&target, &Checks::default(), None, server.summary, None)?;
    report::page(&findings, target.objects())
}
