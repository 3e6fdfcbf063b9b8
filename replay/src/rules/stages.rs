//! The rules of a stage's run: it starts by declaring its outputs, and may finish only with those.

use ledger_schema::{
    Digest, Event, KeyId, StagePath,
    body::{Phase, SourceAcquired, StageFinished, StageStarted},
};
use serde::{Deserialize, Serialize};

use super::{Violation, results::StartedWork};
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
    work: StartedWork,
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
    for file in spec.parameter_files() {
        if !started.inputs.iter().any(|input| input.path == *file) {
            return Err(Violation::Undeclared);
        }
    }
    check_inside_project(started)?;
    if let Some(name) = &spec.lock
        && protocol::seen_lock(store, spec, seen_size)?.is_none()
    {
        return Err(Violation::Unlocked(name.clone()));
    }

    let outputs = spec.outputs.iter().map(|output| output.path.clone()).collect();
    let work = StartedWork::check(store, started, seen_size)?;
    let promise = Promise { signer: event.keyid, outputs, confirmation: None, work };
    PROMISES.put(store, &promise_key(event)?, &promise);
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
) -> Result<StartedWork, Violation> {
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
    Ok(promise.work)
}

/// Takes a `stage.failed`. It needs no promise, because a stage can fail before it starts, as when an input is missing.
pub(super) fn fail(store: &mut impl Store, event: &Event) -> Result<(), Violation> {
    PROMISES.take(store, &promise_key(event)?)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Log, confirming, download, failed, finished, lock, started};

    #[test]
    fn two_running_stages_are_each_held_to_their_own_promise() {
        let both_started = || {
            let mut log = Log::new();
            log.witness("first", started(&[], &["a"])).witness("second", started(&[], &["b"]));
            log
        };

        let mut honest = both_started();
        honest.witness("first", finished(&[("a", "1")])).witness("second", finished(&[("b", "2")]));
        assert_eq!(honest.refusal(), "");

        let mut swapped = both_started();
        swapped.witness("first", finished(&[("b", "2")]));
        assert_ne!(swapped.refusal(), "");
    }

    #[test]
    fn a_start_lists_the_inputs_of_its_spec_first() {
        let mut with_more = started(&["a", "b"], &[]);
        with_more.spec.inputs.pop();
        assert_eq!(Log::new().witness("s", with_more).refusal(), "");

        let mut with_fewer = started(&["a", "b"], &[]);
        with_fewer.inputs.remove(0);
        assert!(Log::new().witness("s", with_fewer).refusal().contains("other files"));
    }

    #[test]
    fn no_folder_of_a_start_lies_outside_the_project() {
        let outside: StagePath = "../elsewhere".parse().unwrap();
        let mut starts = [started(&[], &[]), started(&[], &[]), started(&[], &[])];
        starts[0].spec.folder = outside.clone();
        starts[1].folders.push(outside.clone());
        starts[2].environment.toolchains.push(outside);
        for start in starts {
            assert!(Log::new().witness("s", start).refusal().contains("../elsewhere, which is not inside"));
        }
    }

    #[test]
    fn a_stage_that_requires_a_lock_does_not_start_without_it() {
        let mut log = Log::new();
        log.witness("other", lock("1")).new_chain().witness("a", download(Some("p")));
        assert!(log.refusal().contains("requires the lock p"));
    }

    #[test]
    fn a_stage_that_has_failed_cannot_finish() {
        let mut log = Log::new();
        log.witness("a", started(&[], &[])).witness("a", failed());
        assert_eq!(log.refusal(), "");
        assert!(log.witness("a", finished(&[])).refusal().contains("did not start"));
    }

    #[test]
    fn only_the_key_that_started_a_stage_can_finish_it() {
        let mut log = Log::new();
        log.witness("a", started(&[], &[])).witness("a", finished(&[]));
        let mut store = crate::MemoryStore::default();
        start(&mut store, log.entries[1].event(), &started(&[], &[]), 0).unwrap();

        let mut by_another = log.entries[2].event().clone();
        by_another.keyid = [7; 32].into();
        assert!(matches!(finish(&mut store, &by_another, &finished(&[])), Err(Violation::NotStarted)));
    }

    fn downloading() -> Log {
        let mut log = Log::new();
        log.witness("p", lock("1")).new_chain().witness("a", download(None));
        log
    }

    #[test]
    fn a_phase_and_a_lock_come_together_or_not_at_all() {
        let refusal = |phase, lock| {
            let mut source = confirming(1);
            source.phase = Some(phase);
            source.lock = lock;
            downloading().witness("a", source).refusal()
        };
        assert_eq!(refusal(Phase::OpenedDevelopment, None), "");
        assert!(refusal(Phase::OpenedDevelopment, Some(1)).contains("does not bear out"));
        assert!(refusal(Phase::LockedConfirmation, None).contains("does not bear out"));
    }

    #[test]
    fn a_stage_finishes_with_the_one_source_that_it_confirmed() {
        let finishing_with = |content| {
            downloading().witness("a", confirming(1)).witness("a", finished(&[("data", content)])).refusal()
        };
        assert_eq!(finishing_with("data"), "");
        assert!(finishing_with("seen before").contains("another source"));

        let mut second = confirming(1);
        second.sha256 = Digest::of("more");
        assert!(
            downloading()
                .witness("a", confirming(1))
                .witness("a", second)
                .refusal()
                .contains("another source")
        );
    }
}
