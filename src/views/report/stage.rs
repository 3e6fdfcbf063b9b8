//! One stage's evidence.

use std::io::{Read as _, Seek as _, SeekFrom};

use indicatif::HumanBytes;
use ledger_schema::{
    Artifact, ObjectRef, ObjectType,
    body::{OutputVerdict, Verdict},
};
use maud::{Markup, html};
use serde_json::Value;
use stagelog_replay::reproductions::Reproduction;

use super::{digest, findings::Stage, moment, table, verdict_class, verdict_word};
use crate::{
    base::text,
    host::environment,
    store::{ledger::Keyring, objects::Objects},
};

const MOST_FILES: usize = 50;
const MOST_REPLAYS: usize = 10;
const LOG_TAIL_BYTES: u64 = 4096;
/// A log is rehashed before it is shown, so a longer one is not.
const LONGEST_LOG_BYTES: u64 = 16 << 20;

pub fn card(position: usize, stage: &Stage, keyring: &Keyring, objects: &Objects) -> Markup {
    let (run, verdict) = (&stage.step.run, stage.verdict());
    let (spec, evidence) = (run.spec(), &run.finished.evidence);
    let signer =
        |key| html! { (keyring.member(key).map(|member| member.name).unwrap_or_default()) " " (digest(key)) };
    let file = |role: &str, artifact: &Artifact, terms: String| {
        let size = if artifact.r#type == ObjectType::Tree {
            "folder".to_owned()
        } else {
            HumanBytes(artifact.size).to_string()
        };
        html! { tr { td { (role) } td.wide { (artifact.path) } td { (digest(artifact.digest)) } td { (size) } td { (terms) } } }
    };
    let inputs = run.started.inputs.iter().map(|input| file("in", input, String::new()));
    let outputs = run
        .finished
        .outputs
        .iter()
        .zip(&spec.outputs)
        .map(|(output, declared)| file("out", output, declared.terms()));
    let unlisted: usize =
        [inputs.len(), outputs.len()].iter().map(|files| files.saturating_sub(MOST_FILES)).sum();
    // Those that speak against it are never among those left out.
    let mut replays: Vec<_> = stage.reproductions.iter().collect();
    replays.sort_by_key(|one| std::cmp::Reverse((one.replayed.verdict == Verdict::Diverged, one.index)));
    html! {
        details.card.stage id={ "stage-" (position) } open[verdict == Some(Verdict::Diverged)] {
            summary {
                strong { (run.name) }
                span.muted { (spec.kind) " · " (text::duration(evidence.wall_ms)) }
                span class={ "badge " (verdict_class(verdict)) } { (verdict_word(verdict)) }
            }
            @for one in replays.iter().take(MOST_REPLAYS) { (replay(one, signer(one.signer))) }
            dl {
                @for (name, value) in &spec.params { dt { (name) } dd { code { (setting(value)) } } }
                @if let Some(image) = &run.started.image { dt { "Image" } dd { (image.reference) " " (digest(image.id.0)) } }
                dt { "Recorded" } dd { "by " (signer(run.signer)) ", " (moment(stage.step.time)) " UTC, in event " (run.index) }
                dt { "On" } dd { (environment::hardware(&run.started.environment)) ", " (run.started.environment.os.name) }
                @if let Some(bytes) = evidence.peak_memory_bytes { dt { "Peak memory" } dd { (HumanBytes(bytes)) } }
                @if !run.reports.is_empty() {
                    dt { "Reported" } dd { (text::some_of(&Vec::from_iter(run.reports.iter().map(|report| &report.kind)), 12)) }
                }
            }
            @if inputs.len() + outputs.len() > 0 {
                (table(&["", "Path", "SHA-256", "Size", "Contract"], html! { @for row in inputs.take(MOST_FILES).chain(outputs.take(MOST_FILES)) { (row) } }))
            }
            @if unlisted > 0 { p.muted { "and " (text::count(unlisted, "more file")) } }
            @for (name, log) in [("stdout", evidence.stdout), ("stderr", evidence.stderr)] {
                @if let Some(log) = log {
                    h4 { (name) }
                    @match tail(&log, objects) {
                        Some(text) => pre tabindex="0" { (text) },
                        None => p.muted { (HumanBytes(log.size)) ", not at hand: " (digest(log.digest)) },
                    }
                }
            }
        }
    }
}

fn setting(value: &Value) -> String {
    let is_plain = |word: &&str| !word.is_empty() && !word.contains(char::is_whitespace);
    let words: Option<Vec<_>> =
        value.as_array().and_then(|words| words.iter().map(|word| word.as_str().filter(is_plain)).collect());
    let text = value
        .as_str()
        .map(|text| text.trim().to_owned())
        .or(words.map(|words| words.join(" ")))
        .unwrap_or_else(|| value.to_string());
    text.char_indices().nth(2000).map_or(text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

fn replay(Reproduction { index, time, replayed, .. }: &Reproduction, signer: Markup) -> Markup {
    let is_telling =
        |output: &&OutputVerdict| output.replayed.is_some_and(|digest| digest != output.recorded);
    html! {
        div class={ "replay " (verdict_class(Some(replayed.verdict))) } {
            p {
                strong { (replayed.verdict) } " · replayed by " (signer) ", " (moment(*time)) " UTC, in event " (index)
                @if let Some(environment) = &replayed.environment { br; span.muted { "on " (environment::hardware(environment)) } }
            }
            @if let Some(reason) = &replayed.reason { p { (reason) } }
            @for output in replayed.outputs.iter().filter(is_telling) { (differences(output)) }
            @for cause in &replayed.causes {
                p { strong { "Cause: " (cause.cause) } " · " (cause.evidence) @if let Some(pin) = &cause.pin { br; span.muted { "To pin it: " (pin) } } }
            }
        }
    }
}

fn differences(output: &OutputVerdict) -> Markup {
    let rows = html! {
        @for found in &output.details {
            @let distance = found.distance.filter(|distance| distance.incomparable < distance.differing);
            tr {
                td { code { (found.member) @if !found.member.is_empty() && !found.place.is_empty() { ": " } (found.place) } }
                @match distance.zip(found.values.as_ref()) {
                    Some((distance, [a, b])) => {
                        td.wide { (distance.differing) " of " (distance.total) " differ, first " @if let Some(index) = &found.index { "at " (format!("{index:?}")) ": " } (a) " → " (b) }
                        td { (format!("{:.2e}", distance.max_absolute)) }
                        td { (format!("{:.2e}", distance.max_relative)) }
                        td { (distance.max_ulp.map(|ulp| ulp.to_string()).unwrap_or_default()) }
                    }
                    None => td.wide colspan="4" { (found.summary) },
                }
            }
        }
    };
    html! {
        p { code { (output.path) } " was " (digest(output.recorded)) ", and is " (digest(output.replayed.unwrap_or(output.recorded))) }
        @if output.details.is_empty() { p { (text::some_of(&output.differences, 10)) } }
        @else { (table(&["Where", "What differs", "Absolute", "Relative", "ULP"], rows)) }
    }
}

fn tail(log: &ObjectRef, objects: &Objects) -> Option<String> {
    let (mut file, mut bytes) =
        (objects.open(Some(log).filter(|log| log.size <= LONGEST_LOG_BYTES)?).ok()?, Vec::new());
    file.seek(SeekFrom::Start(log.size.saturating_sub(LOG_TAIL_BYTES)))
        .and_then(|_| file.read_to_end(&mut bytes))
        .ok()?;
    Some(
        format!("{}{}", if log.size > LOG_TAIL_BYTES { "…" } else { "" }, String::from_utf8_lossy(&bytes))
            .replace("\r\n", "\n"),
    )
}
