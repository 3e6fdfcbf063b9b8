//! Draws a watched run: its loss by step, its kept states, what was checked, and where a rerun parted from it.

use std::collections::BTreeMap;

use ledger_schema::body::Verdict;
use maud::{Markup, html};
use stagelog_replay::steps::{RecordedSteps, SpotChecks, StepSpan};

use super::{
    findings::ReportedStage,
    plot::{self, PlotBand, PlotLine, PlotPoint},
};
use crate::{stage::steps::read_chunk, store::objects::Objects, views::steps};

/// More marks than this would only fill the plot.
const MOST_STATE_MARKS: usize = 200;

pub fn section(stage: &ReportedStage, objects: &Objects) -> Markup {
    let run = &stage.step.run;
    let mut checks = SpotChecks::default();
    for reproduction in &stage.reproductions {
        if let Some(checked) = &reproduction.replayed.steps {
            checks.add(run, reproduction.signer, checked);
        }
    }
    html! {
        @if let Some(standing) = steps::standing(run, &checks) { p { (standing) } }
        @if let Some(Ok(recorded)) = RecordedSteps::of(run) {
            @let lines = loss_lines(&recorded, objects);
            @let bands = bands(stage, &recorded, &checks);
            div.columns {
                (plot::draw_over("Loss by step, as recorded", &lines, &bands, |x| format!("step {x}"), |y| (y as f32).to_string()))
                (facts(&recorded))
            }
        }
    }
}

/// Returns a line for each of the first ranks. Steps whose digests are not at hand are left out.
fn loss_lines(recorded: &RecordedSteps, objects: &Objects) -> Vec<PlotLine> {
    let mut lines = Vec::new();
    for rank in recorded.ranks().take(plot::MOST_LINES) {
        let mut points = Vec::new();
        for chunk in recorded.events(rank).iter().filter_map(|event| event.digests) {
            for step in read_chunk(&chunk, objects).unwrap_or_default() {
                if let Some(loss) = step.digests.loss {
                    points.push(PlotPoint { x: step.number() as f64, y: loss, dot: None });
                }
            }
        }
        lines.push(PlotLine { name: format!("rank {rank}"), points });
    }
    lines
}

fn bands(stage: &ReportedStage, recorded: &RecordedSteps, checks: &SpotChecks) -> Vec<PlotBand> {
    let band = |span: StepSpan, class, legend, words| PlotBand {
        from: span.from as f64,
        to: span.to as f64,
        class,
        legend,
        words,
    };
    let at = |step| StepSpan { from: step, to: step };
    let whole = StepSpan { from: 0, to: recorded.count() };
    let mut bands = vec![band(whole, "neutral", "not checked", "not checked".to_owned())];

    let replays = stage.reproductions.iter().map(|reproduction| &reproduction.replayed);
    let replays: Vec<_> =
        replays.filter_map(|replayed| Some((replayed.verdict, replayed.steps.as_ref()?))).collect();
    for (_, checked) in replays.iter().filter(|(_, checked)| checked.ends.is_none()) {
        let to = checked.first_diverging.unwrap_or(checked.checked).min(whole.to);
        if to > 0 {
            bands.push(band(
                StepSpan { from: 0, to },
                "good",
                "checked",
                format!("steps 0..{to} were replayed"),
            ));
        }
    }
    for &span in &checks.passed {
        bands.push(band(span, "good", "checked", format!("steps {}..{} passed", span.from, span.to)));
    }
    for &span in &checks.failed {
        bands.push(band(span, "bad", "diverged", format!("steps {}..{} failed", span.from, span.to)));
    }
    let states = recorded.common_states();
    for state in states.iter().step_by(states.len().div_ceil(MOST_STATE_MARKS).max(1)) {
        bands.push(band(
            at(state.step),
            "s3",
            "kept state",
            format!("a state was kept before step {}", state.step),
        ));
    }
    for (verdict, checked) in replays {
        if let Some(step) = checked.first_diverging {
            let (class, legend) =
                if verdict == Verdict::Diverged { ("bad", "diverged") } else { ("doubtful", "differs") };
            bands.push(band(at(step.min(whole.to)), class, legend, format!("a rerun parts at step {step}")));
        }
    }
    bands
}

/// Lists what the first process of the first rank knew of itself.
fn facts(recorded: &RecordedSteps) -> Markup {
    let none = BTreeMap::new();
    let events = recorded.ranks().next().map_or(&[][..], |rank| recorded.events(rank));
    let facts = events.iter().map(|event| &event.facts).find(|facts| !facts.is_empty()).unwrap_or(&none);
    html! {
        dl.card { @for (name, value) in facts { dt { (name) } dd { (value) } } }
    }
}
