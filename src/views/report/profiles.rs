//! The section that shows what the Slurm job of each stage used.

use std::collections::BTreeMap;

use ledger_schema::{StageName, body::ProfileAttached};
use maud::{Markup, html};

use super::{
    plot::{self, MOST_LINES, PlotLine, PlotPoint},
    widgets::table,
};
use crate::{
    base::text,
    formats::{loaded_file::LoadedFile, profile},
    store::objects::Objects,
    views::summary::mebibytes,
};

/// A profile is read into memory whole, so a larger one is not plotted.
const LARGEST_PROFILE_BYTES: u64 = 256 << 20;

/// Something that Slurm samples, and how it is plotted.
struct PlottedItem {
    /// Slurm's name for it.
    name: &'static str,
    title: &'static str,
    /// The factor that turns Slurm's values into `unit`.
    factor: f64,
    unit: &'static str,
}

const PLOTTED_ITEMS: [PlottedItem; 4] = [
    PlottedItem { name: "CPUUtilization", title: "Processor use", factor: 1.0, unit: "%" },
    PlottedItem { name: "RSS", title: "Resident memory", factor: 1.0 / 1024.0, unit: " MiB" },
    PlottedItem { name: "GPUUtilization", title: "GPU use", factor: 1.0, unit: "%" },
    PlottedItem { name: "ReadMB", title: "Read in each interval", factor: 1.0, unit: " MiB" },
];

pub fn section(profiles: &BTreeMap<StageName, ProfileAttached>, objects: &Objects) -> Markup {
    html! {
        @for attached in profiles.values() { (job(attached, objects)) }
    }
}

fn job(attached: &ProfileAttached, objects: &Objects) -> Markup {
    let plots = plots(attached, objects);
    html! {
        h3 { (attached.stage) span.muted { " · Slurm job " (attached.job) } }
        div.columns {
            @for plot in plots.iter().flatten() { (plot) }
        }
        @if plots.is_none() {
            p.muted { "The profile itself is not at hand, so there are no plots." }
        }
        (step_totals(attached))
    }
}

/// Plots each item that the profile has samples of. Returns `None` if the profile cannot be read.
fn plots(attached: &ProfileAttached, objects: &Objects) -> Option<Vec<Markup>> {
    if attached.merged.size > LARGEST_PROFILE_BYTES {
        return None;
    }
    let bytes = objects.read(&attached.merged).ok()?;
    let merged = profile::read_merged(&LoadedFile { path: String::new(), bytes }).ok()?;
    let is_attached_step = |step: &str| attached.steps.iter().any(|totals| totals.step == step);

    let mut plots = Vec::new();
    for item in &PLOTTED_ITEMS {
        let mut lines = Vec::new();
        for (name, samples) in merged.curves(item.name, is_attached_step) {
            let points =
                samples.into_iter().map(|(x, y)| PlotPoint { x, y: y * item.factor, dot: None }).collect();
            lines.push(PlotLine { name, points });
        }
        if !lines.is_empty() {
            plots.push(plot_item(item, lines));
        }
    }
    Some(plots)
}

fn plot_item(item: &PlottedItem, lines: Vec<PlotLine>) -> Markup {
    let title = if lines.len() > MOST_LINES {
        format!("{}, {MOST_LINES} highest of {}", item.title, lines.len())
    } else {
        item.title.to_owned()
    };
    // As an `f32`, a tick such as 0.1 + 0.2 prints without a tail of digits.
    plot::draw(&title, &highest_lines(lines), duration, |y| format!("{}{}", y as f32, item.unit))
}

/// Keeps the lines with the highest peaks. They are ordered by name, so that a node has one colour in all plots.
fn highest_lines(mut lines: Vec<PlotLine>) -> Vec<PlotLine> {
    let peak = |line: &PlotLine| line.points.iter().map(|point| point.y).fold(0.0, f64::max);
    lines.sort_by(|a, b| peak(b).total_cmp(&peak(a)));
    lines.truncate(MOST_LINES);
    lines.sort_by(|a, b| a.name.cmp(&b.name));
    lines
}

fn step_totals(attached: &ProfileAttached) -> Markup {
    let rows = html! {
        @for totals in &attached.steps {
            tr {
                td { (totals.step) }
                td { (totals.nodes) }
                td { (totals.tasks) }
                td { (duration(totals.elapsed_seconds)) }
                td { (duration(totals.cpu_seconds)) }
                td { (mebibytes(totals.peak_rss_kib / 1024.0)) }
                td { (mebibytes(totals.read_mib)) }
                td { (mebibytes(totals.written_mib)) }
            }
        }
    };
    table(&["Step", "Nodes", "Tasks", "Elapsed", "CPU time", "Largest task", "Read", "Written"], rows)
}

fn duration(seconds: f64) -> String {
    text::duration((seconds * 1000.0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_lines_are_kept_in_the_order_of_their_names() {
        let line = |peak: u32| PlotLine {
            name: format!("node{peak}"),
            points: vec![PlotPoint { x: 0.0, y: f64::from(peak), dot: None }],
        };
        let names: Vec<_> =
            highest_lines((1..=8).map(line).collect()).into_iter().map(|line| line.name).collect();
        assert_eq!(names, ["node3", "node4", "node5", "node6", "node7", "node8"]);
    }
}
