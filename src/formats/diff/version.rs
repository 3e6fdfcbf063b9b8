//! The versions of the content digest.
//!
//! Invariant: a released version reads every file in the same way for ever, faults included. Its digests are signed
//! into ledgers and committed in snapshots. So a new format, or the mending of a reader, goes into the newest version
//! only while no release has that version, and otherwise into a new one.
//!
//! Checked by `content_digests_never_change`, `the_digests_of_version_1_never_change`, and the records of the first
//! release in `tests/cli/content_versions.rs`.

use ledger_schema::ContentVersion;

use crate::base::error::{ErrorKind, Fact, Result};

pub const V1: ContentVersion = ContentVersion(1);
pub const V2: ContentVersion = ContentVersion(2);
/// New records have this version, and so has every comparison that no record binds.
pub const NEWEST: ContentVersion = V2;

#[derive(Debug, thiserror::Error)]
#[error("its content was read by version {}, which only a later stagelog knows", version.0)]
pub struct UnknownContentVersion {
    version: ContentVersion,
}

impl Fact for UnknownContentVersion {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

pub(super) fn check(version: ContentVersion) -> Result<()> {
    if (V1..=NEWEST).contains(&version) { Ok(()) } else { Err(UnknownContentVersion { version }.into()) }
}
