//! The client's side of witnesses, as c2sp.org/tlog-witness specifies them. A witness cosigns a checkpoint only if
//! it extends the last one that it saw, so a log cannot show two auditors two histories.

mod client;
mod error;
mod request;

pub use client::{Cosigned, RemoteWitness, gather};
pub use error::CosignError;
pub use request::CosignRequest;

/// The path, below a witness's URL, to which checkpoints are posted.
pub const ADD_CHECKPOINT: &str = "add-checkpoint";
