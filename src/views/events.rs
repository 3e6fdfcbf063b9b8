//! Finds the events that `stagelog show` is asked for.

use ledger_schema::{
    Body, RunId, StageName,
    body::{Evidence, ProfileAttached},
};
use stagelog_replay::Logged;

use super::ViewError;
use crate::{
    audit::audited,
    base::error::Result,
    store::ledger::{Filter, Ledger},
};

/// Returns the event at `index`, or with no index, the last one.
pub fn by_index(ledger: &Ledger, index: Option<u64>) -> Result<Logged> {
    ledger.locked(|locked| {
        let last = locked.size() - 1;
        let index = index.unwrap_or(last);
        if index > last {
            return Err(ViewError::NoSuchEvent { index, last }.into());
        }
        locked.event(index)
    })
}

/// Returns the events of a stage's latest run, or of the run whose id starts with `run`. The last profile that was
/// attached to that run comes after them.
pub fn of_stage(ledger: &Ledger, name: &str, run: Option<&str>) -> Result<Vec<Logged>> {
    let latest_run = ledger.locked(|locked| match locked.stage(&name.parse::<StageName>()?)? {
        Some(stage) => Ok(stage.attempt.run.to_string()),
        None => Err(audited::unknown_stage(name, &locked.stages()?)),
    })?;
    let mut events = Vec::new();
    let filter = Filter { run: Some(run.unwrap_or(&latest_run)), stage: Some(name), kind: None };
    ledger.find(&filter, |page| events.extend(page))?;

    let Some(first) = events.first() else {
        return Err(ViewError::StageNotInRun { name: name.to_owned() }.into());
    };
    if let Some(profile) = last_profile(ledger, name, first.event().run)? {
        events.push(profile);
    }
    Ok(events)
}

/// A profile is attached by a later command, so its event names the run in its body and cannot be found by it.
fn last_profile(ledger: &Ledger, stage: &str, run: RunId) -> Result<Option<Logged>> {
    let mut last = None;
    let filter = Filter { kind: Some(ProfileAttached::KIND), ..Filter::default() };
    ledger.find(&filter, |page| {
        for logged in page {
            if let Some(Body::ProfileAttached(profile)) = logged.witnessed()
                && profile.run == run
                && profile.stage.as_str() == stage
            {
                last = Some(logged);
            }
        }
    })?;
    Ok(last)
}

/// Leaves out every `stage.started` but the last. A traced run starts twice, and its second start has all that the
/// first has.
pub fn without_earlier_starts(events: &[Logged]) -> Vec<&Logged> {
    let is_start = |logged: &Logged| matches!(logged.witnessed(), Some(Body::StageStarted(_)));
    let last_start = events.iter().rfind(|logged| is_start(logged)).map(Logged::index);
    events.iter().filter(|logged| !is_start(logged) || Some(logged.index()) == last_start).collect()
}

/// Returns the last evidence among `events`, which names the logs of the stage.
pub fn last_evidence(events: &[Logged]) -> Result<&Evidence> {
    match events.iter().rev().find_map(|logged| logged.witnessed()?.evidence()) {
        Some(evidence) => Ok(evidence),
        None => Err(ViewError::NoLogs.into()),
    }
}
