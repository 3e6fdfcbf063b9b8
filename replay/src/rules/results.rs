//! Keeps the result of every successful run, and holds later runs to it: those that reuse it, and those whose
//! [`StageRule`]s judge it.
//!
//! A host cannot act on what it has not seen. So a revocation, a divergence or a later run counts against a start only
//! if it lies before the checkpoint that the start's chain names.

use std::collections::BTreeMap;

use ledger_schema::{
    Digest, Event, KeyId, ObjectType, RunId, StageName, StagePath,
    body::{ReusedRun, StageFinished, StageReplayed, StageRule, StageStarted, Verdict},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Rules, Violation};
use crate::{
    Logged, Store, StoreError, reuse,
    store::{Space, Table},
};

/// What a `stage.started` says that its result will be held to.
#[derive(Serialize, Deserialize)]
pub(super) struct StartedWork {
    /// This is `None` if the run can neither reuse another nor be reused.
    work: Option<Digest>,
    environment: Digest,
    has_metrics: bool,
    /// The digests of the spec's inputs that are files.
    files: BTreeMap<StagePath, Digest>,
    seen_size: u64,
}

#[derive(Serialize, Deserialize)]
struct RunResult {
    /// The index of its `stage.finished`.
    index: u64,
    signer: KeyId,
    /// The digests of its work and of its result, if it may be reused.
    reusable: Option<(Digest, Digest)>,
    /// The run that it reuses. The verdicts on either of the two are kept with that one.
    origin: Option<ReusedRun>,
    metrics: BTreeMap<String, Value>,
    has_passed_replay: bool,
    /// The index of the first replay that diverged.
    diverged_at: Option<u64>,
}

/// A stage's latest success, with the digests of the files that it declared.
#[derive(Serialize, Deserialize)]
struct LatestResult {
    run: RunId,
    index: u64,
    files: BTreeMap<StagePath, Digest>,
}

/// Each success, by its run and its stage's name.
const RESULTS: Table<RunResult> = Table::new(Space::Results);
/// Each success that may be reused, by the digest of its work and then its index.
const BY_WORK: Table<ReusedRun> = Table::new(Space::ResultsByWork);
const LATEST: Table<LatestResult> = Table::new(Space::LatestResults);

/// Why a [`StageRule`] does not hold.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum UnmetRule {
    #[error("it has no such successful run")]
    NoRun,
    #[error("a later run has taken the place of the one that was judged")]
    Superseded,
    #[error("the run that was judged had another {0}")]
    OtherFile(StagePath),
    #[error("its run has no metric {name}")]
    NoMetric { name: String, known: Vec<String> },
    #[error("it is {0}")]
    OutOfBounds(Value),
    #[error("its run has had none")]
    NotReplayed,
    #[error("its replay in event {0} diverged")]
    Diverged(u64),
}

fn result_key<'a>(run: &'a RunId, stage: &'a StageName) -> [&'a [u8]; 2] {
    [run.as_bytes(), stage.as_str().as_bytes()]
}

impl StartedWork {
    /// Checks the rules of a start, and returns what its end will be held to.
    pub(super) fn check(
        store: &impl Store,
        started: &StageStarted,
        seen_size: u64,
    ) -> Result<Self, Violation> {
        if started.judged.len() != started.spec.rules.len() {
            return Err(Violation::UnjudgedRules);
        }
        for (rule, &run) in started.spec.rules.iter().zip(&started.judged) {
            let unmet = match superseded_or_of_other_files(store, rule, run, started, seen_size)? {
                Some(unmet) => Some(unmet),
                None => unmet_by(store, rule, run, seen_size)?,
            };
            if let Some(unmet) = unmet {
                return Err(Violation::BrokenRule(Box::new(rule.clone()), unmet));
            }
        }

        let mut files = BTreeMap::new();
        for input in started.inputs.iter().take(started.spec.inputs.len()) {
            if input.r#type == ObjectType::File {
                files.insert(input.path.clone(), input.digest);
            }
        }
        Ok(Self {
            work: reuse::work_of(started),
            environment: reuse::digest_of(&started.environment),
            has_metrics: !started.spec.metrics.is_empty(),
            files,
            seen_size,
        })
    }
}

/// Checks that a start has judged the right run: the latest that its host knew, and one of the same files.
fn superseded_or_of_other_files(
    store: &impl Store,
    rule: &StageRule,
    run: RunId,
    started: &StageStarted,
    seen_size: u64,
) -> Result<Option<UnmetRule>, StoreError> {
    let Some(latest) = LATEST.get(store, &[rule.stage.as_str().as_bytes()])? else {
        return Ok(Some(UnmetRule::NoRun));
    };
    if latest.run != run {
        return Ok(if latest.index < seen_size { Some(UnmetRule::Superseded) } else { None });
    }
    for input in &started.inputs {
        if latest.files.get(&input.path).is_some_and(|&digest| digest != input.digest) {
            return Ok(Some(UnmetRule::OtherFile(input.path.clone())));
        }
    }
    Ok(None)
}

fn unmet_by(
    store: &impl Store,
    rule: &StageRule,
    run: RunId,
    seen_size: u64,
) -> Result<Option<UnmetRule>, StoreError> {
    let Some(mut result) = RESULTS.get(store, &result_key(&run, &rule.stage))? else {
        return Ok(Some(UnmetRule::NoRun));
    };
    if let Some(name) = &rule.metric {
        let Some(value) = result.metrics.get(name) else {
            let known = result.metrics.into_keys().collect();
            return Ok(Some(UnmetRule::NoMetric { name: name.clone(), known }));
        };
        // What is no finite number is signed as text, and is within no bounds.
        let is_within = value.as_f64().is_some_and(|number| {
            rule.min.is_none_or(|min| number >= min) && rule.max.is_none_or(|max| number <= max)
        });
        if !is_within {
            return Ok(Some(UnmetRule::OutOfBounds(value.clone())));
        }
    }
    if !rule.replayed {
        return Ok(None);
    }
    if let Some(origin) = &result.origin
        && let Some(original) = RESULTS.get(store, &result_key(&origin.run, &origin.stage))?
    {
        result = original;
    }
    Ok(match result.diverged_at {
        Some(index) if index < seen_size => Some(UnmetRule::Diverged(index)),
        _ if result.has_passed_replay => None,
        _ => Some(UnmetRule::NotReplayed),
    })
}

/// Notes the verdict of a replay with the run that did the work.
pub(super) fn note_replay(
    store: &mut impl Store,
    logged: &Logged,
    replayed: &StageReplayed,
) -> Result<(), StoreError> {
    let event = logged.event();
    let Some(stage) = &event.stage else { return Ok(()) };
    // A rerun that was fed other inputs says nothing of the record.
    if replayed.of.ledger != event.ledger || !replayed.fed.is_empty() {
        return Ok(());
    }
    let Some(result) = RESULTS.get(store, &result_key(&replayed.of.run, stage))? else { return Ok(()) };
    if result.index != replayed.of.index {
        return Ok(());
    }
    let own = ReusedRun::builder().run(replayed.of.run).stage(stage.clone()).build();
    let origin = result.origin.unwrap_or(own);
    let key = result_key(&origin.run, &origin.stage);
    let Some(mut original) = RESULTS.get(store, &key)? else { return Ok(()) };

    // A spot check and a rehash pass too, but neither is a whole rerun.
    original.has_passed_replay |= replayed.verdict <= Verdict::SameBehaviour;
    if replayed.verdict == Verdict::Diverged {
        original.diverged_at.get_or_insert(logged.index());
    }
    RESULTS.put(store, &key, &original);
    Ok(())
}

impl Rules {
    /// Checks a `stage.finished` against the run that it claims to reuse, and notes its result.
    pub(super) fn note_result(
        &self,
        store: &mut impl Store,
        logged: &Logged,
        started: StartedWork,
        finished: &StageFinished,
    ) -> Result<(), Violation> {
        let Event { run, keyid, stage, .. } = logged.event();
        let stage = stage.as_ref().ok_or(Violation::NoStage)?;
        if !started.has_metrics && !finished.metrics.is_empty() {
            return Err(Violation::UndeclaredMetrics);
        }
        let mut reusable = started.work.zip(reuse::result_of(started.environment, finished));
        if let Some(origin) = &finished.reused {
            // A reuse is never the origin of another, so that one step always leads to the work.
            self.check_reuse(store, origin, reusable.take(), started.seen_size)?;
        }

        let index = logged.index();
        if let Some((work, _)) = reusable {
            let name = ReusedRun::builder().run(*run).stage(stage.clone()).build();
            BY_WORK.put(store, &[work.as_bytes(), &index.to_be_bytes()], &name);
        }
        let result = RunResult {
            index,
            signer: *keyid,
            reusable,
            origin: finished.reused.clone(),
            metrics: finished.metrics.clone(),
            has_passed_replay: false,
            diverged_at: None,
        };
        RESULTS.put(store, &result_key(run, stage), &result);

        let mut files = started.files;
        for output in finished.outputs.iter().filter(|output| output.r#type == ObjectType::File) {
            files.insert(output.path.clone(), output.digest);
        }
        LATEST.put(store, &[stage.as_str().as_bytes()], &LatestResult { run: *run, index, files });
        Ok(())
    }

    /// `claimed` has the digests of the work and the result of the run that says it reuses `origin`.
    fn check_reuse(
        &self,
        store: &impl Store,
        origin: &ReusedRun,
        claimed: Option<(Digest, Digest)>,
        seen_size: u64,
    ) -> Result<(), Violation> {
        let refusal = |why| Err(Violation::FalseReuse(origin.run, why));
        let Some(original) = RESULTS.get(store, &result_key(&origin.run, &origin.stage))? else {
            return refusal("in which that stage has not succeeded");
        };
        let Some((work, result)) = original.reusable else { return refusal("which cannot be reused") };
        let Some((claimed_work, claimed_result)) = claimed else {
            return refusal("for a stage that can reuse nothing");
        };
        if claimed_work != work {
            return refusal("which had another spec, image or input");
        }
        if claimed_result != result {
            return refusal("which had another output, metric, warning or environment");
        }
        if self.revoked_at(store, original.signer)?.is_some_and(|index| index < seen_size) {
            return refusal("whose key has been revoked");
        }
        Ok(())
    }

    /// Returns the index of the event that revoked a key, or the last key that it was rotated to.
    fn revoked_at(&self, store: &impl Store, mut key: KeyId) -> Result<Option<u64>, StoreError> {
        // No key is admitted twice, so this comes to an end.
        while let Some(member) = self.member(store, key)? {
            match member.successor {
                Some(successor) => key = successor,
                None => return Ok(member.ended),
            }
        }
        Ok(None)
    }

    /// Returns the runs that did this [work](reuse::work) and may be reused, the latest first.
    pub fn reusable_runs(&self, store: &impl Store, work: Digest) -> Result<Vec<ReusedRun>, StoreError> {
        let mut runs = Vec::new();
        for run in BY_WORK.starting(store, &[work.as_bytes()])?.into_iter().rev() {
            let Some(result) = RESULTS.get(store, &result_key(&run.run, &run.stage))? else { continue };
            let has_that_work = result.reusable.is_some_and(|(own, _)| own == work);
            if has_that_work && self.revoked_at(store, result.signer)?.is_none() {
                runs.push(run);
            }
        }
        Ok(runs)
    }

    /// Says why a rule does not hold of its stage's success in `run`, or returns `None` if it holds.
    pub fn unmet_rule(
        &self,
        store: &impl Store,
        rule: &StageRule,
        run: RunId,
    ) -> Result<Option<UnmetRule>, StoreError> {
        unmet_by(store, rule, run, u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::{Contract, Parameter};

    use super::*;
    use crate::testing::{Log, file, finished, replayed, started};

    fn training() -> StageStarted {
        let mut started = started(&["data"], &["model"]);
        started.spec.metrics.push("model".parse().unwrap());
        let file_name = "params".parse().unwrap();
        started.spec.parameters.push(Parameter::builder().file(file_name).key("lr").value(1.into()).build());
        started.inputs.push(file(&("params", "lr: 1")));
        started
    }

    fn trained(accuracy: impl Into<Value>) -> StageFinished {
        let mut finished = finished(&[("model", "1")]);
        finished.metrics.insert("accuracy".to_owned(), accuracy.into());
        finished
    }

    fn last_run(log: &Log) -> RunId {
        log.entries.last().unwrap().event().run
    }

    fn reuse_of(log: &Log) -> StageFinished {
        let origin = ReusedRun::builder().run(last_run(log)).stage("train".parse().unwrap()).build();
        let mut finished = trained(0.9);
        finished.reused = Some(origin);
        finished
    }

    fn with_training(accuracy: impl Into<Value>) -> Log {
        let mut log = Log::new();
        log.new_chain().witness("train", training()).witness("train", trained(accuracy));
        log
    }

    /// Returns the refusal of a reuse whose two events were edited.
    fn refusal_of_reuse(edit: impl FnOnce(&mut StageStarted, &mut StageFinished)) -> String {
        let mut log = with_training(0.9);
        let mut started = training();
        let mut finished = reuse_of(&log);
        edit(&mut started, &mut finished);
        log.new_chain().witness("train", started).witness("train", finished).refusal()
    }

    #[test]
    fn a_reuse_must_repeat_all_that_counts_of_its_origin() {
        assert_eq!(refusal_of_reuse(|_, _| {}), "");
        assert_eq!(refusal_of_reuse(|started, _| started.inputs[1] = file(&("params", "lr: 1 # a"))), "");

        type Edit = fn(&mut StageStarted, &mut StageFinished);
        let forgeries: [(Edit, &str); 9] = [
            (|started, _| started.inputs[0] = file(&("data", "other")), "another spec, image or input"),
            (|started, _| started.spec.parameters[0].value = 2.into(), "another spec, image or input"),
            (|started, _| started.spec.outputs[0].persist = true, "can reuse nothing"),
            (|started, _| started.spec.outputs[0].compare = Contract::Observed, "can reuse nothing"),
            (|started, _| started.environment.threads = 9, "or environment"),
            (|_, finished| finished.outputs[0] = file(&("model", "2")), "another output"),
            (|_, finished| finished.metrics = trained(1).metrics, "another output, metric"),
            (|_, finished| finished.reused.as_mut().unwrap().run = [9; 16].into(), "has not succeeded"),
            (|started, _| started.spec.metrics.clear(), "has metrics"),
        ];
        for (edit, expected) in forgeries {
            let refusal = refusal_of_reuse(edit);
            assert!(refusal.contains(expected), "{expected}: {refusal}");
        }
    }

    #[test]
    fn a_reuse_cannot_be_reused() {
        let mut log = with_training(0.9);
        for _ in 0..2 {
            let finished = reuse_of(&log);
            log.new_chain().witness("train", training()).witness("train", finished);
        }
        assert!(log.refusal().starts_with("event 6 reuses"), "{}", log.refusal());
    }

    fn rule(min: Option<f64>, replayed: bool) -> StageRule {
        let rule = StageRule::builder().stage("train".parse().unwrap()).replayed(replayed);
        rule.maybe_metric(min.map(|_| "accuracy")).maybe_min(min).build()
    }

    /// Returns the refusal of a stage that starts under `rule`, and says that `run` meets it.
    fn refusal_under(log: &mut Log, rule: StageRule, run: RunId, model: &str) -> String {
        let mut started = started(&["model"], &[]);
        started.inputs[0] = file(&("model", model));
        started.spec.rules.push(rule);
        started.judged.push(run);
        let refusal = log.new_chain().witness("ship", started).refusal();
        log.entries.pop();
        refusal
    }

    #[test]
    fn a_bound_holds_only_of_a_number_of_the_latest_run_of_the_same_files() {
        let mut log = with_training(0.9);
        let run = last_run(&log);
        assert_eq!(refusal_under(&mut log, rule(Some(0.9), false), run, "1"), "");
        assert!(refusal_under(&mut log, rule(Some(0.91), false), run, "1").ends_with("it is 0.9"));
        assert!(refusal_under(&mut log, rule(Some(0.9), false), run, "2").ends_with("another model"));

        log.new_chain().witness("train", training()).witness("train", trained("NaN"));
        let later = last_run(&log);
        assert!(refusal_under(&mut log, rule(Some(0.9), false), run, "1").contains("a later run"));
        assert!(refusal_under(&mut log, rule(Some(0.0), false), later, "1").ends_with(r#"it is "NaN""#));

        let mut unjudged = started(&[], &[]);
        unjudged.spec.rules.push(rule(Some(0.0), false));
        assert!(log.new_chain().witness("ship", unjudged).refusal().contains("one run for each"));
    }

    #[test]
    fn only_a_whole_rerun_meets_a_rule_and_a_divergence_stays() {
        let mut log = with_training(0.9);
        let run = last_run(&log);
        let mut refusal_after = |verdict| {
            let mut replay = replayed("1");
            replay.of.run = run;
            replay.of.index = 2;
            replay.verdict = verdict;
            log.new_chain().witness("train", replay);
            refusal_under(&mut log, rule(None, true), run, "1")
        };
        for verdict in [Verdict::NotReplayable, Verdict::Observed, Verdict::SpotChecked] {
            assert!(refusal_after(verdict).ends_with("has had none"));
        }
        assert_eq!(refusal_after(Verdict::WithinTolerance), "");
        assert!(refusal_after(Verdict::Diverged).ends_with("diverged"));
        assert!(refusal_after(Verdict::Identical).ends_with("diverged"));
    }
}
