//! The stages as a graph, from left to right.

use maud::{Markup, html};

use super::{findings::Stage, verdict_class, verdict_word};

const BOX: (usize, usize) = (128, 46);
const STEP: (usize, usize) = (160, 62);
const MARGIN: usize = 6;
const LONGEST_NAME_COLUMNS: usize = 14;
/// A wider graph scrolls, and does not shrink.
const MOST_FITTED_COLUMNS: usize = 9;

pub fn draw(stages: &[Stage]) -> Markup {
    let (mut cells, mut taken) = (Vec::<(usize, usize)>::new(), std::collections::HashSet::new());
    for stage in stages {
        let parents = || stage.parents.iter().map(|&parent| cells[parent]);
        let column = parents().map(|(column, _)| column + 1).max().unwrap_or(0);
        // Level with the nearest stage that it reads from, or else below that.
        let first =
            parents().max_by_key(|&(column, row)| (column, std::cmp::Reverse(row))).map_or(0, |(_, row)| row);
        let row = (first..).find(|&row| taken.insert((column, row))).expect("some row is free");
        cells.push((column, row));
    }
    let corner = |at: usize| (MARGIN + cells[at].0 * STEP.0, MARGIN + cells[at].1 * STEP.1);
    let edge = |from: usize, to: usize| {
        let ((x0, y0), (x1, y1)) = (corner(from), corner(to));
        let (x0, y0, y1, bend) = (x0 + BOX.0, y0 + BOX.1 / 2, y1 + BOX.1 / 2, (STEP.0 - BOX.0) / 2);
        match cells[to].0 - cells[from].0 {
            1 => format!("M{x0} {y0}C{0} {y0} {0} {y1} {x1} {y1}", x0 + bend),
            // A long one runs between two rows, and so through no box.
            _ => {
                let lane = y0 + STEP.1 / 2;
                let (out, back) = (x0 + bend, x1 - bend);
                format!(
                    "M{x0} {y0}C{out} {y0} {out} {lane} {} {lane}H{}C{back} {lane} {back} {y1} {x1} {y1}",
                    out + bend,
                    back - bend
                )
            }
        }
    };
    let (columns, rows) =
        cells.iter().fold((0, 0), |(columns, rows), &(column, row)| (columns.max(column), rows.max(row)));
    let (width, height) = (2 * MARGIN + columns * STEP.0 + BOX.0, 2 * MARGIN + rows * STEP.1 + STEP.1);
    html! {
        div.card.scroll {
            svg.graph.fitted[(6..MOST_FITTED_COLUMNS).contains(&columns)] width=(width) height=(height) viewBox={ "0 0 " (width) " " (height) } role="group" aria-label="The stages, each after those that it reads from" {
                @for (to, stage) in stages.iter().enumerate() { @for &from in &stage.parents { path.edge d=(edge(from, to)) {} } }
                @for (at, stage) in stages.iter().enumerate() {
                    @let ((x, y), name, verdict) = (corner(at), stage.step.run.name.as_str(), stage.verdict());
                    a href={ "#stage-" (at) } class=(verdict_class(verdict)) {
                        title { (name) ": " (verdict_word(verdict)) }
                        rect x=(x) y=(y) width=(BOX.0) height=(BOX.1) rx="7" {}
                        text.name x=(x + 11) y=(y + 19) { (console::truncate_str(&crate::base::text::one_line(name), LONGEST_NAME_COLUMNS, "…")) }
                        text.word x=(x + 11) y=(y + 36) { (verdict_word(verdict)) }
                    }
                }
            }
        }
    }
}
