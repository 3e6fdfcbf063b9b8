//! Small files that are read whole, reasoned about, and kept.

use std::{fs::File, io, path::Path};

use ledger_schema::{ObjectRef, ObjectType, body::StoredFile};

use crate::base::{
    error::{Doing as _, Error, Result},
    os::files,
};

#[derive(Clone)]
pub struct LoadedFile {
    /// As messages and events name it.
    pub path: String,
    pub bytes: Vec<u8>,
}

impl LoadedFile {
    pub fn read(place: &Path, path: impl ToString) -> Result<Self> {
        let path = path.to_string();
        let bytes = File::open(place).and_then(|file| files::read_up_to(file, files::LONGEST_DATA_BYTES));
        Ok(Self { bytes: bytes.doing("read", &path).map_err(Error::into_bad_input)?, path })
    }

    /// A file that the user named.
    pub fn at(place: &Path) -> Result<Self> {
        Self::read(place, place.display())
    }

    pub fn text(&self) -> Result<String> {
        io::read_to_string(files::decoded(self.bytes.as_slice()))
            .map_err(|_| Error::bad_input(format!("{} is not text", self.path)).old_hint("save it as UTF-8"))
    }

    pub fn stored(&self) -> StoredFile {
        StoredFile::builder().path(&self.path).object(ObjectRef::of(ObjectType::File, &self.bytes)).build()
    }
}
