//! Opens PNG and JPEG files as a tensor of pixels, by row, column and channel. The channels are red, green, blue and
//! alpha, however the file stores them. All else is packaging.

use std::io::{BufReader, Seek as _};

use png::{BitDepth, ColorType, Transformations};
use zune_jpeg::{
    JpegDecoder,
    zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions},
};

use crate::formats::{
    blob::Blob,
    diff::{
        document::{ContentBody, ContentDocument, ContentFields, ContentNode},
        element::ElementType,
        packaging::Packaging,
        readers::{
            SniffedFile,
            library::{LibrarySource, refusal},
        },
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
};

pub const PNG_MAGIC: &[u8] = b"\x89PNG\r\n\x1a\n";
pub const JPEG_MAGIC: &[u8] = b"\xff\xd8\xff";
const JPEG_END: &[u8] = b"\xff\xd9";
/// A JPEG file and an interlaced PNG file are decoded in memory, of which they may take this much.
const LARGEST_HELD_BYTES: usize = 256 << 20;
const TOO_LARGE: Malformed = Malformed::Unsupported("more than 256 MiB of pixels");

pub fn open_png(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    let source = LibrarySource::of(file.blob);
    let mut bytes = BufReader::new(source.clone());
    let document = source.call(|| {
        let mut decoder = png::Decoder::new(&mut bytes);
        // This gives each sample a whole byte or two, looks up a palette, and turns a transparent colour into alpha.
        decoder.set_transformations(Transformations::EXPAND);
        let mut reader = decoder.read_info().map_err(refusal)?;
        ensure(reader.info().animation_control.is_none(), Malformed::Unsupported("several frames"))?;
        let (colour, depth) = reader.output_color_type();
        let sample_bytes = if depth == BitDepth::Sixteen { 2 } else { 1 };

        let pixels = if reader.info().interlaced {
            let length = reader.output_buffer_size().filter(|&length| length <= LARGEST_HELD_BYTES);
            let mut frame = vec![0; length.ok_or(TOO_LARGE)?];
            let row_bytes = reader.next_frame(&mut frame).map_err(refusal)?.line_size;
            let mut rows = frame.chunks(row_bytes);
            file.blob
                .unpack_pieces(|| Ok(rows.next().map(|row| with_four_channels(row, colour, sample_bytes))))?
        } else {
            file.blob.unpack_pieces(|| {
                let row = reader.next_row().map_err(refusal)?;
                Ok(row.map(|row| with_four_channels(row.data(), colour, sample_bytes)))
            })?
        };
        reader.finish().map_err(refusal)?;

        let info = reader.info();
        let mut packaging = Packaging::default();
        packaging.note("channels", "", info.color_type.samples());
        for chunk in &info.uncompressed_latin1_text {
            packaging.note("metadata", &chunk.keyword, &chunk.text);
        }
        let size = [info.height.into(), info.width.into()];
        pixel_document("PNG", "pixels", size, sample_bytes, pixels, packaging)
    })?;
    ensure(bytes.stream_position()? == file.blob.len(), Malformed::TrailingBytes)?;
    Ok(document)
}

/// Returns the pixels of a row with red, green, blue and alpha each.
fn with_four_channels(row: &[u8], colour: ColorType, sample_bytes: usize) -> Vec<u8> {
    // Each entry says which sample of a pixel a channel takes. A pixel with no alpha is opaque.
    let channels = match colour {
        ColorType::Rgba => return row.to_vec(),
        ColorType::Rgb => [Some(0), Some(1), Some(2), None],
        ColorType::GrayscaleAlpha => [Some(0), Some(0), Some(0), Some(1)],
        ColorType::Grayscale | ColorType::Indexed => [Some(0), Some(0), Some(0), None],
    };
    let mut widened = Vec::with_capacity(row.len() / colour.samples() * 4);
    for pixel in row.chunks_exact(colour.samples() * sample_bytes) {
        for channel in channels {
            match channel {
                Some(sample) => widened.extend_from_slice(&pixel[sample * sample_bytes..][..sample_bytes]),
                None => widened.extend_from_slice(&[0xff; 2][..sample_bytes]),
            }
        }
    }
    widened
}

pub fn open_jpeg(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    ensure(file.blob.len() <= LARGEST_HELD_BYTES as u64, TOO_LARGE)?;
    let bytes = file.blob.head(file.blob.len())?;
    LibrarySource::of(file.blob).call(|| {
        let options = DecoderOptions::new_safe()
            .set_strict_mode(true)
            .set_max_width(u16::MAX.into())
            .set_max_height(u16::MAX.into());
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(&bytes), options);
        decoder.decode_headers().map_err(refusal)?;
        // The coded pixels never hold the mark of the end. What follows that mark may be another picture.
        let scan_start = decoder.inner_reader().position().map_err(|_| Malformed::CutShort)? as usize;
        let scans = bytes.get(scan_start..).unwrap_or_default();
        let end = memchr::memmem::find(scans, JPEG_END).ok_or(Malformed::CutShort)?;
        ensure(end + JPEG_END.len() == scans.len(), Malformed::TrailingBytes)?;

        // Four inks do not fit into three colours, so such a picture is compared by what it stores.
        let (name, stored, colour) = match decoder.input_colorspace() {
            Some(ColorSpace::CMYK) => ("CMYK pixels", ColorSpace::CMYK, ColorType::Rgba),
            Some(ColorSpace::YCCK) => ("YCCK pixels", ColorSpace::YCCK, ColorType::Rgba),
            Some(ColorSpace::Luma) => ("pixels", ColorSpace::Luma, ColorType::Grayscale),
            _ => ("pixels", ColorSpace::RGB, ColorType::Rgb),
        };
        let (width, height) = decoder.dimensions().ok_or(Malformed::CutShort)?;
        // A height of zero says that the true one follows the pixels. The decoder would make room for the greatest.
        ensure(height > 0, Malformed::Unsupported("no height in its header"))?;
        ensure(4 * width * height <= LARGEST_HELD_BYTES, TOO_LARGE)?;
        let mut decoder =
            JpegDecoder::new_with_options(ZCursor::new(&bytes), options.jpeg_set_out_colorspace(stored));
        let frame = decoder.decode().map_err(refusal)?;
        let mut rows = frame.chunks(width * colour.samples());
        let pixels =
            file.blob.unpack_pieces(|| Ok(rows.next().map(|row| with_four_channels(row, colour, 1))))?;
        pixel_document("JPEG", name, [height as u64, width as u64], 1, pixels, Packaging::default())
    })
}

fn pixel_document(
    format: &'static str,
    name: &str,
    [height, width]: [u64; 2],
    sample_bytes: usize,
    pixels: Blob,
    packaging: Packaging,
) -> ReadResult<ContentDocument> {
    let element_type =
        ElementType::named(&format!("u{}", 8 * sample_bytes)).ok_or(Malformed::UnusableTensor)?;
    let mut tensor = TensorView::filling(element_type, vec![height, width, 4], pixels)?;
    tensor.big_endian = sample_bytes > 1;
    let root = ContentNode::Map(ContentFields::from([(name.to_owned(), tensor.into())]));
    Ok(ContentDocument::new(format, ContentBody::Tensors(root), packaging))
}
