//! Reading a sled folder that may be damaged: as a copy, in a child process, with a deadline.

use std::{
    fs::{self, File},
    io::{self, BufRead as _, BufReader, BufWriter, Write as _},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use clap::ValueEnum as _;
use ledger_schema::merkle::LeafHash;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::index::Index;
use crate::base::{
    error::{Doing as _, Result},
    os::{files, process},
};

/// A child that writes nothing for this long has hung.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the child writes for each entry, on a line.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Dump {
    Entries,
    Leaves,
    /// Only for those that have a detached one.
    Bodies,
}

/// The child's side: writes what the sled folder holds to stdout.
pub fn dump(folder: &Path, what: Dump) -> Result<()> {
    let (index, mut out, mut written) =
        (Index::salvage(folder), BufWriter::with_capacity(1 << 16, io::stdout().lock()), Ok(()));
    let mut write = |line: &[u8]| {
        if written.is_ok() {
            written = out.write_all(line).and_then(|()| out.write_all(b"\n"));
        }
    };
    match what {
        Dump::Entries => index.lines(write),
        Dump::Leaves => index.lines(|line| write(LeafHash::of(line).to_string().as_bytes())),
        Dump::Bodies => index.bodies(write),
    }?;
    // The copy is thrown away, so sled need not tidy it.
    std::mem::forget(index);
    written.and_then(|()| out.flush()).doing("write", "stdout")
}

/// A child at work on a copy of a sled folder.
pub struct Probe {
    child: Child,
    scratch: TempDir,
}

impl Probe {
    /// Copies `folder`, for which the caller holds the lock, and starts the child.
    pub fn start(folder: &Path, what: Dump) -> Result<Self> {
        let scratch = files::temporary_in(&std::env::temp_dir())?;
        let (copy, output) = (scratch.path().join("log"), scratch.path().join("dump"));
        for entry in WalkDir::new(folder) {
            let entry = entry.doing("read", folder)?;
            let to = copy.join(entry.path().strip_prefix(folder).expect("it lies below"));
            if entry.file_type().is_dir() {
                files::create_folder(&to)?;
            } else if entry.file_type().is_file() {
                reflink_copy::reflink_or_copy(entry.path(), &to).doing("copy", entry.path())?;
            }
        }
        let mut command = Command::new(process::OWN_EXECUTABLE);
        command
            .args(["internal", "dump-log", what.to_possible_value().expect("none is skipped").get_name()])
            .arg(&copy);
        // sled would otherwise find `sync`, and wait for every disk of the host.
        command
            .env("PATH", scratch.path())
            .stdin(Stdio::null())
            .stderr(Stdio::null())
            .stdout(File::create(&output).doing("write", &output)?);
        process::die_with_us(&mut command);
        Ok(Self { child: command.spawn().doing("start", "stagelog")?, scratch })
    }

    /// Waits for the child. Returns false if it crashed or hung, and so wrote only part, if anything.
    pub fn wait(&mut self) -> bool {
        let (mut written, mut since) = (0, Instant::now());
        while since.elapsed() < PATIENCE {
            match self.child.try_wait() {
                Ok(None) => std::thread::sleep(Duration::from_millis(2)),
                ended => return ended.is_ok_and(|status| status.is_some_and(|status| status.success())),
            }
            let now = fs::metadata(self.scratch.path().join("dump")).map_or(0, |dump| dump.len());
            if now > written {
                (written, since) = (now, Instant::now());
            }
        }
        false
    }

    /// The lines that the child wrote.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>> + use<>> {
        let path = self.scratch.path().join("dump");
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
