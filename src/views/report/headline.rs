//! Decides what the page says of each stage, and of the whole ledger, from the verdicts that were signed.

use ledger_schema::body::Verdict;

use crate::{base::text::count, views::tone::Tone};

/// The overall verdict of a page.
pub struct Headline {
    pub tone: Tone,
    pub text: String,
}

/// Returns the weakest of the verdicts that a run's replays reached, or `None` if it has had no replay.
pub fn stage_verdict(replays: &[Verdict]) -> Option<Verdict> {
    // A host that could not rerun the stage has shown nothing against it, and counts only if no other could.
    let reached = || replays.iter().copied().filter(|&verdict| verdict != Verdict::NotReplayable);
    // A spot check that passed takes nothing from a whole replay.
    let of_whole = reached().filter(|&verdict| verdict != Verdict::SpotChecked).max();
    of_whole.or(reached().next()).or(replays.first().copied())
}

impl Headline {
    pub(super) fn of_failed_audit() -> Self {
        Self { tone: Tone::Bad, text: "The ledger failed verification".to_owned() }
    }

    /// `stages` has the verdict of each stage, as [`stage_verdict`] gives it.
    pub(super) fn of_whole_ledger(stages: &[Option<Verdict>], has_caveats: bool) -> Self {
        let mut diverged = 0;
        let mut without_replay = 0;
        let mut spot_checked = 0;
        let mut is_any_reproduced = false;
        for verdict in stages {
            match verdict {
                Some(Verdict::Diverged) => diverged += 1,
                // An observed stage passes, but nothing was rerun for it.
                Some(Verdict::Observed) => {}
                Some(Verdict::SpotChecked) => spot_checked += 1,
                Some(verdict) if verdict.passes() => is_any_reproduced = true,
                Some(_) | None => without_replay += 1,
            }
        }

        let all = count(stages.len(), "stage");
        let (tone, text) = if diverged > 0 {
            (Tone::Bad, format!("The ledger is whole, but {diverged} of {all} diverged"))
        } else if spot_checked > 0 && without_replay == 0 {
            (Tone::Doubtful, format!("The ledger is whole, but {spot_checked} of {all} had only spot checks"))
        } else if !is_any_reproduced && spot_checked == 0 {
            (Tone::Doubtful, "The ledger is whole, but no stage has been reproduced".to_owned())
        } else if without_replay > 0 {
            (Tone::Doubtful, format!("The ledger is whole, but {without_replay} of {all} had no replay"))
        } else if has_caveats {
            (Tone::Doubtful, "The ledger is whole and every stage passed its replay, with caveats".to_owned())
        } else {
            (Tone::Good, "The ledger is whole, and every stage passed its replay".to_owned())
        };
        Self { tone, text }
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict::{
        Diverged, Identical, NotReplayable, Observed, SameBehaviour, WithinTolerance,
    };

    use super::*;

    fn text(stages: &[Option<Verdict>]) -> String {
        Headline::of_whole_ledger(stages, false).text
    }

    #[test]
    fn a_later_pass_does_not_outweigh_a_divergence() {
        assert_eq!(stage_verdict(&[Diverged, Identical]), Some(Diverged));
        assert_eq!(stage_verdict(&[Identical, WithinTolerance]), Some(WithinTolerance));
    }

    #[test]
    fn a_host_that_could_not_replay_counts_only_alone() {
        assert_eq!(stage_verdict(&[NotReplayable, Identical]), Some(Identical));
        assert_eq!(stage_verdict(&[NotReplayable]), Some(NotReplayable));
        assert_eq!(stage_verdict(&[]), None);
    }

    #[test]
    fn a_spot_check_is_never_shown_as_a_whole_replay_and_does_not_hide_one() {
        let spot = Verdict::SpotChecked;
        assert_eq!(stage_verdict(&[NotReplayable, spot]), Some(spot));
        assert_eq!(stage_verdict(&[spot, Identical]), Some(Identical));
        assert_eq!(
            text(&[Some(Identical), Some(spot)]),
            "The ledger is whole, but 1 of 2 stages had only spot checks"
        );
    }

    #[test]
    fn one_diverged_stage_is_the_headline() {
        let headline = Headline::of_whole_ledger(&[Some(Identical), Some(Diverged), None], false);
        assert_eq!(headline.text, "The ledger is whole, but 1 of 3 stages diverged");
        assert!(matches!(headline.tone, Tone::Bad));
    }

    #[test]
    fn without_a_rerun_nothing_has_been_reproduced() {
        for stages in [&[][..], &[None], &[Some(Observed)], &[Some(NotReplayable)]] {
            assert_eq!(text(stages), "The ledger is whole, but no stage has been reproduced");
        }
    }

    #[test]
    fn stages_without_a_replay_are_counted() {
        let stages = [Some(Identical), Some(NotReplayable), None];
        assert_eq!(text(&stages), "The ledger is whole, but 2 of 3 stages had no replay");
    }

    #[test]
    fn only_a_full_pass_without_caveats_is_good() {
        let stages = [Some(SameBehaviour), Some(Observed)];
        assert!(matches!(Headline::of_whole_ledger(&stages, false).tone, Tone::Good));
        assert!(matches!(Headline::of_whole_ledger(&stages, true).tone, Tone::Doubtful));
    }
}
