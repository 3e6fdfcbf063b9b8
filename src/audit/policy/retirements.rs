//! Follows who has retired each stage. A retired stage escapes the rules, so it matters whose word that is.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{Body, KeyId, StageName, StagePath};
use stagelog_replay::Logged;

#[derive(Default)]
pub struct Retirements {
    /// The stages that each pipeline file had when it was last declared.
    listed: BTreeMap<StagePath, BTreeSet<StageName>>,
    /// The keys that have retired each stage since it last started, by name or by dropping it from its pipeline.
    signers: BTreeMap<StageName, BTreeSet<KeyId>>,
}

impl Retirements {
    pub fn note(&mut self, logged: &Logged) {
        let event = logged.event();
        match (logged.witnessed(), &event.stage) {
            (Some(Body::StageStarted(_)), Some(name)) => {
                self.signers.remove(name);
            }
            (Some(Body::StageRetired(_)), Some(name)) => {
                self.signers.entry(name.clone()).or_default().insert(event.keyid);
            }
            (Some(Body::PipelineDeclared(pipeline)), _) => {
                let listed = BTreeSet::from_iter(pipeline.stages.iter().cloned());
                for name in &listed {
                    self.signers.remove(name);
                }
                let earlier = self.listed.entry(pipeline.path.clone()).or_default();
                for dropped in earlier.difference(&listed) {
                    self.signers.entry(dropped.clone()).or_default().insert(event.keyid);
                }
                *earlier = listed;
            }
            _ => {}
        }
    }

    /// Returns the keys that have retired a stage.
    pub fn signers_of(&self, name: &StageName) -> BTreeSet<KeyId> {
        self.signers.get(name).cloned().unwrap_or_default()
    }
}
