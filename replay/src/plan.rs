//! What a replay must do for a stage, and what its results add up to.
//!
//! Invariant: a weaker result is never shown as a stronger one, and doing nothing is never a pass.

use ledger_schema::{
    Artifact, Body,
    body::{Contract, OutputVerdict, Spec, Verdict},
    canonical,
};

use crate::{compare::Change, history::Report, snapshot};

/// What a replay does with a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Run it again, and compare.
    Rerun,
    /// Rehash its stored outputs, which are all measurements.
    Rehash,
    /// Nothing: with no outputs, there is nothing that a rerun could show.
    NoOutputs,
}

/// Chooses the step for a stage.
pub fn step(spec: &Spec) -> Step {
    match spec.outputs.as_slice() {
        [] => Step::NoOutputs,
        outputs if outputs.iter().all(|output| output.compare == Contract::Observed) => Step::Rehash,
        _ => Step::Rerun,
    }
}

/// Judges what a rerun wrote for one output. `changes` are from `recorded` to `replayed`.
///
/// For an `observed` output, the caller must have rehashed the recorded evidence.
pub fn judge(
    contract: Contract,
    recorded: &Artifact,
    replayed: Option<&Artifact>,
    changes: &[Change],
) -> OutputVerdict {
    let mut output = unjudged(recorded, Verdict::Observed);
    if contract != Contract::Observed {
        let same = replayed.is_some_and(|replayed| replayed.is_same_as(recorded));
        output.verdict = if same { Verdict::Identical } else { Verdict::Diverged };
        output.replayed = replayed.map(|replayed| replayed.digest);
        output.differences = changes.iter().map(Change::to_string).collect();
    }
    output
}

/// The verdict of an output that no rerun wrote.
pub fn unjudged(recorded: &Artifact, verdict: Verdict) -> OutputVerdict {
    OutputVerdict::builder().path(recorded.path.clone()).recorded(recorded.digest).verdict(verdict).build()
}

/// Describes the first thing that a stage reported when it was recorded, and did not report in its rerun. Returns
/// `None` if the rerun reported all of it.
pub fn misreport(recorded: &[Report], rerun: &[Body]) -> Option<String> {
    for (position, Report { kind, body }) in recorded.iter().enumerate() {
        let again = match rerun.get(position) {
            Some(again) if again.kind() == kind => again,
            _ => return Some(format!("the rerun did not report {kind}")),
        };
        // The recorded body was read from canonical text. The new one goes the same way, so that numbers compare alike.
        let again = serde_json::from_str(&canonical::to_string(again)).expect("canonical text is JSON");
        for difference in snapshot::diff(body, &again) {
            // A field that only the rerun has was added by a later release, and does not count.
            let Some(was) = difference.snapshot else { continue };
            let is = difference.ledger.unwrap_or_default();
            let field = difference.path.join(".");
            return Some(format!("the recorded {kind} has {was} as {field}, but the rerun has {is}"));
        }
    }
    None
}

/// Returns a stage's verdict, which is the weakest verdict of its outputs. With no outputs, nothing was shown.
pub fn weakest(outputs: &[OutputVerdict]) -> Verdict {
    outputs.iter().map(|output| output.verdict).max().unwrap_or(Verdict::NotReplayable)
}

/// What a whole replay showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conclusion {
    /// Something was rerun, and every contract held.
    Reproduced,
    /// A stage diverged.
    Diverged,
    /// None diverged, but one could not be replayed.
    Incomplete,
    /// No stage was rerun, so nothing was shown.
    NothingRerun,
}

/// Adds up the verdicts of all the outputs of a replay, and of its stages without any.
pub fn conclude(verdicts: &[Verdict]) -> Conclusion {
    if verdicts.contains(&Verdict::Diverged) {
        return Conclusion::Diverged;
    }
    if verdicts.contains(&Verdict::NotReplayable) {
        return Conclusion::Incomplete;
    }
    // An observed output was only rehashed, which shows nothing about whether it can be made again.
    if verdicts.iter().all(|&verdict| verdict == Verdict::Observed) {
        return Conclusion::NothingRerun;
    }
    Conclusion::Reproduced
}

#[cfg(test)]
mod tests {
    use Verdict::{Diverged, Identical, NotReplayable, Observed};

    use super::*;
    use crate::testing::{file, lock, started};

    #[test]
    fn a_stage_is_as_weak_as_its_weakest_output() {
        let one = file(&("out", "1"));
        let two = file(&("out", "2"));
        let same = judge(Contract::Bytes, &one, Some(&one), &[]);
        let measured = judge(Contract::Observed, &one, Some(&one), &[]);
        assert_eq!(weakest(std::slice::from_ref(&same)), Identical);
        assert_eq!(weakest(&[same.clone(), measured]), Observed);
        assert_eq!(weakest(&[same, judge(Contract::Bytes, &one, Some(&two), &[])]), Diverged);
        assert_eq!(judge(Contract::Bytes, &one, None, &[]).verdict, Diverged);
        assert_eq!(weakest(&[]), NotReplayable);
    }

    #[test]
    fn a_recorded_report_must_be_what_the_rerun_reports() {
        let split =
            ledger_schema::body::SplitComputed::builder().dataset("d").source_records(1).seen_records(2);
        let rerun = [split.unseen_records(3).build().into()];
        let recorded = |body| [Report { kind: "split.computed".into(), body }];
        assert_eq!(misreport(&recorded(serde_json::json!({"unseen_records": 3})), &rerun), None);
        let inflated = recorded(serde_json::json!({"unseen_records": 99}));
        let expected = "the recorded split.computed has 99 as unseen_records, but the rerun has 3";
        assert_eq!(misreport(&inflated, &rerun).unwrap(), expected);
        assert!(misreport(&inflated, &[]).is_some());
    }

    #[test]
    fn only_a_rerun_can_pass() {
        assert_eq!(conclude(&[Identical, Observed]), Conclusion::Reproduced);
        assert_eq!(conclude(&[Observed]), Conclusion::NothingRerun);
        assert_eq!(conclude(&[]), Conclusion::NothingRerun);
        assert_eq!(conclude(&[Identical, NotReplayable]), Conclusion::Incomplete);
        assert_eq!(conclude(&[NotReplayable, Diverged]), Conclusion::Diverged);
    }

    #[test]
    fn a_stage_is_rerun_unless_it_has_no_outputs_or_only_measurements() {
        let mut spec = started(&[], &["time", "model"]).spec;
        spec.outputs[0].compare = Contract::Observed;
        assert_eq!(step(&spec), Step::Rerun);
        spec.outputs[1].compare = Contract::Observed;
        assert_eq!(step(&spec), Step::Rehash);
        spec.outputs.clear();
        assert_eq!(step(&spec), Step::NoOutputs);
    }

    #[test]
    fn a_report_of_another_kind_does_not_stand_in_for_the_recorded_one() {
        let recorded = [Report { kind: "split.computed".into(), body: serde_json::json!({}) }];
        assert_eq!(
            misreport(&recorded, &[lock("1").into()]).unwrap(),
            "the rerun did not report split.computed"
        );
    }
}
