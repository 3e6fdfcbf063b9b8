//! Reads files whole, within limits, so that naming the wrong file cannot use up the memory.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt as _,
    path::Path,
};

use super::NamedFileError;
use crate::base::error::{Doing as _, Error, Result};

/// A file of settings may be this long.
const LONGEST_TEXT_BYTES: u64 = 16 << 20;
/// A file of data that is read whole may be this long.
pub const LONGEST_DATA_BYTES: u64 = 1 << 30;

/// Decodes text as editors save it: UTF-8, or whatever its byte-order mark says.
pub fn decoded(reader: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

/// Reads a whole file or pipe, and refuses one of more than `most_bytes`.
pub fn read_up_to(file: File, most_bytes: u64) -> io::Result<Vec<u8>> {
    if file.metadata()?.len() > most_bytes {
        return Err(too_long(most_bytes));
    }
    // A pipe has no length and a file may grow, so one byte past the limit is asked for, to see if it is there.
    let mut bytes = Vec::new();
    file.take(most_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most_bytes {
        return Err(too_long(most_bytes));
    }
    Ok(bytes)
}

fn too_long(most_bytes: u64) -> io::Error {
    let limit = indicatif::HumanBytes(most_bytes).to_string().replace(".00", "");
    io::Error::new(io::ErrorKind::FileTooLarge, format!("it is longer than {limit}"))
}

/// Opens a file of a ledger. A stranger's may be a pipe or a device, which could keep us waiting for ever.
pub fn open_regular(path: &Path) -> io::Result<File> {
    // Without this flag, the opening of a pipe would itself wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not a regular file"));
    }
    Ok(file)
}

/// Reads a whole file that the user named, which holds data.
pub fn read_data(path: &Path) -> Result<Vec<u8>> {
    read_named(path, LONGEST_DATA_BYTES)
}

/// Reads a whole text file that the user named, which holds settings.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_named(path, LONGEST_TEXT_BYTES)?;
    text_of(&bytes, path)
}

/// Reads a whole text file that the user named, which a program wrote and so may be long.
pub fn read_long_text(path: &Path) -> Result<String> {
    let bytes = read_data(path)?;
    text_of(&bytes, path)
}

fn read_named(path: &Path, most_bytes: u64) -> Result<Vec<u8>> {
    let bytes = File::open(path).and_then(|file| read_up_to(file, most_bytes));
    bytes.doing("read", path).map_err(Error::into_bad_input)
}

fn text_of(bytes: &[u8], path: &Path) -> Result<String> {
    let text = io::read_to_string(decoded(bytes)).doing("read", path);
    text.map_err(|source| NamedFileError::NotText { source }.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_may_reach_the_limit_but_not_pass_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [0; 1025]).unwrap();
        assert_eq!(read_up_to(file.reopen().unwrap(), 1025).unwrap().len(), 1025);
        assert_eq!(
            read_up_to(file.reopen().unwrap(), 1024).unwrap_err().to_string(),
            "it is longer than 1 KiB"
        );
    }

    #[test]
    fn text_is_utf8_unless_a_mark_says_otherwise() {
        let path = Path::new("a.txt");
        assert_eq!(text_of(b"\xef\xbb\xbfhi", path).unwrap(), "hi");
        assert_eq!(text_of(b"\xff\xfeh\0i\0", path).unwrap(), "hi");
        let error = text_of(b"caf\xe9", path).unwrap_err();
        assert!(matches!(error.fact(), Some(NamedFileError::NotText { .. })));
    }

    #[test]
    fn a_folder_is_not_a_regular_file() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(open_regular(folder.path()).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
