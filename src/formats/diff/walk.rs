//! Goes through two documents side by side, and reports where they differ. Tables and texts have files of their
//! own, which add their methods to [`Walk`].

use std::collections::BTreeSet;

use ledger_schema::body::{Difference, DifferenceKind, Verdict};

use super::{
    FileComparison, MemberPatterns, Terms, advice,
    changes::share,
    document::{ContentBody, ContentDocument, ContentFields, ContentNode, FormatDoubt, MemberFile},
    harmless,
    numbers::{ParsedNumber, Tally},
    packaging::Packaging,
    place::{DiffPlace, shortened},
    pointer,
    readers::{
        self,
        json::{JsonLines, ValueStream},
        reports::events::EventReader,
    },
    tensor::TensorView,
    weak::ExactValue,
};
use crate::{
    base::{error::Error, text::count},
    formats::{
        blob::{self, Blob},
        fault::{ReadFault, ReadResult},
    },
};

/// How many bytes a report shows where two files first differ.
const SHOWN_BYTES: u64 = 16;

pub struct Walk<'a> {
    pub terms: Terms<'a>,
    pub found: FileComparison,
}

impl Walk<'_> {
    /// Compares two documents whose bytes are known to differ. `files` has those bytes, unless one is a folder.
    pub fn documents(
        &mut self,
        place: &DiffPlace,
        a: &ContentDocument,
        b: &ContentDocument,
        files: Option<(&Blob, &Blob)>,
    ) -> ReadResult<()> {
        use ContentBody::{Bytes, Events, Graph, Json, Members, Table, Tensors, Text};

        let found_before = self.found.count();
        self.note_doubts(place, a.doubt.as_ref(), b.doubt.as_ref());
        let inside = DiffPlace { is_json: a.has_pointers && b.has_pointers, ..place.clone() };
        match (&a.body, &b.body) {
            (Members(a), Members(b)) => self.member_lists(place, a, b)?,
            (Tensors(a), Tensors(b)) | (Graph(a), Graph(b)) | (Json(a), Json(b)) => {
                self.nodes(&inside, a, b)?
            }
            (ContentBody::JsonLines(a), ContentBody::JsonLines(b)) => {
                self.streams(&inside, JsonLines::of(a, self.terms), JsonLines::of(b, self.terms), true)?;
            }
            (Events(a), Events(b)) => {
                self.streams(&inside, EventReader::of(a, self.terms), EventReader::of(b, self.terms), false)?;
            }
            (Table(a), Table(b)) => self.tables(place, a, b)?,
            (Text(a), Text(b)) => self.texts(place, a, b)?,
            (Bytes(a), Bytes(b)) => self.bytes(place, a, b)?,
            _ => {
                self.found.add(
                    place,
                    place.change(DifferenceKind::Type, "the format differs: ", a.format, b.format),
                );
                return self.unlike_files(place, files);
            }
        }

        let left_format = full_format(a);
        let right_format = full_format(b);
        if left_format == right_format {
            self.packaging(place, &a.packaging, &b.packaging);
        } else {
            self.found.add(
                place,
                place.at("format").change(DifferenceKind::Packaging, "", &left_format, &right_format),
            );
        }
        // The bytes differ, so the report must say something.
        if self.found.count() == found_before {
            self.found.add(place, place.difference(DifferenceKind::Packaging, self.unnoted_packaging(a)));
        }
        Ok(())
    }

    fn note_doubts(&mut self, place: &DiffPlace, a: Option<&FormatDoubt>, b: Option<&FormatDoubt>) {
        let mut note = |doubt: &FormatDoubt, subject: &str| {
            self.found
                .doubts
                .push(place.difference(DifferenceKind::Type, doubt.sentence(subject)).to_string());
        };
        // A doubt that both sides share is told once.
        if let (Some(a), Some(b)) = (a, b)
            && a.sentence("it") == b.sentence("it")
        {
            note(a, "it");
            return;
        }
        if let Some(a) = a {
            note(a, "the first");
        }
        if let Some(b) = b {
            note(b, "the second");
        }
    }

    /// Compares files of two formats as what they have in common: text, or else bytes.
    fn unlike_files(&mut self, place: &DiffPlace, files: Option<(&Blob, &Blob)>) -> ReadResult<()> {
        let Some((a, b)) = files else { return Ok(()) };
        if readers::is_textual(a)? && readers::is_textual(b)? {
            self.texts(place, a, b)
        } else {
            self.bytes(place, a, b)
        }
    }

    /// Says what can differ between two files like `document` that agree in content and in all noted packaging.
    fn unnoted_packaging(&self, document: &ContentDocument) -> &'static str {
        let is_json = matches!(document.format, "JSON" | "JSON Lines" | "UBJSON" | "YAML" | "TOML");
        if matches!(document.body, ContentBody::Members(_)) && !self.terms.members.is_empty() {
            "observed members, compression or layout only"
        } else if is_json && !self.terms.volatile.is_empty() {
            "volatile values, spacing or spelling only"
        } else if is_json && document.packaging.compression.is_none() {
            "spacing, key order or the spelling of values only"
        } else if document.has_pointers
            && !is_json
            && (self.terms.unordered || !self.terms.volatile.is_empty())
        {
            "what the contract sets aside, metadata or layout only"
        } else if matches!(document.body, ContentBody::Events(_)) {
            "wall times or the writer only"
        } else if matches!(document.format, "notebook" | "SVG" | "PDF" | "xlsx") {
            "metadata, ids or layout only"
        } else {
            "compression or layout only"
        }
    }

    fn packaging(&mut self, place: &DiffPlace, a: &Packaging, b: &Packaging) {
        for difference in a.differences(b, place) {
            self.found.add(place, difference);
        }
    }

    /// Compares each member under its own terms.
    fn member_lists(&mut self, place: &DiffPlace, a: &ContentFields, b: &ContentFields) -> ReadResult<()> {
        let patterns = MemberPatterns::of(self.terms);
        let names: BTreeSet<_> = a.keys().chain(b.keys()).collect();
        for name in names {
            let Some(terms) = patterns.terms_of(name) else { continue };
            let mut walk = Walk { terms, found: FileComparison::new(Verdict::SameContent) };
            walk.optional_nodes(&place.member(name), a.get(name), b.get(name))?;
            let is_of_output = place.member.is_empty();
            if is_of_output && walk.found.count() > 0 && !terms.contract.accepts(walk.found.verdict) {
                self.found.note_member_advice(advice::member_entry(name, &walk.found, terms));
            }
            self.found.absorb(walk.found);
        }
        Ok(())
    }

    fn fields(
        &mut self,
        a: &ContentFields,
        b: &ContentFields,
        place_of: impl Fn(&str) -> DiffPlace,
    ) -> ReadResult<()> {
        let names: BTreeSet<_> = a.keys().chain(b.keys()).collect();
        for name in names {
            self.optional_nodes(&place_of(name), a.get(name), b.get(name))?;
        }
        Ok(())
    }

    /// Compares two values, of which either may be absent.
    fn optional_nodes(
        &mut self,
        place: &DiffPlace,
        a: Option<&ContentNode>,
        b: Option<&ContentNode>,
    ) -> ReadResult<()> {
        match (a, b) {
            (Some(a), Some(b)) => self.nodes(place, a, b)?,
            (Some(a), None) => {
                let summary = format!("removed: {}", shortened(&a.brief()));
                self.found.add(place, place.difference(DifferenceKind::Removed, summary));
            }
            (None, Some(b)) => {
                let summary = format!("added: {}", shortened(&b.brief()));
                self.found.add(place, place.difference(DifferenceKind::Added, summary));
            }
            (None, None) => {}
        }
        Ok(())
    }

    fn nodes(&mut self, place: &DiffPlace, a: &ContentNode, b: &ContentNode) -> ReadResult<()> {
        use ContentNode::{Atom, File, Line, List, Map, Number, Table, Tensor};

        match (a, b) {
            (Map(a), Map(b)) => self.fields(a, b, |name| place.below(name))?,
            (List(a), List(b)) => self.lists(place, a, b)?,
            (Atom(a), Atom(b)) if a == b => {}
            (Line(a), Line(b)) => self.single_lines(place, a, b),
            (Table(a), Table(b)) => self.typed_tables(place, a, b)?,
            (Number(a), Number(b)) => self.numbers(place, *a, *b),
            (Tensor(a), Tensor(b)) if a.is_like(b) => self.tensors(place, a, b)?,
            (File(a), File(b)) => {
                // A file inside a value, as in a PyTorch archive, is named by its place in that value.
                let place = if place.inner.is_empty() { place.clone() } else { place.member("") };
                self.members(&place, a, b)
                    .map_err(|fault| ReadFault::Stop(Error::from(fault).at(&place.member)))?;
            }
            (Atom(_) | Number(_), Atom(_) | Number(_)) => {
                let (a, b) = (a.brief(), b.brief());
                let for_advice = place.harmless_if(harmless::are_harmless(&a, &b));
                self.found.add(&for_advice, place.change(DifferenceKind::Value, "", &a, &b));
            }
            _ => self.found.add(place, place.change(DifferenceKind::Type, "", &a.brief(), &b.brief())),
        }
        Ok(())
    }

    fn numbers(&mut self, place: &DiffPlace, a: ParsedNumber, b: ParsedNumber) {
        if a.is_same_as(b) {
            return;
        }
        let mut tally = Tally::default();
        tally.distance.total = 1;
        tally.numbers(a, b, self.terms.tolerance());
        let difference = place.change(DifferenceKind::Value, "", &a.to_string(), &b.to_string());
        if self.terms.tolerance().is_some()
            && let Some(sort) = ExactValue::of(&place.inner, a, b)
        {
            self.found.note_exact(sort, &difference);
        }
        let is_harmless = harmless::are_moved_times(&a.to_string(), &b.to_string(), &tally);
        self.found.add_numbers(&place.harmless_if(is_harmless), difference, &tally);
    }

    fn lists(&mut self, place: &DiffPlace, a: &[ContentNode], b: &[ContentNode]) -> ReadResult<()> {
        if let Some(difference) = reordering(place, a, b) {
            self.found.add(place, difference);
            return Ok(());
        }
        for index in 0..a.len().max(b.len()) {
            self.optional_nodes(&place.below(&index.to_string()), a.get(index), b.get(index))?;
        }
        Ok(())
    }

    fn tensors(&mut self, place: &DiffPlace, a: &TensorView, b: &TensorView) -> ReadResult<()> {
        let mismatch = a.compare(b, self.terms.tolerance())?;
        let Some(first) = &mismatch.first else { return Ok(()) };
        let index = a.index_of(first.position);
        let distance = mismatch.tally.distance;
        let how_many = share(distance.differing, distance.total, "element");
        let lead = format!("{how_many} in {}, first at {index:?}: ", a.signature());
        let mut difference = place.change(DifferenceKind::Tensor, &lead, &first.left, &first.right);
        difference.index = Some(index);
        if mismatch.tally.has_integers {
            self.found.note_exact(ExactValue::Integer, &difference);
        }
        // In a longer tensor, the first element that differs may be a time, and the next a result.
        let is_harmless =
            distance.total == 1 && harmless::are_moved_times(&first.left, &first.right, &mismatch.tally);
        self.found.add_numbers(&place.harmless_if(is_harmless), difference, &mismatch.tally);
        Ok(())
    }

    fn members(&mut self, place: &DiffPlace, a: &MemberFile, b: &MemberFile) -> ReadResult<()> {
        if a.executable != b.executable {
            let mode = |member: &MemberFile| if member.executable { "executable" } else { "not executable" };
            self.found.add(place, place.change(DifferenceKind::Type, "", mode(a), mode(b)));
        }
        // Equal bytes settle nothing for weights, since their models may read other tensors from them.
        let are_plain = self.terms.is_unopened || (a.tensors.is_none() && b.tensors.is_none());
        if are_plain && a.digest.is_some() && a.digest == b.digest {
            return Ok(());
        }
        let left = a.source.open()?;
        let right = b.source.open()?;
        if are_plain && left.len() == right.len() && blob::first_difference(&left, &right)?.is_none() {
            return Ok(());
        }
        if let (Some(a), Some(b), false) = (&a.tensors, &b.tensors, are_plain) {
            return self.fields(a, b, |name| place.below(name));
        }
        let left_document = readers::open_member(a, &left, &place.member, self.terms)?;
        let right_document = readers::open_member(b, &right, &place.member, self.terms)?;
        self.documents(place, &left_document, &right_document, Some((&left, &right)))
    }

    /// Compares each value of a stream with the one at the same position. If they `are_lines`, reports number them.
    fn streams<S: ValueStream>(
        &mut self,
        place: &DiffPlace,
        mut left: S,
        mut right: S,
        are_lines: bool,
    ) -> ReadResult<()> {
        // Only the first line whose volatile values differ is reported.
        let mut left_volatile = Packaging::default();
        let mut right_volatile = Packaging::default();
        for line in 1.. {
            let place = DiffPlace { line: are_lines.then_some(line), ..place.clone() };
            match (left.next_value()?, right.next_value()?) {
                (None, None) => break,
                (Some(a), None) if are_lines => self.optional_nodes(&place, Some(&a.root), None)?,
                (None, Some(b)) if are_lines => self.optional_nodes(&place, None, Some(&b.root))?,
                (Some(a), None) => self.optional_nodes(&place.at(first_key(&a.root)), Some(&a.root), None)?,
                (None, Some(b)) => self.optional_nodes(&place.at(first_key(&b.root)), None, Some(&b.root))?,
                (Some(a), Some(b)) => {
                    self.nodes(&place, &a.root, &b.root)?;
                    if left_volatile.has_same_fields(&right_volatile) {
                        left_volatile = a.volatile_values;
                        right_volatile = b.volatile_values;
                    }
                }
            }
        }
        self.packaging(place, &left_volatile, &right_volatile);
        Ok(())
    }

    /// Reports the first byte in which two files differ, if there is one.
    pub fn bytes(&mut self, place: &DiffPlace, a: &Blob, b: &Blob) -> ReadResult<()> {
        let Some(offset) = blob::first_difference(a, b)? else { return Ok(()) };
        let lead = if a.len() == b.len() {
            String::new()
        } else {
            format!("{} and {}; ", a.len(), count(b.len(), "byte"))
        };
        let left = quoted_bytes_at(a, offset)?;
        let right = quoted_bytes_at(b, offset)?;
        let at_offset = place.at(format_args!("offset {offset}"));
        self.found.add(place, at_offset.change(DifferenceKind::Bytes, &lead, &left, &right));
        Ok(())
    }
}

/// Returns the pointer to the first field of a value, which for an event is its tag.
fn first_key(node: &ContentNode) -> String {
    let ContentNode::Map(fields) = node else { return String::new() };
    match fields.keys().next() {
        Some(key) => format!("/{}", pointer::pointer_step(key)),
        None => String::new(),
    }
}

/// Names a document's format, with any compression around it.
fn full_format(document: &ContentDocument) -> String {
    match document.packaging.compression {
        Some(compression) => format!("{} in {compression}", document.format),
        None => document.format.to_owned(),
    }
}

/// Describes how two lists differ, if they hold the same atoms in another order.
fn reordering(place: &DiffPlace, a: &[ContentNode], b: &[ContentNode]) -> Option<Difference> {
    let mut left: Vec<&str> = a.iter().map(ContentNode::as_atom).collect::<Option<_>>()?;
    let mut right: Vec<&str> = b.iter().map(ContentNode::as_atom).collect::<Option<_>>()?;
    let index = left.iter().zip(&right).position(|(a, b)| a != b)?;
    let lead = format!("the same items in another order, first at {index}: ");
    let difference = place.change(DifferenceKind::Order, &lead, left[index], right[index]);
    left.sort_unstable();
    right.sort_unstable();
    (left == right).then_some(difference)
}

fn quoted_bytes_at(blob: &Blob, offset: u64) -> ReadResult<String> {
    let bytes = blob.slice(offset, blob.len() - offset)?.head(SHOWN_BYTES)?;
    Ok(format!("\"{}\"", bytes.escape_ascii()))
}

#[cfg(test)]
mod tests {
    use crate::formats::diff::{compare_bytes, summaries};

    #[test]
    fn values_are_found_by_their_pointers() {
        assert_eq!(
            summaries("a.json", r#"{"a": ["x", "y"], "b": 1}"#, r#"{"a": ["y", "x"], "c": {}}"#),
            [
                r#"/a|the same items in another order, first at 0: "x" → "y""#,
                "/b|removed: 1",
                "/c|added: 0 fields"
            ]
        );
        assert_eq!(summaries("a.jsonl", "[]\n[true]\n", "[]\n[null]\n"), ["line 2 /0|true → null"]);
    }

    #[test]
    fn a_doubt_says_which_side_it_is_about_unless_both_share_it() {
        let one = compare_bytes("a.json", "[1]", "[1").doubts;
        assert!(one.len() == 1 && one[0].contains("the second is not read as JSON"), "{one:?}");
        let both = compare_bytes("a.json", "[2", "[1").doubts;
        assert!(both.len() == 1 && both[0].contains("it is not read as JSON"), "{both:?}");
    }
}
