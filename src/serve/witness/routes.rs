//! The witness's HTTP routes, with the statuses that c2sp.org/tlog-witness prescribes.

use std::{io, net::TcpListener, sync::Arc};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};

use super::{CosignDecision, Witness};
use crate::{
    audit::witness::{ADD_CHECKPOINT, CosignRequest},
    base::{error::Error, notice},
    serve::http,
};

const LONGEST_REQUEST_BYTES: usize = 64 << 10;

pub fn serve(witness: Witness, listener: TcpListener) -> io::Result<()> {
    let routes = Router::new()
        .route(&format!("/{ADD_CHECKPOINT}"), post(add_checkpoint))
        .route("/{origin}/checkpoint", get(latest_checkpoint))
        .layer(DefaultBodyLimit::max(LONGEST_REQUEST_BYTES))
        .with_state(Arc::new(witness));
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await })
}

async fn add_checkpoint(State(witness): State<Arc<Witness>>, body: Bytes) -> Response {
    let Some(request) = CosignRequest::parse(&body) else {
        return refusal(StatusCode::BAD_REQUEST, "it is not an old size, a proof and a checkpoint");
    };
    match http::blocking(move || witness.add_checkpoint(request)).await {
        Ok(decision) => decision.into_response(),
        Err(error) => own_failure(&error),
    }
}

/// Answers with the checkpoint that was cosigned last for the log whose origin has this digest.
async fn latest_checkpoint(
    State(witness): State<Arc<Witness>>,
    Path(origin_digest): Path<String>,
) -> Response {
    let Ok(origin_digest) = origin_digest.parse() else { return StatusCode::NOT_FOUND.into_response() };
    match http::blocking(move || witness.latest(origin_digest)).await {
        Ok(Some(latest)) => latest.note.to_string().into_response(),
        Ok(None) => StatusCode::NOT_FOUND.into_response(),
        Err(error) => own_failure(&error),
    }
}

impl IntoResponse for CosignDecision {
    fn into_response(self) -> Response {
        match self {
            Self::Cosigned { signature_line } => format!("{signature_line}\n").into_response(),
            Self::UnknownLog => refusal(StatusCode::NOT_FOUND, "the log is unknown"),
            Self::NotSignedByLog => refusal(StatusCode::FORBIDDEN, "no key of the log has signed it"),
            Self::OldSizeTooLarge => refusal(StatusCode::BAD_REQUEST, "the old size is the larger"),
            Self::WrongOldSize { cosigned_size } => {
                let headers = [(header::CONTENT_TYPE, "text/x.tlog.size")];
                (StatusCode::CONFLICT, headers, format!("{cosigned_size}\n")).into_response()
            }
            Self::NotShownToExtend => {
                refusal(StatusCode::UNPROCESSABLE_ENTITY, "it is not shown to extend the last checkpoint")
            }
        }
    }
}

fn refusal(status: StatusCode, why: &str) -> Response {
    (status, format!("{why}\n")).into_response()
}

/// Reports a failure of the witness's own to its keeper. The client is not told the cause.
fn own_failure(error: &Error) -> Response {
    notice::error(error);
    StatusCode::INTERNAL_SERVER_ERROR.into_response()
}
