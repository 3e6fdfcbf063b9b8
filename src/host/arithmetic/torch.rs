//! Starts the torch worker, and talks to it. libtorch is large and slow to load, so only that program links it.

use std::{
    fs::File,
    io::{self, BufRead as _, BufReader, Seek as _},
    path::{Path, PathBuf},
    process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio},
};

use super::{TorchWorkerError, wire};
use crate::{
    base::{
        error::{Doing as _, Result},
        os,
        os::process,
    },
    host::environment::{gpu::Device, programs},
};

pub(super) const PROGRAM: &str = "stagelog-torch";

/// Looks for the torch worker beside this program, and then on `PATH`.
pub fn find_worker() -> Result<PathBuf> {
    if let Ok(own_path) = std::env::current_exe() {
        let beside = own_path.with_file_name(PROGRAM);
        if beside.is_file() {
            return Ok(beside);
        }
    }
    let on_path = programs::resolve(PROGRAM, Path::new("/"), os::variable("PATH").as_deref());
    Ok(on_path.ok_or(TorchWorkerError::NotInstalled)?)
}

/// The worker's answer to one question. [`wire`] says what it means.
pub(super) struct DigitSums {
    pub lowest: usize,
    pub digits: Vec<i64>,
}

/// A running `stagelog-torch`, which is killed when this is dropped.
pub(super) struct TorchWorker {
    child: Child,
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
    /// The worker's stderr. It is a file and not a pipe, so that the worker never waits for it to be read.
    complaints: File,
    /// The path of the libtorch that the worker loaded.
    pub library: String,
}

impl TorchWorker {
    /// Starts a worker, and waits until it has shown that it can compute on `device`.
    pub fn start(device: Device) -> Result<Self> {
        let mut worker = Self::spawn(device)?;
        let mut greeting = String::new();
        match worker.answers.read_line(&mut greeting) {
            Ok(0) | Err(_) => {
                Err(TorchWorkerError::CannotCompute { device, last_words: worker.last_words() }.into())
            }
            Ok(_) => {
                worker.library = greeting.trim_end().to_owned();
                Ok(worker)
            }
        }
    }

    fn spawn(device: Device) -> Result<Self> {
        let program = find_worker()?;
        let complaints = tempfile::tempfile().doing("write in", std::env::temp_dir())?;
        let mut child = Command::new(&program)
            .args([wire::PROTOCOL, &device.to_string()])
            // An empty entry in LD_LIBRARY_PATH means the working folder, which may hold another's files.
            .current_dir("/")
            // CUDA then numbers the cards as `nvidia-smi` does.
            .env("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(complaints.try_clone().doing("start", &program)?)
            .spawn()
            .doing("start", &program)?;
        let questions = child.stdin.take().expect("it is piped");
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, questions, answers, complaints, library: String::new() })
    }

    /// Has the worker add up doubles. `bits` has their bits, and `windows` the number of the window of each.
    pub fn sum(&mut self, bits: &[i64], windows: &[i64]) -> Result<DigitSums> {
        match self.ask(bits, windows) {
            Ok(sums) => Ok(sums),
            // A broken pipe only shows that the worker has gone. Its stderr says why.
            Err(_) => Err(TorchWorkerError::Ended { last_words: self.last_words() }.into()),
        }
    }

    fn ask(&mut self, bits: &[i64], windows: &[i64]) -> io::Result<DigitSums> {
        wire::send(&mut self.questions, bits)?;
        wire::send(&mut self.questions, windows)?;
        let lowest = wire::receive(&mut self.answers)?.pop().ok_or(io::ErrorKind::InvalidData)?;
        let digits = wire::receive(&mut self.answers)?;
        Ok(DigitSums { lowest: lowest as usize, digits })
    }

    pub fn peak_memory_bytes(&self) -> Option<u64> {
        process::peak_memory_bytes(self.child.id())
    }

    /// Ends the worker, and returns what it complained of, or else how it ended.
    fn last_words(&mut self) -> String {
        let ending = match self.end() {
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        let complaints = self.read_complaints().unwrap_or_default();
        // libtorch follows its message with a backtrace, so only the first line counts.
        match complaints.lines().find(|line| !line.trim().is_empty()) {
            Some(line) => line.to_owned(),
            None => ending,
        }
    }

    fn read_complaints(&mut self) -> io::Result<String> {
        self.complaints.rewind()?;
        io::read_to_string(&self.complaints)
    }

    fn end(&mut self) -> io::Result<ExitStatus> {
        self.child.kill()?;
        self.child.wait()
    }
}

impl Drop for TorchWorker {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
