//! End-to-end tests: each types commands into a shell, as a user would.

#[path = "../support/parts.rs"]
mod parts;
#[path = "../support/sandbox.rs"]
mod sandbox;

mod append;
mod data;
mod hydraulic;
mod ledger;
mod pipeline;
mod record;
mod replay;
mod snapshot;
mod verify;
