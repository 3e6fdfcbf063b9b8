//! No engine is installed unchecked, or reused from nowhere.

use ledger_schema::{
    Body, Digest,
    body::{Candidate, Check, Recipe},
};
use serde::{Deserialize, Serialize};

use super::Violation;
use crate::{
    Store,
    store::{Space, Table},
};

/// What has ever been witnessed of one engine hash.
#[derive(Default, Serialize, Deserialize)]
struct Merits {
    adopted: bool,
    contract: bool,
    smoke: bool,
}

/// An event that brought an engine into the ledger.
#[derive(Serialize, Deserialize)]
enum Origin {
    Built(Digest, Option<Box<Recipe>>),
    Adopted(Digest),
}

const MERITS: Table<Merits> = Table::new(Space::Merits);
const ORIGINS: Table<Origin> = Table::new(Space::Origins);

pub(super) fn check(store: &mut impl Store, index: u64, body: &Body) -> Result<(), Violation> {
    match body {
        Body::EngineBuilt(built) => {
            let recipe = built.candidate.as_ref().map(|candidate| candidate.recipe.clone().into());
            ORIGINS.put(store, &[&index.to_be_bytes()], &Origin::Built(built.engine, recipe));
            Ok(())
        }
        Body::EngineAdopted(adopted) => {
            ORIGINS.put(store, &[&index.to_be_bytes()], &Origin::Adopted(adopted.engine));
            credit(store, adopted.engine, |merits| merits.adopted = true)
        }
        Body::EngineChecked(checked) if checked.passed => credit(store, checked.engine, |merits| {
            merits.contract |= checked.check == Check::Contract;
            merits.smoke |= checked.check == Check::Smoke;
        }),
        Body::EngineResumed(resumed) => {
            origin(store, resumed.origin, resumed.engine, Some(&resumed.candidate)).map(drop)
        }
        Body::HardlinkReused(reused) => {
            let merits = merits(store, reused.engine)?;
            let origin =
                reused.origin.map(|index| origin(store, index, reused.engine, reused.candidate.as_ref()));
            let is_founded = if let Some(Origin::Built(..)) = origin.transpose()? {
                merits.contract
            } else {
                merits.adopted
            };
            if is_founded { Ok(()) } else { Err(Violation::UnfoundedReuse(reused.engine)) }
        }
        Body::EngineInstalled(installed) => match merits(store, installed.engine)? {
            Merits { contract: false, .. } => {
                Err(Violation::UncheckedInstall(installed.engine, Check::Contract))
            }
            Merits { smoke: false, .. } => Err(Violation::UncheckedInstall(installed.engine, Check::Smoke)),
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

fn merits(store: &impl Store, engine: Digest) -> Result<Merits, Violation> {
    Ok(MERITS.get(store, &[engine.as_bytes()])?.unwrap_or_default())
}

fn credit(store: &mut impl Store, engine: Digest, earn: impl FnOnce(&mut Merits)) -> Result<(), Violation> {
    let mut merits = merits(store, engine)?;
    earn(&mut merits);
    MERITS.put(store, &[engine.as_bytes()], &merits);
    Ok(())
}

/// The event at `index`, which must have adopted this engine, or built it by the candidate's recipe.
fn origin(
    store: &impl Store,
    index: u64,
    engine: Digest,
    candidate: Option<&Candidate>,
) -> Result<Origin, Violation> {
    let fits = |origin: &Origin| match origin {
        Origin::Built(built, recipe) => {
            *built == engine && recipe.as_deref() == candidate.map(|candidate| &candidate.recipe)
        }
        Origin::Adopted(adopted) => *adopted == engine,
    };
    ORIGINS.get(store, &[&index.to_be_bytes()])?.filter(fits).ok_or(Violation::WrongOrigin(engine, index))
}

#[cfg(test)]
mod tests {
    use ledger_schema::{
        Draft, StagePath,
        body::{
            DeviceClass, EngineAdopted, EngineBuilt, EngineChecked, EngineInstalled, EngineResumed,
            HardlinkReused,
        },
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
            log.push(match word.ends_with("-said") {
                true => Draft::asserted(body.kind(), &serde_json::to_string(&body).unwrap()).unwrap(),
                false => Draft::witnessed(&body),
            });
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
