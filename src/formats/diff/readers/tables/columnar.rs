//! Has what Parquet and Arrow's own files share: an Arrow schema, its metadata, and batches of arrays.
//!
//! What a writer says of itself in the metadata is packaging, and so is a value that is only a date with a time of day.
//! All other metadata is content, since a stage may keep a result there.

use std::sync::Arc;

use arrow_array::{RecordBatch, cast::AsArray as _};
use arrow_schema::{DataType, Schema};
use serde_json::Value;

use crate::formats::{
    blob::Blob,
    diff::{
        document::{self, ContentDocument, ContentFields, ContentNode},
        packaging::Packaging,
        readers::{SniffedFile, json},
        typed::{self, BatchReceiver, ColumnValues, RowBatch, TypedColumn, TypedTable},
    },
    fault::ReadResult,
};

/// Keys that start so hold a writer's version, or the schema again in the writer's own terms.
const WRITERS_KEYS: [&str; 7] = [
    "ARROW:schema",
    "PARQUET:field_id",
    "_PL_",
    "org.apache.spark.",
    "parquet.avro.schema",
    "writer.model.name",
    "content_defined_chunking",
];

/// Makes the document of a table that has `schema`, and whose rows `source` reads.
pub fn document(
    format: &'static str,
    file: SniffedFile<'_>,
    schema: &Schema,
    mut packaging: Packaging,
    source: impl Fn(&mut BatchReceiver<'_>) -> ReadResult<()> + Send + Sync + 'static,
) -> ReadResult<ContentDocument> {
    let mut metadata = ContentFields::new();
    for (key, value) in &schema.metadata {
        add_metadata(key.clone(), key, value, &mut metadata, &mut packaging);
    }
    let mut columns = Vec::new();
    for field in schema.fields() {
        for (key, value) in field.metadata() {
            add_metadata(
                format!("{key} of column {}", field.name()),
                key,
                value,
                &mut metadata,
                &mut packaging,
            );
        }
        let type_name = typed::arrow_type_name(field.data_type());
        columns.push(TypedColumn { name: field.name().clone(), type_name });
    }
    let table = TypedTable { columns, first_row: 1, file: file.blob.clone(), source: Arc::new(source) };
    let root = ContentFields::from([
        ("metadata".to_owned(), ContentNode::Map(metadata)),
        (typed::ONLY_TABLE.to_owned(), table.into()),
    ]);
    Ok(json::document(format, ContentNode::Map(root), file.terms, packaging))
}

fn add_metadata(
    name: String,
    key: &str,
    value: &str,
    metadata: &mut ContentFields,
    packaging: &mut Packaging,
) {
    if WRITERS_KEYS.iter().any(|start| key.starts_with(start)) {
        return;
    }
    if key == "pandas"
        && let Ok(Value::Object(described)) = serde_json::from_str(value)
    {
        add_pandas_index(described.get("index_columns"), metadata);
        if let Some(Value::Object(attributes)) = described.get("attributes")
            && !attributes.is_empty()
        {
            let spelled = Value::Object(attributes.clone()).to_string();
            document::insert(metadata, "pandas attributes".to_owned(), ContentNode::text(&spelled));
        }
        packaging.note("pandas version", "", described.get("pandas_version").unwrap_or(&Value::Null));
    } else if is_date_with_time(value) {
        packaging.note("metadata", &name, value);
    } else {
        document::insert(metadata, name, ContentNode::text(value));
    }
}

/// pandas keeps an index that is a range only in the metadata. One that counts the rows from 0 says nothing.
fn add_pandas_index(index_columns: Option<&Value>, metadata: &mut ContentFields) {
    let Some(Value::Array(levels)) = index_columns else { return };
    for level in levels {
        let counts_rows = level["start"] == 0 && level["step"] == 1 && level["name"].is_null();
        if !counts_rows {
            document::insert(metadata, "pandas index".to_owned(), ContentNode::text(&level.to_string()));
        }
    }
}

/// Whether a text is nothing but a date and a time of day, as in `2024-05-01T12:00:00.25+02:00`.
fn is_date_with_time(text: &str) -> bool {
    let form: String = text.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    match form.replacen(' ', "T", 1).strip_prefix("0000-00-00T00:00:00") {
        Some(rest) => {
            let zone = rest.strip_prefix('.').map_or(rest, |fraction| fraction.trim_start_matches('0'));
            matches!(zone, "" | "Z" | "+00:00" | "-00:00" | "+0000" | "-0000")
        }
        None => false,
    }
}

/// Takes a batch that was read from `file`.
pub fn row_batch(batch: RecordBatch, file: &Blob) -> ReadResult<RowBatch> {
    let mut columns = Vec::new();
    for array in batch.columns() {
        // Any number of views may show the same long text.
        let viewed_bytes: u64 = match array.data_type() {
            DataType::Utf8View => array.as_string_view().lengths().map(u64::from).sum(),
            DataType::BinaryView => array.as_binary_view().lengths().map(u64::from).sum(),
            _ => 0,
        };
        file.charge(viewed_bytes / 64)?;
        columns.push(ColumnValues::Arrow(array.clone()));
    }
    Ok(RowBatch { rows: batch.num_rows(), columns })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_date_with_a_time_is_taken_for_the_time_of_writing() {
        assert!(
            is_date_with_time("2024-05-01 12:00:00.123456") && is_date_with_time("2024-05-01T12:00:00+02:00")
        );
        assert!(!is_date_with_time("2024-05-01") && !is_date_with_time("2024-05-01 12:00:00 0.91"));
    }
}
