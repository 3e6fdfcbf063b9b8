//! Verifies and reads stagelog ledgers from Rust.
//!
//! An [`Auditor`] makes the checks of `stagelog verify`, on a ledger's folder or an export. What passes is
//! [`Verified`], and gives the stages and their files.
//!
//! ```no_run
//! let founder = std::fs::read_to_string("founder.key")?.trim().parse()?;
//! let ledger = stagelog::Auditor::trusting(&founder).verify("https://lab.example/ledger")?;
//! for run in ledger.stages().iter().filter_map(|stage| stage.success.as_ref()) {
//!     println!("{} has {} outputs", run.name, run.finished.outputs.len());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! It writes to no ledger and runs nothing from one. To append, run the command, or sign entries with [`schema`] and
//! post them to `stagelog serve`: a writer takes over its process's signals, logger and panic hook.

// Everything that touches the world is in this crate. `docs/architecture.md` has the map.
#![cfg_attr(feature = "fuzz", allow(dead_code))]

mod audit;
mod auditor;
mod base;
mod cli;
mod formats;
#[cfg(any(test, feature = "fuzz"))]
mod fuzz;
mod host;
mod kinds;
mod pipeline;
mod rerun;
mod serve;
mod stage;
mod store;
mod views;

pub use auditor::{AuditError, AuditErrorKind, Auditor, Verified};
#[doc(hidden)]
pub use cli::main as command_line;
/// The bytes of a ledger: events, keys, proofs and checkpoints.
pub use ledger_schema as schema;
pub use stagelog_replay::{Logged, history};
