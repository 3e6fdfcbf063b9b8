//! Shows each rule of the auditor's policy, and its result.

use maud::{Markup, html};

use super::widgets;
use crate::{audit::policy::PolicyResult, views::tone::Tone};

pub fn section(results: &[PolicyResult]) -> Markup {
    let rows = html! {
        @for result in results {
            @let (tone, word) = if result.holds { (Tone::Good, "holds") } else { (Tone::Bad, "broken") };
            tr {
                td { span class=(widgets::tone_class(tone)) { (word) } }
                td { (result.rule) }
                td { (result.found) }
            }
        }
    };
    widgets::table(&["Result", "Rule", "What the ledger shows"], rows)
}
