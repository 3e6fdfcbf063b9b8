//! The projection of engines: which candidates there are, how their checks went, and where they are
//! installed.

use ledger_schema::{
    Body, Digest, StageName,
    body::{Candidate, Check, EngineChecked, EngineInstalled, HardlinkReused, ImageResolved},
};
use serde::{Deserialize, Serialize};

use crate::{
    Logged, Store, StoreError,
    store::{Space, Table},
};

/// The latest that the log says about one candidate folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Model {
    /// The stage that made it.
    pub stage: Option<StageName>,
    /// The folder, and its recipe.
    pub candidate: Candidate,
    /// The image that its stage had.
    pub image: Option<ImageResolved>,
    /// The engine's hash.
    pub engine: Digest,
    /// The index of the event that built the engine, or else adopted it.
    pub origin: u64,
    /// The file that the engine was linked or copied from, unless it was built here.
    pub reused_from: Option<String>,
    /// The digest of the folder when it was checked.
    pub folder: Option<Digest>,
    /// Whether it passed its contract check, if it had one.
    pub contract: Option<bool>,
    /// Whether it passed its smoke run, if it had one.
    pub smoke: Option<bool>,
}

/// Each candidate, by its folder's path.
const MODELS: Table<Model> = Table::new(Space::Models);
/// The index of the latest event that adopted each engine, by the engine's hash.
const ADOPTIONS: Table<u64> = Table::new(Space::Adoptions);
/// The latest install of each version, by its repository, name and version.
const INSTALLS: Table<EngineInstalled> = Table::new(Space::Installs);

pub(crate) fn fold(store: &mut impl Store, logged: &Logged) -> Result<(), StoreError> {
    match logged.witnessed() {
        Some(Body::EngineBuilt(built)) => {
            if let Some(candidate) = &built.candidate {
                let model = unchecked_model(store, logged, candidate, built.engine, logged.index())?;
                put_model(store, &model);
            }
        }
        Some(Body::EngineResumed(resumed)) => {
            let model = unchecked_model(store, logged, &resumed.candidate, resumed.engine, resumed.origin)?;
            put_model(store, &model);
        }
        Some(Body::HardlinkReused(reused)) => fold_reuse(store, logged, reused)?,
        Some(Body::EngineAdopted(adopted)) => {
            ADOPTIONS.put(store, &[adopted.engine.as_bytes()], &logged.index())
        }
        Some(Body::EngineChecked(checked)) => fold_check(store, checked)?,
        Some(Body::EngineInstalled(installed)) => {
            // The version is padded with zeros, so that the keys sort as the numbers do.
            let place = format!("{}/{}/{:020}", installed.repository, installed.name, installed.version);
            INSTALLS.put(store, &[place.as_bytes()], installed);
        }
        _ => {}
    }
    Ok(())
}

/// Describes a candidate that an event has just filled with an engine. Its checks are still to come.
fn unchecked_model(
    store: &impl Store,
    logged: &Logged,
    candidate: &Candidate,
    engine: Digest,
    origin: u64,
) -> Result<Model, StoreError> {
    Ok(Model {
        stage: logged.event().stage.clone(),
        image: crate::history::image_in_use(store, logged.event())?,
        candidate: candidate.clone(),
        engine,
        origin,
        reused_from: None,
        folder: None,
        contract: None,
        smoke: None,
    })
}

fn put_model(store: &mut impl Store, model: &Model) {
    MODELS.put(store, &[model.candidate.path.as_str().as_bytes()], model);
}

fn fold_reuse(store: &mut impl Store, logged: &Logged, reused: &HardlinkReused) -> Result<(), StoreError> {
    let Some(candidate) = &reused.candidate else { return Ok(()) };
    // A reuse that names no origin rests on an adoption.
    let adoption = ADOPTIONS.get(store, &[reused.engine.as_bytes()])?;
    let Some(origin) = reused.origin.or(adoption) else { return Ok(()) };

    let mut model = unchecked_model(store, logged, candidate, reused.engine, origin)?;
    if reused.from != reused.to {
        model.reused_from = Some(reused.from.clone());
    }
    put_model(store, &model);
    Ok(())
}

fn fold_check(store: &mut impl Store, checked: &EngineChecked) -> Result<(), StoreError> {
    let Some(mut model) = MODELS.get(store, &[checked.candidate.as_str().as_bytes()])? else { return Ok(()) };
    // A check says nothing about another engine that the same folder holds by now.
    if model.engine != checked.engine {
        return Ok(());
    }
    match checked.check {
        Check::Contract => model.contract = Some(checked.passed),
        Check::Smoke => model.smoke = Some(checked.passed),
        _ => {}
    }
    model.folder = Some(checked.folder);
    put_model(store, &model);
    Ok(())
}

/// Every candidate, by path.
pub fn models(store: &impl Store) -> Result<Vec<Model>, StoreError> {
    MODELS.all(store)
}

/// The latest install of each version, by repository, name and version.
pub fn installs(store: &impl Store) -> Result<Vec<EngineInstalled>, StoreError> {
    INSTALLS.all(store)
}
