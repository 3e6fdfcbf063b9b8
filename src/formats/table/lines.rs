//! Splits a table into lines at LF, CRLF or a lone CR.

use std::io::BufRead;

use super::NumberTableError;

/// This is far above real rows, and it bounds the memory that a file with no line endings can take.
const LONGEST_LINE_BYTES: usize = 64 << 20;

pub struct TableLines<R> {
    reader: R,
    /// The last line ended with a CR, so an LF that comes next belongs to that line.
    is_after_cr: bool,
}

impl<R: BufRead> TableLines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, is_after_cr: false }
    }

    /// Puts the next line, without its ending, into `line`. Returns false if there is none.
    pub fn read_into(&mut self, line: &mut Vec<u8>) -> Result<bool, NumberTableError> {
        line.clear();
        loop {
            let buffer = self.reader.fill_buf().map_err(|cause| NumberTableError::Unreadable { cause })?;
            if buffer.is_empty() {
                return Ok(!line.is_empty());
            }
            let was_after_cr = std::mem::take(&mut self.is_after_cr);
            if was_after_cr && buffer[0] == b'\n' {
                self.reader.consume(1);
                continue;
            }
            let ending = memchr::memchr2(b'\n', b'\r', buffer);
            let used = if let Some(end) = ending {
                line.extend_from_slice(&buffer[..end]);
                self.is_after_cr = buffer[end] == b'\r';
                end + 1
            } else {
                line.extend_from_slice(buffer);
                buffer.len()
            };
            self.reader.consume(used);
            if line.len() > LONGEST_LINE_BYTES {
                return Err(NumberTableError::LongLine);
            }
            if ending.is_some() {
                return Ok(true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn a_crlf_that_is_split_between_two_reads_ends_one_line() {
        let mut lines = TableLines::new(BufReader::with_capacity(1, &b"ab\r\n\rc"[..]));
        let mut line = Vec::new();
        let mut found = Vec::new();
        while lines.read_into(&mut line).unwrap() {
            found.push(String::from_utf8(line.clone()).unwrap());
        }
        assert_eq!(found, ["ab", "", "c"]);
    }
}
