//! The sizes of splits, the history of benchmarks, and the profiles of jobs.

use std::collections::BTreeMap;

use indicatif::HumanBytes;
use ledger_schema::{
    StageName,
    body::{BenchmarkStatus, ProfileAttached, SplitComputed},
};
use maud::{Markup, html};
use stagelog_replay::benchmarks::Compared;

use super::{
    Findings, moment,
    plot::{self, Line, Point},
    table,
};
use crate::{
    base::text,
    formats::{bench, loaded_file::LoadedFile, profile},
    store::objects::Objects,
};

const MOST_PLOTS: usize = 12;
const MOST_ROWS: usize = 10;
const LARGEST_PROFILE_BYTES: u64 = 256 << 20;

pub fn splits(findings: &Findings) -> Option<Markup> {
    let runs = findings.stages.iter().map(|stage| &stage.step.run);
    let splits: Vec<_> = runs
        .filter_map(|run| Some((&run.name, run.reported::<SplitComputed>(SplitComputed::KIND).next()?)))
        .collect();
    let bar = |(stage, split): &(&StageName, SplitComputed)| {
        let parts = [
            ("source", split.source_records),
            ("unseen", split.unseen_records),
            ("seen", split.seen_records),
            ("embargoed", split.embargoed_records),
        ];
        let share = |records: u64| {
            100.0 * records as f64 / parts.iter().map(|part| part.1 as f64).sum::<f64>().max(1.0)
        };
        html! {
            figure.card {
                figcaption { (split.dataset) span.muted { " · " (stage) } }
                svg.bar width="100%" height="22" role="img" aria-label="The share of each part" {
                    @for (at, (_, records)) in parts.iter().enumerate() {
                        @let start: f64 = parts[..at].iter().map(|part| share(part.1)).sum();
                        rect class={ "s" (at) } x=(format!("{:.2}%", start.abs())) width=(format!("{:.2}%", share(*records))) height="22" {}
                    }
                }
                p.legend { @for (at, (name, records)) in parts.iter().enumerate() { span class={ "s" (at) } { (records) " " (name) } } }
                @for exclusion in &split.exclusions { p.muted { (exclusion) } }
            }
        }
    };
    (!splits.is_empty()).then(|| html! { @for split in &splits { (bar(split)) } })
}

fn status_class(status: BenchmarkStatus) -> &'static str {
    match status {
        BenchmarkStatus::Pass => "good",
        BenchmarkStatus::Noisy => "doubtful",
        _ => "bad",
    }
}

/// `all` is ordered by name, and then by age.
pub fn benchmarks(all: &[Compared]) -> Option<Markup> {
    (!all.is_empty())
        .then(|| html! { @for history in all.chunk_by(|a, b| a.name == b.name) { (benchmark(history)) } })
}

fn benchmark(history: &[Compared]) -> Markup {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for (turn, compared) in (1_u32..).zip(history) {
        for pair in &compared.result.comparisons {
            let points = series.entry((&pair.key, &pair.metric, &pair.unit)).or_default();
            let point = |x: u32, y, class, what| Point {
                x: x.into(),
                y,
                mark: Some((class, format!("{what}: {}", bench::quantity(y, &pair.unit)))),
            };
            if points.is_empty() {
                points.push(point(turn - 1, pair.first.value, "neutral", "first side".to_owned()));
            }
            points.push(point(
                turn,
                pair.second.value,
                status_class(pair.status),
                format!("event {}, {}", compared.index, pair.status),
            ));
        }
    }
    let unplotted = series.len().saturating_sub(MOST_PLOTS);
    let turn = |x: f64| {
        (x as usize).checked_sub(1).map_or("baseline".to_owned(), |at| format!("event {}", history[at].index))
    };
    html! {
        h3 { (history[0].name) }
        div.columns {
            @for ((key, metric, unit), points) in series.into_iter().take(MOST_PLOTS) {
                (plot::draw(&format!("{key} · {metric}"), &[Line { name: String::new(), points }], turn, |y| bench::quantity(y, unit)))
            }
        }
        @if unplotted > 0 { p.muted { "and " (unplotted) " more, which `stagelog bench history` lists" } }
        (table(&["Event", "Time (UTC)", "Result", "Largest difference", "Limit"], html! {
            @for Compared { index, time, result, .. } in history.iter().rev().take(MOST_ROWS) {
                tr {
                    td { (index) }
                    td { (moment(*time)) }
                    td { span class={ "badge " (status_class(result.status)) } { (result.status) } }
                    td { (bench::percent(result.maximum_relative_difference)) }
                    td { (bench::percent(result.threshold)) }
                }
            }
        }))
    }
}

pub fn profiles(attached: &BTreeMap<StageName, ProfileAttached>, objects: &Objects) -> Option<Markup> {
    (!attached.is_empty()).then(|| html! { @for profile in attached.values() { (job(profile, objects)) } })
}

fn job(attached: &ProfileAttached, objects: &Objects) -> Markup {
    let bytes = Some(&attached.merged)
        .filter(|merged| merged.size <= LARGEST_PROFILE_BYTES)
        .and_then(|merged| objects.read(merged).ok());
    let merged =
        bytes.and_then(|bytes| profile::read_merged(&LoadedFile { path: String::new(), bytes }).ok());
    let plots = merged.iter().flat_map(|merged| {
        // Each with the factor that gives its unit.
        let plotted = [
            ("CPUUtilization", "Processor use", 1.0, "%"),
            ("RSS", "Resident memory", 1.0 / 1024.0, " MiB"),
            ("GPUUtilization", "GPU use", 1.0, "%"),
            ("ReadMB", "Read in each interval", 1.0, " MiB"),
        ];
        plotted.into_iter().filter_map(|(item, title, factor, unit)| {
            let mut curves =
                merged.curves(item, |step| attached.steps.iter().any(|totals| totals.step == step));
            let title = match curves.len() {
                0 => return None,
                1..=plot::MOST_LINES => title.to_owned(),
                all => format!("{title}, {} highest of {all}", plot::MOST_LINES),
            };
            let peak = |points: &[(f64, f64)]| points.iter().map(|point| point.1).fold(0.0, f64::max);
            curves.sort_by(|a, b| peak(&b.1).total_cmp(&peak(&a.1)));
            curves.truncate(plot::MOST_LINES);
            // A node has one colour in all plots.
            curves.sort_by(|a, b| a.0.cmp(&b.0));
            let line = |(name, points): (_, Vec<_>)| Line {
                name,
                points: points
                    .into_iter()
                    .map(|(x, y): (f64, f64)| Point { x, y: y * factor, mark: None })
                    .collect(),
            };
            Some(plot::draw(
                &title,
                &Vec::from_iter(curves.into_iter().map(line)),
                |x| text::duration((x * 1000.0) as u64),
                |y| format!("{}{unit}", y as f32),
            ))
        })
    });
    let mib = |mib: f64| HumanBytes((mib * 1048576.0) as u64);
    html! {
        h3 { (attached.stage) span.muted { " · Slurm job " (attached.job) } }
        div.columns { @for plot in plots { (plot) } }
        @if merged.is_none() { p.muted { "The profile itself is not at hand, so there are no plots." } }
        (table(&["Step", "Nodes", "Tasks", "Elapsed", "CPU time", "Largest task", "Read", "Written"], html! {
            @for step in &attached.steps {
                tr {
                    td { (step.step) } td { (step.nodes) } td { (step.tasks) }
                    @for seconds in [step.elapsed_seconds, step.cpu_seconds] { td { (text::duration((seconds * 1000.0) as u64)) } }
                    @for size in [step.peak_rss_kib / 1024.0, step.read_mib, step.written_mib] { td { (mib(size)) } }
                }
            }
        }))
    }
}
