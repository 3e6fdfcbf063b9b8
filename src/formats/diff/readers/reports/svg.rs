//! Opens SVG files as a tree of elements. The date and the creator in the metadata, comments, the spacing between
//! elements, the order of attributes, and the spelling of generated ids are packaging.

use std::{
    collections::{HashMap, HashSet},
    io::Read as _,
};

use quick_xml::{
    Reader, XmlVersion,
    escape::resolve_xml_entity,
    events::{BytesStart, Event},
};

use super::embedded;
use crate::{
    base::os::files,
    formats::{
        blob::Blob,
        diff::{
            document::{self, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE, TreeRoom},
            packaging::Packaging,
            readers::{SniffedFile, library::refusal},
        },
        fault::{Malformed, ReadResult, ensure},
    },
};

const LONGEST_TEXT_BYTES: u64 = 64 << 20;
/// An id with this many hexadecimal digits in a row is taken for a generated one.
const GENERATED_DIGITS: usize = 6;

/// Whether the first element of a file is `svg`.
pub fn may_start(file: SniffedFile<'_>) -> bool {
    let mut reader = Reader::from_reader(file.head);
    loop {
        match reader.read_event() {
            Ok(Event::Start(element) | Event::Empty(element)) => {
                return element.local_name().as_ref() == b"svg";
            }
            Ok(Event::Decl(_) | Event::DocType(_) | Event::Comment(_) | Event::PI(_)) => {}
            Ok(Event::Text(text)) if text.trim_ascii().is_empty() => {}
            _ => return false,
        }
    }
}

#[derive(Default)]
struct SvgElement {
    name: String,
    attributes: Vec<(String, String)>,
    children: Vec<SvgChild>,
}

enum SvgChild {
    Element(SvgElement),
    Text(String),
}

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    ensure(file.blob.len() <= LONGEST_TEXT_BYTES, Malformed::Unsupported("more than 64 MiB of text"))?;
    let mut text = String::new();
    files::decoded(file.blob.reader()).read_to_string(&mut text)?;
    let top = parse(&text)?;

    let mut builder =
        SvgTreeBuilder { file: file.blob, new_ids: HashMap::new(), packaging: Packaging::default() };
    let mut ids = Vec::new();
    let mut mentioned = HashSet::new();
    gather_ids(&top, &mut ids, &mut mentioned);
    // A script may put an id together from its parts.
    let has_script = mentioned.contains("getElementById") || mentioned.contains("querySelector");
    for id in ids {
        if is_generated(id) && !mentioned.contains(id) && !has_script {
            let new_id = format!("generated id {}", builder.new_ids.len());
            builder.new_ids.entry(id.to_owned()).or_insert(new_id);
        }
    }
    let root = builder.node(&top, SvgContext::default())?;
    Ok(ContentDocument::of_values("SVG", root, file.terms, builder.packaging))
}

/// Returns an element with no name that holds all of the text.
fn parse(text: &str) -> ReadResult<SvgElement> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let mut room = TreeRoom::default();
    let mut present = SvgElement::default();
    let mut ancestors = Vec::new();
    loop {
        match reader.read_event().map_err(refusal)? {
            Event::Start(start) => {
                ensure(ancestors.len() < DEEPEST_VALUE, Malformed::TooDeep)?;
                ancestors.push(std::mem::replace(&mut present, started_element(&start, &mut room)?));
            }
            Event::End(_) => {
                let parent = ancestors.pop().ok_or(Malformed::TrailingBytes)?;
                let ended = std::mem::replace(&mut present, parent);
                present.children.push(SvgChild::Element(ended));
            }
            Event::Text(text) => present.add_text(&text.xml10_content().map_err(refusal)?),
            Event::CData(text) => present.add_text(&text.xml10_content().map_err(refusal)?),
            Event::GeneralRef(reference) => match reference.resolve_char_ref().map_err(refusal)? {
                Some(character) => present.add_text(&character.to_string()),
                None => {
                    let entity = resolve_xml_entity(&reference.decode().map_err(refusal)?);
                    present.add_text(entity.ok_or(Malformed::Unsupported("entities of its own"))?);
                }
            },
            Event::DocType(declaration) => {
                ensure(!declaration.contains(&b'['), Malformed::Unsupported("entities of its own"))?;
            }
            // An instruction may name a style sheet.
            Event::PI(instruction) => present.add_text(&format!("<?{}?>", instruction.escape_ascii())),
            Event::Comment(_) | Event::Decl(_) | Event::Empty(_) => {}
            Event::Eof if ancestors.is_empty() => return Ok(present),
            Event::Eof => return Err(Malformed::CutShort.into()),
        }
    }
}

fn started_element(start: &BytesStart<'_>, room: &mut TreeRoom) -> ReadResult<SvgElement> {
    room.spend_on_map()?;
    let name = String::from_utf8_lossy(start.name().as_ref()).into_owned();
    let mut attributes = Vec::new();
    for attribute in start.attributes() {
        room.spend_on_value()?;
        let attribute = attribute.map_err(refusal)?;
        let value = attribute.normalized_value(XmlVersion::Explicit1_0).map_err(refusal)?;
        attributes.push((String::from_utf8_lossy(attribute.key.as_ref()).into_owned(), value.into_owned()));
    }
    Ok(SvgElement { name, attributes, children: Vec::new() })
}

impl SvgElement {
    fn add_text(&mut self, text: &str) {
        match self.children.last_mut() {
            Some(SvgChild::Text(earlier)) => earlier.push_str(text),
            _ => self.children.push(SvgChild::Text(text.to_owned())),
        }
    }

    fn local_name(&self) -> &str {
        self.name.rsplit(':').next().unwrap_or_default()
    }

    fn all_text(&self) -> String {
        let pieces = self.children.iter().map(|child| match child {
            SvgChild::Element(element) => element.all_text(),
            SvgChild::Text(text) => text.trim().to_owned(),
        });
        pieces.collect()
    }
}

fn is_id_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

fn is_generated(id: &str) -> bool {
    let mut hexadecimal_runs = id.split(|c: char| !c.is_ascii_hexdigit());
    id.chars().all(is_id_character) && hexadecimal_runs.any(|run| run.len() >= GENERATED_DIGITS)
}

fn is_link(attribute: &str) -> bool {
    attribute == "href" || attribute.ends_with(":href")
}

/// Gathers the ids in the order of the file, and every word that stands where an id would not be renamed, as in a
/// style sheet or in `url('#id')`.
fn gather_ids<'a>(element: &'a SvgElement, ids: &mut Vec<&'a str>, mentioned: &mut HashSet<&'a str>) {
    let words =
        |text: &'a str| text.split(|c| !is_id_character(c)).filter(|word| word.len() >= GENERATED_DIGITS);
    for (name, value) in &element.attributes {
        if name == "id" {
            ids.push(value);
        } else if name != "d" && !(is_link(name) && (value.starts_with('#') || value.starts_with("data:"))) {
            let mut pieces = value.split("url(#");
            mentioned.extend(words(pieces.next().unwrap_or_default()));
            for piece in pieces {
                mentioned.extend(words(
                    piece.trim_start_matches(is_id_character).strip_prefix(')').unwrap_or(piece),
                ));
            }
        }
    }
    for child in &element.children {
        match child {
            SvgChild::Element(child) => gather_ids(child, ids, mentioned),
            SvgChild::Text(text) => mentioned.extend(words(text)),
        }
    }
}

/// What lies around an element.
#[derive(Clone, Copy, Default)]
struct SvgContext {
    is_in_metadata: bool,
    /// Inside an element that shows text, the spacing between elements is shown too.
    is_in_text: bool,
}

struct SvgTreeBuilder<'a> {
    file: &'a Blob,
    /// Each generated id gets its number in the order of the file. No file can spell that, as an id has no space.
    new_ids: HashMap<String, String>,
    packaging: Packaging,
}

impl SvgTreeBuilder<'_> {
    /// Names an attribute `@name`, and a child by its position and name, as in `2 path`.
    fn node(&mut self, element: &SvgElement, mut context: SvgContext) -> ReadResult<ContentNode> {
        context.is_in_metadata |= element.local_name() == "metadata";
        context.is_in_text |= matches!(element.local_name(), "text" | "foreignObject");
        let mut fields = ContentFields::new();
        for (name, value) in &element.attributes {
            document::insert(&mut fields, format!("@{name}"), self.attribute(name, value)?);
        }
        let mut position = 0;
        for child in &element.children {
            let (name, node) = match child {
                SvgChild::Text(text) if text.trim().is_empty() && !context.is_in_text => continue,
                SvgChild::Text(text) => ("#text", ContentNode::line(text)),
                SvgChild::Element(child) if context.is_in_metadata && child.name == "dc:date" => {
                    self.packaging.note("date", "", child.all_text());
                    continue;
                }
                SvgChild::Element(child) if context.is_in_metadata && child.name == "dc:creator" => {
                    self.packaging.note("creator", "", child.all_text());
                    continue;
                }
                SvgChild::Element(child) => (child.name.as_str(), self.node(child, context)?),
            };
            fields.insert(format!("{position} {name}"), node);
            position += 1;
        }
        Ok(ContentNode::Map(fields))
    }

    fn attribute(&self, name: &str, value: &str) -> ReadResult<ContentNode> {
        let is_link = is_link(name);
        if is_link
            && let Some(("data:image/png" | "data:image/jpeg", digits)) = value.split_once(";base64,")
            && let Some(picture) = embedded::embedded_file(digits, self.file)?
        {
            return Ok(picture);
        }
        let id = if is_link { value.strip_prefix('#') } else { (name == "id").then_some(value) };
        if let Some(new_id) = id.and_then(|id| self.new_ids.get(id)) {
            return Ok(ContentNode::Atom(new_id.clone()));
        }

        let mut pieces = value.split("url(#");
        let mut renamed = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match piece.split_once(')').and_then(|(id, rest)| Some((self.new_ids.get(id)?, rest))) {
                Some((new_id, rest)) => renamed += &format!("url({new_id}){rest}"),
                None => renamed += &format!("url(#{piece}"),
            }
        }
        Ok(ContentNode::line(&renamed))
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict;

    use crate::formats::diff::compare_bytes;

    fn drawing(first: &str, second: &str, used: &str, style: &str) -> String {
        format!(
            r##"<svg><style>{style}</style><rect id="{first}"/><circle id="{second}"/>
            <use href="#{used}" clip-path="url(#{used})"/></svg>"##
        )
    }

    #[test]
    fn a_generated_id_may_change_but_not_what_it_leads_to() {
        let verdict = |a, b| compare_bytes("a.svg", a, b).verdict;
        let original = |style| drawing("m111111", "m222222", "m111111", style);
        assert_eq!(verdict(original(""), drawing("m333333", "m444444", "m333333", "")), Verdict::SameContent);
        assert_eq!(verdict(original(""), drawing("m222222", "m111111", "m111111", "")), Verdict::Diverged);
        let quoted = |first, second| drawing(first, second, "x", "").replace("url(#x)", "url('#m111111')");
        assert_eq!(verdict(quoted("m111111", "m222222"), quoted("m222222", "m111111")), Verdict::Diverged);
        let style = "#m222222 {fill: red}";
        assert_eq!(
            verdict(original(style), drawing("m222222", "m111111", "m222222", style)),
            Verdict::Diverged
        );
    }

    #[test]
    fn spacing_is_content_only_in_text() {
        let verdict = |a, b| compare_bytes("a.svg", a, b).verdict;
        assert_eq!(verdict("<svg><g/> <g/></svg>", "<svg><g></g><!-- x --><g/></svg>"), Verdict::SameContent);
        assert_eq!(
            verdict("<svg><text><a/> <a/></text></svg>", "<svg><text><a/><a/></text></svg>"),
            Verdict::Diverged
        );
    }
}
