use std::{ffi::OsString, path::PathBuf};

use super::terminal;
use crate::{
    base::error::{Error, Exit, Result},
    host::{
        docker, onnx,
        runners::{namespace, trace, worker, worker::Task},
    },
    store::{ledger, ledger::Dump},
};

/// What stagelog starts itself for. None of it is promised to users.
#[derive(clap::Subcommand)]
pub enum InternalArgs {
    /// Print what a copy of a sled folder holds
    DumpLog { what: Dump, folder: PathBuf },
    /// Do the task that a file describes, and leave the answer in it
    Work { task: String, file: PathBuf },
    /// Note the files that a process opens
    Trace { pid: i32, folder: PathBuf, roots: Vec<PathBuf> },
    /// Set up a rerun's view of the file system, and become its command
    Enter {
        plan: PathBuf,
        #[arg(last = true, required = true)]
        argv: Vec<OsString>,
    },
}

impl InternalArgs {
    pub fn execute(self) -> Result<Exit> {
        match self {
            Self::DumpLog { what, folder } => ledger::dump(&folder, what)?,
            Self::Work { task, file } => match task.as_str() {
                docker::Run::NAME => worker::serve::<docker::Run>(&file),
                docker::Build::NAME => worker::serve::<docker::Build>(&file),
                onnx::Load::NAME => worker::serve::<onnx::Load>(&file),
                onnx::Optimize::NAME => worker::serve::<onnx::Optimize>(&file),
                onnx::Inference::NAME => worker::serve::<onnx::Inference>(&file),
                _ => Err(Error::bad_input(format!("there is no task {task:?}"))),
            }?,
            Self::Trace { pid, folder, roots } => {
                trace::serve(pid, trace::Plan { roots, folder }, |line| terminal::line(line))?
            }
            Self::Enter { plan, argv } => namespace::enter(&plan, &argv)?,
        }
        Ok(Exit::Success)
    }
}
