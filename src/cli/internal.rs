use std::{ffi::OsString, path::PathBuf};

use crate::{
    error::{Exit, Result},
    ledger::{self, Dump},
    runners::namespace,
};

/// What stagelog starts itself for. None of it is promised to users.
#[derive(clap::Subcommand)]
pub enum Internal {
    /// Print what a copy of a sled folder holds
    DumpLog { what: Dump, folder: PathBuf },
    /// Set up a rerun's view of the file system, and become its command
    Enter {
        plan: PathBuf,
        #[arg(last = true, required = true)]
        argv: Vec<OsString>,
    },
}

impl Internal {
    pub fn execute(self) -> Result<Exit> {
        match self {
            Self::DumpLog { what, folder } => ledger::dump(&folder, what)?,
            Self::Enter { plan, argv } => namespace::enter(&plan, &argv)?,
        }
        Ok(Exit::Success)
    }
}
