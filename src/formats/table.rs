//! Reads tables of numbers, as instruments, scripts and spreadsheets save them.
//!
//! Encodings, line endings, separators, blank rows, comments and headers make no difference to the
//! result. Where a file could mean two things, it is refused: nothing is guessed.

use std::io::{self, BufRead, BufReader, Read};

use crate::base::{
    error::{Error, Result},
    notice,
    os::{files, signals},
    text::count,
};

/// Far above real rows, and it bounds the memory that a file with no line endings can take.
const LONGEST_LINE_BYTES: usize = 64 << 20;

pub type Row = [f64];

#[derive(Clone, Copy, PartialEq)]
enum Separator {
    Byte(u8),
    /// Any run of spaces and tabs.
    Blanks,
}

/// Shows `each` every row, and returns their number. Errors start with `place` and the line.
pub fn read(reader: impl Read, place: &str, mut each: impl FnMut(&Row) -> Result<()>) -> Result<usize> {
    let mut lines =
        Lines { reader: BufReader::with_capacity(1 << 16, files::decoded(reader)), after_cr: false };
    let (mut line, mut row, mut rows) = (Vec::new(), Vec::new(), 0);
    // Set by the first row of numbers, which all others must match.
    let mut first: Option<(Separator, usize, u64)> = None;
    for number in 1.. {
        let at_line = |error: Error| error.at(format_args!("{place}:{number}"));
        if !lines
            .next(&mut line)
            .map_err(|error| at_line(Error::bad_input(format!("it cannot be read: {error}"))))?
        {
            break;
        }
        let is_blank = line.iter().all(|byte| b" \t,;\"\x1a".contains(byte));
        if is_blank || is_comment(&line) {
            continue;
        }
        let separator = first.map_or_else(|| Separator::of(&line), |(separator, ..)| separator);
        if first.is_none() && is_heading(&line, separator) {
            continue;
        }
        signals::check()?;
        parse(&line, separator, &mut row).map_err(at_line)?;
        if first.is_none()
            && row.len() > 2
            && !line.contains(&b'.')
            && row.iter().zip(0_u32..).all(|(&value, n)| value == f64::from(n))
        {
            notice::warn(format_args!(
                "{place}:{number}: the row counts from 0, and is read as data; if it is pandas' header, save with header=False"
            ));
        }
        let (_, columns, first_number) = *first.get_or_insert((separator, row.len(), number));
        if row.len() != columns {
            let ragged =
                format!("the row has {}, but line {first_number} has {columns}", count(row.len(), "column"));
            return Err(at_line(
                Error::bad_input(ragged).old_hint("every row needs the same number of values"),
            ));
        }
        each(&row).map_err(at_line)?;
        rows += 1;
    }
    if rows == 0 {
        return Err(Error::bad_input("it has no rows of numbers").at(place));
    }
    Ok(rows)
}

impl Separator {
    fn of(line: &[u8]) -> Self {
        let line = line.trim_ascii();
        // A comma comes last, because with any other separator it is a decimal comma.
        let spaced = line.split(|&byte| byte == b',').any(|cell| cell.trim_ascii().contains(&b' '));
        let found = [b'\t', b';', b'|', b',']
            .into_iter()
            .find(|byte| line.contains(byte) && !(*byte == b',' && spaced));
        found.map_or(Self::Blanks, Self::Byte)
    }

    fn cells(self, line: &[u8]) -> impl Iterator<Item = &[u8]> {
        let separates = move |&byte: &u8| match self {
            Self::Byte(separator) => byte == separator,
            Self::Blanks => byte == b' ' || byte == b'\t',
        };
        // Spreadsheets pad rows with separators.
        let end = line.iter().rposition(|byte| !separates(byte) && *byte != b' ').map_or(0, |last| last + 1);
        let cells = line[..end].split(separates).filter(move |cell| self != Self::Blanks || !cell.is_empty());
        cells.map(|cell| match cell.trim_ascii() {
            [b'"', quoted @ .., b'"'] => quoted.trim_ascii(),
            bare => bare,
        })
    }
}

/// A spreadsheet's error, such as `#DIV/0!`, is a bad cell in a row that must not be skipped.
fn is_comment(line: &[u8]) -> bool {
    let errors = ["N/A", "DIV/0!", "VALUE!", "REF!", "NAME?", "NUM!", "NULL!", "##"];
    let is_error = |rest: &[u8]| {
        errors.iter().any(|error| rest.starts_with(error.as_bytes()))
            && rest.last().is_some_and(u8::is_ascii_digit)
    };
    line.trim_ascii().strip_prefix(b"#").is_some_and(|rest| !is_error(rest))
}

/// A title or a header starts with a word, and is mostly words. A first row with a bad cell is not,
/// and must be reported rather than skipped.
fn is_heading(line: &[u8], separator: Separator) -> bool {
    let is_word = |cell: &&[u8]| {
        let is_absence =
            ["na", "n/a", "null", "none"].iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()));
        !is_absence
            && fast_float2::parse::<f64, _>(cell).is_err()
            && cell.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii())
    };
    let cells: Vec<_> = separator.cells(line).filter(|cell| !cell.is_empty()).collect();
    let starts_as_number =
        cells.first().is_some_and(|cell| matches!(cell, [b'0'..=b'9' | b'-' | b'+' | b'.', ..]));
    let words = cells.iter().filter(|cell| is_word(cell)).count();
    !starts_as_number && words * 2 >= cells.len()
}

fn parse(line: &[u8], separator: Separator, row: &mut Vec<f64>) -> Result<()> {
    row.clear();
    for (column, cell) in separator.cells(line).enumerate() {
        match fast_float2::parse::<f64, _>(cell) {
            Ok(value) if value.is_finite() => row.push(value),
            _ => return Err(bad_cell(column, cell)),
        }
    }
    Ok(())
}

fn bad_cell(column: usize, cell: &[u8]) -> Error {
    let text: String = String::from_utf8_lossy(cell).chars().take(40).collect();
    if text.is_empty() {
        return Error::bad_input(format!("column {column} is empty"))
            .old_hint("fill in the value: a gap is not taken for 0");
    }
    let error = Error::bad_input(format!("column {column} holds {text:?}, which is not a finite number"));
    match text {
        _ if cell.starts_with(b"\x1f\x8b") => error.old_hint("the file is gzipped; unpack it, or make it a zip"),
        _ if text.contains(' ') => error.old_hint("separate all cells in one way, and write no thousands marks"),
        _ if text.contains(',') || text.starts_with('"') => {
            error.old_hint("a comma may mark decimals or thousands; save the file with decimal points, and no thousands marks")
        }
        _ if text.contains('\0') => error.old_hint("if this is UTF-16 with no byte-order mark, save it as UTF-8"),
        _ => error.old_hint("correct the value; columns are numbered from 0"),
    }
}

/// Splits at LF, CRLF or a lone CR.
struct Lines<R> {
    reader: R,
    after_cr: bool,
}

impl<R: BufRead> Lines<R> {
    fn next(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok(!line.is_empty());
            }
            if std::mem::take(&mut self.after_cr) && buffer[0] == b'\n' {
                self.reader.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
            self.after_cr = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.reader.consume(used);
            if line.len() > LONGEST_LINE_BYTES {
                return Err(io::Error::other("the line is longer than 64 MiB"));
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(bytes: impl AsRef<[u8]>) -> Result<Vec<Vec<f64>>, String> {
        let mut rows = Vec::new();
        let collect = |row: &Row| {
            rows.push(row.to_vec());
            Ok(())
        };
        read(bytes.as_ref(), "t", collect).map_err(|error| error.message)?;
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
