//! Any answer but a success.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};

use crate::{
    base::{error::Error, notice},
    store::ledger::Refusal,
};

pub struct Denial(StatusCode, Refusal);

impl Denial {
    pub fn new(status: StatusCode, error: impl ToString) -> Self {
        Self(status, Refusal { error: error.to_string(), hint: None })
    }

    pub fn old_hint(mut self, hint: &str) -> Self {
        self.1.hint = Some(hint.to_owned());
        self
    }

    /// The ledger's rules refuse what was sent.
    pub fn against_rules(Error { message, hint, .. }: Error) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, Refusal { error: message, hint })
    }

    pub fn absent() -> Self {
        Self::new(StatusCode::NOT_FOUND, "there is no such thing here")
            .old_hint("/openapi.json lists what there is")
    }

    pub fn later(why: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, why)
    }

    pub fn overloaded() -> Self {
        Self::later("it has more work than it can hold")
    }
}

/// A failure of the server's own. Its paths are not for clients.
impl From<Error> for Denial {
    fn from(error: Error) -> Self {
        notice::error(&error);
        Self::later("its ledger has failed; its own log says why")
    }
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        let mut response = (self.0, super::routes::json(&self.1)).into_response();
        let advice = match self.0 {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                Some((header::RETRY_AFTER, "1"))
            }
            // A browser then asks for the token, as a password.
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, r#"Basic realm="stagelog""#)),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
