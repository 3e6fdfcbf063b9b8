//! Work that a second stagelog process does for a stage.
//!
//! To the executor, a worker is a command like any other. So a container or a native library gets
//! logs, a timeout and signals by the same code, its crash is a failed stage, and what it holds of a
//! GPU is free when it ends.

use std::{
    fs,
    io::Write,
    path::Path,
    process::{Command, ExitStatus},
};

use serde::{Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

use crate::base::{
    error::{Doing as _, Error, ErrorKind, Fact, Relayed, Result},
    os::process,
};

/// Something that a worker can do. Each task must also be listed in `host::tasks`.
pub trait Task: Serialize + DeserializeOwned {
    /// Tells `stagelog internal work` which task it has.
    const NAME: &str;
    type Answer: Serialize + DeserializeOwned;

    /// Does the task. This runs in the worker.
    fn perform(self, streams: WorkerStreams<'_>) -> Result<Self::Answer>;
}

/// The worker's stdout and stderr. What a task writes to them becomes the log of its stage.
pub struct WorkerStreams<'a> {
    pub stdout: &'a mut dyn Write,
    pub stderr: &'a mut dyn Write,
}

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error("there is no task {name:?}")]
    UnknownTask { name: String },
    #[error("the worker ended with {status}")]
    NoAnswer { status: ExitStatus },
}

impl Fact for WorkerError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::UnknownTask { .. } => ErrorKind::BadInput,
            Self::NoAnswer { .. } => ErrorKind::Unavailable,
        }
    }
}

/// The parent's side of one task. One file carries the task to the worker, and the answer back.
pub struct WorkerCall {
    file: NamedTempFile,
}

impl WorkerCall {
    pub fn new(task: &impl Task) -> Result<Self> {
        let file = NamedTempFile::new().doing("write in", std::env::temp_dir())?;
        serde_json::to_writer(&file, task).doing("write", file.path())?;
        Ok(Self { file })
    }

    /// Returns the command line that starts the worker.
    pub fn argv<T: Task>(&self) -> Vec<String> {
        let file = self.file.path().to_string_lossy();
        [process::OWN_EXECUTABLE, "internal", "work", T::NAME, &file].map(str::to_owned).into()
    }

    /// Returns the worker's answer, or `None` if it ended without one.
    pub fn answer<T: Task>(self) -> Option<Result<T::Answer>> {
        let text = fs::read(self.file.path()).ok()?;
        // Unless the worker has answered, the file still holds the task, which does not parse as an answer.
        let answer: Result<T::Answer, Relayed> = serde_json::from_slice(&text).ok()?;
        Some(answer.map_err(Error::from))
    }
}

/// Has a worker do a short task that belongs to no stage.
pub fn ask<T: Task>(task: &T, variables: Vec<(String, String)>) -> Result<T::Answer> {
    let call = WorkerCall::new(task)?;
    let argv = call.argv::<T>();
    let output =
        Command::new(&argv[0]).args(&argv[1..]).envs(variables).output().doing("start", "a worker")?;
    match call.answer::<T>() {
        Some(answer) => answer,
        None => Err(WorkerError::NoAnswer { status: output.status }.into()),
    }
}

/// The worker's side: does the task that `file` describes, and replaces it with the answer.
pub fn serve<T: Task>(file: &Path, streams: WorkerStreams<'_>) -> Result<()> {
    let task = fs::read(file).doing("read", file)?;
    let task: T = serde_json::from_slice(&task).doing("read", file)?;
    let answer = task.perform(streams).map_err(|error| error.relayed());
    let answer = serde_json::to_vec(&answer).doing("write", file)?;
    fs::write(file, answer).doing("write", file)
}

#[cfg(test)]
mod tests {
    use std::io;

    use serde::Deserialize;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Halving {
        number: u32,
    }

    impl Task for Halving {
        const NAME: &str = "halve";
        type Answer = u32;

        fn perform(self, _: WorkerStreams<'_>) -> Result<u32> {
            if self.number % 2 == 1 {
                return Err(WorkerError::UnknownTask { name: "odd".to_owned() }.into());
            }
            Ok(self.number / 2)
        }
    }

    fn served(number: u32) -> Result<u32> {
        let call = WorkerCall::new(&Halving { number }).unwrap();
        let streams = WorkerStreams { stdout: &mut io::sink(), stderr: &mut io::sink() };
        serve::<Halving>(call.file.path(), streams).unwrap();
        call.answer::<Halving>().unwrap()
    }

    #[test]
    fn an_answer_or_an_error_comes_back_through_the_file() {
        assert_eq!(served(4).unwrap(), 2);
        let error = served(3).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadInput);
        assert_eq!(error.to_string(), r#"there is no task "odd""#);
    }

    #[test]
    fn a_task_that_was_never_done_has_no_answer() {
        let call = WorkerCall::new(&Halving { number: 4 }).unwrap();
        assert!(call.answer::<Halving>().is_none());
    }
}
