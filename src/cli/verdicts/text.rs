//! Prints the result of replaying a stage, for people.

use std::fmt::Display;

use ledger_schema::body::{Difference, DifferenceKind, OutputVerdict, Verdict};
use stagelog_replay::{
    compare::{ADDED, CHANGED, REMOVED},
    history::Success,
};

use super::{causes, clues, python};
use crate::{
    base::text,
    cli::terminal,
    rerun::Replayed,
    views::{contrast::ContrastOutput, exact, sealing, steps, tone::Tone},
};

/// The column of verdicts is as wide as the longest of them but one, `within-tolerance`.
pub(super) const WIDTH: usize = 14;
const SHOWN_LINES: usize = 10;
const SHOWN_DETAILS: usize = 8;
const SHOWN_CONTRASTS: usize = 25;
/// A longer cell does not widen its column.
const WIDEST_COLUMN_CHARS: usize = 48;

pub fn print_stage(run: &Success, result: &Replayed) {
    let Replayed { event, explanation, .. } = result;
    let subject = match sealing::word(event) {
        Some(word) => format!("{} ({word})", run.name),
        None => run.name.to_string(),
    };
    terminal::verdict(Tone::of(event.verdict), event.verdict, WIDTH, subject);
    if let Some(used) = &explanation.python {
        python::print(used);
    }
    if let Some(devices) = exact::devices(event) {
        detail(devices);
    }
    for output in &event.outputs {
        if output.verdict != Verdict::NotReplayable {
            print_output(output);
        }
    }
    for line in steps::details(event, run) {
        detail(line);
    }
    if let Some(reason) = &event.reason {
        detail(reason);
    }
    for clue in sealing::details(event).into_iter().chain(clues(result)) {
        detail(clue);
    }
    let first_shown = explanation.last_lines.len().saturating_sub(SHOWN_LINES);
    for line in &explanation.last_lines[first_shown..] {
        detail(format_args!("| {line}"));
    }
    let contrasts: Vec<_> = explanation.contrasts.iter().map(ContrastOutput::from).collect();
    for line in contrast_table(&contrasts, "recorded", "present") {
        detail(line);
    }
    if let Some(variation) = &explanation.variation {
        causes::print_variation(variation, event);
    }
}

pub(super) fn detail(text: impl Display) {
    terminal::line(format_args!("{:WIDTH$}   {text}", ""));
}

fn print_output(output: &OutputVerdict) {
    let digests = match output.replayed {
        Some(replayed) if replayed != output.recorded => {
            format!("recorded {:.12}, replayed {replayed:.12}", output.recorded)
        }
        _ => format!("{:.12}", output.recorded),
    };
    detail(format_args!("{}: {} ({digests})", output.path, output.verdict));

    // That the output itself changed is plain from its digests.
    let plain_change = format!("{} {CHANGED}", output.path);
    if output.differences.iter().any(|difference| *difference != plain_change) {
        detail(format_args!("  {}", text::some_of(&output.differences, 10)));
    }
    let details: Vec<_> = output.details.iter().filter(|found| !is_listed_as_file(found, output)).collect();
    for difference in details.iter().take(SHOWN_DETAILS) {
        detail(format_args!("  {difference}"));
    }
    if details.len() > SHOWN_DETAILS {
        detail("  and more; --json lists them");
    }
}

/// Says whether the output's list of added and removed files has told of this difference already.
fn is_listed_as_file(found: &Difference, output: &OutputVerdict) -> bool {
    let what = if found.kind == DifferenceKind::Added { ADDED } else { REMOVED };
    output.differences.contains(&format!("{}/{} {what}", output.path, found.member))
}

/// Returns the lines of a table that sets two environments side by side, or none if they do not differ.
pub fn contrast_table(contrasts: &[ContrastOutput], left_heading: &str, right_heading: &str) -> Vec<String> {
    if contrasts.is_empty() {
        return Vec::new();
    }
    let mut rows = vec![["environment", left_heading, right_heading]];
    for contrast in contrasts.iter().take(SHOWN_CONTRASTS) {
        rows.push([&contrast.name, &contrast.recorded, &contrast.present]);
    }
    let width_of = |column: usize| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        widest.min(WIDEST_COLUMN_CHARS)
    };
    let name_width = width_of(0);
    let left_width = width_of(1);

    let mut lines = Vec::new();
    for [name, left, right] in &rows {
        lines.push(format!("{name:name_width$}   {left:left_width$}   {right}"));
    }
    if contrasts.len() > SHOWN_CONTRASTS {
        lines.push(format!("and {} more; --json lists them", contrasts.len() - SHOWN_CONTRASTS));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contrasts(number: usize) -> Vec<ContrastOutput> {
        (0..number)
            .map(|_| ContrastOutput { name: "cpu".into(), recorded: "a".into(), present: "b".into() })
            .collect()
    }

    #[test]
    fn the_columns_of_contrasts_line_up_under_their_headings() {
        assert!(contrast_table(&[], "recorded", "present").is_empty());
        let table = contrast_table(&contrasts(1), "recorded", "present");
        assert_eq!(table, ["environment   recorded   present", "cpu           a          b"]);
    }

    #[test]
    fn a_long_table_of_contrasts_is_cut() {
        let table = contrast_table(&contrasts(SHOWN_CONTRASTS + 2), "recorded", "present");
        assert_eq!(table.last().unwrap(), "and 2 more; --json lists them");
    }
}
