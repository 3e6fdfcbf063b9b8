//! Tells a file's format, and opens it as a document. The format goes by the bytes. Only CSV, YAML, TOML, a single
//! line of JSON Lines and a pickle of protocol 0 or 1 go by the name.

mod binary;
mod compressed;
pub mod csv;
mod csv_quotes;
pub mod folder;
pub mod json;
mod lasting_names;
mod library;
mod models;
mod npy;
pub mod onnx;
mod pickle;
mod python;
mod records;
pub mod reports;
mod row_order;
mod safetensors;
mod tables;
mod tar;
mod torch;
mod zip;

use ledger_schema::ContentVersion;

use self::{
    csv::CsvTable,
    models::{gguf, hdf5, ubjson},
    reports::{events, image, pdf, settings, svg},
    tables::{arrow, parquet, sqlite},
};
use super::{
    Terms,
    document::{ContentBody, ContentDocument, ContentNode, FormatDoubt, MemberFile},
    packaging::Packaging,
    version::{NEWEST, V1, V2},
};
use crate::formats::{
    blob::Blob,
    fault::{ReadFault, ReadResult},
};

/// The format is told from this much of a file.
const SNIFFED_BYTES: u64 = 8192;

/// A file is read as the first of these formats that its version has and that its start suggests. A row of a released
/// version never changes. To add a format, add a row with the newest version.
#[rustfmt::skip]
const FORMATS: &[FileFormat] = &[
    // Safetensors comes first, since the length that starts it may look like any other start.
    sure(V1, "safetensors", |file| safetensors::may_start(file.head, file.blob.len()), |file| safetensors::open(file.blob)),
    sure(V1, "tar", |file| tar::may_start(file.head), |file| tar::open(file.blob)),
    sure(V1, "gzip", |file| file.head.starts_with(compressed::GZIP_MAGIC), compressed::open_gzip),
    sure(V1, "zip", |file| zip::may_start(file.head), |file| zip::open(file.blob, file.terms)),
    sure(V1, "NumPy", |file| npy::may_start(file.head), |file| npy::open(file.blob, file.terms.version)),
    sure(V1, "PyTorch", |file| torch::may_start_legacy(file.head), |file| torch::open_legacy(file.blob, file.terms.version)),
    // These come before ONNX and JSON, since a file of theirs may start as one of those does.
    sure(V2, "TensorBoard", events::may_start, events::open),
    unsure(V2, "UBJSON", &[".ubj"], |file| ubjson::may_start(file) && !is_text(file.head), ubjson::open),
    sure(V2, "YAML", |file| is_text(file.head) && names_yaml(file.name, file.terms.version), settings::open_yaml),
    sure(V2, "TOML", |file| is_text(file.head) && names_toml(file.name, file.terms.version), settings::open_toml),
    unsure(V1, "ONNX", &[".onnx"], |file| onnx::may_start(file.head), |file| onnx::open(file.blob)),
    sure(V1, "JSON Lines", may_be_json_lines, |file| json::open_lines(file.blob, file.terms)),
    unsure(V1, "JSON", &[".json"], |file| json::may_start(file.head), |file| json::open(file.blob, file.terms)),
    sure(V2, "zstd", compressed::may_start_zstd, compressed::open_zstd),
    sure(V2, "xz", |file| file.head.starts_with(compressed::XZ_MAGIC), compressed::open_xz),
    sure(V2, "bzip2", compressed::may_start_bzip2, compressed::open_bzip2),
    sure(V2, "LZ4", |file| file.head.starts_with(compressed::LZ4_MAGIC), compressed::open_lz4),
    unsure(V2, "LZMA", &[".lzma", ".pkl", ".joblib"], |file| file.head.starts_with(compressed::LZMA_START), compressed::open_lzma),
    unsure(V2, "zlib", &[".z", ".zlib", ".pkl", ".joblib"], compressed::may_start_zlib, compressed::open_zlib),
    sure(V2, "Parquet", |file| file.head.starts_with(parquet::MAGIC) && !is_text(file.head), parquet::open),
    sure(V2, "Arrow", |file| file.head.starts_with(arrow::FILE_MAGIC), arrow::open_file),
    unsure(V2, "Arrow", &[".arrow", ".arrows"], |file| file.head.starts_with(arrow::MESSAGE_MAGIC), arrow::open_stream),
    sure(V2, "SQLite", |file| file.head.starts_with(sqlite::MAGIC), sqlite::open),
    sure(V2, "HDF5", |file| file.head.starts_with(hdf5::MAGIC), hdf5::open),
    sure(V2, "GGUF", gguf::may_start, gguf::open),
    sure(V2, "PNG", |file| file.head.starts_with(image::PNG_MAGIC), image::open_png),
    sure(V2, "JPEG", |file| file.head.starts_with(image::JPEG_MAGIC), image::open_jpeg),
    sure(V2, "PDF", |file| file.head.starts_with(pdf::MAGIC), pdf::open),
    sure(V2, "SVG", svg::may_start, svg::open),
    unsure(V2, "a pickle", &[".pkl", ".pickle", ".joblib"], python::may_start, python::open),
];

/// A file whose format is being told.
#[derive(Clone, Copy)]
pub struct SniffedFile<'a> {
    blob: &'a Blob,
    head: &'a [u8],
    name: &'a str,
    terms: Terms<'a>,
}

type Sniffer = fn(SniffedFile<'_>) -> bool;
type Opener = fn(SniffedFile<'_>) -> ReadResult<ContentDocument>;

struct FileFormat {
    /// The first version of the content digest that opens it.
    since: ContentVersion,
    name: &'static str,
    /// The user hears that a file is not valid in this format only if the file's name has one of these endings.
    endings: &'static [&'static str],
    may_start: Sniffer,
    open: Opener,
}

/// Describes a format that no file starts as by chance, so that a file of any name is expected to be valid in it.
const fn sure(since: ContentVersion, name: &'static str, may_start: Sniffer, open: Opener) -> FileFormat {
    FileFormat { since, name, endings: &[""], may_start, open }
}

/// Describes a format that many files start as by chance.
const fn unsure(
    since: ContentVersion,
    name: &'static str,
    endings: &'static [&'static str],
    may_start: Sniffer,
    open: Opener,
) -> FileFormat {
    FileFormat { since, name, endings, may_start, open }
}

fn may_be_json_lines(file: SniffedFile<'_>) -> bool {
    json::may_start(file.head) && names_json_lines(file.name, file.terms.version)
}

/// Opens a file. One that is not what it seems to be is opened as a table, as text or as bytes.
pub fn open(blob: &Blob, name: &str, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    let head = blob.head(SNIFFED_BYTES)?;
    let file = SniffedFile { blob, head: &head, name, terms };
    if terms.is_unopened {
        return open_plain(file);
    }
    let found = FORMATS.iter().find(|format| format.since <= terms.version && (format.may_start)(file));
    let Some(format) = found else { return open_plain(file) };
    match (format.open)(file) {
        Err(ReadFault::Malformed(cause)) => {
            let mut document = open_plain(file)?;
            if format.endings.iter().any(|ending| name.ends_with(ending)) {
                document.doubt = Some(FormatDoubt { seeming_format: format.name, cause });
            }
            Ok(document)
        }
        opened => Ok(with_lasting_names(opened?, terms)),
    }
}

/// Renames the members whose names differ in every run.
pub fn with_lasting_names(mut document: ContentDocument, terms: Terms<'_>) -> ContentDocument {
    if let (ContentBody::Members(members), true) = (&mut document.body, terms.version >= V2) {
        lasting_names::rename(members, &mut document.packaging);
    }
    document
}

fn open_plain(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let SniffedFile { blob, head, name, terms } = file;
    let document = |format, body| ContentDocument::new(format, body, Packaging::default());
    if !is_text(head) {
        return Ok(document("bytes", ContentBody::Bytes(blob.clone())));
    }
    let mut text = document("text", ContentBody::Text(blob.clone()));
    if names_table(name, terms.version) && !terms.is_unopened {
        match CsvTable::open(blob, terms.version) {
            Ok(Some(table)) => return Ok(document("CSV", ContentBody::Table(table))),
            Ok(None) => {}
            Err(ReadFault::Malformed(cause)) => {
                text.doubt = Some(FormatDoubt { seeming_format: "CSV", cause })
            }
            Err(stop) => return Err(stop),
        }
    }
    Ok(text)
}

/// Opens a member of a folder or an archive, whose bytes are in `blob`.
pub fn open_member(
    member: &MemberFile,
    blob: &Blob,
    name: &str,
    terms: Terms<'_>,
) -> ReadResult<ContentDocument> {
    let (Some(tensors), false) = (&member.tensors, terms.is_unopened) else { return open(blob, name, terms) };
    let body = ContentBody::Tensors(ContentNode::Map(tensors.clone()));
    Ok(ContentDocument::new("ONNX weights", body, Packaging::default()))
}

/// Whether a file of this name is read in another way than its bytes alone suggest.
pub fn names_format(name: &str) -> bool {
    let tests = [names_table, names_json_lines, names_pickle, names_yaml, names_toml];
    tests.iter().any(|names| names(name, NEWEST))
}

fn names_yaml(name: &str, version: ContentVersion) -> bool {
    matches!(extension(name, version).as_deref(), Some("yaml" | "yml"))
}

fn names_toml(name: &str, version: ContentVersion) -> bool {
    extension(name, version).as_deref() == Some("toml")
}

fn names_table(name: &str, version: ContentVersion) -> bool {
    matches!(extension(name, version).as_deref(), Some("csv" | "tsv"))
}

fn names_json_lines(name: &str, version: ContentVersion) -> bool {
    matches!(extension(name, version).as_deref(), Some("jsonl" | "ndjson"))
}

fn names_pickle(name: &str, version: ContentVersion) -> bool {
    matches!(extension(name, version).as_deref(), Some("pkl" | "pickle" | "joblib"))
}

/// Returns the extension that comes before that of any compression, in lower case.
fn extension(name: &str, version: ContentVersion) -> Option<String> {
    let mut name = name.trim_end_matches(".gz");
    if version >= V2 {
        for ending in [".zst", ".xz", ".bz2", ".lz4", ".lzma", ".z"] {
            name = name.trim_end_matches(ending);
        }
    }
    let (_, extension) = name.rsplit_once('.')?;
    Some(extension.to_ascii_lowercase())
}

pub fn is_textual(blob: &Blob) -> ReadResult<bool> {
    Ok(is_text(&blob.head(SNIFFED_BYTES)?))
}

/// Whether the start of a file is text in UTF-16 with its mark, or in any encoding that keeps ASCII.
fn is_text(head: &[u8]) -> bool {
    let is_utf16 = matches!(head, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    // Logs hold the other control characters: bells, backspaces, line endings and escapes.
    let has_binary_byte = head.iter().any(|byte| matches!(byte, 0..7 | 14..26));
    is_utf16 || !has_binary_byte
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened(name: &str, bytes: &[u8]) -> ContentDocument {
        open(&Blob::of(bytes), name, Terms::new(ledger_schema::body::Contract::Content)).unwrap()
    }

    #[test]
    fn only_tables_and_single_json_lines_go_by_the_name() {
        assert_eq!(opened("a.CSV.gz", b"a,b\n").format, "CSV");
        assert_eq!(opened("a.csv", b"a\n").format, "text");
        assert_eq!(opened("a.txt", b"a,b\n").format, "text");
        assert_eq!(opened("a.txt", b"[1]\n").format, "JSON");
        assert_eq!(opened("a.jsonl", b"[1]\n").format, "JSON Lines");
        assert_eq!(opened("a.json", b"[1]\n[2]\n").format, "JSON Lines");
    }

    #[test]
    fn a_malformed_file_is_doubted_only_if_it_clearly_seemed_to_be_something() {
        assert!(opened("log", b"[info] started").doubt.is_none());
        assert!(opened("a.json", b"[info] started").doubt.is_some());
        let cut = opened("a", b"PK\x03\x04");
        assert_eq!(cut.format, "bytes");
        assert_eq!(cut.doubt.unwrap().seeming_format, "zip");
    }
}
