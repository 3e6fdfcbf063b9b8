//! Takes a picture out of the base64 in which an SVG file or a notebook holds it.

use base64::{Engine as _, prelude::BASE64_STANDARD};

use crate::formats::{blob::Blob, diff::document::ContentNode, fault::ReadResult};

/// Returns the file that `text` encodes, or `None` if it is no base64. It lies one deeper than the file `around` it.
pub fn embedded_file(text: &str, around: &Blob) -> ReadResult<Option<ContentNode>> {
    let digits: Vec<u8> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    match BASE64_STANDARD.decode(digits) {
        Ok(bytes) => Ok(Some(ContentNode::embedded_file(&bytes, around)?)),
        Err(_) => Ok(None),
    }
}
