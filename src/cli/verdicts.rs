//! Reports what a replay found.

use std::fmt::Display;

use ledger_schema::body::{Difference, DifferenceKind, OutputVerdict, Sensitivity, Verdict};
use serde_json::{Value, json};
use stagelog_replay::{
    history::Success,
    plan::{self, Conclusion},
};

use super::terminal;
use crate::{
    base::{
        error::{Error, Exit},
        notice, text,
    },
    host::environment::Contrast,
    rerun::{Replayed, Replayer, Variation},
    views::{
        ci::{Case, Status},
        tone::Tone,
    },
};

const WIDTH: usize = 14;
const SHOWN_LINES: usize = 10;
const SHOWN_DETAILS: usize = 8;
const SHOWN_CONTRASTS: usize = 25;

/// What a replay does not cover.
pub struct Scope {
    pub caveats: Vec<String>,
    /// How many stages a snapshot vouched for.
    pub unchanged: usize,
    pub may_be_empty: bool,
}

pub fn report(runs: &[Success], results: &[Replayed], scope: &Scope, json: bool) -> Exit {
    let (caveats, accepted) = (&scope.caveats, results.iter().filter(|result| result.lacks_gpu).count());
    let verdicts =
        results.iter().filter(|result| !result.lacks_gpu).flat_map(|Replayed { event, .. }| {
            let broken = event.causes.iter().map(|cause| cause.verdict).filter(|verdict| !verdict.passes());
            event.outputs.iter().map(|output| output.verdict).chain([event.verdict]).chain(broken)
        });
    let conclusion = plan::conclude(&verdicts.collect::<Vec<_>>());
    let exit = match conclusion {
        _ if results.iter().any(|result| result.found_damage) => Exit::Damaged,
        Conclusion::Reproduced => Exit::Success,
        Conclusion::NothingRerun if scope.may_be_empty => Exit::Success,
        Conclusion::Diverged => Exit::Failed,
        Conclusion::Incomplete | Conclusion::NothingRerun => Exit::Unavailable,
    };
    if json {
        let stages: Vec<_> = runs.iter().zip(results).map(|(run, result)| to_json(run, result)).collect();
        terminal::json(
            &json!({ "ok": exit == Exit::Success, "stages": stages, "caveats": caveats, "unchanged": scope.unchanged, "accepted": accepted }),
        );
    } else {
        runs.iter().zip(results).for_each(|(run, result)| print(run, result));
    }
    caveats.iter().for_each(notice::warn);
    for (number, why) in [(scope.unchanged, "unchanged since the snapshot"), (accepted, "for want of a GPU")]
    {
        (number > 0)
            .then(|| notice::note(format_args!("not replayed, {why}: {}", text::count(number, "stage"))));
    }
    if conclusion == Conclusion::NothingRerun && !scope.may_be_empty {
        let hint = if scope.unchanged + accepted > 0 {
            "pass --allow-empty if that is to pass"
        } else if runs.is_empty() {
            "record a stage first"
        } else {
            "replay a stage with an output that is not `observed`"
        };
        notice::error(&Error::unavailable("nothing was rerun, so nothing was shown").old_hint(hint));
    }
    let is_open = |result: &Replayed| {
        result.event.verdict == Verdict::Diverged
            && result.explanation.variation.is_none()
            && result.event.fed.is_empty()
    };
    if let Some((run, _)) = runs.iter().zip(results).find(|(_, result)| is_open(result) && !json) {
        notice::note(format_args!("`stagelog replay {} --vary` seeks the cause by experiment", run.name));
    }
    exit
}

pub fn cases(runs: &[Success], results: &[Replayed], scope: &Scope) -> Vec<Case> {
    let case = |(run, Replayed { event, explanation, lacks_gpu, .. }): (&Success, &Replayed)| {
        let causes: Vec<_> = event.causes.iter().filter(|cause| !cause.verdict.passes()).collect();
        let status = match event.verdict {
            _ if *lacks_gpu => Status::Skipped,
            verdict if verdict.passes() && causes.is_empty() => Status::Passed,
            _ => Status::Failed,
        };
        let details = event
            .outputs
            .iter()
            .filter(|output| output.replayed.is_some_and(|digest| digest != output.recorded))
            .flat_map(|output| {
                let inside = output.details.iter().map(|detail| format!("{}: {detail}", output.path));
                inside.chain(output.differences.iter().filter(|_| output.details.is_empty()).cloned())
            });
        Case::new(&run.name, status, event.verdict)
            .with(&event.reason)
            .with(details)
            .with(causes.iter().map(|cause| format!("{}: {}", cause.cause, cause.evidence)))
            .with(&explanation.clues)
    };
    let unchanged = (scope.unchanged > 0).then(|| {
        Case::new(text::count(scope.unchanged, "stage"), Status::Skipped, "unchanged since the snapshot")
    });
    let caveats = scope.caveats.iter().map(|caveat| Case::new(caveat, Status::Skipped, "caveat"));
    runs.iter().zip(results).map(case).chain(unchanged).chain(caveats).collect()
}

fn to_json(run: &Success, Replayed { event, explanation, lacks_gpu, .. }: &Replayed) -> Value {
    let contrasts =
        explanation.contrasts.iter().map(|contrast| format!("the environment differs in {contrast}"));
    json!({
        "name": run.name,
        "verdict": event.verdict,
        "accepted": lacks_gpu,
        "run": run.run,
        "reason": event.reason,
        "outputs": event.outputs,
        "clues": explanation.clues.iter().cloned().chain(contrasts).collect::<Vec<_>>(),
        "environment": explanation.contrasts,
        "fed": event.fed,
        "vary": explanation.variation,
        "job": explanation.job,
    })
}

fn detail(text: impl Display) {
    terminal::line(format_args!("{:WIDTH$}   {text}", ""));
}

fn print(run: &Success, Replayed { event, explanation, .. }: &Replayed) {
    terminal::verdict(Tone::of(event.verdict), event.verdict, WIDTH, &run.name);
    event.outputs.iter().filter(|output| output.verdict != Verdict::NotReplayable).for_each(print_output);
    event.reason.iter().chain(&explanation.clues).for_each(detail);
    let lines = &explanation.last_lines;
    lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().for_each(|line| detail(format_args!("| {line}")));
    print_contrasts(&explanation.contrasts, ["recorded", "present"], detail);
    explanation.variation.iter().for_each(print_variation);
}

fn print_output(output: &OutputVerdict) {
    let digests = match output.replayed.filter(|&replayed| replayed != output.recorded) {
        Some(replayed) => format!("recorded {:.12}, replayed {replayed:.12}", output.recorded),
        None => format!("{:.12}", output.recorded),
    };
    detail(format_args!("{}: {} ({digests})", output.path, output.verdict));
    if output.differences.iter().any(|difference| *difference != format!("{} changed", output.path)) {
        detail(format_args!("  {}", text::some_of(&output.differences, 10)));
    }
    let is_said = |found: &&Difference| {
        let entry = format!(
            "{}/{} was {}",
            output.path,
            found.member,
            if found.kind == DifferenceKind::Added { "added" } else { "removed" }
        );
        output.differences.contains(&entry)
    };
    let mut details = output.details.iter().filter(|found| !is_said(found));
    details.by_ref().take(SHOWN_DETAILS).for_each(|difference| detail(format_args!("  {difference}")));
    details.next().inspect(|_| detail("  and more; --json lists them"));
}

pub fn print_contrasts(contrasts: &[Contrast], [left, right]: [&str; 2], print: impl Fn(String)) {
    let heading = (!contrasts.is_empty()).then_some(["environment", left, right]);
    let rows = contrasts
        .iter()
        .take(SHOWN_CONTRASTS)
        .map(|Contrast { name, recorded, present }| [name, recorded, present].map(String::as_str));
    let rows: Vec<_> = heading.into_iter().chain(rows).collect();
    let [first, second] =
        [0, 1].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(48));
    rows.iter().for_each(|[name, left, right]| print(format!("{name:first$}   {left:second$}   {right}")));
    if contrasts.len() > SHOWN_CONTRASTS {
        print(format!("and {} more; --json lists them", contrasts.len() - SHOWN_CONTRASTS));
    }
}

fn print_variation(variation: &Variation) {
    let line = |tone, word: &str, text: &dyn Display| {
        terminal::verdict(tone, format_args!("  {word}"), WIDTH + 2, text)
    };
    for cause in &variation.causes {
        let Sensitivity { cause: name, evidence, verdict, pin, contract, .. } = &cause.sensitivity;
        line(
            if verdict.passes() { Tone::Neutral } else { Tone::Bad },
            if verdict.passes() { "tolerated" } else { "cause" },
            &format_args!("{name}: {evidence}"),
        );
        cause.difference.iter().for_each(|difference| detail(format_args!("  {difference}")));
        pin.iter().filter(|_| !verdict.passes()).for_each(|pin| detail(format_args!("  pin it: {pin}")));
        contract.iter().for_each(|contract| detail(format_args!("  or allow it: {contract}")));
    }
    if variation.unexplained {
        let leads = "no experiment explains it: look at other programs, packages or hardware, files outside the project, and variables that were not recorded";
        line(Tone::Doubtful, "no cause", &leads);
    }
    for (word, factors) in [("no effect", &variation.no_effect), ("pinned", &variation.pinned)] {
        (!factors.is_empty()).then(|| line(Tone::Neutral, word, &factors.join(", ")));
    }
    for alike in variation.not_varied.chunk_by(|a, b| a.reason == b.reason) {
        let factors: Vec<_> = alike.iter().map(|unvaried| unvaried.factor.as_str()).collect();
        line(Tone::Doubtful, "not varied", &format_args!("{}: {}", factors.join(", "), alike[0].reason));
    }
}

/// Lists what a replay would run.
pub fn preview(replayer: &Replayer<'_>, runs: &[Success], json: bool) {
    let mut listed = Vec::new();
    for run in runs {
        let (way, refusal) = replayer.preview(run);
        let (spec, image) = (run.spec(), run.started.image.as_ref());
        listed.push(json!({ "name": run.name, "way": way, "refusal": refusal, "spec": spec, "image": image, "keyid": run.signer }));
        if json {
            continue;
        }
        terminal::verdict(if refusal.is_some() { Tone::Doubtful } else { Tone::Neutral }, way, 9, &run.name);
        let detail = |text: String| terminal::line(format_args!("{:9}   {text}", ""));
        detail(
            spec.params
                .get("run")
                .map_or_else(|| format!("{} {}", spec.kind, json!(spec.params)), ToString::to_string),
        );
        image.iter().for_each(|image| detail(format!("in {} ({:.19})", image.reference, image.id)));
        (!spec.variables.is_empty()).then(|| detail(format!("with {}", json!(spec.variables))));
        refusal.iter().for_each(|why| detail(format!("it would not run: {why}")));
    }
    json.then(|| terminal::json(&json!({ "dry_run": true, "stages": listed })));
}
