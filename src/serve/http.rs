//! What the handlers of requests have in common.

use axum::{
    http::{HeaderMap, header},
    response::{IntoResponse as _, Response},
};
use serde::Serialize;

use super::{Denial, ServeError};
use crate::base::{error::Result, text};

/// Answers with a value as one line of JSON.
pub fn json(value: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text::json_line(value)).into_response()
}

/// Runs work that may block on a thread of its own, since one thread serves all connections.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|source| ServeError::Panicked { source })?
}

/// Returns the length that a request states for its body, to which the connection then holds it. `limit` names
/// what may have `most_bytes`.
pub fn stated_length(headers: &HeaderMap, most_bytes: u64, limit: &'static str) -> Result<u64, Denial> {
    // A body in chunks is not held to the stated length.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        return Err(Denial::NoLength);
    }
    let stated = headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok());
    let bytes: u64 = stated.and_then(|text| text.parse().ok()).ok_or(Denial::NoLength)?;
    if bytes > most_bytes {
        return Err(Denial::TooLong { bytes, most_bytes, limit });
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_must_state_a_length_within_the_limit_and_not_come_in_chunks() {
        let mut headers = HeaderMap::new();
        assert!(matches!(stated_length(&headers, 10, "a parcel"), Err(Denial::NoLength)));
        headers.insert(header::CONTENT_LENGTH, 10.into());
        assert_eq!(stated_length(&headers, 10, "a parcel").unwrap(), 10);
        assert!(matches!(stated_length(&headers, 9, "a parcel"), Err(Denial::TooLong { .. })));
        headers.insert(header::TRANSFER_ENCODING, "chunked".parse().unwrap());
        assert!(matches!(stated_length(&headers, 10, "a parcel"), Err(Denial::NoLength)));
    }
}
