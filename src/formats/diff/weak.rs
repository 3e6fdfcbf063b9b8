//! Finds what makes a pass say less than it seems to: a tolerance that has covered a value which no rounding touches,
//! and terms that leave nothing to compare. None of this changes a verdict.

use super::{
    MemberPatterns, Side, Terms,
    document::{ContentBody, ContentDocument, ContentNode},
    numbers::ParsedNumber,
    pointer::VOLATILE_ITEM,
    readers::{
        self,
        csv::CsvRows,
        json::{JsonLines, ValueStream},
        reports::events::EventReader,
    },
    version,
};
use crate::{base::error::Result, formats::fault::ReadResult};

/// A number whose name ends with one of these words is a version.
const VERSION_WORDS: &[&str] = &["version", "ver", "release", "revision"];
/// A short number whose name ends with one of these words is a version too. A long one is a result, as in `loss_cuda`.
const SOFTWARE_WORDS: &[&str] =
    &["python", "torch", "pytorch", "tensorflow", "jax", "numpy", "cuda", "cudnn", "driver"];
/// A whole number whose name ends with one of these words stands for something, and measures nothing. A fraction is a
/// result, as in `loss_per_seed`.
const IDENTIFIER_WORDS: &[&str] = &["id", "seed", "uuid", "pid", "hash", "commit", "checksum"];

/// A sort of number that is either equal or wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExactValue {
    Integer,
    Version,
    Identifier,
}

impl ExactValue {
    /// Says whether two numbers that differ are of such a sort. `name` is their key, their column, or the text
    /// that comes before them.
    pub fn of(name: &str, a: ParsedNumber, b: ParsedNumber) -> Option<Self> {
        let word = last_word(name);
        if VERSION_WORDS.contains(&word.as_str()) {
            return Some(Self::Version);
        }
        let have_at_most = |decimals| has_at_most(decimals, a) && has_at_most(decimals, b);
        if SOFTWARE_WORDS.contains(&word.as_str()) && have_at_most(2) {
            return Some(Self::Version);
        }
        if IDENTIFIER_WORDS.contains(&word.as_str()) && have_at_most(0) {
            return Some(Self::Identifier);
        }
        match (a, b) {
            (ParsedNumber::Integer(_), ParsedNumber::Integer(_)) => Some(Self::Integer),
            // A program spells one measurement in one way. It is a version that tells 2.10 from 2.1.
            (ParsedNumber::Float(a), ParsedNumber::Float(b))
                if a.is_finite() && a.to_bits() == b.to_bits() =>
            {
                Some(Self::Version)
            }
            _ => None,
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Integer => "an integer",
            Self::Version => "what looks like a version",
            Self::Identifier => "what looks like an identifier",
        }
    }
}

/// Says whether a number can be written with this many digits after its point.
fn has_at_most(decimals: usize, number: ParsedNumber) -> bool {
    match number {
        ParsedNumber::Integer(_) => true,
        ParsedNumber::Float(value) => value.is_finite() && format!("{value:.decimals$}").parse() == Ok(value),
    }
}

/// Returns the last word of a name in lower case, as `id` of `/runs/3/jobId` and of `job_id = `.
fn last_word(name: &str) -> String {
    let name = name.trim_end_matches(|c: char| !c.is_alphanumeric());
    // The items of a list go by the list's name, but a number in a line does not go by the word before another.
    let name = match name.rsplit_once('/') {
        Some((list, index)) if index.parse::<u64>().is_ok() => list,
        _ => name,
    };
    let word = name.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
    let mut start = 0;
    let mut follows_lower_case = false;
    for (position, c) in word.char_indices() {
        if c.is_uppercase() && follows_lower_case {
            start = position;
        }
        follows_lower_case = c.is_lowercase();
    }
    word[start..].to_lowercase()
}

/// Says so, in a sentence, if the volatile values of `terms` are all that `side` holds.
pub fn empty_terms(side: &Side, name: &str, terms: Terms<'_>) -> Result<Option<String>> {
    if terms.volatile.is_empty() && terms.members.is_empty() {
        return Ok(None);
    }
    version::check(terms.version)?;
    let has_values = |terms| -> ReadResult<bool> {
        document_has_values(&side.open(side)?.take_document(name, terms)?, terms)
    };
    // A file that holds no values at all has lost none to its contract.
    if has_values(terms)? || !has_values(Terms { volatile: &[], members: &[], ..terms })? {
        return Ok(None);
    }
    if !terms.members.is_empty() {
        return Ok(Some(
            "all its values are volatile or observed, which leaves nothing to compare".to_owned(),
        ));
    }
    let pointers = terms.volatile.join(", ");
    Ok(Some(format!("all its values are volatile ({pointers}), which leaves nothing to compare")))
}

fn document_has_values(document: &ContentDocument, terms: Terms<'_>) -> ReadResult<bool> {
    match &document.body {
        ContentBody::Tensors(root) if document.has_pointers => node_has_values(root, "", terms),
        ContentBody::Json(root) => node_has_values(root, "", terms),
        ContentBody::JsonLines(blob) => stream_has_values(JsonLines::of(blob, terms), terms),
        ContentBody::Events(blob) => stream_has_values(EventReader::of(blob, terms), terms),
        ContentBody::Members(members) => {
            let patterns = MemberPatterns::of(terms);
            for (name, node) in members {
                if let Some(terms) = patterns.terms_of(name)
                    && node_has_values(node, name, terms)?
                {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        ContentBody::Table(table) => {
            let mut rows = CsvRows::of(table, terms);
            Ok(rows.advance()? && rows.find_volatile_columns().len() < rows.row.len())
        }
        // These have no volatile values.
        ContentBody::Tensors(_) | ContentBody::Graph(_) | ContentBody::Text(_) | ContentBody::Bytes(_) => {
            Ok(true)
        }
    }
}

fn stream_has_values(mut values: impl ValueStream, terms: Terms<'_>) -> ReadResult<bool> {
    while let Some(value) = values.next_value()? {
        if node_has_values(&value.root, "", terms)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn node_has_values(node: &ContentNode, name: &str, terms: Terms<'_>) -> ReadResult<bool> {
    match node {
        ContentNode::Map(fields) => {
            any_has_values(fields.iter().map(|(name, node)| (name.as_str(), node)), terms)
        }
        ContentNode::List(items) => any_has_values(items.iter().map(|item| ("", item)), terms),
        ContentNode::Atom(text) => Ok(text != VOLATILE_ITEM),
        ContentNode::Line(_) | ContentNode::Number(_) | ContentNode::Tensor(_) => Ok(true),
        ContentNode::Table(table) => Ok(table.has_values(terms)),
        ContentNode::File(member) => {
            document_has_values(&readers::open_member(member, &member.source.open()?, name, terms)?, terms)
        }
    }
}

fn any_has_values<'a>(
    nodes: impl Iterator<Item = (&'a str, &'a ContentNode)>,
    terms: Terms<'_>,
) -> ReadResult<bool> {
    for (name, node) in nodes {
        if node_has_values(node, name, terms)? {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::{Contract, Tolerance};

    use super::*;
    use crate::formats::diff::compare;

    fn within(rtol: f64, atol: f64) -> Terms<'static> {
        let tolerance = Tolerance::builder().rtol(rtol).atol(atol).build();
        Terms::new(Contract::Tolerance(tolerance))
    }

    fn warnings(name: &str, a: &str, b: &str, terms: Terms<'_>) -> String {
        let found = compare(&Side::of(a.into()), &Side::of(b.into()), name, terms).unwrap();
        assert!(terms.contract.accepts(found.verdict), "{a} and {b} do not pass");
        found.weak_points(terms).join("\n")
    }

    #[test]
    fn a_tolerated_integer_version_or_identifier_is_named_in_every_format() {
        for (name, a, b, noun) in [
            ("log", "loss 0.5\ntorch 2.10", "loss 0.5001\ntorch 2.1", "a version"),
            ("log", "mylib 2.10", "mylib 2.1", "a version"),
            ("a.json", r#"{"driver": 535.12}"#, r#"{"driver": 535.13}"#, "a version"),
            ("log", "mylib 2.100.1", "mylib 2.101.1", "a version"),
            ("log", "Version: 2.100", "Version: 2.101", "a version"),
            ("log", "loss 0.5 at 1234567", "loss 0.5001 at 1234568", "an integer"),
            ("a.json", "[1234567]", "[1234568]", "an integer"),
            ("a.json", r#"{"jobId": [1234567.0]}"#, r#"{"jobId": [1234568.0]}"#, "an identifier"),
            ("a.csv", "n,x\n0.5,1\n1234567,1\n", "n,x\n0.5001,1\n1234568,1\n", "an integer"),
            ("a.csv", "seed,x\n1234567.0,1\n", "seed,x\n1234568.0,1\n", "an identifier"),
        ] {
            let said = warnings(name, a, b, within(1e-3, 0.0));
            assert!(said.contains(noun), "{a} and {b}: {said}");
        }
        assert!(
            warnings("log", "0.5\ntorch 2.10", "0.5001\ntorch 2.1", within(1e-3, 0.0)).contains("line 2")
        );
    }

    #[test]
    fn rounding_draws_no_warning() {
        for (name, a, b) in [
            ("log", "seed 7 step 100 valid 0.5.", "seed 7 step 100 valid 0.5001."),
            ("log", "seed 7 0.5", "seed 7 0.5001"),
            ("log", "loss on cuda: 0.5", "loss on cuda: 0.5001"),
            ("a.json", r#"{"loss_per_seed": [0.5]}"#, r#"{"loss_per_seed": [0.5001]}"#),
            (
                "a.json",
                r#"{"seed": 7, "sum": 1, "zero": 0.0}"#,
                r#"{"seed": 7, "sum": 0.9999, "zero": -0.0}"#,
            ),
            ("a.csv", "id,loss\n1,0.5\n2,nan\n", "id,loss\n1,0.5001\n2,-nan\n"),
        ] {
            assert_eq!(warnings(name, a, b, within(1e-3, 1e-8)), "");
        }
    }

    #[test]
    fn a_limit_that_is_larger_than_the_numbers_is_named() {
        assert!(warnings("a.json", "[0.91]", "[0.12]", within(0.0, 5.0)).contains("is larger than"));
        assert_eq!(warnings("a.json", "[910.5]", "[912.5]", within(0.0, 5.0)), "");
        assert_eq!(warnings("a.json", "[1e-12]", "[3e-12]", within(0.0, 1e-8)), "");
    }

    #[test]
    fn terms_are_empty_only_if_they_take_every_value_away() {
        let is_empty = |name, text: &str, pointer: &str| {
            let terms = Terms { volatile: &[pointer.to_owned()], ..Terms::new(Contract::Content) };
            empty_terms(&Side::of(text.into()), name, terms).unwrap().is_some()
        };
        assert!(is_empty("a.json", r#"{"a": 1, "b": [2]}"#, "/*"));
        assert!(is_empty("a.json", r#"[{"at": 1}, {"at": 2}]"#, "/*/at"));
        assert!(is_empty("a.jsonl", "[1]\n[2]\n", "/*"));
        assert!(!is_empty("a.jsonl", "{\"at\": 1}\n{\"loss\": 2}\n", "/at"));
        assert!(!is_empty("a.json", r#"["volatile", 1]"#, "/1"));
        assert!(!is_empty("a.json", "{}", "/*"));
        assert!(!is_empty("a.txt", "words", "/*"));
    }
}
