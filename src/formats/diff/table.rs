//! CSV, by row and column. Cells are content. Separators, quotes, line endings and the encoding are packaging.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    io::{self, Read},
    rc::Rc,
};

use csv::{ByteRecord, ReaderBuilder};
use ledger_schema::body::DifferenceKind as Kind;

use super::{
    blob::{self, Blob},
    comparison::{Place, share},
    fault::{Fault, Reading},
    numbers::Number,
    text::{self, Bag, Changes},
    walk::Walk,
};
use crate::base::os::files;

const LONGEST_ROW_BYTES: usize = 16 << 20;

/// Reads one row at a time. Blank lines are no rows.
pub struct Rows {
    reader: csv::Reader<Box<dyn Read>>,
    read_bytes: Rc<Cell<usize>>,
    separator: u8,
    pub row: ByteRecord,
}

/// An unclosed quote would make one row of all the rest.
struct Metered<R>(R, Rc<Cell<usize>>);

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() > LONGEST_ROW_BYTES {
            return Err(Fault::past_limit("a row is longer than 16 MiB, or a quote is not closed").into());
        }
        self.0.read(buffer).inspect(|read| self.1.update(|bytes| bytes + read))
    }
}

/// The one that the header uses most. `None` for a single column, where a blank line is an empty cell.
pub fn separator(blob: &Blob) -> Reading<Option<u8>> {
    let mut start = Vec::new();
    files::decoded(blob.reader()).take(1 << 16).read_to_end(&mut start)?;
    let header =
        start.trim_ascii_start().split(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default();
    let unquoted = header.split(|&byte| byte == b'"').step_by(2).flatten();
    let uses = |separator: &u8| unquoted.clone().filter(|&byte| byte == separator).count();
    Ok(b";\t,".iter().copied().max_by_key(uses).filter(|separator| uses(separator) > 0))
}

impl Rows {
    pub fn of(blob: &Blob) -> Reading<Self> {
        let separator = separator(blob)?.unwrap_or(b',');
        let read_bytes = Rc::default();
        let text: Box<dyn Read> = Box::new(Metered(files::decoded(blob.reader()), Rc::clone(&read_bytes)));
        let reader =
            ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text);
        Ok(Self { reader, read_bytes, separator, row: ByteRecord::new() })
    }

    pub fn advance(&mut self) -> Reading<bool> {
        self.read_bytes.set(0);
        self.reader.read_byte_record(&mut self.row).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error.into(),
            other => Fault::malformed(format_args!("{other:?}")),
        })
    }

    fn text(&self) -> Vec<u8> {
        self.row.iter().collect::<Vec<_>>().join(&self.separator)
    }
}

impl Walk<'_> {
    pub fn tables(&mut self, place: &Place, a: &Blob, b: &Blob) -> Reading<()> {
        let (mut left, mut right, before) = (Rows::of(a)?, Rows::of(b)?, self.found.count());
        let (mut columns, mut surplus) = (BTreeMap::<(usize, bool), Changes>::new(), Changes::default());
        let (mut names, mut partners, mut bags) = (Vec::new(), None, <[Bag; 2]>::default());
        for row in 1.. {
            let present = [left.advance()?, right.advance()?];
            for (bag, rows) in
                bags.iter_mut().zip([&left, &right]).zip(present).filter_map(|(pair, is)| is.then_some(pair))
            {
                bag.add(rows.row.iter().collect::<Vec<_>>());
            }
            match present {
                [false, false] => break,
                [true, true] => {}
                _ => {
                    surplus.add(row, &left.text(), &right.text());
                    continue;
                }
            }
            if row == 1 && left.row.iter().any(|cell| Number::parse(cell.trim_ascii()).is_none()) {
                names = left.row.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
                partners = self.match_columns(place, &left.row, &right.row);
            }
            for column in 0..partners.as_ref().map_or(left.row.len().max(right.row.len()), Vec::len) {
                let Some(partner) = partners.as_ref().map_or(Some(column), |partners| partners[column])
                else {
                    continue;
                };
                let (a, b) = (left.row.get(column), right.row.get(partner));
                if a == b {
                    continue;
                }
                let number = |cell: Option<&[u8]>| Number::parse(cell?.trim_ascii());
                let numbers = number(a).zip(number(b));
                let changes = columns.entry((column, numbers.is_some())).or_default();
                changes.add(row, a.unwrap_or(b"(no cell)"), b.unwrap_or(b"(no cell)"));
                numbers.inspect(|&(a, b)| changes.tally.numbers(a, b, self.terms.tolerance()));
            }
        }

        let fails = |(&(_, are_numbers), changes): (&(usize, bool), &Changes)| {
            !are_numbers || changes.tally.beyond > 0
        };
        if bags[0] == bags[1] && columns.iter().any(fails) {
            let (row, [a, b]) =
                columns.into_values().filter_map(|changes| changes.first).min().expect("a cell differs");
            self.found.add(
                place,
                place.at(format_args!("row {row}")).change(
                    Kind::Order,
                    "the same rows in another order, first ",
                    &a,
                    &b,
                ),
            );
            return Ok(());
        }
        let cells = bags[0].count.min(bags[1].count).saturating_sub((!names.is_empty()).into());
        for ((column, are_numbers), mut changes) in columns {
            let (row, [a, b]) = changes.first.expect("a cell differs");
            let name = names
                .get(column)
                .filter(|name| !name.is_empty())
                .cloned()
                .unwrap_or_else(|| (column + 1).to_string());
            let lead =
                format!("{}, first in row {row}: ", share(changes.count, cells.max(changes.count), "cell"));
            let difference = place.at(format_args!("column {name}")).change(Kind::Column, &lead, &a, &b);
            changes.tally.distance.total = cells.max(changes.count);
            if are_numbers {
                self.found.add_numbers(place, difference, &changes.tally)
            } else {
                self.found.add(place, difference)
            }
        }
        if let Some((row, texts)) = &surplus.first {
            self.surplus(&place.at(format_args!("row {row}")), bags.map(|bag| bag.count), "row", texts);
        }
        if self.found.count() == before && blob::first_difference(a, b)?.is_some() {
            let summary = match () {
                () if left.separator != right.separator => "the separator only",
                () if text::encoding(a)? != text::encoding(b)? => "encoding only",
                () if text::have_same_lines(a, b)? => "line endings only",
                () => "quoting or blank lines only",
            };
            self.found.add(place, place.difference(Kind::Packaging, summary));
        }
        Ok(())
    }

    /// Where each column of the first is in the second, if their headers differ and have names in common.
    fn match_columns(&mut self, place: &Place, a: &ByteRecord, b: &ByteRecord) -> Option<Vec<Option<usize>>> {
        let [in_left, in_right] = [a, b].map(|header| header.iter().zip(0..).collect::<HashMap<_, usize>>());
        let partners: Vec<_> = a.iter().map(|name| in_right.get(name).copied()).collect();
        // Columns that were only renamed, or that may be a first row of data, go by position.
        let stay = a.len() == b.len()
            && partners.iter().enumerate().all(|(column, partner)| partner.is_none_or(|at| at == column));
        if stay || (in_left.len(), in_right.len()) != (a.len(), b.len()) {
            return None;
        }
        let before = self.found.count();
        for (header, others, kind, word) in
            [(a, &in_right, Kind::Removed, "removed"), (b, &in_left, Kind::Added, "added")]
        {
            for name in header.iter().filter(|name| !others.contains_key(name)) {
                self.found.add(
                    place,
                    place.at(format_args!("column {}", String::from_utf8_lossy(name))).difference(kind, word),
                );
            }
        }
        if self.found.count() == before {
            self.found.add(place, place.difference(Kind::Order, "the same columns in another order"));
        }
        Some(partners)
    }
}
