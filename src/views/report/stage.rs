//! The section that shows the evidence for each stage, on a card of its own.

use std::{
    collections::BTreeMap,
    io::{Read as _, Seek as _, SeekFrom},
};

use indicatif::HumanBytes;
use ledger_schema::{
    Artifact, ObjectRef, ObjectType,
    body::{StepsRecorded, Verdict},
};
use maud::{Markup, html};
use serde_json::Value;
use stagelog_replay::{history::Success, lineage::Step};

use super::{
    findings::ReportedStage,
    replays, steps,
    widgets::{digest, moment, signer, table, verdict_class, verdict_word},
};
use crate::{
    base::text,
    host::environment,
    store::{ledger::Keyring, objects::Objects},
    views::{exact, runs},
};

/// A card lists this many inputs, and as many outputs.
const MOST_FILES: usize = 50;
const MOST_PACKAGES: usize = 400;
const LONGEST_SETTING_CHARS: usize = 2000;
const LOG_TAIL_BYTES: u64 = 4096;
/// A whole log is rehashed before its end is shown, so a longer one is not shown.
const LONGEST_LOG_BYTES: u64 = 16 << 20;

pub fn cards(stages: &[ReportedStage], keyring: &Keyring, objects: &Objects) -> Markup {
    html! {
        @for (position, stage) in stages.iter().enumerate() { (card(position, stage, keyring, objects)) }
    }
}

fn card(position: usize, stage: &ReportedStage, keyring: &Keyring, objects: &Objects) -> Markup {
    let run = &stage.step.run;
    let evidence = &run.finished.evidence;
    let verdict = stage.verdict();
    html! {
        details.card.stage id={ "stage-" (position) } open[verdict == Some(Verdict::Diverged)] {
            summary {
                strong { (run.name) }
                span.muted {
                    (run.spec().kind) " · "
                    @if run.finished.reused.is_some() { "reused" } @else { (text::duration(evidence.wall_ms)) }
                }
                span class={ "badge " (verdict_class(verdict)) } { (verdict_word(verdict)) }
            }
            (replays::list(&stage.reproductions, run, keyring))
            (steps::section(stage, objects))
            (facts(&stage.step, keyring))
            (files(run))
            @if let Some(stdout) = &evidence.stdout { (log("stdout", stdout, objects)) }
            @if let Some(stderr) = &evidence.stderr { (log("stderr", stderr, objects)) }
        }
    }
}

/// Lists what a run was asked to do, and who ran it where.
fn facts(step: &Step, keyring: &Keyring) -> Markup {
    let run = &step.run;
    let environment = &run.started.environment;
    let mut reported_kinds: Vec<_> = run.reports.iter().map(|report| &report.kind).collect();
    reported_kinds.retain(|kind| *kind != StepsRecorded::KIND);
    html! {
        dl {
            @for (name, value) in &run.spec().params {
                dt { (name) }
                dd { code { (setting(value)) } }
            }
            @if !run.spec().parameters.is_empty() {
                dt { "Parameters" }
                dd { (values(&runs::parameter_values(&run.spec().parameters))) }
            }
            @if !run.finished.metrics.is_empty() {
                dt { "Metrics" }
                dd { (values(&run.finished.metrics)) }
            }
            @for (rule, judged) in run.spec().rules.iter().zip(&run.started.judged) {
                dt { "Rule" }
                dd { (rule) ", as its run " (digest(judged)) " had" }
            }
            @if let Some(origin) = &run.finished.reused {
                dt { "Reused" }
                dd { "from " (origin.stage) " in run " (digest(origin.run)) }
            }
            @if let Some(image) = &run.started.image {
                dt { "Image" }
                dd { (image.reference) " " (digest(image.id.0)) }
            }
            dt { "Recorded" }
            dd { "by " (signer(run.signer, keyring)) ", " (moment(step.time)) " UTC, in event " (run.index) }
            dt { "On" }
            dd { (environment::hardware(environment)) ", " (environment.os.name) }
            @if let Some(commit) = environment::commit_in_words(environment) {
                dt { "Git commit" }
                dd { code { (commit) } }
            }
            @if !environment.packages.is_empty() {
                @let packages: Vec<_> = environment.packages.iter().map(|(name, version)| format!("{name} {version}")).collect();
                dt { "Python packages" }
                dd { (text::some_of(&packages, MOST_PACKAGES)) }
            }
            @if let Some(words) = exact::of_run(run) {
                dt { "Exact arithmetic" }
                dd { (words) }
            }
            @if let Some(bytes) = run.finished.evidence.peak_memory_bytes {
                dt { "Peak memory" }
                dd { (HumanBytes(bytes)) }
            }
            @if !reported_kinds.is_empty() {
                dt { "Reported" }
                dd { (text::some_of(&reported_kinds, 12)) }
            }
        }
    }
}

fn values(values: &BTreeMap<String, Value>) -> String {
    text::abridged(&runs::values_in_words(values).join(", "), LONGEST_SETTING_CHARS)
}

/// Spells a setting as a user would type it, where that is unambiguous, and otherwise as JSON.
fn setting(value: &Value) -> String {
    let text = match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Array(items) => as_plain_words(items).unwrap_or_else(|| value.to_string()),
        _ => value.to_string(),
    };
    match text.char_indices().nth(LONGEST_SETTING_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// Joins strings with spaces, unless one of them is empty or has white space of its own.
fn as_plain_words(items: &[Value]) -> Option<String> {
    let mut words = Vec::new();
    for item in items {
        let word = item.as_str()?;
        if word.is_empty() || word.contains(char::is_whitespace) {
            return None;
        }
        words.push(word);
    }
    Some(words.join(" "))
}

fn files(run: &Success) -> Markup {
    let inputs = &run.started.inputs;
    let outputs: Vec<_> = run.finished.outputs.iter().zip(&run.spec().outputs).collect();
    let unlisted = inputs.len().saturating_sub(MOST_FILES) + outputs.len().saturating_sub(MOST_FILES);
    let rows = html! {
        @for input in inputs.iter().take(MOST_FILES) { (file_row("in", input, "")) }
        @for (output, declared) in outputs.iter().take(MOST_FILES) { (file_row("out", output, &declared.terms())) }
    };
    html! {
        @if !inputs.is_empty() || !outputs.is_empty() {
            (table(&["", "Path", "SHA-256", "Size", "Contract"], rows))
        }
        @if unlisted > 0 {
            p.muted { "and " (text::count(unlisted, "more file")) }
        }
    }
}

fn file_row(role: &str, artifact: &Artifact, contract: &str) -> Markup {
    html! {
        tr {
            td { (role) }
            td.wide { (artifact.path) }
            td { (digest(artifact.digest)) }
            td { @if artifact.r#type == ObjectType::Tree { "folder" } @else { (HumanBytes(artifact.size)) } }
            td { (contract) }
        }
    }
}

fn log(stream: &str, log: &ObjectRef, objects: &Objects) -> Markup {
    html! {
        h4 { (stream) }
        @match tail(log, objects) {
            Some(text) => pre tabindex="0" { (text) },
            None => p.muted { (HumanBytes(log.size)) ", not at hand: " (digest(log.digest)) },
        }
    }
}

/// Returns the end of a log, or `None` if the log is too long, absent or damaged.
fn tail(log: &ObjectRef, objects: &Objects) -> Option<String> {
    if log.size > LONGEST_LOG_BYTES {
        return None;
    }
    let mut file = objects.open(log).ok()?;
    file.seek(SeekFrom::Start(log.size.saturating_sub(LOG_TAIL_BYTES))).ok()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;

    let ellipsis = if log.size > LOG_TAIL_BYTES { "…" } else { "" };
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    Some(format!("{ellipsis}{text}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_command_is_spelled_as_words_only_if_that_is_unambiguous() {
        assert_eq!(setting(&json!(["python", "train.py"])), "python train.py");
        assert_eq!(setting(&json!(["echo", "a b"])), r#"["echo","a b"]"#);
        assert_eq!(setting(&json!(["echo", ""])), r#"["echo",""]"#);
        assert_eq!(setting(&json!([1, 2])), "[1,2]");
    }

    #[test]
    fn a_long_setting_is_cut_between_characters() {
        let long = "é".repeat(LONGEST_SETTING_CHARS);
        assert_eq!(setting(&json!(long)), long);
        assert_eq!(setting(&json!(format!("{long}é"))), format!("{long}…"));
    }
}
