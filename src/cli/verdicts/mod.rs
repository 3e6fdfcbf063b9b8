//! Reports what a replay found: as text, as JSON, as cases for CI, and as an exit code.

mod cases;
mod causes;
pub mod dry_run;
mod json;
mod python;
mod text;

use ledger_schema::body::Verdict;

pub use self::{cases::cases, dry_run::preview, json::ReplayOutput, text::contrast_table};
use super::{pasted, terminal};
use crate::{
    base::{
        error::{ErrorKind, Fact, Hint},
        notice,
        text::count,
    },
    cli::exit::Exit,
    rerun::{ReplayConclusion, ReplayEnding, Replayed, ReplayedRuns},
    stage::outside,
};

/// Prints the results, and returns the code with which the command exits. A suggested command gets the
/// `flags_to_repeat`, so that it replays the same run in the same way.
pub fn report(
    replayed: &ReplayedRuns<'_>,
    conclusion: &ReplayConclusion,
    caveats: &[String],
    flags_to_repeat: &[String],
    json: bool,
) -> Exit {
    if json {
        terminal::json(&ReplayOutput::of(replayed, conclusion, caveats));
    } else {
        for (run, result) in replayed.iter() {
            text::print_stage(run, result);
        }
    }

    for caveat in caveats {
        notice::warn(caveat);
    }
    note_left_out(conclusion.unchanged, "unchanged since the snapshot");
    note_left_out(conclusion.excused, "for want of a GPU");
    if conclusion.is_wrongly_empty {
        let left_out = conclusion.unchanged + conclusion.excused;
        notice::error(&NothingRerunError { left_out, had_runs: !replayed.is_empty() }.into());
    }
    if !json && let Some((run, _)) = replayed.iter().find(|(_, result)| calls_for_experiments(result)) {
        let command = command_to_vary(run.name.as_str(), flags_to_repeat);
        notice::note(format_args!("`{command}` seeks the cause by experiment"));
    }
    exit_of(conclusion.ending)
}

fn command_to_vary(stage: &str, flags: &[String]) -> String {
    let flags = flags.iter().map(String::as_str);
    let mut words = vec!["stagelog", "replay"];
    if stage.starts_with('-') {
        // Such a name would be taken for a flag.
        words.extend(flags);
        words.extend(["--vary", "--", stage]);
    } else {
        words.push(stage);
        words.extend(flags);
        words.push("--vary");
    }
    words.into_iter().map(pasted::word).collect::<Vec<_>>().join(" ")
}

fn exit_of(ending: ReplayEnding) -> Exit {
    match ending {
        ReplayEnding::Passed => Exit::Success,
        ReplayEnding::Inconclusive => Exit::Unavailable,
        ReplayEnding::Diverged => Exit::Failed,
        ReplayEnding::Damaged => Exit::Damaged,
    }
}

fn note_left_out(stages: usize, why: &str) {
    if stages > 0 {
        notice::note(format_args!("not replayed, {why}: {}", count(stages, "stage")));
    }
}

/// Says whether a stage diverged on its recorded inputs, and `--vary` has not been tried.
fn calls_for_experiments(result: &Replayed) -> bool {
    result.event.verdict == Verdict::Diverged
        && result.explanation.variation.is_none()
        && !result.explanation.has_unfinished_experiments
        && result.event.fed.is_empty()
}

/// Returns all clues of a stage. For one that could not be replayed, that is the hint of the error.
fn clues(result: &Replayed) -> Vec<String> {
    let mut clues = result.explanation.clues.clone();
    if let Some(borrowing) = &result.explanation.borrowing {
        clues.extend(outside::declarations(&borrowing.denied));
    }
    if let Some(obstacle) = &result.explanation.obstacle {
        clues.extend(pasted::hint_of(obstacle));
    }
    clues
}

#[derive(Debug, thiserror::Error)]
#[error("nothing was rerun, so nothing was shown")]
struct NothingRerunError {
    /// How many stages a snapshot or a missing GPU left out.
    left_out: usize,
    had_runs: bool,
}

impl Fact for NothingRerunError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

impl Hint for NothingRerunError {
    fn hint(&self) -> Option<String> {
        let hint = if self.left_out > 0 {
            "pass --allow-empty if that is to pass"
        } else if self.had_runs {
            "replay a stage with an output that is not `observed`"
        } else {
            "record a stage first"
        };
        Some(hint.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggested_command_keeps_each_name_one_word() {
        let flags = ["--from".to_owned(), "my site".to_owned()];
        assert_eq!(command_to_vary("a; b", &flags), "stagelog replay 'a; b' --from 'my site' --vary");
        assert_eq!(command_to_vary("-a", &[]), "stagelog replay --vary -- -a");
    }

    #[test]
    fn only_a_pass_exits_with_zero() {
        assert_eq!(exit_of(ReplayEnding::Passed).code(), 0);
        assert_eq!(exit_of(ReplayEnding::Diverged).code(), 1);
        assert_eq!(exit_of(ReplayEnding::Inconclusive).code(), 3);
        assert_eq!(exit_of(ReplayEnding::Damaged).code(), 4);
    }
}
