//! The section that compares runs: a table of their values, plots of each metric by each parameter, and their curves.

use std::collections::BTreeMap;

use maud::{Markup, html};
use serde_json::Value;
use stagelog_replay::history::Success;

use super::{
    plot::{self, PlotDot, PlotLine, PlotPoint, PlotShape},
    widgets::table,
};
use crate::{
    base::{names, text},
    formats::metrics::{self, MetricsFile},
    stage::values::stored_metrics_files,
    store::objects::Objects,
    views::runs::{ListedRun, RunTable, compare_values, in_words},
};

/// Of each stage or sweep, the page shows this many of the latest runs.
const MOST_RUNS: usize = 200;
const MOST_METRIC_COLUMNS: usize = 20;
const MOST_PLOTS: usize = 8;
/// The horizontal axis of a sweep's plot has room for this many labels.
const MOST_LABELS: usize = 7;

/// A run that has parameters or metrics.
pub struct ExperimentRun {
    pub listed: ListedRun,
    pub success: Success,
}

pub fn section(runs: &[ExperimentRun], objects: &Objects) -> Markup {
    let mut by_sweep = BTreeMap::<_, Vec<_>>::new();
    for run in runs {
        by_sweep.entry(names::sweep_of(&run.listed.stage)).or_default().push(run);
    }
    html! {
        @for (name, runs) in by_sweep { (experiment(name, &runs, objects)) }
    }
}

fn experiment(name: &str, runs: &[&ExperimentRun], objects: &Objects) -> Markup {
    let (unlisted, runs) = runs.split_at(runs.len().saturating_sub(MOST_RUNS));
    let mut columns = RunTable::brief(runs.iter().map(|run| &run.listed));
    let has_more = !unlisted.is_empty() || columns.metrics.len() > MOST_METRIC_COLUMNS;
    columns.metrics.truncate(MOST_METRIC_COLUMNS);
    let rows = html! {
        @for run in runs {
            tr {
                @for cell in columns.cells(&run.listed) { td { (cell) } }
                td { @if run.listed.current { "current" } }
            }
        }
    };
    html! {
        h3 { (name) }
        (table(&[columns.headings(), vec!["now"]].concat(), rows))
        @if has_more { p.muted { code { "stagelog runs" } " lists the rest." } }
        div.columns {
            @for plot in sweep_plots(runs, &columns) { (plot) }
            @for plot in curve_plots(runs, objects) { (plot) }
        }
    }
}

/// Plots each metric by each parameter in which the runs differ.
fn sweep_plots(runs: &[&ExperimentRun], columns: &RunTable<'_>) -> Vec<Markup> {
    let varied: Vec<&str> = columns.parameters.iter().copied().filter(|key| columns.varies(key)).collect();
    let results = columns.metrics.iter().filter(|metric| !metrics::STEP_COLUMNS.contains(metric));
    let pairs = results.flat_map(|&metric| varied.iter().map(move |&key| (metric, key)));
    pairs.filter_map(|(metric, key)| sweep_plot(runs, metric, key, &varied)).take(MOST_PLOTS).collect()
}

/// The values of `key` stand at even steps, in their order, which suits names and powers of ten alike. Runs that agree
/// in the other `varied` parameters are joined by a line, if there are colours enough.
fn sweep_plot(runs: &[&ExperimentRun], metric: &str, key: &str, varied: &[&str]) -> Option<Markup> {
    let mut measured: Vec<(&ListedRun, &Value, f64)> = Vec::new();
    for ExperimentRun { listed, .. } in runs {
        if let (Some(value), Some(y)) =
            (listed.parameter(key), listed.metrics.get(metric).and_then(Value::as_f64))
        {
            measured.push((listed, value, y));
        }
    }
    measured.sort_by(|a, b| compare_values(Some(a.1), Some(b.1), false));

    let mut labels: Vec<String> = Vec::new();
    let mut points_by_others = BTreeMap::<_, Vec<_>>::new();
    for (run, value, y) in measured {
        let label = in_words(value);
        let words = format!("{}, run {:.8}: {y} at {key} = {label}", run.stage, run.run);
        if labels.last() != Some(&label) {
            labels.push(label);
        }
        let others = varied.iter().filter(|&&other| other != key);
        let others: Vec<_> = others
            .filter_map(|other| Some(format!("{other} = {}", in_words(run.parameter(other)?))))
            .collect();
        let dot = Some(PlotDot { class: "s0", words });
        points_by_others.entry(others.join(", ")).or_default().push(PlotPoint {
            x: (labels.len() - 1) as f64,
            y,
            dot,
        });
    }
    if labels.len() < 2 {
        return None;
    }

    let mut lines: Vec<_> =
        points_by_others.into_iter().map(|(name, points)| PlotLine { name, points }).collect();
    let shape = if lines.len() > plot::MOST_LINES { PlotShape::Dots } else { PlotShape::Lines };
    if shape == PlotShape::Dots {
        lines = vec![PlotLine {
            name: String::new(),
            points: lines.into_iter().flat_map(|line| line.points).collect(),
        }];
    }
    for (line, class) in lines.iter_mut().zip(plot::LINE_CLASSES) {
        for dot in line.points.iter_mut().filter_map(|point| point.dot.as_mut()) {
            dot.class = class;
        }
    }
    let shown = labels.iter().enumerate().step_by(labels.len().div_ceil(MOST_LABELS));
    let ticks = shown.map(|(x, label)| (x as f64, text::abridged(label, 12))).collect();
    Some(plot::draw_close(&format!("{metric} by {key}"), &lines, ticks, shape))
}

/// Plots the curves of the latest runs. Those whose files are not at hand are left out.
fn curve_plots(runs: &[&ExperimentRun], objects: &Objects) -> Vec<Markup> {
    let drawn = &runs[runs.len().saturating_sub(plot::MOST_LINES)..];
    let mut lines_by_curve = BTreeMap::<_, Vec<_>>::new();
    for ExperimentRun { success, .. } in drawn {
        let files =
            stored_metrics_files(success.spec(), &success.finished.outputs, objects).unwrap_or_default();
        for file in &files {
            for curve in MetricsFile::read(file).unwrap_or_default().curves {
                let points = curve.points.iter().map(|&(x, y)| PlotPoint { x, y, dot: None }).collect();
                let line = PlotLine { name: format!("{} {:.8}", success.name, success.run), points };
                let title = format!(
                    "{} by {}, in {}",
                    curve.name,
                    curve.axis,
                    metrics::telling_end(&file.path, &files)
                );
                lines_by_curve.entry(title).or_default().push(line);
            }
        }
    }
    let remark =
        if drawn.len() < runs.len() { format!(", of the last {} runs", drawn.len()) } else { String::new() };
    let mut plots = Vec::new();
    for (title, lines) in lines_by_curve.into_iter().take(MOST_PLOTS) {
        let positions =
            || lines.iter().flat_map(|line| &line.points).map(|point| point.x).filter(|x| x.is_finite());
        let ends = [positions().reduce(f64::min), positions().reduce(f64::max)];
        let ticks = ends.into_iter().flatten().map(|x| (x, (x as f32).to_string())).collect();
        plots.push(plot::draw_close(&format!("{title}{remark}"), &lines, ticks, PlotShape::Lines));
    }
    plots
}
