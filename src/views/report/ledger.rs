//! The sections about the ledger itself: its keys and its events.

use std::collections::HashMap;

use maud::{Markup, PreEscaped, html};

use super::{
    findings::EventRow,
    widgets::{digest, moment, table},
};
use crate::{base::text, store::ledger::Keyring};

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

/// Returns an empty table, and the events as JSON. `events.js` fills the table with one page of them at a time.
pub fn events(events: &[EventRow], keyring: &Keyring) -> Markup {
    let names: HashMap<_, _> =
        keyring.members().into_iter().map(|member| (member.key.id(), member.name)).collect();
    // Each row becomes an array of its cells. The script puts the index before them.
    let cells: Vec<_> = events
        .iter()
        .map(|row| (moment(row.time), &row.kind, &row.stage, &names[&row.signer], &row.summary))
        .collect();
    // In a script element, only `<` could end the text early.
    let data = text::json_line(&cells).replace('<', "\\u003c");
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
        script #data type="application/json" { (PreEscaped(data)) }
    }
}
