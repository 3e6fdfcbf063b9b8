//! Has what Parquet and Arrow's own files share: an Arrow schema, its metadata, and batches of arrays.
//!
//! What a writer says of itself in the metadata is packaging, and so is the time of writing. All other metadata is
//! content, since a stage may keep a result there.

use std::sync::Arc;

use arrow_array::{RecordBatch, cast::AsArray as _};
use arrow_schema::{DataType, Field, Schema};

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

pub type ArrowReceiver<'a> = dyn FnMut(RecordBatch) -> ReadResult<()> + 'a;

/// Makes the document of a table that has `schema`, and whose rows `source` reads.
pub fn document(
    format: &'static str,
    file: SniffedFile<'_>,
    schema: &Schema,
    mut packaging: Packaging,
    source: impl Fn(&mut ArrowReceiver<'_>) -> ReadResult<()> + Send + Sync + 'static,
) -> ReadResult<ContentDocument> {
    let mut metadata = ContentFields::new();
    for (key, value) in &schema.metadata {
        add_metadata(key.clone(), key, value, &mut metadata, &mut packaging);
    }
    let mut columns = Vec::new();
    for field in schema.fields() {
        add_field_metadata(field, &format!("column {}", field.name()), &mut metadata, &mut packaging);
        let type_name = typed::arrow_type_name(field.data_type());
        columns.push(TypedColumn { name: field.name().clone(), type_name });
    }
    let are_ranked: Vec<_> =
        schema.fields().iter().map(|field| field.dict_is_ordered() == Some(true)).collect();
    let charged = file.blob.clone();
    let source = move |receiver: &mut BatchReceiver<'_>| {
        source(&mut |batch| receiver(row_batch(&batch, &are_ranked, &charged)?))
    };
    let table = TypedTable { columns, first_row: 1, file: file.blob.clone(), source: Arc::new(source) };
    let root = ContentFields::from([
        ("metadata".to_owned(), ContentNode::Map(metadata)),
        (typed::ONLY_TABLE.to_owned(), table.into()),
    ]);
    Ok(ContentDocument::of_values(format, ContentNode::Map(root), file.terms, packaging))
}

/// Adds the metadata of a column, and of the fields inside it.
fn add_field_metadata(field: &Field, place: &str, metadata: &mut ContentFields, packaging: &mut Packaging) {
    for (key, value) in field.metadata() {
        add_metadata(format!("{key} of {place}"), key, value, metadata, packaging);
    }
    match field.data_type() {
        DataType::Struct(parts) => {
            for part in parts {
                add_field_metadata(part, &format!("{place}.{}", part.name()), metadata, packaging);
            }
        }
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => {
            add_field_metadata(item, &format!("{place}[]"), metadata, packaging);
        }
        _ => {}
    }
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
    let says_when_written =
        ["creat", "writ", "generat", "export", "saved"].iter().any(|word| key.to_lowercase().contains(word));
    if key == "pandas"
        && let Ok(ContentNode::Map(described)) = json::parse_tree(value.as_bytes())
    {
        add_pandas_values(described, metadata, packaging);
    } else if says_when_written && is_date_with_time(value) {
        packaging.note("metadata", &name, value);
    } else {
        document::insert(metadata, name, ContentNode::text(value));
    }
}

/// pandas keeps a frame's `attrs`, the name of its columns, and an index that is a range only in the metadata.
fn add_pandas_values(mut described: ContentFields, metadata: &mut ContentFields, packaging: &mut Packaging) {
    if let Some(version) = described.get("pandas_version") {
        packaging.note("pandas version", "", version.brief());
    }
    if let Some(ContentNode::Map(attributes)) = described.remove("attributes")
        && !attributes.is_empty()
    {
        document::insert(metadata, "pandas attributes".to_owned(), ContentNode::Map(attributes));
    }
    if let Some(ContentNode::List(levels)) = described.remove("column_indexes") {
        for level in levels {
            if let ContentNode::Map(mut level) = level
                && let Some(name) = level.remove("name").filter(|name| name.as_atom() != Some("null"))
            {
                document::insert(metadata, "pandas name of the columns".to_owned(), name);
            }
        }
    }
    let Some(ContentNode::List(levels)) = described.remove("index_columns") else { return };
    for level in levels {
        // An index that counts the rows from 0 says nothing.
        let counts_rows = match &level {
            ContentNode::Map(range) => [("start", "0"), ("step", "1"), ("name", "null")]
                .iter()
                .all(|(key, usual)| range.get(*key).is_some_and(|value| value.brief() == *usual)),
            _ => false,
        };
        if !counts_rows {
            document::insert(metadata, "pandas index".to_owned(), level);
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
fn row_batch(batch: &RecordBatch, are_ranked: &[bool], file: &Blob) -> ReadResult<RowBatch> {
    let mut columns = Vec::new();
    for (array, &is_ranked) in batch.columns().iter().zip(are_ranked) {
        // Any number of views may show the same long text.
        let viewed_bytes: u64 = match array.data_type() {
            DataType::Utf8View => array.as_string_view().lengths().map(u64::from).sum(),
            DataType::BinaryView => array.as_binary_view().lengths().map(u64::from).sum(),
            _ => 0,
        };
        file.charge(viewed_bytes / 64)?;
        if is_ranked {
            columns.push(ColumnValues::Ranked(array.clone()));
        } else {
            columns.push(ColumnValues::Arrow(array.clone()));
        }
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
