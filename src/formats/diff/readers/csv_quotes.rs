//! Checks that the quotes of a table are as RFC 4180 has them.
//!
//! The csv crate drops a quote at the start of a cell even if text follows the quote that closes it. It would read
//! `"no" means no` as `no means no`, and so hide a change.

use std::io::BufRead;

use crate::formats::fault::ReadResult;

#[derive(Clone, Copy, PartialEq)]
enum QuoteState {
    CellStart,
    Unquoted,
    Quoted,
    /// A quote was seen inside a quoted cell. It closes the cell, unless another follows.
    AfterQuote,
}

/// Says whether every cell that starts with a quote also ends with one.
pub fn are_sound(mut text: impl BufRead, separator: u8) -> ReadResult<bool> {
    use QuoteState::{AfterQuote, CellStart, Quoted, Unquoted};

    let mut state = CellStart;
    loop {
        let mut bytes = text.fill_buf()?;
        let length = bytes.len();
        if length == 0 {
            return Ok(state != Quoted);
        }
        // Most tables have no quotes, and then only the last byte decides the state.
        if state != AfterQuote && memchr::memchr(b'"', bytes).is_none() {
            bytes = &bytes[length - 1..];
        }
        for &byte in bytes {
            let ends_cell = byte == separator || byte == b'\n' || byte == b'\r';
            state = match state {
                Quoted if byte == b'"' => AfterQuote,
                Quoted => Quoted,
                CellStart | AfterQuote if byte == b'"' => Quoted,
                _ if ends_cell => CellStart,
                AfterQuote => return Ok(false),
                CellStart | Unquoted => Unquoted,
            };
        }
        text.consume(length);
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn a_quoted_cell_must_end_with_its_quote_wherever_the_reads_are_cut() {
        for (text, is_sound) in [
            ("a,\"b,\"\"c\"\"\n\"\r\n\"\",5\" disk", true),
            ("a,\"no\" means no", false),
            ("a,\"b\" ,c", false),
            ("a,\"open\n", false),
        ] {
            for capacity in 1..text.len() {
                let reader = BufReader::with_capacity(capacity, text.as_bytes());
                assert_eq!(are_sound(reader, b',').unwrap(), is_sound, "{text} by {capacity}");
            }
        }
    }
}
