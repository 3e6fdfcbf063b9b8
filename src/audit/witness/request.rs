//! The body of an `add-checkpoint` request.

use std::fmt;

use ledger_schema::merkle::NodeHash;

use crate::{audit::proof::text, store::ledger::SignedCheckpoint};

/// Asks a witness to cosign a checkpoint.
pub struct CosignRequest {
    /// The size that the witness is thought to have cosigned last.
    pub old_size: u64,
    /// The proof that `checkpoint` extends the log of that size.
    pub proof: Vec<NodeHash>,
    pub checkpoint: SignedCheckpoint,
}

impl CosignRequest {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let parts = text::parse("old", str::from_utf8(body).ok()?)?;
        Some(Self { old_size: parts.number, proof: parts.hashes, checkpoint: parts.checkpoint })
    }
}

impl fmt::Display for CosignRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text::write(f, "old", self.old_size, &self.proof, &self.checkpoint)
    }
}
