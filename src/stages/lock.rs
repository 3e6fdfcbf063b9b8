//! `lock`: commits to the files that say how a study will go, before its data is seen.

use std::collections::BTreeMap;

use ledger_schema::{
    Digest, StagePath,
    body::{ProtocolLocked, Verdict},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::protocol;

use super::{Invalid, Judgement, Outputs, Rerun, Stage, Traits, check_patterns, one_or_more};
use crate::{
    error::{Error, Result},
    executor::{Context, Recording},
    terminal,
};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lock {
    #[serde(deserialize_with = "one_or_more")]
    files: Vec<String>,
}

impl Stage for Lock {
    fn traits(&self) -> Traits {
        Traits { outputs: Outputs::None, ..Traits::default() }
    }

    fn patterns(&self) -> Vec<&str> {
        self.files.iter().map(String::as_str).collect()
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(!self.files.is_empty(), "files", "`files` is empty")?;
        check_patterns("files", &self.files)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let artifacts = context.matches(&self.files)?.into_iter().map(|input| &input.scan.artifact);
        let files = artifacts.map(|file| (file.path.clone(), file.digest)).collect();
        let earlier = context.recording().map(Recording::own_lock).transpose()?.flatten();
        match earlier.map_or(Ok(()), |lock| check_unchanged(&lock, &files)) {
            Err(changed) if context.wishes().relock => {
                terminal::warn(format_args!("{changed}; `verify` will say so"))
            }
            checked => checked?,
        }
        context.emit(ProtocolLocked::builder().files(files).build());
        Ok(())
    }

    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        Ok(rerun.misreport().unwrap_or(Judgement::of(Verdict::Identical)))
    }
}

/// Refuses a protocol that is not as it was locked.
pub fn check_unchanged(lock: &protocol::Lock, files: &BTreeMap<StagePath, Digest>) -> Result<()> {
    let changes = lock.changes(files);
    if changes.is_empty() {
        return Ok(());
    }
    let changes = terminal::some_of(&changes, 5);
    Err(Error::failed(format!("the protocol is not as event {} locked it: {changes}", lock.index))
        .hint(format!("put it back, or amend it on the record with `stagelog run --relock {}`", lock.name)))
}
