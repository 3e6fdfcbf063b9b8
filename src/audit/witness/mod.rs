//! Witnesses, as c2sp.org/tlog-witness specifies them. Each cosigns a checkpoint only if it extends the last one
//! that it saw, so a log cannot show two auditors two histories.

mod client;
mod request;

pub use client::{RemoteWitness, gather};
pub use request::Request;

pub const ADD_CHECKPOINT: &str = "add-checkpoint";
