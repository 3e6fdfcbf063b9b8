//! The first section of the page: the overall verdict, and what it does and does not rest on.

use maud::{Markup, html};

use super::{
    Findings,
    widgets::{tone_class, verdict_class, verdict_word},
};
use crate::base::text::count;

pub fn section(findings: &Findings) -> Markup {
    let audit = &findings.audit;
    let headline = findings.headline();
    let has_passed = audit.problems.is_empty();
    html! {
        div class={ "banner " (tone_class(headline.tone)) } {
            h2 { (headline.text) }
            @if has_passed { (tally(findings)) }
        }
        @if has_passed { (scope(findings)) } @else { (problems(findings)) }
        dl.card {
            @if let Some(keyring) = &audit.keyring {
                dt { "First key" }
                dd {
                    code { (keyring.rules.founder()) }
                    p.muted { "It founded this ledger and admitted all other keys. Compare it with the one that the ledger's owner gave you." }
                }
            }
            @if let Some(checkpoint) = &audit.checkpoint {
                dt { "Checkpoint" }
                dd { code { (checkpoint.head.size) " " (checkpoint.head.root) } }
            }
        }
    }
}

/// Counts the events, the stages, and the stages with each verdict.
fn tally(findings: &Findings) -> Markup {
    let mut verdicts = findings.verdicts();
    // The strongest verdict comes first, and the stages without any come last.
    verdicts.sort_by_key(|verdict| (verdict.is_none(), *verdict));
    html! {
        p {
            (count(findings.audit.events, "signed event")) " · " (count(verdicts.len(), "stage"))
            @for alike in verdicts.chunk_by(|a, b| a == b) {
                " "
                span class={ "badge " (verdict_class(alike[0])) } { (alike.len()) " " (verdict_word(alike[0])) }
            }
        }
    }
}

fn scope(findings: &Findings) -> Markup {
    html! {
        div.columns {
            div.card { h3 { "Checked" } (list(&findings.audit.checked)) }
            div.card { h3 { "Not checked" } (list(&findings.audit.unchecked)) }
        }
        p.muted {
            "The journal is the file of signed events. The sled log is a database that holds a second copy of them. "
            "The founder is the key that began the ledger."
        }
        @if !findings.caveats.is_empty() {
            div.card.doubtful { h3 { "Take note" } (list(&findings.caveats)) }
        }
    }
}

fn problems(findings: &Findings) -> Markup {
    let messages: Vec<_> = findings.audit.problems.iter().map(|problem| problem.error.to_string()).collect();
    html! {
        div.card {
            h3 { "Problems" }
            (list(&messages))
            p { "Nothing else in this ledger can be relied on, so nothing else is shown." }
        }
    }
}

fn list(items: &[String]) -> Markup {
    html! {
        ul { @for item in items { li { (with_code_spans(item)) } } }
    }
}

/// Sets what stands between backticks as code.
fn with_code_spans(text: &str) -> Markup {
    html! {
        @for (position, piece) in text.split('`').enumerate() {
            @if position % 2 == 1 { code { (piece) } } @else { (piece) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backticks_are_the_only_markup_in_a_message() {
        assert_eq!(
            with_code_spans("run `a <b>` <i>").into_string(),
            "run <code>a &lt;b&gt;</code> &lt;i&gt;"
        );
    }
}
