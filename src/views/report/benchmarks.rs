//! The section that shows the history of each benchmark.

use std::collections::BTreeMap;

use ledger_schema::body::BenchmarkStatus;
use maud::{Markup, html};
use stagelog_replay::benchmarks::Compared;

use super::{
    plot::{self, PlotDot, PlotLine, PlotPoint},
    widgets::{moment, table},
};
use crate::formats::bench;

const MOST_PLOTS: usize = 12;
const MOST_ROWS: usize = 10;

/// One quantity that a benchmark measures. Each gets a plot.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PlottedQuantity<'a> {
    key: &'a str,
    metric: &'a str,
    unit: &'a str,
}

/// `comparisons` must be ordered by name, and then by age.
pub fn section(comparisons: &[Compared]) -> Markup {
    html! {
        @for history in comparisons.chunk_by(|a, b| a.name == b.name) { (benchmark(history)) }
    }
}

fn benchmark(history: &[Compared]) -> Markup {
    let series = points_by_quantity(history);
    let unplotted = series.len().saturating_sub(MOST_PLOTS);
    html! {
        h3 { (history[0].name) }
        div.columns {
            @for (quantity, points) in series.into_iter().take(MOST_PLOTS) {
                (plot_quantity(&quantity, points, history))
            }
        }
        @if unplotted > 0 {
            p.muted { "and " (unplotted) " more, which `stagelog bench history` lists" }
        }
        (latest_comparisons(history))
    }
}

/// Returns the values of each quantity. The comparisons stand at 1, 2 and so on along the horizontal axis.
fn points_by_quantity(history: &[Compared]) -> BTreeMap<PlottedQuantity<'_>, Vec<PlotPoint>> {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for (number, compared) in (1_u32..).zip(history) {
        for pair in &compared.result.comparisons {
            let point = |x: u32, y: f64, class, what: &str| {
                let words = format!("{what}: {}", bench::quantity(y, &pair.unit));
                PlotPoint { x: f64::from(x), y, dot: Some(PlotDot { class, words }) }
            };
            let quantity = PlottedQuantity { key: &pair.key, metric: &pair.metric, unit: &pair.unit };
            let points = series.entry(quantity).or_default();
            // A line starts with the value that the quantity was first compared with.
            if points.is_empty() {
                points.push(point(number - 1, pair.first.value, "neutral", "first side"));
            }
            let what = format!("event {}, {}", compared.index, pair.status);
            points.push(point(number, pair.second.value, status_class(pair.status), &what));
        }
    }
    series
}

fn plot_quantity(quantity: &PlottedQuantity<'_>, points: Vec<PlotPoint>, history: &[Compared]) -> Markup {
    let title = format!("{} · {}", quantity.key, quantity.metric);
    let x_label = |x: f64| match x as usize {
        0 => "baseline".to_owned(),
        number => format!("event {}", history[number - 1].index),
    };
    let line = PlotLine { name: String::new(), points };
    plot::draw(&title, &[line], x_label, |y| bench::quantity(y, quantity.unit))
}

fn latest_comparisons(history: &[Compared]) -> Markup {
    let rows = html! {
        @for Compared { index, time, result, .. } in history.iter().rev().take(MOST_ROWS) {
            tr {
                td { (index) }
                td { (moment(*time)) }
                td { span class={ "badge " (status_class(result.status)) } { (result.status) } }
                td { (bench::percent(result.maximum_relative_difference)) }
                td { (bench::percent(result.threshold)) }
            }
        }
    };
    table(&["Event", "Time (UTC)", "Result", "Largest difference", "Limit"], rows)
}

fn status_class(status: BenchmarkStatus) -> &'static str {
    match status {
        BenchmarkStatus::Pass => "good",
        BenchmarkStatus::Noisy => "doubtful",
        _ => "bad",
    }
}
