//! End-to-end tests: each types commands into a shell, as a user would.

#[path = "../support/docker.rs"]
mod docker;
#[path = "../support/parts.rs"]
mod parts;
#[path = "../support/sandbox.rs"]
mod sandbox;

mod append;
mod container;
mod data;
mod engine;
mod hydraulic;
mod image;
mod inference;
mod install;
mod ledger;
mod pipeline;
mod preflight;
mod record;
mod replay;
mod reuse;
mod snapshot;
mod trtexec;
mod verify;
