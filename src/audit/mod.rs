//! Checking a ledger without trusting it, and handing it to people who will.

#[cfg(feature = "cli")]
pub mod ancestry;
pub mod audited;
pub mod export;
pub mod gc;
pub mod mend;
#[cfg(feature = "cli")]
pub mod pack;
pub mod pins;
#[cfg(feature = "cli")]
pub mod policy;
pub mod proof;
pub mod repair;
pub mod room;
pub mod target;
pub mod verify;
pub mod witness;
#[cfg(feature = "cli")]
pub mod works;
