//! Reads and writes the files under a prefix in an S3-compatible store.
//!
//! This is the only part of the layers `store` and `audit` that is asynchronous. Every method of [`Bucket`] blocks.
//!
//! Invariant: the endpoint and the credentials come from the user's environment alone. A URL in someone else's
//! ledger can therefore name a bucket, but never the host to which a secret is sent.

#[cfg(not(feature = "s3"))]
mod absent;
#[cfg(feature = "s3")]
mod connection;
mod error;
#[cfg(feature = "s3")]
mod s3;

use std::sync::atomic::{AtomicBool, Ordering};

#[cfg(not(feature = "s3"))]
pub use absent::AbsentBucket as Bucket;
pub use error::BucketError;
#[cfg(feature = "s3")]
pub use s3::Bucket;

const SCHEME: &str = "s3://";

/// Whether this process has named a bucket.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Returns the variables that are secrets of every stage once this process has named a bucket.
pub fn credentials_in_use() -> &'static [&'static str] {
    if IS_IN_USE.load(Ordering::Relaxed) { &["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"] } else { &[] }
}

impl Bucket {
    /// Says whether the user means a bucket by `place`.
    pub fn is_named_by(place: &str) -> bool {
        place.starts_with(SCHEME)
    }
}
