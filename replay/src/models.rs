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
    /// The digest of the folder when it was checked.
    pub folder: Option<Digest>,
    /// Whether it passed its contract check, if it had one.
    pub contract: Option<bool>,
    /// Whether it passed its smoke run, if it had one.
    pub smoke: Option<bool>,
}

const MODELS: Table<Model> = Table::new(Space::Models);
const ADOPTIONS: Table<u64> = Table::new(Space::Adoptions);
const INSTALLS: Table<EngineInstalled> = Table::new(Space::Installs);

pub(crate) fn fold(store: &mut impl Store, logged: &Logged) -> Result<(), StoreError> {
    let (engine, candidate, origin, reused_from) = match logged.witnessed() {
        Some(Body::EngineBuilt(built)) => {
            (built.engine, built.candidate.as_ref(), Some(logged.index()), None)
        }
        Some(Body::EngineResumed(resumed)) => {
            (resumed.engine, Some(&resumed.candidate), Some(resumed.origin), None)
        }
        Some(Body::HardlinkReused(reused)) => {
            let origin = reused.origin.or(ADOPTIONS.get(store, &[reused.engine.as_bytes()])?);
            (
                reused.engine,
                reused.candidate.as_ref(),
                origin,
                Some(&reused.from).filter(|&from| *from != reused.to),
            )
        }
        Some(Body::EngineAdopted(adopted)) => {
            ADOPTIONS.put(store, &[adopted.engine.as_bytes()], &logged.index());
            return Ok(());
        }
        Some(Body::EngineChecked(checked)) => {
            let key = [checked.candidate.as_str().as_bytes()];
            if let Some(mut model) = MODELS.get(store, &key)?.filter(|model| model.engine == checked.engine) {
                match checked.check {
                    Check::Contract => model.contract = Some(checked.passed),
                    Check::Smoke => model.smoke = Some(checked.passed),
                    _ => {}
                }
                model.folder = Some(checked.folder);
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
    if let Some((candidate, origin)) = candidate.zip(origin) {
        let model = Model {
            stage: logged.event().stage.clone(),
            image: crate::history::image_in_use(store, logged.event())?,
            candidate: candidate.clone(),
            engine,
            origin,
            reused_from: reused_from.cloned(),
            folder: None,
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
