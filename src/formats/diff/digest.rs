//! The content digest: the SHA-256 of a document's body.
//!
//! Invariant: it is signed into ledgers, so it never changes. That covers which formats are opened, what
//! counts as packaging, and every spelling that is hashed. A release that reads more needs a new field.
//!
//! Checked by `content_digests_never_change`.

use std::collections::BTreeMap;

use ledger_schema::{Digest, Hasher};

use super::{
    document::{Body, Document, Node},
    fault::Reading,
    formats::{self, json},
    table::Rows,
};

/// Each value is a tag and then parts of known length, so no two give the same bytes.
struct Encoder<'a> {
    hasher: Hasher,
    volatile: &'a [String],
}

pub fn of(document: &Document, volatile: &[String]) -> Reading<Digest> {
    let mut encoder = Encoder { hasher: Hasher::default(), volatile };
    encoder.body(&document.body).map(|()| encoder.hasher.finish())
}

/// For a value that must be known by a name, and has none.
pub fn of_value(node: &Node) -> Reading<Digest> {
    let mut encoder = Encoder { hasher: Hasher::default(), volatile: &[] };
    encoder.node(node, "").map(|()| encoder.hasher.finish())
}

impl Encoder<'_> {
    fn tag(&mut self, tag: u8, count: usize) -> &mut Self {
        self.hasher.update(&[tag]);
        self.hasher.update(&(count as u64).to_be_bytes());
        self
    }

    fn bytes(&mut self, tag: u8, bytes: &[u8]) {
        self.tag(tag, bytes.len()).hasher.update(bytes);
    }

    fn body(&mut self, body: &Body) -> Reading<()> {
        match body {
            Body::Members(members) => self.tag(b'A', 0).fields(members)?,
            Body::Tensors(root) => self.tag(b'T', 0).node(root, "")?,
            Body::Graph(root) => self.tag(b'G', 0).node(root, "")?,
            Body::Json(root) => self.tag(b'J', 0).node(root, "")?,
            Body::JsonLines(blob) => {
                self.tag(b'L', 0);
                json::lines(blob, self.volatile).try_for_each(|line| self.node(&line?.0, ""))?;
            }
            Body::Table(blob) => {
                let mut rows = Rows::of(blob)?;
                self.tag(b'C', 0);
                while rows.advance()? {
                    self.tag(b'l', rows.row.len());
                    rows.row.iter().for_each(|cell| self.bytes(b'a', cell));
                }
            }
            Body::Text(blob) | Body::Bytes(blob) => self.bytes(b'B', blob.digest()?.as_bytes()),
        }
        Ok(())
    }

    fn fields(&mut self, fields: &BTreeMap<String, Node>) -> Reading<()> {
        self.tag(b'm', fields.len());
        fields.iter().try_for_each(|(name, node)| {
            self.bytes(b'k', name.as_bytes());
            self.node(node, name)
        })
    }

    fn node(&mut self, node: &Node, name: &str) -> Reading<()> {
        match node {
            Node::Map(fields) => self.fields(fields)?,
            Node::List(items) => {
                self.tag(b'l', items.len());
                items.iter().try_for_each(|item| self.node(item, ""))?;
            }
            Node::Atom(text) => self.bytes(b'a', text.as_bytes()),
            Node::Number(number) => self.bytes(b'n', number.canonical().as_bytes()),
            Node::Tensor(tensor) => {
                self.bytes(b't', tensor.signature().as_bytes());
                let mut elements = Hasher::default();
                tensor.read(|block| elements.update(block))?;
                self.hasher.update(elements.finish().as_bytes());
            }
            Node::File(member) => {
                let document = formats::open_member(member, &member.source.open()?, name, self.volatile)?;
                self.bytes(
                    if member.executable { b'x' } else { b'f' },
                    of(&document, self.volatile)?.as_bytes(),
                );
            }
        }
        Ok(())
    }
}
