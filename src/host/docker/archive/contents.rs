//! Reads the files of an archive of images, and the JSON documents among them that describe those images.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead as _, BufReader, Read},
    path::Path,
};

use flate2::bufread::MultiGzDecoder;
use ledger_schema::{Digest, body::OciDigest};
use serde::{Deserialize, de::DeserializeOwned};
use walkdir::WalkDir;

use super::{ArchivedImage, ImageArchiveError};
use crate::{
    base::{error::Result, hashing},
    host::docker::reference,
};

/// Registries accept no larger manifest.
const LONGEST_DOCUMENT_BYTES: u64 = 4 << 20;
/// How many indexes may lie above an image's manifest.
const DEEPEST_INDEX: usize = 4;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The annotations in which an index names an image.
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

// The `expecting` of each type below is what an error calls a document of the wrong shape.

/// A pointer from one document to another, or to a layer.
#[derive(Deserialize)]
#[serde(expecting = "struct Descriptor")]
struct OciDescriptor {
    digest: OciDigest,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

/// Either an index, which has `manifests`, or the manifest of one image, which has the other fields.
#[derive(Deserialize)]
#[serde(expecting = "struct Manifest")]
struct OciManifest {
    #[serde(default)]
    manifests: Vec<OciDescriptor>,
    config: Option<OciDescriptor>,
    #[serde(default)]
    layers: Vec<OciDescriptor>,
}

/// An entry in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", expecting = "struct Saved")]
struct SavedImage {
    /// The path of the image's configuration in the archive.
    config: String,
    repo_tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(expecting = "struct Config")]
struct OciConfig {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    /// The digests of the layers, uncompressed.
    #[serde(default)]
    diff_ids: Vec<OciDigest>,
}

/// What is kept of an archive after one pass over it.
#[derive(Default)]
pub(super) struct ImageArchiveContents {
    /// The digest of each file, by its path.
    digests: BTreeMap<String, Digest>,
    /// The bytes of the files that may be JSON documents.
    documents: BTreeMap<Digest, Vec<u8>>,
}

impl ImageArchiveContents {
    /// Reads a folder, a tar or a gzipped tar.
    pub fn read(place: &Path) -> io::Result<Self> {
        if place.is_dir() {
            return Self::read_folder(place);
        }
        let mut file = BufReader::new(File::open(place)?);
        if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
            Self::read_tar(MultiGzDecoder::new(file))
        } else {
            Self::read_tar(file)
        }
    }

    fn read_folder(folder: &Path) -> io::Result<Self> {
        let mut contents = Self::default();
        for entry in WalkDir::new(folder) {
            let entry = entry?;
            if entry.file_type().is_file() {
                let name = entry.path().strip_prefix(folder).expect("it lies below");
                contents.add(name, File::open(entry.path())?)?;
            }
        }
        Ok(contents)
    }

    pub fn read_tar(tar: impl Read) -> io::Result<Self> {
        let mut contents = Self::default();
        for entry in tar::Archive::new(tar).entries()? {
            let entry = entry?;
            if entry.header().entry_type().is_file() {
                let name = entry.path()?.into_owned();
                contents.add(&name, entry)?;
            }
        }
        Ok(contents)
    }

    fn add(&mut self, name: &Path, mut content: impl Read) -> io::Result<()> {
        let mut start = Vec::new();
        content.by_ref().take(LONGEST_DOCUMENT_BYTES).read_to_end(&mut start)?;
        let file = hashing::hash_stream(start.as_slice().chain(content))?;
        let name = name.strip_prefix(".").unwrap_or(name);
        self.digests.insert(name.to_string_lossy().into(), file.digest);

        let looks_like_json = matches!(start.trim_ascii_start().first(), Some(b'{' | b'['));
        if looks_like_json && file.size < LONGEST_DOCUMENT_BYTES {
            self.documents.insert(file.digest, start);
        }
        Ok(())
    }

    pub fn has_file(&self, digest: Digest) -> bool {
        self.digests.values().any(|&found| found == digest)
    }

    /// Lists the images of an OCI layout, or else those of an archive from `docker save`.
    pub fn images(&self) -> Result<Vec<ArchivedImage>> {
        if let Some(&index) = self.digests.get("index.json") {
            return self.images_below(OciDigest(index), &[], 0);
        }
        let &list = self.digests.get("manifest.json").ok_or(ImageArchiveError::NoIndex)?;
        let saved: Vec<SavedImage> = self.document(list)?;
        saved.into_iter().map(|saved| self.saved_image(saved)).collect()
    }

    fn saved_image(&self, saved: SavedImage) -> Result<ArchivedImage> {
        match self.digests.get(&saved.config) {
            // A configuration is named for its digest, so one whose name lacks that has been changed.
            Some(&digest) if saved.config.contains(&digest.to_string()) => {
                self.configured_image(OciDigest(digest), saved.repo_tags.unwrap_or_default())
            }
            _ => Err(ImageArchiveError::MissingConfig { path: saved.config }.into()),
        }
    }

    /// Describes an image by its configuration alone. Its layers are then the uncompressed ones, which is how
    /// `docker save` stores them.
    fn configured_image(&self, config: OciDigest, names: Vec<String>) -> Result<ArchivedImage> {
        let OciConfig { os, architecture, variant, rootfs } = self.document(config.0)?;
        let platform = reference::platform(os, architecture, variant);
        Ok(ArchivedImage { names, config, manifest: None, platform, layers: rootfs.diff_ids })
    }

    /// Lists the images that an index or a manifest leads to. `names` are those that the indexes above it gave.
    fn images_below(&self, digest: OciDigest, names: &[String], depth: usize) -> Result<Vec<ArchivedImage>> {
        let manifest: OciManifest = self.document(digest.0)?;
        if let Some(config) = manifest.config {
            // Of a platform that was only partly pulled, an export has the manifest alone.
            if depth > 1 && !self.documents.contains_key(&config.digest.0) {
                return Ok(Vec::new());
            }
            let mut image = self.configured_image(config.digest, names.to_vec())?;
            image.manifest = Some(digest);
            image.layers = manifest.layers.iter().map(|layer| layer.digest).collect();
            return Ok(vec![image]);
        }
        if depth >= DEEPEST_INDEX {
            return Ok(Vec::new());
        }
        let mut images = Vec::new();
        for child in &manifest.manifests {
            // An index below the top lists all platforms, even if only one was saved.
            if depth > 0 && !self.documents.contains_key(&child.digest.0) {
                continue;
            }
            let mut names = names.to_vec();
            for key in NAME_ANNOTATIONS {
                names.extend(child.annotations.get(key).cloned());
            }
            images.extend(self.images_below(child.digest, &names, depth + 1)?);
        }
        Ok(images)
    }

    fn document<T: DeserializeOwned>(&self, digest: Digest) -> Result<T> {
        let text = self.documents.get(&digest).ok_or(ImageArchiveError::MissingDocument { digest })?;
        serde_json::from_slice(text)
            .map_err(|cause| ImageArchiveError::MalformedDocument { digest, cause }.into())
    }
}
