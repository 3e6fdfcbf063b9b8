//! The object store: files and folder manifests, by SHA-256.
//!
//! Invariant: a name in the store never holds other bytes than it says. Objects are checked on
//! their way in and out, and are copies or reflinks, never hardlinks that an edit could reach.

mod batch;
mod copy;
mod dockerignore;
mod patterns;
mod prefix;
mod scan;
mod secrets;
mod unpack;

use std::{
    fs,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use ledger_schema::{
    Artifact, Digest, ObjectRef, ObjectType,
    manifest::{self, Manifest, ManifestError, Node, RawName},
};
use rayon::prelude::*;

pub use batch::Batch;
pub use copy::{hash_file, hash_stream};
pub use dockerignore::DockerIgnore;
pub use patterns::Pattern;
pub use prefix::DigestPrefix;
pub use scan::{Scan, Scanner, Selection, Stamps};
pub use secrets::Secrets;
pub use unpack::copy_scanned;

use crate::{
    error::{Doing as _, Error, Result},
    os::files,
};

#[derive(Clone, Debug)]
pub struct Objects {
    folder: PathBuf,
    /// On the same file system, so that a finished object can be renamed into place.
    scratch: PathBuf,
}

impl Objects {
    /// The store in a ledger's folder.
    pub fn of(ledger: &Path) -> Self {
        Self { folder: ledger.join("objects"), scratch: ledger.join("tmp") }
    }

    /// A place for large temporary files.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        let name = digest.to_string();
        self.folder.join(&name[..2]).join(&name[2..])
    }

    pub fn has(&self, object: &ObjectRef) -> bool {
        fs::metadata(self.path(&object.digest)).is_ok_and(|found| found.len() == object.size)
    }

    /// The file of an object that is there, and has the right length.
    fn find(&self, object: &ObjectRef) -> Result<PathBuf> {
        let path = self.path(&object.digest);
        match files::if_present(fs::metadata(&path)).doing("read", &path)? {
            Some(found) if found.is_file() && found.len() == object.size => Ok(path),
            Some(_) => Err(damaged(object)),
            None => Err(Error::unavailable(format!("object {} is not in the store", object.digest))
                .hint("copy it from a backup of the ledger, or run the stage again")),
        }
    }

    /// Reads a whole object into memory.
    pub fn read(&self, object: &ObjectRef) -> Result<Vec<u8>> {
        let path = self.find(object)?;
        let bytes = fs::read(&path).doing("read", &path)?;
        if Digest::of(&bytes) == object.digest { Ok(bytes) } else { Err(damaged(object)) }
    }

    pub fn manifest(&self, object: &ObjectRef) -> Result<Manifest> {
        manifest::decode(&self.read(object)?).map_err(|error| match error {
            ManifestError::Newer(_) => Error::unavailable(error).hint("upgrade stagelog"),
            _ => Error::damaged(error).at(format_args!("object {}", object.digest)),
        })
    }

    /// Rehashes an object, and every file of a folder.
    pub fn check(&self, object: &ObjectRef) -> Result<()> {
        if object.r#type == ObjectType::Tree {
            return self
                .manifest(object)?
                .par_iter()
                .filter_map(|(_, node)| file(node))
                .try_for_each(|(file, _)| self.check(&file));
        }
        if hash_file(&self.find(object)?)? == *object { Ok(()) } else { Err(damaged(object)) }
    }

    /// What a recorded artifact holds.
    pub fn describe(&self, artifact: &Artifact) -> Result<Scan> {
        let manifest =
            (artifact.r#type == ObjectType::Tree).then(|| self.manifest(&artifact.object())).transpose()?;
        Ok(Scan { artifact: artifact.clone(), manifest })
    }

    /// Makes a recorded file or folder at `to`, where nothing is yet.
    pub fn check_out(&self, artifact: &Artifact, to: &Path) -> Result<()> {
        unpack::unpack(&self.describe(artifact)?, to, |object, _, to| {
            if copy::copy_checked(&self.find(object)?, to, object)? { Ok(()) } else { Err(damaged(object)) }
        })
    }
}

/// A manifest's name as a path of this system.
pub fn os_path(name: &RawName) -> &Path {
    Path::new(std::ffi::OsStr::from_bytes(name.as_bytes()))
}

fn file(node: &Node) -> Option<(ObjectRef, bool)> {
    let Node::File { digest, size, executable } = *node else { return None };
    Some((ObjectRef { r#type: ObjectType::File, digest, size }, executable))
}

fn damaged(object: &ObjectRef) -> Error {
    Error::damaged(format!("object {} does not match its digest", object.digest))
        .hint("copy it from a backup of the ledger, or delete it and run the stage again with --force")
}
