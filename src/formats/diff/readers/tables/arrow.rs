//! Opens Arrow IPC, as a file (which Feather is) and as a stream (which Hugging Face's datasets are). The batches and
//! their compression are packaging.
//!
//! The crate holds a batch in memory whole, whatever size it claims. So each is measured here first.

use std::io::BufReader;

use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader};

use super::columnar;
use crate::formats::{
    blob::Blob,
    diff::{
        document::ContentDocument,
        packaging::Packaging,
        readers::{
            SniffedFile,
            library::{LibrarySource, refusal},
        },
    },
    fault::{Malformed, ReadLimit, ReadResult, ensure},
};

pub const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
/// Each message starts with these bytes, and then with the length of its header.
pub const MESSAGE_MAGIC: &[u8] = b"\xff\xff\xff\xff";
const MESSAGE_PREFIX_BYTES: u64 = 8;
/// A file ends with the length of its footer, and `ARROW1`.
const FILE_END_BYTES: u64 = 10;
const LONGEST_HEADER_BYTES: u64 = 64 << 20;
const LARGEST_BATCH_BYTES: u64 = 2 << 30;

type MakeBatchReader = fn(BufReader<LibrarySource>) -> ReadResult<Box<dyn RecordBatchReader>>;

pub fn open_file(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let blob = file.blob;
    let end_start = blob.len().checked_sub(FILE_END_BYTES).ok_or(Malformed::CutShort)?;
    let footer_bytes = header_length(blob, end_start)?;
    let footer_start = end_start.checked_sub(footer_bytes).ok_or(Malformed::CutShort)?;
    let footer = blob.slice(footer_start, footer_bytes)?.head(footer_bytes)?;
    let footer = arrow_ipc::root_as_footer(&footer).map_err(refusal)?;

    let blocks = footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten();
    let mut messages = 0;
    let mut last_end = 0;
    for block in blocks {
        let start = block.offset().cast_unsigned();
        let listed_bytes = i64::from(block.metaDataLength()).saturating_add(block.bodyLength());
        let end = measure_message(blob, start)?.ok_or(Malformed::CutShort)?;
        ensure(
            end - start == listed_bytes.cast_unsigned(),
            Malformed::Unsupported("a batch of a wrong length"),
        )?;
        messages += 1;
        last_end = last_end.max(end);
    }
    // If two files are laid out alike and joined, the footer of the second leads to the batches of the first.
    ensure(messages == 0 || footer_start <= last_end + MESSAGE_PREFIX_BYTES, Malformed::UnlistedBytes)?;
    open_with(file, messages, |reader| Ok(Box::new(FileReader::try_new(reader, None).map_err(refusal)?)))
}

pub fn open_stream(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let mut messages = 0;
    let mut start = 0;
    // The mark that ends a stream may be left out.
    while start < file.blob.len() {
        let Some(end) = measure_message(file.blob, start)? else {
            ensure(start + MESSAGE_PREFIX_BYTES == file.blob.len(), Malformed::TrailingBytes)?;
            break;
        };
        // The first message is the schema.
        messages += u64::from(start > 0);
        start = end;
    }
    open_with(file, messages, |reader| Ok(Box::new(StreamReader::try_new(reader, None).map_err(refusal)?)))
}

fn open_with(
    file: SniffedFile<'_>,
    batches: u64,
    make_reader: MakeBatchReader,
) -> ReadResult<ContentDocument> {
    let source = LibrarySource::of(file.blob);
    let schema = source.call(|| Ok(make_reader(BufReader::new(source.clone()))?.schema()))?;
    let mut packaging = Packaging::default();
    packaging.note("batches", "", batches);
    columnar::document("Arrow", file, &schema, packaging, move |receiver| {
        let mut reader = source.call(|| make_reader(BufReader::new(source.clone())))?;
        while let Some(batch) = source.call(|| reader.next().transpose().map_err(refusal))? {
            receiver(batch)?;
        }
        Ok(())
    })
}

fn header_length(blob: &Blob, offset: u64) -> ReadResult<u64> {
    let mut length = [0; 4];
    blob.read_at(offset, &mut length)?;
    let length = u32::from_le_bytes(length).into();
    ensure(length <= LONGEST_HEADER_BYTES, Malformed::Unsupported("a header of more than 64 MiB"))?;
    Ok(length)
}

/// Charges the file for the message at `start`, and returns where it ends. Returns `None` for the end of a stream.
fn measure_message(blob: &Blob, start: u64) -> ReadResult<Option<u64>> {
    ensure(
        blob.slice(start, 4)?.head(4)? == MESSAGE_MAGIC,
        Malformed::Unsupported("a message with no mark"),
    )?;
    let header_bytes = header_length(blob, start + 4)?;
    if header_bytes == 0 {
        return Ok(None);
    }
    let header = blob.slice(start + MESSAGE_PREFIX_BYTES, header_bytes)?.head(header_bytes)?;
    let message = arrow_ipc::root_as_message(&header).map_err(refusal)?;
    let body_start = start + MESSAGE_PREFIX_BYTES + header_bytes;
    let body = blob.slice(body_start, message.bodyLength().cast_unsigned())?;

    let mut batch_bytes = header_bytes + body.len();
    let in_dictionary = message.header_as_dictionary_batch().and_then(|dictionary| dictionary.data());
    if let Some(batch) = message.header_as_record_batch().or(in_dictionary)
        && batch.compression().is_some()
    {
        for buffer in batch.buffers().into_iter().flatten().filter(|buffer| buffer.length() > 0) {
            // A compressed buffer starts with the length that it stands for, or with -1 if it is stored as it is.
            let mut length = [0; 8];
            body.read_at(buffer.offset().cast_unsigned(), &mut length)?;
            batch_bytes = batch_bytes.saturating_add(i64::from_le_bytes(length).max(0).cast_unsigned());
        }
    }
    if batch_bytes > LARGEST_BATCH_BYTES {
        return Err(ReadLimit::BatchSize.into());
    }
    blob.charge(batch_bytes)?;
    Ok(Some(body_start + body.len()))
}
