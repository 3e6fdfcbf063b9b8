//! Finds an engine that need not be built again.
//!
//! Invariant: no file is reused, and no folder replaced, unless its digest is the one in the ledger or in a pin. A
//! hardlink shares every later edit, so the check is made anew each time.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{
    Digest, StagePath,
    body::{Candidate, EngineAdopted, EngineResumed, HardlinkReused, Recipe},
};
use serde::Serialize;
use stagelog_replay::models::Model;

use super::{
    EngineKind, EngineReuseError,
    candidate::{self, EngineFiles, TIMING_CACHE, WEIGHTS},
    guard::{self, SharedDamage},
    settings::EngineBackend,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        hashing, notice,
        os::files,
    },
    formats::onnx,
    kinds::parse_pin,
    stage::Context,
};

/// The file in a candidate that says where a reused engine came from.
const NOTE: &str = "engine-reuse.json";

/// An engine that may stand in for a build. Its files have just been hashed.
pub struct ReusableEngine {
    on_disk: EngineOnDisk,
    basis: ReuseBasis,
}

/// Why an engine may stand in for a build.
enum ReuseBasis {
    /// The event `origin` vouches for it, and it has passed its contract check.
    Checked { origin: u64 },
    /// The event `origin` vouches for it. It is the stage's own, and has yet to pass its contract check.
    Unchecked { origin: u64 },
    /// The user vouches for it, with the pin of `reuse_from`.
    Adopted,
}

/// The files of an engine, and the hash that they have.
struct EngineOnDisk {
    /// The main file, as events name it.
    from: StagePath,
    /// All files. The main one is first.
    files: Vec<ReusedFile>,
    hash: Digest,
}

struct ReusedFile {
    /// The name that the file has in a candidate.
    name: &'static str,
    place: PathBuf,
}

/// Makes sure that the stage's own folder may be replaced, and looks for an engine of this recipe.
pub fn find(settings: &EngineKind, recipe: &Recipe, context: &Context<'_>) -> Result<Option<ReusableEngine>> {
    let Some(recording) = context.recording() else { return Ok(None) };
    let models = recording.models()?;
    let own_path = &context.spec().outputs[0].path;
    let adopted_path = match &settings.reuse_from {
        Some(adoption) => Some(context.name(&adoption.path)?),
        None => None,
    };
    let adopts_in_place = adopted_path.as_ref().is_some_and(|from| own_path.contains(from));
    // An engine that is adopted where it stands is not in the ledger yet. Its pin is checked instead.
    if !adopts_in_place {
        guard::clear_place(settings, &models, context)?;
    }

    if !context.is_forced()
        && let Some(engine) = find_in_ledger(settings, recipe, &models, context)?
    {
        return Ok(Some(engine));
    }
    if let Some(adoption) = &settings.reuse_from
        && let Some(from) = adopted_path
    {
        let on_disk = adopt(from, &adoption.sha256, settings.backend, context)?;
        return Ok(Some(ReusableEngine { on_disk, basis: ReuseBasis::Adopted }));
    }
    Ok(None)
}

/// Looks for a candidate of this recipe whose engine is unchanged. If all that are there have been edited, it stops
/// the run, unless the user has passed `--set-aside`.
fn find_in_ledger(
    settings: &EngineKind,
    recipe: &Recipe,
    models: &[Model],
    context: &Context<'_>,
) -> Result<Option<ReusableEngine>> {
    let own_path = &context.spec().outputs[0].path;
    let mut first_damage = None;
    for model in models_of_recipe(models, recipe, own_path) {
        let from = model.candidate.path.join(settings.backend.file())?;
        let Some(on_disk) = EngineOnDisk::at(&from, settings.backend, context)? else { continue };
        if on_disk.hash == model.engine {
            if let Some(damage) = first_damage {
                notice::warn(damage);
            }
            let basis = if model.contract == Some(true) {
                ReuseBasis::Checked { origin: model.origin }
            } else {
                ReuseBasis::Unchecked { origin: model.origin }
            };
            return Ok(Some(ReusableEngine { on_disk, basis }));
        }
        // A run that was killed as it was about to replace its folder has left the older engine there. That is no
        // damage: the guard has found the folder whole.
        let was_never_published = model.candidate.path == *own_path && model.folder.is_none();
        if !was_never_published && first_damage.is_none() {
            let damage = SharedDamage::find(model, models, context);
            first_damage = Some(EngineReuseError::Edited { from, damage });
        }
    }

    if let Some(damage) = first_damage {
        if !context.run_options().set_aside {
            return Err(damage.into());
        }
        notice::warn(damage);
    }
    Ok(None)
}

/// Returns the candidates that the stage may reuse, with its own first.
fn models_of_recipe<'a>(models: &'a [Model], recipe: &Recipe, own_path: &StagePath) -> Vec<&'a Model> {
    let mut usable = Vec::new();
    for model in models {
        // A run that was killed before its contract check has left a build that only its stage may take up again.
        let is_allowed = model.contract == Some(true) || model.candidate.path == *own_path;
        if is_allowed && model.candidate.recipe == *recipe {
            usable.push(model);
        }
    }
    usable.sort_by_key(|model| model.candidate.path != *own_path);
    usable
}

/// Checks the engine that `reuse_from` names, as a file or as the folder that holds it.
fn adopt(
    mut from: StagePath,
    pin: &str,
    backend: EngineBackend,
    context: &Context<'_>,
) -> Result<EngineOnDisk> {
    if context.locate(&from).is_dir() {
        from = from.join(backend.file())?;
    }
    let Some(engine) = EngineOnDisk::at(&from, backend, context)? else {
        return Err(EngineReuseError::NothingToAdopt { from }.into());
    };
    if backend == EngineBackend::OnnxRuntime {
        let model = onnx::OnnxModel::read(&engine.main_file().place).map_err(|error| error.at(&from))?;
        if let Some(name) = model.weights.into_iter().find(|name| name != WEIGHTS) {
            return Err(EngineReuseError::WeightsElsewhere { from, name }.into());
        }
    }
    let pin = parse_pin(pin)?;
    if pin != engine.hash {
        let has_weights = engine.files.len() > 1;
        return Err(
            EngineReuseError::NotThePinnedEngine { from, found: engine.hash, pin, has_weights }.into()
        );
    }
    Ok(engine)
}

impl EngineOnDisk {
    /// Hashes the engine whose main file is `from`. Returns `None` if nothing is there.
    fn at(from: &StagePath, backend: EngineBackend, context: &Context<'_>) -> Result<Option<Self>> {
        let main_place = context.locate(from);
        let Some(real_main_place) =
            files::if_present(main_place.canonicalize()).doing("read", &main_place)?
        else {
            return Ok(None);
        };
        let mut found = Vec::new();
        let mut digests = EngineFiles::new();
        for name in candidate::engine_file_names(backend, files::parent(&main_place)) {
            let place = if name == backend.file() {
                real_main_place.clone()
            } else {
                main_place.with_file_name(name)
            };
            digests.insert(name.to_owned(), hashing::hash_file(&place)?.digest);
            found.push(ReusedFile { name, place });
        }
        Ok(Some(Self { from: from.clone(), files: found, hash: candidate::engine_hash(&digests) }))
    }

    fn main_file(&self) -> &ReusedFile {
        &self.files[0]
    }
}

impl ReusableEngine {
    /// Puts the engine into `folder`, which will be at `path`. Returns the event for that, with no candidate yet.
    pub fn link_into(&self, folder: &Path, path: &StagePath) -> Result<HardlinkReused> {
        let engine = &self.on_disk;
        let mut copied = false;
        for ReusedFile { name, place } in &engine.files {
            if let Err(cause) = fs::hard_link(place, folder.join(name)) {
                reflink_copy::reflink_or_copy(place, folder.join(name)).doing("copy", place)?;
                notice::note(format_args!(
                    "copied {} to {path}, because it cannot be linked there: {cause}",
                    engine.from
                ));
                copied = true;
            }
        }
        let cache = engine.main_file().place.with_file_name(TIMING_CACHE);
        if cache.is_file() {
            fs::copy(&cache, folder.join(TIMING_CACHE)).doing("copy", &cache)?;
        }

        let origin = match self.basis {
            ReuseBasis::Checked { origin } | ReuseBasis::Unchecked { origin } => Some(origin),
            ReuseBasis::Adopted => None,
        };
        let reused = HardlinkReused::builder()
            .engine(engine.hash)
            .from(engine.from.as_str())
            .to(path.join(engine.main_file().name)?.as_str())
            .copied(copied)
            .maybe_origin(origin);
        Ok(reused.build())
    }

    /// Emits the events that say how `candidate` came by its engine. `reused` is what [`Self::link_into`] returned.
    pub fn report(&self, mut reused: HardlinkReused, candidate: Candidate, context: &mut Context<'_>) {
        let engine = &self.on_disk;
        match self.basis {
            ReuseBasis::Unchecked { origin } => {
                context.emit(
                    EngineResumed::builder().engine(engine.hash).origin(origin).candidate(candidate).build(),
                );
            }
            ReuseBasis::Checked { .. } => {
                reused.candidate = Some(candidate);
                context.emit(reused);
            }
            ReuseBasis::Adopted => {
                context.emit(EngineAdopted::builder().engine(engine.hash).from(engine.from.as_str()).build());
                reused.candidate = Some(candidate);
                context.emit(reused);
            }
        }
    }
}

/// The content of [`NOTE`].
#[derive(Serialize)]
struct ReuseNote<'a> {
    engine_sha256: Digest,
    from: &'a str,
    hardlink: bool,
}

/// Says in `folder` where its engine, which has the hash `engine`, came from. A replay that builds the same engine
/// writes the recorded run's note, or its folder could never be identical.
pub fn write_note(
    folder: &Path,
    engine: Digest,
    reused: Option<&HardlinkReused>,
    context: &Context<'_>,
) -> Result<()> {
    if let Some(reused) = reused {
        if reused.engine != engine {
            return Err(EngineReuseError::ChangedMeanwhile { from: reused.from.clone() }.into());
        }
        return write_note_for(reused, folder);
    }
    if let Some((run, _)) = context.replayed()
        && let Some(recorded) = run.reported::<HardlinkReused>(HardlinkReused::KIND).next()
        && recorded.engine == engine
    {
        return write_note_for(&recorded, folder);
    }
    Ok(())
}

fn write_note_for(reused: &HardlinkReused, folder: &Path) -> Result<()> {
    // An engine that stays in its own candidate came from nowhere else.
    if reused.from == reused.to {
        return Ok(());
    }
    let note = ReuseNote { engine_sha256: reused.engine, from: &reused.from, hardlink: !reused.copied };
    candidate::write_json(&folder.join(NOTE), &note)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note_for(from: &str, to: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        let reused =
            HardlinkReused::builder().engine(Digest::of("plan")).from(from).to(to).copied(false).build();
        write_note_for(&reused, folder.path()).unwrap();
        fs::read_to_string(folder.path().join(NOTE)).ok()
    }

    #[test]
    fn the_bytes_of_the_note_never_change() {
        let promised =
            serde_json::json!({ "engine_sha256": Digest::of("plan"), "from": "a/m", "hardlink": true });
        assert_eq!(note_for("a/m", "b/m").unwrap(), stagelog_replay::snapshot::render(&promised));
    }

    #[test]
    fn an_engine_that_stays_in_its_place_gets_no_note() {
        assert_eq!(note_for("a/m", "a/m"), None);
    }
}
