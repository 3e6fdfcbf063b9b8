//! Finds an engine that need not be built again.
//!
//! Invariant: no file is reused, and no folder replaced, unless its digest is the one in the ledger or
//! in a pin. A hardlink shares every later edit, so the check is made anew each time.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{
    Digest, StagePath,
    body::{Candidate, EngineAdopted, EngineResumed, HardlinkReused, Recipe},
};
use serde_json::json;
use stagelog_replay::models::Model;

use super::{
    Engine,
    candidate::{self, Files, TIMING_CACHE, WEIGHTS},
    guard::{clear_place, shared_damage},
    settings::{Adoption, Backend},
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing, notice,
        os::files,
    },
    formats::onnx,
    kinds::parse_pin,
    stage::Context,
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
    /// It is the stage's own, and has yet to pass its contract check.
    is_unchecked: bool,
}

/// Makes sure that the stage's own folder may be replaced, and looks for an engine of this recipe.
pub fn find(engine: &Engine, recipe: &Recipe, context: &Context<'_>) -> Result<Option<Source>> {
    let Some(recording) = context.recording() else { return Ok(None) };
    let (models, own, run_options) =
        (recording.models()?, &context.spec().outputs[0].path, context.run_options());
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
                damage.into_iter().for_each(notice::warn);
                return Ok(Some(Source {
                    origin: Some(model.origin),
                    is_unchecked: model.contract != Some(true),
                    ..source
                }));
            }
            // A run was killed as it was about to replace the folder, which has been found whole.
            Some(_) if model.candidate.path == *own && model.folder.is_none() => {}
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
        if !run_options.set_aside {
            return Err(Error::failed(damage).old_hint(
                "`stagelog restore` brings the recorded engines back, and --force builds a new one",
            ));
        }
        notice::warn(damage);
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
            .old_hint("correct `reuse_from`, or remove it to build one")
    })?;
    if engine.backend == Backend::OnnxRuntime {
        let weights = onnx::Model::read(&source.files[0].1).map_err(|error| error.at(&from))?.weights;
        if let Some(name) = weights.iter().find(|&name| name != WEIGHTS) {
            return Err(Error::bad_input(format!(
                "{from} keeps weights in {name}, where an engine has only {WEIGHTS}"
            ))
            .old_hint("remove `reuse_from` to build one"));
        }
    }
    let Some(pin) = parse_pin(Some(&adoption.sha256))?.filter(|&pin| pin != source.engine) else {
        return Ok(source);
    };
    let error =
        Error::bad_input(format!("{from} has the engine hash {}, but is pinned to {pin}", source.engine));
    Err(error.old_hint(match source.files.len() {
        1 => "it is not the engine that you meant; remove `reuse_from` to build one",
        _ => "with a file of weights, the hash covers both files; if you trust them, pin that hash",
    }))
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
            files.iter().map(|(name, place)| Ok((name.to_string(), hashing::hash_file(place)?.digest)));
        let engine = candidate::engine_hash(&digests.collect::<Result<Files>>()?);
        Ok(Some(Self { from, files, engine, origin: None, is_unchecked: false }))
    }

    /// Puts the engine into `folder`, which will be at `path`.
    pub fn link_into(&self, folder: &Path, path: &StagePath) -> Result<HardlinkReused> {
        let mut copied = false;
        for (name, place) in &self.files {
            if let Err(cause) = fs::hard_link(place, folder.join(name)) {
                reflink_copy::reflink_or_copy(place, folder.join(name)).doing("copy", place)?;
                notice::note(format_args!(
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
        if let Some(origin) = self.origin.filter(|_| self.is_unchecked) {
            return context.emit(
                EngineResumed::builder().engine(self.engine).origin(origin).candidate(candidate).build(),
            );
        }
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
    let recorded =
        context.replayed().and_then(|(run, _)| run.reported::<HardlinkReused>(HardlinkReused::KIND).next());
    match reused.or(recorded.as_ref()).filter(|reused| reused.engine == engine && reused.from != reused.to) {
        Some(HardlinkReused { from, copied, .. }) => candidate::write_json(
            &folder.join(NOTE),
            &json!({ "engine_sha256": engine, "from": from, "hardlink": !copied }),
        ),
        None => Ok(()),
    }
}
