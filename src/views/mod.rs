//! What a ledger shows to people and to other tools: reports, lineage and attestations.

pub mod attestation;
pub mod ci;
pub mod lineage;
pub mod report;
pub mod tone;
