//! `stagelog internal`: the hidden commands that one stagelog process starts another with.

use std::{ffi::OsString, io, path::PathBuf};

use ledger_schema::merkle::{NodeHash, TreeHead};

use super::{exit::Exit, terminal};
use crate::{
    base::error::Result,
    host::{
        runners::{intercept, keeper, namespace, trace, worker::WorkerStreams},
        tasks,
    },
    store::ledger::sled_log::{self, Dump},
};

/// The arguments that follow `stagelog`, if they start with `internal`.
#[derive(clap::Parser)]
pub struct InternalCall {
    #[command(subcommand)]
    pub command: InternalArgs,
}

/// What stagelog starts itself for. None of it is promised to users.
#[derive(clap::Subcommand)]
pub enum InternalArgs {
    /// Print what a copy of a sled folder holds
    DumpLog { what: Dump, folder: PathBuf },
    /// Copy a ledger's journal into a sled folder, up to a head
    FeedLog { ledger: PathBuf, folder: PathBuf, size: u64, root: NodeHash },
    /// Do the task that a file describes, and leave the answer in it
    Work { task: String, file: PathBuf },
    /// Run the command that arrives on a descriptor, and outlive all that it starts
    Keep { channel: i32 },
    /// Note the files that a process opens
    Trace { pid: i32, folder: PathBuf, roots: Vec<PathBuf> },
    /// Change what the kernel tells a process, as a file in the folder says
    Intercept { pid: i32, folder: PathBuf },
    /// Give a process each second file when it asks for the one before
    Redirect { pid: i32, paths: Vec<PathBuf> },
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
            Self::DumpLog { what, folder } => sled_log::write_dump(&folder, what, io::stdout().lock())?,
            Self::FeedLog { ledger, folder, size, root } => {
                sled_log::feed(&ledger, &folder, TreeHead { size, root }, io::stdout())?;
            }
            Self::Work { task, file } => {
                // The parent keeps what a worker writes here as the log of its stage.
                let streams = WorkerStreams { stdout: &mut io::stdout(), stderr: &mut io::stderr() };
                tasks::serve(&task, &file, streams)?;
            }
            Self::Keep { channel } => keeper::serve(channel)?,
            Self::Trace { pid, folder, roots } => {
                trace::serve(pid, trace::Plan { roots, folder }, |line| terminal::line(line))?;
            }
            Self::Intercept { pid, folder } => intercept::serve(pid, &folder, |line| terminal::line(line))?,
            Self::Redirect { pid, paths } => {
                intercept::redirect::serve(pid, &paths, |line| terminal::line(line))?;
            }
            Self::Enter { plan, argv } => {
                namespace::enter(&plan, &argv)?;
                // This process has not become the command. Its parent finds the reason in the plan's file.
                return Ok(Exit::Failed);
            }
        }
        Ok(Exit::Success)
    }
}
