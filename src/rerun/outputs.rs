//! Compares what a rerun wrote with the record, under each output's contract.
//!
//! This module fetches the bytes and words the clues. The rules that it applies are in `decide::output`.

use ledger_schema::{
    Artifact,
    body::{Output, OutputVerdict, Verdict},
};
use stagelog_replay::{history::Success, plan};

use super::{
    Replayer, RerunError,
    decide::output::{ContentDigests, needs_comparison, under_contract},
    mirror,
    trial::PlacedScan,
};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        os::signals,
    },
    formats::{
        diff,
        diff::{FileComparison, Side, Terms, advice, version},
    },
    stage::{Workspace, sides},
    store::objects::{Objects, Scan},
};

/// How many differences an output's verdict lists.
const MOST_DETAILS: usize = 20;

pub struct JudgedOutput {
    pub verdict: OutputVerdict,
    /// The comparison is absent if the bytes are equal, or could not be compared.
    pub comparison: Option<FileComparison>,
    pub clues: Vec<String>,
}

impl Replayer<'_> {
    /// `replayed` has the rerun's outputs, in the order in which the stage declares them.
    pub(super) fn judge_outputs(&self, run: &Success, replayed: &[PlacedScan]) -> Result<Vec<JudgedOutput>> {
        let mut judged = Vec::new();
        let recorded_outputs = run.spec().outputs.iter().zip(&run.finished.outputs);
        for ((declared, recorded), replayed) in recorded_outputs.zip(replayed) {
            judged.push(self.judge_output(run, declared, recorded, replayed)?);
        }
        Ok(judged)
    }

    fn judge_output(
        &self,
        run: &Success,
        declared: &Output,
        recorded: &Artifact,
        replayed: &PlacedScan,
    ) -> Result<JudgedOutput> {
        let artifact = &replayed.scan.artifact;
        let changes = Scan::changes(recorded, Some(&replayed.scan), self.objects);
        let by_digest = plan::judge(declared.compare, recorded, Some(artifact), &changes);
        let mut judged = JudgedOutput { verdict: by_digest, comparison: None, clues: Vec::new() };
        let terms = Terms::recorded(declared, recorded);
        let content_digests = ContentDigests::of(recorded, artifact);

        if needs_comparison(judged.verdict.verdict, recorded, artifact) {
            let found = match self.compare(run, terms, recorded, replayed) {
                Ok(comparison) => judged.note_comparison(comparison, declared),
                // Damage of any sort is reported. Digests must not stand in for a damaged object.
                Err(error) if error.kind() == ErrorKind::Damaged => return Err(error),
                Err(error) => judged.fall_back_on_digests(declared, content_digests, error)?,
            };
            judged.verdict.verdict = under_contract(declared.compare, found);
        }
        // The record's own version gives the verdict. What the newest one finds is only told.
        if terms.version < version::NEWEST && judged.comparison.is_some() {
            let newest = self.compare(run, declared.into(), recorded, replayed);
            signals::check()?;
            if let Ok(newest) = newest {
                judged.note_newest_version(declared, terms, newest.verdict);
            }
        }
        // Under `--vary`, a contract is suggested only once experiments have tried it.
        if self.vary.is_none()
            && let Some(comparison) = &judged.comparison
            && let Some(line) = advice::loosening(comparison, declared.into())
        {
            judged.clues.push(format!("{} would pass with {line}", declared.path));
        }
        // Snapshots show the recorded content digest, which is only its signer's word. The bytes decide.
        if content_digests.are_belied_by(judged.verdict.verdict) {
            let path = &declared.path;
            judged.clues.push(format!("the recorded content digest is not that of the recorded {path}"));
        }
        Ok(judged)
    }

    fn compare(
        &self,
        run: &Success,
        terms: Terms<'_>,
        recorded: &Artifact,
        replayed: &PlacedScan,
    ) -> Result<FileComparison> {
        let original = recorded_side(run, recorded, self.objects, self.live)?;
        diff::compare(&original, &replayed.side(), recorded.path.as_str(), terms)
    }
}

/// Returns a recorded output: from the store, or else from the project if it still has its digest there.
pub(super) fn recorded_side(
    run: &Success,
    recorded: &Artifact,
    objects: &Objects,
    live: &Workspace,
) -> Result<Side> {
    if objects.has_whole(&recorded.object()) {
        return sides::stored(recorded, objects);
    }
    if let Err(changed) = mirror::check_live(run, recorded, live, objects) {
        if run.spec().no_store {
            return Err(changed);
        }
        // The store ought to have had the output, so its error is the one that explains the loss.
        objects.check(&recorded.object())?;
    }
    Ok(sides::scanned(&objects.describe(recorded)?, &live.locate(&recorded.path)))
}

impl JudgedOutput {
    /// Takes details and clues from a comparison. Returns the strongest verdict that it found to hold.
    fn note_comparison(&mut self, comparison: FileComparison, declared: &Output) -> Verdict {
        let path = &declared.path;
        self.verdict.details = comparison.differences.iter().take(MOST_DETAILS).cloned().collect();
        self.verdict.distance = comparison.distance();
        for doubt in &comparison.doubts {
            self.clues.push(format!("{path}: {doubt}"));
        }
        let found = comparison.verdict;
        self.comparison = Some(comparison);
        found
    }

    /// Says so if the newest version of the readers, which `found` this verdict, disagrees with the record's.
    fn note_newest_version(&mut self, declared: &Output, terms: Terms<'_>, found: Verdict) {
        if declared.compare.accepts(found) != self.verdict.verdict.passes() {
            self.clues.push(format!(
                "{} was recorded with version {} of the content digest; a new run has version {}, by which it is {found}",
                declared.path,
                terms.version.0,
                version::NEWEST.0
            ));
        }
    }

    /// Returns what the content digests show, after `error` has kept the bytes from being compared.
    fn fall_back_on_digests(
        &mut self,
        declared: &Output,
        digests: ContentDigests,
        error: Error,
    ) -> Result<Verdict> {
        // A comparison that Ctrl-C cut short must lead to no verdict.
        signals::check()?;
        let path = &declared.path;
        let Some(found) = digests.verdict(declared.compare) else {
            return Err(RerunError::Incomparable { path: path.clone(), source: error }.into());
        };
        self.clues.push(if digests == ContentDigests::Equal {
            format!("{path} has the signed content digest; its recorded bytes were not compared")
        } else {
            format!("nothing shows where {path} differs: {error}")
        });
        Ok(found)
    }
}
