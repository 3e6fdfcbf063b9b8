//! The content digest: the SHA-256 of a document's body.
//!
//! Invariant: it is signed into ledgers, so within one [version](super::version) it never changes. That covers which
//! formats are opened, what counts as packaging, and every spelling that is hashed.
//!
//! Checked by `content_digests_never_change`.

use ledger_schema::{Digest, Hasher, body::Contract};

use super::{
    MemberPatterns, Terms,
    document::{ContentBody, ContentDocument, ContentFields, ContentNode, MemberFile},
    readers::{
        self,
        csv::{CsvRows, CsvTable},
        json::{JsonLines, ValueStream},
        reports::events::EventReader,
    },
    tensor::TensorView,
    typed::TypedTable,
};
use crate::formats::fault::ReadResult;

/// The byte that starts each part of the encoding.
mod tag {
    // One of these starts a document.
    pub const MEMBERS: u8 = b'A';
    pub const TENSORS: u8 = b'T';
    pub const GRAPH: u8 = b'G';
    pub const JSON: u8 = b'J';
    pub const JSON_LINES: u8 = b'L';
    pub const EVENTS: u8 = b'E';
    pub const TABLE: u8 = b'C';
    pub const BYTES: u8 = b'B';

    // One of these starts each value in a document.
    pub const MAP: u8 = b'm';
    pub const KEY: u8 = b'k';
    pub const LIST: u8 = b'l';
    pub const ATOM: u8 = b'a';
    pub const LINE: u8 = b'p';
    pub const TYPED_TABLE: u8 = b'c';
    pub const NUMBER: u8 = b'n';
    pub const TENSOR: u8 = b't';
    pub const FILE: u8 = b'f';
    pub const EXECUTABLE_FILE: u8 = b'x';
}

pub fn of(document: &ContentDocument, terms: Terms<'_>) -> ReadResult<Digest> {
    let mut encoder = ContentEncoder { hasher: Hasher::default(), terms };
    encoder.body(&document.body)?;
    Ok(encoder.hasher.finish())
}

/// Returns the digest of a value that must be known by a name, and has none.
pub fn of_value(node: &ContentNode) -> ReadResult<Digest> {
    let mut encoder = ContentEncoder { hasher: Hasher::default(), terms: Terms::new(Contract::Content) };
    encoder.node(node, "")?;
    Ok(encoder.hasher.finish())
}

/// Hashes each value as a tag and then parts of known length, so that no two values give the same bytes.
struct ContentEncoder<'a> {
    hasher: Hasher,
    terms: Terms<'a>,
}

impl ContentEncoder<'_> {
    /// Starts a value that has `count` parts.
    fn start(&mut self, tag: u8, count: usize) {
        self.hasher.update(&[tag]);
        self.hasher.update(&(count as u64).to_be_bytes());
    }

    fn bytes(&mut self, tag: u8, bytes: &[u8]) {
        self.start(tag, bytes.len());
        self.hasher.update(bytes);
    }

    fn body(&mut self, body: &ContentBody) -> ReadResult<()> {
        match body {
            ContentBody::Members(members) => {
                self.start(tag::MEMBERS, 0);
                self.members(members)
            }
            ContentBody::Tensors(root) => self.tree(tag::TENSORS, root),
            ContentBody::Graph(root) => self.tree(tag::GRAPH, root),
            ContentBody::Json(root) => self.tree(tag::JSON, root),
            ContentBody::JsonLines(blob) => self.stream(tag::JSON_LINES, JsonLines::of(blob, self.terms)),
            ContentBody::Events(blob) => self.stream(tag::EVENTS, EventReader::of(blob, self.terms)),
            ContentBody::Table(table) => self.table(table),
            ContentBody::Text(blob) | ContentBody::Bytes(blob) => {
                self.bytes(tag::BYTES, blob.digest()?.as_bytes());
                Ok(())
            }
        }
    }

    fn members(&mut self, members: &ContentFields) -> ReadResult<()> {
        let outer = self.terms;
        let patterns = MemberPatterns::of(outer);
        self.start(tag::MAP, members.keys().filter(|name| patterns.terms_of(name).is_some()).count());
        for (name, node) in members {
            let Some(terms) = patterns.terms_of(name) else { continue };
            self.terms = terms;
            self.bytes(tag::KEY, name.as_bytes());
            self.node(node, name)?;
        }
        self.terms = outer;
        Ok(())
    }

    fn tree(&mut self, tag: u8, root: &ContentNode) -> ReadResult<()> {
        self.start(tag, 0);
        self.node(root, "")
    }

    fn stream(&mut self, tag: u8, mut values: impl ValueStream) -> ReadResult<()> {
        self.start(tag, 0);
        while let Some(value) = values.next_value()? {
            self.node(&value.root, "")?;
        }
        Ok(())
    }

    fn typed_table(&mut self, table: &TypedTable) -> ReadResult<()> {
        let (rows, digests) = table.column_digests(self.terms)?;
        self.start(tag::TYPED_TABLE, table.columns.len());
        self.hasher.update(&table.first_row.to_be_bytes());
        self.hasher.update(&rows.to_be_bytes());
        for (column, digest) in table.columns.iter().zip(digests) {
            self.bytes(tag::KEY, column.name.as_bytes());
            self.bytes(tag::ATOM, column.type_name.as_bytes());
            self.hasher.update(digest.as_bytes());
        }
        Ok(())
    }

    fn table(&mut self, table: &CsvTable) -> ReadResult<()> {
        let mut rows = CsvRows::of(table, self.terms);
        self.start(tag::TABLE, 0);
        while rows.advance()? {
            self.start(tag::LIST, rows.row.len());
            for cell in &rows.row {
                self.bytes(tag::ATOM, cell);
            }
        }
        Ok(())
    }

    fn fields(&mut self, fields: &ContentFields) -> ReadResult<()> {
        self.start(tag::MAP, fields.len());
        for (name, node) in fields {
            self.bytes(tag::KEY, name.as_bytes());
            self.node(node, name)?;
        }
        Ok(())
    }

    /// Hashes a value. If it is a file, `name` helps to tell its format.
    fn node(&mut self, node: &ContentNode, name: &str) -> ReadResult<()> {
        match node {
            ContentNode::Map(fields) => self.fields(fields)?,
            ContentNode::List(items) => {
                self.start(tag::LIST, items.len());
                for item in items {
                    self.node(item, "")?;
                }
            }
            ContentNode::Atom(text) => self.bytes(tag::ATOM, text.as_bytes()),
            ContentNode::Number(number) => self.bytes(tag::NUMBER, number.canonical().as_bytes()),
            ContentNode::Line(text) => self.bytes(tag::LINE, text.as_bytes()),
            ContentNode::Table(table) => self.typed_table(table)?,
            ContentNode::Tensor(tensor) => self.tensor(tensor)?,
            ContentNode::File(member) => self.file(member, name)?,
        }
        Ok(())
    }

    fn tensor(&mut self, tensor: &TensorView) -> ReadResult<()> {
        self.bytes(tag::TENSOR, tensor.signature().as_bytes());
        let mut elements = Hasher::default();
        tensor.read(|block| elements.update(block))?;
        self.hasher.update(elements.finish().as_bytes());
        Ok(())
    }

    fn file(&mut self, member: &MemberFile, name: &str) -> ReadResult<()> {
        let document = readers::open_member(member, &member.source.open()?, name, self.terms)?;
        let tag = if member.executable { tag::EXECUTABLE_FILE } else { tag::FILE };
        self.bytes(tag, of(&document, self.terms)?.as_bytes());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;
    use crate::formats::diff::{Side, content_digest, version::V1};

    fn digest(name: &str, text: &str) -> String {
        content_digest(&Side::of(text.into()), name, Terms::new(Contract::Content)).unwrap().to_string()
    }

    #[test]
    fn packaging_leaves_a_digest_as_it_is_and_content_does_not() {
        assert_eq!(digest("a.csv", "a,b\n1,2\n"), digest("a.csv", "\"a\";b\r\n1;2"));
        assert_ne!(digest("a.csv", "a,b\n12,3\n"), digest("a.csv", "a,b\n1,23\n"));
        assert_eq!(digest("a", r#"{"a": 1.0, "b": NaN}"#), digest("a", r#"{"b":NaN,"a":1}"#));
        assert_ne!(digest("a", "[1]"), digest("a", r#"["1"]"#));
    }

    /// The first release made these digests. Those of the newest version are checked through the command.
    #[test]
    fn the_digests_of_version_1_never_change() {
        let frozen = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen");
        let volatile = ["/*/at".to_owned()];
        let terms = Terms { volatile: &volatile, version: V1, ..Terms::new(Contract::Content) };
        for line in fs::read_to_string(frozen.join("content.txt")).unwrap().lines() {
            let (expected, name) = line.split_once(' ').unwrap();
            let side = Side::at(&frozen.join("content").join(name), None);
            assert_eq!(content_digest(&side, name, terms).unwrap().to_string(), expected, "{name}");
        }
    }

    #[test]
    fn every_frozen_file_is_read_in_its_own_format() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen/content");
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let side = Side::named(&path);
            let document = side
                .open(&side)
                .unwrap()
                .take_document(path.to_str().unwrap(), Terms::new(Contract::Content))
                .unwrap();
            assert!(document.doubt.is_none() && document.format != "bytes", "{}", path.display());
        }
    }
}
