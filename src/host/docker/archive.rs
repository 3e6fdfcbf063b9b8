//! Finds an image's identity in an OCI layout or a `docker save` archive, with no engine.
//!
//! Invariant: every digest is computed here. A file's name in the archive proves nothing.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead as _, BufReader, Read},
    path::Path,
};

use ledger_schema::{
    Digest,
    body::{ImageResolved, OciDigest},
};
use serde::{Deserialize, de::DeserializeOwned};
use walkdir::WalkDir;

use super::{is_same_reference, platform};
use crate::base::{
    error::{Error, Result},
    hashing,
    text::some_of,
};

/// Registries accept no larger manifest.
const LONGEST_DOCUMENT_BYTES: u64 = 4 << 20;
const DEEPEST_INDEX: usize = 4;

/// The digest of each file, and the text of those that may be JSON.
#[derive(Default)]
struct Files {
    digests: BTreeMap<String, Digest>,
    documents: BTreeMap<Digest, Vec<u8>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: OciDigest,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

/// An index has manifests, and an image's manifest the rest.
#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

/// An entry in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Config {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    #[serde(default)]
    diff_ids: Vec<OciDigest>,
}

struct Image {
    names: Vec<String>,
    config: OciDigest,
    manifest: Option<OciDigest>,
    platform: Option<String>,
    layers: Vec<OciDigest>,
}

/// The one image in a folder, tar or gzipped tar that has the name and platform, where those are given.
pub fn resolve(place: &Path, name: Option<&str>, platform: Option<&str>) -> Result<ImageResolved> {
    let files = Files::read(place).map_err(|error| broken(format_args!("it cannot be read: {error}")))?;
    let mut images = files.images()?;
    // Attestations are stored as images of no platform.
    images.retain(|image| image.platform.as_deref() != Some("unknown/unknown"));
    let is_meant = |image: &&Image| {
        let is_named = |name: &str| image.names.iter().any(|own| own == name || is_same_reference(own, name));
        name.is_none_or(is_named)
            && platform.is_none_or(|wanted| is_platform(image.platform.as_deref(), wanted))
    };
    let mut meant: Vec<_> = images.iter().filter(is_meant).collect();
    meant.dedup_by_key(|image| image.config);
    let [image] = meant[..] else {
        let describe = |image: &Image| {
            format!(
                "{} for {}",
                image.names.first().map_or("no name", String::as_str),
                image.platform.as_deref().unwrap_or("no platform")
            )
        };
        let all = some_of(&images.iter().map(describe).collect::<Vec<_>>(), 10);
        return Err(Error::bad_input(format!(
            "{} of its images fit, where one must: it has {all}",
            meant.len()
        ))
        .old_hint("choose with `ref` and `platform`"));
    };
    if let Some(layer) =
        image.layers.iter().find(|layer| !files.digests.values().any(|&digest| digest == layer.0))
    {
        return Err(broken(format_args!("its layer {layer} is missing or damaged")));
    }
    let reference =
        name.map(str::to_owned).or(image.names.first().cloned()).unwrap_or_else(|| image.config.to_string());
    let resolved = ImageResolved::builder().reference(reference).id(image.config).config_digest(image.config);
    Ok(resolved.maybe_manifest_digest(image.manifest).maybe_platform(image.platform.clone()).build())
}

/// `linux/arm64` also means `linux/arm64/v8`.
pub fn is_platform(found: Option<&str>, wanted: &str) -> bool {
    found.is_some_and(|found| Path::new(found).starts_with(wanted))
}

fn broken(cause: impl ToString) -> Error {
    Error::bad_input(cause).old_hint("it must be an OCI layout, or the whole output of `docker save`")
}

impl Files {
    fn read(place: &Path) -> io::Result<Self> {
        let mut files = Self::default();
        if place.is_dir() {
            for entry in WalkDir::new(place) {
                let entry = entry?;
                if entry.file_type().is_file() {
                    files.add(
                        entry.path().strip_prefix(place).expect("it lies below"),
                        File::open(entry.path())?,
                    )?;
                }
            }
            return Ok(files);
        }
        let mut file = BufReader::new(File::open(place)?);
        let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let tar: Box<dyn Read> =
            if is_gzip { Box::new(flate2::bufread::MultiGzDecoder::new(file)) } else { Box::new(file) };
        for entry in tar::Archive::new(tar).entries()? {
            let entry = entry?;
            if entry.header().entry_type().is_file() {
                let name = entry.path()?.into_owned();
                files.add(&name, entry)?;
            }
        }
        Ok(files)
    }

    fn add(&mut self, name: &Path, mut content: impl Read) -> io::Result<()> {
        let mut start = Vec::new();
        content.by_ref().take(LONGEST_DOCUMENT_BYTES).read_to_end(&mut start)?;
        let file = hashing::hash_stream(start.as_slice().chain(content))?;
        self.digests.insert(name.strip_prefix(".").unwrap_or(name).to_string_lossy().into(), file.digest);
        if file.size < LONGEST_DOCUMENT_BYTES && matches!(start.trim_ascii_start().first(), Some(b'{' | b'['))
        {
            self.documents.insert(file.digest, start);
        }
        Ok(())
    }

    fn document<T: DeserializeOwned>(&self, digest: Digest) -> Result<T> {
        let text = self
            .documents
            .get(&digest)
            .ok_or_else(|| broken(format_args!("sha256:{digest} is missing or damaged")))?;
        serde_json::from_slice(text)
            .map_err(|error| broken(format_args!("sha256:{digest} is malformed: {error}")))
    }

    fn images(&self) -> Result<Vec<Image>> {
        if let Some(&index) = self.digests.get("index.json") {
            return self.below(OciDigest(index), &[], 0);
        }
        let list = self
            .digests
            .get("manifest.json")
            .ok_or_else(|| broken("it has no index.json or manifest.json"))?;
        let image = |Saved { config, repo_tags }| {
            let digest = self.digests.get(&config).filter(|digest| config.contains(&digest.to_string()));
            let digest = digest.ok_or_else(|| broken(format_args!("{config} is missing or damaged")))?;
            self.image(OciDigest(*digest), repo_tags.unwrap_or_default())
        };
        self.document::<Vec<Saved>>(*list)?.into_iter().map(image).collect()
    }

    /// With the layers of a `docker save`, which are not compressed.
    fn image(&self, config: OciDigest, names: Vec<String>) -> Result<Image> {
        let Config { os, architecture, variant, rootfs } = self.document(config.0)?;
        Ok(Image {
            names,
            config,
            manifest: None,
            platform: platform([os, architecture, variant]),
            layers: rootfs.diff_ids,
        })
    }

    fn below(&self, digest: OciDigest, names: &[String], depth: usize) -> Result<Vec<Image>> {
        let Manifest { manifests, config, layers } = self.document(digest.0)?;
        if let Some(config) = config {
            let layers = layers.iter().map(|layer| layer.digest).collect();
            return Ok(vec![Image {
                manifest: Some(digest),
                layers,
                ..self.image(config.digest, names.to_vec())?
            }]);
        }
        // An index below the top lists all platforms, even if only one was saved.
        let is_here = |child: &&Descriptor| depth == 0 || self.documents.contains_key(&child.digest.0);
        let mut images = Vec::new();
        for child in manifests.iter().filter(is_here).filter(|_| depth < DEEPEST_INDEX) {
            let own = ["io.containerd.image.name", "org.opencontainers.image.ref.name"]
                .map(|key| child.annotations.get(key));
            let names: Vec<_> = names.iter().chain(own.into_iter().flatten()).cloned().collect();
            images.extend(self.below(child.digest, &names, depth + 1)?);
        }
        Ok(images)
    }
}
