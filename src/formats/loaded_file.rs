//! Small files that are read whole, reasoned about, and kept.

use std::{fs::File, io, path::Path};

use ledger_schema::{ObjectRef, ObjectType, body::StoredFile};

use crate::base::{
    error::{Doing as _, Error, ErrorKind, Fact, Result},
    os::files,
};

#[derive(Debug, thiserror::Error)]
pub enum LoadedFileError {
    #[error("{path} is not text")]
    NotText { path: String },
}

impl Fact for LoadedFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

#[derive(Clone)]
pub struct LoadedFile {
    /// The name that messages and events give the file.
    pub path: String,
    pub bytes: Vec<u8>,
}

impl LoadedFile {
    /// Reads the file at `place`, which messages and events will call `path`.
    pub fn read(place: &Path, path: impl ToString) -> Result<Self> {
        let path = path.to_string();
        let read = File::open(place).and_then(|file| files::read_up_to(file, files::LONGEST_DATA_BYTES));
        let bytes = read.doing("read", &path).map_err(Error::into_bad_input)?;
        Ok(Self { path, bytes })
    }

    /// Reads a file that the user named, and calls it by that name.
    pub fn at(place: &Path) -> Result<Self> {
        Self::read(place, place.display())
    }

    /// Decodes the bytes as UTF-8, or as their byte-order mark says.
    pub fn text(&self) -> Result<String> {
        io::read_to_string(files::decoded(self.bytes.as_slice()))
            .map_err(|_| LoadedFileError::NotText { path: self.path.clone() }.into())
    }

    /// Returns this file with another text, under the same byte-order mark.
    pub fn with_text(&self, text: &str) -> Self {
        let marked = format!("\u{feff}{text}");
        let bytes = match self.bytes.as_slice() {
            [0xef, 0xbb, 0xbf, ..] => marked.into_bytes(),
            [0xff, 0xfe, ..] => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            [0xfe, 0xff, ..] => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => text.into(),
        };
        Self { path: self.path.clone(), bytes }
    }

    /// Returns the record of this file that goes into an event.
    pub fn stored(&self) -> StoredFile {
        StoredFile::builder().path(&self.path).object(ObjectRef::of(ObjectType::File, &self.bytes)).build()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_follows_the_byte_order_mark_and_refuses_other_encodings() {
        let file = |bytes: &[u8]| LoadedFile { path: "f".to_owned(), bytes: bytes.to_vec() };
        assert_eq!(file(b"\xff\xfeh\0i\0").text().unwrap(), "hi");
        assert_eq!(file(b"caf\xe9").text().unwrap_err().to_string(), "f is not text");
    }
}
