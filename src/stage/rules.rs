//! Keeps a stage from starting unless its rules hold: bounds on other stages' metrics, and replays of those stages.
//!
//! Invariant: a rule judges only a run whose files are those in the project. A good figure of yesterday's model must
//! not let today's pass.

use ledger_schema::{RunId, body::StageRule};
use stagelog_replay::{freshness, rules::UnmetRule};

use super::{Job, Recording, Workspace};
use crate::base::error::{ErrorKind, Fact, Result};

#[derive(Debug, thiserror::Error)]
#[error("its rule is that {rule}, but {why}")]
pub struct BrokenStageRule {
    pub rule: StageRule,
    pub why: UnmetRule,
}

impl Fact for BrokenStageRule {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failed
    }
}

/// Returns, for each of the job's rules, the run that meets it.
pub(super) fn judge(job: &Job, recording: &Recording<'_>, workspace: &Workspace) -> Result<Vec<RunId>> {
    let ledger = recording.writer.ledger();
    if !job.spec.rules.is_empty() {
        // The replay that a rule waits for may have come through the server.
        ledger.catch_up()?;
    }
    let mut judged = Vec::new();
    for rule in &job.spec.rules {
        let broken = |why| Err(BrokenStageRule { rule: rule.clone(), why }.into());
        let Some(run) = recording.last_run_of(&rule.stage)? else { return broken(UnmetRule::NoRun) };
        if let Some(why) =
            ledger.locked(|locked| Ok(locked.rules().unmet_rule(locked.state(), rule, run.run)?))?
        {
            return broken(why);
        }

        let inputs =
            freshness::whole_inputs(&run).filter(|input| !freshness::is_rewritten(run.spec(), input));
        for recorded in inputs.chain(&run.finished.outputs) {
            if !workspace.changes(run.spec(), recorded, ledger.objects())?.is_empty() {
                return broken(UnmetRule::OtherFile(recorded.path.clone()));
            }
        }
        judged.push(run.run);
    }
    Ok(judged)
}
