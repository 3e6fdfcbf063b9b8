//! What a ledger shows to people and to other tools: events, differences, reports, lineage and attestations.

pub mod attestation;
mod bill;
pub mod ci;
pub mod contrast;
pub mod diff;
mod error;
pub mod events;
pub mod exact;
pub mod lineage;
pub mod models;
pub mod picture;
pub mod present;
pub mod report;
pub mod reproductions;
pub mod run_diff;
pub mod runs;
pub mod sealing;
pub mod steps;
mod stored_object;
pub mod summary;
pub mod tone;

pub use error::ViewError;
