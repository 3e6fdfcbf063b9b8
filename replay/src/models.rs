//! The projection of engines: which candidates there are, how their checks went, and where they are
//! installed.

use ledger_schema::{
    Body, Digest, StageName,
    body::{Candidate, Check, EngineInstalled, ImageResolved},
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
    /// Whether it passed its contract check, if it had one.
    pub contract: Option<bool>,
    /// Whether it passed its smoke run, if it had one.
    pub smoke: Option<bool>,
}

const MODELS: Table<Model> = Table::new(Space::Models);
const ORIGINS: Table<u64> = Table::new(Space::Origins);
const INSTALLS: Table<EngineInstalled> = Table::new(Space::Installs);

pub(crate) fn fold(store: &mut impl Store, logged: &Logged) -> Result<(), StoreError> {
    let (engine, candidate, reused_from) = match logged.witnessed() {
        Some(Body::EngineBuilt(built)) => (built.engine, built.candidate.as_ref(), None),
        Some(Body::EngineAdopted(adopted)) => (adopted.engine, None, None),
        Some(Body::HardlinkReused(reused)) => (reused.engine, reused.candidate.as_ref(), Some(&reused.from)),
        Some(Body::EngineChecked(checked)) => {
            let key = [checked.candidate.as_str().as_bytes()];
            if let Some(mut model) = MODELS.get(store, &key)?.filter(|model| model.engine == checked.engine) {
                match checked.check {
                    Check::Contract => model.contract = Some(checked.passed),
                    _ => model.smoke = Some(checked.passed),
                }
                MODELS.put(store, &key, &model);
            }
            return Ok(());
        }
        Some(Body::EngineInstalled(installed)) => {
            let place = format!("{}/{}/{:020}", installed.repository, installed.name, installed.version);
            INSTALLS.put(store, &[place.as_bytes()], installed);
            return Ok(());
        }
        _ => return Ok(()),
    };
    let origin = ORIGINS.get(store, &[engine.as_bytes()])?.unwrap_or(logged.index());
    ORIGINS.put(store, &[engine.as_bytes()], &origin);
    if let Some(candidate) = candidate {
        let model = Model {
            stage: logged.event().stage.clone(),
            image: crate::history::image_in_use(store, logged.event())?,
            candidate: candidate.clone(),
            engine,
            origin,
            reused_from: reused_from.cloned(),
            contract: None,
            smoke: None,
        };
        MODELS.put(store, &[candidate.path.as_str().as_bytes()], &model);
    }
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
