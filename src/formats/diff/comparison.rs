//! What a comparison found.

use std::collections::BTreeSet;

use ledger_schema::body::{Difference, DifferenceKind, Distance, Verdict};

use super::numbers::Tally;

/// Of each verdict. Those past that still count.
const MOST_LISTED: usize = 1000;
const MOST_POINTERS: usize = 8;
const SHOWN_CHARS: usize = 80;

pub struct Comparison {
    pub verdict: Verdict,
    /// The gravest first.
    pub differences: Vec<Difference>,
    pub unlisted: u64,
    /// Files that were compared as text or bytes, though they seem to be something else.
    pub doubts: Vec<String>,
    pub(super) numbers: Tally,
    /// Something other than a number differs in content.
    pub(super) has_others: bool,
    /// Where the content differs, while that is only in a few JSON values.
    pub(super) pointers: Option<BTreeSet<String>>,
    /// How many there are of each verdict, listed or not.
    counts: [usize; 3],
}

/// Where in a file something is.
#[derive(Clone, Default)]
pub struct Place {
    pub member: String,
    /// In JSON Lines, from 1.
    pub line: Option<u64>,
    pub inner: String,
    pub is_json: bool,
}

impl Place {
    pub fn member(&self, name: &str) -> Self {
        let outer = [self.member.as_str(), &self.inner, name];
        Self {
            member: outer.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("!"),
            ..Self::default()
        }
    }

    pub fn at(&self, inner: impl ToString) -> Self {
        Self { member: self.member.clone(), inner: inner.to_string(), ..*self }
    }

    pub fn below(&self, key: &str) -> Self {
        match self.inner.as_str() {
            above if self.is_json => self.at(format_args!("{above}/{}", super::formats::json::step(key))),
            "" => self.at(key),
            above => self.at(format_args!("{above}/{key}")),
        }
    }

    pub fn difference(&self, kind: DifferenceKind, summary: impl ToString) -> Difference {
        let place = self.line.map_or_else(
            || self.inner.clone(),
            |line| format!("line {line} {}", self.inner).trim_end().into(),
        );
        let verdict =
            if kind == DifferenceKind::Packaging { Verdict::SameContent } else { Verdict::Diverged };
        Difference::builder()
            .member(&self.member)
            .place(place)
            .kind(kind)
            .verdict(verdict)
            .summary(summary.to_string())
            .build()
    }

    /// `lead` goes before the two values.
    pub fn change(&self, kind: DifferenceKind, lead: &str, a: &str, b: &str) -> Difference {
        let [a, b] = excerpts(a, b);
        let mut difference = self.difference(kind, format_args!("{lead}{a} → {b}"));
        difference.values = Some([a, b]);
        difference
    }
}

impl Comparison {
    pub(super) fn new(verdict: Verdict) -> Self {
        let (differences, unlisted, doubts, numbers, has_others, counts) = Default::default();
        Self {
            verdict,
            differences,
            unlisted,
            doubts,
            numbers,
            has_others,
            pointers: Some(BTreeSet::new()),
            counts,
        }
    }

    /// How far apart the numbers are, in all the tensors, columns and values that differ.
    pub fn distance(&self) -> Option<Distance> {
        Some(self.numbers.distance).filter(|distance| distance.differing > 0)
    }

    pub(super) fn count(&self) -> usize {
        self.counts.iter().sum()
    }

    pub(super) fn add(&mut self, place: &Place, difference: Difference) {
        let class = match difference.verdict {
            Verdict::SameContent => 0,
            Verdict::WithinTolerance => 1,
            _ => 2,
        };
        self.verdict = self.verdict.max(difference.verdict);
        self.has_others |= class > 0 && difference.distance.is_none();
        if class == 2 {
            self.pointers = self.pointers.take().filter(|_| place.is_json && !place.inner.is_empty());
            self.pointers.iter_mut().for_each(|pointers| pointers.extend([any_index(&place.inner)]));
            self.pointers.take_if(|pointers| pointers.len() > MOST_POINTERS);
        }
        self.counts[class] += 1;
        if self.counts[class] <= MOST_LISTED { self.differences.push(difference) } else { self.unlisted += 1 }
    }

    /// Adds a difference in numbers, which a tolerance may cover.
    pub(super) fn add_numbers(&mut self, place: &Place, mut difference: Difference, tally: &Tally) {
        self.numbers.add(tally);
        if tally.beyond == 0 {
            difference.verdict = Verdict::WithinTolerance;
        }
        difference.summary += &format!("; {}", tally.distance);
        difference.distance = Some(tally.distance);
        self.add(place, difference);
    }

    pub(super) fn finish(mut self) -> Self {
        self.differences.sort_by_key(|difference| std::cmp::Reverse(difference.verdict));
        self
    }
}

fn any_index(pointer: &str) -> String {
    let steps = pointer.split('/').map(|step| if step.parse::<u64>().is_ok() { "*" } else { step });
    steps.collect::<Vec<_>>().join("/")
}

/// Cuts long texts to the part where they begin to differ.
pub fn excerpts(a: &str, b: &str) -> [String; 2] {
    let common = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
    let fits = |text: &str| text.chars().nth(SHOWN_CHARS).is_none();
    let skipped = if fits(a) && fits(b) { 0 } else { common.saturating_sub(SHOWN_CHARS / 3) };
    [a, b].map(|text| {
        let mut chars = text.chars().skip(skipped);
        let shown: String = chars.by_ref().take(SHOWN_CHARS).collect();
        format!(
            "{}{shown}{}",
            if skipped > 0 { "…" } else { "" },
            if chars.next().is_some() { "…" } else { "" }
        )
    })
}

/// `1 of 3 lines differs`.
pub fn share(differing: u64, total: u64, noun: &str) -> String {
    format!(
        "{differing} of {} differ{}",
        crate::base::text::count(total, noun),
        if differing == 1 { "s" } else { "" }
    )
}
