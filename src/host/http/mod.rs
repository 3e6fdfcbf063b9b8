//! What every HTTP client in stagelog shares: how URLs are checked, how clients are made, and how a request is
//! tried again.
//!
//! Invariant: this module uses no other module of `host`. A program that only audits ledgers needs HTTP, and must
//! build without Docker, ONNX Runtime and Slurm.

mod client;
mod error;
mod retry;
mod urls;

pub use client::{async_client, blocking_client, cause};
pub use error::{HttpError, RemoteError, UnreachableReason, WebError};
pub use retry::{Backoff, PassingFailure, Retries, RetryPolicy, Setback, is_passing};
pub use urls::{check_has_scheme, is_url, parse_prefix};
