//! Opens JSON and JSON Lines, with the `NaN` and `Infinity` that Python writes.
//!
//! `jiter` does the parsing. The tree is built here, because `jiter`'s own has no limit on its size, and cannot
//! keep apart the numbers that overflow its types.

use std::io::{BufRead as _, BufReader, Read};

use jiter::{Jiter, Peek};

use super::reports::notebook;
use crate::{
    base::os::files,
    formats::{
        blob::Blob,
        diff::{
            Terms,
            document::{
                self, ContentBody, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE, TreeRoom,
            },
            numbers::ParsedNumber,
            packaging::Packaging,
            pointer::set_aside_all,
            version::V2,
        },
        fault::{Malformed, ReadFault, ReadResult, ensure},
    },
};

/// The text of one value is held in memory whole, so it may be no longer than this.
const LONGEST_TEXT_BYTES: u64 = 32 << 20;

pub fn may_start(head: &[u8]) -> bool {
    // The bytes of byte-order marks, and the zeros of UTF-16, are skipped like blanks.
    let is_skipped =
        |byte: u8| byte.is_ascii_whitespace() || matches!(byte, 0 | 0xbb | 0xbf | 0xef | 0xfe | 0xff);
    matches!(head.iter().find(|&&byte| !is_skipped(byte)), Some(b'{' | b'['))
}

/// Opens a file as one JSON value, or else as JSON Lines.
pub fn open(blob: &Blob, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    let cause = match open_single(blob, terms) {
        Err(ReadFault::Malformed(cause)) => cause,
        opened => return opened,
    };
    match open_lines(blob, terms) {
        // If it is neither, the user should hear why it is not JSON.
        Err(ReadFault::Malformed(_)) => Err(cause.into()),
        opened => opened,
    }
}

fn open_single(blob: &Blob, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    let mut root = tree(blob)?;
    let mut format = "JSON";
    if terms.version >= V2 && notebook::is_notebook(&root) {
        notebook::keep_content(&mut root, blob)?;
        format = "notebook";
    }
    Ok(ContentDocument::of_values(format, root, terms, Packaging::default()))
}

/// Reads the one JSON value that must be all of `blob`.
pub fn tree(blob: &Blob) -> ReadResult<ContentNode> {
    ensure(blob.len() <= LONGEST_TEXT_BYTES, Malformed::LongJson)?;
    let mut text = Vec::new();
    files::decoded(blob.reader()).read_to_end(&mut text)?;
    parse_tree(&text)
}

pub fn parse_tree(text: &[u8]) -> ReadResult<ContentNode> {
    let mut builder =
        JsonTreeBuilder { parser: Jiter::new(text).with_allow_inf_nan(), room: TreeRoom::default() };
    let first = builder.parser.peek()?;
    let root = builder.value(first, 0)?;
    builder.parser.finish()?;
    Ok(root)
}

/// The values of a file that is read one value at a time.
pub trait ValueStream {
    fn next_value(&mut self) -> ReadResult<Option<JsonContent>>;
}

pub fn open_lines(blob: &Blob, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    // Every line is parsed once here, so that a file with a bad line can still be opened as text.
    let mut lines = JsonLines::of(blob, Terms { volatile: &[], ..terms });
    while lines.next_value()?.is_some() {}
    Ok(ContentDocument::new("JSON Lines", ContentBody::JsonLines(blob.clone()), Packaging::default()))
}

/// Reads the values of a JSON Lines file one at a time.
pub struct JsonLines<'a> {
    reader: BufReader<Box<dyn Read>>,
    line: Vec<u8>,
    terms: Terms<'a>,
}

impl<'a> JsonLines<'a> {
    pub fn of(blob: &Blob, terms: Terms<'a>) -> Self {
        let text: Box<dyn Read> = Box::new(files::decoded(blob.reader()));
        Self { reader: BufReader::new(text), line: Vec::new(), terms }
    }
}

impl ValueStream for JsonLines<'_> {
    /// Returns the value of the next line that is not blank.
    fn next_value(&mut self) -> ReadResult<Option<JsonContent>> {
        loop {
            self.line.clear();
            let read = self.reader.by_ref().take(LONGEST_TEXT_BYTES).read_until(b'\n', &mut self.line)?;
            if read == 0 {
                return Ok(None);
            }
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some(JsonContent::parse(&self.line, self.terms)?));
            }
        }
    }
}

/// One JSON value, with its volatile parts taken out.
pub struct JsonContent {
    pub root: ContentNode,
    pub volatile_values: Packaging,
}

impl JsonContent {
    fn parse(text: &[u8], terms: Terms<'_>) -> ReadResult<Self> {
        let mut root = parse_tree(text)?;
        let mut volatile_values = Packaging::default();
        set_aside_all(&mut root, terms, &mut volatile_values);
        Ok(Self { root, volatile_values })
    }
}

struct JsonTreeBuilder<'a> {
    parser: Jiter<'a>,
    room: TreeRoom,
}

impl JsonTreeBuilder<'_> {
    /// Reads the value whose start the parser has seen as `peek`.
    fn value(&mut self, peek: Peek, depth: usize) -> ReadResult<ContentNode> {
        ensure(depth <= DEEPEST_VALUE, Malformed::TooDeep)?;
        if peek == Peek::Object {
            self.room.spend_on_map()?;
        } else {
            self.room.spend_on_value()?;
        }
        match peek {
            Peek::Null => {
                self.parser.known_null()?;
                Ok(ContentNode::Atom("null".to_owned()))
            }
            Peek::True | Peek::False => Ok(ContentNode::Atom(self.parser.known_bool(peek)?.to_string())),
            Peek::String => Ok(ContentNode::text(self.parser.known_str()?)),
            Peek::Array => self.array(depth),
            Peek::Object => self.object(depth),
            _ => self.number(peek),
        }
    }

    fn array(&mut self, depth: usize) -> ReadResult<ContentNode> {
        let mut items = Vec::new();
        let mut next = self.parser.known_array()?;
        while let Some(peek) = next {
            items.push(self.value(peek, depth + 1)?);
            next = self.parser.array_step()?;
        }
        Ok(ContentNode::List(items))
    }

    fn object(&mut self, depth: usize) -> ReadResult<ContentNode> {
        let mut fields = ContentFields::new();
        let mut next = self.parser.known_object()?.map(str::to_owned);
        while let Some(key) = next {
            let peek = self.parser.peek()?;
            document::insert(&mut fields, key, self.value(peek, depth + 1)?);
            next = self.parser.next_key()?.map(str::to_owned);
        }
        Ok(ContentNode::Map(fields))
    }

    fn number(&mut self, peek: Peek) -> ReadResult<ContentNode> {
        let digits = self.parser.known_number_bytes(peek)?;
        match ParsedNumber::parse(digits) {
            Some(number) => Ok(ContentNode::Number(number)),
            // A number that is too large to hold is compared as it is written.
            None => Ok(ContentNode::Atom(digits.escape_ascii().to_string())),
        }
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Contract;

    use super::*;
    use crate::formats::diff::digest;

    fn content(text: &str, volatile: &[&str]) -> String {
        let volatile: Vec<_> = volatile.iter().map(ToString::to_string).collect();
        let terms = Terms { volatile: &volatile, ..Terms::new(Contract::Content) };
        digest::of_value(&JsonContent::parse(text.as_bytes(), terms).unwrap().root).unwrap().to_string()
    }

    #[test]
    fn volatile_values_leave_a_map_but_keep_their_place_in_a_list() {
        assert_eq!(content(r#"[{"a/t": 1, "b": 2}]"#, &["/*/a~1t"]), content(r#"[{"b": 2}]"#, &[]));
        assert_eq!(content("[1, 2]", &["/0"]), content("[9, 2]", &["/0"]));
        assert_ne!(content("[1, 2]", &["/0"]), content("[2]", &[]));
    }

    #[test]
    fn overflowing_numbers_and_repeated_keys_are_not_merged() {
        assert_ne!(content("[1e400]", &[]), content("[Infinity]", &[]));
        assert_ne!(content(r#"{"a": 1, "a": 2}"#, &[]), content(r#"{"a": 2}"#, &[]));
    }

    #[test]
    fn endless_nesting_is_refused() {
        let parsed = JsonContent::parse(&[b'['; 1000], Terms::new(Contract::Content));
        assert!(matches!(parsed, Err(ReadFault::Malformed(Malformed::TooDeep))));
    }
}
