//! Hints for the errors of the layer `serve`. Those of a [`Denial`] are sent to the client.

use crate::{
    base::error::Hint,
    serve::{Denial, ServeError},
};

impl Hint for ServeError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::WeakToken { .. } => "`openssl rand -hex 32` makes one",
            Self::ExposedWithoutToken => "run `openssl rand -hex 32 > token`, and pass --token-file token",
            Self::ExposedWithoutTls => "pass --tls-cert and --tls-key, or --no-tls behind a proxy",
            Self::CannotListen { .. } => "choose another --listen",
            Self::CannotSign { .. } => "restart the server with a key that has it",
            Self::NoCertificate { .. }
            | Self::NoTlsKey { .. }
            | Self::UnusableCertificate { .. }
            | Self::BadAddress { .. }
            | Self::CannotServe { .. }
            | Self::Panicked { .. }
            | Self::WitnessStateInUse { .. }
            | Self::DamagedWitnessState { .. }
            | Self::CannotCosign { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for Denial {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::BadToken => "set STAGELOG_TOKEN to what the server's --token-file holds",
            Self::NotLocalhost => "start it with --token-file",
            Self::NotFound => "/openapi.json lists what there is",
            Self::AgainstRules { source } => return source.hint(),
            Self::TooManyRequests { .. }
            | Self::NotANumber { .. }
            | Self::NoLength
            | Self::TooLong { .. }
            | Self::BodiesTooLong { .. }
            | Self::IncompleteBody
            | Self::NotAnEntry { .. }
            | Self::WrongDigest
            | Self::Overloaded
            | Self::LedgerFailed => return None,
        };
        Some(hint.into())
    }
}
