//! Reads metrics from CSV, as programs and spreadsheets save it.
//!
//! A table whose first column has distinct names has a metric in each other cell. Any other table is a log.

use std::collections::HashSet;

use csv::{ReaderBuilder, StringRecord, Trim};

use super::{MOST_METRICS, MetricsFile, MetricsFileError, rows::MetricRows};
use crate::formats::values::{self, NestedValue};

/// How far down a header is sought.
const MOST_TITLE_ROWS: usize = 50;
/// With one of these above the first column, even a single row is a named one.
const NAMES_OF_NAMES: [&str; 4] = ["metric", "metrics", "name", "key"];

type SheetResult<T> = Result<T, MetricsFileError>;

pub fn read(text: &str, found: &mut MetricsFile) -> SheetResult<()> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let table = MetricSheet::of(&text);
    let Some(header) = table.rows().next() else { return Ok(()) };

    let is_pair = |row: &StringRecord| width(row) == 2 && !is_number(&row[0]) && is_number(&row[1]);
    // pandas writes a series under the header `,0`.
    if !header[0].is_empty() && table.rows().all(|row| is_pair(&row)) {
        for row in table.rows() {
            found.add_value(row[0].to_owned(), &cell_value(&row[1], &row)?)?;
        }
        return Ok(());
    }
    let has_named_rows = table.has_named_rows(&header);
    if !has_named_rows && header.iter().any(is_number) {
        return Err(MetricsFileError::NoHeader);
    }
    let mut names = HashSet::new();
    if let Some(name) = header.iter().find(|name| !name.is_empty() && !names.insert(*name)) {
        return Err(MetricsFileError::Repeated { name: name.to_owned() });
    }

    let mut log = MetricRows::default();
    // A file that two runs have appended to has its header twice.
    for row in table.rows().filter(|row| *row != header) {
        let cells = named_cells(&header, &row)?;
        if !has_named_rows {
            log.add(cells.iter().map(|(name, value)| (*name, value)))?;
            continue;
        }
        for (column, value) in cells.iter().filter(|(column, _)| *column != &header[0]) {
            let name = if width(&header) == 2 { row[0].to_owned() } else { values::dotted(&row[0], column) };
            found.add_value(name, value)?;
        }
    }
    log.finish("", found)
}

/// A table from its header on.
struct MetricSheet<'a> {
    text: &'a str,
    separator: u8,
    title_rows: usize,
}

impl<'a> MetricSheet<'a> {
    /// Chooses the separator under which most rows are as wide as the header. A comma comes last, because beside any
    /// other separator it is a decimal comma.
    fn of(text: &'a str) -> Self {
        let mut best = Self { text, separator: b',', title_rows: 0 };
        let mut most_fitting_rows = 0;
        for separator in [b'\t', b';', b','] {
            let whole = Self { text, separator, title_rows: 0 };
            let rows: Vec<_> = whole.rows().take(MOST_TITLE_ROWS).collect();
            // A title has only one cell.
            let Some(title_rows) = rows.iter().position(|row| width(row) > 1) else { continue };
            // Under a single column's name, a row of numbers is a decimal comma and no header.
            if title_rows > 0 && rows[title_rows].iter().all(is_number) {
                continue;
            }
            let columns = width(&rows[title_rows]);
            let fitting_rows = rows[title_rows..].iter().filter(|row| row.len() >= columns).count();
            if fitting_rows > most_fitting_rows {
                most_fitting_rows = fitting_rows;
                best = Self { title_rows, ..whole };
            }
        }
        best
    }

    /// Returns the rows that are not blank, with the header first.
    fn rows(&self) -> impl Iterator<Item = StringRecord> + use<'a> {
        let reader = ReaderBuilder::new()
            .delimiter(self.separator)
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .from_reader(self.text.as_bytes());
        // Text in memory, with rows of any length, always parses, so `flatten` drops no error.
        reader.into_records().flatten().filter(|row| width(row) > 0).skip(self.title_rows)
    }

    fn has_named_rows(&self, header: &StringRecord) -> bool {
        let mut names = HashSet::new();
        for row in self.rows().skip(1) {
            let name = &row[0];
            // A name that starts with a digit is a time, or a step.
            let is_name = name.starts_with(|c: char| !c.is_ascii_digit()) && !is_number(name);
            if !is_name || !names.insert(name.to_owned()) {
                return false;
            }
            if names.len() > MOST_METRICS {
                break;
            }
        }
        let title = header[0].to_lowercase();
        width(header) > 1 && (names.len() > 1 || title.is_empty() || NAMES_OF_NAMES.contains(&title.as_str()))
    }
}

/// Counts the cells of a row, without the empty ones that a spreadsheet pads it with.
fn width(row: &StringRecord) -> usize {
    row.len() - row.iter().rev().take_while(|cell| cell.is_empty()).count()
}

fn line_of(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::line)
}

/// Returns the cells that have both a value and a column's name. A column with no name is pandas's index.
fn named_cells<'h>(header: &'h StringRecord, row: &StringRecord) -> SheetResult<Vec<(&'h str, NestedValue)>> {
    if width(row) > width(header) {
        return Err(MetricsFileError::WideRow {
            line: line_of(row),
            cells: width(row),
            columns: width(header),
        });
    }
    let mut cells = Vec::new();
    for (name, text) in header.iter().zip(row) {
        if !name.is_empty() && !text.is_empty() {
            cells.push((name, cell_value(text, row)?));
        }
    }
    Ok(cells)
}

fn is_number(text: &str) -> bool {
    text.replacen(',', ".", 1).parse::<f64>().is_ok()
}

fn cell_value(text: &str, row: &StringRecord) -> SheetResult<NestedValue> {
    if let Ok(integer) = text.parse() {
        return Ok(NestedValue::Integer(integer));
    }
    let Ok(number) = text.replacen(',', ".", 1).parse() else {
        return Ok(NestedValue::Text(text.to_owned()));
    };
    if let Some((whole, fraction)) = text.trim_start_matches(['-', '+']).split_once(',')
        && (1..=3).contains(&whole.len())
        && !whole.starts_with('0')
        && fraction.len() == 3
    {
        return Err(MetricsFileError::AmbiguousComma { line: line_of(row), text: text.to_owned() });
    }
    Ok(NestedValue::Float(number))
}
