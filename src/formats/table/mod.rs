//! Reads tables of numbers, as instruments, scripts and spreadsheets save them.
//!
//! Encodings, line endings, separators, blank rows, comments and headers make no difference to the
//! result. Where a file could mean two things, it is refused: nothing is guessed.

mod error;
mod headings;
mod lines;

use std::io::{BufReader, Read};

pub use self::error::NumberTableError;
use self::{headings::Headings, lines::TableLines};
use super::separator::Separator;
use crate::base::{
    error::{Error, Result},
    notice,
    os::{files, signals},
};

const BUFFER_BYTES: usize = 64 << 10;
/// How much of a bad cell a message shows.
const SHOWN_CHARS: usize = 40;

pub type NumberRow = [f64];

/// What a stage expects of a table.
#[derive(Clone, Copy, Default)]
pub struct TableUse<'a> {
    /// The columns that the stage has names for. A header may not have such a name in another column.
    pub names: &'a [(usize, &'a str)],
    /// If this is set, only these columns must hold numbers. Any other cell that is no number is read as NaN.
    pub columns: Option<&'a [usize]>,
    /// A replay skips the lines that an earlier release skipped, so that it gives the recorded bytes.
    pub is_replay: bool,
}

/// The first row of numbers, which all others must match.
#[derive(Clone, Copy)]
struct FirstTableRow {
    separator: Separator,
    columns: usize,
    line: u64,
}

/// Calls `each` with every row, and returns the number of rows. An error starts with `place` and the line.
pub fn read(
    reader: impl Read,
    place: &str,
    usage: TableUse<'_>,
    mut each: impl FnMut(&NumberRow) -> Result<()>,
) -> Result<usize> {
    let mut lines = TableLines::new(BufReader::with_capacity(BUFFER_BYTES, files::decoded(reader)));
    let mut line = Vec::new();
    let mut row = Vec::new();
    let mut first: Option<FirstTableRow> = None;
    let mut headings = Headings::default();
    let mut rows = 0;
    for number in 1.. {
        let at_line = |error: Error| error.at(format_args!("{place}:{number}"));
        if !lines.read_into(&mut line).map_err(|error| at_line(error.into()))? {
            break;
        }
        if is_blank(&line) {
            continue;
        }
        if is_comment(&line) {
            if !usage.is_replay {
                headings::check_no_spreadsheet_error(&line).map_err(|error| at_line(error.into()))?;
            }
            continue;
        }
        let separator = match first {
            Some(first) => first.separator,
            None => Separator::of_numbers(&line),
        };
        if first.is_none() && is_heading(&line, separator) {
            if !usage.is_replay {
                headings.add(&line, number, usage).map_err(|error| at_line(error.into()))?;
            }
            continue;
        }
        signals::check()?;
        // A cell of text may have spaces in it, which then separate nothing.
        let has_text = first.is_none() && usage.columns.is_some() && line.iter().any(u8::is_ascii_alphabetic);
        let separator = if has_text && separator == Separator::Blanks && line.contains(&b',') {
            Separator::Byte(b',')
        } else {
            separator
        };
        parse(&line, separator, usage.columns, &mut row).map_err(at_line)?;
        if first.is_none()
            && let Some((header_line, conflict)) = headings.take_conflict(separator.cells(&line).count())
        {
            return Err(Error::from(conflict).at(format_args!("{place}:{header_line}")));
        }
        if first.is_none() && may_be_pandas_header(&line, &row) {
            notice::warn(format_args!(
                "{place}:{number}: the row counts from 0, and is read as data; if it is pandas' header, save with header=False"
            ));
        }
        let first = first.get_or_insert(FirstTableRow { separator, columns: row.len(), line: number });
        first.check_width(&row).map_err(at_line)?;
        each(&row).map_err(at_line)?;
        rows += 1;
    }
    if rows == 0 {
        return Err(Error::from(NumberTableError::NoRows).at(place));
    }
    Ok(rows)
}

impl FirstTableRow {
    #[inline]
    fn check_width(&self, row: &NumberRow) -> Result<()> {
        if row.len() == self.columns {
            return Ok(());
        }
        let ragged = NumberTableError::Ragged {
            columns: row.len(),
            first_line: self.line,
            first_columns: self.columns,
        };
        Err(ragged.into())
    }
}

/// Whether a line has only empty cells, or the mark that ends a DOS file.
#[inline]
fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| b" \t,;\"\x1a".contains(byte))
}

/// Whether a line is a comment. A row that starts with a spreadsheet's error, such as `#DIV/0!`, is not: it has a
/// bad cell, and must not be skipped.
fn is_comment(line: &[u8]) -> bool {
    const SPREADSHEET_ERRORS: [&str; 8] = ["N/A", "DIV/0!", "VALUE!", "REF!", "NAME?", "NUM!", "NULL!", "##"];

    let Some(rest) = line.trim_ascii().strip_prefix(b"#") else { return false };
    let starts_with_error = SPREADSHEET_ERRORS.iter().any(|error| rest.starts_with(error.as_bytes()));
    let ends_with_number = rest.last().is_some_and(u8::is_ascii_digit);
    !(starts_with_error && ends_with_number)
}

/// Whether a line is a title or a header, which starts with a word and is mostly words. A first row with a bad
/// cell is neither, and must be reported rather than skipped.
fn is_heading(line: &[u8], separator: Separator) -> bool {
    let cells: Vec<_> = separator.cells(line).filter(|cell| !cell.is_empty()).collect();
    let starts_as_number = matches!(cells.first(), Some([b'0'..=b'9' | b'-' | b'+' | b'.', ..]));
    let words = cells.iter().filter(|cell| is_word(cell)).count();
    !starts_as_number && words * 2 >= cells.len()
}

fn is_word(cell: &[u8]) -> bool {
    const MISSING_VALUES: [&str; 4] = ["na", "n/a", "null", "none"];

    let is_missing_value = MISSING_VALUES.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()));
    let is_number = fast_float2::parse::<f64, _>(cell).is_ok();
    let has_letter = cell.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii());
    has_letter && !is_missing_value && !is_number
}

/// Whether a row is `0,1,2,…`, which pandas writes as the header of columns that have no names.
fn may_be_pandas_header(line: &[u8], row: &NumberRow) -> bool {
    let counts_from_zero = row.iter().zip(0_u32..).all(|(&value, column)| value == f64::from(column));
    row.len() > 1 && !line.contains(&b'.') && counts_from_zero
}

/// Replaces the values in `row` with those of `line`.
fn parse(
    line: &[u8],
    separator: Separator,
    used_columns: Option<&[usize]>,
    row: &mut Vec<f64>,
) -> Result<()> {
    row.clear();
    for (column, cell) in separator.cells(line).enumerate() {
        match fast_float2::parse::<f64, _>(cell) {
            Ok(value) if value.is_finite() => row.push(value),
            _ if used_columns.is_some_and(|used| !used.contains(&column)) => row.push(f64::NAN),
            _ => return Err(bad_cell(column, cell).into()),
        }
    }
    // Notes at the end of a row may be left out, and may have separators in them.
    while row.last().is_some_and(|value| value.is_nan()) {
        row.pop();
    }
    Ok(())
}

fn bad_cell(column: usize, cell: &[u8]) -> NumberTableError {
    if cell.is_empty() {
        return NumberTableError::EmptyCell { column };
    }
    NumberTableError::NotFinite {
        column,
        text: String::from_utf8_lossy(cell).chars().take(SHOWN_CHARS).collect(),
        is_gzip: cell.starts_with(b"\x1f\x8b"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(bytes: impl AsRef<[u8]>) -> Result<Vec<Vec<f64>>, String> {
        rows_for(bytes, TableUse::default())
    }

    fn rows_for(bytes: impl AsRef<[u8]>, usage: TableUse<'_>) -> Result<Vec<Vec<f64>>, String> {
        let mut rows = Vec::new();
        let collect = |row: &NumberRow| {
            rows.push(row.to_vec());
            Ok(())
        };
        read(bytes.as_ref(), "t", usage, collect).map_err(|error| error.to_string())?;
        Ok(rows)
    }

    #[test]
    fn the_way_a_table_is_saved_makes_no_difference() {
        let expected = Ok(vec![vec![1.5, -2.0], vec![30.0, 4.0]]);
        for text in [
            "1.5\t-2\n30\t4\n",
            "1.5,-2\r\n3e1,+4",
            "1.5; -2\r30; 4\r",
            "\u{feff}  1.5   -2  \n\n  30   4\n",
            "\"1.5\",\"-2\",,\n,,,\n\"30\",\"4\",,\n",
            "Rig 7 export\n\n# calibrated\nflow (l/min);T °C\n1.5;-2\n30;4\n\x1a",
        ] {
            assert_eq!(rows(text), expected, "{text:?}");
        }
        let utf16: Vec<u8> =
            "\u{feff}1.5\t-2\r\n30\t4\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(rows(utf16), expected);
    }

    #[test]
    fn a_bad_row_is_not_taken_for_a_header_or_a_comment_except_in_a_replay() {
        for (text, expected) in [
            ("t,g,a\n#N/A,#N/A,1\n1,0,2\n", "t:2: column 0 holds \"#N/A\""),
            ("t,g,a\nx,y,1\n1,0,2\n", "t:2: column 0 holds \"x\""),
            ("1,0,2\n#REF!,#REF!,#REF!\n", "t:2: column 0 holds \"#REF!\""),
        ] {
            assert!(rows(text).unwrap_err().starts_with(expected), "{text}");
            let replay = TableUse { is_replay: true, ..TableUse::default() };
            assert_eq!(rows_for(text, replay), Ok(vec![vec![1.0, 0.0, 2.0]]));
        }
        assert!(rows("Rig 7\n# no #N/A here\nt g\ns ppm\n1 2\n").is_ok());
    }

    #[test]
    fn a_header_may_not_contradict_the_names_of_the_stage() {
        let usage = TableUse { names: &[(2, "temp"), (3, "flow")], ..TableUse::default() };
        assert_eq!(
            rows_for("t,g,flow,Temp\ns,,l,C\n1,2,3,4\n", usage).unwrap_err(),
            "t:1: the header has temp in column 3, but the stage takes column 2 for it"
        );
        assert!(rows_for("flow test\nt,g,temp,flow\n1,2,3,4\n", usage).is_ok());
    }

    #[test]
    fn only_the_columns_that_are_used_must_hold_numbers() {
        let usage = TableUse { columns: Some(&[0, 2]), ..TableUse::default() };
        let found = rows_for("a,who,b,note\n1,J Doe,2,\"fine, so far\"\n3,,4,\n", usage).unwrap();
        assert_eq!(format!("{found:?}"), "[[1.0, NaN, 2.0], [3.0, NaN, 4.0]]");
        assert!(rows_for("1,x,2\n3,y,z\n", usage).unwrap_err().starts_with("t:2: column 2"));
    }

    #[test]
    fn what_is_unclear_is_refused_with_its_line() {
        for (text, expected) in [
            ("1\t2\r\n\r\n3\r\n", "t:3: the row has 1 column, but line 1 has 2"),
            ("1,5;2,5\n", "t:1: column 0 holds \"1,5\", which is not a finite number"),
            ("1,5 2,5\n", "t:1: column 0 holds \"1,5\", which is not a finite number"),
            ("1\t\t3\n", "t:1: column 1 is empty"),
            ("NA\t2\n", "t:1: column 0 holds \"NA\", which is not a finite number"),
            ("x\t2\t3\n", "t:1: column 0 holds \"x\", which is not a finite number"),
            ("1 2\nnan 1\n", "t:2: column 0 holds \"nan\", which is not a finite number"),
            ("1 2\n1 1e999\n", "t:2: column 1 holds \"1e999\", which is not a finite number"),
            ("1 2\nTotal 2\n", "t:2: column 0 holds \"Total\", which is not a finite number"),
            ("1 2\n#DIV/0! 2\n", "t:2: column 0 holds \"#DIV/0!\", which is not a finite number"),
            ("a,b\n", "t: it has no rows of numbers"),
        ] {
            assert_eq!(rows(text), Err(expected.to_owned()));
        }
    }
}
