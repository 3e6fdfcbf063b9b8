//! Reads an export's files from where they are: in a folder, in a zip file, on a web server or in a bucket.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use zip::{ZipArchive, result::ZipError};

use super::{CHECKPOINT, ExportReadError, web::Web};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    host::http,
    store::bucket::Bucket,
};

pub enum Site {
    Folder(PathBuf),
    Zip(ZipSite),
    Web(Web),
    Bucket(Box<Bucket>),
}

impl Site {
    pub fn open(place: &str) -> Result<Self> {
        if http::is_url(place) {
            Ok(Self::Web(Web::at(place)?))
        } else if Bucket::is_named_by(place) {
            Ok(Self::Bucket(Box::new(Bucket::at(place)?)))
        } else if Path::new(place).is_dir() {
            Ok(Self::Folder(place.into()))
        } else {
            Ok(Self::Zip(ZipSite::open(place)?))
        }
    }

    /// Reads a file, if it is there. One that is longer than `most_bytes` is cut one byte past that, so that the
    /// caller finds it wrong.
    pub fn get(&self, path: &str, most_bytes: u64) -> Result<Option<Vec<u8>>> {
        let mut buffer = io::Cursor::new(Vec::new());
        let Some(length) = self.read(path, most_bytes, &mut buffer)? else { return Ok(None) };
        let mut bytes = buffer.into_inner();
        bytes.truncate(length as usize);
        Ok(Some(bytes))
    }

    /// Does what [`Self::get`] does, but into a new file. Returns false if the export has no such file.
    pub fn copy(&self, path: &str, most_bytes: u64, file: &mut File) -> Result<bool> {
        let Some(length) = self.read(path, most_bytes, file)? else { return Ok(false) };
        file.set_len(length).doing("copy", path)?;
        Ok(true)
    }

    /// Writes a file to the start of `to`, and returns its length. A download that broke off and was begun again
    /// may have left more bytes after that, which the caller must cut off.
    fn read(&self, path: &str, most_bytes: u64, to: &mut (impl Write + Seek)) -> Result<Option<u64>> {
        let mut copy = |from: &mut dyn Read| {
            to.rewind()?;
            io::copy(&mut from.take(most_bytes.saturating_add(1)), to)
        };
        let copied = match self {
            Self::Folder(folder) => {
                let file = files::open_regular(&folder.join(path));
                files::if_present(file.and_then(|mut file| copy(&mut file)))
            }
            Self::Zip(zip) => zip.read(path, copy),
            Self::Web(web) => return web.get(path, copy),
            Self::Bucket(bucket) => return bucket.read(path, most_bytes, to),
        };
        match copied {
            // An error with no number is not this host's. The export has a corrupt member, or a pipe for a file.
            Err(source) if source.raw_os_error().is_none() => {
                Err(ExportReadError::UnreadableFile { path: path.to_owned(), source }.into())
            }
            copied => copied.doing("read", path),
        }
    }
}

/// An export in a zip file.
pub struct ZipSite {
    archive: Mutex<ZipArchive<BufReader<File>>>,
    /// The folder in the archive that holds the export. It is empty, or ends with a slash.
    top: String,
}

impl ZipSite {
    fn open(place: &str) -> Result<Self> {
        let file = File::open(place).doing("read", place)?;
        let archive = ZipArchive::new(BufReader::new(file))
            .map_err(|source| ExportReadError::NotAZip { place: place.to_owned(), source })?;
        let top = top_folder(archive.file_names().flatten());
        Ok(Self { archive: Mutex::new(archive), top })
    }

    /// Hands `copy` a member of the archive. Returns `None` if there is no such member.
    fn read(
        &self,
        path: &str,
        copy: impl FnOnce(&mut dyn Read) -> io::Result<u64>,
    ) -> io::Result<Option<u64>> {
        let mut archive = self.archive.lock().unwrap();
        match archive.by_name(&format!("{}{path}", self.top)) {
            Ok(mut member) => copy(&mut member).map(Some),
            Err(ZipError::FileNotFound) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

/// Returns the folder with the shortest path that holds a checkpoint. Whoever zips an export's folder by hand puts
/// that folder around all its files.
fn top_folder(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let mut folders = Vec::new();
    for name in names {
        if let Some(folder) = name.as_ref().strip_suffix(CHECKPOINT)
            && (folder.is_empty() || folder.ends_with('/'))
        {
            folders.push(folder.to_owned());
        }
    }
    folders.into_iter().min_by_key(String::len).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_export_in_a_zip_file_is_where_the_outermost_checkpoint_is() {
        let names = ["old.checkpoint", "site/backup/checkpoint", "site/checkpoint"];
        assert_eq!(top_folder(names.into_iter()), "site/");
        assert_eq!(top_folder(["site/checkpoint", "checkpoint"].into_iter()), "");
    }

    #[test]
    fn a_file_is_read_no_further_than_one_byte_past_its_limit() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("long"), "0123456789").unwrap();
        let site = Site::Folder(folder.path().to_owned());
        assert_eq!(site.get("long", 3).unwrap().unwrap(), b"0123");
        assert_eq!(site.get("absent", 3).unwrap(), None);
    }
}
