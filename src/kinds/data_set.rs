//! The files of a data set, in a zip or a folder. They are streamed, never unpacked.

use std::{
    fs::File,
    io::{BufReader, Read as _},
    path::{Path, PathBuf},
};

use ledger_schema::{StagePath, body::Member, manifest::Node};
use zip::{
    ZipArchive,
    read::{ArchiveOffset, Config},
    result::ZipError,
};

use crate::{
    base::{
        error::{Doing as _, ErrorKind, Fact, Result},
        os::files::os_path,
        text::count,
    },
    formats::{
        table,
        table::{NumberRow, TableUse},
    },
    stage::Input,
};

const ZIP_MAGIC: [u8; 4] = *b"PK\x03\x04";
const ZIP_BUFFER_BYTES: usize = 1 << 16;

/// The data set at `path` cannot be read, or does not have the file that a stage asks for.
#[derive(Debug, thiserror::Error)]
pub enum DataSetError {
    #[error("{path}: it is not a readable zip: {source}")]
    BrokenZip { path: StagePath, source: ZipError },
    #[error("{path}: it is not a readable zip: two members have one name")]
    RepeatedName { path: StagePath },
    #[error("{path}: it has {}", count(names.len(), "file"))]
    NotOneFile { path: StagePath, names: Vec<String> },
    #[error("{path}: it has no file {name}")]
    NoSuchFile { path: StagePath, name: String, known: Vec<String> },
    #[error("{path}: {name} may be {first} or {second}")]
    AmbiguousName { path: StagePath, name: String, first: String, second: String },
}

impl Fact for DataSetError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A zip or a folder whose files are listed.
pub struct DataSet {
    path: StagePath,
    place: PathBuf,
    /// The files, in the order of their names.
    files: Vec<DataSetFile>,
}

struct DataSetFile {
    member: Member,
    location: MemberLocation,
}

enum MemberLocation {
    InZip { index: usize },
    OnDisk(PathBuf),
}

impl DataSet {
    /// Says whether an input is a folder or a zip, or is named as if it were a zip.
    pub fn fits(input: &Input<'_>) -> bool {
        let is_folder = input.scan.manifest.is_some();
        let extension = Path::new(input.scan.artifact.path.as_str()).extension();
        let is_named_zip = extension.is_some_and(|extension| extension.eq_ignore_ascii_case("zip"));
        is_folder || is_named_zip || starts_as_a_zip(&input.place)
    }

    pub fn open(input: &Input<'_>) -> Result<Self> {
        let mut data_set =
            Self { path: input.scan.artifact.path.clone(), place: input.place.clone(), files: Vec::new() };
        data_set.files = match &input.scan.manifest {
            Some(manifest) => list_folder(manifest, &input.place),
            None => data_set.list_zip()?,
        };
        data_set.files.sort_by(|a, b| a.member.name.cmp(&b.member.name));
        Ok(data_set)
    }

    pub fn members(&self) -> Vec<Member> {
        self.files.iter().map(|file| file.member.clone()).collect()
    }

    /// Returns the name of the only file, besides those that operating systems add.
    pub fn only_file(&self) -> Result<&str> {
        let all_names = self.files.iter().map(|file| file.member.name.as_str());
        let names: Vec<&str> = all_names.filter(|name| !is_system_file(name)).collect();
        if let [name] = names[..] {
            return Ok(name);
        }
        let names = names.into_iter().map(str::to_owned).collect();
        Err(DataSetError::NotOneFile { path: self.path.clone(), names }.into())
    }

    /// Returns how messages name a member.
    pub fn place(&self, name: &str) -> String {
        let full_name = match self.find(name) {
            Ok(file) => &file.member.name,
            Err(_) => name,
        };
        format!("{}/{full_name}", self.path)
    }

    /// Shows `each` the rows of a table, and returns their number.
    pub fn table(
        &self,
        name: &str,
        usage: TableUse<'_>,
        each: impl FnMut(&NumberRow) -> Result<()>,
    ) -> Result<usize> {
        let place = self.place(name);
        match &self.find(name)?.location {
            MemberLocation::OnDisk(path) => {
                let file = File::open(path).doing("read", path)?;
                table::read(file, &place, usage, each)
            }
            MemberLocation::InZip { index } => {
                let mut archive = self.open_zip()?;
                let member = archive.by_index(*index).map_err(|error| self.broken(error))?;
                table::read(member, &place, usage, each)
            }
        }
    }

    /// Finds the member with this name: at the top, or else in just one folder, as zips often have it.
    fn find(&self, name: &str) -> Result<&DataSetFile> {
        let files: Vec<&DataSetFile> =
            self.files.iter().filter(|file| !file.member.name.starts_with("__MACOSX/")).collect();
        if let Some(file) = files.iter().find(|file| file.member.name == name) {
            return Ok(file);
        }
        let nested: Vec<_> = files.iter().filter(|file| is_in_a_folder(&file.member.name, name)).collect();
        let error = match nested[..] {
            [file] => return Ok(file),
            [] => DataSetError::NoSuchFile {
                path: self.path.clone(),
                name: name.to_owned(),
                known: files.iter().map(|file| last_part(&file.member.name).to_owned()).collect(),
            },
            [first, second, ..] => DataSetError::AmbiguousName {
                path: self.path.clone(),
                name: name.to_owned(),
                first: first.member.name.clone(),
                second: second.member.name.clone(),
            },
        };
        Err(error.into())
    }

    fn open_zip(&self) -> Result<ZipArchive<BufReader<File>>> {
        let file = File::open(&self.place).doing("read", &self.place)?;
        let again = file.try_clone().doing("read", &self.place)?;
        let error = match ZipArchive::new(BufReader::with_capacity(ZIP_BUFFER_BYTES, file)) {
            Ok(archive) => return Ok(archive),
            Err(error) => error,
        };
        // The zip crate misplaces the start of a zip64 whose first entry in the directory has 76 bytes.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let reader = BufReader::with_capacity(ZIP_BUFFER_BYTES, again);
        Ok(ZipArchive::with_config(config, reader).map_err(|_| self.broken(error))?)
    }

    fn list_zip(&self) -> Result<Vec<DataSetFile>> {
        let mut archive = self.open_zip()?;
        if archive.has_duplicate_names() {
            return Err(DataSetError::RepeatedName { path: self.path.clone() }.into());
        }
        let mut files = Vec::new();
        for index in 0..archive.len() {
            let file = archive.by_index_raw(index).map_err(|error| self.broken(error))?;
            let name = file.name().map_err(|error| self.broken(error))?;
            if file.is_dir() {
                continue;
            }
            let member = Member::builder()
                .name(name)
                .size(file.size())
                .compressed_size(file.compressed_size())
                .build();
            files.push(DataSetFile { member, location: MemberLocation::InZip { index } });
        }
        Ok(files)
    }

    fn broken(&self, source: ZipError) -> DataSetError {
        DataSetError::BrokenZip { path: self.path.clone(), source }
    }
}

fn list_folder(manifest: &ledger_schema::manifest::Manifest, folder: &Path) -> Vec<DataSetFile> {
    let mut files = Vec::new();
    for (name, node) in manifest {
        // Links are left out, because what they lead to was not hashed.
        if let Node::File { size, .. } = *node {
            files.push(DataSetFile {
                member: Member::builder().name(name.to_string()).size(size).build(),
                location: MemberLocation::OnDisk(folder.join(os_path(name))),
            });
        }
    }
    files
}

fn starts_as_a_zip(place: &Path) -> bool {
    let Ok(mut file) = File::open(place) else { return false };
    let mut magic = [0; 4];
    file.read_exact(&mut magic).is_ok() && magic == ZIP_MAGIC
}

fn is_system_file(name: &str) -> bool {
    name.split('/').any(|part| part.starts_with('.') || part == "__MACOSX")
}

/// Says whether `path` is `name` in some folder. A zip from Windows may part its folders with backslashes.
fn is_in_a_folder(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|folder| folder.ends_with(['/', '\\']))
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data_set(names: &[&str]) -> DataSet {
        let file = |name: &&str| DataSetFile {
            member: Member::builder().name(*name).size(0).build(),
            location: MemberLocation::InZip { index: 0 },
        };
        DataSet {
            path: "d.zip".parse().unwrap(),
            place: PathBuf::new(),
            files: names.iter().map(file).collect(),
        }
    }

    #[test]
    fn a_name_at_the_top_comes_before_one_in_a_folder() {
        assert_eq!(data_set(&["a/t.txt", "t.txt"]).place("t.txt"), "d.zip/t.txt");
        assert_eq!(data_set(&["__MACOSX/t.txt", "a/t.txt", "a/xt.txt"]).place("t.txt"), "d.zip/a/t.txt");
    }

    #[test]
    fn a_name_in_two_folders_is_refused() {
        let error =
            data_set(&["a/t.txt", "b\\t.txt"]).table("t.txt", TableUse::default(), |_| Ok(())).unwrap_err();
        assert_eq!(error.to_string(), "d.zip: t.txt may be a/t.txt or b\\t.txt");
    }

    #[test]
    fn files_of_the_operating_system_do_not_count() {
        assert_eq!(data_set(&[".DS_Store", "__MACOSX/t", "t"]).only_file().unwrap(), "t");
        assert_eq!(data_set(&["a", "b"]).only_file().unwrap_err().to_string(), "d.zip: it has 2 files");
    }
}
