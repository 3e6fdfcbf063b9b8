//! Tells a file's format, and opens it as a document. The format goes by the bytes. Only a table, and a single line
//! of JSON Lines, go by the name.

pub mod csv;
pub mod folder;
mod gzip;
pub mod json;
mod npy;
pub mod onnx;
mod pickle;
mod safetensors;
mod tar;
mod torch;
mod zip;

use super::{
    document::{ContentBody, ContentDocument, ContentNode, FormatDoubt, MemberFile},
    packaging::Packaging,
};
use crate::formats::{
    blob::Blob,
    fault::{ReadFault, ReadResult},
};

/// The format is told from this much of a file.
const SNIFFED_BYTES: u64 = 8192;

/// The format that the start of a file suggests.
#[derive(Clone, Copy)]
enum SniffedFormat {
    Safetensors,
    Tar,
    Gzip,
    Zip,
    NumPy,
    LegacyTorch,
    Onnx,
    JsonLines,
    Json,
}

impl SniffedFormat {
    fn of(blob: &Blob, head: &[u8], name: &str) -> Option<Self> {
        // Safetensors comes first, since the length that starts it may look like any other start.
        if safetensors::may_start(head, blob.len()) {
            Some(Self::Safetensors)
        } else if tar::may_start(head) {
            Some(Self::Tar)
        } else if gzip::may_start(head) {
            Some(Self::Gzip)
        } else if zip::may_start(head) {
            Some(Self::Zip)
        } else if npy::may_start(head) {
            Some(Self::NumPy)
        } else if torch::may_start_legacy(head) {
            Some(Self::LegacyTorch)
        } else if onnx::may_start(head) {
            Some(Self::Onnx)
        } else if json::may_start(head) {
            Some(if names_json_lines(name) { Self::JsonLines } else { Self::Json })
        } else {
            None
        }
    }

    fn open(self, blob: &Blob, name: &str, volatile: &[String]) -> ReadResult<ContentDocument> {
        match self {
            Self::Safetensors => safetensors::open(blob),
            Self::Tar => tar::open(blob),
            Self::Gzip => gzip::open(blob, name, volatile),
            Self::Zip => zip::open(blob),
            Self::NumPy => npy::open(blob),
            Self::LegacyTorch => torch::open_legacy(blob),
            Self::Onnx => onnx::open(blob),
            Self::JsonLines => json::open_lines(blob),
            Self::Json => json::open(blob, volatile),
        }
    }

    /// Names the format if the user should hear that the file `name` is not read in it. Many files start as ONNX or
    /// JSON do by chance, so for those the file's name must agree.
    fn name_for_doubt(self, name: &str) -> Option<&'static str> {
        match self {
            Self::Safetensors => Some("safetensors"),
            Self::Tar => Some("tar"),
            Self::Gzip => Some("gzip"),
            Self::Zip => Some("zip"),
            Self::NumPy => Some("NumPy"),
            Self::LegacyTorch => Some("PyTorch"),
            Self::Onnx => name.ends_with(".onnx").then_some("ONNX"),
            Self::JsonLines => Some("JSON Lines"),
            Self::Json => name.ends_with(".json").then_some("JSON"),
        }
    }
}

/// Opens a file. One that is not what it seems to be is opened as a table, as text or as bytes.
pub fn open(blob: &Blob, name: &str, volatile: &[String]) -> ReadResult<ContentDocument> {
    let head = blob.head(SNIFFED_BYTES)?;
    let Some(format) = SniffedFormat::of(blob, &head, name) else { return open_plain(blob, &head, name) };
    match format.open(blob, name, volatile) {
        Err(ReadFault::Malformed(cause)) => {
            let mut document = open_plain(blob, &head, name)?;
            if let Some(seeming_format) = format.name_for_doubt(name) {
                document.doubt = Some(FormatDoubt { seeming_format, cause });
            }
            Ok(document)
        }
        opened => opened,
    }
}

fn open_plain(blob: &Blob, head: &[u8], name: &str) -> ReadResult<ContentDocument> {
    let document = |format, body| ContentDocument::new(format, body, Packaging::default());
    if !is_text(head) {
        Ok(document("bytes", ContentBody::Bytes(blob.clone())))
    } else if names_table(name) && csv::separator_of(blob)?.is_some() {
        Ok(document("CSV", ContentBody::Table(blob.clone())))
    } else {
        Ok(document("text", ContentBody::Text(blob.clone())))
    }
}

/// Opens a member of a folder or an archive, whose bytes are in `blob`.
pub fn open_member(
    member: &MemberFile,
    blob: &Blob,
    name: &str,
    volatile: &[String],
) -> ReadResult<ContentDocument> {
    let Some(tensors) = &member.tensors else { return open(blob, name, volatile) };
    let body = ContentBody::Tensors(ContentNode::Map(tensors.clone()));
    Ok(ContentDocument::new("ONNX weights", body, Packaging::default()))
}

/// Whether a file of this name is read in another way than its bytes alone suggest.
pub fn names_format(name: &str) -> bool {
    names_table(name) || names_json_lines(name)
}

fn names_table(name: &str) -> bool {
    matches!(extension(name).as_deref(), Some("csv" | "tsv"))
}

fn names_json_lines(name: &str) -> bool {
    matches!(extension(name).as_deref(), Some("jsonl" | "ndjson"))
}

/// Returns the extension that comes before any `.gz`, in lower case.
fn extension(name: &str) -> Option<String> {
    let (_, extension) = name.trim_end_matches(".gz").rsplit_once('.')?;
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
        open(&Blob::of(bytes), name, &[]).unwrap()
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
