//! What can be wrong with an archive of images.

use std::io;

use ledger_schema::{Digest, body::OciDigest};

use crate::base::{
    error::{ErrorKind, Fact},
    text::some_of,
};

#[derive(Debug, thiserror::Error)]
pub enum ImageArchiveError {
    #[error("it cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("it has no index.json or manifest.json")]
    NoIndex,
    #[error("sha256:{digest} is missing or damaged")]
    MissingDocument { digest: Digest },
    #[error("sha256:{digest} is malformed: {cause}")]
    MalformedDocument { digest: Digest, cause: serde_json::Error },
    #[error("{path} is missing or damaged")]
    MissingConfig { path: String },
    #[error("its layer {layer} is missing or damaged")]
    MissingLayer { layer: OciDigest },
    /// `images` has the name and the platform of every image in the archive.
    #[error("{fitting} of its images fit, where one must: it has {}", some_of(images, 10))]
    NotOneImage { fitting: usize, images: Vec<String> },
}

impl Fact for ImageArchiveError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}
