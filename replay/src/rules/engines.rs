//! No engine is installed unchecked, or reused from nowhere.

use ledger_schema::{Body, Digest, body::Check};
use serde::{Deserialize, Serialize};

use super::Violation;
use crate::{
    Store, StoreError,
    store::{Space, Table},
};

/// What has ever been witnessed of one engine hash.
#[derive(Default, Serialize, Deserialize)]
struct Merits {
    built: bool,
    adopted: bool,
    contract: bool,
    smoke: bool,
}

const MERITS: Table<Merits> = Table::new(Space::Merits);

fn merits(store: &impl Store, engine: Digest) -> Result<Merits, StoreError> {
    Ok(MERITS.get(store, &[engine.as_bytes()])?.unwrap_or_default())
}

/// The first check that an engine must still pass before it may be installed.
pub fn missing_check(store: &impl Store, engine: Digest) -> Result<Option<Check>, StoreError> {
    let Merits { contract, smoke, .. } = merits(store, engine)?;
    Ok((!contract).then_some(Check::Contract).or((!smoke).then_some(Check::Smoke)))
}

pub(super) fn check(store: &mut impl Store, body: &Body) -> Result<(), Violation> {
    let mut credit = |engine: Digest, merit: fn(&mut Merits) -> &mut bool| {
        let mut merits = merits(store, engine)?;
        *merit(&mut merits) = true;
        MERITS.put(store, &[engine.as_bytes()], &merits);
        Ok(())
    };
    match body {
        Body::EngineBuilt(built) => credit(built.engine, |merits| &mut merits.built),
        Body::EngineAdopted(adopted) => credit(adopted.engine, |merits| &mut merits.adopted),
        Body::EngineChecked(checked) if checked.passed => match checked.check {
            Check::Contract => credit(checked.engine, |merits| &mut merits.contract),
            _ => credit(checked.engine, |merits| &mut merits.smoke),
        },
        Body::HardlinkReused(reused) => match merits(store, reused.engine)? {
            Merits { adopted: true, .. } | Merits { built: true, contract: true, .. } => Ok(()),
            _ => Err(Violation::UnfoundedReuse(reused.engine)),
        },
        Body::EngineInstalled(installed) => missing_check(store, installed.engine)?
            .map_or(Ok(()), |check| Err(Violation::UncheckedInstall(installed.engine, check))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{
        Draft, StagePath,
        body::{EngineAdopted, EngineBuilt, EngineChecked, EngineInstalled, HardlinkReused},
    };

    use super::*;
    use crate::testing::Log;

    /// Each word is an event about one engine. With `other`, it is about another, and with `said`, asserted.
    fn passes(story: &str) -> bool {
        let mut log = Log::new();
        for word in story.split(' ') {
            let engine = Digest::of([u8::from(word.ends_with("-other"))]);
            let checked = |check| {
                let checked = EngineChecked::builder().engine(engine).candidate(StagePath::project());
                checked.check(check).passed(!word.ends_with("-failed")).build().into()
            };
            let body: Body = match word.split('-').next().unwrap() {
                "build" => EngineBuilt::builder().model(engine).engine(engine).backend("b").build().into(),
                "adopt" => EngineAdopted::builder().engine(engine).from("a").build().into(),
                "contract" => checked(Check::Contract),
                "smoke" => checked(Check::Smoke),
                "reuse" => HardlinkReused::builder().engine(engine).from("a").to("b").build().into(),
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
        assert!(passes("adopt reuse"));
        for story in
            ["build", "contract", "build contract-failed", "build-said contract", "adopt-other", "adopt-said"]
        {
            assert!(!passes(&format!("{story} reuse")), "{story}");
        }
    }
}
