//! Reads a sled log that may be damaged, by having a child read a copy of it.

use std::{
    fs::File,
    io::{BufRead as _, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::merkle::LeafHash;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::{
    child::SledChild,
    database::{self, BODY, ENTRY},
    waiting,
};
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// A child that writes nothing for this long has hung.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the child writes for each entry, on a line.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Dump {
    Entries,
    Leaves,
    /// Only for those that have a detached one.
    Bodies,
}

impl Dump {
    /// Returns the word by which `stagelog internal dump-log` is asked for this dump.
    fn argument(self) -> &'static str {
        match self {
            Self::Entries => "entries",
            Self::Leaves => "leaves",
            Self::Bodies => "bodies",
        }
    }
}

/// Does the child's work: writes what the sled log in `folder` holds to the child's `stdout`. Of the entries, it
/// writes those up to the first that is missing.
pub fn write_dump(folder: &Path, what: Dump, stdout: impl Write) -> Result<()> {
    let mut stdout = BufWriter::with_capacity(1 << 16, stdout);
    let sort = if matches!(what, Dump::Bodies) { BODY } else { ENTRY };
    let mut next_index = 0;
    let mut write = |key: &[u8], value: &[u8]| {
        // What waits may repeat what sled has, so an entry that is not the next does not end the search.
        let is_wanted =
            if sort == BODY { key.starts_with(&[BODY]) } else { key == database::key(ENTRY, next_index) };
        if !is_wanted {
            return Ok(());
        }
        next_index += 1;
        match what {
            Dump::Leaves => write!(stdout, "{}", LeafHash::of(value))?,
            Dump::Entries | Dump::Bodies => stdout.write_all(value)?,
        }
        stdout.write_all(b"\n")
    };

    if database::exists(folder) {
        database::scan(folder, sort, &mut write).doing("read", folder)?;
    }
    for record in waiting::read(folder) {
        write(&record.key, &record.value).doing("write", "stdout")?;
    }
    stdout.flush().doing("write", "stdout")
}

/// A child at work on a copy of a sled log. It is killed when this is dropped.
pub struct Probe {
    child: SledChild,
    /// The file that the child writes to.
    output: PathBuf,
    _scratch: TempDir,
}

impl Probe {
    /// Copies the sled log in `folder`, for which the caller holds the lock, and starts the child.
    pub fn start(folder: &Path, what: Dump) -> Result<Self> {
        let scratch = files::temporary_in(&std::env::temp_dir())?;
        let copy = scratch.path().join("copy");
        copy_folder(folder, &copy)?;

        let output = scratch.path().join("dump");
        let file = File::create(&output).doing("write", &output)?;
        let child = SledChild::start(&["dump-log".as_ref(), what.argument().as_ref(), copy.as_ref()], file)?;
        Ok(Self { child, output, _scratch: scratch })
    }

    /// Waits for the child. Returns false if it crashed or hung, and so wrote only part, if anything.
    pub fn wait(&mut self) -> bool {
        self.child.wait(PATIENCE)
    }

    /// Returns the lines that the child wrote.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>> + use<>> {
        let path = self.output.clone();
        let lines = BufReader::new(File::open(&path).doing("read", &path)?).split(b'\n');
        Ok(lines.map(move |line| line.doing("read", &path)))
    }
}

/// Copies the folders and regular files below `from`. Links, pipes and devices are left out.
pub(super) fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    for entry in WalkDir::new(from) {
        let entry = entry.doing("read", from)?;
        let copy = to.join(entry.path().strip_prefix(from).expect("it lies below"));
        if entry.file_type().is_dir() {
            files::create_folder(&copy)?;
        } else if entry.file_type().is_file() {
            reflink_copy::reflink_or_copy(entry.path(), &copy).doing("copy", entry.path())?;
        }
    }
    Ok(())
}
