//! Work that a second stagelog process does for a stage.
//!
//! To the executor, a worker is a command like any other. So a container or a native library gets
//! logs, a timeout and signals by the same code, its crash is a failed stage, and what it holds of a
//! GPU is free when it ends.

use std::{fs, path::Path, process::Command};

use serde::{Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

use crate::base::{
    error::{Doing as _, Error, Result},
    os::process,
};

pub trait Task: Serialize + DeserializeOwned {
    /// Tells `stagelog internal work` which task it has.
    const NAME: &str;
    type Answer: Serialize + DeserializeOwned;

    /// Runs in the worker.
    fn perform(self) -> Result<Self::Answer>;
}

/// The parent's side. One file carries the task there, and the answer back.
pub struct WorkerCall(NamedTempFile);

impl WorkerCall {
    pub fn new(task: &impl Task) -> Result<Self> {
        let file = NamedTempFile::new().doing("write in", std::env::temp_dir())?;
        serde_json::to_writer(&file, task).doing("write", file.path())?;
        Ok(Self(file))
    }

    pub fn argv<T: Task>(&self) -> Vec<String> {
        let file = self.0.path().to_string_lossy();
        [process::OWN_EXECUTABLE, "internal", "work", T::NAME, &file].map(str::to_owned).into()
    }

    /// `None` if the worker ended without one.
    pub fn answer<T: Task>(self) -> Option<Result<T::Answer>> {
        serde_json::from_slice(&fs::read(self.0.path()).ok()?).ok()
    }
}

/// Has a worker do a short task that belongs to no stage.
pub fn ask<T: Task>(task: &T, variables: Vec<(String, String)>) -> Result<T::Answer> {
    let call = WorkerCall::new(task)?;
    let argv = call.argv::<T>();
    let status =
        Command::new(&argv[0]).args(&argv[1..]).envs(variables).output().doing("start", "a worker")?.status;
    call.answer::<T>().unwrap_or_else(|| Err(Error::unavailable(format!("the worker ended with {status}"))))
}

/// The worker's side.
pub fn serve<T: Task>(file: &Path) -> Result<()> {
    let task: T = serde_json::from_slice(&fs::read(file).doing("read", file)?).doing("read", file)?;
    fs::write(file, serde_json::to_vec(&task.perform()).doing("write", file)?).doing("write", file)
}
