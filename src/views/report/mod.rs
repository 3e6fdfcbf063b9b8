//! One HTML page of what a ledger shows.
//!
//! Invariant: the page is one file that asks the network for nothing, and names and logs are text in it. `maud`
//! escapes all that is spliced in, the script sets only `textContent`, and the page's policy allows no other script.
//!
//! Invariant: of a ledger that fails its audit, the page shows the problems and nothing else.

mod benchmarks;
mod experiments;
mod findings;
mod graph;
mod headline;
mod ledger;
mod overview;
mod plot;
mod policy;
mod profiles;
mod replays;
mod splits;
mod stage;
mod steps;
mod widgets;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::Digest;
use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use findings::Findings;
pub(super) use headline::stage_verdict;

use crate::{
    base::{error::Result, os, text},
    store::objects::Objects,
};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("events.js");

/// A part of the page below the verdict, with a link in the page's head.
struct PageSection {
    id: &'static str,
    title: &'static str,
    body: Markup,
}

pub fn page(findings: &Findings, objects: &Objects) -> Result<String> {
    let origin = match &findings.audit.keyring {
        Some(keyring) => keyring.rules.founder().name(),
        None => "A ledger",
    };
    let sections = sections(findings, objects);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(content_security_policy());
                link rel="icon" href="data:,";
                title { (origin) " · stagelog report" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    p.kicker { "stagelog report · " (widgets::moment(os::now())) }
                    h1 { (origin) }
                    nav aria-label="Sections" {
                        a href="#verdict" { "Verdict" }
                        @for section in &sections {
                            a href={ "#" (section.id) } { (section.title) }
                        }
                    }
                }
                main {
                    section #verdict { (overview::section(findings)) }
                    @for section in sections {
                        section id=(section.id) {
                            h2 { (section.title) }
                            (section.body)
                        }
                    }
                }
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    // Direction marks in a name could make a line read otherwise.
    let page = text::clean(&page.into_string()).into_owned();
    match &findings.audit.keyring {
        Some(keyring) => ledger::with_events(page, &findings.events, keyring),
        None => Ok(page),
    }
}

/// Returns a policy that allows the page's own style and script, by their digests, and nothing from the network.
fn content_security_policy() -> String {
    let style = BASE64_STANDARD.encode(Digest::of(STYLE).as_bytes());
    let script = BASE64_STANDARD.encode(Digest::of(SCRIPT).as_bytes());
    format!(
        "default-src 'none'; img-src data:; style-src 'sha256-{style}'; script-src 'sha256-{script}'; base-uri 'none'"
    )
}

/// Returns the sections that have something to show. A ledger that failed its audit has none.
fn sections(findings: &Findings, objects: &Objects) -> Vec<PageSection> {
    let mut sections = Vec::new();
    let Some(keyring) = &findings.audit.keyring else { return sections };
    if !findings.audit.problems.is_empty() {
        return sections;
    }
    let mut add = |id, title, body| sections.push(PageSection { id, title, body });
    if !findings.policy.is_empty() {
        add("policy", "Policy", policy::section(&findings.policy));
    }
    if !findings.stages.is_empty() {
        add("graph", "Pipeline", graph::draw(&findings.stages));
        add("stages", "Stages", stage::cards(&findings.stages, keyring, objects));
    }
    if !findings.experiments.is_empty() {
        add("experiments", "Experiments", experiments::section(&findings.experiments));
    }
    if let Some(splits) = splits::section(&findings.stages) {
        add("splits", "Splits", splits);
    }
    if !findings.benchmarks.is_empty() {
        add("benchmarks", "Benchmarks", benchmarks::section(&findings.benchmarks));
    }
    if !findings.profiles.is_empty() {
        add("profiles", "Profiles", profiles::section(&findings.profiles, objects));
    }
    add("keys", "Keys", ledger::keys(keyring));
    add("events", "Events", ledger::events());
    sections
}
