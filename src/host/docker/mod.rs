//! The Docker engine, through bollard.
//!
//! Invariant: nothing is pulled, and nothing runs by a tag. A tag is resolved once, and from then on
//! the image goes by its id.

pub mod archive;
mod build;
mod container;
pub mod dockerfile;
mod listing;
mod orphans;

use std::time::Duration;

use bollard::{
    Docker,
    errors::Error as DockerError,
    models::ImageInspect,
    query_parameters::{RemoveContainerOptions, RemoveImageOptions, TagImageOptions},
};
use ledger_schema::body::{ImageResolved, OciDigest};
use rustix::process::Signal;
use tokio::runtime::Runtime;

pub use build::Build;
pub use container::Run;
pub use listing::Listing;

use crate::base::{
    error::{Error, Result},
    os::signals,
};

/// Marks our containers, for `docker ps --filter label=stagelog`.
const LABEL: &str = "stagelog";

/// That of every container. The engine has no setting for it.
pub const UMASK: u32 = 0o022;

/// A connection, whose calls block.
pub struct Engine {
    docker: Docker,
    runtime: Runtime,
    pub version: String,
}

impl Engine {
    /// Finds the engine at `DOCKER_HOST`, or at its usual socket.
    pub fn connect() -> Result<Self> {
        let absent = |error: DockerError| {
            Error::unavailable(format!("cannot reach the Docker engine: {}", cause(&error)))
                .old_hint("start it and check that you may use its socket, or set DOCKER_HOST")
        };
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::unavailable)?;
        let docker = Docker::connect_with_defaults().map_err(absent)?;
        let version = runtime.block_on(docker.version()).map_err(absent)?.version.unwrap_or_default();
        // The stage's own timeout is the only one.
        Ok(Self { docker: docker.with_timeout(Duration::from_secs(1 << 30)), runtime, version })
    }

    /// For a worker. It outlives a killed parent for just long enough to remove its container.
    fn connect_to_work() -> Result<Self> {
        signals::watch()?;
        rustix::process::set_parent_process_death_signal(Some(Signal::TERM)).map_err(Error::unavailable)?;
        Self::connect().inspect(Self::remove_orphans)
    }

    fn inspect(&self, name: &str) -> Result<Option<ImageInspect>> {
        // It becomes part of a URL.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-:/@".contains(c);
        if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_plain) || name.contains("..") {
            return Err(Error::bad_input(format!("{name:?} is not the name of an image"))
                .old_hint("write it as NAME:TAG"));
        }
        match self.runtime.block_on(self.docker.inspect_image(name)) {
            Err(DockerError::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            image => image.map(Some).map_err(refused),
        }
    }

    /// What a reference stands for now, if the engine has it.
    pub fn resolve(&self, reference: &str) -> Result<Option<ImageResolved>> {
        let Some(image) = self.inspect(reference)? else { return Ok(None) };
        let info = self.runtime.block_on(self.docker.info()).map_err(refused)?;
        let is_containerd =
            info.driver_status.iter().flatten().flatten().any(|word| word.contains("containerd"));
        identify(reference, image, is_containerd).map(Some)
    }

    /// Like [`Self::resolve`], for an image that must be there.
    pub fn require(&self, reference: &str) -> Result<ImageResolved> {
        self.resolve(reference)?.ok_or_else(|| {
            Error::unavailable(format!("the Docker engine has no image {reference}"))
                .old_hint("stagelog pulls nothing; use `docker pull` or `docker load` first")
        })
    }

    /// The id under which this engine has a recorded image. Its store may not be the recorder's.
    pub fn locate(&self, image: &ImageResolved) -> Result<Option<OciDigest>> {
        let by_registry =
            image.manifest_digest.map(|digest| format!("{}@{digest}", split(&image.reference).0));
        let digests = [Some(image.id), image.config_digest, image.manifest_digest].into_iter().flatten();
        for name in digests.map(|digest| digest.to_string()) {
            if self.inspect(&name)?.is_some() {
                return Ok(Some(name.parse()?));
            }
        }
        let found = by_registry.and_then(|name| self.inspect(&name).ok()??.id);
        Ok(found.map(|id| id.parse()).transpose()?)
    }

    /// Like [`Self::locate`], for an image that must be there.
    pub fn id_of(&self, image: &ImageResolved) -> Result<OciDigest> {
        self.locate(image)?.ok_or_else(|| {
            Error::unavailable(format!(
                "the Docker engine has no image {}, to which {} is pinned",
                image.id, image.reference
            ))
            .old_hint("bring that image here with `docker save` and `docker load`, or pull it by its digest")
        })
    }

    /// Whether building on an image would run instructions of its own.
    pub fn has_triggers(&self, id: OciDigest) -> Result<bool> {
        Ok(self
            .inspect(&id.to_string())?
            .and_then(|image| image.config?.on_build)
            .is_some_and(|triggers| !triggers.is_empty()))
    }

    pub fn tag(&self, id: OciDigest, name: &str) -> Result<()> {
        let (repo, tag) = split(name);
        let options =
            TagImageOptions { repo: Some(repo.to_owned()), tag: Some(tag.unwrap_or("latest").to_owned()) };
        self.runtime.block_on(self.docker.tag_image(&id.to_string(), Some(options))).map_err(refused)
    }

    /// Removes an image that we built, unless it has a name or is in use.
    pub fn discard(&self, id: OciDigest) {
        let id = id.to_string();
        if self
            .inspect(&id)
            .is_ok_and(|image| image.is_some_and(|image| image.repo_tags.unwrap_or_default().is_empty()))
        {
            let _ = self.runtime.block_on(self.docker.remove_image(&id, None::<RemoveImageOptions>, None));
        }
    }
}

/// A container, which is killed and removed when this is dropped.
struct Container<'a> {
    engine: &'a Engine,
    id: String,
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        let _ = self.engine.runtime.block_on(self.engine.docker.remove_container(&self.id, Some(options)));
    }
}

/// Ends when this process is asked to stop, with the signal that asked.
async fn stopped() -> i32 {
    loop {
        if let Some(signal) = signals::stopped_by() {
            return signal;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The id is the digest of the configuration in the classic stores, and of the manifest in containerd's.
fn identify(reference: &str, image: ImageInspect, is_containerd: bool) -> Result<ImageResolved> {
    let id: OciDigest = image.id.unwrap_or_default().parse()?;
    let (config, manifest) = if is_containerd {
        let notes = image.descriptor.and_then(|descriptor| descriptor.annotations).unwrap_or_default();
        (notes.get("config.digest").and_then(|digest| digest.parse().ok()), Some(id))
    } else {
        let pulled = image.repo_digests.iter().flatten().filter_map(|name| name.split_once('@'));
        let closest = pulled.max_by_key(|(repository, _)| *repository == split(reference).0);
        (Some(id), closest.and_then(|(_, digest)| digest.parse().ok()))
    };
    let resolved = ImageResolved::builder().reference(reference).id(id).maybe_config_digest(config);
    Ok(resolved
        .maybe_manifest_digest(manifest)
        .maybe_platform(platform([image.os, image.architecture, image.variant]))
        .build())
}

fn platform(parts: [Option<String>; 3]) -> Option<String> {
    let parts: Vec<_> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    (!parts.is_empty()).then(|| parts.join("/"))
}

/// The repository and the tag of a reference. A colon before the last slash is a registry's port.
fn split(reference: &str) -> (&str, Option<&str>) {
    let name = reference.split('@').next().unwrap_or(reference);
    name.rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .map_or((name, None), |(name, tag)| (name, Some(tag)))
}

/// Whether two references mean one tag, with Docker's defaults filled in.
fn is_same_reference(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(split).map(|(repository, tag)| {
        (repository.trim_start_matches("docker.io/").trim_start_matches("library/"), tag.unwrap_or("latest"))
    });
    a == b
}

fn refused(error: DockerError) -> Error {
    Error::unavailable(format!("the Docker engine refused: {}", cause(&error)))
}

fn cause(error: &DockerError) -> String {
    if let DockerError::DockerResponseServerError { message, .. } = error {
        return message.trim().to_owned();
    }
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.last().expect("it starts with the error").to_string()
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
}
