//! Hashes the installed files of packages, and remembers the digests of those that have not been touched since.
//!
//! Invariant: a remembered digest is used only while every file of its package has the same inode, size, `mtime` and
//! `ctime`. No program can set a `ctime`, so an edit that keeps the size and puts the time back is seen too.
//!
//! Checked by `an_edit_that_keeps_size_and_time_is_seen` in `tests/cli/env.rs`.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File},
    hash::{Hash as _, Hasher},
    io::{self, BufRead as _, BufReader, Read as _},
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::Digest;
use rayon::prelude::*;

use crate::base::{
    error::Result,
    hashing, notice,
    os::files::{self, Durability, Stamp},
};

/// The first line of a script is no longer than this.
const LONGEST_SHEBANG_BYTES: u64 = 4096;

/// Whether digests may come from the cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Hashing {
    Cached,
    /// Every file is read, and the cache is neither read nor written.
    Afresh,
}

/// One file of a package.
pub struct PackageFile {
    /// Its name in the digest, which is the same wherever the package is installed.
    pub name: String,
    pub place: PathBuf,
}

impl PackageFile {
    pub fn new(name: impl Into<String>, place: PathBuf) -> Self {
        Self { name: name.into(), place }
    }
}

/// The files that make up a package's digest.
#[derive(Default)]
pub struct PackageFiles {
    pub files: Vec<PackageFile>,
    /// For each file into which conda wrote its prefix: the digest that it had in the package, by its present one.
    pub originals: Vec<(Digest, Digest)>,
    /// Whether links count by their text. Otherwise they are followed, since uv can install files as links.
    pub keeps_links: bool,
    /// Files that belong to the package, and that do not count.
    pub ignored: Vec<PathBuf>,
}

impl PackageFiles {
    pub fn of(files: Vec<PackageFile>) -> Self {
        Self { files, ..Self::default() }
    }

    /// Returns the places of all files that belong to the package.
    pub fn places(&self) -> impl Iterator<Item = OsString> {
        let counted = self.files.iter().map(|file| &file.place);
        counted.chain(&self.ignored).map(|place| place.as_os_str().to_owned())
    }

    /// Returns a digest of what the file system says of the files. It is `None` if one was written so recently that
    /// another write might not change its times.
    fn stamp(&self) -> Option<Digest> {
        let mut seen = StampBytes(Vec::new());
        for file in &self.files {
            file.name.hash(&mut seen);
            let Ok(metadata) = fs::metadata(&file.place) else { continue };
            let stamp = Stamp::of(&metadata);
            if !stamp.settles_in().is_zero() {
                return None;
            }
            stamp.hash(&mut seen);
        }
        self.originals.hash(&mut seen);
        Some(Digest::of(seen.0))
    }

    /// Reads all files, and returns the SHA-256 of their sorted lines `NAME\0DIGEST\n`.
    fn hash(&self) -> Digest {
        let line_of = |file: &PackageFile| match self.hash_file(file) {
            Ok(digest) => format!("{}\0{digest}\n", file.name),
            // A package that has lost a file is another package than one that has it.
            Err(_) => format!("{}\0unreadable\n", file.name),
        };
        let mut lines: Vec<_> = self.files.par_iter().map(line_of).collect();
        lines.sort_unstable();
        lines.dedup();
        Digest::of(lines.concat())
    }

    fn hash_file(&self, file: &PackageFile) -> io::Result<Digest> {
        if self.keeps_links
            && let Ok(target) = fs::read_link(&file.place)
        {
            return Ok(Digest::of(target.as_os_str().as_bytes()));
        }
        let opened = files::open_regular(&file.place)?;
        if file.name.starts_with("bin/") && !self.keeps_links {
            return hash_script(opened);
        }
        let digest = hashing::hash_stream(opened)?.digest;
        let original = self.originals.iter().find(|(installed, _)| *installed == digest);
        Ok(original.map_or(digest, |(_, original)| *original))
    }
}

/// Hashes a program without the lines in which an installer has named the environment's Python.
fn hash_script(file: File) -> io::Result<Digest> {
    let mut reader = BufReader::new(file);
    let mut next_line = || -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        reader.by_ref().take(LONGEST_SHEBANG_BYTES).read_until(b'\n', &mut line)?;
        Ok(line)
    };
    let [first, second, third] = [next_line()?, next_line()?, next_line()?];
    let head = if first.starts_with(b"#!") && String::from_utf8_lossy(&first).contains("python") {
        [second, third].concat()
    } else if first == b"#!/bin/sh\n" && second.starts_with(b"'''exec' ") {
        // A path that is too long for a first line, or that has a space, is started by three lines of shell.
        Vec::new()
    } else {
        [first, second, third].concat()
    };
    Ok(hashing::hash_stream(head.as_slice().chain(reader))?.digest)
}

/// Gathers the bytes of values that implement `Hash`, for a hash that is longer than the standard library's.
struct StampBytes(Vec<u8>);

impl Hasher for StampBytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("only the bytes are used")
    }
}

/// The digests of one environment's packages, each by the stamp of its files.
pub struct DigestCache {
    file: Option<PathBuf>,
    known: HashMap<Digest, Digest>,
    /// What the present lock has used. Only this is saved, so the file does not grow.
    used: Mutex<HashMap<Digest, Digest>>,
}

impl DigestCache {
    pub fn open(prefix: &Path, hashing: Hashing) -> Self {
        let mut cache = Self { file: None, known: HashMap::new(), used: Mutex::default() };
        if hashing == Hashing::Cached
            && let Some(folder) = super::cache_folder()
        {
            let file = folder.join(format!("digests/{}.json", Digest::of(prefix.as_os_str().as_bytes())));
            // A cache that is absent or damaged only means that the files are read.
            cache.known = serde_json::from_slice(&fs::read(&file).unwrap_or_default()).unwrap_or_default();
            cache.file = Some(file);
        }
        cache
    }

    pub fn digest(&self, files: &PackageFiles) -> Digest {
        // The stamp comes first. A write while the files are read then leaves an entry that is never found again.
        let Some(stamp) = files.stamp() else { return files.hash() };
        let digest = match self.known.get(&stamp) {
            Some(digest) => *digest,
            None => files.hash(),
        };
        self.used.lock().unwrap().insert(stamp, digest);
        digest
    }

    pub fn save(self) {
        let Some(file) = self.file else { return };
        let used = self.used.into_inner().unwrap();
        if used.keys().all(|stamp| self.known.contains_key(stamp)) {
            return;
        }
        if let Err(error) = write_cache(&file, &used) {
            notice::note(format_args!("the Python packages will be hashed again next time: {error}"));
        }
    }
}

fn write_cache(file: &Path, digests: &HashMap<Digest, Digest>) -> Result<()> {
    files::create_folder(files::parent(file))?;
    files::replace(file, &serde_json::to_vec(digests).expect("digests are JSON"), Durability::Cached)
}

/// Says whether a file is one that Python compiles from a source and keeps beside it.
pub fn is_bytecode(name: &str) -> bool {
    name.ends_with(".pyc") || name.contains("__pycache__/")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest_of(name: &str, text: &str) -> Digest {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("file"), text).unwrap();
        PackageFiles::of(vec![PackageFile::new(name, folder.path().join("file"))]).hash()
    }

    #[test]
    fn a_script_counts_without_the_path_of_its_python() {
        let plain = digest_of("bin/tool", "#!/a/bin/python\nprint(1)\n");
        let long = "#!/bin/sh\n'''exec' '/b c/bin/python' \"$0\" \"$@\"\n' '''\nprint(1)\n";
        assert_eq!(digest_of("bin/tool", long), plain);
        assert_ne!(digest_of("bin/tool", "#!/a/bin/python\nprint(2)\n"), plain);
        assert_ne!(digest_of("bin/tool", "#!/bin/sh\nprint(1)\n"), plain);
        assert_ne!(digest_of("tool.py", "#!/a/python\n"), digest_of("tool.py", "#!/b/python\n"));
    }
}
