//! Reads a CSV file one row at a time. Cells are content. Separators, quotes, line endings, blank lines, the
//! encoding and volatile columns are packaging.

use std::{
    cell::Cell,
    collections::BTreeSet,
    io::{self, BufReader, Read},
    rc::Rc,
};

use csv::{ByteRecord, ReaderBuilder};
use ledger_schema::ContentVersion;
use rayon::slice::ParallelSliceMut as _;

use super::{csv_quotes, row_order};
use crate::{
    base::os::files,
    formats::{
        blob::Blob,
        diff::{Terms, pointer, version::V2},
        fault::{Malformed, ReadFault, ReadLimit, ReadResult, ensure},
        separator,
    },
};

const LONGEST_ROW_BYTES: usize = 16 << 20;
/// Rows are sorted in memory, of which they may take about this much.
const LARGEST_SORTED_BYTES: usize = 512 << 20;
/// The separator is told from this much of a file.
const SNIFFED_BYTES: u64 = 64 << 10;

/// Stands in place of each cell of a volatile column.
const VOLATILE_CELL: &[u8] = b"";

/// A file that was found to be a table.
pub struct CsvTable {
    pub blob: Blob,
    separator: u8,
    /// If this is false, a quote is a character like any other.
    has_quoting: bool,
}

impl CsvTable {
    /// Returns `None` for a single column, where a blank line is an empty cell and so cannot be packaging.
    pub fn open(blob: &Blob, version: ContentVersion) -> ReadResult<Option<Self>> {
        let mut start = Vec::new();
        files::decoded(blob.reader()).take(SNIFFED_BYTES).read_to_end(&mut start)?;
        let Some(separator) = separator::most_used_in_header(&start) else { return Ok(None) };
        let text = BufReader::new(files::decoded(blob.reader()));
        let has_quoting = version < V2 || csv_quotes::are_sound(text, separator)?;
        // Many programs write tabs with no quoting at all. Among commas, a stray quote leaves the cells in doubt.
        ensure(has_quoting || separator == b'\t', Malformed::StrayQuote)?;
        Ok(Some(Self { blob: blob.clone(), separator, has_quoting }))
    }
}

pub struct CsvRows<'a> {
    reader: csv::Reader<Box<dyn Read>>,
    /// How much has been read for the present row. The [`RowLimiter`] inside `reader` shares it.
    row_bytes: Rc<Cell<usize>>,
    terms: Terms<'a>,
    /// This is `None` until the header has been read.
    volatile_columns: Option<BTreeSet<usize>>,
    /// The rows that are still to come, once they have been sorted.
    sorted: Option<std::vec::IntoIter<ByteRecord>>,
    pub separator: u8,
    /// The row that was read last. It is empty after the end.
    pub row: ByteRecord,
}

impl<'a> CsvRows<'a> {
    pub fn of(table: &CsvTable, terms: Terms<'a>) -> Self {
        let CsvTable { ref blob, separator, has_quoting } = *table;
        let row_bytes = Rc::default();
        let text: Box<dyn Read> =
            Box::new(RowLimiter { text: files::decoded(blob.reader()), row_bytes: Rc::clone(&row_bytes) });
        let mut reader =
            ReaderBuilder::new().delimiter(separator).quoting(has_quoting).flexible(true).from_reader(text);
        // With this, the reader gives the first row like any other, and keeps no two copies of it.
        reader.set_byte_headers(ByteRecord::new());
        Self {
            reader,
            row_bytes,
            terms,
            volatile_columns: None,
            sorted: None,
            separator,
            row: ByteRecord::new(),
        }
    }

    /// Reads the next row. Returns false if there is none.
    pub fn advance(&mut self) -> ReadResult<bool> {
        // The first row may be a header, and keeps its place.
        let is_at_start = self.volatile_columns.is_none();
        if !self.terms.unordered || is_at_start {
            return self.advance_in_file();
        }
        if self.sorted.is_none() {
            self.sorted = Some(self.sorted_rest()?.into_iter());
        }
        let next = self.sorted.as_mut().and_then(Iterator::next);
        let has_row = next.is_some();
        self.row = next.unwrap_or_default();
        Ok(has_row)
    }

    fn sorted_rest(&mut self) -> ReadResult<Vec<ByteRecord>> {
        let mut rows = Vec::new();
        let mut room_bytes = LARGEST_SORTED_BYTES;
        while self.advance_in_file()? {
            let cells = self.row.as_slice().len();
            room_bytes =
                room_bytes.checked_sub(128 + cells + 8 * self.row.len()).ok_or(ReadLimit::UnorderedRows)?;
            // A clone would have all the room that the longest row has needed.
            let mut row = ByteRecord::with_capacity(cells, self.row.len());
            row.extend(&self.row);
            rows.push(row);
        }
        rows.par_sort_unstable_by(row_order::compare);
        Ok(rows)
    }

    fn advance_in_file(&mut self) -> ReadResult<bool> {
        self.row_bytes.set(0);
        if !self.reader.read_byte_record(&mut self.row)? {
            return Ok(false);
        }
        match &self.volatile_columns {
            None => self.volatile_columns = Some(self.find_volatile_columns()),
            Some(columns) if columns.is_empty() => {}
            Some(columns) => {
                let cells = self.row.iter().enumerate();
                let kept =
                    cells.map(|(column, cell)| if columns.contains(&column) { VOLATILE_CELL } else { cell });
                self.row = kept.collect();
            }
        }
        Ok(true)
    }

    /// Takes the present row for the header, and returns the columns that a volatile pointer names.
    pub fn find_volatile_columns(&self) -> BTreeSet<usize> {
        let mut columns = BTreeSet::new();
        for (column, name) in self.row.iter().enumerate() {
            if pointer::names_column(self.terms, &String::from_utf8_lossy(name)) {
                columns.insert(column);
            }
        }
        columns
    }

    pub fn cells(&self) -> Vec<&[u8]> {
        self.row.iter().collect()
    }

    /// Returns the cells of the row with separators between them, for a report.
    pub fn text(&self) -> Vec<u8> {
        self.cells().join(&self.separator)
    }
}

/// Stops the reading of a row that is too long. An unclosed quote would make one row of all the rest of a file.
struct RowLimiter<R> {
    text: R,
    row_bytes: Rc<Cell<usize>>,
}

impl<R: Read> Read for RowLimiter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes.get() > LONGEST_ROW_BYTES {
            return Err(ReadFault::from(ReadLimit::RowLength).into());
        }
        let read = self.text.read(buffer)?;
        self.row_bytes.set(self.row_bytes.get() + read);
        Ok(read)
    }
}
