//! Hands what each rerun wrote to the reruns of the stages that read it.

use std::{collections::BTreeSet, sync::OnceLock};

use ledger_schema::{
    StageName, StagePath,
    body::{Distance, OutputVerdict, Verdict},
};
use stagelog_replay::{
    history::Success,
    lineage,
    plan::{self, Step},
};

use super::trial::Kept;
use crate::{
    base::{error::Result, os::files},
    store::objects::{Objects, Scanner, Selection},
};

/// A replayed output that is not the recorded one, byte for byte.
#[derive(Clone)]
pub struct Fed {
    pub kept: Kept,
    pub distance: Option<Distance>,
}

/// What the earlier reruns hand to one stage.
#[derive(Default)]
pub struct Feed {
    pub fed: Vec<Fed>,
    /// The stages that it reads from, and that have no replayed outputs.
    broken: BTreeSet<StageName>,
}

impl Feed {
    pub fn clues(&self, outputs: &[OutputVerdict]) -> impl Iterator<Item = String> {
        let broken = |stage| format!("the chain broke at {stage}, so it read what that stage recorded");
        growth(&self.fed, outputs).into_iter().chain(self.broken.iter().map(broken))
    }
}

pub struct Chain<'a> {
    /// In the order in which they were recorded.
    runs: &'a [Success],
    objects: &'a Objects,
    /// `None` for a stage that was not rerun, or failed.
    results: Vec<OnceLock<Option<Vec<Fed>>>>,
    folder: tempfile::TempDir,
}

impl<'a> Chain<'a> {
    pub fn new(runs: &'a [Success], objects: &'a Objects) -> Result<Self> {
        let results = runs.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { runs, objects, results, folder: files::temporary_in(&std::env::temp_dir())? })
    }

    /// Waits for the reruns that `run` reads from, which must all have begun.
    pub(super) fn await_inputs(&self, run: &Success) -> Result<Feed> {
        let mut feed = Feed::default();
        // A stage with no outputs is judged by the digests that it reports, so it keeps its recorded inputs.
        let inputs = run.started.inputs.iter().filter(|_| plan::step(run.spec()) == Step::Rerun);
        for input in inputs {
            for (writer, result) in
                self.runs.iter().zip(&self.results).filter(|(writer, _)| writer.index < run.index)
            {
                let read = writer.finished.outputs.iter().filter(|output| {
                    lineage::overlap(output, input, |tree| self.objects.manifest(tree).ok())
                });
                for output in read {
                    let Some(results) = result.wait() else {
                        let was_to_rerun = plan::step(writer.spec()) == Step::Rerun;
                        feed.broken.extend(was_to_rerun.then(|| writer.name.clone()));
                        continue;
                    };
                    let Some(whole) = results.iter().find(|fed| *fed.kept.path() == output.path) else {
                        continue;
                    };
                    feed.fed.extend(
                        part(whole, &input.path)?.filter(|part| !part.kept.scan.artifact.is_same_as(input)),
                    );
                }
            }
        }
        Ok(feed)
    }

    /// Keeps those of a rerun's outputs that are not as recorded.
    pub(super) fn keep(
        &self,
        run: &Success,
        outputs: &[Kept],
        verdicts: &[OutputVerdict],
    ) -> Result<Vec<Fed>> {
        let differing = outputs
            .iter()
            .zip(verdicts)
            .enumerate()
            .filter(|(_, (_, judged))| !matches!(judged.verdict, Verdict::Identical | Verdict::Observed));
        let keep = |(position, (output, judged)): (usize, (&Kept, &OutputVerdict))| {
            Ok(Fed {
                kept: output.moved(self.folder.path().join(format!("{}-{position}", run.index)))?,
                distance: judged.distance,
            })
        };
        differing.map(keep).collect()
    }

    /// Every replay ends with this, however it went. Those that read from it wait until then.
    pub(super) fn publish(&self, run: &Success, outputs: Option<Vec<Fed>>) {
        for (_, result) in self.runs.iter().zip(&self.results).filter(|(other, _)| other.index == run.index) {
            result.get_or_init(|| outputs.clone());
        }
    }
}

/// As much of an output as an input covers.
fn part(whole: &Fed, input: &StagePath) -> Result<Option<Fed>> {
    let Some(inner) = whole.kept.path().path_to(input) else { return Ok(Some(whole.clone())) };
    let place = whole.kept.place.join(inner);
    if files::link_above(&whole.kept.place, &place.join("any")).is_some() {
        return Ok(None);
    }
    let scan = Scanner::new(&Selection::default()).scan(input, &place)?;
    Ok(scan.map(|scan| Fed { kept: Kept { scan, place }, distance: whole.distance }))
}

/// What became of the differences that a stage was fed.
fn growth(fed: &[Fed], outputs: &[OutputVerdict]) -> Option<String> {
    let largest = |distances: &mut dyn Iterator<Item = Option<Distance>>| {
        distances
            .flatten()
            .filter(|distance| distance.incomparable == 0)
            .map(|distance| distance.max_relative)
            .reduce(f64::max)
    };
    let before = largest(&mut fed.iter().map(|fed| fed.distance)).filter(|&before| before > 0.0);
    let fate = match (before, largest(&mut outputs.iter().map(|output| output.distance))) {
        _ if fed.is_empty() => return None,
        _ if outputs.iter().all(|output| output.verdict == Verdict::Identical) => {
            "the difference vanished".to_owned()
        }
        (Some(before), Some(after)) => {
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
    };
    let paths: Vec<_> = fed.iter().map(|fed| fed.kept.path()).collect();
    Some(format!("it was fed the replayed {}, and {fate}", crate::base::text::some_of(&paths, 5)))
}
