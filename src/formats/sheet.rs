//! CSV files with named columns, as programs and spreadsheets save them.
//!
//! Commas, semicolons and tabs, quotes, any line ending, blank rows and a title above the header make no
//! difference to the result.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::{loaded_file::LoadedFile, separator};
use crate::base::error::{ErrorKind, Fact, Result};

/// How far down a header is sought.
const MOST_TITLE_ROWS: usize = 50;

#[derive(Debug, thiserror::Error)]
pub enum SheetError {
    #[error("{path} has no column {name}")]
    NoColumn { path: String, name: String, header: Vec<String> },
    #[error("{path} has the column {name} twice")]
    RepeatedColumn { path: String, name: String },
    #[error("{place}: the row has {cells} cells, but the header has {columns}")]
    WideRow { place: String, cells: usize, columns: usize },
    #[error("{name} is empty")]
    EmptyValue { name: String },
    #[error("{name} is {:?}, which is not a number", console::truncate_str(text, 40, "…"))]
    NotANumber { name: String, text: String },
}

impl Fact for SheetError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

pub struct Sheet {
    pub path: String,
    pub header: Vec<String>,
    pub rows: Vec<SheetRow>,
}

pub struct SheetRow {
    /// The line of the file on which the row starts, from 1.
    pub line: usize,
    cells: StringRecord,
}

impl Sheet {
    /// Reads a sheet whose header is the first row that has the column `wanted`. Returns `None` if no row has it.
    pub fn read(file: &LoadedFile, wanted: &str) -> Result<Option<Self>> {
        let text = file.text()?.replace("\r\n", "\n").replace('\r', "\n");
        Ok(separator::first_that_reads(|separator| Self::parse(&file.path, &text, separator, wanted)))
    }

    fn parse(path: &str, text: &str, separator: u8, wanted: &str) -> Option<Self> {
        let reader = ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .from_reader(text.as_bytes());
        // Text in memory, with rows of any length, always parses, so `flatten` drops no error.
        let mut records = reader.into_records().flatten().filter(|cells| !cells.iter().all(str::is_empty));
        let is_header = |cells: &StringRecord| cells.iter().any(|cell| is_named(cell, wanted));
        let header = records.by_ref().take(MOST_TITLE_ROWS).find(is_header)?;

        let line_ends: Vec<usize> = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
        let to_row = |cells| SheetRow { line: line_of(&cells, text, &line_ends), cells };
        Some(Self {
            path: path.to_owned(),
            header: to_row(header).cells().map(str::to_owned).collect(),
            rows: records.map(to_row).collect(),
        })
    }

    /// Finds a column by its exact name, or else by its name in any case.
    pub fn find(&self, name: &str) -> Option<usize> {
        let exact = self.header.iter().position(|column| column == name);
        exact.or_else(|| self.header.iter().position(|column| is_named(column, name)))
    }

    /// Finds a column that must be there exactly once.
    pub fn column(&self, name: &str) -> Result<usize> {
        let Some(found) = self.find(name) else {
            let header = self.header.clone();
            return Err(
                SheetError::NoColumn { path: self.path.clone(), name: name.to_owned(), header }.into()
            );
        };
        if self.header[found + 1..].contains(&self.header[found]) {
            return Err(SheetError::RepeatedColumn { path: self.path.clone(), name: name.to_owned() }.into());
        }
        Ok(found)
    }

    /// Returns `path:line`, for a message about a row.
    pub fn place(&self, row: &SheetRow) -> String {
        format!("{}:{}", self.path, row.line)
    }

    /// Refuses a row with more cells than there are columns.
    pub fn check_width(&self, row: &SheetRow) -> Result<()> {
        let cells = row.cells().len();
        let columns = self.header.len();
        if cells > columns {
            return Err(SheetError::WideRow { place: self.place(row), cells, columns }.into());
        }
        Ok(())
    }
}

fn is_named(cell: &str, name: &str) -> bool {
    cell.eq_ignore_ascii_case(name)
}

/// Returns the line of `text` on which a record starts. `line_ends` has the offset of each newline in `text`.
fn line_of(record: &StringRecord, text: &str, line_ends: &[usize]) -> usize {
    // The reader's position is that of the blank lines before a row.
    let position = record.position().map_or(0, |position| position.byte() as usize);
    let start = text.len() - text[position..].trim_start_matches('\n').len();
    line_ends.partition_point(|&end| end < start) + 1
}

impl SheetRow {
    /// Returns the text of a cell, which is empty if the row is too short to have it.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default()
    }

    /// Returns the cells, without the empty ones that a spreadsheet pads a row with.
    pub fn cells(&self) -> impl ExactSizeIterator<Item = &str> {
        let mut length = self.cells.len();
        while length > 0 && self.cell(length - 1).is_empty() {
            length -= 1;
        }
        (0..length).map(|column| self.cell(column))
    }
}

/// Reads the text of the number called `name`. The number may be infinite, or NaN.
pub fn number(name: &str, text: &str) -> Result<f64> {
    let text = text.trim();
    if text.is_empty() {
        return Err(SheetError::EmptyValue { name: name.to_owned() }.into());
    }
    text.parse().map_err(|_| SheetError::NotANumber { name: name.to_owned(), text: text.to_owned() }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sheet(text: &str) -> Option<Sheet> {
        Sheet::read(&LoadedFile { path: "s".to_owned(), bytes: text.into() }, "step").unwrap()
    }

    #[test]
    fn the_header_is_found_below_a_title_and_rows_keep_their_lines() {
        let found = sheet("Job 7, node a\r\n\r\nStep;RSS;;\r\n\r\n0;12\r\n").unwrap();
        assert_eq!(found.header, ["Step", "RSS"]);
        assert_eq!(found.place(&found.rows[0]), "s:5");
        assert_eq!(found.rows[0].cell(found.column("rss").unwrap()), "12");
        assert!(sheet("a,b\n1,2\n").is_none());
    }

    #[test]
    fn absent_and_repeated_columns_and_wide_rows_are_refused() {
        let found = sheet("step,a,a\n1,2,3,4\n").unwrap();
        assert_eq!(found.column("b").unwrap_err().to_string(), "s has no column b");
        assert_eq!(found.column("a").unwrap_err().to_string(), "s has the column a twice");
        let wide = found.check_width(&found.rows[0]).unwrap_err();
        assert_eq!(wide.to_string(), "s:2: the row has 4 cells, but the header has 3");
    }

    #[test]
    fn a_number_has_no_unit_and_is_never_a_gap() {
        assert_eq!(number("t", " 1e3 ").unwrap(), 1000.0);
        assert_eq!(number("t", " ").unwrap_err().to_string(), "t is empty");
        assert_eq!(number("t", "3 ms").unwrap_err().to_string(), "t is \"3 ms\", which is not a number");
    }
}
