//! Adds up the verdicts of all stages to the result of a whole replay.

use ledger_schema::body::{Sensitivity, Verdict};
use stagelog_replay::plan::{self, Conclusion};

use crate::rerun::Replayed;

/// The result of a whole replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplayEnding {
    Passed,
    /// No stage diverged, but one could not be replayed, or nothing was rerun.
    Inconclusive,
    Diverged,
    /// An object of the ledger itself is damaged.
    Damaged,
}

/// The result of a whole replay, and what the replay left out.
#[derive(Debug, PartialEq, Eq)]
pub struct ReplayConclusion {
    pub ending: ReplayEnding,
    /// How many stages were left out because a snapshot vouched for them.
    pub unchanged: usize,
    /// How many stages were excused for want of a GPU.
    pub excused: usize,
    /// Whether the replay fails because nothing was rerun.
    pub is_wrongly_empty: bool,
}

impl ReplayConclusion {
    /// With `allow_empty`, a replay that reran nothing passes if a snapshot or a missing GPU left stages out.
    pub fn of(results: &[Replayed], unchanged: usize, allow_empty: bool) -> Self {
        let mut verdicts = Vec::new();
        let mut excused = 0;
        for result in results {
            if result.lacks_gpu {
                excused += 1;
                continue;
            }
            verdicts.push(result.event.verdict);
            verdicts.extend(result.event.outputs.iter().map(|output| output.verdict));
            verdicts.extend(result.breaking_causes().map(|cause| cause.verdict));
            if result.explanation.has_unfinished_experiments {
                // They might have found a cause that breaks a contract.
                verdicts.push(Verdict::NotReplayable);
            }
        }
        let may_be_empty = allow_empty && (unchanged > 0 || excused > 0);
        let conclusion = plan::conclude(&verdicts);
        let is_wrongly_empty = conclusion == Conclusion::NothingRerun && !may_be_empty;

        let ending = if results.iter().any(|result| result.found_damage) {
            ReplayEnding::Damaged
        } else {
            match conclusion {
                Conclusion::Reproduced => ReplayEnding::Passed,
                Conclusion::NothingRerun if may_be_empty => ReplayEnding::Passed,
                Conclusion::NothingRerun | Conclusion::Incomplete => ReplayEnding::Inconclusive,
                Conclusion::Diverged => ReplayEnding::Diverged,
            }
        };
        Self { ending, unchanged, excused, is_wrongly_empty }
    }
}

/// How one stage counts in a report for CI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageEnding {
    Passed,
    /// The stage was not replayed for want of a GPU, and the user accepts that.
    Excused,
    Failed,
}

impl Replayed {
    /// Returns the causes that experiments found to break a contract. Each fails the replay, even if the rerun
    /// itself gave the recorded outputs.
    pub fn breaking_causes(&self) -> impl Iterator<Item = &Sensitivity> {
        self.event.causes.iter().filter(|cause| !cause.verdict.passes())
    }

    pub fn ending(&self) -> StageEnding {
        if self.lacks_gpu {
            StageEnding::Excused
        } else if self.explanation.has_unfinished_experiments {
            StageEnding::Failed
        } else if self.event.verdict.passes() && self.breaking_causes().next().is_none() {
            StageEnding::Passed
        } else {
            StageEnding::Failed
        }
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict::{
        self, Diverged, Identical, NotReplayable, Observed, SameBehaviour, SameContent, WithinTolerance,
    };

    use super::*;
    use crate::rerun::fixtures::{file, replayed};

    fn ending(results: &[Replayed]) -> ReplayEnding {
        ReplayConclusion::of(results, 0, false).ending
    }

    fn excused() -> Replayed {
        Replayed { lacks_gpu: true, ..replayed(NotReplayable) }
    }

    fn with_cause(verdict: Verdict) -> Replayed {
        let mut result = replayed(Identical);
        result
            .event
            .causes
            .push(Sensitivity::builder().cause("threads").evidence("").verdict(verdict).build());
        result
    }

    #[test]
    fn a_rerun_that_keeps_its_contract_passes() {
        for verdict in [Identical, SameContent, WithinTolerance, SameBehaviour] {
            assert_eq!(ending(&[replayed(verdict), replayed(Observed)]), ReplayEnding::Passed);
            assert_eq!(replayed(verdict).ending(), StageEnding::Passed);
        }
    }

    #[test]
    fn one_bad_stage_fails_the_replay() {
        assert_eq!(ending(&[replayed(Identical), replayed(Diverged)]), ReplayEnding::Diverged);
        assert_eq!(ending(&[replayed(Identical), replayed(NotReplayable)]), ReplayEnding::Inconclusive);
        assert_eq!(ending(&[replayed(NotReplayable), replayed(Diverged)]), ReplayEnding::Diverged);
        assert_eq!(replayed(Diverged).ending(), StageEnding::Failed);
        assert_eq!(replayed(NotReplayable).ending(), StageEnding::Failed);
    }

    #[test]
    fn the_verdicts_of_a_stage_and_of_its_outputs_both_count() {
        for [stage, output] in [[Identical, Diverged], [Diverged, Identical]] {
            let mut result = replayed(stage);
            result.event.outputs = vec![plan::unjudged(&file("out", "1"), output)];
            assert_eq!(ending(&[result]), ReplayEnding::Diverged);
        }
    }

    #[test]
    fn only_a_cause_that_breaks_a_contract_fails_an_identical_rerun() {
        assert_eq!(ending(&[with_cause(Diverged)]), ReplayEnding::Diverged);
        assert_eq!(with_cause(Diverged).ending(), StageEnding::Failed);
        assert_eq!(ending(&[with_cause(WithinTolerance)]), ReplayEnding::Passed);
        assert_eq!(with_cause(WithinTolerance).ending(), StageEnding::Passed);
    }

    #[test]
    fn damage_outweighs_every_verdict() {
        for other in [Identical, Diverged] {
            let damaged = Replayed { found_damage: true, ..replayed(NotReplayable) };
            assert_eq!(ending(&[replayed(other), damaged]), ReplayEnding::Damaged);
        }
    }

    #[test]
    fn an_excused_stage_is_counted_and_fails_nothing() {
        let conclusion = ReplayConclusion::of(&[excused(), replayed(Identical), excused()], 3, false);
        let expected = ReplayConclusion {
            ending: ReplayEnding::Passed,
            unchanged: 3,
            excused: 2,
            is_wrongly_empty: false,
        };
        assert_eq!(conclusion, expected);
        assert_eq!(excused().ending(), StageEnding::Excused);
    }

    #[test]
    fn doing_nothing_does_not_pass() {
        for conclusion in [
            ReplayConclusion::of(&[], 0, false),
            ReplayConclusion::of(&[], 1, false),
            ReplayConclusion::of(&[excused()], 0, false),
            ReplayConclusion::of(&[], 0, true),
            ReplayConclusion::of(&[replayed(Observed)], 0, true),
        ] {
            assert_eq!(conclusion.ending, ReplayEnding::Inconclusive);
            assert!(conclusion.is_wrongly_empty);
        }
    }

    #[test]
    fn an_empty_replay_may_be_allowed_if_stages_were_left_out() {
        for conclusion in [ReplayConclusion::of(&[], 1, true), ReplayConclusion::of(&[excused()], 0, true)] {
            assert_eq!(conclusion.ending, ReplayEnding::Passed);
            assert!(!conclusion.is_wrongly_empty);
        }
    }

    #[test]
    fn allowing_an_empty_replay_excuses_no_failure() {
        assert_eq!(ReplayConclusion::of(&[replayed(Diverged)], 1, true).ending, ReplayEnding::Diverged);
        assert_eq!(
            ReplayConclusion::of(&[replayed(NotReplayable)], 1, true).ending,
            ReplayEnding::Inconclusive
        );
    }
}
