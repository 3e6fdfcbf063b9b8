//! The files in the folder of a submission, which its submitter and its tasks share.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use super::SlurmError;
use crate::base::{
    error::{Doing as _, Result},
    os::files::{self, Durability},
};

/// Holds the random name under which Slurm knows the job.
pub const NAME: &str = "name";
/// Holds the name of the cluster that took the job, if `sbatch` gave one.
pub const CLUSTER: &str = "cluster";
/// The script that `sbatch` is given.
pub const SCRIPT: &str = "job.sh";
/// Tells the tasks what to do.
pub const ORDER: &str = "order.json";

/// All that varies comes to the script as arguments, so nothing in it needs quoting.
const SCRIPT_TEXT: &str = r#"#!/bin/sh
folder=$1 program=$2
shift 2
exec >>"$folder/${SLURM_ARRAY_TASK_ID:-0}.log" 2>&1
exec "$program" --ticket "$folder" "$@"
"#;

/// Returns the file to which the script sends all that a task prints.
pub fn log_file(folder: &Path, task: usize) -> PathBuf {
    folder.join(format!("{task}.log"))
}

pub fn answer_file(folder: &Path, task: usize) -> PathBuf {
    folder.join(format!("{task}.answer"))
}

/// Writes all that a job needs. The name comes last, because it is what a later command resumes by.
pub fn prepare(folder: &Path, name: &str, order: &impl Serialize) -> Result<()> {
    let order = serde_json::to_vec(order).expect("an order is plain JSON");
    files::replace(&folder.join(SCRIPT), SCRIPT_TEXT.as_bytes(), Durability::Synced)?;
    files::replace(&folder.join(ORDER), &order, Durability::Synced)?;
    files::replace(&folder.join(NAME), name.as_bytes(), Durability::Synced)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read(path).doing("read", path)?;
    serde_json::from_slice(&text).doing("read", path)
}

/// Locks the folder for as long as the result is kept. Two commands must not collect one submission.
pub fn lock(folder: &Path) -> Result<File> {
    let file =
        File::options().append(true).create(true).open(folder.join("lock")).doing("write in", folder)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(SlurmError::AlreadyWatched.into()),
        // A file system with no locks cannot tell, and that must not stop the work.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}
