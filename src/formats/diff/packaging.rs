//! What may differ between files with the same content: times, owners, compression, the order of members.
//! It is reported, and never decides a verdict.

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Display,
};

use ledger_schema::body::{Difference, DifferenceKind};

use super::place::DiffPlace;

/// The values of one field, by the member or tensor that has each. The file itself has the empty name.
type ValuesBySubject = BTreeMap<String, String>;

#[derive(Default)]
pub struct Packaging {
    fields: BTreeMap<&'static str, ValuesBySubject>,
    /// The names of the members or tensors, as they lie in the file.
    pub order: Vec<String>,
    /// The outermost compression around the file.
    pub compression: Option<&'static str>,
}

impl Packaging {
    pub fn note(&mut self, field: &'static str, subject: &str, value: impl Display) {
        self.fields.entry(field).or_default().insert(subject.to_owned(), value.to_string());
    }

    pub fn has_same_fields(&self, other: &Self) -> bool {
        self.fields == other.fields
    }

    /// Returns one difference for each field that differs, however many members have it, and one for the order.
    pub fn differences(&self, other: &Self, place: &DiffPlace) -> Vec<Difference> {
        let mut differences = Vec::new();
        for (field, values) in &self.fields {
            if let Some(other_values) = other.fields.get(field) {
                differences.extend(field_difference(&place.at(field), values, other_values));
            }
        }
        differences.extend(order_difference(&place.at("order"), &self.order, &other.order));
        differences
    }
}

/// Compares one field in the subjects that both sides have.
fn field_difference(place: &DiffPlace, a: &ValuesBySubject, b: &ValuesBySubject) -> Option<Difference> {
    let mut changed = a.keys().filter(|subject| b.get(*subject).is_some_and(|value| *value != a[*subject]));
    let subject = changed.next()?;
    let lead = match (subject.as_str(), changed.count()) {
        ("", 0) => String::new(),
        (_, 0) => format!("of {subject}, "),
        ("", more) => format!("in {} places, first ", more + 1),
        (_, more) => format!("of {subject} and {more} more, first "),
    };
    Some(place.change(DifferenceKind::Packaging, &lead, &a[subject], &b[subject]))
}

/// Compares the order of the names that both sides have.
fn order_difference(place: &DiffPlace, a: &[String], b: &[String]) -> Option<Difference> {
    let in_a: HashSet<_> = a.iter().collect();
    let in_b: HashSet<_> = b.iter().collect();
    let shared_in_a = a.iter().filter(|name| in_b.contains(name));
    let shared_in_b = b.iter().filter(|name| in_a.contains(name));
    let (a, b) = shared_in_a.zip(shared_in_b).find(|(a, b)| a != b)?;
    Some(place.change(DifferenceKind::Packaging, "first out of turn: ", a, b))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(time: u32, members: &[&str]) -> Packaging {
        let mut packaging = Packaging::default();
        for &name in members {
            packaging.note("time", name, time);
            packaging.order.push(name.to_owned());
        }
        packaging
    }

    #[test]
    fn a_field_is_reported_once_and_only_for_members_that_both_have() {
        let found = archive(1, &["a", "b", "c"]).differences(&archive(2, &["c", "b"]), &DiffPlace::default());
        let summaries: Vec<_> = found.iter().map(|difference| difference.summary.as_str()).collect();
        assert_eq!(summaries, ["of b and 1 more, first 1 → 2", "first out of turn: b → c"]);
    }
}
