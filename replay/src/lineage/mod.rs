//! Where a file came from, and what it reached.
//!
//! An edge is drawn by digests, and never by names alone: a stage that read an older `model.pt` does not
//! descend from the run that wrote the newer one.

mod runs;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ledger_schema::{
    Artifact, Body, Digest, ObjectRef, ObjectType, RunId, StageName, StagePath, Time,
    body::EngineInstalled,
    manifest::{Manifest, Node},
};
use serde::{Deserialize, Serialize};

pub use runs::{Change, Role, compare_runs};

use crate::{
    Logged, Store, StoreError,
    history::{self, Success},
};

/// Every successful run of every stage, in the order in which they finished.
#[derive(Default)]
pub struct Successes {
    steps: Vec<Step>,
    fold: StepFold,
    /// The index of each run's last event.
    ends: BTreeMap<RunId, u64>,
}

/// One successful run of a stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// All that the log says of it.
    pub run: Success,
    /// The index of its `stage.started`.
    pub began: u64,
    /// When it finished, by its signer's clock.
    pub time: Time,
}

/// A fold over the events that gives each successful run as it finishes, and keeps none.
#[derive(Default)]
pub struct StepFold {
    /// The index at which each running stage began.
    running: BTreeMap<(RunId, StageName), u64>,
}

impl StepFold {
    /// Takes the next event, after [`history::fold`] has put it into `store`. Returns the step that it ends, if any.
    pub fn note(&mut self, store: &impl Store, logged: &Logged) -> Result<Option<Step>, StoreError> {
        let event = logged.event();
        let Some(name) = &event.stage else { return Ok(None) };
        match logged.witnessed() {
            Some(Body::StageStarted(_)) => {
                // A traced stage signs a second start after its work. It began at the first.
                self.running.entry((event.run, name.clone())).or_insert(logged.index());
                Ok(None)
            }
            Some(Body::StageFinished(_)) => {
                let began = self.running.remove(&(event.run, name.clone())).unwrap_or(logged.index());
                let success = history::stage(store, name)?.and_then(|stage| stage.success);
                Ok(success.map(|run| Step { run, began, time: event.time }))
            }
            _ => Ok(None),
        }
    }
}

/// Gathers some of a log's steps, in the order in which they finished. Their lineage knows nothing of the others.
impl FromIterator<Step> for Successes {
    fn from_iter<I: IntoIterator<Item = Step>>(steps: I) -> Self {
        Self { steps: Vec::from_iter(steps), ..Self::default() }
    }
}

impl Successes {
    /// Takes the next event, after [`history::fold`] has put it into `store`.
    pub fn note(&mut self, store: &impl Store, logged: &Logged) -> Result<(), StoreError> {
        self.ends.insert(logged.event().run, logged.index());
        self.steps.extend(self.fold.note(store, logged)?);
        Ok(())
    }

    /// Links the runs by the digests of their files. `manifest` returns a folder's manifest, if that can be had.
    pub fn link(self, manifest: impl Fn(&ObjectRef) -> Option<Manifest>) -> Lineage {
        let mut lineage = Lineage {
            steps: self.steps,
            ends: self.ends,
            files: HashMap::new(),
            writers: HashMap::new(),
            first_reads: HashMap::new(),
            latest: HashMap::new(),
            unread: 0,
        };
        lineage.read_folders(manifest);
        lineage.writers = lineage.find_writers();
        lineage.first_reads = lineage.find_first_reads();
        for (position, step) in lineage.steps.iter().enumerate() {
            lineage.latest.insert(step.run.name.clone(), position);
        }
        lineage
    }
}

/// Returns the digest of each regular file in a folder, by its path from that folder.
fn files_in(manifest: Manifest) -> BTreeMap<String, Digest> {
    let mut files = BTreeMap::new();
    for (name, node) in manifest {
        if let Node::File { digest, .. } = node {
            files.insert(name.to_string(), digest);
        }
    }
    files
}

/// Whether an input was this very output, held it or lay in it. That is so if the two have a file or folder with the
/// same path and digest.
pub fn overlap(
    output: &Artifact,
    input: &Artifact,
    manifest: impl Fn(&ObjectRef) -> Option<Manifest>,
) -> bool {
    if !output.path.contains(&input.path) && !input.path.contains(&output.path) {
        return false;
    }
    let parts_of = |artifact: &Artifact| {
        let mut parts = BTreeSet::from([(artifact.path.to_string(), artifact.digest)]);
        if artifact.r#type == ObjectType::Tree
            && let Some(manifest) = manifest(&artifact.object())
        {
            for (name, digest) in files_in(manifest) {
                parts.insert((below(&artifact.path, &name), digest));
            }
        }
        parts
    };
    !parts_of(output).is_disjoint(&parts_of(input))
}

/// Returns the path of `name` in `folder`.
fn below(folder: &StagePath, name: &str) -> String {
    if *folder == StagePath::project() { name.to_owned() } else { format!("{folder}/{name}") }
}

/// One output of one step, by their positions.
#[derive(Clone, Copy, PartialEq)]
struct StepOutput {
    step: usize,
    output: usize,
}

/// The runs, and which fed which. A step is known by its position in [`Self::steps`].
pub struct Lineage {
    steps: Vec<Step>,
    /// The index of each run's last event.
    ends: BTreeMap<RunId, u64>,
    /// The files in each folder, by the folder's digest.
    files: HashMap<Digest, BTreeMap<String, Digest>>,
    /// The outputs that are or hold a file with each digest, the oldest first.
    writers: HashMap<Digest, Vec<StepOutput>>,
    /// The index at which a step first read each path with each digest. Only digests that some step wrote are here.
    first_reads: HashMap<(String, Digest), u64>,
    /// The latest step of each stage.
    latest: HashMap<StageName, usize>,
    /// How many folders had no manifest at hand.
    unread: usize,
}

/// An output that an input came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Origin {
    /// The step that wrote it.
    pub step: usize,
    /// Its position among that step's outputs.
    pub output: usize,
    /// It has the same bytes under another path, as after a copy.
    pub is_copy: bool,
}

/// Where an input came from.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Descent {
    /// The outputs that it is made of.
    pub origins: BTreeSet<Origin>,
    /// Its files that no step wrote, by path.
    pub sources: BTreeMap<String, Digest>,
}

impl Lineage {
    /// Lists the files of every folder that a step read or wrote.
    fn read_folders(&mut self, read_manifest: impl Fn(&ObjectRef) -> Option<Manifest>) {
        for Step { run, .. } in &self.steps {
            for artifact in run.ingredients().chain(&run.finished.outputs) {
                if artifact.r#type != ObjectType::Tree || self.files.contains_key(&artifact.digest) {
                    continue;
                }
                let manifest = read_manifest(&artifact.object());
                if manifest.is_none() {
                    self.unread += 1;
                }
                self.files.insert(artifact.digest, files_in(manifest.unwrap_or_default()));
            }
        }
    }

    fn find_writers(&self) -> HashMap<Digest, Vec<StepOutput>> {
        let mut writers: HashMap<Digest, Vec<StepOutput>> = HashMap::new();
        for (step, Step { run, .. }) in self.steps.iter().enumerate() {
            for (output, artifact) in run.finished.outputs.iter().enumerate() {
                let writer = StepOutput { step, output };
                for (_, digest) in self.parts(artifact) {
                    let known = writers.entry(digest).or_default();
                    // A folder may hold the same bytes many times.
                    if known.last() != Some(&writer) {
                        known.push(writer);
                    }
                }
            }
        }
        writers
    }

    fn find_first_reads(&self) -> HashMap<(String, Digest), u64> {
        let mut first_reads = HashMap::new();
        for step in &self.steps {
            for input in step.run.ingredients() {
                for (path, digest) in self.parts(input) {
                    if self.writers.contains_key(&digest) {
                        // Steps are in the order in which they finished, so a later one may have begun first.
                        let first = first_reads.entry((path, digest)).or_insert(step.began);
                        *first = step.began.min(*first);
                    }
                }
            }
        }
        first_reads
    }

    /// All steps, in the order in which they finished.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Returns the position of the step whose `stage.finished` has this index.
    pub fn position_of(&self, index: u64) -> Option<usize> {
        self.steps.binary_search_by_key(&index, |step| step.run.index).ok()
    }

    /// Tells a lineage of chosen steps the index of a run's last event, which [`compare_runs`] needs.
    pub fn set_end_of_run(&mut self, run: RunId, index: u64) {
        self.ends.insert(run, index);
    }

    /// How many folders had no manifest at hand. What was in them is not followed.
    pub fn unread_folders(&self) -> usize {
        self.unread
    }

    /// Returns the path and digest of an artifact, and then those of each file in it.
    pub fn parts<'a>(&'a self, artifact: &'a Artifact) -> impl Iterator<Item = (String, Digest)> + 'a {
        let files = match artifact.r#type {
            ObjectType::Tree => self.files.get(&artifact.digest),
            ObjectType::File => None,
        };
        let inner = files.into_iter().flatten().map(|(name, &digest)| (below(&artifact.path, name), digest));
        std::iter::once((artifact.path.to_string(), artifact.digest)).chain(inner)
    }

    /// Returns the output that the file at `path` came from, among those that were finished before the event `before`.
    ///
    /// That is the last output which had this digest at this path. Failing that, the file may be a copy of the last output
    /// which had this digest at any path.
    pub fn origin(&self, path: &str, digest: Digest, before: u64) -> Option<Origin> {
        let writers = self.writers.get(&digest)?;
        let finished_at = |writer: &StepOutput| self.steps[writer.step].run.index;
        let earlier = &writers[..writers.partition_point(|writer| finished_at(writer) < before)];

        if let Some(writer) = earlier.iter().rfind(|writer| self.has_file(writer, path, digest)) {
            return Some(Origin { step: writer.step, output: writer.output, is_copy: false });
        }

        // All empty files are alike, and so are all empty folders. Their digest is no sign of a copy.
        let is_empty = digest == Digest::of("") || self.files.get(&digest).is_some_and(BTreeMap::is_empty);
        if is_empty {
            return None;
        }
        // A file that was read before some step wrote the same bytes elsewhere is no copy of that step's output.
        let first_read = self.first_reads.get(&(path.to_owned(), digest)).copied().unwrap_or(u64::MAX);
        let writer = earlier.iter().rfind(|writer| finished_at(writer) < first_read)?;
        Some(Origin { step: writer.step, output: writer.output, is_copy: true })
    }

    /// Returns each output that is or holds something with this path and digest, the oldest first.
    pub fn writers_at(&self, path: &str, digest: Digest) -> Vec<Origin> {
        let writers = self.writers.get(&digest).into_iter().flatten();
        let at_path = writers.filter(|writer| self.has_file(writer, path, digest));
        at_path.map(|writer| Origin { step: writer.step, output: writer.output, is_copy: false }).collect()
    }

    /// Whether an output is, or holds, something with this path and digest.
    fn has_file(&self, writer: &StepOutput, path: &str, digest: Digest) -> bool {
        let output = &self.steps[writer.step].run.finished.outputs[writer.output];
        let Some(rest) = path.strip_prefix(output.path.as_str()) else { return false };
        if rest.is_empty() {
            return output.digest == digest;
        }
        let Some(name) = rest.strip_prefix('/') else { return false };
        let Some(files) = self.files.get(&output.digest) else { return false };
        files.get(name) == Some(&digest)
    }

    /// Says where one of a step's inputs came from.
    pub fn descent(&self, step: &Step, input: &Artifact) -> Descent {
        let mut descent = Descent::default();
        if let Some(whole) = self.origin(input.path.as_str(), input.digest, step.began) {
            descent.origins.insert(whole);
            return descent;
        }

        // No step wrote the input as a whole. If it is a folder with files, each of those is followed instead.
        let mut parts = self.parts(input);
        if self.files.get(&input.digest).is_some_and(|files| !files.is_empty()) {
            parts.next();
        }
        for (path, digest) in parts {
            if let Some(origin) = self.origin(&path, digest, step.began) {
                descent.origins.insert(origin);
            } else {
                descent.sources.insert(path, digest);
            }
        }
        descent
    }

    /// The step that resolved or built the image that `step` ran in or built on.
    pub fn image_origin(&self, step: &Step) -> Option<usize> {
        let id = step.run.started.image.as_ref()?.id;
        self.steps.iter().rposition(|other| {
            other.run.index < step.began && other.run.image().is_some_and(|image| image.id == id)
        })
    }

    /// The steps that a step read from.
    pub fn parents(&self, step: &Step) -> BTreeSet<usize> {
        let origins = step.run.ingredients().flat_map(|input| self.descent(step, input).origins);
        origins.map(|origin| origin.step).chain(self.image_origin(step)).collect()
    }

    /// Whether the step at this position is the latest success of its stage.
    pub fn is_latest(&self, step: usize) -> bool {
        self.latest[&self.steps[step].run.name] == step
    }
}

impl Step {
    /// Returns what the step put into model repositories: each version's folder, with its event.
    pub fn installs(&self) -> impl Iterator<Item = (String, EngineInstalled)> {
        let installs = self.run.reported::<EngineInstalled>(EngineInstalled::KIND);
        installs.map(|install| {
            (below(&install.repository, &format!("{}/{}", install.name, install.version)), install)
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{Log, file, finished, started};

    pub(super) fn run(log: &mut Log, name: &str, inputs: &[(&str, &str)], outputs: &[(&str, &str)]) {
        let [read, written] =
            [inputs, outputs].map(|files| files.iter().map(|(path, _)| *path).collect::<Vec<_>>());
        let mut start = started(&read, &written);
        start.inputs = inputs.iter().map(file).collect();
        log.witness(name, start).witness(name, finished(outputs));
    }

    #[test]
    fn an_edge_follows_the_digest_and_not_the_name() {
        let mut log = Log::new();
        run(&mut log, "old", &[], &[("model", "1")]);
        run(&mut log, "new", &[], &[("model", "2"), ("empty", "")]);
        run(&mut log, "stale", &[("model", "1")], &[]);
        run(&mut log, "copy", &[("best", "2"), ("flag", "")], &[]);
        run(&mut log, "edited", &[("model", "3")], &[]);
        run(&mut log, "later", &[], &[("model", "3")]);
        let lineage = log.lineage();
        let parents: Vec<_> =
            lineage.steps().iter().map(|step| Vec::from_iter(lineage.parents(step))).collect();
        assert_eq!(parents[2..5], [vec![0], vec![1], vec![]]);
    }

    #[test]
    fn a_source_does_not_descend_from_the_stage_that_copied_it() {
        let mut log = Log::new();
        run(&mut log, "bundle", &[("raw", "1")], &[("bundled", "1")]);
        run(&mut log, "train", &[("raw", "1")], &[]);
        let lineage = log.lineage();
        assert_eq!(lineage.parents(&lineage.steps()[1]).len(), 0);
    }
}
