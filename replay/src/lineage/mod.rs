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

pub use runs::{Change, Role, compare_runs};

use crate::{
    Logged, Store, StoreError,
    history::{self, Success},
};

/// Every successful run of every stage, in the order in which they finished.
#[derive(Default)]
pub struct Successes {
    steps: Vec<Step>,
    running: BTreeMap<(RunId, StageName), u64>,
    /// The index of each run's last event.
    ends: BTreeMap<RunId, u64>,
}

/// One successful run of a stage.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// All that the log says of it.
    pub run: Success,
    /// The index of its `stage.started`.
    pub began: u64,
    /// When it finished, by its signer's clock.
    pub time: Time,
}

impl Successes {
    /// Takes the next event, after [`history::fold`] has put it into `store`.
    pub fn note(&mut self, store: &impl Store, logged: &Logged) -> Result<(), StoreError> {
        let event = logged.event();
        self.ends.insert(event.run, logged.index());
        let Some(name) = &event.stage else { return Ok(()) };
        match logged.witnessed() {
            Some(Body::StageStarted(_)) => {
                self.running.entry((event.run, name.clone())).or_insert(logged.index());
            }
            Some(Body::StageFinished(_)) => {
                let began = self.running.remove(&(event.run, name.clone())).unwrap_or(logged.index());
                let run = history::stage(store, name)?.and_then(|stage| stage.success);
                self.steps.extend(run.map(|run| Step { run, began, time: event.time }));
            }
            _ => {}
        }
        Ok(())
    }

    /// `manifest` reads a folder's, if that can be had.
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
        for (step, Step { run, .. }) in lineage.steps.iter().enumerate() {
            for artifact in run
                .started
                .inputs
                .iter()
                .chain(&run.finished.outputs)
                .filter(|artifact| artifact.r#type == ObjectType::Tree)
            {
                lineage.files.entry(artifact.digest).or_insert_with(|| {
                    let read = manifest(&artifact.object());
                    lineage.unread += usize::from(read.is_none());
                    files(read.unwrap_or_default()).collect()
                });
            }
            for (output, artifact) in run.finished.outputs.iter().enumerate() {
                for (_, digest) in lineage.parts(artifact).collect::<Vec<_>>() {
                    let writers = lineage.writers.entry(digest).or_default();
                    if writers.last() != Some(&(step, output)) {
                        writers.push((step, output));
                    }
                }
            }
            lineage.latest.insert(run.name.clone(), step);
        }
        let mut first_reads = HashMap::new();
        for Step { run, began, .. } in &lineage.steps {
            let parts = run.started.inputs.iter().flat_map(|input| lineage.parts(input));
            for part in parts.filter(|(_, digest)| lineage.writers.contains_key(digest)) {
                first_reads.entry(part).and_modify(|first| *first = *began.min(first)).or_insert(*began);
            }
        }
        Lineage { first_reads, ..lineage }
    }
}

fn files(manifest: Manifest) -> impl Iterator<Item = (String, Digest)> {
    manifest.into_iter().filter_map(|(name, node)| {
        if let Node::File { digest, .. } = node { Some((name.to_string(), digest)) } else { None }
    })
}

/// Whether an input was, held or lay in this very output: they have a file of one path and digest.
pub fn overlap(
    output: &Artifact,
    input: &Artifact,
    manifest: impl Fn(&ObjectRef) -> Option<Manifest>,
) -> bool {
    let parts = |artifact: &Artifact| {
        let inner = Some(artifact)
            .filter(|artifact| artifact.r#type == ObjectType::Tree)
            .and_then(|tree| manifest(&tree.object()));
        let inner =
            files(inner.unwrap_or_default()).map(|(name, digest)| (below(&artifact.path, &name), digest));
        inner.chain([(artifact.path.to_string(), artifact.digest)]).collect::<BTreeSet<_>>()
    };
    (output.path.contains(&input.path) || input.path.contains(&output.path))
        && !parts(output).is_disjoint(&parts(input))
}

fn below(folder: &StagePath, name: &str) -> String {
    if *folder == StagePath::project() { name.to_owned() } else { format!("{folder}/{name}") }
}

/// The runs, and which fed which. A step is known by its position in [`Self::steps`].
pub struct Lineage {
    steps: Vec<Step>,
    ends: BTreeMap<RunId, u64>,
    /// The files in each folder, by the folder's digest.
    files: HashMap<Digest, BTreeMap<String, Digest>>,
    /// The steps and outputs that hold each digest, the oldest first.
    writers: HashMap<Digest, Vec<(usize, usize)>>,
    /// When a step first read each path with a digest that some step wrote.
    first_reads: HashMap<(String, Digest), u64>,
    latest: HashMap<StageName, usize>,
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
    /// All steps, in the order in which they finished.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// How many folders had no manifest at hand. What was in them is not followed.
    pub fn unread_folders(&self) -> usize {
        self.unread
    }

    /// The path and digest of an artifact, and of each file in it.
    pub fn parts<'a>(&'a self, artifact: &'a Artifact) -> impl Iterator<Item = (String, Digest)> + 'a {
        let inner = self
            .files
            .get(&artifact.digest)
            .filter(|_| artifact.r#type == ObjectType::Tree)
            .into_iter()
            .flatten();
        [(artifact.path.to_string(), artifact.digest)]
            .into_iter()
            .chain(inner.map(|(name, &digest)| (below(&artifact.path, name), digest)))
    }

    /// The last output before the event `before` that had this digest at this path, or failing that, at any.
    pub fn origin(&self, path: &str, digest: Digest, before: u64) -> Option<Origin> {
        let writers = self.writers.get(&digest)?;
        let earlier = &writers[..writers.partition_point(|&(step, _)| self.steps[step].run.index < before)];
        let has_path = |&&(step, output): &&(usize, usize)| {
            let output = &self.steps[step].run.finished.outputs[output];
            match path.strip_prefix(output.path.as_str()) {
                Some("") => output.digest == digest,
                inner => {
                    inner.and_then(|inner| self.files.get(&output.digest)?.get(inner.strip_prefix('/')?))
                        == Some(&digest)
                }
            }
        };
        let same =
            earlier.iter().rfind(has_path).map(|&(step, output)| Origin { step, output, is_copy: false });
        // What was there before a step wrote its like is no copy of that. Nor is an empty file: all are alike.
        let first_read = self.first_reads.get(&(path.to_owned(), digest)).copied().unwrap_or(u64::MAX);
        let copy = earlier.iter().rfind(|&&(step, _)| self.steps[step].run.index < first_read).filter(|_| {
            digest != Digest::of("") && self.files.get(&digest).is_none_or(|files| !files.is_empty())
        });
        same.or(copy.map(|&(step, output)| Origin { step, output, is_copy: true }))
    }

    /// Where one of a step's inputs came from.
    pub fn descent(&self, step: &Step, input: &Artifact) -> Descent {
        let mut descent = Descent::default();
        if let Some(whole) = self.origin(input.path.as_str(), input.digest, step.began) {
            descent.origins.insert(whole);
            return descent;
        }
        let is_folder = self.files.get(&input.digest).is_some_and(|files| !files.is_empty());
        for (path, digest) in self.parts(input).skip(is_folder.into()) {
            match self.origin(&path, digest, step.began) {
                Some(origin) => drop(descent.origins.insert(origin)),
                None => drop(descent.sources.insert(path, digest)),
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
        let origins = step.run.started.inputs.iter().flat_map(|input| self.descent(step, input).origins);
        origins.map(|origin| origin.step).chain(self.image_origin(step)).collect()
    }

    /// Whether it is the latest success of its stage.
    pub fn is_latest(&self, step: usize) -> bool {
        self.latest[&self.steps[step].run.name] == step
    }
}

impl Step {
    /// What it put into model repositories: each version's folder, with the event.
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
