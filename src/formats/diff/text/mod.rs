//! Compares text line by line. Under a tolerance, the numbers in a line may differ and nothing else.

pub mod lines;

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use ledger_schema::body::{DifferenceKind, Tolerance};
use similar::{Algorithm, DiffTag};

use self::lines::LineEnding;
use super::{
    changes::{Bag, ChangedText, Changes, share},
    harmless,
    numbers::{ParsedNumber, Tally},
    place::DiffPlace,
    walk::Walk,
    weak::ExactValue,
};
use crate::{
    base::text::count,
    formats::{blob::Blob, fault::ReadResult},
};

/// In files up to this size, lines that were added or removed are sought. Longer files are compared line for line.
const LONGEST_ALIGNED_BYTES: u64 = 4 << 20;
/// After this long, the search for added and removed lines settles for a rougher answer.
const ALIGNING_TIME: Duration = Duration::from_secs(1);
/// The name of a number is sought in this much of the text before it.
const LONGEST_NAME_BYTES: usize = 64;

/// What is found by comparing each line with the line of the same number.
#[derive(Default)]
struct LineChanges {
    /// The lines that differ in more than numbers.
    words: Changes,
    /// The lines that differ in numbers alone.
    numbers: Changes,
    /// The lines that only the longer text has.
    surplus: Changes,
    first_ending: Option<ChangedEnding>,
    left_lines: Bag,
    right_lines: Bag,
}

struct ChangedEnding {
    line: u64,
    left: LineEnding,
    right: LineEnding,
}

impl LineChanges {
    fn find(a: &Blob, b: &Blob, tolerance: Option<Tolerance>) -> ReadResult<Self> {
        let mut left = lines::of(a);
        let mut right = lines::of(b);
        let mut found = Self::default();
        for line in 1.. {
            match (left.next_line()?, right.next_line()?) {
                (None, None) => break,
                (Some(a), None) => found.surplus.add(line, a.text, b""),
                (None, Some(b)) => found.surplus.add(line, b"", b.text),
                (Some(a), Some(b)) => {
                    if a.ending != b.ending && found.first_ending.is_none() {
                        found.first_ending = Some(ChangedEnding { line, left: a.ending, right: b.ending });
                    }
                    if a.text != b.text {
                        found.add_changed_line(line, a.text, b.text, tolerance);
                    }
                }
            }
        }
        Ok(Self { left_lines: left.bag, right_lines: right.bag, ..found })
    }

    fn add_changed_line(&mut self, line: u64, a: &[u8], b: &[u8], tolerance: Option<Tolerance>) {
        match compare_numbers_in(a, b, tolerance) {
            Some(LineNumbers { tally, exact }) => {
                self.numbers.add(line, a, b);
                self.numbers.tally.add(&tally);
                if let Some(sort) = exact {
                    self.numbers.first_exact.get_or_insert_with(|| (sort, ChangedText::new(line, a, b)));
                }
            }
            None => self.words.add(line, a, b),
        }
    }

    /// Returns the first line that differs, if the texts have the same lines in another order. An order that the
    /// tolerance covers does not count.
    fn first_out_of_order(&self) -> Option<&ChangedText> {
        let is_beyond_tolerance = self.words.count > 0 || self.numbers.tally.beyond > 0;
        if self.left_lines != self.right_lines || !is_beyond_tolerance {
            return None;
        }
        self.words.first.iter().chain(&self.numbers.first).min()
    }
}

impl Walk<'_> {
    /// Compares two lines that are values in a document.
    pub fn single_lines(&mut self, place: &DiffPlace, a: &str, b: &str) {
        if a == b {
            return;
        }
        let difference = place.change(DifferenceKind::Value, "", &format!("{a:?}"), &format!("{b:?}"));
        let for_advice = DiffPlace { keeps_indices: true, ..place.harmless_if(harmless::are_harmless(a, b)) };
        let Some(numbers) = compare_numbers_in(a.as_bytes(), b.as_bytes(), self.terms.tolerance()) else {
            self.found.add(&for_advice, difference);
            return;
        };
        if let Some(sort) = numbers.exact {
            self.found.note_exact(sort, &difference);
        }
        self.found.add_numbers(&for_advice, difference, &numbers.tally);
    }

    /// Compares two texts whose bytes differ.
    pub fn texts(&mut self, place: &DiffPlace, a: &Blob, b: &Blob) -> ReadResult<()> {
        let found_before = self.found.count();
        let changes = LineChanges::find(a, b, self.terms.tolerance())?;
        if let Some(first) = changes.first_out_of_order() {
            let lead = "the same lines in another order, first ";
            self.found.add(place, first.as_change(&at_line(place, first.line), DifferenceKind::Order, lead));
        } else if changes.surplus.count > 0 && a.len().max(b.len()) <= LONGEST_ALIGNED_BYTES {
            self.align_lines(place, a, b)?;
        } else {
            self.report_lines(place, &changes);
        }
        self.report_endings(place, &changes);

        let left_encoding = lines::encoding(a)?;
        let right_encoding = lines::encoding(b)?;
        if left_encoding != right_encoding {
            let lead = if self.found.count() == found_before { "encoding only: " } else { "encoding: " };
            self.found.add(place, place.change(DifferenceKind::Type, lead, left_encoding, right_encoding));
        }
        // Bytes that cannot be decoded may differ and still give the same text.
        if self.found.count() == found_before {
            self.bytes(place, a, b)?;
        }
        Ok(())
    }

    /// Reports the first line that differs in each way, and how many do.
    fn report_lines(&mut self, place: &DiffPlace, changes: &LineChanges) {
        let total = changes.left_lines.count;
        if let Some(first) = &changes.words.first {
            let lead = format!("{}, first ", share(changes.words.count, total, "line"));
            self.found.add(place, first.as_change(&at_line(place, first.line), DifferenceKind::Line, &lead));
        }
        if let Some(first) = &changes.numbers.first {
            let lead = format!("{} in numbers, first ", share(changes.numbers.count, total, "line"));
            let difference = first.as_change(&at_line(place, first.line), DifferenceKind::Line, &lead);
            self.found.add_numbers(place, difference, &changes.numbers.tally);
        }
        if let Some((sort, text)) = &changes.numbers.first_exact {
            self.found
                .note_exact(*sort, &text.as_change(&at_line(place, text.line), DifferenceKind::Line, ""));
        }
        if let Some(first) = &changes.surplus.first {
            let place = at_line(place, first.line);
            self.found.add(&place, first.as_surplus(&place, total, changes.right_lines.count, "line"));
        }
    }

    fn report_endings(&mut self, place: &DiffPlace, changes: &LineChanges) {
        let Some(ChangedEnding { line, left, right }) = changes.first_ending else { return };
        // Where one text is longer, lines of one number need not be the same line.
        if changes.surplus.count > 0 {
            return;
        }
        let are_lines_same = changes.words.count == 0 && changes.numbers.count == 0;
        let lead = if are_lines_same { "line endings only: " } else { "line endings: " };
        self.found.add(
            place,
            at_line(place, line).change(DifferenceKind::LineEndings, lead, left.name(), right.name()),
        );
    }

    /// Reports each run of lines that was added, removed or replaced.
    fn align_lines(&mut self, place: &DiffPlace, a: &Blob, b: &Blob) -> ReadResult<()> {
        let a = lines::load(a)?;
        let b = lines::load(b)?;
        let deadline = Instant::now() + ALIGNING_TIME;
        for hunk in similar::capture_diff_slices_deadline(Algorithm::Myers, &a, &b, Some(deadline)) {
            let (tag, old, new) = hunk.as_tag_tuple();
            let first = ChangedText::new(
                old.start as u64 + 1,
                line_or_empty(&a, old.start),
                line_or_empty(&b, new.start),
            );
            let place = at_line(place, first.line);
            let difference = match tag {
                DiffTag::Equal => continue,
                DiffTag::Insert | DiffTag::Delete => {
                    first.as_surplus(&place, old.len() as u64, new.len() as u64, "line")
                }
                DiffTag::Replace => {
                    let lead = format!("{} became {}, first ", count(old.len(), "line"), new.len());
                    first.as_change(&place, DifferenceKind::Line, &lead)
                }
            };
            self.found.add(&place, difference);
        }
        Ok(())
    }
}

fn at_line(place: &DiffPlace, line: u64) -> DiffPlace {
    place.at(format_args!("line {line}"))
}

fn line_or_empty(lines: &[Vec<u8>], index: usize) -> &[u8] {
    lines.get(index).map(Vec::as_slice).unwrap_or_default()
}

/// How the numbers of two lines differ.
struct LineNumbers {
    tally: Tally,
    /// The sort of the first number that differs and that no rounding touches. It is sought only under a tolerance.
    exact: Option<ExactValue>,
}

/// Tallies the numbers that differ between two lines. Returns `None` if anything else differs.
fn compare_numbers_in(mut a: &[u8], mut b: &[u8], tolerance: Option<Tolerance>) -> Option<LineNumbers> {
    let line = a;
    let mut tally = Tally::default();
    let mut exact = None;
    // Digits inside a word, as in `v2` or `1.2.3`, are not a number.
    let mut is_in_word = false;
    while !a.is_empty() || !b.is_empty() {
        if !is_in_word
            && let Some((left, left_length)) = leading_number(a)
            && let Some((right, right_length)) = leading_number(b)
        {
            tally.distance.total += 1;
            if a[..left_length] != b[..right_length] {
                tally.numbers(left, right, tolerance);
                if tolerance.is_some() && exact.is_none() {
                    let start = line.len() - a.len();
                    exact = exact_value_in(line, start..start + left_length, left, right);
                }
            }
            a = &a[left_length..];
            b = &b[right_length..];
            is_in_word = true;
        } else {
            let byte = a.split_off_first()?;
            if b.split_off_first() != Some(byte) {
                return None;
            }
            is_in_word = byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.');
        }
    }
    Some(LineNumbers { tally, exact })
}

/// Says whether the number at `span` of a line, which is `left` there and `right` in the other, is an exact value.
fn exact_value_in(
    line: &[u8],
    span: Range<usize>,
    left: ParsedNumber,
    right: ParsedNumber,
) -> Option<ExactValue> {
    // The number goes on with a third part, as in `2.10.1`.
    if matches!(line[span.end..], [b'.', b'0'..=b'9', ..]) {
        return Some(ExactValue::Version);
    }
    let before = &line[span.start.saturating_sub(LONGEST_NAME_BYTES)..span.start];
    ExactValue::of(&String::from_utf8_lossy(before), left, right)
}

/// Returns the number that `text` starts with, and its length. Words such as `inf` do not count.
fn leading_number(text: &[u8]) -> Option<(ParsedNumber, usize)> {
    if !matches!(text, [b'0'..=b'9', ..] | [b'-' | b'+' | b'.', b'0'..=b'9' | b'.', ..]) {
        return None;
    }
    let (_, length) = fast_float2::parse_partial::<f64, _>(text).ok()?;
    Some((ParsedNumber::parse(&text[..length])?, length))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::diff::summaries;

    #[test]
    fn only_numbers_that_stand_alone_have_a_distance() {
        let tally = compare_numbers_in(b"step 3 loss=0.5", b"step 3 loss=0.75", None).unwrap().tally;
        assert_eq!([tally.distance.differing, tally.distance.total], [1, 2]);
        assert!(compare_numbers_in(b"v1", b"v2", None).is_none());
        assert!(compare_numbers_in(b"1.2.3", b"1.2.4", None).is_none());
        assert!(compare_numbers_in(b"1", b"1 more", None).is_none());
    }

    #[test]
    fn order_insertions_and_endings_are_each_named() {
        assert_eq!(
            summaries("t", "a\nb\n", "b\na\n"),
            [r#"line 1|the same lines in another order, first "a" → "b""#]
        );
        assert_eq!(summaries("t", "a\nc\n", "a\nb\nc\n"), [r#"line 2|added: 1 line, first "b""#]);
        assert_eq!(summaries("t", "a\n", "a\r\n"), ["line 1|line endings only: LF → CRLF"]);
    }
}
