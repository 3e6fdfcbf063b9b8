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
//! post them to `stagelog serve`: a writer takes over its process's signals, and starts itself again.
//!
//! # Features
//!
//! By default this crate builds the whole command. With `default-features = false` it has just the [`Auditor`], and
//! builds without Docker, ONNX Runtime, S3 and the server. The feature `s3` adds exports and objects in S3, and `cli`
//! adds the command.

// An auditor uses only a part of the lower layers. The default build is the one that finds code which nobody uses.
#![cfg_attr(any(feature = "fuzz", not(feature = "cli")), allow(dead_code, unused_imports))]

// The layers stand here from the highest to the lowest, and each imports only those below it.
// `docs/architecture.md` has the map.

#[cfg(any(all(test, feature = "cli"), feature = "fuzz"))]
mod fuzz;

mod auditor;

#[cfg(feature = "cli")]
mod cli;
/// Without the command, only its hints are needed: [`AuditError::hint`] gives them to programs.
#[cfg(not(feature = "cli"))]
mod cli {
    mod hints;
}

#[cfg(feature = "cli")]
mod serve;

#[cfg(feature = "cli")]
mod views;

#[cfg(feature = "cli")]
mod rerun;

#[cfg(feature = "cli")]
mod pipeline;

#[cfg(feature = "cli")]
mod kinds;

#[cfg(feature = "cli")]
mod stage;

mod audit;

mod store;

mod host;

#[cfg(feature = "cli")]
mod formats;

mod base;

pub use auditor::{AuditError, AuditErrorKind, Auditor, Verified};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as command_line;
/// The bytes of a ledger: events, keys, proofs and checkpoints.
pub use ledger_schema as schema;
pub use stagelog_replay::{Logged, history};
