//! Opens Parquet files. Row groups, pages, encodings, codecs, statistics and the writer are packaging.

use std::{
    collections::BTreeSet,
    io::{BufReader, Seek as _, SeekFrom},
};

use aho_corasick::AhoCorasick;
use arrow_schema::{DataType, Field, Schema};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use parquet::{
    arrow::{
        ArrowBinaryType, ArrowStringType,
        arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder},
    },
    basic::ConvertedType,
    errors::ParquetError,
    file::{
        metadata::{ParquetMetaData, RowGroupMetaData},
        reader::{ChunkReader, Length},
    },
};

use super::{
    columnar::{self, ArrowReceiver},
    parquet_depth,
};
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
    fault::{Malformed, ReadResult, ensure},
};

pub const MAGIC: &[u8] = b"PAR1";
/// A batch has about this much decoded data, and at most [`MOST_BATCH_ROWS`] rows.
const BATCH_BYTES: i64 = 4 << 20;
const MOST_BATCH_ROWS: i64 = 8192;
/// Only the header of a page is read through a buffer.
const HEADER_BUFFER_BYTES: usize = 1024;

pub fn open(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    parquet_depth::check(file.blob)?;
    let source = LibrarySource::of(file.blob);
    let mut footer =
        source.call(|| ArrowReaderMetadata::load(&source, ArrowReaderOptions::new()).map_err(refusal))?;
    let written = source.call(|| Ok(written_schema(footer.metadata()).unwrap_or_else(Schema::empty)))?;
    // A view of a text does not copy that text out of a dictionary for each row. But it loses the dictionary's order.
    if !written.fields().iter().any(|field| field.dict_is_ordered() == Some(true)) {
        let options = ArrowReaderOptions::new()
            .with_arrow_string_type(Some(ArrowStringType::Utf8View))
            .with_arrow_binary_type(Some(ArrowBinaryType::BinaryView));
        footer = source
            .call(|| ArrowReaderMetadata::try_new(footer.metadata().clone(), options).map_err(refusal))?;
    }
    let mut chunks = footer.metadata().row_groups().iter().flat_map(RowGroupMetaData::columns);
    ensure(
        chunks.all(|chunk| chunk.file_path().is_none()),
        Malformed::Unsupported("columns in other files"),
    )?;

    // The crate drops the months of an interval.
    let mut columns = footer.parquet_schema().columns().iter();
    let has_interval = columns.any(|column| column.converted_type() == ConvertedType::INTERVAL);
    ensure(!has_interval, Malformed::Unsupported("a column of intervals"))?;
    check_is_one_file(file.blob, footer.metadata())?;

    let packaging = packaging_of(footer.metadata());
    let schema = as_written(footer.schema(), &written);
    columnar::document("Parquet", file, &schema, packaging, move |receiver| {
        read_rows(&source, &footer, receiver)
    })
}

/// If two files are laid out alike and joined, the footer of the second leads to the rows of the first. The joint
/// then lies after those rows.
fn check_is_one_file(blob: &Blob, footer: &ParquetMetaData) -> ReadResult<()> {
    let mut rows_end = 0;
    for chunk in footer.row_groups().iter().flat_map(RowGroupMetaData::columns) {
        let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
        rows_end = rows_end.max(start.saturating_add(chunk.compressed_size()).cast_unsigned());
    }
    let rest = blob.slice(rows_end, blob.len().saturating_sub(rows_end))?;
    let joint = AhoCorasick::new([MAGIC.repeat(2)]).expect("one short pattern can be sought");
    match joint.stream_find_iter(rest).next().transpose()? {
        Some(_) => Err(Malformed::UnlistedBytes.into()),
        None => Ok(()),
    }
}

/// Parquet has no time zones and no ordered categories, so Arrow's writers note their own schema in the metadata. The
/// crate takes a zone from there only if the writer has kept the unit of the time, but pyarrow always does.
fn as_written(read: &Schema, written: &Schema) -> Schema {
    let mut fields: Vec<_> = read.fields().iter().map(|field| Field::clone(field)).collect();
    for (field, written) in fields.iter_mut().zip(written.fields()) {
        if let (DataType::Timestamp(unit, Some(_)), DataType::Timestamp(_, zone @ Some(_))) =
            (field.data_type(), written.data_type())
        {
            field.set_data_type(DataType::Timestamp(*unit, zone.clone()));
        }
        *field = field.clone().with_dict_is_ordered(written.dict_is_ordered() == Some(true));
    }
    Schema::new_with_metadata(fields, read.metadata.clone())
}

fn written_schema(footer: &ParquetMetaData) -> Option<Schema> {
    let entry =
        footer.file_metadata().key_value_metadata()?.iter().find(|entry| entry.key == "ARROW:schema")?;
    let message = BASE64_STANDARD.decode(entry.value.as_ref()?).ok()?;
    arrow_ipc::convert::try_schema_from_ipc_buffer(&message).ok()
}

fn packaging_of(footer: &ParquetMetaData) -> Packaging {
    let mut codecs = BTreeSet::new();
    for chunk in footer.row_groups().iter().flat_map(RowGroupMetaData::columns) {
        codecs.insert(format!("{:?}", chunk.compression_codec()).to_lowercase());
    }
    let mut packaging = Packaging::default();
    packaging.note("writer", "", footer.file_metadata().created_by().unwrap_or("unnamed"));
    packaging.note("row groups", "", footer.num_row_groups());
    packaging.note("codec", "", Vec::from_iter(codecs).join(", "));
    packaging
}

fn read_rows(
    source: &LibrarySource,
    footer: &ArrowReaderMetadata,
    receiver: &mut ArrowReceiver<'_>,
) -> ReadResult<()> {
    for (position, group) in footer.metadata().row_groups().iter().enumerate() {
        let mut batches = source.call(|| {
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source.clone(), footer.clone());
            builder
                .with_row_groups(vec![position])
                .with_batch_size(batch_rows(group))
                .build()
                .map_err(refusal)
        })?;
        let mut rows = 0;
        while let Some(batch) = source.call(|| batches.next().transpose().map_err(refusal))? {
            rows += batch.num_rows() as i64;
            receiver(batch)?;
        }
        // Another reader would go by the footer, and so see other rows.
        ensure(rows == group.num_rows(), Malformed::Unsupported("a row group with a wrong count of rows"))?;
    }
    Ok(())
}

fn batch_rows(group: &RowGroupMetaData) -> usize {
    // An encoded value may take next to no room, but a decoded one takes about eight bytes.
    let values = group.columns().iter().fold(0_i64, |sum, chunk| sum.saturating_add(chunk.num_values()));
    let group_bytes = group.total_byte_size().max(values.saturating_mul(8));
    let row_bytes = group_bytes / group.num_rows().max(1);
    (BATCH_BYTES / row_bytes.max(1)).clamp(1, MOST_BATCH_ROWS) as usize
}

impl Length for LibrarySource {
    fn len(&self) -> u64 {
        self.blob.len()
    }
}

impl ChunkReader for LibrarySource {
    type T = BufReader<Self>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        let mut reader = self.clone();
        reader.seek(SeekFrom::Start(start))?;
        Ok(BufReader::with_capacity(HEADER_BUFFER_BYTES, reader))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if length as u64 > self.blob.len() {
            return Err(ParquetError::EOF("a part is longer than the file".to_owned()));
        }
        let mut bytes = vec![0; length];
        self.read_at(start, &mut bytes)?;
        Ok(bytes.into())
    }
}
