//! Hands what each rerun wrote to the reruns of the stages that read it, for `replay --chain`.

use std::{collections::BTreeSet, sync::OnceLock};

use ledger_schema::{
    Artifact, StageName, StagePath,
    body::{Distance, OutputVerdict, Verdict},
};
use stagelog_replay::{
    history::Success,
    lineage,
    plan::{self, Step},
};

use super::trial::PlacedScan;
use crate::{
    base::{error::Result, os::files, text},
    store::objects::{Objects, Scanner, Selection},
};

/// A replayed output that is not the recorded one, byte for byte.
#[derive(Clone)]
pub struct FedOutput {
    output: PlacedScan,
    /// How far its numbers are from the recorded ones.
    distance: Option<Distance>,
}

/// What the earlier reruns hand to one stage.
#[derive(Default)]
pub struct ChainFeed {
    fed: Vec<FedOutput>,
    /// The stages that it reads from, and that have no replayed outputs to give.
    broken: BTreeSet<StageName>,
}

impl ChainFeed {
    /// Returns the files that take the place of recorded inputs.
    pub fn supplies(&self) -> Vec<PlacedScan> {
        self.fed.iter().map(|fed| fed.output.clone()).collect()
    }

    /// Says what the stage was fed, and what became of the differences in its `outputs`.
    pub fn clues(&self, outputs: &[OutputVerdict]) -> Vec<String> {
        let mut clues = Vec::new();
        if !self.fed.is_empty() {
            let paths: Vec<_> = self.fed.iter().map(|fed| fed.output.path()).collect();
            let fate = if outputs.iter().all(|output| output.verdict == Verdict::Identical) {
                "the difference vanished".to_owned()
            } else {
                let before = largest_relative(self.fed.iter().filter_map(|fed| fed.distance));
                let after = largest_relative(outputs.iter().filter_map(|output| output.distance));
                describe_growth(before, after)
            };
            clues.push(format!("it was fed the replayed {}, and {fate}", text::some_of(&paths, 5)));
        }
        for stage in &self.broken {
            clues.push(format!("the chain broke at {stage}, so it read what that stage recorded"));
        }
        clues
    }
}

/// Holds the outputs of reruns until the stages that read them have run.
pub struct OutputChain<'a> {
    /// The links are in the order in which their runs were recorded.
    links: Vec<ChainedRun<'a>>,
    objects: &'a Objects,
    folder: tempfile::TempDir,
}

struct ChainedRun<'a> {
    run: &'a Success,
    /// The outputs are set when the run's replay ends: to `None` if it was not rerun, or failed.
    outputs: OnceLock<Option<Vec<FedOutput>>>,
}

impl<'a> OutputChain<'a> {
    /// `runs` must be in the order in which they were recorded.
    pub fn new(runs: &'a [Success], objects: &'a Objects) -> Result<Self> {
        let links = runs.iter().map(|run| ChainedRun { run, outputs: OnceLock::new() }).collect();
        Ok(Self { links, objects, folder: files::temporary_in(&std::env::temp_dir())? })
    }

    /// Waits for the reruns that `run` reads from, which must all have begun.
    pub(super) fn await_inputs(&self, run: &Success) -> Result<ChainFeed> {
        let mut feed = ChainFeed::default();
        // A stage with no outputs is judged by the digests that it reports, so it keeps its recorded inputs.
        if plan::step(run.spec()) != Step::Rerun {
            return Ok(feed);
        }
        for input in &run.started.inputs {
            for writer in self.links.iter().filter(|link| link.run.index < run.index) {
                self.await_input(input, writer, &mut feed)?;
            }
        }
        Ok(feed)
    }

    /// Adds to `feed` what the rerun of `writer` made of one input, if the recorded run wrote any of it.
    fn await_input(&self, input: &Artifact, writer: &ChainedRun<'_>, feed: &mut ChainFeed) -> Result<()> {
        for output in &writer.run.finished.outputs {
            if !lineage::overlap(output, input, |tree| self.objects.manifest(tree).ok()) {
                continue;
            }
            let Some(differing_outputs) = writer.outputs.wait() else {
                // A stage that is only rehashed was never going to give anything, and so breaks no chain.
                if plan::step(writer.run.spec()) == Step::Rerun {
                    feed.broken.insert(writer.run.name.clone());
                }
                continue;
            };
            if let Some(whole) = differing_outputs.iter().find(|fed| *fed.output.path() == output.path)
                && let Some(part) = whole.part_covered_by(&input.path)?
                && !part.output.scan.artifact.is_same_as(input)
            {
                feed.fed.push(part);
            }
        }
        Ok(())
    }

    /// Moves the outputs of a rerun that are not as recorded into the chain's own folder.
    pub(super) fn keep(
        &self,
        run: &Success,
        outputs: &[PlacedScan],
        verdicts: &[OutputVerdict],
    ) -> Result<Vec<FedOutput>> {
        let mut kept = Vec::new();
        for (position, (output, judged)) in outputs.iter().zip(verdicts).enumerate() {
            if matches!(judged.verdict, Verdict::Identical | Verdict::Observed) {
                continue;
            }
            let place = self.folder.path().join(format!("{}-{position}", run.index));
            kept.push(FedOutput { output: output.move_to(place)?, distance: judged.distance });
        }
        Ok(kept)
    }

    /// Wakes the stages that read from `run`. Every replay must end with this call, however it went.
    pub(super) fn publish(&self, run: &Success, outputs: Option<Vec<FedOutput>>) {
        // A stage that the user named twice has two links.
        for link in self.links.iter().filter(|link| link.run.index == run.index) {
            link.outputs.get_or_init(|| outputs.clone());
        }
    }
}

impl FedOutput {
    /// Returns as much of this output as an input covers, or `None` if the rerun did not write that part.
    fn part_covered_by(&self, input: &StagePath) -> Result<Option<Self>> {
        let Some(inner_path) = self.output.path().path_to(input) else {
            // The input is a folder above this output, and so covers all of it.
            return Ok(Some(self.clone()));
        };
        let place = self.output.place.join(inner_path);
        // A link in the output could lead to a live file.
        if files::link_at_or_above(&self.output.place, &place).is_some() {
            return Ok(None);
        }
        let Some(scan) = Scanner::new(&Selection::default()).scan(input, &place)? else { return Ok(None) };
        Ok(Some(Self { output: PlacedScan { scan, place }, distance: self.distance }))
    }
}

/// Returns the largest relative difference, among the outputs in which all numbers could be compared.
fn largest_relative(distances: impl Iterator<Item = Distance>) -> Option<f64> {
    distances
        .filter(|distance| distance.incomparable == 0)
        .map(|distance| distance.max_relative)
        .reduce(f64::max)
}

/// Says how the relative difference of a stage's outputs stands to that of its inputs.
fn describe_growth(before: Option<f64>, after: Option<f64>) -> String {
    match (before, after) {
        (Some(before), Some(after)) if before > 0.0 => {
            let verb = if after > 2.0 * before {
                "grew"
            } else if after < before / 2.0 {
                "shrank"
            } else {
                "went"
            };
            format!("the relative difference {verb} from {before:.2e} to {after:.2e}")
        }
        _ => "the difference went on".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_grows_or_shrinks_only_by_more_than_a_factor_of_two() {
        let growth_to = |after| describe_growth(Some(1.0), Some(after));
        assert_eq!(growth_to(2.5), "the relative difference grew from 1.00e0 to 2.50e0");
        assert_eq!(growth_to(2.0), "the relative difference went from 1.00e0 to 2.00e0");
        assert_eq!(growth_to(0.5), "the relative difference went from 1.00e0 to 5.00e-1");
        assert_eq!(growth_to(0.4), "the relative difference shrank from 1.00e0 to 4.00e-1");
    }

    #[test]
    fn growth_is_not_measured_from_nothing() {
        assert_eq!(describe_growth(Some(0.0), Some(1.0)), "the difference went on");
        assert_eq!(describe_growth(None, Some(1.0)), "the difference went on");
        assert_eq!(describe_growth(Some(1.0), None), "the difference went on");
    }
}
