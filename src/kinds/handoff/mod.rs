//! A hand-off: the code of a training run, and the digests of all else that it needs, for another host.
//!
//! Invariant: its folder depends on nothing but the files' paths and contents, and the settings. So the
//! signature, which depends on a key and a clock, lies beside the folder and not in it.

pub mod archive;
mod freeze;
pub mod manifest;
mod plan;
mod receipt;
mod signature;

pub use freeze::Handoff;
pub use receipt::{Receipt, Receiver};
pub use signature::Signed;

pub const MANIFEST: &str = "manifest.json";
pub const CODE: &str = "code.tar.gz";
pub const PLAN: &str = "plan.json";
/// Follows the folder's name.
pub const SIGNATURE_SUFFIX: &str = ".sig";
