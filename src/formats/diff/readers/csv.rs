//! Reads a CSV file one row at a time. Cells are content. Separators, quotes, line endings, blank lines and the
//! encoding are packaging.

use std::{
    cell::Cell,
    io::{self, Read},
    rc::Rc,
};

use csv::{ByteRecord, ReaderBuilder};

use crate::{
    base::os::files,
    formats::{
        blob::Blob,
        fault::{ReadFault, ReadLimit, ReadResult},
        separator,
    },
};

const LONGEST_ROW_BYTES: usize = 16 << 20;
/// The separator is told from this much of a file.
const SNIFFED_BYTES: u64 = 64 << 10;

/// Returns the separator of a table. Returns `None` for a single column, where a blank line is an empty cell and
/// so cannot be packaging.
pub fn separator_of(blob: &Blob) -> ReadResult<Option<u8>> {
    let mut start = Vec::new();
    files::decoded(blob.reader()).take(SNIFFED_BYTES).read_to_end(&mut start)?;
    Ok(separator::most_used_in_header(&start))
}

pub struct CsvRows {
    reader: csv::Reader<Box<dyn Read>>,
    /// How much has been read for the present row. The [`RowLimiter`] inside `reader` shares it.
    row_bytes: Rc<Cell<usize>>,
    pub separator: u8,
    /// The row that was read last. It is empty after the end.
    pub row: ByteRecord,
}

impl CsvRows {
    pub fn of(blob: &Blob) -> ReadResult<Self> {
        let separator = separator_of(blob)?.unwrap_or(b',');
        let row_bytes = Rc::default();
        let text: Box<dyn Read> =
            Box::new(RowLimiter { text: files::decoded(blob.reader()), row_bytes: Rc::clone(&row_bytes) });
        let reader =
            ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text);
        Ok(Self { reader, row_bytes, separator, row: ByteRecord::new() })
    }

    /// Reads the next row. Returns false if there is none.
    pub fn advance(&mut self) -> ReadResult<bool> {
        self.row_bytes.set(0);
        Ok(self.reader.read_byte_record(&mut self.row)?)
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
