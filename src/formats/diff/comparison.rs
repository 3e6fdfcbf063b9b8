//! What a comparison found.

use std::{cmp::Reverse, collections::BTreeSet};

use ledger_schema::body::{Difference, Distance, Verdict};

use super::{Terms, numbers::Tally, place::DiffPlace, weak::ExactValue};

/// This many differences of each verdict are listed. Those past that are only counted.
const MOST_LISTED: usize = 1000;
const MOST_POINTERS: usize = 8;
const MOST_MEMBER_ENTRIES: usize = 16;

pub struct FileComparison {
    pub verdict: Verdict,
    /// The differences that are listed, the gravest first.
    pub differences: Vec<Difference>,
    /// How many more differences there are.
    pub unlisted: u64,
    /// A sentence for each file that was compared as text or bytes, though it seems to be something else.
    pub doubts: Vec<String>,
    /// All pairs of numbers that differ.
    pub(super) numbers: Tally,
    /// Whether some content other than a number differs.
    pub(super) has_non_numeric: bool,
    /// Whether some value diverges only as the times or the folders of two runs do.
    pub(super) has_harmless: bool,
    /// Pointers to such values. It is `None` if there are many, or if anything else diverges.
    pub(super) pointers: Option<BTreeSet<String>>,
    /// How many of the differences are of tables that have the same rows in another order.
    pub(super) reordered_tables: usize,
    /// An entry of `members` for each member that breaks its terms. It is `None` if there are many, or if no sensible
    /// terms would cover one of them.
    pub(super) member_entries: Option<Vec<String>>,
    /// The first change of each sort of value that no rounding touches.
    exact_changes: Vec<(ExactValue, Difference)>,
    counts: DifferenceCounts,
}

/// How many differences there are of each verdict, listed or not.
#[derive(Default)]
struct DifferenceCounts {
    same_content: usize,
    within_tolerance: usize,
    diverged: usize,
}

impl FileComparison {
    pub(super) fn new(verdict: Verdict) -> Self {
        Self {
            verdict,
            differences: Vec::new(),
            unlisted: 0,
            doubts: Vec::new(),
            numbers: Tally::default(),
            has_non_numeric: false,
            has_harmless: false,
            pointers: Some(BTreeSet::new()),
            reordered_tables: 0,
            member_entries: Some(Vec::new()),
            exact_changes: Vec::new(),
            counts: DifferenceCounts::default(),
        }
    }

    /// Returns how far apart the numbers are, in all the tensors, columns and values that differ.
    pub fn distance(&self) -> Option<Distance> {
        let distance = self.numbers.distance;
        (distance.differing > 0).then_some(distance)
    }

    /// Returns a sentence for each thing that a pass under the tolerance of `terms` rests on, and that is no rounding.
    pub fn weak_points(&self, terms: Terms<'_>) -> Vec<String> {
        let mut sentences = Vec::new();
        let Some(tolerance) = terms.tolerance() else { return sentences };
        if self.verdict != Verdict::WithinTolerance {
            return sentences;
        }
        for (sort, difference) in &self.exact_changes {
            sentences.push(format!("the tolerance covered a change of {}: {difference}", sort.noun()));
        }
        // A small absolute limit is there for numbers near zero, and is rightly larger than those.
        if tolerance.atol >= 1.0 && tolerance.atol >= self.numbers.scale {
            sentences.push(format!(
                "the tolerance {tolerance} is larger than every number that differs, which leaves nothing to compare of them"
            ));
        }
        sentences
    }

    /// Notes that a value has changed which no rounding touches. The difference itself is added apart from this.
    pub(super) fn note_exact(&mut self, sort: ExactValue, difference: &Difference) {
        if self.exact_changes.iter().all(|(known, _)| *known != sort) {
            self.exact_changes.push((sort, difference.clone()));
        }
    }

    /// Returns how many differences have been found so far.
    pub(super) fn count(&self) -> usize {
        self.counts.same_content + self.counts.within_tolerance + self.counts.diverged
    }

    /// Adds a difference that lies at `place`, or inside what lies there.
    pub(super) fn add(&mut self, place: &DiffPlace, difference: Difference) {
        self.verdict = self.verdict.max(difference.verdict);
        if difference.verdict != Verdict::SameContent && difference.distance.is_none() {
            self.has_non_numeric = true;
        }
        if difference.verdict > Verdict::WithinTolerance {
            self.note_pointer(place);
        }
        self.list(difference);
    }

    /// Counts a difference, and lists it if there is room.
    fn list(&mut self, difference: Difference) {
        let count = match difference.verdict {
            Verdict::SameContent => &mut self.counts.same_content,
            Verdict::WithinTolerance => &mut self.counts.within_tolerance,
            _ => &mut self.counts.diverged,
        };
        *count += 1;
        if *count <= MOST_LISTED {
            self.differences.push(difference);
        } else {
            self.unlisted += 1;
        }
    }

    pub(super) fn has_only_reordered_tables(&self) -> bool {
        self.reordered_tables > 0 && self.reordered_tables == self.counts.diverged
    }

    pub(super) fn note_member_advice(&mut self, entry: Option<String>) {
        match (&mut self.member_entries, entry) {
            (Some(entries), Some(entry)) if entries.len() < MOST_MEMBER_ENTRIES => entries.push(entry),
            _ => self.member_entries = None,
        }
    }

    /// Adds all that the comparison of one member has found.
    pub(super) fn absorb(&mut self, member: Self) {
        self.verdict = self.verdict.max(member.verdict);
        self.doubts.extend(member.doubts);
        self.numbers.add(&member.numbers);
        self.has_non_numeric |= member.has_non_numeric;
        self.has_harmless |= member.has_harmless;
        self.reordered_tables += member.reordered_tables;
        match (&mut self.pointers, member.pointers) {
            (Some(pointers), Some(more)) if pointers.union(&more).count() <= MOST_POINTERS => {
                pointers.extend(more)
            }
            _ => self.pointers = None,
        }
        for (sort, difference) in &member.exact_changes {
            self.note_exact(*sort, difference);
        }
        for difference in member.differences {
            self.list(difference);
        }
        self.unlisted += member.unlisted;
        self.counts.same_content += member.counts.same_content.saturating_sub(MOST_LISTED);
        self.counts.within_tolerance += member.counts.within_tolerance.saturating_sub(MOST_LISTED);
        self.counts.diverged += member.counts.diverged.saturating_sub(MOST_LISTED);
    }

    fn note_pointer(&mut self, place: &DiffPlace) {
        self.has_harmless |= place.is_harmless;
        let Some(pointers) = &mut self.pointers else { return };
        // A star in a key would stand for other keys too.
        if !place.is_harmless || !place.is_json || place.inner.is_empty() || place.inner.contains('*') {
            self.pointers = None;
            return;
        }
        pointers.insert(if place.keeps_indices { place.inner.clone() } else { with_any_index(&place.inner) });
        if pointers.len() > MOST_POINTERS {
            self.pointers = None;
        }
    }

    /// Adds a difference in numbers, which a tolerance may cover.
    pub(super) fn add_numbers(&mut self, place: &DiffPlace, mut difference: Difference, tally: &Tally) {
        self.numbers.add(tally);
        if tally.beyond == 0 {
            difference.verdict = Verdict::WithinTolerance;
        }
        difference.summary += &format!("; {}", tally.distance);
        difference.distance = Some(tally.distance);
        self.add(place, difference);
    }

    pub(super) fn finish(mut self) -> Self {
        self.differences.sort_by_key(|difference| Reverse(difference.verdict));
        self
    }
}

/// Replaces each index in a JSON pointer with `*`, except a last one: the neighbours of a value may be results.
fn with_any_index(pointer: &str) -> String {
    let Some((parents, last)) = pointer.rsplit_once('/') else { return pointer.to_owned() };
    let steps = parents.split('/').map(|step| if step.parse::<u64>().is_ok() { "*" } else { step });
    steps.chain([last]).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::DifferenceKind;

    use super::*;

    #[test]
    fn a_flood_of_packaging_does_not_push_a_grave_difference_off_the_list() {
        let place = DiffPlace::default();
        let mut found = FileComparison::new(Verdict::SameContent);
        for _ in 0..MOST_LISTED + 2 {
            found.add(&place, place.difference(DifferenceKind::Packaging, "time"));
        }
        found.add(&place, place.difference(DifferenceKind::Value, "loss"));

        let found = found.finish();
        assert_eq!(found.verdict, Verdict::Diverged);
        assert_eq!(found.differences[0].summary, "loss");
        assert_eq!(found.unlisted, 2);
    }
}
