//! Packs and unpacks `code.tar.gz`.
//!
//! Invariant: its bytes depend on the files' paths and contents alone. zlib and its faster ports choose their
//! matches by version and by processor, so it is compressed by one pinned library that does neither.
//!
//! Checked by `the_bytes_never_change`.

use std::{
    collections::BTreeMap,
    io::{self, Read as _},
};

use flate2::{Crc, read::GzDecoder};
use tar::{Archive, Builder, EntryType, Header};

use super::FreezeError;
use crate::base::error::Result;

/// Code is packed and unpacked in memory. Data belongs in the payload.
pub const MOST_BYTES: u64 = 512 << 20;
/// The header says: deflate, no flags, no time, the best compression, and an unknown system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 2, 255];
const LEVEL: u8 = 9;

/// The content of each file, by its path.
pub type CodeFiles = BTreeMap<String, Vec<u8>>;

/// What an archive holds.
#[derive(Debug, Default, PartialEq)]
pub struct UnpackedCode {
    pub files: CodeFiles,
    /// The names of the members that are not regular files, or that repeat an earlier name.
    pub others: Vec<String>,
}

pub fn pack(files: &CodeFiles) -> Result<Vec<u8>> {
    // Paths are compared name by name, so `a/b` comes before `a.py`.
    let mut sorted: Vec<_> = files.iter().collect();
    sorted.sort_by(|(a, _), (b, _)| a.split('/').cmp(b.split('/')));
    let mut tar = Builder::new(Vec::new());
    for (path, content) in sorted {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        tar.append_data(&mut header, path, content.as_slice())
            .map_err(|source| FreezeError::Unpackable { path: path.clone(), source })?;
    }
    let tar = tar.into_inner().expect("writing to memory cannot fail");
    Ok(gzip(&tar))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut crc = Crc::new();
    crc.update(bytes);
    let mut compressed = GZIP_HEADER.to_vec();
    compressed.extend(miniz_oxide::deflate::compress_to_vec(bytes, LEVEL));
    compressed.extend(crc.sum().to_le_bytes());
    compressed.extend(crc.amount().to_le_bytes());
    compressed
}

/// Reads an archive into memory. It writes nothing.
pub fn unpack(archive: impl io::Read) -> io::Result<UnpackedCode> {
    // Headers and padding may take as much again as the files.
    let tar = GzDecoder::new(archive).take(2 * MOST_BYTES);
    let mut code = UnpackedCode::default();
    for member in Archive::new(tar).entries()? {
        let mut member = member?;
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        if member.header().entry_type() == EntryType::Regular && !code.files.contains_key(&name) {
            let mut content = Vec::new();
            member.read_to_end(&mut content)?;
            code.files.insert(name, content);
        } else {
            code.others.push(name);
        }
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use ledger_schema::Digest;

    use super::*;

    /// If a new version of `tar` or `miniz_oxide` fails this, recorded hand-offs would no longer replay.
    #[test]
    fn the_bytes_never_change() {
        let text: String =
            (0..20_000_u64).map(|line| format!("x{} = {}\n", line % 97, line * line % 1009)).collect();
        let files = CodeFiles::from([
            ("a.py".to_owned(), text.into()),
            ("a/é.py".to_owned(), Vec::new()),
            (format!("{}/long.py", "n".repeat(150)), b"pass\n".into()),
        ]);
        let archive = pack(&files).unwrap();
        assert_eq!(unpack(archive.as_slice()).unwrap(), UnpackedCode { files, others: Vec::new() });
        assert_eq!(
            Digest::of(archive).to_string(),
            "34815f9464cf9729e1bec160d648f0608acf5d840466104552a62ce00ea17527"
        );
    }
}
