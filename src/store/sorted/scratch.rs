//! A place for a map that no other process is to read.

use std::path::{Path, PathBuf};

use ledger_schema::Digest;

use crate::base::os::{self, files};

/// A folder in `TMPDIR` that only a map too large for memory brings into being. It is removed when this is dropped.
pub struct ScratchFolder(PathBuf);

impl ScratchFolder {
    pub fn with_random_name() -> Self {
        let name = format!("{}-{:.32}", files::OWN_PREFIX, Digest::from(os::random()));
        Self(std::env::temp_dir().join(name))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        files::remove(&self.0);
    }
}
