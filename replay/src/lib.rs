//! What a stagelog ledger means: its rules, its projections, and the verdicts of a replay.
//!
//! Invariant: the events alone decide every result. This crate has no access to sled, the clock,
//! the environment, the network or other processes. Otherwise an audit could blame a stage for a
//! difference between two computers.
//!
//! Need an outside value? Record it in an event first, or take it as an argument.

pub mod benchmarks;
pub mod compare;
pub mod contracts;
pub mod freshness;
pub mod history;
pub mod lineage;
mod logged;
pub mod models;
pub mod plan;
pub mod protocol;
pub mod reproductions;
pub mod reuse;
pub mod rules;
mod running;
pub mod snapshot;
pub mod steps;
mod store;
#[cfg(test)]
mod testing;

pub use logged::Logged;
pub use store::{MemoryStore, Store, StoreError};
