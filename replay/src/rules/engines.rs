//! No engine is installed unchecked, or reused from nowhere.

use ledger_schema::{
    Body, Digest,
    body::{Candidate, Check, HardlinkReused, Recipe},
};
use serde::{Deserialize, Serialize};

use super::Violation;
use crate::{
    Store,
    store::{Space, Table},
};

/// What the log has shown so far of the engine with one hash.
#[derive(Default, Serialize, Deserialize)]
struct EngineRecord {
    /// The engine was built before there was a ledger, and has been adopted.
    adopted: bool,
    /// The engine has passed a contract check.
    contract: bool,
    /// The engine has passed a smoke run.
    smoke: bool,
}

/// How one event brought an engine into the ledger.
#[derive(Serialize, Deserialize)]
enum EngineOrigin {
    Built(Digest, Option<Box<Recipe>>),
    Adopted(Digest),
}

/// The record of each engine, by its hash.
const RECORDS: Table<EngineRecord> = Table::new(Space::EngineRecords);
/// Each build and adoption, by the index of its event.
const ORIGINS: Table<EngineOrigin> = Table::new(Space::Origins);

/// Checks an event if it is about an engine, and notes what later events may rely on.
pub(super) fn check(store: &mut impl Store, index: u64, body: &Body) -> Result<(), Violation> {
    match body {
        Body::EngineBuilt(built) => {
            let recipe = built.candidate.as_ref().map(|candidate| Box::new(candidate.recipe.clone()));
            ORIGINS.put(store, &[&index.to_be_bytes()], &EngineOrigin::Built(built.engine, recipe));
        }
        Body::EngineAdopted(adopted) => {
            ORIGINS.put(store, &[&index.to_be_bytes()], &EngineOrigin::Adopted(adopted.engine));
            let mut record = record_of(store, adopted.engine)?;
            record.adopted = true;
            RECORDS.put(store, &[adopted.engine.as_bytes()], &record);
        }
        Body::EngineChecked(checked) if checked.passed => {
            let mut record = record_of(store, checked.engine)?;
            match checked.check {
                Check::Contract => record.contract = true,
                Check::Smoke => record.smoke = true,
                _ => {}
            }
            RECORDS.put(store, &[checked.engine.as_bytes()], &record);
        }
        Body::EngineResumed(resumed) => {
            check_origin(store, resumed.origin, resumed.engine, Some(&resumed.candidate))?;
        }
        Body::HardlinkReused(reused) => check_reuse(store, reused)?,
        Body::EngineInstalled(installed) => check_install(store, installed.engine)?,
        _ => {}
    }
    Ok(())
}

fn record_of(store: &impl Store, engine: Digest) -> Result<EngineRecord, Violation> {
    Ok(RECORDS.get(store, &[engine.as_bytes()])?.unwrap_or_default())
}

/// A built engine may be reused once it has passed its contract check. Any other must have been adopted.
fn check_reuse(store: &impl Store, reused: &HardlinkReused) -> Result<(), Violation> {
    let record = record_of(store, reused.engine)?;
    let is_founded = match reused.origin {
        Some(index) => match check_origin(store, index, reused.engine, reused.candidate.as_ref())? {
            EngineOrigin::Built(..) => record.contract,
            EngineOrigin::Adopted(_) => record.adopted,
        },
        None => record.adopted,
    };
    if is_founded { Ok(()) } else { Err(Violation::UnfoundedReuse(reused.engine)) }
}

fn check_install(store: &impl Store, engine: Digest) -> Result<(), Violation> {
    let record = record_of(store, engine)?;
    if !record.contract {
        return Err(Violation::UncheckedInstall(engine, Check::Contract));
    }
    if !record.smoke {
        return Err(Violation::UncheckedInstall(engine, Check::Smoke));
    }
    Ok(())
}

/// Returns what the event at `index` did, which must be to adopt this engine, or to build it by the candidate's recipe.
fn check_origin(
    store: &impl Store,
    index: u64,
    engine: Digest,
    candidate: Option<&Candidate>,
) -> Result<EngineOrigin, Violation> {
    let Some(origin) = ORIGINS.get(store, &[&index.to_be_bytes()])? else {
        return Err(Violation::WrongOrigin(engine, index));
    };
    let claimed_recipe = candidate.map(|candidate| &candidate.recipe);
    let fits = match &origin {
        EngineOrigin::Built(built, recipe) => *built == engine && recipe.as_deref() == claimed_recipe,
        EngineOrigin::Adopted(adopted) => *adopted == engine,
    };
    if fits { Ok(origin) } else { Err(Violation::WrongOrigin(engine, index)) }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{
        Draft, StagePath,
        body::{DeviceClass, EngineAdopted, EngineBuilt, EngineChecked, EngineInstalled, EngineResumed},
    };

    use super::*;
    use crate::testing::Log;

    /// Each word is an event about one engine. With `other`, it is about another, and with `said`, asserted.
    /// A reuse points to the first word, and with `tuned`, has another recipe.
    fn passes(story: &str) -> bool {
        let mut log = Log::new();
        for word in story.split(' ') {
            let engine = Digest::of([u8::from(word.ends_with("-other"))]);
            let checked = |check| {
                let checked =
                    EngineChecked::builder().engine(engine).candidate(StagePath::project()).folder(engine);
                checked.check(check).passed(!word.ends_with("-failed")).build().into()
            };
            let recipe = Recipe::builder()
                .model(engine)
                .backend("b")
                .provider("p")
                .options(word.ends_with("-tuned").into());
            let recipe = recipe.device(DeviceClass::builder().name("d").build()).build();
            let candidate = Candidate::builder().path(StagePath::project()).source(StagePath::project());
            let candidate = candidate.files(Default::default()).recipe(recipe).build();
            let origin = (!word.ends_with("-unsourced")).then_some(1);
            let body: Body = match word.split('-').next().unwrap() {
                "build" => EngineBuilt::builder()
                    .model(engine)
                    .engine(engine)
                    .backend("b")
                    .candidate(candidate)
                    .build()
                    .into(),
                "adopt" => EngineAdopted::builder().engine(engine).from("a").build().into(),
                "contract" => checked(Check::Contract),
                "smoke" => checked(Check::Smoke),
                "reuse" => HardlinkReused::builder()
                    .engine(engine)
                    .from("a")
                    .to("b")
                    .maybe_origin(origin)
                    .candidate(candidate)
                    .build()
                    .into(),
                "resume" => {
                    EngineResumed::builder().engine(engine).origin(1).candidate(candidate).build().into()
                }
                _ => {
                    let installed =
                        EngineInstalled::builder().engine(engine).config(engine).name("n").version(1);
                    let here = StagePath::project;
                    installed.candidate(here()).repository(here()).files(Default::default()).build().into()
                }
            };
            if word.ends_with("-said") {
                log.push(Draft::asserted(body.kind(), &serde_json::to_string(&body).unwrap()).unwrap());
            } else {
                log.push(Draft::witnessed(&body));
            }
        }
        log.check().is_ok()
    }

    #[test]
    fn an_install_follows_both_passed_checks_of_the_same_engine() {
        assert!(passes("build contract smoke install"));
        assert!(passes("install-said"));
        for flaw in ["failed", "other", "said"] {
            assert!(!passes(&format!("build contract-{flaw} smoke install")));
            assert!(!passes(&format!("build contract smoke-{flaw} install")));
        }
        assert!(!passes("build contract install smoke"));
    }

    #[test]
    fn a_reuse_points_to_a_passed_build_or_an_adoption() {
        assert!(passes("build contract reuse"));
        assert!(passes("adopt reuse") && passes("adopt reuse-unsourced") && passes("build resume"));
        for story in [
            "build contract reuse-unsourced",
            "build contract reuse-tuned",
            "contract build reuse",
            "build resume reuse",
            "build-other resume",
        ] {
            assert!(!passes(story), "{story}");
        }
        for story in
            ["build", "contract", "build contract-failed", "build-said contract", "adopt-other", "adopt-said"]
        {
            assert!(!passes(&format!("{story} reuse")), "{story}");
        }
    }
}
