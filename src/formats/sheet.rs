//! CSV files with named columns, as programs and spreadsheets save them.
//!
//! Commas, semicolons and tabs, quotes, any line ending, blank rows and a title above the header make no
//! difference to the result.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::loaded_file::LoadedFile;
use crate::base::error::{Error, Result};

/// How far down a header is sought.
const MOST_TITLE_ROWS: usize = 50;

pub struct Sheet {
    pub path: String,
    pub header: Vec<String>,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub line: usize,
    cells: StringRecord,
}

impl Sheet {
    /// The header is the first row that has the column `wanted`. `None` if no row has.
    pub fn read(file: &LoadedFile, wanted: &str) -> Result<Option<Self>> {
        let text = file.text()?.replace("\r\n", "\n").replace('\r', "\n");
        let breaks: Vec<_> = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
        for separator in *b",;\t" {
            let mut builder = ReaderBuilder::new();
            let reader = builder
                .delimiter(separator)
                .has_headers(false)
                .flexible(true)
                .trim(Trim::All)
                .from_reader(text.as_bytes());
            // Text in memory, with rows of any length, always parses.
            let mut rows =
                reader.into_records().flatten().filter(|cells| cells.iter().any(|cell| !cell.is_empty()));
            let is_header = |cells: &StringRecord| cells.iter().any(|cell| is_named(cell, wanted));
            let Some(header) = rows.by_ref().take(MOST_TITLE_ROWS).find(is_header) else { continue };
            let row = |cells: StringRecord| {
                // The reader's position is that of the blank lines before a row.
                let rest = &text[cells.position().map_or(0, |position| position.byte() as usize)..];
                let start = text.len() - rest.trim_start_matches('\n').len();
                Row { line: breaks.partition_point(|&at| at < start) + 1, cells }
            };
            let header = row(header).cells().map(str::to_owned).collect();
            return Ok(Some(Self { path: file.path.clone(), header, rows: rows.map(row).collect() }));
        }
        Ok(None)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        let exact = self.header.iter().position(|column| column == name);
        exact.or_else(|| self.header.iter().position(|column| is_named(column, name)))
    }

    pub fn column(&self, name: &str) -> Result<usize> {
        let found = self.find(name).ok_or_else(|| {
            Error::bad_input(format!("{} has no column {name}", self.path)).suggest(name, &self.header)
        })?;
        if self.header[found + 1..].contains(&self.header[found]) {
            return Err(
                Error::bad_input(format!("{} has the column {name} twice", self.path)).old_hint("rename one")
            );
        }
        Ok(found)
    }

    pub fn place(&self, row: &Row) -> String {
        format!("{}:{}", self.path, row.line)
    }

    /// Refuses a row with more cells than there are columns.
    pub fn check_width(&self, row: &Row) -> Result<()> {
        if row.cells().len() <= self.header.len() {
            return Ok(());
        }
        Err(Error::bad_input(format!(
            "the row has {} cells, but the header has {}",
            row.cells().len(),
            self.header.len()
        ))
        .at(self.place(row))
        .old_hint(COMMAS))
    }
}

fn is_named(cell: &str, name: &str) -> bool {
    cell.eq_ignore_ascii_case(name)
}

impl Row {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default()
    }

    /// Without the empty ones that a spreadsheet pads a row with.
    pub fn cells(&self) -> impl ExactSizeIterator<Item = &str> {
        let length =
            (0..self.cells.len()).rfind(|&column| !self.cell(column).is_empty()).map_or(0, |last| last + 1);
        (0..length).map(|column| self.cell(column))
    }
}

const COMMAS: &str =
    "a comma may mark decimals or thousands; save the file with decimal points, and no thousands marks";

/// Reads the text of a number. It may be infinite, or NaN.
pub fn number(name: &str, text: &str) -> Result<f64> {
    text.trim().parse().map_err(|_| match text.trim() {
        "" => Error::bad_input(format!("{name} is empty"))
            .old_hint("fill in the value: a gap is not taken for 0"),
        text => {
            let error = Error::bad_input(format!(
                "{name} is {:?}, which is not a number",
                console::truncate_str(text, 40, "…")
            ));
            error.old_hint(if text.contains(',') { COMMAS } else { "write the number alone, with no unit" })
        }
    })
}
