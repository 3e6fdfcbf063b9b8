//! Lays runs out as a table: for a terminal, as CSV, or in Markdown.

use std::collections::BTreeSet;

use serde_json::Value;

use super::ListedRun;
use crate::{base::text, views::ci::markdown};

/// Of more parameters than this, people are shown only those in which the runs differ.
const MOST_CONSTANT_PARAMETERS: usize = 6;
const LONGEST_CELL_CHARS: usize = 60;

pub struct RunTable<'a> {
    runs: Vec<&'a ListedRun>,
    pub parameters: Vec<&'a str>,
    pub metrics: Vec<&'a str>,
}

/// Spells a value. A string has no quotes.
pub fn in_words(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

impl<'a> RunTable<'a> {
    /// Returns a table with a column for every value.
    pub fn whole(runs: impl IntoIterator<Item = &'a ListedRun>) -> Self {
        let runs: Vec<&ListedRun> = runs.into_iter().collect();
        let keys = runs.iter().flat_map(|run| run.params.keys().chain(run.upstream_params.keys()));
        let parameters = Vec::from_iter(BTreeSet::from_iter(keys.map(String::as_str)));
        let metrics = Vec::from_iter(BTreeSet::from_iter(
            runs.iter().flat_map(|run| run.metrics.keys()).map(String::as_str),
        ));
        Self { runs, parameters, metrics }
    }

    /// Returns a table that is narrow enough for people to read.
    pub fn brief(runs: impl IntoIterator<Item = &'a ListedRun>) -> Self {
        let whole = Self::whole(runs);
        let is_own = |key: &str| whole.runs.iter().any(|run| run.params.contains_key(key));
        let shows_all_own =
            whole.parameters.iter().filter(|key| is_own(key)).count() <= MOST_CONSTANT_PARAMETERS;
        let mut parameters = whole.parameters.clone();
        parameters.retain(|key| whole.varies(key) || (shows_all_own && is_own(key)));
        Self { parameters, ..whole }
    }

    /// Says whether the runs differ in a parameter.
    pub fn varies(&self, key: &str) -> bool {
        self.runs.windows(2).any(|pair| pair[0].parameter(key) != pair[1].parameter(key))
    }

    pub fn headings(&self) -> Vec<&str> {
        [&["run", "stage"], self.parameters.as_slice(), self.metrics.as_slice(), &["verdict"]].concat()
    }

    /// Returns the values of a run under the columns of parameters and metrics.
    fn values<'r>(&self, run: &'r ListedRun) -> Vec<Option<&'r Value>> {
        let parameters = self.parameters.iter().map(|key| run.parameter(key));
        parameters.chain(self.metrics.iter().map(|&name| run.metrics.get(name))).collect()
    }

    /// Returns the row of a run as people are shown it.
    pub fn cells(&self, run: &ListedRun) -> Vec<String> {
        let mut cells = vec![format!("{:.8}", run.run), run.stage.to_string()];
        for (column, value) in self.values(run).into_iter().enumerate() {
            let is_metric = column >= self.parameters.len();
            cells.push(match value {
                Some(Value::Number(number)) if is_metric && number.is_f64() => in_six_digits(number),
                Some(value) => text::abridged(&in_words(value), LONGEST_CELL_CHARS),
                None => "-".to_owned(),
            });
        }
        cells.push(run.verdict.map_or_else(|| "-".to_owned(), |verdict| verdict.to_string()));
        cells
    }

    fn rows(&self, escape: impl Fn(&str) -> String) -> Vec<Vec<String>> {
        let mut rows = vec![self.headings().into_iter().map(&escape).collect()];
        for run in &self.runs {
            rows.push(self.cells(run).iter().map(|cell| escape(cell)).collect());
        }
        rows
    }

    pub fn aligned(&self) -> Vec<String> {
        let rows = self.rows(|cell| text::one_line(cell));
        let width_of = |column: usize| rows.iter().map(|row| console::measure_text_width(&row[column])).max();
        let widths: Vec<usize> = (0..rows[0].len()).filter_map(width_of).collect();
        let mut lines = Vec::new();
        for row in &rows {
            let padded = row
                .iter()
                .zip(&widths)
                .map(|(cell, &width)| console::pad_str(cell, width, console::Alignment::Left, None));
            lines.push(Vec::from_iter(padded).join("  ").trim_end().to_owned());
        }
        lines
    }

    pub fn markdown(&self) -> Vec<String> {
        let mut rows = self.rows(markdown::escaped);
        rows.insert(1, vec!["---".to_owned(); rows[0].len()]);
        rows.iter().map(|row| format!("| {} |", row.join(" | "))).collect()
    }

    pub fn csv(&self) -> Vec<u8> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        let mut write =
            |row: Vec<String>| writer.write_record(row).expect("all rows have one length, and go to memory");
        write(self.headings().into_iter().map(as_no_formula).collect());
        for run in &self.runs {
            let mut row = vec![run.run.to_string(), as_no_formula(run.stage.as_str())];
            for value in self.values(run) {
                row.push(match value {
                    Some(Value::Number(number)) => number.to_string(),
                    Some(other) => as_no_formula(&in_words(other)),
                    None => String::new(),
                });
            }
            row.push(run.verdict.map(|verdict| verdict.to_string()).unwrap_or_default());
            write(row);
        }
        writer.into_inner().expect("memory takes all that is written")
    }
}

fn in_six_digits(number: &serde_json::Number) -> String {
    let rounded = format!("{:.5e}", number.as_f64().unwrap_or_default());
    Value::from(rounded.parse::<f64>().expect("Rust has written a number")).to_string()
}

/// Keeps a spreadsheet from running a text as a formula, and a terminal from acting on it.
fn as_no_formula(cell: &str) -> String {
    let cell = text::one_line(cell);
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
}
