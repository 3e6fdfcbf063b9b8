//! Tells a file's format by its bytes, and opens it. Only a table, and a single line of JSON Lines, go by the name.

mod archive;
pub mod folder;
pub mod json;
mod npy;
pub mod onnx;
mod pickle;
mod protobuf;
mod safetensors;
mod torch;

use super::{
    blob::Blob,
    document::{Body, Document, Member, Node, Packaging},
    fault::{Fault, Reading},
    table,
};

const SNIFFED_BYTES: u64 = 8192;

pub fn open(blob: &Blob, name: &str, volatile: &[String]) -> Reading<Document> {
    let head = blob.head(SNIFFED_BYTES)?;
    let (seeming, opened) = match head.as_slice() {
        // First, since its length may look like any other start.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] if safetensors::fits(blob, &head) => {
            (Some("safetensors"), safetensors::open(blob))
        }
        _ if head.get(257..262) == Some(b"ustar") => (Some("tar"), archive::tar(blob)),
        [0x1f, 0x8b, 8, ..] => (Some("gzip"), archive::gzip(blob, name, volatile)),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => (Some("zip"), archive::zip(blob)),
        _ if head.starts_with(npy::MAGIC) => (Some("NumPy"), npy::open(blob)),
        _ if torch::is_legacy(&head) => (Some("PyTorch"), torch::legacy(blob)),
        [0x08, 1..0x40, ..] => (name.ends_with(".onnx").then_some("ONNX"), onnx::open(blob)),
        _ if json::may_start(&head) && names_lines(name) => (Some("JSON Lines"), json::open_lines(blob)),
        _ if json::may_start(&head) => {
            (name.ends_with(".json").then_some("JSON"), json::open(blob, volatile))
        }
        _ => (None, Err(Fault::malformed(""))),
    };
    let Err(Fault::Malformed(cause)) = opened else { return opened };
    let (format, body): (_, fn(_) -> _) = match (is_text(&head), names_table(name)) {
        (false, _) => ("bytes", Body::Bytes),
        (true, true) if table::separator(blob)?.is_some() => ("CSV", Body::Table),
        (true, _) => ("text", Body::Text),
    };
    let doubt = seeming.map(|seeming| format!("it is not read as {seeming}, because {cause}"));
    Ok(Document { doubt, ..Document::new(format, body(blob.clone()), Packaging::default()) })
}

/// `blob` has the member's bytes.
pub fn open_member(member: &Member, blob: &Blob, name: &str, volatile: &[String]) -> Reading<Document> {
    match &member.tensors {
        Some(tensors) => {
            Ok(Document::new("ONNX weights", Body::Tensors(Node::Map(tensors.clone())), Packaging::default()))
        }
        None => open(blob, name, volatile),
    }
}

/// Whether a file of this name is read in another way than its bytes alone suggest.
pub fn names_format(name: &str) -> bool {
    names_table(name) || names_lines(name)
}

fn names_table(name: &str) -> bool {
    has_ending(name, ["csv", "tsv"])
}

fn names_lines(name: &str) -> bool {
    has_ending(name, ["jsonl", "ndjson"])
}

fn has_ending(name: &str, endings: [&str; 2]) -> bool {
    let ending = name.trim_end_matches(".gz").rsplit_once('.').map(|(_, ending)| ending.to_ascii_lowercase());
    ending.is_some_and(|ending| endings.contains(&ending.as_str()))
}

pub fn is_textual(blob: &Blob) -> Reading<bool> {
    Ok(is_text(&blob.head(SNIFFED_BYTES)?))
}

/// In UTF-16 with its mark, or in any encoding that keeps ASCII.
fn is_text(head: &[u8]) -> bool {
    matches!(head, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
        || !head.iter().any(|byte| matches!(byte, 0..7 | 14..26))
}
