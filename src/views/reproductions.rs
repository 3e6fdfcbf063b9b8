//! Lists who replayed each stage of a ledger, with what verdict and on which hardware.

use ledger_schema::{
    KeyId, StageName, Time,
    body::{Environment, Recorded, Verdict},
};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::{MemoryStore, history, reproductions::Reproduction};

use super::ViewError;
use crate::{
    audit::{target::AuditTarget, verify::Checks},
    base::{error::Result, json::sorted},
    host::environment,
    store::ledger::Keyring,
};

/// What `stagelog reproductions --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ReproductionsOutput {
    /// The signed verdicts, the oldest first.
    pub reproductions: Vec<ReproductionOutput>,
}

/// One signed verdict.
#[derive(Serialize, JsonSchema)]
pub struct ReproductionOutput {
    /// Where the stage was rerun. This is null if it was not rerun.
    #[serde(serialize_with = "sorted")]
    pub environment: Option<Environment>,
    /// The hardware of that environment, in a few words.
    pub hardware: Option<String>,
    /// The index of the verdict's event.
    pub index: u64,
    /// The key that signed the verdict.
    pub keyid: KeyId,
    /// Whether the replayed run is the stage's latest success in this ledger.
    pub latest: bool,
    /// The run that was replayed.
    #[serde(serialize_with = "sorted")]
    pub of: Recorded,
    /// The name of the signer.
    pub signer: String,
    /// The stage's name.
    pub stage: StageName,
    /// When the verdict was signed, by the signer's clock.
    pub time: Time,
    /// The stage's verdict.
    pub verdict: Verdict,
    /// Whether the replayed run is one of this ledger's own.
    #[serde(skip)]
    pub is_of_this_ledger: bool,
}

/// Verifies a ledger, and lists its verdicts on the named stages, or with no names, on all.
pub fn list(target: &AuditTarget, checks: &Checks, names: &[String]) -> Result<ReproductionsOutput> {
    let mut store = MemoryStore::default();
    let mut all = Vec::new();
    let audit = target.verify(checks, |logged| {
        all.extend(Reproduction::of(logged));
        Ok(history::fold(&mut store, logged)?)
    })?;
    let (keyring, _) = audit.into_parts()?;

    // A verdict on another ledger may name a stage that this one has never run.
    let mut known: Vec<_> = history::stages(&store)?.iter().map(|stage| stage.name.to_string()).collect();
    known.extend(all.iter().map(|reproduction| reproduction.stage.to_string()));
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        return Err(ViewError::NoSuchStage { name: name.clone(), known }.into());
    }

    let mut reproductions = Vec::new();
    for reproduction in all {
        if names.is_empty() || names.iter().any(|name| name == reproduction.stage.as_str()) {
            reproductions.push(describe(reproduction, &keyring, &store)?);
        }
    }
    Ok(ReproductionsOutput { reproductions })
}

fn describe(
    reproduction: Reproduction,
    keyring: &Keyring,
    store: &MemoryStore,
) -> Result<ReproductionOutput> {
    let Reproduction { index, stage, signer, time, replayed, .. } = reproduction;
    let is_of_this_ledger = replayed.of.ledger == keyring.rules.ledger();
    let latest_success = history::stage(store, &stage)?.and_then(|stage| stage.success);
    Ok(ReproductionOutput {
        hardware: replayed.environment.as_ref().map(environment::hardware),
        environment: replayed.environment,
        index,
        keyid: signer,
        latest: is_of_this_ledger && latest_success.is_some_and(|run| run.index == replayed.of.index),
        of: replayed.of,
        signer: keyring.member(signer).map(|member| member.name).unwrap_or_default(),
        stage,
        time,
        verdict: replayed.verdict,
        is_of_this_ledger,
    })
}
