//! JSON and JSON Lines, with the `NaN` and `Infinity` that Python writes.

use std::{
    collections::BTreeMap,
    io::{BufRead as _, BufReader, Read as _},
};

use jiter::{Jiter, JiterError, Peek};

use crate::{
    base::os::files,
    formats::diff::{
        blob::Blob,
        document,
        document::{Body, DEEPEST_VALUE, Document, Node, Packaging},
        fault::{Fault, OrMalformed as _, Reading, ensure},
        numbers::Number,
    },
};

/// One value is held in memory whole.
const LONGEST_BYTES: u64 = 32 << 20;
/// What its tree may take there, at about these costs.
const LARGEST_TREE_BYTES: usize = 256 << 20;
const VALUE_BYTES: usize = 64;
const OBJECT_BYTES: usize = 640;

pub fn may_start(head: &[u8]) -> bool {
    let is_blank =
        |byte: &&u8| byte.is_ascii_whitespace() || matches!(byte, 0 | 0xbb | 0xbf | 0xef | 0xfe | 0xff);
    matches!(head.iter().find(|byte| !is_blank(byte)), Some(b'{' | b'['))
}

pub fn open(blob: &Blob, volatile: &[String]) -> Reading<Document> {
    let mut packaging = Packaging::default();
    let mut whole = || {
        ensure(blob.len() <= LONGEST_BYTES, "it is longer than 32 MiB")?;
        let mut text = Vec::new();
        files::decoded(blob.reader()).read_to_end(&mut text)?;
        parse(&text, volatile, &mut packaging)
    };
    match whole() {
        Err(Fault::Malformed(cause)) => match open_lines(blob) {
            Err(Fault::Malformed(_)) => Err(Fault::Malformed(cause)),
            opened => opened,
        },
        root => Ok(Document::new("JSON", Body::Json(root?), packaging)),
    }
}

pub fn open_lines(blob: &Blob) -> Reading<Document> {
    lines(blob, &[]).try_for_each(|line| line.map(drop))?;
    Ok(Document::new("JSON Lines", Body::JsonLines(blob.clone()), Packaging::default()))
}

/// The value of each line that is not blank.
pub fn lines<'a>(
    blob: &Blob,
    volatile: &'a [String],
) -> impl Iterator<Item = Reading<(Node, Packaging)>> + use<'a> {
    let (mut reader, mut line) = (BufReader::new(files::decoded(blob.reader())), Vec::new());
    let mut next = move || loop {
        line.clear();
        if reader.by_ref().take(LONGEST_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if !line.trim_ascii().is_empty() {
            let mut packaging = Packaging::default();
            return Ok(Some((parse(&line, volatile, &mut packaging)?, packaging)));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

fn parse(text: &[u8], volatile: &[String], packaging: &mut Packaging) -> Reading<Node> {
    let mut parser = Jiter::new(text).with_allow_inf_nan();
    let first = parser.peek()?;
    let mut root = value(&mut parser, first, 0, &mut { LARGEST_TREE_BYTES })?;
    parser.finish()?;
    for pointer in volatile {
        let steps: Vec<_> = pointer.split('/').skip(1).collect();
        set_aside(&mut root, &steps, "", packaging);
    }
    Ok(root)
}

fn value(parser: &mut Jiter<'_>, peek: Peek, depth: usize, room_bytes: &mut usize) -> Reading<Node> {
    ensure(depth <= DEEPEST_VALUE, "it is nested too deep")?;
    let cost = if peek == Peek::Object { OBJECT_BYTES } else { VALUE_BYTES };
    *room_bytes = room_bytes.checked_sub(cost).or_malformed("it has too many values")?;
    Ok(match peek {
        Peek::Null => parser.known_null().map(|()| Node::Atom("null".to_owned()))?,
        Peek::True | Peek::False => Node::Atom(parser.known_bool(peek)?.to_string()),
        Peek::String => Node::text(parser.known_str()?),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), parser.known_array()?);
            while let Some(peek) = next {
                items.push(value(parser, peek, depth + 1, room_bytes)?);
                next = parser.array_step()?;
            }
            Node::List(items)
        }
        Peek::Object => {
            let (mut fields, mut next) = (BTreeMap::new(), parser.known_object()?.map(str::to_owned));
            while let Some(key) = next {
                let peek = parser.peek()?;
                document::insert(&mut fields, key, value(parser, peek, depth + 1, room_bytes)?);
                next = parser.next_key()?.map(str::to_owned);
            }
            Node::Map(fields)
        }
        _ => {
            let digits = parser.known_number_bytes(peek)?;
            Number::parse(digits).map_or_else(|| Node::Atom(digits.escape_ascii().to_string()), Node::Number)
        }
    })
}

/// A key as a step of a pointer (RFC 6901).
pub fn step(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

/// Moves what a pointer leads to from the content to the packaging. A list keeps its length.
fn set_aside(node: &mut Node, steps: &[&str], above: &str, packaging: &mut Packaging) {
    let Some((&wanted, deeper)) = steps.split_first() else { return };
    let mut takes = |key: &str, child: &mut Node| {
        if wanted != "*" && wanted != step(key) {
            return false;
        }
        let pointer = format!("{above}/{}", step(key));
        set_aside(child, deeper, &pointer, packaging);
        deeper.is_empty().then(|| packaging.note("volatile value", &pointer, child.brief())).is_some()
    };
    match node {
        Node::Map(fields) => fields.retain(|key, child| !takes(key, child)),
        Node::List(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                if takes(&index.to_string(), item) {
                    *item = Node::Atom("volatile".to_owned());
                }
            }
        }
        _ => {}
    }
}

impl From<JiterError> for Fault {
    fn from(error: JiterError) -> Self {
        Self::malformed(format_args!("it has an error: {error}"))
    }
}
