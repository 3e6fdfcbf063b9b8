//! `image-build`: builds an image on a pinned base, with no pull, no network and no cache.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, BufWriter},
    path::Path,
};

use ledger_schema::{
    Body, Digest,
    body::{ImageBuilt, Verdict},
    canonical,
    manifest::{Manifest, Node},
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use stagelog_replay::history::Success;
use tar::{EntryType, Header};

use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice,
        os::{files, files::os_path},
        settings::Invalid,
        text,
    },
    host::docker::{Build, Engine, Listing, dockerfile},
    stage::{
        Context, Declaration, ImageUse, Judgement, Kind, Outputs, Rerun, RunOptions, Workspace,
        hooks::{Judge, Recheck},
    },
    store::objects::{DockerIgnore, Objects},
};

/// The Dockerfile as it is sent. The engine drops it from the context, because `.dockerignore` names it.
const PINNED: &str = ".stagelog.Dockerfile";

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

/// An integer stands for its digits. A float does not: 3.10 would become 3.1.
fn texts<'de, D: Deserializer<'de>>(table: D) -> Result<BTreeMap<String, String>, D::Error> {
    let text = |(name, value)| match value {
        Value::String(text) => Ok((name, text)),
        Value::Number(number) if number.is_i64() => Ok((name, number.to_string())),
        _ => Err(serde::de::Error::custom(format_args!("put the value of {name} in quotes"))),
    };
    BTreeMap::<String, Value>::deserialize(table)?.into_iter().map(text).collect()
}

impl Kind for ImageBuild {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            inputs: [Some(&self.context), self.dockerfile.as_ref()]
                .into_iter()
                .flatten()
                .map(String::as_str)
                .collect(),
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
        let repository =
            self.tag.rsplit('/').next().and_then(|name| name.split(':').next()).unwrap_or_default();
        let is_plain = self.tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/".contains(c));
        let sound = is_plain && !repository.is_empty() && !repository.contains(char::is_uppercase);
        Invalid::unless(sound, "tag", "`tag` must be a lowercase name, such as tooling:latest")
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let folder = context.input(0)?;
        let mut entries = folder
            .scan
            .manifest
            .clone()
            .ok_or_else(|| Error::bad_input(format!("the context {} is not a folder", self.context)))?;
        let (name, place) = match &self.dockerfile {
            Some(name) => (name.clone(), context.input(1)?.place),
            // The target of a link is no input.
            None if folder.scan.file("Dockerfile").is_none() => {
                return Err(Error::bad_input(format!(
                    "{} has no regular file named Dockerfile",
                    self.context
                ))
                .old_hint("name it with `dockerfile`"));
            }
            None => (format!("{}/Dockerfile", self.context), folder.place.join("Dockerfile")),
        };
        let ignore = DockerIgnore::of(&folder.place)?;
        entries.retain(|name, node| *node == Node::Folder || !ignore.ignores(os_path(name)));

        let (engine, base) = (Engine::connect()?, context.image()?);
        let base_id = engine.id_of(base)?;
        if engine.has_triggers(base_id)? {
            return Err(Error::bad_input(format!(
                "{} has `ONBUILD` instructions, which could fetch something",
                base.reference
            ))
            .old_hint("build on another base"));
        }
        let pinned = dockerfile::pin(
            &files::read_text(&place)?,
            &name,
            (&base.reference, &base_id.to_string()),
            &self.args,
        )?;
        let scratch = context.scratch()?;
        let tar = scratch.path().join("context.tar");
        pack(&folder.place, &entries, &pinned, &tar).doing("write", &tar)?;
        let resources = context.spec().resources.clone();
        let (id, listing) = context.delegate(&Build {
            context: tar,
            dockerfile: PINNED.to_owned(),
            arguments: self.args.clone(),
            resources,
        })?;
        match context.recording() {
            Some(_) => engine.tag(id, &self.tag)?,
            None => engine.discard(id),
        }
        let digest = |(name, node): (_, &Node)| {
            if let Node::File { digest, .. } = node { Some((format!("{name}"), *digest)) } else { None }
        };
        let digests: BTreeMap<String, Digest> = entries.iter().filter_map(digest).collect();
        let files = context.store(canonical::to_string(&listing).as_bytes())?;
        context.emit(
            ImageBuilt::builder().base(base.id).tag(&self.tag).id(id).context(digests).files(files).build(),
        );
        Ok(())
    }
}

impl Recheck for ImageBuild {
    fn recheck(&self, last: &Success, _: &Workspace, _: &RunOptions) -> Result<Vec<String>> {
        let Some(built) = last.image() else { return Ok(Vec::new()) };
        let engine = Engine::connect()?;
        let Some(id) = engine.locate(&built)? else {
            return Ok(vec![super::image::gone(&built)]);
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
        let then: Option<ImageBuilt> = rerun.recorded.reported(ImageBuilt::KIND).next();
        let (Some(then), [Body::ImageBuilt(now)]) = (then, rerun.reports) else {
            return Ok(Judgement::diverged("the recorded run reported no image"));
        };
        if (then.base, &then.context) != (now.base, &now.context) {
            return Ok(Judgement::diverged(
                "the recorded image.built names another base or context than its run had",
            ));
        }
        let listing = |built: &ImageBuilt, objects: &Objects| {
            let object =
                built.files.ok_or_else(|| Error::unavailable("the image's files were not recorded"))?;
            serde_json::from_slice::<Listing>(&objects.read(&object)?).map_err(Error::damaged)
        };
        // The image itself is better evidence than what its builder said of it.
        let engine = Engine::connect()?;
        let original = rerun.recorded.image().map(|image| engine.locate(&image)).transpose()?.flatten();
        let old = original.map_or_else(|| listing(&then, rerun.objects), |id| engine.list_files(id))?;
        let new = listing(now, rerun.evidence)?;
        let clues = original
            .is_none()
            .then(|| "the recorded image is not here, so its recorded list of files stood for it".to_owned());
        let differing: BTreeSet<_> =
            old.keys().chain(new.keys()).filter(|&path| old.get(path) != new.get(path)).collect();
        let judgement = match Vec::from_iter(differing).as_slice() {
            [] => Judgement::of(if then.id == now.id { Verdict::Identical } else { Verdict::SameContent }),
            paths => {
                Judgement::diverged(format!("the rebuilt image differs in {}", text::some_of(paths, 10)))
            }
        };
        Ok(Judgement { clues: Vec::from_iter(clues), ..judgement })
    }
}

/// Times, owners and the user's umask stay out, as they do of the recorded input.
fn pack(folder: &Path, entries: &Manifest, dockerfile: &str, to: &Path) -> io::Result<()> {
    let mut tar = tar::Builder::new(BufWriter::new(File::create(to)?));
    let header = |kind, executable: bool, size: u64| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(if executable { 0o755 } else { 0o644 });
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    };
    for (name, node) in
        entries.iter().map(|(name, node)| (os_path(name), node)).filter(|(name, _)| *name != ".dockerignore")
    {
        match node {
            Node::File { size, executable, .. } => tar.append_data(
                &mut header(EntryType::Regular, *executable, *size),
                name,
                File::open(folder.join(name))?,
            ),
            Node::Folder => tar.append_data(&mut header(EntryType::Directory, true, 0), name, io::empty()),
            Node::Link { target } => {
                tar.append_link(&mut header(EntryType::Symlink, true, 0), name, os_path(target))
            }
        }?;
    }
    for (name, text) in [(PINNED, dockerfile), (".dockerignore", &format!("{PINNED}\n.dockerignore\n"))] {
        tar.append_data(&mut header(EntryType::Regular, false, text.len() as u64), name, text.as_bytes())?;
    }
    tar.into_inner()?.into_inner()?;
    Ok(())
}
