//! The section that compares runs: a table of their values, plots of each metric by each parameter, and their curves.

use std::collections::{BTreeMap, VecDeque};

use maud::{Markup, html};
use serde_json::Value;
use stagelog_replay::history::Success;

use super::{
    plot::{self, PlotDot, PlotLine, PlotPoint, PlotShape},
    widgets::table,
};
use crate::{
    audit::ancestry::RunArchive,
    base::{error::Result, names, text},
    formats::metrics::{self, MetricsFile},
    stage::values::stored_metrics_files,
    store::objects::Objects,
    views::runs::{self, ListedRun, RunTable, compare_values, in_words},
};

/// Of each stage or sweep, the page shows this many of the latest runs.
const MOST_RUNS: usize = 200;
const MOST_METRIC_COLUMNS: usize = 20;
const MOST_PLOTS: usize = 8;
/// The horizontal axis of a sweep's plot has room for this many labels.
const MOST_LABELS: usize = 7;

/// The runs that have parameters or metrics, by their stage or sweep.
pub struct Experiments(BTreeMap<String, Experiment>);

#[derive(Default)]
struct Experiment {
    /// The latest runs, the oldest of them first.
    runs: VecDeque<ListedRun>,
    has_earlier_runs: bool,
    /// The plots of the curves of the very latest runs.
    curves: Vec<Markup>,
}

impl Experiments {
    pub fn among(archive: &RunArchive) -> Result<Self> {
        let mut experiments = BTreeMap::<String, Experiment>::new();
        runs::for_each_run(archive, |run| {
            if !run.has_values() {
                return;
            }
            let experiment = experiments.entry(names::sweep_of(&run.stage).to_owned()).or_default();
            experiment.runs.push_back(run);
            if experiment.runs.len() > MOST_RUNS {
                experiment.runs.pop_front();
                experiment.has_earlier_runs = true;
            }
        })?;
        Ok(Self(experiments))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Plots the curves, which are read from the stored files of the runs.
    pub fn plot_curves(&mut self, archive: &RunArchive) -> Result<()> {
        for experiment in self.0.values_mut() {
            let mut drawn = Vec::new();
            for run in experiment.runs.iter().skip(experiment.runs.len().saturating_sub(plot::MOST_LINES)) {
                drawn.push(archive.step(run.index)?.run);
            }
            experiment.curves = curve_plots(&drawn, experiment.runs.len(), archive.objects());
        }
        Ok(())
    }
}

pub fn section(experiments: &Experiments) -> Markup {
    html! {
        @for (name, experiment) in &experiments.0 { (table_and_plots(name, experiment)) }
    }
}

fn table_and_plots(name: &str, experiment: &Experiment) -> Markup {
    let runs = &experiment.runs;
    let mut columns = RunTable::brief(runs);
    let has_more = experiment.has_earlier_runs || columns.metrics.len() > MOST_METRIC_COLUMNS;
    columns.metrics.truncate(MOST_METRIC_COLUMNS);
    let rows = html! {
        @for run in runs {
            tr {
                @for cell in columns.cells(run) { td { (cell) } }
                td { @if run.current { "current" } }
            }
        }
    };
    html! {
        h3 { (name) }
        (table(&[columns.headings(), vec!["now"]].concat(), rows))
        @if has_more { p.muted { code { "stagelog runs" } " lists the rest." } }
        div.columns {
            @for plot in sweep_plots(runs, &columns) { (plot) }
            @for plot in &experiment.curves { (plot) }
        }
    }
}

/// Plots each metric by each parameter in which the runs differ.
fn sweep_plots(runs: &VecDeque<ListedRun>, columns: &RunTable<'_>) -> Vec<Markup> {
    let varied: Vec<&str> = columns.parameters.iter().copied().filter(|key| columns.varies(key)).collect();
    let results = columns.metrics.iter().filter(|metric| !metrics::STEP_COLUMNS.contains(metric));
    let pairs = results.flat_map(|&metric| varied.iter().map(move |&key| (metric, key)));
    pairs.filter_map(|(metric, key)| sweep_plot(runs, metric, key, &varied)).take(MOST_PLOTS).collect()
}

/// The values of `key` stand at even steps, in their order, which suits names and powers of ten alike. Runs that agree
/// in the other `varied` parameters are joined by a line, if there are colours enough.
fn sweep_plot(runs: &VecDeque<ListedRun>, metric: &str, key: &str, varied: &[&str]) -> Option<Markup> {
    let mut measured: Vec<(&ListedRun, &Value, f64)> = Vec::new();
    for listed in runs {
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

/// Plots the curves of the runs `drawn`, which are the latest of `listed` runs. Those whose files are not at hand are
/// left out.
fn curve_plots(drawn: &[Success], listed: usize, objects: &Objects) -> Vec<Markup> {
    let mut lines_by_curve = BTreeMap::<_, Vec<_>>::new();
    for success in drawn {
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
        if drawn.len() < listed { format!(", of the last {} runs", drawn.len()) } else { String::new() };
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
