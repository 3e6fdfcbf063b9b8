//! The graph that `why` shows: back from a file to its sources, or on from it to all that it reached.

mod render;
mod subject;

use std::collections::{BTreeSet, HashMap};

use ledger_schema::{
    Artifact, Digest, KeyId, RunId, StageName, Time,
    body::{EngineAdopted, ImageResolved, SourceAcquired},
};
use serde::Serialize;
use stagelog_replay::lineage::{Lineage, Origin, Step};

pub use render::{mermaid, tree};
pub use subject::Subject;

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Node {
    /// `source` if no stage wrote it, or some of the files in it.
    File {
        path: String,
        digest: Digest,
        source: bool,
    },
    Stage {
        name: StageName,
        run: RunId,
        index: u64,
        time: String,
        host: String,
        signer: KeyId,
        /// It is the stage's latest success.
        latest: bool,
    },
    Image {
        reference: String,
        id: String,
    },
    /// A version in a model repository.
    Model {
        path: String,
        engine: Digest,
        latest: bool,
    },
    /// Where a source was fetched or adopted from, and who made it.
    Origin {
        text: String,
    },
}

/// Node 0 is the subject. Each edge leads the way that the data went.
pub struct Graph {
    pub nodes: Vec<Node>,
    pub edges: BTreeSet<(usize, usize)>,
    pub is_forward: bool,
}

struct Builder<'a> {
    lineage: &'a Lineage,
    graph: Graph,
    known: HashMap<Node, usize>,
}

/// All that the subject was made from.
pub fn ancestry(lineage: &Lineage, subject: &Subject) -> Graph {
    let mut builder = Builder::new(lineage, false);
    let (root, writer) = builder.subject(subject);
    let mut open = BTreeSet::from_iter(writer);
    writer.into_iter().for_each(|step| builder.join_step(step, root));
    // Each step reads only from earlier ones, so none comes up twice.
    while let Some(position) = open.pop_last() {
        let (step, stage) = (&lineage.steps()[position], builder.stage(position));
        for input in &step.run.started.inputs {
            let descent = lineage.descent(step, input);
            let file = builder.file(input, !descent.sources.is_empty());
            builder.edge(file, stage);
            for origin in descent.origins {
                let output = builder.file(builder.output(origin), false);
                builder.edge(output, file);
                builder.join_step(origin.step, output);
                open.insert(origin.step);
            }
        }
        if let Some(image) = &step.run.started.image {
            let image = builder.image(image);
            builder.edge(image, stage);
            lineage
                .image_origin(step)
                .filter(|&origin| open.insert(origin))
                .into_iter()
                .for_each(|origin| builder.join_step(origin, image));
        }
        for text in origins(step) {
            let origin = builder.node(Node::Origin { text });
            builder.edge(origin, stage);
        }
    }
    builder.graph
}

/// Every run that read the subject, or anything that was made from it, and all that those wrote and installed.
pub fn reach(lineage: &Lineage, subject: &Subject) -> Graph {
    let mut builder = Builder::new(lineage, true);
    let (root, _) = builder.subject(subject);
    let mut reached = BTreeSet::new();
    for (position, step) in lineage.steps().iter().enumerate() {
        let mut ways = Vec::new();
        for input in &step.run.started.inputs {
            let mut origins = lineage.descent(step, input).origins;
            origins.retain(|origin| reached.contains(&origin.step));
            let part = lineage.parts(input).find(|(path, digest)| subject.matches(path, *digest));
            if let Some((path, digest)) = part.filter(|_| origins.is_empty()) {
                // The same bytes under another name get a line of their own.
                let is_twin = path != subject.path && digest == subject.digest;
                let read =
                    if is_twin { builder.node(Node::File { path, digest, source: false }) } else { root };
                builder.edge(root, read);
                ways.push(read);
            }
            ways.extend(origins.into_iter().map(|origin| builder.file(builder.output(origin), false)));
        }
        if let Some(image) = &step.run.started.image {
            ways.extend((image.id.0 == subject.digest).then_some(root));
            let maker = lineage.image_origin(step).filter(|origin| reached.contains(origin));
            ways.extend(
                maker.and_then(|maker| lineage.steps()[maker].run.image()).map(|image| builder.image(&image)),
            );
        }
        if ways.is_empty() {
            continue;
        }
        reached.insert(position);
        let stage = builder.stage(position);
        ways.into_iter().for_each(|way| builder.edge(way, stage));
        let mut products: Vec<_> =
            step.run.finished.outputs.iter().map(|output| builder.file(output, false)).collect();
        products.extend(step.run.image().map(|image| builder.image(&image)));
        products.extend(builder.models(position));
        products.into_iter().for_each(|product| builder.edge(stage, product));
    }
    builder.graph
}

fn origins(step: &Step) -> Vec<String> {
    let acquired =
        step.run.reported(SourceAcquired::KIND).filter_map(|SourceAcquired { url, credit, .. }| {
            let authors = Some(credit.authors.join(", ")).filter(|authors| !authors.is_empty());
            let facts: Vec<_> = [url, credit.doi.map(|doi| format!("doi {doi}")), authors, credit.license]
                .into_iter()
                .flatten()
                .collect();
            (!facts.is_empty()).then(|| facts.join("; "))
        });
    let adopted = step
        .run
        .reported(EngineAdopted::KIND)
        .map(|EngineAdopted { from, .. }| format!("an engine adopted from {from}"));
    acquired.chain(adopted).collect()
}

impl<'a> Builder<'a> {
    fn new(lineage: &'a Lineage, is_forward: bool) -> Self {
        Self {
            lineage,
            graph: Graph { nodes: Vec::new(), edges: BTreeSet::new(), is_forward },
            known: HashMap::new(),
        }
    }

    fn node(&mut self, node: Node) -> usize {
        let nodes = &mut self.graph.nodes;
        *self.known.entry(node).or_insert_with_key(|node| {
            nodes.push(node.clone());
            nodes.len() - 1
        })
    }

    fn edge(&mut self, from: usize, to: usize) {
        if from != to {
            self.graph.edges.insert((from, to));
        }
    }

    fn join_step(&mut self, step: usize, product: usize) {
        let stage = self.stage(step);
        self.edge(stage, product);
    }

    /// Its node, and the step that made it.
    fn subject(&mut self, subject: &Subject) -> (usize, Option<usize>) {
        let steps = self.lineage.steps();
        let is_installed =
            |step: &Step| step.installs().any(|(path, install)| subject.is_in_install(&path, &install));
        if let Some(step) = steps.iter().rposition(is_installed) {
            return (self.models(step)[0], Some(step));
        }
        let images = |step: &Step| step.run.image().into_iter().chain(step.run.started.image.clone());
        if let Some(image) = steps.iter().flat_map(images).find(|image| image.id.0 == subject.digest) {
            return (
                self.image(&image),
                steps.iter().rposition(|step| step.run.image().is_some_and(|own| own.id == image.id)),
            );
        }
        let origin = self
            .lineage
            .origin(&subject.path, subject.digest, u64::MAX)
            .filter(|origin| !origin.is_copy || !subject.is_recorded);
        (
            self.node(Node::File {
                path: subject.path.clone(),
                digest: subject.digest,
                source: origin.is_none(),
            }),
            origin.map(|origin| origin.step),
        )
    }

    fn output(&self, origin: Origin) -> &'a Artifact {
        &self.lineage.steps()[origin.step].run.finished.outputs[origin.output]
    }

    fn file(&mut self, artifact: &Artifact, source: bool) -> usize {
        self.node(Node::File { path: artifact.path.to_string(), digest: artifact.digest, source })
    }

    fn image(&mut self, image: &ImageResolved) -> usize {
        self.node(Node::Image { reference: image.reference.clone(), id: image.id.to_string() })
    }

    fn stage(&mut self, position: usize) -> usize {
        let Step { run, time, .. } = &self.lineage.steps()[position];
        let (name, host, latest) =
            (run.name.clone(), run.started.environment.host.clone(), self.lineage.is_latest(position));
        self.node(Node::Stage {
            name,
            run: run.run,
            index: run.index,
            time: Time::to_string(time),
            host,
            signer: run.signer,
            latest,
        })
    }

    fn models(&mut self, position: usize) -> Vec<usize> {
        let steps = self.lineage.steps();
        let model = |(path, install): (String, ledger_schema::body::EngineInstalled)| {
            let latest = steps[position + 1..]
                .iter()
                .flat_map(Step::installs)
                .all(|(later, other)| later != path || other.engine == install.engine);
            self.node(Node::Model { path, engine: install.engine, latest })
        };
        steps[position].installs().map(model).collect()
    }
}
