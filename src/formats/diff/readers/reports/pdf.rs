//! Opens PDF files as the objects that their catalog leads to. The numbers and the order of objects, the compression
//! of streams, dates, the producer, the file's id and the tags of font subsets are packaging.
//!
//! An object is named by the way in which it is first reached, as in `page 1 Contents`.

use std::collections::{HashMap, HashSet, VecDeque};

use lopdf::{Dictionary, Document, LoadOptions, Object, ObjectId, Stream};

use super::pdf_filters;
use crate::formats::{
    blob::Blob,
    diff::{
        document::{self, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE, TreeRoom},
        element::ElementType,
        numbers::ParsedNumber,
        packaging::Packaging,
        readers::{
            SniffedFile,
            library::{LibrarySource, refusal},
        },
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
};

pub const MAGIC: &[u8] = b"%PDF-";
/// The file, and each stream when it is unpacked, is held in memory whole.
const LARGEST_HELD_BYTES: usize = 256 << 20;
/// An object whose name would be longer than this gets a number.
const LONGEST_NAME_BYTES: usize = 100;
const DATE_KEYS: [&[u8]; 4] = [b"CreationDate", b"ModDate", b"LastModified", b"M"];

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    ensure(file.blob.len() <= LARGEST_HELD_BYTES as u64, Malformed::Unsupported("more than 256 MiB"))?;
    let bytes = file.blob.head(file.blob.len())?;
    let ends_a_file = |end: usize| bytes[..end].trim_ascii_end().ends_with(b"%%EOF");
    ensure(ends_a_file(bytes.len()), Malformed::Unsupported("no mark at its end"))?;
    // If two files are laid out alike and joined, the table of the second leads to the objects of the first.
    ensure(!memchr::memmem::find_iter(&bytes, MAGIC).any(ends_a_file), Malformed::TrailingBytes)?;
    LibrarySource::of(file.blob).call(|| {
        let options =
            LoadOptions { strict: true, ..LoadOptions::with_max_decompressed_size(LARGEST_HELD_BYTES) };
        let pdf = Document::load_mem_with_options(&bytes, options).map_err(refusal)?;
        ensure(pdf.encryption_state.is_none() && !pdf.trailer.has(b"Encrypt"), Malformed::Encrypted)?;
        ensure(pdf.xref_recovery.is_none(), Malformed::Unsupported("a damaged table of objects"))?;

        let mut walker = PdfWalker {
            pdf: &pdf,
            file: file.blob,
            names: HashMap::new(),
            taken_names: HashSet::new(),
            waiting: VecDeque::new(),
            room: TreeRoom::default(),
            packaging: Packaging::default(),
        };
        let root = walker.all_objects()?;
        Ok(ContentDocument::of_values("PDF", root, file.terms, walker.packaging))
    })
}

struct PdfWalker<'a> {
    pdf: &'a Document,
    file: &'a Blob,
    names: HashMap<ObjectId, String>,
    taken_names: HashSet<String>,
    /// The objects that have been named and not yet read.
    waiting: VecDeque<ObjectId>,
    room: TreeRoom,
    packaging: Packaging,
}

impl PdfWalker<'_> {
    fn all_objects(&mut self) -> ReadResult<ContentNode> {
        self.packaging.note("version", "", &self.pdf.version);
        for (number, id) in self.pdf.get_pages() {
            self.name_object(id, &format!("page {number}"));
        }
        let catalog = self.pdf.trailer.get(b"Root").and_then(Object::as_reference).map_err(refusal)?;
        self.name_object(catalog, "catalog");

        let mut objects = ContentFields::new();
        let mut facts = Dictionary::new();
        if let Ok(listed) = self.pdf.trailer.get_deref(b"Info", self.pdf) {
            facts.clone_from(listed.as_dict().map_err(refusal)?);
        }
        for (key, field) in [("Producer", "producer"), ("Creator", "creator")] {
            if let Some(Object::String(program, _)) = facts.remove(key.as_bytes()) {
                self.packaging.note(field, "", program.escape_ascii());
            }
        }
        objects
            .insert("information".to_owned(), ContentNode::Map(self.dictionary(&facts, "information", 0)?));

        while let Some(id) = self.waiting.pop_front() {
            let name = self.names[&id].clone();
            // The library leaves out an object that it cannot parse.
            let object =
                self.pdf.objects.get(&id).ok_or(Malformed::Unsupported("a link to a missing object"))?;
            let node = self.node(object, &name, 0)?;
            objects.insert(name, node);
        }
        Ok(ContentNode::Map(objects))
    }

    /// Returns the name of an object. If it has none yet, it gets `wanted` or else a number.
    fn name_object(&mut self, id: ObjectId, wanted: &str) -> String {
        if let Some(name) = self.names.get(&id) {
            return name.clone();
        }
        let is_usable = wanted.len() <= LONGEST_NAME_BYTES && self.taken_names.insert(wanted.to_owned());
        let name = if is_usable { wanted.to_owned() } else { format!("object #{}", self.names.len()) };
        self.names.insert(id, name.clone());
        self.waiting.push_back(id);
        name
    }

    /// Reads an object that is reached by way of `path`.
    fn node(&mut self, object: &Object, path: &str, depth: usize) -> ReadResult<ContentNode> {
        ensure(depth <= DEEPEST_VALUE, Malformed::TooDeep)?;
        self.room.spend_on_value()?;
        let node = match object {
            Object::Null => ContentNode::Atom("null".to_owned()),
            Object::Boolean(truth) => ContentNode::Atom(truth.to_string()),
            Object::Integer(number) => ContentNode::Number(ParsedNumber::Integer((*number).into())),
            Object::Real(number) => ContentNode::Number(ParsedNumber::Float(*number)),
            Object::Name(name) => ContentNode::Atom(format!("/{}", name.escape_ascii())),
            Object::String(bytes, _) => ContentNode::Atom(format!("({})", bytes.escape_ascii())),
            Object::Reference(id) => ContentNode::Atom(format!("a link to {}", self.name_object(*id, path))),
            Object::Dictionary(dictionary) => ContentNode::Map(self.dictionary(dictionary, path, depth)?),
            Object::Stream(stream) => self.stream(stream, path, depth)?,
            Object::Array(items) => {
                let mut nodes = Vec::new();
                for (index, item) in items.iter().enumerate() {
                    nodes.push(self.node(item, &format!("{path} {index}"), depth + 1)?);
                }
                ContentNode::List(nodes)
            }
        };
        Ok(node)
    }

    fn dictionary(&mut self, dictionary: &Dictionary, path: &str, depth: usize) -> ReadResult<ContentFields> {
        self.room.spend_on_map()?;
        // The keys are taken in one order, so that the objects get their names in one order.
        let mut entries: Vec<_> = dictionary.iter().collect();
        entries.sort_unstable_by_key(|(key, _)| *key);
        let mut fields = ContentFields::new();
        for (key, value) in entries {
            let name = key.escape_ascii().to_string();
            match value {
                Object::String(date, _) if DATE_KEYS.contains(&key.as_slice()) && date.starts_with(b"D:") => {
                    self.packaging.note("date", &name, date.escape_ascii());
                }
                Object::Name(font) if key == b"BaseFont" || key == b"FontName" => {
                    fields.insert(
                        name,
                        ContentNode::Atom(format!("/{}", without_subset_tag(font).escape_ascii())),
                    );
                }
                // XMP repeats the dates, the producer and the file's id.
                Object::Reference(_) if key == b"Metadata" => {}
                _ => {
                    let node = self.node(value, &format!("{path} {name}"), depth + 1)?;
                    fields.insert(name, node);
                }
            }
        }
        Ok(fields)
    }

    fn stream(&mut self, stream: &Stream, path: &str, depth: usize) -> ReadResult<ContentNode> {
        let mut dictionary = stream.dict.clone();
        dictionary.remove(b"Length");
        let data = match pdf_filters::unpacked(stream, self.file)? {
            Some(data) => {
                dictionary.remove(b"Filter");
                data
            }
            None => self.file.unpack(stream.content.as_slice())?,
        };
        let is_picture = dictionary.has(b"BitsPerComponent");

        let may_be_text = !is_picture && data.len() <= LARGEST_HELD_BYTES as u64;
        let bytes = if may_be_text { data.head(data.len())? } else { Vec::new() };
        let content = if may_be_text && let Ok(text) = str::from_utf8(&bytes) {
            // The commands that draw a page are text, with numbers that a tolerance may cover.
            let mut lines = Vec::new();
            for line in text.split('\n') {
                self.room.spend_on_value()?;
                self.room.spend(line.len())?;
                lines.push(ContentNode::line(line));
            }
            ContentNode::List(lines)
        } else {
            let sample = if is_picture { ElementType::named("u8") } else { None };
            let element_type = sample.unwrap_or_else(|| ElementType::opaque("bytes", 1));
            TensorView::filling(element_type, vec![data.len()], data)?.into()
        };
        let mut fields = self.dictionary(&dictionary, path, depth)?;
        document::insert(&mut fields, "<stream>".to_owned(), content);
        Ok(ContentNode::Map(fields))
    }
}

/// The name of a font's subset starts with six capitals that the writer makes up, and a plus.
fn without_subset_tag(name: &[u8]) -> &[u8] {
    match name.split_at_checked(6) {
        Some((tag, rest @ [b'+', ..])) if tag.iter().all(u8::is_ascii_uppercase) => rest,
        _ => name,
    }
}
