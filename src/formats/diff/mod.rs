//! Says where two files or folders differ, and which verdict that leaves.
//!
//! Invariant: a comparison and a content digest read one [`document::Document`]. So two files of one name
//! are `same-content` exactly when their content digests are equal.
//!
//! Invariant: nothing in a file is run, and no tensor, text or table is held in memory whole.
//!
//! Checked by `the_content_digest_agrees_with_every_verdict`.

pub mod advice;
mod blob;
mod comparison;
mod digest;
mod document;
mod dtype;
mod fault;
mod formats;
mod numbers;
mod table;
mod tensor;
mod text;
mod walk;

use std::path::{Path, PathBuf};

use ledger_schema::{
    Digest, ObjectRef,
    body::{Contract, Tolerance, Verdict},
    manifest::Manifest,
};
use std::sync::Arc;

pub use comparison::Comparison;
pub use formats::names_format;

use self::{
    blob::{Blob, LazyBlob},
    comparison::Place,
    document::Document,
    fault::Reading,
    formats::{folder, onnx},
    walk::Walk,
};
use crate::base::{
    error::{Doing as _, Result},
    notice,
    os::files::os_path,
};

/// What may differ.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub contract: Contract,
    pub volatile: &'a [String],
}

impl<'a> From<&'a ledger_schema::body::Output> for Terms<'a> {
    fn from(output: &'a ledger_schema::body::Output) -> Self {
        Self { contract: output.compare, volatile: &output.volatile }
    }
}

impl Terms<'_> {
    fn tolerance(self) -> Option<Tolerance> {
        if let Contract::Tolerance(tolerance) = self.contract { Some(tolerance) } else { None }
    }
}

/// Files that are kept by their digests.
pub trait StoredFiles: Send + Sync {
    /// Rehashes the file that holds `object`, and says where it is.
    fn checked_path(&self, object: &ObjectRef) -> Result<PathBuf>;
}

/// One of the two things that are compared.
pub struct Side(Kind);

enum Kind {
    File(LazyBlob),
    /// A file with whatever it refers to beside it.
    Named(PathBuf),
    Folder(Manifest, PathBuf),
    Stored(Manifest, Arc<dyn StoredFiles>),
}

impl Side {
    /// A file that a user named. An ONNX model brings its external weights along.
    pub fn named(file: &Path) -> Self {
        Self(Kind::Named(file.to_owned()))
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn of(bytes: Vec<u8>) -> Self {
        Self(Kind::File(LazyBlob::Slice(Blob::of(bytes))))
    }

    /// All that comes through a pipe.
    pub fn piped(pipe: &Path) -> Result<Self> {
        let mut copy = tempfile::tempfile().doing("write in", std::env::temp_dir())?;
        let length = std::fs::File::open(pipe)
            .and_then(|mut pipe| std::io::copy(&mut pipe, &mut copy))
            .doing("copy", pipe)?;
        Ok(Self(Kind::File(LazyBlob::Slice(Blob::of_file(copy, length)))))
    }

    /// A file, or with its manifest a folder, that lies at `place`.
    pub fn at(place: &Path, manifest: Option<Manifest>) -> Self {
        match manifest {
            Some(manifest) => Self(Kind::Folder(manifest, place.to_owned())),
            None => Self(Kind::File(LazyBlob::Path(place.to_owned()))),
        }
    }

    /// A file, or with its manifest a folder, whose bytes are in `store`.
    pub fn in_store(store: Arc<dyn StoredFiles>, object: ObjectRef, manifest: Option<Manifest>) -> Self {
        match manifest {
            Some(manifest) => Self(Kind::Stored(manifest, store)),
            None => Self(Kind::File(LazyBlob::Object(store, object))),
        }
    }

    fn manifest(&self) -> Option<&Manifest> {
        if let Kind::Folder(manifest, _) | Kind::Stored(manifest, _) = &self.0 {
            Some(manifest)
        } else {
            None
        }
    }

    /// A model's external weights count only if `beside` has a place to find its own.
    fn open(&self, beside: &Self) -> Reading<Opened> {
        let whole = |document| Opened { files: Vec::new(), document: Some(document) };
        let single = |file| Opened { files: vec![file], document: None };
        Ok(match &self.0 {
            Kind::Folder(manifest, place) => {
                whole(folder::open(manifest, |name, _| LazyBlob::Path(place.join(os_path(name))))?)
            }
            Kind::Stored(manifest, objects) => {
                whole(folder::open(manifest, |_, object| LazyBlob::Object(objects.clone(), object))?)
            }
            Kind::File(source) => single(LazyBlob::Slice(source.open()?)),
            Kind::Named(path) => match onnx::with_weights(path)? {
                Some((model, weights)) if matches!(beside.0, Kind::Named(_)) => {
                    let files = [path.clone()].into_iter().chain(weights).map(LazyBlob::Path);
                    Opened { files: files.collect(), document: Some(model) }
                }
                Some(_) => {
                    notice::note(format_args!("the external weights of {} are not compared", path.display()));
                    single(LazyBlob::Path(path.clone()))
                }
                None => single(LazyBlob::Path(path.clone())),
            },
        })
    }
}

struct Opened {
    /// None for a folder.
    files: Vec<LazyBlob>,
    /// Unless the first file is yet to be read.
    document: Option<Document>,
}

impl Opened {
    fn has_files_of(&self, other: &Self) -> Reading<bool> {
        let is_same = |a: &LazyBlob, b: &LazyBlob| {
            Ok(a.len()? == b.len()? && blob::first_difference(&a.open()?, &b.open()?)?.is_none())
        };
        let mut pairs = self.files.iter().zip(&other.files);
        pairs.try_fold(
            self.files.len() == other.files.len(),
            |same, (a, b)| if same { is_same(a, b) } else { Ok(false) },
        )
    }

    fn bytes(&self) -> Reading<Option<Blob>> {
        self.files.first().map(LazyBlob::open).transpose()
    }

    fn read(&mut self, name: &str, volatile: &[String]) -> Reading<Document> {
        self.document.take().map_or_else(|| formats::open(&self.files[0].open()?, name, volatile), Ok)
    }
}

/// `name` tells a table from other text, and one line of JSON Lines from JSON. The verdict is the strongest that holds, whatever the contract asks.
pub fn compare(a: &Side, b: &Side, name: &str, terms: Terms<'_>) -> Result<Comparison> {
    let (mut left, mut right) = (a.open(b)?, b.open(a)?);
    if a.manifest() == b.manifest() && left.has_files_of(&right)? {
        return Ok(Comparison::new(Verdict::Identical));
    }
    let (a, b) = rayon::join(|| left.read(name, terms.volatile), || right.read(name, terms.volatile));
    let mut walk = Walk { terms, found: Comparison::new(Verdict::SameContent) };
    walk.documents(&Place::default(), &a?, &b?, left.bytes()?.as_ref().zip(right.bytes()?.as_ref()))?;
    Ok(walk.found.finish())
}

/// The digest of what a file or folder holds, without its packaging and its volatile values.
pub fn content_digest(side: &Side, name: &str, volatile: &[String]) -> Result<Digest> {
    Ok(digest::of(&side.open(side)?.read(name, volatile)?, volatile)?)
}
