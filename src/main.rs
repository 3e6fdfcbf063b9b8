//! The `stagelog` command.
//!
//! Everything that touches the world is here. What a ledger's bytes are is in `ledger_schema`, and
//! what they mean is in `stagelog_replay`. `docs/architecture.md` has the map.

#![cfg_attr(feature = "fuzz", no_main, allow(dead_code))]

mod arithmetic;
mod attestation;
mod bench;
mod bucket;
mod ci;
mod cli;
mod data;
mod diff;
mod docker;
mod download;
mod environment;
mod error;
mod executor;
mod export;
#[cfg(any(test, feature = "fuzz"))]
mod fuzz;
mod handoff;
mod keys;
mod ledger;
mod lineage;
mod objects;
mod onnx;
mod os;
mod pipeline;
mod profile;
mod project;
mod proof;
mod replay;
mod report;
mod runners;
mod server;
mod settings;
mod slurm;
mod source;
mod stages;
mod terminal;
mod witness;

#[cfg(not(feature = "fuzz"))]
fn main() -> std::process::ExitCode {
    cli::main()
}
