//! Tells what separates the cells of a table. Every reader of tables asks here.
//!
//! There are three rules, because the readers know different things about their files:
//!
//! - A table of numbers may have no header, so [`Separator::of_numbers`] goes by a row of data.
//! - A sheet must have a certain column, so [`first_that_reads`] tries separators until one shows that column.
//! - Nothing is known of a table that is compared, so [`most_used_in_header`] counts.
//!
//! Invariant: [`most_used_in_header`] never changes, since it decides the content digest of a table.

/// What separates the cells of a table of numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Separator {
    Byte(u8),
    /// Any run of spaces and tabs.
    Blanks,
}

impl Separator {
    /// Returns the separator of a row of numbers.
    pub fn of_numbers(line: &[u8]) -> Self {
        let line = line.trim_ascii();
        // A comma comes last, because beside any other separator it is a decimal comma.
        for separator in [b'\t', b';', b'|'] {
            if line.contains(&separator) {
                return Self::Byte(separator);
            }
        }
        // In `1,5 2,5` it is the space that separates.
        let has_inner_space = line.split(|&byte| byte == b',').any(|cell| cell.trim_ascii().contains(&b' '));
        if line.contains(&b',') && !has_inner_space { Self::Byte(b',') } else { Self::Blanks }
    }

    /// Splits a line into cells, without their quotes and the blanks around them.
    #[inline]
    pub fn cells(self, line: &[u8]) -> impl Iterator<Item = &[u8]> {
        // Spreadsheets pad rows with separators.
        let last = line.iter().rposition(|&byte| !self.separates(byte) && byte != b' ');
        let end = last.map_or(0, |last| last + 1);
        line[..end]
            .split(move |&byte| self.separates(byte))
            .filter(move |cell| self != Self::Blanks || !cell.is_empty())
            .map(unquoted)
    }

    #[inline]
    fn separates(self, byte: u8) -> bool {
        match self {
            Self::Byte(separator) => byte == separator,
            Self::Blanks => byte == b' ' || byte == b'\t',
        }
    }
}

#[inline]
fn unquoted(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii() {
        [b'"', quoted @ .., b'"'] => quoted.trim_ascii(),
        bare => bare,
    }
}

/// Calls `read` with a comma, a semicolon and a tab in turn, and returns its first result.
pub fn first_that_reads<T>(read: impl FnMut(u8) -> Option<T>) -> Option<T> {
    [b',', b';', b'\t'].into_iter().find_map(read)
}

/// Returns the separator that the first line of `text` uses most, outside quotes. In a tie, a comma wins over a
/// tab, and a tab over a semicolon. Returns `None` if the line has a single column.
pub fn most_used_in_header(text: &[u8]) -> Option<u8> {
    let header = text.trim_ascii_start().split(|byte| matches!(byte, b'\n' | b'\r')).next()?;
    let mut best = None;
    let mut most_uses = 0;
    for separator in [b',', b'\t', b';'] {
        // Every second piece between quotation marks lies outside them.
        let unquoted = header.split(|&byte| byte == b'"').step_by(2).flatten();
        let uses = unquoted.filter(|&&byte| byte == separator).count();
        if uses > most_uses {
            best = Some(separator);
            most_uses = uses;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn among_numbers_a_comma_separates_only_if_nothing_else_does() {
        assert_eq!(Separator::of_numbers(b"1, 2"), Separator::Byte(b','));
        assert_eq!(Separator::of_numbers(b"1,5;2,5"), Separator::Byte(b';'));
        assert_eq!(Separator::of_numbers(b"1,5 2,5"), Separator::Blanks);
        assert_eq!(Separator::of_numbers(b"1|2\t3"), Separator::Byte(b'\t'));
    }

    #[test]
    fn a_header_is_counted_outside_quotes_and_ties_have_a_fixed_winner() {
        assert_eq!(most_used_in_header(b"\n\"a,b,c\";d\n1,2,3,4"), Some(b';'));
        assert_eq!(most_used_in_header(b"a;b\tc,d"), Some(b','));
        assert_eq!(most_used_in_header(b"a;b\tc"), Some(b'\t'));
        assert_eq!(most_used_in_header(b"a|b\n1,2"), None);
    }
}
