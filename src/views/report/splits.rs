//! The section that shows how each data set was split.

use ledger_schema::{StageName, body::SplitComputed};
use maud::{Markup, html};

use super::findings::ReportedStage;

/// Returns `None` if no stage has computed a split.
pub fn section(stages: &[ReportedStage]) -> Option<Markup> {
    let mut figures = Vec::new();
    for run in stages.iter().map(|stage| &stage.step.run) {
        if let Some(split) = run.reported(SplitComputed::KIND).next() {
            figures.push(figure(&run.name, &split));
        }
    }
    if figures.is_empty() {
        return None;
    }
    Some(html! { @for figure in figures { (figure) } })
}

/// The stretch of a split's bar that stands for one part.
struct BarSegment {
    name: &'static str,
    records: u64,
    start_percent: f64,
    width_percent: f64,
}

fn segments(split: &SplitComputed) -> Vec<BarSegment> {
    let parts = [
        ("source", split.source_records),
        ("unseen", split.unseen_records),
        ("seen", split.seen_records),
        ("embargoed", split.embargoed_records),
    ];
    let all_records: f64 = parts.iter().map(|&(_, records)| records as f64).sum();
    let mut segments = Vec::new();
    let mut start_percent = 0.0;
    for (name, records) in parts {
        let width_percent = 100.0 * records as f64 / all_records.max(1.0);
        segments.push(BarSegment { name, records, start_percent, width_percent });
        start_percent += width_percent;
    }
    segments
}

fn figure(stage: &StageName, split: &SplitComputed) -> Markup {
    let segments = segments(split);
    let percent = |share: f64| format!("{share:.2}%");
    html! {
        figure.card {
            figcaption { (split.dataset) span.muted { " · " (stage) } }
            svg.bar width="100%" height="22" role="img" aria-label="The share of each part" {
                @for (number, segment) in segments.iter().enumerate() {
                    rect class={ "s" (number) } x=(percent(segment.start_percent))
                        width=(percent(segment.width_percent)) height="22" {}
                }
            }
            p.legend {
                @for (number, segment) in segments.iter().enumerate() {
                    span class={ "s" (number) } { (segment.records) " " (segment.name) }
                }
            }
            @for exclusion in &split.exclusions {
                p.muted { (exclusion) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(source: u64, unseen: u64, seen: u64) -> Vec<f64> {
        let split = SplitComputed::builder()
            .dataset("d")
            .source_records(source)
            .unseen_records(unseen)
            .seen_records(seen);
        segments(&split.build()).iter().map(|segment| segment.start_percent).collect()
    }

    #[test]
    fn each_part_starts_where_the_one_before_it_ends() {
        assert_eq!(starts(2, 1, 1), [0.0, 50.0, 75.0, 100.0]);
        assert_eq!(starts(0, 0, 0), [0.0; 4]);
    }
}
