//! Works out what became of the stages from the verified journal, for the commands that must trust no cache.

use std::collections::HashMap;

use ledger_schema::{Artifact, Digest, ObjectType, PublicKey, RunId, manifest::Node};
use stagelog_replay::{
    Logged, MemoryStore, history,
    lineage::{Lineage, StepFold, Successes},
    rules::Rules,
};

#[cfg(feature = "cli")]
use crate::audit::ancestry::{RunArchive, RunCollector};
use crate::{
    audit::verify::Checks,
    base::{
        error::{Error, ErrorKind, Fact, Result},
        names, notice, text,
    },
    store::ledger::Ledger,
};

/// The ledger has no record of what the user named.
#[derive(Debug, thiserror::Error)]
pub enum NamedStageError {
    #[error("the ledger has no stage {name:?}")]
    Unknown { name: String, known: Vec<String> },
    #[error("the stage {name} has no successful run")]
    NeverSucceeded { name: String },
}

impl Fact for NamedStageError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Verifies the journal, and folds its events afresh: all of them, or only those of `run`.
pub fn history(
    ledger: &Ledger,
    run: Option<RunId>,
    trust: Option<PublicKey>,
) -> Result<(Rules, MemoryStore)> {
    let mut store = MemoryStore::default();
    let audit = ledger.verify(&Checks { trust, seal: true, ..Checks::default() }, |logged| {
        if run.is_none_or(|run| run == logged.event().run) {
            history::fold(&mut store, logged)?;
        }
        Ok(())
    })?;
    Ok((audit.passed()?, store))
}

/// Verifies the journal, and returns all its successful runs.
#[cfg(feature = "cli")]
pub fn runs(ledger: &Ledger, trust: Option<PublicKey>) -> Result<(Rules, RunArchive)> {
    runs_noting(ledger, trust, |_| {})
}

/// Does what [`runs`] does, and shows each event to `note` on the way.
#[cfg(feature = "cli")]
pub fn runs_noting(
    ledger: &Ledger,
    trust: Option<PublicKey>,
    mut note: impl FnMut(&Logged),
) -> Result<(Rules, RunArchive)> {
    let mut runs = RunCollector::default();
    let audit = ledger.verify(&Checks { trust, seal: true, ..Checks::default() }, |logged| {
        note(logged);
        runs.note(logged)
    })?;
    Ok((audit.passed()?, runs.finish(ledger.objects())))
}

/// Verifies the journal, and returns the lineage of only those runs that read or wrote these bytes, alone or in a
/// folder. A run counts too if the manifest of one of its folders is missing.
pub fn lineage_of_digest(ledger: &Ledger, digest: Digest) -> Result<Lineage> {
    let is_the_file = |node: &Node| matches!(node, Node::File { digest: own, .. } if *own == digest);
    let mut folders = HashMap::new();
    let mut has_digest = |artifact: &Artifact| {
        if artifact.digest == digest {
            return true;
        }
        if artifact.r#type == ObjectType::File {
            return false;
        }
        let holds_the_file = || match ledger.objects().manifest(&artifact.object()) {
            Ok(manifest) => manifest.values().any(is_the_file),
            Err(_) => true,
        };
        *folders.entry(artifact.digest).or_insert_with(holds_the_file)
    };

    let mut store = MemoryStore::default();
    let mut fold = StepFold::default();
    let mut steps = Vec::new();
    let audit = ledger.verify(&Checks { seal: true, ..Checks::default() }, |logged| {
        history::fold(&mut store, logged)?;
        if let Some(step) = fold.note(&store, logged)?
            && step.run.ingredients().chain(&step.run.finished.outputs).any(&mut has_digest)
        {
            steps.push(step);
        }
        Ok(())
    })?;
    audit.passed()?;
    let lineage = Successes::from_iter(steps).link(|tree| ledger.objects().manifest(tree).ok());
    if lineage.unread_folders() > 0 {
        notice::warn(format_args!(
            "the store has no sound manifest of {}, so the files in those are not followed",
            text::count(lineage.unread_folders(), "folder")
        ));
    }
    Ok(lineage)
}

/// Returns the latest successful run of each named stage. With no names, it returns that of each stage that is not
/// retired and has one.
pub fn successes(stages: Vec<history::Stage>, names: &[String]) -> Result<Vec<history::Success>> {
    if names.is_empty() {
        let current = stages.into_iter().filter(|stage| !stage.retired);
        return Ok(current.filter_map(|stage| stage.success).collect());
    }
    let mut successes = Vec::new();
    for name in names {
        let mut meant = names::meant_by(name, stages.iter().map(|stage| &stage.name));
        // A point that has left its sweep is meant only by its own name.
        meant.retain(|&position| !stages[position].retired || stages[position].name.as_str() == name);
        if meant.is_empty() {
            return Err(unknown_stage(name, &stages));
        }
        for stage in meant.into_iter().map(|position| &stages[position]) {
            let Some(success) = &stage.success else {
                return Err(NamedStageError::NeverSucceeded { name: stage.name.to_string() }.into());
            };
            successes.push(success.clone());
        }
    }
    Ok(successes)
}

/// Returns the error for a name that none of `stages` has.
pub fn unknown_stage(name: &str, stages: &[history::Stage]) -> Error {
    let known = stages.iter().map(|stage| stage.name.as_str().to_owned()).collect();
    NamedStageError::Unknown { name: name.to_owned(), known }.into()
}
