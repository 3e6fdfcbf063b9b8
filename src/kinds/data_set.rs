//! The files of a data set, in a zip or a folder. They are streamed, never unpacked.

use std::{
    fs::File,
    io::{BufReader, Read as _},
    path::{Path, PathBuf},
};

use ledger_schema::{StagePath, body::Member, manifest::Node};
use zip::ZipArchive;

use crate::{
    base::{
        error::{Doing as _, Error, Result},
        text,
    },
    formats::{table, table::Row},
    stage::Input,
};

pub struct DataSet {
    path: StagePath,
    place: PathBuf,
    files: Vec<(Member, Location)>,
}

enum Location {
    InZip(usize),
    OnDisk(PathBuf),
}

impl DataSet {
    /// Whether an input is a folder or a zip, or is named as if it were a zip.
    pub fn fits(input: &Input<'_>) -> bool {
        let mut magic = [0; 4];
        input.scan.manifest.is_some()
            || Path::new(input.scan.artifact.path.as_str())
                .extension()
                .is_some_and(|extension| extension.eq_ignore_ascii_case("zip"))
            || (File::open(&input.place).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
                && magic == *b"PK\x03\x04")
    }

    pub fn open(input: &Input<'_>) -> Result<Self> {
        let mut source =
            Self { path: input.scan.artifact.path.clone(), place: input.place.clone(), files: Vec::new() };
        match &input.scan.manifest {
            // Links are left out: what they lead to was not hashed.
            Some(manifest) => source.files.extend(manifest.iter().filter_map(|(name, node)| {
                let Node::File { size, .. } = *node else { return None };
                let member = Member::builder().name(name.to_string()).size(size).build();
                Some((member, Location::OnDisk(input.place.join(crate::base::os::files::os_path(name)))))
            })),
            None => source.files = source.list_zip()?,
        }
        source.files.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        Ok(source)
    }

    fn archive(&self) -> Result<ZipArchive<BufReader<File>>> {
        let file = File::open(&self.place).doing("read", &self.place)?;
        ZipArchive::new(BufReader::with_capacity(1 << 16, file)).map_err(|error| self.broken(error))
    }

    fn broken(&self, cause: impl std::fmt::Display) -> Error {
        Error::bad_input(format!("it is not a readable zip: {cause}"))
            .at(&self.path)
            .old_hint("fetch or pack it again")
    }

    fn list_zip(&self) -> Result<Vec<(Member, Location)>> {
        let (mut archive, mut files) = (self.archive()?, Vec::new());
        if archive.has_duplicate_names() {
            return Err(self.broken("two members have one name"));
        }
        for index in 0..archive.len() {
            let file = archive.by_index_raw(index).map_err(|error| self.broken(error))?;
            let name = file.name().map_err(|error| self.broken(error))?;
            let member =
                Member::builder().name(name).size(file.size()).compressed_size(file.compressed_size());
            files.extend((!file.is_dir()).then(|| (member.build(), Location::InZip(index))));
        }
        Ok(files)
    }

    pub fn members(&self) -> Vec<Member> {
        self.files.iter().map(|(member, _)| member.clone()).collect()
    }

    /// The name of the only file, besides those that operating systems add.
    pub fn only_file(&self) -> Result<&str> {
        let is_litter = |name: &str| name.split('/').any(|part| part.starts_with('.') || part == "__MACOSX");
        let names = self.files.iter().map(|(member, _)| member.name.as_str()).filter(|name| !is_litter(name));
        match *Vec::from_iter(names) {
            [name] => Ok(name),
            ref names => Err(Error::bad_input(format!("it has {}", text::count(names.len(), "file")))
                .at(&self.path)
                .old_hint(format!("name one as `table`: {}", text::some_of(names, 10)))),
        }
    }

    /// How messages name a member.
    pub fn place(&self, name: &str) -> String {
        format!("{}/{}", self.path, self.find(name).map_or(name, |(member, _)| &member.name))
    }

    /// The member with this name: at the top, or else in just one folder, as zips often have it.
    fn find(&self, name: &str) -> Result<&(Member, Location)> {
        let files = || self.files.iter().filter(|(member, _)| !member.name.starts_with("__MACOSX/"));
        let ends_so = |member: &Member| {
            member.name.strip_suffix(name).is_some_and(|folder| folder.ends_with(['/', '\\']))
        };
        let nested: Vec<_> = files().filter(|(member, _)| ends_so(member)).collect();
        match (files().find(|(member, _)| member.name == name), nested.as_slice()) {
            (Some(file), _) | (None, &[file]) => Ok(file),
            (None, []) => {
                let names = files().map(|(member, _)| member.name.rsplit('/').next().unwrap_or_default());
                Err(Error::bad_input(format!("it has no file {name}")).at(&self.path).suggest(name, names))
            }
            (None, [(first, _), (second, _), ..]) => {
                Err(Error::bad_input(format!("{name} may be {} or {}", first.name, second.name))
                    .at(&self.path)
                    .old_hint("keep only one of them"))
            }
        }
    }

    /// Shows `each` the rows of a table, and returns their number.
    pub fn table(&self, name: &str, each: impl FnMut(&Row) -> Result<()>) -> Result<usize> {
        let place = self.place(name);
        match &self.find(name)?.1 {
            Location::OnDisk(path) => table::read(File::open(path).doing("read", path)?, &place, each),
            Location::InZip(index) => {
                let mut archive = self.archive()?;
                table::read(archive.by_index(*index).map_err(|error| self.broken(error))?, &place, each)
            }
        }
    }
}
