//! The four jobs that a kind may take over from the executor. Most kinds need none of them.
//!
//! To take over a job, a kind implements its trait, and puts itself into the matching field of its `Declaration`.

use std::path::{Path, PathBuf};

use ledger_schema::{PublicKey, body::Spec};
use stagelog_replay::history::Success;

use super::{Input, Judgement, Rerun, RunOptions, Workspace};
use crate::base::error::Result;

pub trait ReferredInputs {
    /// Returns the paths, from the stage's folder, of the files that the first input names.
    fn referred_inputs(&self, first: &Input<'_>) -> Result<Vec<String>>;
}

pub trait FindInputs {
    /// Returns the files below `folder` that the stage reads. With `may_wait`, it may wait for them to appear.
    fn find_inputs(&self, folder: &Path, spec: &Spec, may_wait: bool) -> Result<Vec<PathBuf>>;
}

pub trait Recheck {
    /// Returns the reasons to run the stage again that its spec, inputs and outputs do not show.
    fn recheck(&self, last: &Success, live: &Workspace, run_options: &RunOptions) -> Result<Vec<String>>;

    /// Returns a reason for each signed file beside the outputs that none of the ledger's `keys` has signed.
    fn recheck_signatures(
        &self,
        _last: &Success,
        _live: &Workspace,
        _keys: &[PublicKey],
    ) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

pub trait Judge {
    /// Says whether a rerun gave what was recorded.
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement>;
}
