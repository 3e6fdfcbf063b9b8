//! Audits a ledger, and chooses which of its runs are replayed.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use ledger_schema::{Body, KeyId, LedgerId, PublicKey, RunId, body::PipelineDeclared};
use stagelog_replay::{
    MemoryStore,
    history::{self, Success},
};

use super::{RerunError, snapshot};
use crate::{
    audit::{
        audited,
        target::AuditTarget,
        verify::{Audit, Checks},
    },
    base::{error::Result, names, notice},
    store::ledger::{Keyring, Ledger, SignedCheckpoint},
};

/// Which runs the user wants replayed.
pub struct ReplaySelection<'a> {
    /// The names of the stages. With no names, every current stage is meant.
    pub stages: &'a [String],
    /// The start of a run's id. Without one, each stage's latest success is meant.
    pub run: Option<&'a str>,
    /// The folder of a snapshot. The stages that it vouches for are left out.
    pub changed_since: Option<&'a Path>,
    /// Whether each rerun will feed the stages that read from it.
    pub is_chain: bool,
}

/// The history of a ledger, which may be believed only if its audit has passed.
pub struct AuditedHistory {
    pub audit: Audit,
    store: MemoryStore,
    /// The runs whose ids start as the selection says.
    matching_runs: BTreeSet<RunId>,
    predecessors: HashMap<KeyId, KeyId>,
}

/// What is to be replayed of a ledger that has passed its audit.
pub struct ReplayWork {
    pub(super) keyring: Keyring,
    /// Every key that the ledger has ever admitted.
    pub(super) keys: Vec<PublicKey>,
    /// The checkpoint that the audit verified.
    pub(super) checkpoint: SignedCheckpoint,
    /// For each key that its holder has rotated to, the key that they held before.
    predecessors: HashMap<KeyId, KeyId>,
    pub runs: Vec<Success>,
    /// The stages that the user expects the runs to cover.
    pub expected_stages: Vec<history::Stage>,
    /// The runs that were left out because a snapshot vouched for them.
    pub unchanged: Vec<Success>,
    /// The pipeline files that the ledger has seen run.
    pub pipelines: Vec<PipelineDeclared>,
    /// Whether the user asked for every stage, and not for some stages or one run.
    pub(super) is_of_all_stages: bool,
}

impl ReplayWork {
    pub fn ledger(&self) -> LedgerId {
        self.keyring.rules.ledger()
    }

    /// Returns the user's key, and all keys that they held before it.
    pub fn own_keys(&self, present_key: KeyId) -> Vec<KeyId> {
        std::iter::successors(Some(present_key), |key| self.predecessors.get(key).copied()).collect()
    }
}

impl ReplaySelection<'_> {
    /// Refuses a stage whose latest run waits in a spool. An audit reads the ledger alone, and so an older run
    /// would be replayed in silence.
    pub fn check_is_pushed(&self, target: &AuditTarget) -> Result<()> {
        let AuditTarget::Own(ledger) = target else { return Ok(()) };
        for stage in ledger.unpushed_stages()? {
            let means_it = |name: &String| name == stage.as_str() || names::is_point_of(&stage, name);
            let is_selected = self.stages.is_empty() || self.stages.iter().any(means_it);
            if is_selected && self.run.is_none() {
                return Err(RerunError::OnlyInSpool { stage }.into());
            }
        }
        Ok(())
    }

    /// Audits the whole ledger, and folds the events of the selected run, or else all events.
    pub fn audit(&self, target: &AuditTarget, checks: &Checks) -> Result<AuditedHistory> {
        let mut store = MemoryStore::default();
        let mut matching_runs = BTreeSet::new();
        let mut predecessors = HashMap::new();
        let audit = target.verify(checks, |logged| {
            // Without the new key's consent, anyone could pass off their commands as its holder's.
            if let Some(Body::KeyRotated(rotated)) = logged.witnessed()
                && rotated.has_consent()
            {
                predecessors.insert(rotated.to.id(), rotated.from);
            }
            if let Some(start) = self.run {
                let run = logged.event().run;
                if !run.to_string().starts_with(start) {
                    return Ok(());
                }
                matching_runs.insert(run);
            }
            Ok(history::fold(&mut store, logged)?)
        })?;
        Ok(AuditedHistory { audit, store, matching_runs, predecessors })
    }

    /// Chooses the runs, or returns the gravest problem of a ledger that failed its audit.
    pub fn choose(&self, history: AuditedHistory) -> Result<ReplayWork> {
        let AuditedHistory { audit, store, matching_runs, predecessors } = history;
        let (keyring, checkpoint) = audit.into_parts()?;
        if let Some(start) = self.run {
            Ledger::one_run(start, matching_runs.into_iter().collect())?;
        }

        let mut expected_stages = history::stages(&store)?;
        let mut runs = audited::successes(expected_stages.clone(), self.stages)?;
        let mut unchanged = Vec::new();
        if let Some(folder) = self.changed_since {
            unchanged = runs.clone();
            runs = snapshot::changed_since(folder, runs)?;
            unchanged.retain(|selected| runs.iter().all(|run| run.index != selected.index));
        }

        let has_names = !self.stages.is_empty();
        if self.is_chain {
            runs.sort_by_key(|run| run.index);
            if has_names {
                notice::note("only the named stages feed each other; what others wrote is read as recorded");
            }
        }
        if has_names {
            expected_stages.retain(|stage| runs.iter().any(|run| run.name == stage.name));
        }
        let keys = keyring.rules.members(&keyring.store)?.iter().map(|member| member.key).collect();
        Ok(ReplayWork {
            keyring,
            keys,
            checkpoint,
            predecessors,
            runs,
            expected_stages,
            unchanged,
            pipelines: history::pipelines(&store)?,
            is_of_all_stages: !has_names && self.run.is_none(),
        })
    }
}
