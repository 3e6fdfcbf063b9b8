//! The rules that decide what passes a replay.
//!
//! Invariant: each rule is a function of its arguments alone, and touches no file, process or clock. A false pass
//! is the worst fault that stagelog can have, so the unit tests beside each rule try what it must reject.

pub mod conclusion;
pub mod failure;
pub mod gpu;
pub mod lack;
pub mod output;
pub mod trust;
