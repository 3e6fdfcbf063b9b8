//! Draws the stages as a graph, from left to right. All lengths are in pixels.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
};

use maud::{Markup, html};

use super::{
    findings::ReportedStage,
    widgets::{verdict_class, verdict_word},
};
use crate::base::text;

const BOX_WIDTH: usize = 128;
const BOX_HEIGHT: usize = 46;
const COLUMN_WIDTH: usize = 160;
const ROW_HEIGHT: usize = 62;
const MARGIN: usize = 6;
const LONGEST_NAME_COLUMNS: usize = 14;
/// A graph whose last column is in this range shrinks to fit the page. A wider one scrolls.
const FITTED_LAST_COLUMNS: std::ops::Range<usize> = 6..9;

/// The place of a stage's box in the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct GridCell {
    column: usize,
    row: usize,
}

impl GridCell {
    fn left(self) -> usize {
        MARGIN + self.column * COLUMN_WIDTH
    }

    fn top(self) -> usize {
        MARGIN + self.row * ROW_HEIGHT
    }
}

pub fn draw(stages: &[ReportedStage]) -> Markup {
    let cells = lay_out(stages.iter().map(|stage| &stage.parents));
    let last_column = cells.iter().map(|cell| cell.column).max().unwrap_or(0);
    let last_row = cells.iter().map(|cell| cell.row).max().unwrap_or(0);
    let width = 2 * MARGIN + last_column * COLUMN_WIDTH + BOX_WIDTH;
    let height = 2 * MARGIN + (last_row + 1) * ROW_HEIGHT;
    html! {
        div.card.scroll {
            svg.graph.fitted[FITTED_LAST_COLUMNS.contains(&last_column)]
                width=(width) height=(height) viewBox={ "0 0 " (width) " " (height) }
                role="group" aria-label="The stages, each after those that it reads from" {
                @for (stage, &cell) in stages.iter().zip(&cells) {
                    @for &parent in &stage.parents {
                        path.edge d=(edge_path(cells[parent], cell)) {}
                    }
                }
                @for (position, stage) in stages.iter().enumerate() {
                    (stage_box(position, stage, cells[position]))
                }
            }
        }
    }
}

/// Gives each stage a cell, given the positions of each one's parents.
///
/// A stage goes one column to the right of its rightmost parent. It is level with that parent, or else in the
/// first free row below.
fn lay_out<'a>(parents_of_each: impl Iterator<Item = &'a BTreeSet<usize>>) -> Vec<GridCell> {
    let mut cells: Vec<GridCell> = Vec::new();
    let mut taken = HashSet::new();
    for parents in parents_of_each {
        let parent_cells = parents.iter().map(|&parent| cells[parent]);
        let mut cell = match parent_cells.max_by_key(|cell| (cell.column, Reverse(cell.row))) {
            Some(parent) => GridCell { column: parent.column + 1, row: parent.row },
            None => GridCell { column: 0, row: 0 },
        };
        while taken.contains(&cell) {
            cell.row += 1;
        }
        taken.insert(cell);
        cells.push(cell);
    }
    cells
}

/// Returns the SVG path from the right side of one box to the left side of another.
fn edge_path(from: GridCell, to: GridCell) -> String {
    let start_x = from.left() + BOX_WIDTH;
    let start_y = from.top() + BOX_HEIGHT / 2;
    let end_x = to.left();
    let end_y = to.top() + BOX_HEIGHT / 2;
    // Curves bend in the middle of the gap between two columns.
    let half_gap = (COLUMN_WIDTH - BOX_WIDTH) / 2;
    let first_bend = start_x + half_gap;
    if to.column == from.column + 1 {
        return format!("M{start_x} {start_y}C{first_bend} {start_y} {first_bend} {end_y} {end_x} {end_y}");
    }

    // A longer edge runs in the lane between two rows, and so through no box.
    let lane_y = start_y + ROW_HEIGHT / 2;
    let last_bend = end_x - half_gap;
    let into_lane =
        format!("C{first_bend} {start_y} {first_bend} {lane_y} {} {lane_y}", first_bend + half_gap);
    let along_lane = format!("H{}", last_bend - half_gap);
    let out_of_lane = format!("C{last_bend} {lane_y} {last_bend} {end_y} {end_x} {end_y}");
    format!("M{start_x} {start_y}{into_lane}{along_lane}{out_of_lane}")
}

/// Draws the box of a stage, which links to its card.
fn stage_box(position: usize, stage: &ReportedStage, cell: GridCell) -> Markup {
    let name = stage.step.run.name.as_str();
    let short_name = console::truncate_str(&text::one_line(name), LONGEST_NAME_COLUMNS, "…").into_owned();
    let verdict = stage.verdict();
    html! {
        a href={ "#stage-" (position) } class=(verdict_class(verdict)) {
            title { (name) ": " (verdict_word(verdict)) }
            rect x=(cell.left()) y=(cell.top()) width=(BOX_WIDTH) height=(BOX_HEIGHT) rx="7" {}
            text.name x=(cell.left() + 11) y=(cell.top() + 19) { (short_name) }
            text.word x=(cell.left() + 11) y=(cell.top() + 36) { (verdict_word(verdict)) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cell(column: usize, row: usize) -> GridCell {
        GridCell { column, row }
    }

    #[test]
    fn a_stage_is_right_of_all_its_parents_and_shares_no_cell() {
        let parents =
            [&[][..], &[0], &[0], &[0, 1, 2], &[]].map(|parents| BTreeSet::from_iter(parents.to_vec()));
        assert_eq!(lay_out(parents.iter()), [cell(0, 0), cell(1, 0), cell(1, 1), cell(2, 0), cell(0, 1)]);
    }

    #[test]
    fn an_edge_that_skips_a_column_passes_between_the_rows() {
        assert_eq!(edge_path(cell(0, 0), cell(1, 0)), "M134 29C150 29 150 29 166 29");
        assert_eq!(
            edge_path(cell(0, 0), cell(2, 0)),
            "M134 29C150 29 150 60 166 60H294C310 60 310 29 326 29"
        );
    }
}
