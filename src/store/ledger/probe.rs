//! Reads an index that may be damaged. sled can crash or hang on one, so a child process reads a copy of it, under
//! a deadline.

use std::{
    fs::{self, File},
    io::{BufRead as _, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use ledger_schema::merkle::LeafHash;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::{INDEX, index::EventIndex};
use crate::base::{
    error::{Doing as _, Result},
    os::{files, process},
};

/// A child that writes nothing for this long has hung.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL_PAUSE: Duration = Duration::from_millis(2);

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

/// Does the child's work: writes what the index in `folder` holds to the child's `stdout`.
pub fn write_dump(folder: &Path, what: Dump, stdout: impl Write) -> Result<()> {
    let index = EventIndex::salvage(folder);
    let mut stdout = BufWriter::with_capacity(1 << 16, stdout);
    // The index cannot be told to stop, so the first failure to write is kept until it is done.
    let mut written = Ok(());
    let mut write_line = |line: &[u8]| {
        if written.is_ok() {
            written = stdout.write_all(line).and_then(|()| stdout.write_all(b"\n"));
        }
    };
    match what {
        Dump::Entries => index.lines(write_line)?,
        Dump::Leaves => index.lines(|line| write_line(LeafHash::of(line).to_string().as_bytes()))?,
        Dump::Bodies => index.bodies(write_line)?,
    }
    // The copy is thrown away, so sled need not tidy it.
    std::mem::forget(index);
    written.doing("write", "stdout")?;
    stdout.flush().doing("write", "stdout")
}

/// A child at work on a copy of an index. It is killed when this is dropped.
pub struct Probe {
    child: Child,
    /// The file that the child writes to.
    output: PathBuf,
    _scratch: TempDir,
}

impl Probe {
    /// Copies the index in `folder`, for which the caller holds the lock, and starts the child.
    pub fn start(folder: &Path, what: Dump) -> Result<Self> {
        let scratch = files::temporary_in(&std::env::temp_dir())?;
        let copy = scratch.path().join(INDEX);
        copy_folder(folder, &copy)?;

        let output = scratch.path().join("dump");
        let what = what.argument();
        let mut command = Command::new(process::OWN_EXECUTABLE);
        command.args(["internal", "dump-log", what]).arg(&copy);
        // sled would otherwise find the program `sync`, and wait for every disk of the host.
        command.env("PATH", scratch.path());
        command.stdin(Stdio::null()).stderr(Stdio::null());
        command.stdout(File::create(&output).doing("write", &output)?);
        process::die_with_us(&mut command);
        let child = command.spawn().doing("start", "stagelog")?;
        Ok(Self { child, output, _scratch: scratch })
    }

    /// Waits for the child. Returns false if it crashed or hung, and so wrote only part, if anything.
    pub fn wait(&mut self) -> bool {
        let mut written_bytes = 0;
        let mut last_progress = Instant::now();
        while last_progress.elapsed() < PATIENCE {
            match self.child.try_wait() {
                Ok(Some(status)) => return status.success(),
                Ok(None) => std::thread::sleep(POLL_PAUSE),
                Err(_) => return false,
            }
            let length = fs::metadata(&self.output).map_or(0, |output| output.len());
            if length > written_bytes {
                written_bytes = length;
                last_progress = Instant::now();
            }
        }
        false
    }

    /// Returns the lines that the child wrote.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>> + use<>> {
        let path = self.output.clone();
        let lines = BufReader::new(File::open(&path).doing("read", &path)?).split(b'\n');
        Ok(lines.map(move |line| line.doing("read", &path)))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Copies the folders and regular files below `from`. Links, pipes and devices are left out.
fn copy_folder(from: &Path, to: &Path) -> Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ledger::testing::TestLedger;

    #[test]
    fn a_dump_has_the_lines_of_sled_and_then_those_of_the_write_back_cache() {
        let test = TestLedger::with_events(3);
        let mut dumped = Vec::new();
        write_dump(&test.ledger.folder().join(INDEX), Dump::Entries, &mut dumped).unwrap();
        assert_eq!(String::from_utf8(dumped).unwrap().lines().collect::<Vec<_>>(), test.lines());
    }
}
