//! Every answer of the server but a success, with its HTTP status.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use ledger_schema::EntryError;

use super::http;
use crate::{
    base::{
        error::{Error, ErrorKind, Fact},
        notice,
    },
    store::ledger::Refusal,
};

/// Why a request was not fulfilled. In these messages, "it" is the server, which a client names before them.
#[derive(Debug, thiserror::Error)]
pub enum Denial {
    #[error("it takes {most_per_second} requests a second from one address")]
    TooManyRequests { most_per_second: u32 },
    #[error("the token is missing or wrong")]
    BadToken,
    #[error("with no token, it answers only as localhost")]
    NotLocalhost,
    #[error("there is no such thing here")]
    NotFound,
    #[error("{parameter} must be a number")]
    NotANumber { parameter: &'static str },
    #[error("the request must state its length")]
    NoLength,
    /// `limit` names what may have `most_bytes`.
    #[error("{bytes} bytes are more than the {most_bytes} of {limit}")]
    TooLong { bytes: u64, most_bytes: u64, limit: &'static str },
    #[error("its detached bodies have more than {most_bytes} bytes")]
    BodiesTooLong { most_bytes: u64 },
    #[error("the request's body was cut short, or came too slowly")]
    IncompleteBody,
    #[error("line {line} is not a signed entry: {source}")]
    NotAnEntry { line: u64, source: EntryError },
    /// The ledger's rules refuse the parcel.
    #[error("{source}")]
    AgainstRules { source: Error },
    #[error("the object does not have its digest")]
    WrongDigest,
    #[error("it has more work than it can hold")]
    Overloaded,
    #[error("its ledger has failed; its own log says why")]
    LedgerFailed,
}

impl Denial {
    /// Reports a failure of the server's own to its keeper. The client is not told the cause, which may name paths.
    pub(super) fn own_failure(error: Error) -> Self {
        notice::error(&error);
        Self::LedgerFailed
    }

    fn status(&self) -> StatusCode {
        match self {
            Self::NotANumber { .. } | Self::NotAnEntry { .. } => StatusCode::BAD_REQUEST,
            Self::BadToken => StatusCode::UNAUTHORIZED,
            Self::NotLocalhost => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::IncompleteBody => StatusCode::REQUEST_TIMEOUT,
            Self::NoLength => StatusCode::LENGTH_REQUIRED,
            Self::TooLong { .. } | Self::BodiesTooLong { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::AgainstRules { .. } | Self::WrongDigest => StatusCode::UNPROCESSABLE_ENTITY,
            Self::TooManyRequests { .. } => StatusCode::TOO_MANY_REQUESTS,
            Self::Overloaded | Self::LedgerFailed => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl Fact for Denial {
    /// The kind is not sent. A client derives the same one from the status.
    fn kind(&self) -> ErrorKind {
        match self.status() {
            StatusCode::UNPROCESSABLE_ENTITY => ErrorKind::Damaged,
            StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => ErrorKind::BadInput,
            _ => ErrorKind::Unavailable,
        }
    }
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        let status = self.status();
        let relayed = Error::from(self).relayed();
        let body = http::json(&Refusal { error: relayed.message, hint: relayed.hint });
        let mut response = (status, body).into_response();
        let headers = response.headers_mut();
        match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            // This makes a browser ask for the token, as a password.
            StatusCode::UNAUTHORIZED => {
                headers
                    .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(r#"Basic realm="stagelog""#));
            }
            _ => {}
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_told_to_come_again_only_if_that_can_help() {
        let asks_to_retry =
            |denial: Denial| denial.into_response().headers().contains_key(header::RETRY_AFTER);
        assert!(asks_to_retry(Denial::Overloaded));
        assert!(asks_to_retry(Denial::TooManyRequests { most_per_second: 1 }));
        assert!(!asks_to_retry(Denial::WrongDigest));
        assert!(!asks_to_retry(Denial::BadToken));
    }
}
