//! Puts into words what replays have found of a run's steps.

use ledger_schema::body::{
    ExactReplay, PartingCause, PartingOperator, SpanSample, StageReplayed, StepsChecked, Verdict,
};
use stagelog_replay::{
    history::Success,
    steps::{RecordedSteps, SpotChecks, StepSpan},
};

use crate::base::text;

/// Returns the lines that stand below a verdict. A stage that was not watched has none.
pub fn details(replayed: &StageReplayed, run: &Success) -> Vec<String> {
    let Some(steps) = replayed.steps.as_ref().filter(|steps| steps.recorded > 0) else { return Vec::new() };
    let StepsChecked { checked, recorded, .. } = *steps;
    let ends = if steps.ends == Some(Verdict::SpotChecked) { ", and the start and the end hold" } else { "" };
    let mut lines =
        vec![format!("steps: {checked} of {recorded} checked ({}){ends}", share(checked, recorded))];

    for (verdict, word) in [(Verdict::SpotChecked, "passed"), (Verdict::Diverged, "failed")] {
        let spans = steps.spans.iter().filter(|span| span.verdict == verdict);
        let spans: Vec<_> = spans.map(|span| StepSpan { from: span.from, to: span.to }).collect();
        if !spans.is_empty() {
            lines.push(format!("spans that {word}: {}", some_spans(&spans)));
        }
    }
    if let Some(sample) = &steps.sample
        && replayed.verdict == Verdict::SpotChecked
    {
        lines.push(about_sample(sample, steps.spans.len() as u64));
    }
    if let Some(step) = steps.first_diverging {
        let every = run.spec().steps.as_ref().map_or(1, |watch| watch.every);
        lines.push(about_difference(steps, step, every));
    }
    if let Some(operator) = &steps.operator {
        lines
            .push(about_operator(operator, replayed.exact.as_ref().is_some_and(ExactReplay::is_exact_twice)));
    }
    lines
}

/// Returns a share in percent. It is rounded down, so that only the whole is 100%.
fn share(part: u64, whole: u64) -> String {
    let per_mille = u128::from(part) * 1000 / u128::from(whole.max(1));
    format!("{}%", per_mille as f64 / 10.0)
}

fn some_spans<'a>(spans: impl IntoIterator<Item = &'a StepSpan>) -> String {
    let words: Vec<_> = spans.into_iter().map(|span| format!("{}..{}", span.from, span.to)).collect();
    text::some_of(&words, 10)
}

fn about_sample(sample: &SpanSample, drawn: u64) -> String {
    let SpanSample { seed, of, .. } = sample;
    let choice = format!("{drawn} of {} drawn with the seed {seed}", text::count(*of, "span"));
    if !sample.by_auditor {
        return format!("{choice}, by the run's own signer, who could have chosen them");
    }
    // A chance of missing is rounded up.
    let missed_per_mille = (u128::from(of.saturating_sub(drawn)) * 1000).div_ceil(u128::from(*of).max(1));
    let condition = if sample.seed_was_given { ", unless the run's signer could know that seed" } else { "" };
    let percent = missed_per_mille as f64 / 10.0;
    format!("{choice}; if one span is bad, the chance that they miss it is {percent}%{condition}")
}

fn about_difference(steps: &StepsChecked, step: u64, every: u64) -> String {
    let mut line = format!("first difference: step {step}");
    if every > 1 && step > 0 {
        line += &format!(", or up to {} before it", text::count(every - 1, "step"));
    }
    if let Some(rank) = steps.rank {
        line += &format!(", in rank {rank}");
    }
    if !steps.tensors.is_empty() {
        line += &format!(": {}", text::some_of(&steps.tensors, 6));
    }
    line
}

fn about_operator(operator: &PartingOperator, is_exact: bool) -> String {
    let mut line = format!("operator: {} in step {}", operator.name, operator.step);
    let pass = if operator.backward { "the backward pass of " } else { "" };
    match (&operator.module, &operator.line) {
        (Some(module), Some(place)) => line += &format!(", in {pass}{module}, at {place}"),
        (Some(place), None) | (None, Some(place)) if operator.backward => {
            line += &format!(", in {pass}{place}")
        }
        (Some(module), None) => line += &format!(", in {module}"),
        (None, Some(place)) => line += &format!(", at {place}"),
        (None, None) => {}
    }
    let cause = match operator.cause {
        PartingCause::Kernel if is_exact => {
            "its inputs were equal, so one of the two runs did not compute it as exact arithmetic defines it"
        }
        PartingCause::Kernel => {
            "its inputs were equal, so its kernel differs, as with other threads or hardware"
        }
        PartingCause::Seed => {
            "its inputs were equal and it drew other random numbers, so a seed is missing or differs"
        }
        PartingCause::Program => "only one of the two runs called it there",
        _ => {
            "its inputs already differed, as with another batch order, or data or a setting from outside torch"
        }
    };
    format!("{line}; {cause}")
}

/// Sums up a watched run's steps, and what all spot checks of it have found. An unwatched run has no line.
pub fn standing(run: &Success, checks: &SpotChecks) -> Option<String> {
    let recorded = match RecordedSteps::of(run)? {
        Ok(recorded) => recorded,
        Err(why) => return Some(format!("steps: not checked, because {why}")),
    };
    let count = recorded.count();
    let spans = recorded.spans().len();
    let mut line = format!("steps: {count} recorded");
    if spans > 0 {
        line += &format!(", in {}", text::count(spans, "span"));
    }
    if !checks.signers.is_empty() {
        let passed = checks.passed_steps();
        let signers = text::count(checks.signers.len(), "signer");
        line += &format!("; {passed} spot-checked ({}) by {signers}", share(passed, count));
    }
    if checks.signers.contains(&run.signer) {
        let by_others = checks.passed_by_others.iter().map(|span| span.steps()).sum();
        line += &format!(", and {} without the run's own", share(by_others, count));
    }
    if !checks.failed.is_empty() {
        line += &format!("; failed: {}", some_spans(&checks.failed));
    }
    if checks.has_failed_end {
        line += "; its start or its end has failed a check";
    } else if !checks.signers.is_empty() && !checks.has_passed_ends {
        line += "; its start and its end were not checked";
    }
    Some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rounding_flatters_a_check() {
        assert_eq!(share(99_999, 100_000), "99.9%");
        assert_eq!(share(20, 1000), "2%");
        let sample = |by_auditor| SpanSample::builder().seed("1").of(3).by_auditor(by_auditor).build();
        assert!(about_sample(&sample(true), 2).ends_with("is 33.4%"));
        assert!(!about_sample(&sample(false), 2).contains("chance"));
    }
}
