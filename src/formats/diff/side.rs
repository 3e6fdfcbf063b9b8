//! The things that can be compared: files, folders, pipes, and what a store keeps.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use ledger_schema::{ObjectRef, manifest::Manifest};

use super::{
    Terms,
    document::{ContentBody, ContentDocument},
    lazy_blob::{LazyBlob, StoredFiles},
    packaging::Packaging,
    readers::{self, folder, onnx},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::files::os_path,
    },
    formats::{
        blob::{self, Blob},
        fault::ReadResult,
    },
};

/// One of the two things that are compared.
pub struct Side(SideSource);

enum SideSource {
    File(LazyBlob),
    /// A file, with whatever it refers to beside it.
    Named(PathBuf),
    Folder {
        manifest: Manifest,
        place: PathBuf,
    },
    StoredFolder {
        manifest: Manifest,
        store: Arc<dyn StoredFiles>,
    },
}

impl Side {
    /// Takes a file that a user named. An ONNX model brings its external weights along.
    pub fn named(file: &Path) -> Self {
        Self(SideSource::Named(file.to_owned()))
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn of(bytes: Vec<u8>) -> Self {
        Self(SideSource::File(LazyBlob::Slice(Blob::of(bytes))))
    }

    /// Takes all that comes through a pipe. It is copied to a temporary file, since it is read more than once.
    pub fn piped(pipe: &Path) -> Result<Self> {
        let mut copy = tempfile::tempfile().doing("write in", std::env::temp_dir())?;
        let mut source = File::open(pipe).doing("copy", pipe)?;
        let length = io::copy(&mut source, &mut copy).doing("copy", pipe)?;
        Ok(Self(SideSource::File(LazyBlob::Slice(Blob::of_file(copy, length)))))
    }

    /// Takes what lies at `place`: a folder if it has a manifest, and otherwise a file.
    pub fn at(place: &Path, manifest: Option<Manifest>) -> Self {
        match manifest {
            Some(manifest) => Self(SideSource::Folder { manifest, place: place.to_owned() }),
            None => Self(SideSource::File(LazyBlob::Path(place.to_owned()))),
        }
    }

    /// Takes what `store` keeps as `object`: a folder if it has a manifest, and otherwise a file.
    pub fn in_store(store: Arc<dyn StoredFiles>, object: ObjectRef, manifest: Option<Manifest>) -> Self {
        match manifest {
            Some(manifest) => Self(SideSource::StoredFolder { manifest, store }),
            None => Self(SideSource::File(LazyBlob::Object { store, object })),
        }
    }

    pub(super) fn manifest(&self) -> Option<&Manifest> {
        match &self.0 {
            SideSource::Folder { manifest, .. } | SideSource::StoredFolder { manifest, .. } => Some(manifest),
            SideSource::File(_) | SideSource::Named(_) => None,
        }
    }

    /// Opens this side for a comparison with `other`.
    pub(super) fn open(&self, other: &Self) -> ReadResult<OpenedSide> {
        match &self.0 {
            SideSource::Folder { manifest, place } => {
                let document = folder::open(manifest, |name, _| LazyBlob::Path(place.join(os_path(name))))?;
                Ok(OpenedSide::folder(document))
            }
            SideSource::StoredFolder { manifest, store } => {
                let document =
                    folder::open(manifest, |_, object| LazyBlob::Object { store: store.clone(), object })?;
                Ok(OpenedSide::folder(document))
            }
            SideSource::File(source) => Ok(OpenedSide::file(LazyBlob::Slice(source.open()?))),
            SideSource::Named(path) => open_named(path, other),
        }
    }
}

fn open_named(path: &Path, other: &Side) -> ReadResult<OpenedSide> {
    let file = LazyBlob::Path(path.to_owned());
    let Some(model) = onnx::with_weights(path)? else { return Ok(OpenedSide::file(file)) };
    // A model's external weights count only if the other side has a place in which to find its own.
    if !matches!(other.0, SideSource::Named(_)) {
        notice::note(format_args!("the external weights of {} are not compared", path.display()));
        return Ok(OpenedSide::file(file));
    }
    let mut files = vec![file];
    files.extend(model.weight_files.into_iter().map(LazyBlob::Path));
    Ok(OpenedSide { files, document: Some(model.document) })
}

pub(super) struct OpenedSide {
    /// The file itself, and then any files of weights. A folder has none.
    files: Vec<LazyBlob>,
    /// The document, if opening the side has already made it.
    document: Option<ContentDocument>,
}

impl OpenedSide {
    fn file(file: LazyBlob) -> Self {
        Self { files: vec![file], document: None }
    }

    fn folder(document: ContentDocument) -> Self {
        Self { files: Vec::new(), document: Some(document) }
    }

    /// Whether the files of both sides are equal byte for byte.
    pub fn has_same_files(&self, other: &Self) -> ReadResult<bool> {
        if self.files.len() != other.files.len() {
            return Ok(false);
        }
        for (a, b) in self.files.iter().zip(&other.files) {
            if a.len()? != b.len()? || blob::first_difference(&a.open()?, &b.open()?)?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the bytes of the file, or `None` for a folder.
    pub fn bytes(&self) -> ReadResult<Option<Blob>> {
        self.files.first().map(LazyBlob::open).transpose()
    }

    /// Returns what the side holds. It may be called only once.
    pub fn take_document(&mut self, name: &str, terms: Terms<'_>) -> ReadResult<ContentDocument> {
        let document = match self.document.take() {
            Some(document) => readers::with_lasting_names(document, terms),
            None => readers::open(&self.files[0].open()?, name, terms)?,
        };
        // Terms for members say nothing of a file that has none, so nothing in it may differ.
        if !terms.members.is_empty() && !matches!(document.body, ContentBody::Members(_)) {
            return Ok(ContentDocument::new(
                "bytes",
                ContentBody::Bytes(self.files[0].open()?),
                Packaging::default(),
            ));
        }
        Ok(document)
    }
}
