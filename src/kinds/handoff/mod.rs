//! A hand-off: the code of a training run, and the digests of all else that it needs, for another host.
//!
//! The sender's `handoff` stage is in `freeze.rs`, and the far side's `handoff receive` in `receive.rs`.
//!
//! Invariant: its folder depends on nothing but the files' paths and contents, and the settings. So the
//! signature, which depends on a key and a clock, lies beside the folder and not in it.

pub mod archive;
mod contents;
mod error;
mod freeze;
pub mod manifest;
mod plan;
mod receipt;
mod receive;
mod signature;
mod values;

pub use error::{
    FreezeError, HandoffDifference, HandoffManifestError, HandoffRefusal, HandoffSignatureError,
};
pub use freeze::Handoff;
pub use receive::{HandoffReceiver, ReceiveOutcome};
pub use signature::{SignedHandoff, signature_beside};

const MANIFEST: &str = "manifest.json";
const CODE: &str = "code.tar.gz";
const PLAN: &str = "plan.json";
/// The signature's name is the folder's name with this suffix.
const SIGNATURE_SUFFIX: &str = ".sig";
