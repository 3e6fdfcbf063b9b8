//! What became of the stages, for the commands that must trust no cache.

use ledger_schema::{PublicKey, RunId, StageName};
use stagelog_replay::{
    MemoryStore, history,
    lineage::{Lineage, Successes},
    rules::Rules,
};

use crate::{
    audit::verify::Checks,
    base::{
        error::{Error, Result},
        notice, text,
    },
    store::ledger::Ledger,
};

/// Verifies the journal and folds it afresh: all of it, or one run's events. Audits trust no cache.
pub fn history(
    ledger: &Ledger,
    run: Option<RunId>,
    trust: Option<PublicKey>,
) -> Result<(Rules, MemoryStore)> {
    let mut store = MemoryStore::default();
    let audit = ledger.verify(&Checks { trust, seal: true, ..Checks::default() }, |logged| match run {
        Some(run) if run != logged.event().run => Ok(()),
        _ => Ok(history::fold(&mut store, logged)?),
    })?;
    Ok((audit.passed()?, store))
}

/// Verifies the journal, and links its runs.
pub fn lineage(ledger: &Ledger, trust: Option<PublicKey>) -> Result<(Rules, Lineage)> {
    let (mut store, mut successes) = (MemoryStore::default(), Successes::default());
    let audit = ledger.verify(&Checks { trust, seal: true, ..Checks::default() }, |logged| {
        Ok(history::fold(&mut store, logged).and_then(|()| successes.note(&store, logged))?)
    })?;
    let (rules, lineage) = (audit.passed()?, successes.link(|tree| ledger.objects().manifest(tree).ok()));
    if let unread @ 1.. = lineage.unread_folders() {
        notice::warn(format_args!(
            "the store lacks the manifests of {}, so the files in those are not followed",
            text::count(unread, "folder")
        ));
    }
    Ok((rules, lineage))
}

/// The latest successful run of each named stage, or with no names, of each current one.
pub fn successes(stages: Vec<history::Stage>, names: &[String]) -> Result<Vec<history::Success>> {
    if names.is_empty() {
        return Ok(stages
            .into_iter()
            .filter(|stage| !stage.retired)
            .filter_map(|stage| stage.success)
            .collect());
    }
    let find = |name: &String| {
        let stage = stages
            .iter()
            .find(|stage| stage.name.as_str() == name)
            .ok_or_else(|| unknown_stage(name, &stages))?;
        let never = || {
            Error::bad_input(format!("the stage {name} has no successful run"))
                .old_hint("`stagelog status` says why")
        };
        stage.success.clone().ok_or_else(never)
    };
    names.iter().map(find).collect()
}

pub fn unknown_stage(name: &str, stages: &[history::Stage]) -> Error {
    Error::bad_input(format!("the ledger has no stage {name:?}"))
        .suggest(name, stages.iter().map(|stage| StageName::as_str(&stage.name)))
}
