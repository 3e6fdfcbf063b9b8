//! Bytes that are not opened or unpacked until they are needed. A folder or an archive may have too many members
//! to keep open, and most members of two similar ones are never read.

use std::{io::Read as _, path::PathBuf, sync::Arc};

use flate2::{CrcReader, read::DeflateDecoder};
use ledger_schema::ObjectRef;

use crate::{
    base::error::{Doing as _, Result},
    formats::{
        blob::Blob,
        fault::{Malformed, ReadResult, ensure},
    },
};

/// Files that are kept by their digests.
pub trait StoredFiles: Send + Sync {
    /// Rehashes the file that holds `object`, and says where it is.
    fn checked_path(&self, object: &ObjectRef) -> Result<PathBuf>;
}

#[derive(Clone)]
pub enum LazyBlob {
    Path(PathBuf),
    Object {
        store: Arc<dyn StoredFiles>,
        object: ObjectRef,
    },
    Slice(Blob),
    /// A member of a zip, with the length and the checksum that it must have when it is unpacked.
    Deflated {
        packed: Blob,
        length: u64,
        crc: u32,
    },
}

impl LazyBlob {
    pub fn open(&self) -> ReadResult<Blob> {
        match self {
            Self::Path(path) => Ok(Blob::open(path)?),
            Self::Object { store, object } => Ok(Blob::open(&store.checked_path(object)?)?),
            Self::Slice(blob) => {
                // Many members may share one range, so each use of it is charged.
                blob.charge(blob.len())?;
                Ok(blob.clone())
            }
            Self::Deflated { packed, length, crc } => {
                packed.charge(packed.len())?;
                let mut inflated = CrcReader::new(DeflateDecoder::new(packed.reader()));
                let blob = packed.unpack(&mut inflated)?;
                ensure(blob.len() == *length && inflated.crc().sum() == *crc, Malformed::MemberChecksum)?;
                Ok(blob)
            }
        }
    }

    /// Returns the first `most` bytes, without unpacking the rest.
    pub fn head(&self, most: u64) -> ReadResult<Vec<u8>> {
        match self {
            Self::Path(_) | Self::Object { .. } => Ok(self.open()?.head(most)?),
            Self::Slice(blob) => Ok(blob.head(most)?),
            Self::Deflated { packed, .. } => {
                let mut bytes = Vec::new();
                DeflateDecoder::new(packed.reader()).take(most).read_to_end(&mut bytes)?;
                Ok(bytes)
            }
        }
    }

    pub fn len(&self) -> ReadResult<u64> {
        match self {
            Self::Path(path) => Ok(path.metadata().doing("read", path)?.len()),
            Self::Object { object, .. } => Ok(object.size),
            Self::Slice(blob) => Ok(blob.len()),
            Self::Deflated { length, .. } => Ok(*length),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::fault::ReadFault;

    #[test]
    fn a_deflated_member_must_match_its_checksum() {
        // This is one final block that stores `abc` as it is.
        let member =
            |crc| LazyBlob::Deflated { packed: Blob::of(*b"\x01\x03\x00\xfc\xffabc"), length: 3, crc };
        assert_eq!(member(0x3524_41c2).open().unwrap().head(9).unwrap(), b"abc");
        assert!(matches!(member(0).open(), Err(ReadFault::Malformed(Malformed::MemberChecksum))));
    }
}
