//! Holds what a rerun wrote against the record, under each output's contract.

use ledger_schema::{
    Artifact,
    body::{Contract, Output, OutputVerdict, Verdict},
};
use stagelog_replay::{history::Success, plan};

use super::{Replayer, mirror, trial::Kept};
use crate::{
    base::error::{Error, Exit, Result},
    formats::{
        diff,
        diff::{Comparison, Side, advice},
    },
    stage::sides,
    store::objects::Scan,
};

/// How many differences an output's verdict lists.
const MOST_DETAILS: usize = 20;

pub struct Judged {
    pub verdict: OutputVerdict,
    /// Absent if the bytes are equal, or could not be compared.
    pub comparison: Option<Comparison>,
    pub clues: Vec<String>,
}

impl Replayer<'_> {
    pub(super) fn judge_outputs(&self, run: &Success, replayed: &[Kept]) -> Result<Vec<Judged>> {
        let outputs = run.spec().outputs.iter().zip(&run.finished.outputs).zip(replayed);
        outputs
            .map(|((declared, recorded), replayed)| self.judge_output(run, declared, recorded, replayed))
            .collect()
    }

    fn judge_output(
        &self,
        run: &Success,
        declared: &Output,
        recorded: &Artifact,
        replayed: &Kept,
    ) -> Result<Judged> {
        let (path, artifact) = (&declared.path, &replayed.scan.artifact);
        let changes = Scan::changes(recorded, Some(&replayed.scan), self.objects);
        let mut judged = Judged {
            verdict: plan::judge(declared.compare, recorded, Some(artifact), &changes),
            comparison: None,
            clues: Vec::new(),
        };
        let same_content =
            recorded.content.zip(artifact.content).map(|(recorded, replayed)| recorded == replayed);
        let is_comparable = (recorded.r#type, recorded.executable) == (artifact.r#type, artifact.executable);

        if judged.verdict.verdict == Verdict::Diverged && is_comparable {
            let original = self.original(run, recorded);
            let found = match original.and_then(|original| {
                diff::compare(&original, &replayed.side(), path.as_str(), declared.into())
            }) {
                Ok(comparison) => judged.take(comparison, declared),
                Err(error) if error.exit == Exit::Damaged => return Err(error),
                Err(error) => judged.without_original(declared, same_content, error)?,
            };
            if declared.compare.looks_inside() && declared.compare.accepts(found) {
                judged.verdict.verdict = found;
            }
        }
        // Snapshots show that digest, and it is only the signer's word. The bytes have the last one.
        if same_content == Some(false) && judged.verdict.verdict <= Verdict::SameContent {
            judged.clues.push(format!("the recorded content digest is not that of the recorded {path}"));
        }
        Ok(judged)
    }

    /// The recorded output: from the store, or else from the project if it still has its digest.
    fn original(&self, run: &Success, recorded: &Artifact) -> Result<Side> {
        if self.objects.has_whole(&recorded.object()) {
            return sides::stored(recorded, self.objects);
        }
        mirror::check_live(run, recorded, self.live, self.objects).or_else(|changed| {
            match run.spec().no_store {
                true => Err(changed),
                false => self.objects.check(&recorded.object()),
            }
        })?;
        Ok(sides::scanned(&self.objects.describe(recorded)?, &self.live.locate(&recorded.path)))
    }
}

impl Judged {
    fn take(&mut self, comparison: Comparison, declared: &Output) -> Verdict {
        self.verdict.details = comparison.differences.iter().take(MOST_DETAILS).cloned().collect();
        self.verdict.distance = comparison.distance();
        self.clues.extend(comparison.doubts.iter().map(|doubt| format!("{}: {doubt}", declared.path)));
        self.clues.extend(
            advice::loosening(&comparison, declared.into())
                .map(|keys| format!("{} would pass with {keys}", declared.path)),
        );
        self.comparison.insert(comparison).verdict
    }

    /// Digests can say that two things are equal, but not how near they are.
    fn without_original(
        &mut self,
        declared: &Output,
        same_content: Option<bool>,
        error: Error,
    ) -> Result<Verdict> {
        crate::base::os::signals::check()?;
        let path = &declared.path;
        if same_content == Some(true) {
            self.clues
                .push(format!("{path} has the signed content digest; its recorded bytes were not compared"));
            return Ok(Verdict::SameContent);
        }
        if matches!((declared.compare, same_content), (Contract::Tolerance(_), _) | (Contract::Content, None))
        {
            return Err(Error {
                exit: Exit::Unavailable,
                ..error.at(format_args!("{path} cannot be compared with the record"))
            });
        }
        self.clues.push(format!("nothing shows where {path} differs: {error}"));
        Ok(Verdict::Diverged)
    }
}
