//! Witnesses, as c2sp.org/tlog-witness specifies them. Each cosigns a checkpoint only if it extends the last one
//! that it saw, so a log cannot show two auditors two histories.

mod client;
mod request;
mod server;

use std::path::{Path, PathBuf};

use ledger_schema::{Digest, Note};

pub use client::{Remote, gather};
#[cfg(any(test, feature = "fuzz"))]
pub use request::Request;
pub use server::Witness;

use crate::{
    error::Result,
    os::files::{self, Durability},
};

const ADD_CHECKPOINT: &str = "add-checkpoint";

/// Keeps two checkpoints that conflict in a folder below `shelf`, and returns that.
fn keep_evidence(shelf: &Path, label: &str, cosigned: Option<&Note>, refused: &Note) -> Result<PathBuf> {
    let folder = shelf.join(format!(
        "{label}-{:.12}",
        Digest::of(refused.to_string().split("\n\n").next().unwrap_or_default())
    ));
    files::create_folder(&folder)?;
    for (name, note) in [("cosigned", cosigned), ("refused", Some(refused))] {
        let save = |note: &Note| {
            files::replace(
                &folder.join(format!("{name}.checkpoint")),
                note.to_string().as_bytes(),
                Durability::Synced,
            )
        };
        note.map_or(Ok(()), save)?;
    }
    files::sync_upward(&folder).map(|()| folder)
}
