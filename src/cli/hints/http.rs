//! Hints for the errors of HTTP clients.

use crate::{
    base::error::Hint,
    host::http::{HttpError, RemoteError, UnreachableReason, WebError},
};

impl Hint for HttpError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoScheme { .. } => "put https:// or http:// before it, or ./ for a folder",
            Self::NoCertificates => "install ca-certificates, or set SSL_CERT_FILE",
            Self::BadPrefix | Self::NoClient(_) => return None,
        };
        Some(hint.into())
    }
}

impl Hint for RemoteError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoHome => "set XDG_STATE_HOME",
            Self::NotStagelog { .. } => "give the URL that `stagelog serve` prints",
            Self::Unreachable { reason, .. } => match reason {
                UnreachableReason::Certificate => {
                    "set SSL_CERT_FILE to the authority that signed its certificate, which must name this host \
                     and be no authority itself"
                }
                UnreachableReason::NotHttp => "if it has TLS, write https://",
                UnreachableReason::Unknown => "check the URL, and that the server runs",
            },
            Self::ObjectTooLarge { .. } => "have that raised, or record the stage with --no-store",
            Self::DamagedObject { .. } => "its keeper can run `stagelog verify --objects`",
            Self::BadToken | Self::Unexplained { .. } | Self::NoReceipt | Self::TakesNoObjects => {
                return None;
            }
        };
        Some(hint.into())
    }
}

impl Hint for WebError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Refused { .. } => {
                "the export must need no login; name a server that has a token with --ledger"
            }
            Self::GaveUp { .. } => "check the URL and the network",
        };
        Some(hint.into())
    }
}
