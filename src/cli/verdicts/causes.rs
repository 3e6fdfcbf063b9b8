//! Prints what the experiments of `--vary` showed, for people.

use std::fmt::Display;

use ledger_schema::body::{ExactReplay, Sensitivity, StageReplayed};

use super::text::{WIDTH, detail};
use crate::{
    base::text,
    cli::terminal,
    rerun::{ExactTried, FoundCause, UnvariedFactor, Variation},
    views::tone::Tone,
};

pub fn print_variation(variation: &Variation, event: &StageReplayed) {
    for cause in &variation.causes {
        print_cause(cause);
    }
    if variation.unexplained && variation.causes.iter().all(FoundCause::is_established) {
        let is_exact = event.exact.as_ref().is_some_and(ExactReplay::is_exact_twice);
        let first = if is_exact { "what it computes outside torch" } else { "other programs or hardware" };
        let leads = format!(
            "no experiment explains it: look at {first}, files that the recorded run had and this host has not, and variables that were not recorded"
        );
        finding(Tone::Doubtful, "no cause", leads);
    }
    if !variation.no_effect.is_empty() {
        finding(Tone::Neutral, "no effect", variation.no_effect.join(", "));
    }
    if !variation.pinned.is_empty() {
        finding(Tone::Neutral, "pinned", variation.pinned.join(", "));
    }
    print_by_reason("not established", &variation.not_established);
    print_by_reason("not varied", &variation.not_varied);
    for program in &variation.unreached {
        finding(Tone::Doubtful, "not checked", format_args!("{program}, and so may escape the experiments"));
    }
    if variation.reruns > 0 {
        let reruns = text::count(variation.reruns, "rerun");
        let rate = variation.error_rate;
        let promise =
            format_args!("{reruns}, with a chance of at most {rate} that an innocent factor is blamed");
        finding(Tone::Neutral, "error rate", promise);
    }
}

/// Prints one line for each reason, with all factors that have it.
fn print_by_reason(word: &str, factors: &[UnvariedFactor]) {
    let mut reasons = Vec::new();
    for factor in factors {
        if !reasons.contains(&&factor.reason) {
            reasons.push(&factor.reason);
        }
    }
    for reason in reasons {
        let alike = factors.iter().filter(|factor| factor.reason == *reason);
        let names: Vec<_> = alike.map(|factor| factor.factor.as_str()).collect();
        finding(Tone::Doubtful, word, format_args!("{}: {reason}", names.join(", ")));
    }
}

fn print_cause(cause: &FoundCause) {
    let Sensitivity { cause: name, evidence, verdict, pin, contract, .. } = &cause.sensitivity;
    let (tone, word) = if verdict.passes() { (Tone::Neutral, "tolerated") } else { (Tone::Bad, "cause") };
    if cause.is_established() {
        finding(tone, word, format_args!("{name}: {evidence}"));
    } else {
        finding(tone, word, format_args!("not established: {evidence}"));
    }
    if let Some(difference) = &cause.difference {
        detail(format_args!("  {difference}"));
    }
    if let Some(reruns) = cause.confirming_reruns {
        detail(format_args!(
            "  confirmed by {}, with and without it in random order",
            text::count(reruns, "rerun")
        ));
    }
    if let Some(pin) = pin
        && !verdict.passes()
    {
        let label = if cause.pin_tried { "pin it" } else { "by hand, not tried" };
        detail(format_args!("  {label}: {pin}"));
    }
    if let Some(tried) = &cause.exact {
        detail(format_args!("  {}", about_exact(tried)));
    }
    if let Some(contract) = contract {
        detail(format_args!("  or allow it: {contract}"));
    }
}

fn about_exact(tried: &ExactTried) -> String {
    match tried {
        ExactTried::Agrees => "or record it with exact = true: under that, reruns with and without it agree".to_owned(),
        ExactTried::AgreesInContent => {
            "or record it with exact = true and compare = \"content\": under those, reruns with and without it agree".to_owned()
        }
        ExactTried::Differs => "exact = true was tried, and reruns with and without it still differ".to_owned(),
        ExactTried::Refused { reason } => format!("exact = true was tried, but {reason}"),
        ExactTried::Failed { reason } => format!("exact = true was tried, but a rerun failed: {reason}"),
    }
}

/// Prints one result of the experiments, indented below its stage's verdict.
fn finding(tone: Tone, word: &str, text: impl Display) {
    terminal::verdict(tone, format_args!("  {word}"), WIDTH + 2, text);
}
