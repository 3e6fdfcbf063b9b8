//! Shows the signed verdicts on one stage, and how its outputs differed.

use std::cmp::Reverse;

use ledger_schema::body::{Difference, OutputVerdict, Verdict};
use maud::{Markup, html};
use stagelog_replay::{history::Success, reproductions::Reproduction};

use super::widgets::{digest, moment, signer, table, verdict_class};
use crate::{
    base::text,
    host::environment,
    store::ledger::Keyring,
    views::{exact, sealing, steps},
};

const MOST_REPLAYS: usize = 10;

/// Shows the latest replays. Those that diverged come first, so that later passes cannot crowd them out.
pub fn list(reproductions: &[Reproduction], run: &Success, keyring: &Keyring) -> Markup {
    let mut replays: Vec<_> = reproductions.iter().collect();
    replays.sort_by_key(|replay| (replay.replayed.verdict != Verdict::Diverged, Reverse(replay.index)));
    html! {
        @for reproduction in replays.into_iter().take(MOST_REPLAYS) { (replay(reproduction, run, keyring)) }
    }
}

fn replay(reproduction: &Reproduction, run: &Success, keyring: &Keyring) -> Markup {
    let replayed = &reproduction.replayed;
    html! {
        div class={ "replay " (verdict_class(Some(replayed.verdict))) } {
            p {
                strong { (replayed.verdict) }
                @if let Some(word) = sealing::word(replayed) { ", " (word) }
                " · replayed by " (signer(reproduction.signer, keyring))
                ", " (moment(reproduction.time)) " UTC, in event " (reproduction.index)
                @if let Some(environment) = &replayed.environment {
                    br;
                    span.muted { "on " (environment::hardware(environment)) }
                }
            }
            @if let Some(devices) = exact::devices(replayed) { p { (devices) } }
            @for line in steps::details(replayed, run) { p { (line) } }
            @if let Some(reason) = &replayed.reason { p { (reason) } }
            @for line in sealing::details(replayed) { p { (line) } }
            @for output in &replayed.outputs { (changed_output(output)) }
            @for cause in &replayed.causes {
                p {
                    strong { "Cause: " (cause.cause) } " · " (cause.evidence)
                    @if let Some(pin) = &cause.pin {
                        br;
                        span.muted { "To pin it: " (pin) }
                    }
                }
            }
        }
    }
}

/// Shows how a replayed output differs from the recorded one, or nothing if it has no other digest.
fn changed_output(output: &OutputVerdict) -> Markup {
    let replayed = match output.replayed {
        Some(replayed) if replayed != output.recorded => replayed,
        _ => return html! {},
    };
    html! {
        p { code { (output.path) } " was " (digest(output.recorded)) ", and is " (digest(replayed)) }
        @if output.details.is_empty() {
            p { (text::some_of(&output.differences, 10)) }
        } @else {
            @let rows = html! { @for difference in &output.details { (difference_row(difference)) } };
            (table(&["Where", "What differs", "Absolute", "Relative", "ULP"], rows))
        }
    }
}

fn difference_row(difference: &Difference) -> Markup {
    let Difference { member, place, .. } = difference;
    let separator = if member.is_empty() || place.is_empty() { "" } else { ": " };
    html! {
        tr {
            td { code { (member) (separator) (place) } }
            @match distance_cells(difference) {
                Some(cells) => (cells),
                None => td.wide colspan="4" { (difference.summary) },
            }
        }
    }
}

/// Returns the cells that say how far numbers are apart, or `None` if no differing numbers could be compared.
fn distance_cells(difference: &Difference) -> Option<Markup> {
    let distance = difference.distance?;
    let [recorded, replayed] = difference.values.as_ref()?;
    if distance.incomparable >= distance.differing {
        return None;
    }
    Some(html! {
        td.wide {
            (distance.differing) " of " (distance.total) " differ, first "
            @if let Some(index) = &difference.index { "at " (format!("{index:?}")) ": " }
            (recorded) " → " (replayed)
        }
        td { (format!("{:.2e}", distance.max_absolute)) }
        td { (format!("{:.2e}", distance.max_relative)) }
        td { @if let Some(ulp) = distance.max_ulp { (ulp.to_string()) } }
    })
}
