//! `code.tar.gz`.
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

use crate::base::error::{Error, Result};

/// Code is packed and unpacked in memory. Data belongs in the payload.
pub const MOST_BYTES: u64 = 512 << 20;
/// Deflate, no flags, no time, the best compression, an unknown system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 2, 255];
const LEVEL: u8 = 9;

pub type Files = BTreeMap<String, Vec<u8>>;

pub fn pack(files: &Files) -> Result<Vec<u8>> {
    let mut sorted = Vec::from_iter(files);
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
            .map_err(|error| Error::bad_input(error).at(path))?;
    }
    let tar = tar.into_inner().map_err(Error::failed)?;

    let mut crc = Crc::new();
    crc.update(&tar);
    let deflated = miniz_oxide::deflate::compress_to_vec(&tar, LEVEL);
    Ok([&GZIP_HEADER, deflated.as_slice(), &crc.sum().to_le_bytes(), &crc.amount().to_le_bytes()].concat())
}

/// Gives the regular files, and the names of all other members and of repeats. It writes nothing.
pub fn unpack(archive: impl io::Read) -> io::Result<(Files, Vec<String>)> {
    let (mut files, mut others) = (Files::new(), Vec::new());
    // Headers and padding may take as much again.
    for member in Archive::new(GzDecoder::new(archive).take(2 * MOST_BYTES)).entries()? {
        let mut member = member?;
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        if member.header().entry_type() == EntryType::Regular && !files.contains_key(&name) {
            member.read_to_end(files.entry(name).or_default())?;
        } else {
            others.push(name);
        }
    }
    Ok((files, others))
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
        let files = Files::from([
            ("a.py".to_owned(), text.into()),
            ("a/é.py".to_owned(), Vec::new()),
            (format!("{}/long.py", "n".repeat(150)), b"pass\n".into()),
        ]);
        let archive = pack(&files).unwrap();
        assert_eq!(unpack(archive.as_slice()).unwrap(), (files, Vec::new()));
        assert_eq!(
            Digest::of(archive).to_string(),
            "34815f9464cf9729e1bec160d648f0608acf5d840466104552a62ce00ea17527"
        );
    }
}
