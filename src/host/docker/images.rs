//! Finds, names and removes the images that the engine has.

use bollard::{
    errors::Error as BollardError,
    models::ImageInspect,
    query_parameters::{RemoveImageOptions, TagImageOptions},
};
use ledger_schema::body::{ImageResolved, OciDigest};

use super::{
    DockerError, Engine, config_digests,
    reference::{self, ImageName},
    refused,
};
use crate::base::{error::Result, notice};

impl Engine {
    /// Returns what the engine knows of an image, or `None` if it has no such image.
    pub(super) fn inspect(&self, name: &str) -> Result<Option<ImageInspect>> {
        if !reference::is_safe_in_url(name) {
            return Err(DockerError::BadImageName { name: name.to_owned() }.into());
        }
        match self.runtime.block_on(self.docker.inspect_image(name)) {
            Ok(image) => Ok(Some(image)),
            Err(BollardError::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            Err(error) => Err(refused(error)),
        }
    }

    /// Returns the image that a reference stands for at present, if the engine has it.
    pub fn resolve(&self, reference: &str) -> Result<Option<ImageResolved>> {
        let Some(image) = self.inspect(reference)? else { return Ok(None) };
        Ok(Some(identify(reference, image, self.uses_containerd_store()?)?))
    }

    fn uses_containerd_store(&self) -> Result<bool> {
        let info = self.runtime.block_on(self.docker.info()).map_err(refused)?;
        let status_table = info.driver_status.unwrap_or_default();
        Ok(status_table.iter().flatten().any(|cell| cell.contains("containerd")))
    }

    /// Like [`Self::resolve`], for an image that must be there and is to be recorded. It has the digest by which
    /// either kind of store can find it.
    pub fn require(&self, reference: &str) -> Result<ImageResolved> {
        let Some(mut image) = self.resolve(reference)? else {
            return Err(DockerError::NoImage { reference: reference.to_owned() }.into());
        };
        match self.config_digest_of(&image) {
            Ok(digest) => image.config_digest = Some(digest),
            // The image runs here all the same.
            Err(error) => {
                notice::warn(format_args!("an engine with a classic store may not find this image: {error}"))
            }
        }
        Ok(image)
    }

    /// Returns the id under which this engine has a recorded image. That may differ from the recorded id, because
    /// the engine that recorded it may have had another kind of store.
    pub fn locate(&self, image: &ImageResolved) -> Result<Option<OciDigest>> {
        for digest in [Some(image.id), image.config_digest, image.manifest_digest].into_iter().flatten() {
            if self.inspect(&digest.to_string())?.is_some() {
                return Ok(Some(digest));
            }
        }
        if self.uses_containerd_store()? {
            // An id from a classic store is the digest of the configuration.
            return self.locate_by_config(image.config_digest.unwrap_or(image.id), &image.reference);
        }
        // A classic store knows the digest of a manifest only together with the repository that it came from.
        let Some(manifest) = image.manifest_digest else { return Ok(None) };
        let name = format!("{}@{manifest}", ImageName::of(&image.reference).repository);
        match self.inspect(&name) {
            Ok(Some(ImageInspect { id: Some(id), .. })) => Ok(Some(id.parse()?)),
            // A reference from an archive need not be a valid name, so an error also means that it is not there.
            _ => Ok(None),
        }
    }

    /// Looks in containerd's store for an image with this configuration. To export every image could take hours, so
    /// only those are tried that were seen before, and the one that has the recorded name.
    fn locate_by_config(&self, config: OciDigest, reference: &str) -> Result<Option<OciDigest>> {
        for id in config_digests::known_ids(config) {
            if self.inspect(&id.to_string())?.is_some() {
                return Ok(Some(id));
            }
        }
        // A saved image loses the digest in its name, and Docker lets nobody tag it with one.
        let without_digest = reference.split_once('@').map(|(name, _)| name);
        for name in [reference].into_iter().chain(without_digest) {
            // A reference from an archive need not be a valid name, so an error also means that it is not there.
            let Ok(Some(named)) = self.resolve(name) else { continue };
            // The name only says where to look. It is the digest that decides.
            if self.config_digest_of(&named)? == config {
                return Ok(Some(named.id));
            }
        }
        Ok(None)
    }

    /// Like [`Self::locate`], for an image that must be there.
    pub fn id_of(&self, image: &ImageResolved) -> Result<OciDigest> {
        match self.locate(image)? {
            Some(id) => Ok(id),
            None => {
                Err(DockerError::NoPinnedImage { id: image.id, reference: image.reference.clone() }.into())
            }
        }
    }

    /// Returns the variables that an image sets, each as `NAME=VALUE`.
    pub fn variables_of(&self, id: OciDigest) -> Result<Vec<String>> {
        let Some(image) = self.inspect(&id.to_string())? else { return Ok(Vec::new()) };
        Ok(image.config.and_then(|config| config.env).unwrap_or_default())
    }

    /// Says whether building on an image would run `ONBUILD` instructions of its own.
    pub fn has_triggers(&self, id: OciDigest) -> Result<bool> {
        let Some(image) = self.inspect(&id.to_string())? else { return Ok(false) };
        let triggers = image.config.and_then(|config| config.on_build).unwrap_or_default();
        Ok(!triggers.is_empty())
    }

    pub fn tag(&self, id: OciDigest, name: &str) -> Result<()> {
        let ImageName { repository, tag } = ImageName::of(name);
        let options = TagImageOptions { repo: Some(repository.to_owned()), tag: Some(tag.to_owned()) };
        self.runtime.block_on(self.docker.tag_image(&id.to_string(), Some(options))).map_err(refused)
    }

    /// Removes an image that we built, unless it has a name or is in use.
    pub fn discard(&self, id: OciDigest) {
        let id = id.to_string();
        let Ok(Some(image)) = self.inspect(&id) else { return };
        if image.repo_tags.unwrap_or_default().is_empty() {
            // The engine itself refuses to remove an image that is in use.
            let _ = self.runtime.block_on(self.docker.remove_image(&id, None::<RemoveImageOptions>, None));
        }
    }
}

/// Works out an image's digests. Its id is the digest of its configuration in the classic stores, and that of its
/// manifest in containerd's.
fn identify(reference: &str, image: ImageInspect, is_containerd: bool) -> Result<ImageResolved> {
    let id: OciDigest = image.id.as_deref().unwrap_or_default().parse()?;
    // containerd's store may have an annotation with that digest, but takes it unchecked from any loaded archive.
    let config_digest = if is_containerd { None } else { Some(id) };
    let manifest_digest = if is_containerd { Some(id) } else { pulled_manifest_digest(reference, &image) };
    Ok(ImageResolved::builder()
        .reference(reference)
        .id(id)
        .maybe_config_digest(config_digest)
        .maybe_manifest_digest(manifest_digest)
        .maybe_platform(reference::platform(image.os, image.architecture, image.variant))
        .build())
}

/// Returns the digest by which a registry knows the image. The repository that `reference` names is preferred.
fn pulled_manifest_digest(reference: &str, image: &ImageInspect) -> Option<OciDigest> {
    let wanted = ImageName::of(reference).repository;
    let pulled = image.repo_digests.as_ref()?.iter().filter_map(|name| name.split_once('@'));
    let (_, digest) = pulled.max_by_key(|(repository, _)| *repository == wanted)?;
    digest.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn config_and_manifest_digests_are_told_apart_in_either_store() {
        let [a, b, c] = ["a", "b", "c"].map(|digit| format!("sha256:{}", digit.repeat(64)));
        let image = || ImageInspect {
            id: Some(a.clone()),
            repo_digests: Some(vec![format!("host:5000/tool@{b}"), format!("mirror/tool@{c}")]),
            ..ImageInspect::default()
        };
        let digests = |is_containerd| {
            let resolved = identify("host:5000/tool", image(), is_containerd).unwrap();
            [resolved.config_digest, resolved.manifest_digest]
                .map(|digest| digest.map(|digest| digest.to_string()))
        };
        assert_eq!(digests(false), [Some(a.clone()), Some(b.clone())]);
        assert_eq!(digests(true), [None, Some(a.clone())]);
    }

    #[test]
    fn an_annotation_is_not_taken_for_the_digest_of_the_configuration() {
        let [id, claimed] = ["a", "b"].map(|digit| format!("sha256:{}", digit.repeat(64)));
        let image = serde_json::json!({"Id": id, "Descriptor": {"annotations": {"config.digest": claimed}}});
        let image: ImageInspect = serde_json::from_value(image).unwrap();
        assert!(image.descriptor.as_ref().is_some_and(|descriptor| descriptor.annotations.is_some()));
        assert_eq!(identify("tool", image, true).unwrap().config_digest, None);
    }
}
