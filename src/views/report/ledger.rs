//! The sections about the ledger itself: its keys and its events.

use std::collections::HashMap;

use maud::{Markup, PreEscaped, html};

use super::{
    findings::EventRow,
    widgets::{digest, moment, table},
};
use crate::{
    base::{error::Result, text},
    store::{ledger::Keyring, temporary_list::TemporaryList},
};

pub fn keys(keyring: &Keyring) -> Markup {
    let rows = html! {
        @for member in keyring.members() {
            tr {
                td { (member.name) }
                td { (digest(member.key.id())) }
                td { (text::some_of(&Vec::from_iter(&member.roles), 10)) }
                td { "event " (member.admitted) }
                td {
                    @match (member.ended, member.successor) {
                        (None, _) => span.badge.good { "active" },
                        (Some(event), Some(_)) => span.badge.neutral { "rotated by event " (event) },
                        (Some(event), None) => span.badge.bad { "revoked by event " (event) },
                    }
                }
            }
        }
    };
    table(&["Name", "Key", "Roles", "Admitted", "Standing"], rows)
}

/// Stands in the page where the events go. No user's text can look like it, since `<` is escaped there.
const PLACE_OF_EVENTS: &str = "<!-- events -->";

/// Puts the events into a page as JSON. They are most of a large page, so they come last, and are never copied.
pub fn with_events(page: String, events: &TemporaryList<EventRow>, keyring: &Keyring) -> Result<String> {
    let Some((before, after)) = page.split_once(PLACE_OF_EVENTS) else { return Ok(page) };
    let names: HashMap<_, _> =
        keyring.members().into_iter().map(|member| (member.key.id(), member.name)).collect();

    let mut filled = format!("{before}[");
    for (position, row) in events.iter().enumerate() {
        let row = row?;
        if position > 0 {
            filled.push(',');
        }
        // Each row becomes an array of its cells. The script puts the index before them.
        let cells = (moment(row.time), &row.kind, &row.stage, &names[&row.signer], &row.summary);
        // In a script element, only `<` could end the text early.
        filled += &text::json_line(&cells).trim_end().replace('<', "\\u003c");
    }
    filled += "]\n";
    filled += after;
    Ok(filled)
}

/// Returns an empty table, and a place for the events. `events.js` fills the table with one page of them at a time.
pub fn events() -> Markup {
    html! {
        div.toolbar {
            input #search type="search" aria-label="Search the events"
                placeholder="Search the events (press /)" autocomplete="off";
            output #found for="search" aria-live="polite" {}
            button #earlier type="button" { "Previous" }
            button #later type="button" { "Next" }
        }
        (table(&["#", "Time (UTC)", "Kind", "Stage", "Signer", "Summary"], html! {}))
        noscript { p { "The list of events needs JavaScript." } }
        script #data type="application/json" { (PreEscaped(PLACE_OF_EVENTS)) }
    }
}
