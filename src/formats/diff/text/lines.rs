//! Reads the lines of a text, in any encoding and with any line endings.

use std::io::{self, BufRead, BufReader};

use crate::{
    base::os::files,
    formats::{blob::Blob, diff::changes::Bag},
};

/// A longer line counts as several, so that memory stays bounded.
const LONGEST_LINE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum LineEnding {
    None,
    Lf,
    CrLf,
    Cr,
}

impl LineEnding {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Lf => "LF",
            Self::CrLf => "CRLF",
            Self::Cr => "CR",
        }
    }
}

#[derive(Clone, Copy)]
pub struct TextLine<'a> {
    pub text: &'a [u8],
    pub ending: LineEnding,
}

pub struct TextLines<R> {
    reader: R,
    line: Vec<u8>,
    /// All lines that have been read so far.
    pub bag: Bag,
}

pub fn of(blob: &Blob) -> TextLines<impl BufRead + use<>> {
    TextLines { reader: BufReader::new(files::decoded(blob.reader())), line: Vec::new(), bag: Bag::default() }
}

impl<R: BufRead> TextLines<R> {
    pub fn next_line(&mut self) -> io::Result<Option<TextLine<'_>>> {
        let ending = self.fill_line()?;
        if self.line.is_empty() && ending == LineEnding::None {
            return Ok(None);
        }
        self.bag.add(&self.line);
        Ok(Some(TextLine { text: &self.line, ending }))
    }

    /// Puts the next line's text into `self.line`, and returns how it ends.
    fn fill_line(&mut self) -> io::Result<LineEnding> {
        self.line.clear();
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() || self.line.len() >= LONGEST_LINE_BYTES {
                return Ok(LineEnding::None);
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', buffer) else {
                self.line.extend_from_slice(buffer);
                let used = buffer.len();
                self.reader.consume(used);
                continue;
            };
            self.line.extend_from_slice(&buffer[..end]);
            let is_lf = buffer[end] == b'\n';
            self.reader.consume(end + 1);
            if is_lf {
                return Ok(LineEnding::Lf);
            }
            if !self.reader.fill_buf()?.starts_with(b"\n") {
                return Ok(LineEnding::Cr);
            }
            self.reader.consume(1);
            return Ok(LineEnding::CrLf);
        }
    }
}

/// Loads the text of every line. It is meant for small files.
pub fn load(blob: &Blob) -> io::Result<Vec<Vec<u8>>> {
    let mut lines = of(blob);
    let mut all = Vec::new();
    while let Some(line) = lines.next_line()? {
        all.push(line.text.to_vec());
    }
    Ok(all)
}

/// Whether two texts are the same but for their encoding and how their lines end.
pub fn are_same(a: &Blob, b: &Blob) -> io::Result<bool> {
    let mut left = of(a);
    let mut right = of(b);
    loop {
        match (left.next_line()?, right.next_line()?) {
            (None, None) => return Ok(true),
            (Some(a), Some(b)) if a.text == b.text => {}
            _ => return Ok(false),
        }
    }
}

/// Names the encoding of a text, as far as its byte-order mark tells.
pub fn encoding(blob: &Blob) -> io::Result<&'static str> {
    Ok(match blob.head(3)?[..] {
        [0xef, 0xbb, 0xbf] => "UTF-8 with a byte-order mark",
        [0xff, 0xfe, ..] => "UTF-16",
        [0xfe, 0xff, ..] => "big-endian UTF-16",
        _ => "no byte-order mark",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_has_its_own_ending() {
        let mut lines = of(&Blob::of("a\r\n\rb\nc"));
        let mut found = Vec::new();
        while let Some(line) = lines.next_line().unwrap() {
            found.push(format!("{}:{}", line.text.escape_ascii(), line.ending.name()));
        }
        assert_eq!(found, ["a:CRLF", ":CR", "b:LF", "c:none"]);
    }
}
