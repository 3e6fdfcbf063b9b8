//! Says where two files or folders differ, and which verdict that leaves.
//!
//! Each side is opened by one of the [`readers`] as a [`document::ContentDocument`]. Then [`walk`] goes through two
//! documents side by side, or [`digest`] hashes one.
//!
//! Invariant: a comparison and a content digest read the same document. So two files of one name
//! are `same-content` exactly when their content digests are equal.
//!
//! Invariant: nothing in a file is run, and whatever is held in memory whole has a limit on its size.
//!
//! Checked by `the_content_digest_agrees_with_every_verdict`.

pub mod advice;
mod changes;
mod comparison;
mod digest;
mod document;
mod element;
mod harmless;
mod lazy_blob;
mod members;
mod numbers;
mod packaging;
mod place;
mod pointer;
mod readers;
mod side;
mod table;
mod tensor;
mod text;
mod typed;
pub mod version;
mod walk;
mod weak;

use ledger_schema::{
    Artifact, ContentVersion, Digest,
    body::{Contract, MemberTerms, Output, Tolerance, Verdict},
};

pub use self::{
    comparison::FileComparison,
    lazy_blob::StoredFiles,
    members::{MemberPatterns, compile_pattern},
    readers::names_format,
    side::Side,
    weak::empty_terms,
};
use self::{place::DiffPlace, walk::Walk};
use crate::base::error::Result;

/// How two sides are read, and what may differ between them.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub contract: Contract,
    /// Pointers to the JSON values and the columns that are not content.
    pub volatile: &'a [String],
    /// Whether the order of a table's rows is no content.
    pub unordered: bool,
    pub members: &'a [MemberTerms],
    /// Whether a file is read only as text or bytes, as a member with the contract `bytes` is.
    pub is_unopened: bool,
    pub version: ContentVersion,
}

impl<'a> From<&'a Output> for Terms<'a> {
    fn from(output: &'a Output) -> Self {
        Self {
            volatile: &output.volatile,
            unordered: output.unordered,
            members: &output.members,
            ..Self::new(output.compare)
        }
    }
}

impl<'a> Terms<'a> {
    /// Returns terms of the newest version that set nothing aside.
    pub fn new(contract: Contract) -> Self {
        Self {
            contract,
            volatile: &[],
            unordered: false,
            members: &[],
            is_unopened: false,
            version: version::NEWEST,
        }
    }

    /// Returns the terms that bind an output which a record or a snapshot holds as `recorded`.
    pub fn recorded(declared: &'a Output, recorded: &Artifact) -> Self {
        let mut terms = Self::from(declared);
        // Under any other contract a comparison only explains, and the newest readers do that best.
        if declared.compare.looks_inside() {
            terms.version = recorded.content_version;
        }
        terms
    }

    fn tolerance(self) -> Option<Tolerance> {
        match self.contract {
            Contract::Tolerance(tolerance) => Some(tolerance),
            _ => None,
        }
    }
}

/// Compares two sides. The verdict is the strongest that holds, whatever the contract asks.
///
/// `name` tells a table from other text, and one line of JSON Lines from JSON.
pub fn compare(a: &Side, b: &Side, name: &str, terms: Terms<'_>) -> Result<FileComparison> {
    version::check(terms.version)?;
    let mut left = a.open(b)?;
    let mut right = b.open(a)?;
    if a.manifest() == b.manifest() && left.has_same_files(&right)? {
        return Ok(FileComparison::new(Verdict::Identical));
    }

    let (left_document, right_document) =
        rayon::join(|| left.take_document(name, terms), || right.take_document(name, terms));
    let left_document = left_document?;
    let right_document = right_document?;
    let left_bytes = left.bytes()?;
    let right_bytes = right.bytes()?;

    let mut walk = Walk { terms, found: FileComparison::new(Verdict::SameContent) };
    let files = left_bytes.as_ref().zip(right_bytes.as_ref());
    walk.documents(&DiffPlace::default(), &left_document, &right_document, files)?;
    Ok(walk.found.finish())
}

/// Returns the digest of what a file or folder holds, without its packaging and its volatile values.
pub fn content_digest(side: &Side, name: &str, terms: Terms<'_>) -> Result<Digest> {
    version::check(terms.version)?;
    let document = side.open(side)?.take_document(name, terms)?;
    Ok(digest::of(&document, terms)?)
}

/// Compares two files in memory, with no tolerance and no volatile values.
#[cfg(test)]
fn compare_bytes(name: &str, a: impl Into<Vec<u8>>, b: impl Into<Vec<u8>>) -> FileComparison {
    let terms = Terms::new(Contract::Content);
    compare(&Side::of(a.into()), &Side::of(b.into()), name, terms).unwrap()
}

/// Returns the place and the summary of each difference that [`compare_bytes`] finds.
#[cfg(test)]
fn summaries(name: &str, a: impl Into<Vec<u8>>, b: impl Into<Vec<u8>>) -> Vec<String> {
    let found = compare_bytes(name, a, b);
    found
        .differences
        .iter()
        .map(|difference| format!("{}|{}", difference.place, difference.summary))
        .collect()
}
