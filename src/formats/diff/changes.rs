//! Counts the lines of a text, or the cells of a table, that differ. Thousands may, and they are reported as one.

use std::hash::{DefaultHasher, Hash, Hasher as _};

use ledger_schema::body::{Difference, DifferenceKind};

use super::{
    numbers::Tally,
    place::{DiffPlace, shortened},
    weak::ExactValue,
};
use crate::base::text::count;

/// How many lines or rows there are, and a sum of their hashes that no order changes. It only words a report, and
/// never decides a verdict.
#[derive(Default, PartialEq)]
pub struct Bag {
    pub count: u64,
    sum: u64,
}

impl Bag {
    pub fn add(&mut self, item: impl Hash) {
        let mut hasher = DefaultHasher::new();
        item.hash(&mut hasher);
        self.count += 1;
        self.sum = self.sum.wrapping_add(hasher.finish());
    }
}

/// Lines or cells that differ in one way.
#[derive(Default)]
pub struct Changes {
    pub count: u64,
    /// How far apart they are, if they differ in numbers.
    pub tally: Tally,
    pub first: Option<ChangedText>,
    /// The first of them in which a number differs that no rounding touches.
    pub first_exact: Option<(ExactValue, ChangedText)>,
}

impl Changes {
    pub fn add(&mut self, line: u64, a: &[u8], b: &[u8]) {
        self.count += 1;
        if self.first.is_none() {
            self.first = Some(ChangedText::new(line, a, b));
        }
    }
}

/// A line or a cell as each side has it, in quotes. The one on the earliest line sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangedText {
    /// The number of the line or row, from 1.
    pub line: u64,
    left: String,
    right: String,
}

impl ChangedText {
    pub fn new(line: u64, left: &[u8], right: &[u8]) -> Self {
        Self { line, left: quoted(left), right: quoted(right) }
    }

    /// Describes the change from one text to the other. The text `lead` goes before them.
    pub fn as_change(&self, place: &DiffPlace, kind: DifferenceKind, lead: &str) -> Difference {
        place.change(kind, lead, &self.left, &self.right)
    }

    /// Describes the lines or rows that only the longer side has, of which this is the first.
    pub fn as_surplus(&self, place: &DiffPlace, left_count: u64, right_count: u64, noun: &str) -> Difference {
        let surplus = count(left_count.abs_diff(right_count), noun);
        if left_count < right_count {
            place.difference(
                DifferenceKind::Added,
                format!("added: {surplus}, first {}", shortened(&self.right)),
            )
        } else {
            place.difference(
                DifferenceKind::Removed,
                format!("removed: {surplus}, first {}", shortened(&self.left)),
            )
        }
    }
}

fn quoted(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => format!("{text:?}"),
        Err(_) => format!("\"{}\"", bytes.escape_ascii()),
    }
}

/// Says how many of a total differ, as in `1 of 3 lines differs`.
pub fn share(differing: u64, total: u64, noun: &str) -> String {
    let ending = if differing == 1 { "s" } else { "" };
    format!("{differing} of {} differ{ending}", count(total, noun))
}
