//! Gives a stage an edited copy of a file in place of the user's, for `run --set`.
//!
//! Invariant: the user's file is never written or moved, so no kill can leave a tried value in it, and other commands
//! read it as it is. What is hashed, stored and signed is the copy, which is what the stage reads.
//!
//! Checked by `tests/cli/parameters.rs`.

use std::{fs, path::PathBuf};

use ledger_schema::StagePath;
use tempfile::TempDir;

use super::{Execution, Job, Workspace};
use crate::{
    base::{
        error::{Doing as _, ErrorKind, Fact, Result},
        os::files::{self, Stamp},
    },
    host::runners::{
        Launch,
        namespace::{self, Mount},
        trace,
    },
    store::objects::Objects,
};

#[derive(Debug, thiserror::Error)]
pub enum CoverError {
    #[error("this host allows no mount namespace, so --set needs a tracer, {why}")]
    NoWay { why: &'static str },
    #[error(
        "{path} was replaced while the stage ran, so the stage may have read it without the value of --set"
    )]
    Uncovered { path: StagePath },
}

impl Fact for CoverError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoWay { .. } => ErrorKind::Unavailable,
            Self::Uncovered { .. } => ErrorKind::Failed,
        }
    }
}

/// An edited copy of one of the user's files. It is removed when this is dropped.
pub(super) struct FileCover {
    pub path: StagePath,
    /// Where the user's file is.
    pub place: PathBuf,
    pub copy: PathBuf,
    _folder: TempDir,
}

impl FileCover {
    fn mount(&self) -> Mount {
        Mount { source: self.copy.clone(), target: self.place.clone(), read_only: true }
    }

    fn covered_file(&self) -> Option<(u64, u64)> {
        Some(Stamp::of(&self.place.metadata().ok()?).file())
    }
}

impl Workspace {
    /// Has every stage find these `bytes` in the file `path`.
    pub fn cover(&mut self, path: &StagePath, bytes: &[u8], objects: &Objects) -> Result<()> {
        let folder = objects.temporary()?;
        let place = self.locate(path);
        let copy = folder.path().canonicalize().doing("find", folder.path())?.join("tried");
        fs::write(&copy, bytes).doing("write", &copy)?;
        self.covers.push(FileCover { path: path.clone(), place, copy, _folder: folder });
        Ok(())
    }

    /// Returns where the bytes are that a stage finds at `path`.
    pub(super) fn locate_as_read(&self, path: &StagePath) -> PathBuf {
        let place = self.locate(path);
        match self.covers.iter().find(|cover| files::is_same(&cover.place, &place)) {
            Some(cover) => cover.copy.clone(),
            None => place,
        }
    }

    /// Returns the device and inode of each covered file.
    pub(super) fn covered_files(&self) -> Vec<Option<(u64, u64)>> {
        self.covers.iter().map(FileCover::covered_file).collect()
    }

    /// Has a command on the host find the covers. A container gets them among its inputs.
    pub(super) fn add_covers(&self, job: &Job, launch: &mut Launch) -> Result<()> {
        if self.covers.is_empty() || job.declaration().command.is_none() || job.spec.image.is_some() {
            return Ok(());
        }
        let mounts = self.covers.iter().map(FileCover::mount).collect();
        if namespace::is_available() {
            launch.mounts = mounts;
        } else if job.trace.is_some() {
            return Err(CoverError::NoWay { why: "and `trace` has taken its place" }.into());
        } else if trace::check_allowed().is_err() {
            return Err(CoverError::NoWay { why: "which it does not allow either" }.into());
        } else {
            launch.redirects = mounts;
        }
        Ok(())
    }
}

impl Execution<'_> {
    /// Fails if a covered file was replaced, as some editors do to save it. That takes a mount away with it.
    pub(super) fn check_still_covered(&self) -> Result<()> {
        for (cover, before) in self.workspace.covers.iter().zip(&self.covered_files) {
            if cover.covered_file() != *before {
                return Err(CoverError::Uncovered { path: cover.path.clone() }.into());
            }
        }
        Ok(())
    }
}
