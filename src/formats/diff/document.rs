//! What a file holds, in one form for all formats, with its packaging set apart.

use std::collections::BTreeMap;

use ledger_schema::Digest;

use super::{
    Terms, lazy_blob::LazyBlob, numbers::ParsedNumber, packaging::Packaging, pointer, readers::csv::CsvTable,
    tensor::TensorView, typed::TypedTable,
};
use crate::{
    base::text::count,
    formats::{
        blob::Blob,
        fault::{Malformed, ReadResult, ensure},
    },
};

/// How deep values may nest, in JSON, a pickle or a graph.
pub const DEEPEST_VALUE: usize = 128;
/// Longer strings of bytes are spelled by their digest.
pub const LONGEST_SPELLED_BYTES: usize = 64;
/// This atom starts the list of the values that share one name. No file can spell it, as a string has quotes.
const REPEAT_MARK: &str = "given more than once";

pub struct ContentDocument {
    /// The name that reports give the format.
    pub format: &'static str,
    pub body: ContentBody,
    /// Whether JSON pointers find its values, so that those can be volatile.
    pub has_pointers: bool,
    pub packaging: Packaging,
    pub doubt: Option<FormatDoubt>,
}

impl ContentDocument {
    pub fn new(format: &'static str, body: ContentBody, packaging: Packaging) -> Self {
        let has_pointers =
            matches!(body, ContentBody::Json(_) | ContentBody::JsonLines(_) | ContentBody::Events(_));
        Self { format, body, has_pointers, packaging, doubt: None }
    }

    /// Makes the document of any format whose values are found by pointers, and takes the volatile ones out.
    pub fn of_values(
        format: &'static str,
        mut root: ContentNode,
        terms: Terms<'_>,
        mut packaging: Packaging,
    ) -> Self {
        pointer::set_aside_all(&mut root, terms, &mut packaging);
        Self::new(format, ContentBody::Json(root), packaging)
    }
}

/// Why a file is not read in the format that it seems to have.
pub struct FormatDoubt {
    pub seeming_format: &'static str,
    pub cause: Malformed,
}

impl FormatDoubt {
    /// Puts the doubt into a sentence in which the file is called `subject`.
    pub fn sentence(&self, subject: &str) -> String {
        format!("{subject} is not read as {}, because {}", self.seeming_format, self.cause)
    }
}

/// The content of a file. A body with a blob is read as a stream, as often as is needed.
pub enum ContentBody {
    /// The members of a folder or an archive, by their paths.
    Members(ContentFields),
    Tensors(ContentNode),
    Graph(ContentNode),
    /// The values of JSON, or of any format that is read like it.
    Json(ContentNode),
    JsonLines(Blob),
    /// The events of TensorBoard.
    Events(Blob),
    Table(CsvTable),
    Text(Blob),
    Bytes(Blob),
}

pub type ContentFields = BTreeMap<String, ContentNode>;

/// A value in a document.
#[derive(Clone)]
pub enum ContentNode {
    Map(ContentFields),
    List(Vec<ContentNode>),
    /// A value that is equal or not, spelled so that unlike values differ.
    Atom(String),
    /// A piece of printed or drawn text, in which a tolerance may cover the numbers.
    Line(String),
    Number(ParsedNumber),
    Tensor(Box<TensorView>),
    Table(Box<TypedTable>),
    File(Box<MemberFile>),
}

impl ContentNode {
    /// Spells a string as JSON does.
    pub fn text(text: &str) -> Self {
        Self::Atom(serde_json::Value::from(text).to_string())
    }

    pub fn line(text: &str) -> Self {
        Self::Line(text.to_owned())
    }

    /// Takes a file that lies inside a value of the file `around` it, as a picture does in a notebook.
    pub fn embedded_file(bytes: &[u8], around: &Blob) -> ReadResult<Self> {
        let blob = around.entered()?.unpack(bytes)?;
        Ok(MemberFile::new(LazyBlob::Slice(blob), false).into())
    }

    /// Spells a string of bytes.
    pub fn bytes(bytes: &[u8]) -> Self {
        if bytes.len() > LONGEST_SPELLED_BYTES {
            return Self::long_bytes(bytes.len() as u64, Digest::of(bytes));
        }
        Self::Atom(format!("b\"{}\"", bytes.escape_ascii()))
    }

    /// Spells a long string of bytes by its length and digest.
    pub fn long_bytes(length: u64, digest: Digest) -> Self {
        Self::Atom(format!("{length} bytes with the SHA-256 {digest}"))
    }

    pub fn as_atom(&self) -> Option<&str> {
        match self {
            Self::Atom(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the string that [`text`](Self::text) has spelled.
    pub fn as_text(&self) -> Option<String> {
        serde_json::from_str(self.as_atom()?).ok()
    }

    /// Describes the value in a few words, for a report.
    pub fn brief(&self) -> String {
        match self {
            Self::Map(fields) => count(fields.len(), "field"),
            Self::List(items) if is_repeat(items) => format!("{} values under one name", items.len() - 1),
            Self::List(items) => format!("a list of {}", items.len()),
            Self::Atom(text) => text.clone(),
            Self::Line(text) => format!("{text:?}"),
            Self::Table(table) => table.brief(),
            Self::Number(number) => number.to_string(),
            Self::Tensor(tensor) => tensor.signature(),
            Self::File(member) if member.executable => "an executable file".to_owned(),
            Self::File(_) => "a file".to_owned(),
        }
    }
}

impl From<TensorView> for ContentNode {
    fn from(tensor: TensorView) -> Self {
        Self::Tensor(Box::new(tensor))
    }
}

impl From<TypedTable> for ContentNode {
    fn from(table: TypedTable) -> Self {
        Self::Table(Box::new(table))
    }
}

impl From<MemberFile> for ContentNode {
    fn from(member: MemberFile) -> Self {
        Self::File(Box::new(member))
    }
}

fn is_repeat(items: &[ContentNode]) -> bool {
    items.first().and_then(ContentNode::as_atom) == Some(REPEAT_MARK)
}

/// Adds a field. A name that comes twice gets a list of all its values, so that none goes unseen.
pub fn insert(fields: &mut ContentFields, name: String, node: ContentNode) {
    let node = match fields.remove(&name) {
        None => node,
        Some(ContentNode::List(mut all)) if is_repeat(&all) => {
            all.push(node);
            ContentNode::List(all)
        }
        Some(earlier) => ContentNode::List(vec![ContentNode::Atom(REPEAT_MARK.to_owned()), earlier, node]),
    };
    fields.insert(name, node);
}

/// Keeps count of the memory that the tree of one file is reckoned to take.
#[derive(Default)]
pub struct TreeRoom {
    pub used_bytes: usize,
}

impl TreeRoom {
    const LARGEST_TREE_BYTES: usize = 256 << 20;

    pub fn spend(&mut self, bytes: usize) -> ReadResult<()> {
        self.used_bytes = self.used_bytes.saturating_add(bytes);
        ensure(self.used_bytes <= Self::LARGEST_TREE_BYTES, Malformed::TooManyValues)
    }

    pub fn spend_on_value(&mut self) -> ReadResult<()> {
        self.spend(64)
    }

    pub fn spend_on_tensor(&mut self) -> ReadResult<()> {
        self.spend(256)
    }

    pub fn spend_on_map(&mut self) -> ReadResult<()> {
        self.spend(640)
    }
}

/// A file in a folder or an archive.
#[derive(Clone)]
pub struct MemberFile {
    pub source: LazyBlob,
    pub executable: bool,
    /// The digest of its bytes, if that is known without reading them.
    pub digest: Option<Digest>,
    /// The tensors that a model beside this file says that it holds, if it is that model's weights.
    pub tensors: Option<ContentFields>,
}

impl MemberFile {
    pub fn new(source: LazyBlob, executable: bool) -> Self {
        Self { source, executable, digest: None, tensors: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_name_keeps_every_value_and_no_list_can_pose_as_one() {
        let mut fields = ContentFields::new();
        insert(&mut fields, "a".to_owned(), ContentNode::List(vec![ContentNode::text(REPEAT_MARK)]));
        assert_eq!(fields["a"].brief(), "a list of 1");
        insert(&mut fields, "a".to_owned(), ContentNode::text("x"));
        insert(&mut fields, "a".to_owned(), ContentNode::text("y"));
        assert_eq!(fields["a"].brief(), "3 values under one name");
    }
}
