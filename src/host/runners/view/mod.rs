//! Sets up what a rerun's command sees of the file system. All of this runs in the command's own process, inside its
//! mount namespace, just before it starts.
//!
//! Invariant: in any view but the live one, no write reaches a file outside the rerun's own folder.
//!
//! Checked by `tests/cli/sealed.rs`.

mod guard;
mod mounts;
mod seal;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::base::error::{Doing as _, Result};

/// Makes `source` appear at `target`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub enum FileSystemView {
    /// The command has the host's files as they are.
    #[default]
    Live,
    /// The command can read the host's files, and what it writes outside `scratch` is lost when it ends.
    Guarded { scratch: PathBuf },
    /// The command sees only the system and what the plan lists.
    Sealed(SealPlan),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SealPlan {
    /// The rerun's own folder, which stays at its path.
    pub scratch: PathBuf,
    /// What else is visible. Each source is as the command would see it without the seal.
    pub visible: Vec<Mount>,
    /// The command's home folder, which has only what is `visible` in it.
    pub home: Option<PathBuf>,
    /// The command keeps the host's network. Only an experiment lends it that.
    pub lends_network: bool,
}

impl FileSystemView {
    pub fn is_live(&self) -> bool {
        matches!(self, Self::Live)
    }
}

/// Sets up a view, with the `mounts` over it.
pub(super) fn set_up(view: &FileSystemView, mounts: &[Mount]) -> Result<()> {
    let folder = std::env::current_dir().doing("find", "the working folder")?;
    if let FileSystemView::Guarded { scratch } = view {
        guard::set_up(scratch)?;
    }
    for mount in mounts {
        mounts::bind(mount)?;
    }
    if let FileSystemView::Sealed(plan) = view {
        seal::set_up(plan)?;
    }
    if !view.is_live() {
        // The working folder is still the one that the new mounts have covered.
        std::env::set_current_dir(&folder).doing("enter", &folder)?;
    }
    Ok(())
}
