//! The body of `add-checkpoint`.

use std::fmt;

use ledger_schema::merkle::NodeHash;

use crate::{audit::proof::hashes, store::ledger::SignedCheckpoint};

pub struct Request {
    /// The size that the witness is thought to have cosigned last.
    pub old_size: u64,
    pub proof: Vec<NodeHash>,
    pub checkpoint: SignedCheckpoint,
}

impl Request {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (old_size, proof, checkpoint) = hashes::parse("old", str::from_utf8(body).ok()?)?;
        Some(Self { old_size, proof, checkpoint })
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        hashes::write(f, "old", self.old_size, &self.proof, &self.checkpoint)
    }
}
