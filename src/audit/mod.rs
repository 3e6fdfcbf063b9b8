//! Checking a ledger without trusting it, and handing it to people who will.

pub mod export;
pub mod proof;
pub mod source;
pub mod witness;
