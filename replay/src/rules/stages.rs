//! The rules of a stage's run: it starts by declaring its outputs, and may finish only with those.

use ledger_schema::{
    Digest, Event, KeyId, StagePath,
    body::{Phase, SourceAcquired, StageFinished, StageStarted},
};
use serde::{Deserialize, Serialize};

use super::Violation;
use crate::{
    Store,
    protocol::{self, Standing},
    store::{Space, Table},
};

/// What a running stage has committed itself to.
#[derive(Serialize, Deserialize)]
struct Promise {
    /// The key that started the stage. No other key may finish it.
    signer: KeyId,
    outputs: Vec<StagePath>,
    /// The digest of the source that the stage has reported as a `locked_confirmation`, if any.
    confirmation: Option<Digest>,
}

/// The promise of each running stage, by its run and name.
const PROMISES: Table<Promise> = Table::new(Space::Promises);

fn promise_key(event: &Event) -> Result<[&[u8]; 2], Violation> {
    let stage = event.stage.as_ref().ok_or(Violation::NoStage)?;
    Ok([event.run.as_bytes(), stage.as_str().as_bytes()])
}

/// Removes and returns the promise of the event's stage, which the event's own signer must have made.
fn take_promise(store: &mut impl Store, event: &Event) -> Result<Promise, Violation> {
    match PROMISES.take(store, &promise_key(event)?)? {
        Some(promise) if promise.signer == event.keyid => Ok(promise),
        _ => Err(Violation::NotStarted),
    }
}

/// Checks a `stage.started`. `seen_size` is the size of the checkpoint that its host had seen.
pub(super) fn start(
    store: &mut impl Store,
    event: &Event,
    started: &StageStarted,
    seen_size: u64,
) -> Result<(), Violation> {
    let spec = &started.spec;

    // The spec's own inputs come first. Files that those refer to, or that patterns match, may follow them.
    let first_inputs = started.inputs.iter().take(spec.inputs.len()).map(|input| &input.path);
    if !first_inputs.eq(&spec.inputs) {
        return Err(Violation::Undeclared);
    }
    check_inside_project(started)?;
    if let Some(name) = &spec.lock
        && protocol::seen_lock(store, spec, seen_size)?.is_none()
    {
        return Err(Violation::Unlocked(name.clone()));
    }

    let outputs = spec.outputs.iter().map(|output| output.path.clone()).collect();
    PROMISES.put(store, &promise_key(event)?, &Promise { signer: event.keyid, outputs, confirmation: None });
    Ok(())
}

/// A replay makes or writes each of these paths. If one could lie outside the project, a stranger's ledger could
/// have an auditor's files overwritten.
fn check_inside_project(started: &StageStarted) -> Result<(), Violation> {
    let project = StagePath::project();
    let outputs = started.spec.outputs.iter().map(|output| &output.path);
    for path in outputs.chain(&started.folders).chain(&started.environment.toolchains) {
        if project.path_to(path).is_none() {
            return Err(Violation::Outside(path.clone()));
        }
    }
    // The working folder, unlike the others, may be the project itself.
    if !started.spec.folder.is_inside() {
        return Err(Violation::Outside(started.spec.folder.clone()));
    }
    Ok(())
}

/// Checks that a `source.acquired` claims no stronger phase than the log bears out.
pub(super) fn acquire(
    store: &mut impl Store,
    event: &Event,
    source: &SourceAcquired,
) -> Result<(), Violation> {
    let claims_confirmation = source.phase == Some(Phase::LockedConfirmation);
    if !claims_confirmation && source.lock.is_none() {
        // The weaker phase needs no proof. A host may know more than the log, such as that it had the bytes already.
        return Ok(());
    }

    let stage = event.stage.as_ref().ok_or(Violation::NoStage)?;
    let standing = protocol::standing(store, event.run, stage, source.sha256)?;
    let is_earned = matches!(standing, Standing::Confirms(lock) if source.lock == Some(lock));
    if !claims_confirmation || !is_earned {
        return Err(Violation::UnearnedPhase(standing));
    }

    // The stage must go on to finish with this very source, so it may report only one.
    let mut promise = take_promise(store, event)?;
    if promise.confirmation.is_some() {
        return Err(Violation::SwappedSource);
    }
    promise.confirmation = Some(source.sha256);
    PROMISES.put(store, &promise_key(event)?, &promise);
    Ok(())
}

/// Checks a `stage.finished` against the stage's promise. That uses the promise up, so a stage finishes only once.
pub(super) fn finish(
    store: &mut impl Store,
    event: &Event,
    finished: &StageFinished,
) -> Result<(), Violation> {
    let promise = take_promise(store, event)?;
    if let Some(source) = promise.confirmation
        && finished.outputs.iter().any(|output| output.digest != source)
    {
        return Err(Violation::SwappedSource);
    }
    let written = finished.outputs.iter().map(|output| &output.path);
    if !written.eq(&promise.outputs) {
        return Err(Violation::Undeclared);
    }
    Ok(())
}

/// Takes a `stage.failed`. It needs no promise, because a stage can fail before it starts, as when an input is missing.
pub(super) fn fail(store: &mut impl Store, event: &Event) -> Result<(), Violation> {
    PROMISES.take(store, &promise_key(event)?)?;
    Ok(())
}
