//! One HTML page of what a ledger shows.
//!
//! Invariant: the page is one file that asks the network for nothing, and names and logs are text in it. `maud`
//! escapes all that is spliced in, the script sets only `textContent`, and the page's policy allows no other script.
//!
//! Invariant: of a ledger that fails its audit, the page shows the problems and nothing else.

mod charts;
mod findings;
mod graph;
mod plot;
mod stage;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::{Digest, body::Verdict};
use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use findings::Findings;

use crate::{
    base::{text, text::count},
    store::{ledger::Keyring, objects::Objects},
    views::tone::Tone,
};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("events.js");

pub fn page(findings: &Findings, objects: &Objects) -> String {
    let (audit, (tone, headline)) = (&findings.audit, findings.headline());
    let origin = audit.keyring.as_ref().map_or("A ledger", |keyring| keyring.rules.founder().name());
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Digest::of(text).as_bytes()));
    let policy = format!(
        "default-src 'none'; img-src data:; style-src 'sha256-{style}'; script-src 'sha256-{script}'; base-uri 'none'"
    );
    let sections = audit
        .keyring
        .as_ref()
        .filter(|_| audit.problems.is_empty())
        .map(|keyring| sections(findings, keyring, objects));
    let sections: Vec<_> =
        sections.into_iter().flatten().filter_map(|(id, title, body)| Some((id, title, body?))).collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(policy);
                link rel="icon" href="data:,";
                title { (origin) " · stagelog report" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    p.kicker { "stagelog report · " (moment(crate::base::os::now())) }
                    h1 { (origin) }
                    nav aria-label="Sections" {
                        a href="#verdict" { "Verdict" }
                        @for (id, title, _) in &sections { a href={ "#" (id) } { (title) } }
                    }
                }
                main {
                    section #verdict {
                        div class={ "banner " (class(tone)) } { h2 { (headline) } (tally(findings)) }
                        (scope(findings))
                    }
                    @for (id, title, body) in sections { section id=(id) { h2 { (title) } (body) } }
                }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    // Direction marks in a name could make a line read otherwise.
    text::clean(&page.into_string()).into_owned()
}

fn sections(
    findings: &Findings,
    keyring: &Keyring,
    objects: &Objects,
) -> [(&'static str, &'static str, Option<Markup>); 7] {
    let has_stages = !findings.stages.is_empty();
    let stages = || html! { @for (at, stage) in findings.stages.iter().enumerate() { (stage::card(at, stage, keyring, objects)) } };
    [
        ("graph", "Pipeline", has_stages.then(|| graph::draw(&findings.stages))),
        ("stages", "Stages", has_stages.then(stages)),
        ("splits", "Splits", charts::splits(findings)),
        ("benchmarks", "Benchmarks", charts::benchmarks(&findings.benchmarks)),
        ("profiles", "Profiles", charts::profiles(&findings.profiles, objects)),
        ("keys", "Keys", Some(keys(keyring))),
        ("events", "Events", Some(events(findings, keyring))),
    ]
}

fn tally(findings: &Findings) -> Markup {
    let mut verdicts: Vec<_> = findings.stages.iter().map(findings::Stage::verdict).collect();
    verdicts.sort_by_key(|verdict| (verdict.is_none(), *verdict));
    html! {
        @if findings.audit.problems.is_empty() {
            p {
                (count(findings.audit.events, "signed event")) " · " (count(verdicts.len(), "stage"))
                @for alike in verdicts.chunk_by(|a, b| a == b) {
                    " " span class={ "badge " (verdict_class(alike[0])) } { (alike.len()) " " (verdict_word(alike[0])) }
                }
            }
        }
    }
}

fn scope(Findings { audit, review, caveats, .. }: &Findings) -> Markup {
    let item = |text: &str| html! { @for (at, part) in text.split('`').enumerate() { @if at % 2 == 1 { code { (part) } } @else { (part) } } };
    let list = |items: &mut dyn Iterator<Item = &String>| html! { ul { @for text in items { li { (item(text)) } } } };
    html! {
        @if audit.problems.is_empty() {
            div.columns {
                div.card { h3 { "Checked" } (list(&mut audit.checked.iter())) }
                div.card { h3 { "Not checked" } (list(&mut audit.unchecked.iter())) }
            }
            @if !(review.flags.is_empty() && caveats.is_empty()) {
                div.card.doubtful { h3 { "Take note" } (list(&mut review.flags.iter().map(|flag| &flag.message).chain(caveats))) }
            }
        } @else {
            div.card {
                h3 { "Problems" }
                (list(&mut audit.problems.iter().map(|problem| &problem.error.message)))
                p { "Nothing else in this ledger can be relied on, so nothing else is shown." }
            }
        }
        dl.card {
            @if let Some(keyring) = &audit.keyring { dt { "Founder" } dd { code { (keyring.rules.founder()) } } }
            @if let Some(claim) = &audit.checkpoint { dt { "Checkpoint" } dd { code { (claim.head.size) " " (claim.head.root) } } }
        }
    }
}

fn keys(keyring: &Keyring) -> Markup {
    table(
        &["Name", "Key", "Roles", "Admitted", "Standing"],
        html! {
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
        },
    )
}

fn events(findings: &Findings, keyring: &Keyring) -> Markup {
    let names: std::collections::HashMap<_, _> =
        keyring.members().into_iter().map(|member| (member.key.id(), member.name)).collect();
    let rows = findings
        .events
        .iter()
        .map(|row| (moment(row.time), &row.kind, &row.stage, &names[&row.signer], &row.summary));
    // In a script element, only `<` could end the text early.
    let data = text::json_line(&rows.collect::<Vec<_>>()).replace('<', "\\u003c");
    html! {
        div.toolbar {
            input #search type="search" aria-label="Search the events" placeholder="Search the events (press /)" autocomplete="off";
            output #found for="search" aria-live="polite" {}
            button #earlier type="button" { "Previous" }
            button #later type="button" { "Next" }
        }
        (table(&["#", "Time (UTC)", "Kind", "Stage", "Signer", "Summary"], html! {}))
        noscript { p { "The list of events needs JavaScript." } }
        script #data type="application/json" { (PreEscaped(data)) }
    }
}

fn table(heads: &[&str], rows: Markup) -> Markup {
    html! { div.scroll { table { thead { tr { @for head in heads { th scope="col" { (head) } } } } tbody { (rows) } } } }
}

fn digest(digest: impl std::fmt::Display) -> Markup {
    html! { code title=(digest) { (format!("{digest:.12}")) } }
}

fn moment(time: ledger_schema::Time) -> String {
    format!("{:.19}", time.to_string()).replace('T', " ")
}

fn class(tone: Tone) -> &'static str {
    match tone {
        Tone::Good => "good",
        Tone::Neutral => "neutral",
        Tone::Doubtful => "doubtful",
        Tone::Bad => "bad",
    }
}

fn verdict_class(verdict: Option<Verdict>) -> &'static str {
    class(verdict.map_or(Tone::Neutral, Tone::of))
}

fn verdict_word(verdict: Option<Verdict>) -> String {
    verdict.map_or("not replayed".to_owned(), |verdict| verdict.to_string())
}
