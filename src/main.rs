//! The `stagelog` command.
//!
//! Everything that touches the world is here. What a ledger's bytes are is in `ledger_schema`, and
//! what they mean is in `stagelog_replay`. `docs/architecture.md` has the map.

mod arithmetic;
mod bench;
mod cli;
mod data;
mod diff;
mod docker;
mod download;
mod environment;
mod error;
mod executor;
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
mod replay;
mod runners;
mod settings;
mod stages;
mod terminal;

fn main() -> std::process::ExitCode {
    cli::main()
}
