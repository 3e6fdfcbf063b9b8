//! `image-build`: builds an image on a pinned base, with no pull, no network and no cache.

mod context_tar;
mod error;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use ledger_schema::{
    Body, Digest,
    body::{ImageBuilt, Verdict},
    canonical,
    manifest::{Manifest, Node},
};
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::Value;
use stagelog_replay::history::Success;

pub use error::ImageBuildError;

use super::{image, invalid};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::files::{self, os_path},
        settings::Invalid,
        text,
    },
    host::docker::{Build, Engine, Listing, dockerfile},
    stage::{
        Context, Declaration, ImageUse, Input, Judgement, Kind, Outputs, Rerun, RunOptions, Workspace,
        hooks::{Judge, Recheck},
    },
    store::objects::{DockerIgnore, Objects},
};

/// Builds an image on a pinned base, with no network.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageBuild {
    /// The folder that is sent.
    context: String,
    /// By default, `Dockerfile` in the context.
    #[serde(skip_serializing_if = "Option::is_none")]
    dockerfile: Option<String>,
    /// The name of the result.
    tag: String,
    /// Build arguments. They are recorded.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "texts")]
    #[schemars(with = "BTreeMap<String, Value>")]
    args: BTreeMap<String, String>,
}

/// Reads build arguments. An integer stands for its digits. A float is refused, because 3.10 would become 3.1.
fn texts<'de, D: Deserializer<'de>>(table: D) -> Result<BTreeMap<String, String>, D::Error> {
    let mut arguments = BTreeMap::new();
    for (name, value) in BTreeMap::<String, Value>::deserialize(table)? {
        let text = match value {
            Value::String(text) => text,
            Value::Number(number) if number.is_i64() => number.to_string(),
            _ => return Err(D::Error::custom(format_args!("put the value of {name} in quotes"))),
        };
        arguments.insert(name, text);
    }
    Ok(arguments)
}

/// The user's Dockerfile.
struct DockerfileInput {
    /// How messages name it.
    name: String,
    place: PathBuf,
}

impl Kind for ImageBuild {
    fn declaration(&self) -> Declaration<'_> {
        let mut inputs = vec![self.context.as_str()];
        if let Some(dockerfile) = &self.dockerfile {
            inputs.push(dockerfile);
        }
        Declaration {
            inputs,
            outputs: Outputs::None,
            image: ImageUse::Base,
            gives_image: true,
            starts_programs: true,
            recheck: Some(self),
            judge: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        // In `registry:5000/team/tooling:V1`, only `tooling` is held to lowercase.
        let last_part = self.tag.rsplit('/').next().unwrap_or_default();
        let repository = last_part.split(':').next().unwrap_or_default();
        let is_plain = self.tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/".contains(c));
        if !is_plain || repository.is_empty() || repository.contains(char::is_uppercase) {
            return Err(invalid("tag", "`tag` must be a lowercase name, such as tooling:latest"));
        }
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let folder = context.input(0)?;
        let Some(mut entries) = folder.scan.manifest.clone() else {
            return Err(ImageBuildError::ContextNotAFolder { context: self.context.clone() }.into());
        };
        let dockerfile = self.find_dockerfile(&folder, context)?;
        let ignore = DockerIgnore::of(&folder.place)?;
        entries.retain(|name, node| *node == Node::Folder || !ignore.ignores(os_path(name)));

        let engine = Engine::connect()?;
        let base = context.image()?;
        let base_id = engine.id_of(base)?;
        if engine.has_triggers(base_id)? {
            return Err(ImageBuildError::BaseHasTriggers { base: base.reference.clone() }.into());
        }
        let text = files::read_text(&dockerfile.place)?;
        let pinned_text =
            dockerfile::pin(&text, &dockerfile.name, (&base.reference, &base_id.to_string()), &self.args)?;

        let scratch = context.scratch()?;
        let tar = scratch.path().join("context.tar");
        context_tar::pack(&folder.place, &entries, &pinned_text, &tar).doing("write", &tar)?;
        let (id, listing) = context.delegate(&Build {
            context: tar,
            dockerfile: context_tar::PINNED_DOCKERFILE.to_owned(),
            arguments: self.args.clone(),
            resources: context.spec().resources.clone(),
        })?;
        // A replay must not move the user's tag, and needs only the list of the image's files.
        let mut config_digest = None;
        if context.recording().is_some() {
            engine.tag(id, &self.tag)?;
            // In a classic store, the id is that digest already.
            config_digest = engine.require(&id.to_string())?.config_digest.filter(|&digest| digest != id);
        } else {
            engine.discard(id);
        }

        let file_list = context.store(canonical::to_string(&listing).as_bytes())?;
        let built = ImageBuilt::builder()
            .base(base.id)
            .tag(&self.tag)
            .id(id)
            .maybe_config_digest(config_digest)
            .context(file_digests(&entries))
            .files(file_list);
        context.emit(built.build());
        Ok(())
    }
}

impl ImageBuild {
    fn find_dockerfile(&self, folder: &Input<'_>, context: &Context<'_>) -> Result<DockerfileInput> {
        if let Some(name) = &self.dockerfile {
            return Ok(DockerfileInput { name: name.clone(), place: context.input(1)?.place });
        }
        // A link will not do, because its target is not an input.
        if folder.scan.file("Dockerfile").is_none() {
            return Err(ImageBuildError::NoDockerfile { context: self.context.clone() }.into());
        }
        Ok(DockerfileInput {
            name: format!("{}/Dockerfile", self.context),
            place: folder.place.join("Dockerfile"),
        })
    }
}

fn file_digests(entries: &Manifest) -> BTreeMap<String, Digest> {
    let mut digests = BTreeMap::new();
    for (name, node) in entries {
        if let Node::File { digest, .. } = node {
            digests.insert(name.to_string(), *digest);
        }
    }
    digests
}

impl Recheck for ImageBuild {
    fn recheck(&self, last: &Success, _: &Workspace, _: &RunOptions) -> Result<Vec<String>> {
        let Some(built) = last.image() else { return Ok(Vec::new()) };
        let engine = Engine::connect()?;
        let Some(id) = engine.locate(&built)? else {
            return Ok(vec![image::gone(&built)]);
        };
        if engine.resolve(&self.tag)?.is_none_or(|tagged| tagged.id != id) {
            notice::warn(format_args!(
                "{} no longer names {:.12}; stages run by that id, and `docker tag` mends it",
                self.tag, id.0
            ));
        }
        Ok(Vec::new())
    }
}

impl Judge for ImageBuild {
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        let recorded: Option<ImageBuilt> = rerun.recorded.reported(ImageBuilt::KIND).next();
        let (Some(recorded), [Body::ImageBuilt(rebuilt)]) = (recorded, rerun.reports) else {
            return Ok(Judgement::diverged("the recorded run reported no image"));
        };
        if recorded.base != rebuilt.base || recorded.context != rebuilt.context {
            return Ok(Judgement::diverged(
                "the recorded image.built names another base or context than its run had",
            ));
        }

        // The image itself is better evidence than what its builder said of it.
        let engine = Engine::connect()?;
        let mut clues = Vec::new();
        let old_files = if let Some(image) = rerun.recorded.image()
            && let Some(id) = engine.locate(&image)?
        {
            engine.list_files(id)?
        } else {
            clues.push(
                "the recorded image is not here, so its recorded list of files stood for it".to_owned(),
            );
            stored_file_list(&recorded, rerun.objects)?
        };
        let new_files = stored_file_list(rebuilt, rerun.evidence)?;

        let differing = differing_paths(&old_files, &new_files);
        let judgement = if !differing.is_empty() {
            Judgement::diverged(format!("the rebuilt image differs in {}", text::some_of(&differing, 10)))
        } else if recorded.id == rebuilt.id {
            Judgement::of(Verdict::Identical)
        } else {
            Judgement::of(Verdict::SameContent)
        };
        Ok(Judgement { clues, ..judgement })
    }
}

fn stored_file_list(built: &ImageBuilt, objects: &Objects) -> Result<Listing> {
    let object = built.files.ok_or(ImageBuildError::NoFileList)?;
    let bytes = objects.read(&object)?;
    Ok(serde_json::from_slice(&bytes).map_err(|source| ImageBuildError::MalformedFileList { source })?)
}

/// Returns, in order, the paths that only one image has or that differ between the two.
fn differing_paths<'a>(old: &'a Listing, new: &'a Listing) -> Vec<&'a String> {
    let paths: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    paths.into_iter().filter(|&path| old.get(path) != new.get(path)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(lines: &str) -> Result<ImageBuild, toml::de::Error> {
        toml::from_str(&format!("context = '.'\n{lines}"))
    }

    #[test]
    fn the_repository_of_a_tag_is_lowercase() {
        let is_valid = |tag: &str| settings(&format!("tag = '{tag}'")).unwrap().validate().is_ok();
        assert!(is_valid("registry:5000/team/tooling:V1"));
        for tag in ["Tooling", "team/", ":latest", "two words"] {
            assert!(!is_valid(tag), "{tag}");
        }
    }

    #[test]
    fn an_argument_may_be_an_integer_but_not_a_float() {
        assert_eq!(settings("tag = 't'\nargs = { JOBS = 4 }").unwrap().args["JOBS"], "4");
        assert!(settings("tag = 't'\nargs = { PYTHON = 3.10 }").is_err());
    }
}
