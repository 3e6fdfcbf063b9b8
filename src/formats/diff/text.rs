//! Text, line by line. Under a tolerance, the numbers in a line may differ and nothing else.

use std::{
    hash::{DefaultHasher, Hash, Hasher as _},
    io::{self, BufRead, BufReader},
    time::{Duration, Instant},
};

use ledger_schema::body::{DifferenceKind as Kind, Tolerance};
use similar::{Algorithm, DiffTag};

use super::{
    blob::Blob,
    comparison::{Place, share},
    fault::Reading,
    numbers::{Number, Tally},
    walk::Walk,
};
use crate::base::{os::files, text::count};

/// A longer line counts as several.
const LONGEST_LINE_BYTES: u64 = 1 << 20;
/// Up to here, lines that were added or removed are sought. Longer files are compared line for line.
const ALIGNED_BYTES: u64 = 4 << 20;
const ALIGNING: Duration = Duration::from_secs(1);

/// How many lines or rows there are, and a sum of them that no order changes. It only words a report.
#[derive(Default, PartialEq)]
pub struct Bag {
    pub count: u64,
    sum: u64,
}

impl Bag {
    pub fn add(&mut self, item: impl Hash) {
        let mut hasher = DefaultHasher::new();
        item.hash(&mut hasher);
        (self.count, self.sum) = (self.count + 1, self.sum.wrapping_add(hasher.finish()));
    }
}

/// Lines or cells that differ in one way.
#[derive(Default)]
pub struct Changes {
    pub count: u64,
    pub tally: Tally,
    /// The number of the first one's line, and both texts.
    pub first: Option<(u64, [String; 2])>,
}

impl Changes {
    pub fn add(&mut self, line: u64, a: &[u8], b: &[u8]) {
        self.count += 1;
        self.first.get_or_insert_with(|| (line, [a, b].map(quoted)));
    }
}

struct Lines<R> {
    reader: R,
    line: Vec<u8>,
    bag: Bag,
}

fn lines(blob: &Blob) -> Lines<impl BufRead + use<>> {
    Lines { reader: BufReader::new(files::decoded(blob.reader())), line: Vec::new(), bag: Bag::default() }
}

impl<R: BufRead> Lines<R> {
    /// The next line's text, and its ending.
    fn next(&mut self) -> io::Result<Option<(&[u8], &'static str)>> {
        self.line.clear();
        let mut ending = "none";
        while let buffer @ [_, ..] = self.reader.fill_buf()?
            && (self.line.len() as u64) < LONGEST_LINE_BYTES
        {
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            self.line.extend(&buffer[..end.unwrap_or(buffer.len())]);
            let (is_feed, used) =
                (end.is_some_and(|end| buffer[end] == b'\n'), end.map_or(buffer.len(), |end| end + 1));
            self.reader.consume(used);
            if end.is_some() {
                ending = if is_feed {
                    "LF"
                } else if self.reader.fill_buf()?.starts_with(b"\n") {
                    "CRLF"
                } else {
                    "CR"
                };
                self.reader.consume((ending == "CRLF").into());
                break;
            }
        }
        let is_line = !self.line.is_empty() || ending != "none";
        is_line.then(|| self.bag.add(&self.line));
        Ok(is_line.then_some((&self.line, ending)))
    }
}

impl Walk<'_> {
    pub fn texts(&mut self, place: &Place, a: &Blob, b: &Blob) -> Reading<()> {
        let (mut left, mut right, before) = (lines(a), lines(b), self.found.count());
        let [mut words, mut numbers, mut surplus] = <[Changes; 3]>::default();
        let mut endings = None;
        for line in 1.. {
            let ((a, a_ending), (b, b_ending)) = match (left.next()?, right.next()?) {
                (None, None) => break,
                (Some(a), Some(b)) => (a, b),
                (a, b) => {
                    surplus.add(line, a.map_or(b"", |a| a.0), b.map_or(b"", |b| b.0));
                    continue;
                }
            };
            endings = endings.or((a_ending != b_ending).then_some((line, a_ending, b_ending)));
            match (a != b).then(|| numbers_in(a, b, self.terms.tolerance())) {
                Some(Some(tally)) => {
                    numbers.add(line, a, b);
                    numbers.tally.add(&tally);
                }
                Some(None) => words.add(line, a, b),
                None => {}
            }
        }
        let (changed, total) = (words.count + numbers.count + surplus.count, left.bag.count);
        let firsts = [&words, &numbers].into_iter().filter_map(|changes| changes.first.clone());
        if let Some((line, [a, b])) =
            firsts.min().filter(|_| left.bag == right.bag && (words.count > 0 || numbers.tally.beyond > 0))
        {
            self.found.add(
                place,
                at(place, line).change(Kind::Order, "the same lines in another order, first ", &a, &b),
            );
        } else if surplus.count > 0 && a.len().max(b.len()) <= ALIGNED_BYTES {
            self.align(place, a, b)?;
        } else {
            let lead =
                |changes: &Changes, how| format!("{}{how}, first ", share(changes.count, total, "line"));
            if let Some((line, [a, b])) = &words.first {
                self.found.add(place, at(place, *line).change(Kind::Line, &lead(&words, ""), a, b));
            }
            if let Some((line, [a, b])) = &numbers.first {
                let difference = at(place, *line).change(Kind::Line, &lead(&numbers, " in numbers"), a, b);
                self.found.add_numbers(place, difference, &numbers.tally);
            }
            if let Some((line, texts)) = &surplus.first {
                self.surplus(&at(place, *line), [total, right.bag.count], "line", texts);
            }
        }
        if let Some((line, a, b)) = endings.filter(|_| surplus.count == 0) {
            let lead = if changed == 0 { "line endings only: " } else { "line endings: " };
            self.found.add(place, at(place, line).change(Kind::LineEndings, lead, a, b));
        }
        if let [a, b] = [encoding(a)?, encoding(b)?]
            && a != b
        {
            let lead = if self.found.count() == before { "encoding only: " } else { "encoding: " };
            self.found.add(place, place.change(Kind::Type, lead, a, b));
        }
        if self.found.count() == before { self.bytes(place, a, b) } else { Ok(()) }
    }

    /// One of the two has more lines or rows, of which `texts` has the first.
    pub fn surplus(&mut self, place: &Place, [a, b]: [u64; 2], noun: &str, texts: &[String; 2]) {
        let (kind, verb, text) =
            if a < b { (Kind::Added, "added", &texts[1]) } else { (Kind::Removed, "removed", &texts[0]) };
        let summary =
            format!("{verb}: {}, first {}", count(a.abs_diff(b), noun), console::truncate_str(text, 80, "…"));
        self.found.add(place, place.difference(kind, summary));
    }

    fn align(&mut self, place: &Place, a: &Blob, b: &Blob) -> Reading<()> {
        let [a, b] = [a, b].map(|blob| {
            let mut lines = lines(blob);
            std::iter::from_fn(|| lines.next().map(|line| Some(line?.0.to_vec())).transpose())
                .collect::<io::Result<Vec<_>>>()
        });
        let (a, b) = (a?, b?);
        for hunk in
            similar::capture_diff_slices_deadline(Algorithm::Myers, &a, &b, Some(Instant::now() + ALIGNING))
        {
            let (tag, old, new) = hunk.as_tag_tuple();
            let texts =
                [a.get(old.start), b.get(new.start)].map(|line| quoted(line.map_or(b"", Vec::as_slice)));
            let (place, lengths) = (at(place, old.start as u64 + 1), [old.len() as u64, new.len() as u64]);
            match tag {
                DiffTag::Equal => {}
                DiffTag::Insert | DiffTag::Delete => self.surplus(&place, lengths, "line", &texts),
                DiffTag::Replace => {
                    let lead = format!("{} became {}, first ", count(old.len(), "line"), new.len());
                    self.found.add(&place, place.change(Kind::Line, &lead, &texts[0], &texts[1]));
                }
            }
        }
        Ok(())
    }
}

fn at(place: &Place, line: u64) -> Place {
    place.at(format_args!("line {line}"))
}

pub fn encoding(blob: &Blob) -> io::Result<&'static str> {
    Ok(match blob.head(3)?[..] {
        [0xef, 0xbb, 0xbf] => "UTF-8 with a byte-order mark",
        [0xff, 0xfe, ..] => "UTF-16",
        [0xfe, 0xff, ..] => "big-endian UTF-16",
        _ => "no byte-order mark",
    })
}

/// Whether two texts are the same but for their encoding and how their lines end.
pub fn have_same_lines(a: &Blob, b: &Blob) -> io::Result<bool> {
    let (mut left, mut right) = (lines(a), lines(b));
    loop {
        match (left.next()?, right.next()?) {
            (None, None) => return Ok(true),
            (Some((a, _)), Some((b, _))) if a == b => {}
            _ => return Ok(false),
        }
    }
}

pub fn quoted(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("\"{}\"", bytes.escape_ascii()), |text| format!("{text:?}"))
}

/// `None` if more than numbers differs.
fn numbers_in(mut a: &[u8], mut b: &[u8], tolerance: Option<Tolerance>) -> Option<Tally> {
    let (mut tally, mut in_word) = (Tally::default(), false);
    while !(a.is_empty() && b.is_empty()) {
        match (!in_word).then(|| number_at(a).zip(number_at(b))).flatten() {
            Some(((left, a_rest), (right, b_rest))) => {
                tally.distance.total += 1;
                if a[..a.len() - a_rest.len()] != b[..b.len() - b_rest.len()] {
                    tally.numbers(left, right, tolerance);
                }
                (a, b, in_word) = (a_rest, b_rest, true);
            }
            None => {
                let byte = a.split_off_first().filter(|&byte| b.split_off_first() == Some(byte))?;
                in_word = byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.');
            }
        }
    }
    Some(tally)
}

fn number_at(text: &[u8]) -> Option<(Number, &[u8])> {
    matches!(text, [b'0'..=b'9', ..] | [b'-' | b'+' | b'.', b'0'..=b'9' | b'.', ..]).then_some(())?;
    let (_, length) = fast_float2::parse_partial::<f64, _>(text).ok()?;
    Some((Number::parse(&text[..length])?, &text[length..]))
}
