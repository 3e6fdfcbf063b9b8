//! Holds a ledger to an auditor's own rules: who may sign which stage, who must have replayed it, which witnesses must
//! have cosigned, and which stage must have made a file.
//!
//! Invariant: a policy comes from the auditor's file alone. It knows keys by their bytes, and never by the names or
//! the roles that the ledger gives them.
//!
//! Invariant: a rule that finds nothing to check does not hold.
//!
//! Checked by `tests/cli/policy.rs`.

mod file;
mod judge;
mod people;
mod retirements;

use std::collections::BTreeSet;

use ledger_schema::{Body, KeyId};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::Logged;

pub use self::file::{Policy, PolicyFileError};
use self::{judge::PolicyJudge, people::KeyHolders, retirements::Retirements};
use super::{ancestry::RunCollector, verify::Audit};
use crate::{base::error::Result, store::objects::Objects};

/// One rule of a policy, and what came of it.
#[derive(Clone, Serialize, JsonSchema)]
pub struct PolicyResult {
    /// What the ledger shows, in words.
    pub found: String,
    /// Whether the rule holds.
    pub holds: bool,
    /// What the policy asks, in words.
    pub rule: String,
}

/// Says how many rules are broken, if any is.
pub fn breach(results: &[PolicyResult]) -> Option<String> {
    match results.iter().filter(|result| !result.holds).count() {
        0 => None,
        1 => Some("1 rule of the policy is broken".to_owned()),
        broken => Some(format!("{broken} rules of the policy are broken")),
    }
}

/// What the events of a ledger say of its runs and their replays.
#[derive(Default)]
pub struct PolicyEvidence {
    runs: RunCollector,
    self_rotated: BTreeSet<KeyId>,
    retirements: Retirements,
}

impl PolicyEvidence {
    pub fn note(&mut self, logged: &Logged) -> Result<()> {
        self.runs.note(logged)?;
        self.retirements.note(logged);
        if let Some(Body::KeyRotated(rotated)) = logged.witnessed()
            && rotated.from == logged.event().keyid
        {
            self.self_rotated.insert(rotated.from);
        }
        Ok(())
    }

    /// Returns the result of each rule. A ledger that has failed its `audit` is not judged, and gives none.
    pub fn judge(self, policy: &Policy, audit: &Audit, objects: &Objects) -> Result<Vec<PolicyResult>> {
        let (Some(keyring), Some(checkpoint), []) = (&audit.keyring, &audit.checkpoint, &audit.problems[..])
        else {
            return Ok(Vec::new());
        };
        let judge = PolicyJudge {
            policy,
            people: KeyHolders { keyring, self_rotated: &self.self_rotated },
            runs: &self.runs.finish(objects),
            retirements: &self.retirements,
        };
        judge.results(&checkpoint.note)
    }
}
