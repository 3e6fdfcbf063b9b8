//! Checks the lines of a table that are skipped, so that no row of data and no order of columns is lost with them.

use super::{NumberTableError, SHOWN_CHARS, TableUse};
use crate::formats::separator::Separator;

const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"];

/// The titles and headers above the first row of numbers.
#[derive(Default)]
pub struct Headings {
    /// How many cells the latest of them has.
    latest_width: usize,
    /// Whether the latest of them has no number.
    has_only_words: bool,
    /// The latest that has a known name in another column than the stage expects, with its width and its line.
    conflict: Option<(usize, u64, NumberTableError)>,
}

impl Headings {
    /// Takes the next heading. It is refused if it is rather a row with bad cells.
    pub fn add(&mut self, line: &[u8], number: u64, usage: TableUse<'_>) -> Result<(), NumberTableError> {
        check_no_spreadsheet_error(line)?;
        let cells: Vec<_> = Separator::of_numbers(line).cells(line).collect();
        let is_number = |cell: &&[u8]| fast_float2::parse::<f64, _>(cell).is_ok();
        if cells.len() == self.latest_width && cells.iter().any(is_number) && self.has_only_words {
            return Err(not_finite(0, cells[0]));
        }
        self.latest_width = cells.len();
        self.has_only_words = !cells.iter().any(is_number);

        for &(expected, name) in usage.names {
            let is_name = |cell: &&[u8]| cell.eq_ignore_ascii_case(name.as_bytes());
            if !cells.get(expected).is_some_and(is_name)
                && let Some(found) = cells.iter().position(is_name)
            {
                let error = NumberTableError::MisplacedColumn { name: name.to_owned(), found, expected };
                self.conflict = Some((cells.len(), number, error));
                break;
            }
        }
        Ok(())
    }

    /// Returns the line and the fault of a header that contradicts the stage. A heading of another width than the
    /// rows is a title, and says nothing of the columns.
    pub fn take_conflict(&mut self, columns: usize) -> Option<(u64, NumberTableError)> {
        let (width, line, error) = self.conflict.take()?;
        if width == columns { Some((line, error)) } else { None }
    }
}

/// Refuses a line that has a spreadsheet's error as a whole cell. It is a row, even if it starts as a comment does.
pub fn check_no_spreadsheet_error(line: &[u8]) -> Result<(), NumberTableError> {
    let is_error = |cell: &[u8]| SPREADSHEET_ERRORS.iter().any(|error| cell == error.as_bytes());
    for (column, cell) in Separator::of_numbers(line).cells(line).enumerate() {
        if is_error(cell) {
            return Err(not_finite(column, cell));
        }
        // A comment may well speak of such an error.
        if cell.starts_with(b"#") {
            break;
        }
    }
    Ok(())
}

fn not_finite(column: usize, cell: &[u8]) -> NumberTableError {
    let text = String::from_utf8_lossy(cell).chars().take(SHOWN_CHARS).collect();
    NumberTableError::NotFinite { column, text, is_gzip: false }
}
