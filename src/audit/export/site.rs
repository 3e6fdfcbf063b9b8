//! Where an export's files are: in a folder, in a zip file, on a web server or in a bucket.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use zip::{ZipArchive, result::ZipError};

use super::{CHECKPOINT, web::Web};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
    },
    host::download,
    store::bucket::Bucket,
};

pub enum Site {
    Folder(PathBuf),
    /// With the folder in it that holds the export.
    Pack(Mutex<ZipArchive<io::BufReader<File>>>, String),
    Web(Web),
    Bucket(Box<Bucket>),
}

impl Site {
    pub fn open(place: &str) -> Result<Self> {
        if download::is_url(place) {
            return Web::at(place).map(Self::Web);
        }
        if Bucket::is_named_by(place) {
            return Ok(Self::Bucket(Bucket::at(place)?.into()));
        }
        if Path::new(place).is_dir() {
            return Ok(Self::Folder(place.into()));
        }
        let pack = ZipArchive::new(io::BufReader::new(File::open(place).doing("read", place)?)).map_err(
            |error| {
                Error::bad_input(format!("{place} is not a packed export: {error}"))
                    .old_hint("name a ledger, a folder or .zip file that `stagelog export` wrote, or a URL")
            },
        )?;
        let tops =
            pack.file_names().flatten().filter_map(|name| Some(name.strip_suffix(CHECKPOINT)?.to_owned()));
        let top = tops
            .filter(|top| top.is_empty() || top.ends_with('/'))
            .min_by_key(String::len)
            .unwrap_or_default();
        Ok(Self::Pack(pack.into(), top))
    }

    /// A file that may have `most_bytes`. A longer one is cut just past that.
    pub fn get(&self, path: &str, most_bytes: u64) -> Result<Option<Vec<u8>>> {
        let mut bytes = io::Cursor::new(Vec::new());
        let length = self.read(path, most_bytes, &mut bytes)?;
        Ok(length.map(|length| bytes.into_inner()[..length as usize].to_vec()))
    }

    /// Like [`Self::get`], into a new file. False if there is none.
    pub fn copy(&self, path: &str, most_bytes: u64, file: &mut File) -> Result<bool> {
        let length = self.read(path, most_bytes, file)?;
        length
            .map(|length| file.set_len(length).doing("copy", path))
            .transpose()
            .map(|copied| copied.is_some())
    }

    fn read(&self, path: &str, most_bytes: u64, to: &mut (impl Write + Seek)) -> Result<Option<u64>> {
        let mut copy = |from: &mut dyn Read| {
            to.rewind().and_then(|()| io::copy(&mut from.take(most_bytes.saturating_add(1)), to))
        };
        let copied = match self {
            Self::Folder(folder) => files::if_present(
                files::open_regular(&folder.join(path)).and_then(|mut file| copy(&mut file)),
            ),
            Self::Pack(pack, top) => match pack.lock().unwrap().by_name(&format!("{top}{path}")) {
                Err(ZipError::FileNotFound) => Ok(None),
                member => member.map_err(io::Error::from).and_then(|mut member| copy(&mut member)).map(Some),
            },
            Self::Web(web) => return web.get(path, copy),
            Self::Bucket(bucket) => return bucket.read(path, most_bytes, to),
        };
        match copied {
            Err(error) if error.raw_os_error().is_none() => {
                Err(Error::damaged(format!("{path} cannot be read: {error}")))
            }
            copied => copied.doing("read", path),
        }
    }
}
