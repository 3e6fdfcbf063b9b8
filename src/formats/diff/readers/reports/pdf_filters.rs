//! Unpacks the streams of a PDF file.
//!
//! lopdf keeps whatever it has unpacked when it meets an error, which would make unlike streams equal. So here a
//! stream must unpack to its very end.

use std::io::BufRead as _;

use flate2::bufread::ZlibDecoder;
use lopdf::{Stream, dictionary};

use crate::formats::{
    blob::Blob,
    diff::readers::library::refusal,
    fault::{Malformed, ReadResult, ensure},
};

const FLATE: &[u8] = b"FlateDecode";
const ASCII_85: &[u8] = b"ASCII85Decode";

/// Returns what a stream of `file` holds, or `None` if it has a filter that is not undone here. A predictor is left in
/// place, so the stream's `DecodeParms` stay content.
pub fn unpacked(stream: &Stream, file: &Blob) -> ReadResult<Option<Blob>> {
    let Ok(filters) = stream.filters() else { return Ok(None) };
    let packed = match filters[..] {
        [FLATE] => stream.content.clone(),
        [ASCII_85, FLATE] => from_ascii_85(&stream.content)?,
        [ASCII_85] => return Ok(Some(file.unpack(from_ascii_85(&stream.content)?.as_slice())?)),
        _ => return Ok(None),
    };
    let mut rest = packed.as_slice();
    let data = file.unpack(ZlibDecoder::new(&mut rest))?;
    ensure(
        rest.fill_buf()?.trim_ascii().is_empty(),
        Malformed::Unsupported("a stream with bytes after its end"),
    )?;
    Ok(Some(data))
}

fn from_ascii_85(text: &[u8]) -> ReadResult<Vec<u8>> {
    let text = text.trim_ascii();
    let is_digit = |byte: &u8| matches!(byte, b'!'..=b'u' | b'z' | b'\n' | b'\r' | b' ');
    let is_sound = text.strip_suffix(b"~>").is_some_and(|digits| digits.iter().all(is_digit));
    ensure(is_sound, Malformed::Unsupported("a stream that is not in its encoding"))?;
    Stream::new(dictionary! { "Filter" => "ASCII85Decode" }, text.to_vec())
        .decompressed_content()
        .map_err(refusal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_must_unpack_to_its_very_end() {
        let unpack = |filter: &str, bytes: &[u8]| {
            let stream = Stream::new(dictionary! { "Filter" => filter }, bytes.to_vec());
            unpacked(&stream, &Blob::of("")).map(|data| data.unwrap().head(9).unwrap()).ok()
        };
        let packed = miniz_oxide::deflate::compress_to_vec_zlib(b"0.91 Tj", 6);
        assert_eq!(unpack("FlateDecode", &packed).unwrap(), b"0.91 Tj");
        assert_eq!(unpack("FlateDecode", &packed[..packed.len() - 6]), None);
        assert_eq!(unpack("FlateDecode", &packed.repeat(2)), None);
        assert_eq!(unpack("ASCII85Decode", b"z~>").unwrap(), [0; 4]);
        assert_eq!(unpack("ASCII85Decode", b"z\0z~>"), None);
    }
}
