//! What a file holds, in one form for all formats, with its packaging set apart.

use std::collections::BTreeMap;

use ledger_schema::Digest;

use super::{
    blob::{Blob, LazyBlob},
    numbers::Number,
    tensor::Tensor,
};

/// How deep values may nest, in JSON, a pickle or a graph.
pub const DEEPEST_VALUE: usize = 128;

pub struct Document {
    pub format: &'static str,
    pub body: Body,
    pub packaging: Packaging,
    /// Why it is not read as the format that it seems to have.
    pub doubt: Option<String>,
}

impl Document {
    pub fn new(format: &'static str, body: Body, packaging: Packaging) -> Self {
        Self { format, body, packaging, doubt: None }
    }
}

/// Those with a blob are read as a stream, as often as is needed.
pub enum Body {
    /// A folder or an archive, by path.
    Members(BTreeMap<String, Node>),
    Tensors(Node),
    Graph(Node),
    Json(Node),
    JsonLines(Blob),
    Table(Blob),
    Text(Blob),
    Bytes(Blob),
}

#[derive(Clone)]
pub enum Node {
    Map(BTreeMap<String, Node>),
    List(Vec<Node>),
    /// A value that is equal or not, spelled so that unlike values differ.
    Atom(String),
    Number(Number),
    Tensor(Box<Tensor>),
    File(Box<Member>),
}

impl Node {
    pub fn text(text: &str) -> Self {
        Self::Atom(serde_json::Value::from(text).to_string())
    }

    /// Long ones stand by their digest.
    pub fn bytes(bytes: &[u8]) -> Self {
        Self::Atom(match bytes.len() {
            ..=64 => format!("b\"{}\"", bytes.escape_ascii()),
            length => format!("{length} bytes with the SHA-256 {}", Digest::of(bytes)),
        })
    }

    /// A few words for a report.
    pub fn brief(&self) -> String {
        match self {
            Self::Map(fields) => crate::base::text::count(fields.len(), "field"),
            Self::List(items) if is_repeat(items) => format!("{} values under one name", items.len() - 1),
            Self::List(items) => format!("a list of {}", items.len()),
            Self::Atom(text) => text.clone(),
            Self::Number(number) => number.to_string(),
            Self::Tensor(tensor) => tensor.to_string(),
            Self::File(member) if member.executable => "an executable file".to_owned(),
            Self::File(_) => "a file".to_owned(),
        }
    }
}

const REPEAT: &str = "given more than once";

fn is_repeat(items: &[Node]) -> bool {
    matches!(items.first(), Some(Node::Atom(first)) if first == REPEAT)
}

/// Adds a field. A name that comes twice gets a list of its values, behind a mark that no file can spell.
pub fn insert(fields: &mut BTreeMap<String, Node>, name: String, node: Node) {
    let node = match fields.remove(&name) {
        None => node,
        Some(Node::List(mut all)) if is_repeat(&all) => {
            all.push(node);
            Node::List(all)
        }
        Some(earlier) => Node::List(vec![Node::Atom(REPEAT.to_owned()), earlier, node]),
    };
    fields.insert(name, node);
}

/// A file in a folder or an archive.
#[derive(Clone)]
pub struct Member {
    pub source: LazyBlob,
    pub executable: bool,
    /// Where it is known without reading.
    pub digest: Option<Digest>,
    /// For the weights of a model beside it: the tensors that the model says it holds.
    pub tensors: Option<BTreeMap<String, Node>>,
}

impl Member {
    pub fn new(source: LazyBlob) -> Self {
        Self { source, executable: false, digest: None, tensors: None }
    }
}

impl From<Member> for Node {
    fn from(member: Member) -> Self {
        Self::File(member.into())
    }
}

/// What may differ between files with the same content. It is reported, and never decides a verdict.
#[derive(Default)]
pub struct Packaging {
    /// By field, and then by the member that has it. The file itself has the empty name.
    pub fields: BTreeMap<&'static str, BTreeMap<String, String>>,
    /// The members or tensors, as they lie in the file.
    pub order: Vec<String>,
}

impl Packaging {
    pub fn note(&mut self, field: &'static str, subject: &str, value: impl ToString) {
        self.fields.entry(field).or_default().insert(subject.to_owned(), value.to_string());
    }
}
