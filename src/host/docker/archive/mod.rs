//! Finds an image's identity in an OCI layout or a `docker save` archive, with no engine.
//!
//! Invariant: every digest is computed here. A file's name in the archive proves nothing.

mod contents;
mod error;

use std::{io::Read, path::Path};

use ledger_schema::body::{ImageResolved, OciDigest};

use self::contents::ImageArchiveContents;
pub use self::error::ImageArchiveError;
use super::reference::is_same_reference;
use crate::base::error::Result;

/// Attestations are stored as images of this platform.
const NO_PLATFORM: &str = "unknown/unknown";

/// One image, as an archive describes it.
struct ArchivedImage {
    names: Vec<String>,
    config: OciDigest,
    manifest: Option<OciDigest>,
    platform: Option<String>,
    layers: Vec<OciDigest>,
}

impl ArchivedImage {
    fn fits(&self, name: Option<&str>, platform: Option<&str>) -> bool {
        let has_name = name.is_none_or(|name| self.names.iter().any(|own| is_same_reference(own, name)));
        let has_platform = platform.is_none_or(|platform| is_platform(self.platform.as_deref(), platform));
        has_name && has_platform
    }

    fn describe(&self) -> String {
        let name = self.names.first().map_or("no name", String::as_str);
        let platform = self.platform.as_deref().unwrap_or("no platform");
        format!("{name} for {platform}")
    }
}

/// Identifies the one image in a folder, tar or gzipped tar that has the name and platform, where those are given.
pub fn resolve(place: &Path, name: Option<&str>, platform: Option<&str>) -> Result<ImageResolved> {
    let contents = ImageArchiveContents::read(place).map_err(ImageArchiveError::Unreadable)?;
    let mut images = contents.images()?;
    images.retain(|image| image.platform.as_deref() != Some(NO_PLATFORM));
    let image = choose(&images, name, platform)?;
    for &layer in &image.layers {
        if !contents.has_file(layer.0) {
            return Err(ImageArchiveError::MissingLayer { layer }.into());
        }
    }

    let own_name = image.names.first().map(String::as_str);
    let reference = match name.or(own_name) {
        Some(name) => name.to_owned(),
        None => image.config.to_string(),
    };
    Ok(ImageResolved::builder()
        .reference(reference)
        .id(image.config)
        .config_digest(image.config)
        .maybe_manifest_digest(image.manifest)
        .maybe_platform(image.platform.clone())
        .build())
}

/// Returns the digest of the configuration of the one image of that platform in a tar that the engine has exported.
pub(super) fn config_digest_in(tar: impl Read, platform: Option<&str>) -> Result<OciDigest> {
    let contents = ImageArchiveContents::read_tar(tar).map_err(ImageArchiveError::Unreadable)?;
    let mut images = contents.images()?;
    images.retain(|image| image.platform.as_deref() != Some(NO_PLATFORM));
    Ok(choose(&images, None, platform)?.config)
}

fn choose<'a>(
    images: &'a [ArchivedImage],
    name: Option<&str>,
    platform: Option<&str>,
) -> Result<&'a ArchivedImage> {
    let mut fitting: Vec<_> = images.iter().filter(|image| image.fits(name, platform)).collect();
    // An index lists one image once for each of its names.
    fitting.dedup_by_key(|image| image.config);
    if let [image] = fitting[..] {
        return Ok(image);
    }
    let images = images.iter().map(ArchivedImage::describe).collect();
    Err(ImageArchiveError::NotOneImage { fitting: fitting.len(), images }.into())
}

/// Says whether `found` is the wanted platform or a variant of it: `linux/arm64` also means `linux/arm64/v8`.
pub fn is_platform(found: Option<&str>, wanted: &str) -> bool {
    // Paths are compared by whole parts, so `linux/arm` does not match `linux/arm64`.
    found.is_some_and(|found| Path::new(found).starts_with(wanted))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use ledger_schema::Digest;
    use tempfile::TempDir;

    use super::*;

    /// Lays out what `docker save` writes for an image of one layer.
    fn saved_image() -> TempDir {
        let folder = TempDir::new().unwrap();
        let layer = Digest::of("layer");
        let config =
            format!(r#"{{"os":"linux","architecture":"arm64","rootfs":{{"diff_ids":["sha256:{layer}"]}}}}"#);
        let config_name = format!("{}.json", Digest::of(&config));
        let list = format!(r#"[{{"Config":"{config_name}","RepoTags":["tool:1"]}}]"#);
        for (name, text) in [("layer.tar", "layer"), (&config_name, &config), ("manifest.json", &list)] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        folder
    }

    #[test]
    fn an_image_is_chosen_by_name_and_platform() {
        let folder = saved_image();
        assert_eq!(resolve(folder.path(), None, Some("linux/arm64")).unwrap().reference, "tool:1");
        assert!(resolve(folder.path(), Some("tool:2"), None).is_err());
        assert_eq!(
            resolve(folder.path(), None, Some("linux/arm")).unwrap_err().to_string(),
            "0 of its images fit, where one must: it has tool:1 for linux/arm64"
        );
    }

    #[test]
    fn a_platform_of_which_only_the_manifest_was_saved_is_left_out() {
        let folder = TempDir::new().unwrap();
        let store = |text: String| {
            let digest = Digest::of(&text);
            fs::write(folder.path().join(digest.to_string()), text).unwrap();
            format!(r#"{{"digest":"sha256:{digest}"}}"#)
        };
        let config = store(r#"{"os":"linux","architecture":"arm64","rootfs":{}}"#.to_owned());
        let whole = store(format!(r#"{{"config":{config}}}"#));
        let partial = store(format!(r#"{{"config":{{"digest":"sha256:{}"}}}}"#, Digest::of("not saved")));
        let platforms = store(format!(r#"{{"manifests":[{partial},{whole}]}}"#));
        let resolve_index_of = |child: &str| {
            fs::write(folder.path().join("index.json"), format!(r#"{{"manifests":[{child}]}}"#)).unwrap();
            resolve(folder.path(), None, None)
        };

        assert_eq!(resolve_index_of(&platforms).unwrap().platform.as_deref(), Some("linux/arm64"));
        // An image that the top index names must be whole.
        assert!(resolve_index_of(&format!("{partial},{whole}")).is_err());
    }

    #[test]
    fn a_changed_layer_is_refused() {
        let folder = saved_image();
        fs::write(folder.path().join("layer.tar"), "changed").unwrap();
        let error = resolve(folder.path(), None, None).unwrap_err();
        assert!(matches!(error.fact(), Some(ImageArchiveError::MissingLayer { .. })));
    }
}
