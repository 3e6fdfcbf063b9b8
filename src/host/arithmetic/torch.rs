//! Starts the torch worker, and talks to it. libtorch is large and slow to load, so only that program links it.

use std::{
    fs::File,
    io::{self, BufRead as _, BufReader, Seek as _},
    path::{Path, PathBuf},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
};

use super::wire;
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os,
        os::process,
    },
    host::environment::{gpu::Device, programs},
};

const PROGRAM: &str = "stagelog-torch";
const GET_WORKER: &str =
    "set LIBTORCH to the folder of PyTorch 2.10 or 2.11, and install stagelog with `--features torch`";

/// Looks beside this program, and then on `PATH`.
pub fn find_worker() -> Result<PathBuf> {
    let beside =
        std::env::current_exe().map(|own| own.with_file_name(PROGRAM)).ok().filter(|path| path.is_file());
    beside.or_else(|| programs::resolve(PROGRAM, Path::new("/"), os::variable("PATH").as_deref())).ok_or_else(
        || Error::unavailable(format!("the torch worker, {PROGRAM}, is not installed")).old_hint(GET_WORKER),
    )
}

pub(super) struct Worker {
    child: Child,
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
    complaints: File,
}

impl Worker {
    /// Also gives the path of the libtorch that it loaded.
    pub(super) fn start(device: Device) -> Result<(Self, String)> {
        let program = find_worker()?;
        let complaints = tempfile::tempfile().doing("write in", std::env::temp_dir())?;
        let mut command = Command::new(&program);
        // An empty entry in LD_LIBRARY_PATH means the working folder, which may hold another's files.
        command
            .args([wire::PROTOCOL, &device.to_string()])
            .current_dir("/")
            .env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(complaints.try_clone().doing("start", &program)?);
        let mut child = command.spawn().doing("start", &program)?;
        let (questions, answers) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let mut worker = Self { child, questions, answers: BufReader::new(answers), complaints };

        let mut library = String::new();
        if worker.answers.read_line(&mut library).is_ok_and(|length| length > 0) {
            return Ok((worker, library.trim_end().to_owned()));
        }
        let hint = match device {
            Device::Cpu => GET_WORKER,
            Device::Cuda(_) => "give it a libtorch with CUDA in LD_LIBRARY_PATH, or pass `--backend native`",
        };
        Err(Error::unavailable(format!(
            "the torch worker cannot compute on {device}: {}",
            worker.last_words()
        ))
        .old_hint(hint))
    }

    /// See [`wire`].
    pub(super) fn sum(&mut self, bits: &[i64], windows: &[i64]) -> Result<(usize, Vec<i64>)> {
        let mut ask = || {
            wire::send(&mut self.questions, bits)?;
            wire::send(&mut self.questions, windows)?;
            let lowest = wire::receive(&mut self.answers)?.pop().ok_or(io::ErrorKind::InvalidData)?;
            Ok::<_, io::Error>((lowest as usize, wire::receive(&mut self.answers)?))
        };
        // A crash, or a card with no memory left, says nothing against the stage.
        ask().map_err(|_| Error::unavailable(format!("the torch worker ended: {}", self.last_words())))
    }

    pub(super) fn peak_memory_bytes(&self) -> Option<u64> {
        process::peak_memory_bytes(self.child.id())
    }

    /// libtorch follows its message with a backtrace, so only the first line counts.
    fn last_words(&mut self) -> String {
        let ending = self.end().map_or_else(|error| error.to_string(), |status| status.to_string());
        let said =
            self.complaints.rewind().and_then(|()| io::read_to_string(&self.complaints)).unwrap_or_default();
        said.lines().find(|line| !line.trim().is_empty()).map_or(ending, str::to_owned)
    }

    fn end(&mut self) -> io::Result<std::process::ExitStatus> {
        self.child.kill()?;
        self.child.wait()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
