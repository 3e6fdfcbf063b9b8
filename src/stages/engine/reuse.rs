//! Finds an engine that need not be built again.
//!
//! Invariant: no file is reused, and no folder replaced, unless its digest is the one in the ledger or
//! in a pin. A hardlink shares every later edit, so the check is made anew each time.

use std::{
    fs,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
};

use ledger_schema::{
    Digest, StagePath,
    body::{Candidate, EngineAdopted, HardlinkReused, Recipe},
};
use serde_json::json;
use stagelog_replay::models::Model;

use super::{
    Engine,
    candidate::{self, CONFIG, Files, MANIFEST, PROFILE, TIMING_CACHE},
    settings::Adoption,
};
use crate::{
    error::{Doing as _, Error, Result},
    executor::Context,
    objects,
    os::files,
    stages::parse_pin,
    terminal::{self, some_of},
};

const NOTE: &str = "engine-reuse.json";

/// An engine that was just rehashed.
pub struct Source {
    /// Its main file, as events name it.
    from: StagePath,
    /// Each file's name in a candidate, and where it is now. The main one is first.
    files: Vec<(&'static str, PathBuf)>,
    engine: Digest,
    /// The event that vouches for it. With none, it is adopted.
    origin: Option<u64>,
}

/// Makes sure that the stage's own folder may be replaced, and looks for an engine of this recipe.
pub fn find(engine: &Engine, recipe: &Recipe, context: &Context<'_>) -> Result<Option<Source>> {
    let Some(recording) = context.recording() else { return Ok(None) };
    let (models, own, wishes) = (recording.models()?, &context.spec().outputs[0].path, context.wishes());
    let adopted = engine.reuse_from.as_ref().map(|adoption| context.name(&adoption.path)).transpose()?;
    let adopts_in_place = adopted.as_ref().is_some_and(|from| own.contains(from));
    if !adopts_in_place {
        clear_place(engine, &models, context)?;
    }

    // A run that was killed before its contract check has left a build that only it may take up again.
    let is_fit = |model: &&Model| {
        model.candidate.recipe == *recipe && (model.contract == Some(true) || model.candidate.path == *own)
    };
    let mut fit: Vec<_> = models.iter().filter(is_fit).filter(|_| !context.is_forced()).collect();
    fit.sort_by_key(|model| model.candidate.path != *own);
    let mut damage = None;
    for model in fit {
        let from = model.candidate.path.join(engine.backend.file())?;
        match Source::at(from, engine, context)? {
            Some(source) if source.engine == model.engine => {
                damage.into_iter().for_each(terminal::warn);
                return Ok(Some(Source {
                    origin: (model.contract == Some(true)).then_some(model.origin),
                    ..source
                }));
            }
            Some(source) => {
                damage = damage.or(Some(format!(
                    "{} cannot be reused: {}",
                    source.from,
                    shared_damage(model, &models, context)
                )))
            }
            None => {}
        }
    }
    if let Some(damage) = damage {
        if !wishes.set_aside {
            return Err(Error::failed(damage)
                .hint("`stagelog restore` brings the recorded engines back, and --force builds a new one"));
        }
        terminal::warn(damage);
    }
    engine
        .reuse_from
        .as_ref()
        .zip(adopted)
        .map(|(adoption, from)| adopt(adoption, from, engine, context))
        .transpose()
}

fn adopt(adoption: &Adoption, from: StagePath, engine: &Engine, context: &Context<'_>) -> Result<Source> {
    let from = if context.locate(&from).is_dir() { from.join(engine.backend.file())? } else { from };
    let source = Source::at(from.clone(), engine, context)?;
    let source = source.ok_or_else(|| {
        Error::bad_input(format!("there is no engine at {from}"))
            .hint("correct `reuse_from`, or remove it to build one")
    })?;
    match parse_pin(Some(&adoption.sha256))?.filter(|&pin| pin != source.engine) {
        Some(pin) => {
            Err(Error::bad_input(format!("{from} has the SHA-256 {}, but is pinned to {pin}", source.engine))
                .hint("it is not the engine that you meant; remove `reuse_from` to build one"))
        }
        None => Ok(source),
    }
}

/// Stops at a folder that is not exactly as the ledger has it, unless the user wants it set aside.
fn clear_place(engine: &Engine, models: &[Model], context: &Context<'_>) -> Result<()> {
    let path = &context.spec().outputs[0].path;
    let place = context.locate(path);
    let Some(found) = context.look(path, &place)? else { return Ok(()) };
    let model = models.iter().find(|model| model.candidate.path == *path);
    let finished = context
        .last_run()?
        .and_then(|last| last.finished.outputs.into_iter().find(|output| output.path == *path));
    let is_known = model.is_some_and(|model| model.candidate.digest == found.artifact.digest)
        || finished.as_ref().is_some_and(|finished| finished.is_same_as(&found.artifact));
    if is_known || found.manifest.as_ref().is_some_and(|entries| entries.is_empty()) {
        return Ok(());
    }
    if context.wishes().set_aside {
        return context.set_aside(&place);
    }

    let names: Vec<_> = found.manifest.iter().flatten().map(|(name, _)| name.to_string()).collect();
    let size = |name: &String| {
        format!(
            "{name} ({})",
            indicatif::HumanBytes(fs::metadata(place.join(name)).map_or(0, |file| file.len()))
        )
    };
    let mut facts = vec![format!(
        "it has {}",
        if names.is_empty() {
            "no entries".into()
        } else {
            some_of(&names.iter().map(size).collect::<Vec<_>>(), 10)
        }
    )];
    let lacking: Vec<_> = [engine.backend.file(), MANIFEST, PROFILE, CONFIG]
        .into_iter()
        .filter(|name| found.file(name).is_none())
        .collect();
    facts.extend((!lacking.is_empty()).then(|| format!("it lacks {}", lacking.join(", "))));
    match model {
        Some(model)
            if model
                .candidate
                .files
                .iter()
                .any(|(name, &digest)| found.file(name).is_some_and(|found| found != digest)) =>
        {
            facts.push(shared_damage(model, models, context));
        }
        Some(_) => facts.extend(
            finished
                .iter()
                .flat_map(|finished| context.changes(finished, &found))
                .filter(|_| lacking.is_empty()),
        ),
        None => facts.push("the ledger has no build of it".to_owned()),
    }
    Err(Error::bad_input(format!(
        "{path} is partial or has changed, and is neither trusted nor overwritten: {}",
        facts.join("; ")
    ))
    .hint("`stagelog run --set-aside` moves it out of the way; `reuse_from` adopts an engine that you trust"))
}

/// Names every path that an edit to `damaged`'s engine has reached.
fn shared_damage(damaged: &Model, models: &[Model], context: &Context<'_>) -> String {
    let files = |model: &Model| {
        let paths = model
            .candidate
            .files
            .iter()
            .filter_map(|(name, &digest)| Some((model.candidate.path.join(name).ok()?, digest)));
        paths
            .filter_map(|(path, digest)| Some((fs::metadata(context.locate(&path)).ok()?, path, digest)))
            .collect::<Vec<_>>()
    };
    let mut changed = files(damaged);
    changed.retain(|(_, path, digest)| {
        objects::hash_file(&context.locate(path)).is_ok_and(|found| found.digest != *digest)
    });
    let is_changed = |file: &fs::Metadata| {
        changed.iter().any(|(other, ..)| (other.dev(), other.ino()) == (file.dev(), file.ino()))
    };
    let sharing: Vec<_> = models
        .iter()
        .flat_map(files)
        .filter(|(file, ..)| is_changed(file))
        .map(|(_, path, _)| path.to_string())
        .collect();
    let unknown =
        changed.iter().map(|(file, ..)| file.nlink()).sum::<u64>().saturating_sub(sharing.len() as u64);
    let others = if unknown > 0 {
        format!(", and in {} elsewhere", terminal::count(unknown, "link"))
    } else {
        String::new()
    };
    format!(
        "the engine is no longer {:.12}, and the change is in {}{others}",
        damaged.engine,
        sharing.join(", ")
    )
}

impl Source {
    /// `None` if nothing is there.
    fn at(from: StagePath, engine: &Engine, context: &Context<'_>) -> Result<Option<Self>> {
        let place = context.locate(&from);
        let Some(main) = files::if_present(place.canonicalize()).doing("read", &place)? else {
            return Ok(None);
        };
        let names = candidate::engine_files(engine.backend, files::parent(&place)).into_iter();
        let files: Vec<_> = names
            .map(|name| {
                (name, if name == engine.backend.file() { main.clone() } else { place.with_file_name(name) })
            })
            .collect();
        let digests =
            files.iter().map(|(name, place)| Ok((name.to_string(), objects::hash_file(place)?.digest)));
        let engine = candidate::engine_hash(&digests.collect::<Result<Files>>()?);
        Ok(Some(Self { from, files, engine, origin: None }))
    }

    /// Puts the engine into `folder`, which will be at `path`.
    pub fn link_into(&self, folder: &Path, path: &StagePath) -> Result<HardlinkReused> {
        let mut copied = false;
        for (name, place) in &self.files {
            if let Err(cause) = fs::hard_link(place, folder.join(name)) {
                reflink_copy::reflink_or_copy(place, folder.join(name)).doing("copy", place)?;
                terminal::note(format_args!(
                    "copied {} to {path}, because it cannot be linked there: {cause}",
                    self.from
                ));
                copied = true;
            }
        }
        let cache = self.files[0].1.with_file_name(TIMING_CACHE);
        if cache.is_file() {
            fs::copy(&cache, folder.join(TIMING_CACHE)).doing("copy", &cache)?;
        }
        let reused = HardlinkReused::builder()
            .engine(self.engine)
            .from(self.from.as_str())
            .to(path.join(self.files[0].0)?.as_str());
        Ok(reused.copied(copied).maybe_origin(self.origin).build())
    }

    pub fn report(&self, mut reused: HardlinkReused, candidate: Candidate, context: &mut Context<'_>) {
        if self.origin.is_none() {
            context.emit(EngineAdopted::builder().engine(self.engine).from(self.from.as_str()).build());
        }
        reused.candidate = Some(candidate);
        context.emit(reused);
    }
}

/// Says in the folder where its engine came from. A replay that builds the same engine says so too,
/// or it could never be identical.
pub fn note(
    folder: &Path,
    engine: Digest,
    reused: Option<&HardlinkReused>,
    context: &Context<'_>,
) -> Result<()> {
    if let Some(reused) = reused.filter(|reused| reused.engine != engine) {
        return Err(Error::failed(format!("{} changed while it was being reused", reused.from)));
    }
    let replayed = context.recording().is_none().then(|| context.last_run()).transpose()?.flatten();
    let recorded = replayed.and_then(|run| run.reported::<HardlinkReused>(HardlinkReused::KIND).next());
    match reused.or(recorded.as_ref()).filter(|reused| reused.engine == engine && reused.from != reused.to) {
        Some(HardlinkReused { from, copied, .. }) => candidate::write_json(
            &folder.join(NOTE),
            &json!({ "engine_sha256": engine, "from": from, "hardlink": !copied }),
        ),
        None => Ok(()),
    }
}
