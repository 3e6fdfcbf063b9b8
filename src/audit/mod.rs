//! Checking a ledger without trusting it, and handing it to people who will.

pub mod export;
mod mend;
pub mod proof;
mod repair;
pub mod source;
pub mod verify;
pub mod witness;
