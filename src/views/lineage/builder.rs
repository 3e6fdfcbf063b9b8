//! Makes the nodes of a lineage graph, each only once.

use std::collections::{BTreeSet, HashMap};

use ledger_schema::{Artifact, body::ImageResolved};
use stagelog_replay::lineage::{Lineage, Origin, Step};

use super::{LineageDirection, LineageEdge, LineageGraph, LineageNode, LineageSubject};
use crate::views::runs;

/// Builds a graph. Each method that adds a node returns its position, which is the earlier one's if the graph has
/// that node already. A `step` is a position among the lineage's steps.
pub struct LineageBuilder<'a> {
    lineage: &'a Lineage,
    graph: LineageGraph,
    positions: HashMap<LineageNode, usize>,
}

/// The node that a graph starts from.
pub struct SubjectNode {
    pub node: usize,
    /// The step that made the subject. A source has none.
    pub maker: Option<usize>,
}

impl<'a> LineageBuilder<'a> {
    pub fn new(lineage: &'a Lineage, direction: LineageDirection) -> Self {
        let graph = LineageGraph { nodes: Vec::new(), edges: BTreeSet::new(), direction };
        Self { lineage, graph, positions: HashMap::new() }
    }

    pub fn finish(self) -> LineageGraph {
        self.graph
    }

    pub fn node(&mut self, node: LineageNode) -> usize {
        if let Some(&position) = self.positions.get(&node) {
            return position;
        }
        let position = self.graph.nodes.len();
        self.graph.nodes.push(node.clone());
        self.positions.insert(node, position);
        position
    }

    /// Adds an edge, unless it would lead from a node to itself.
    pub fn edge(&mut self, from: usize, to: usize) {
        if from != to {
            self.graph.edges.insert(LineageEdge { from, to });
        }
    }

    /// Adds the node of a step, with an edge to something that it made.
    pub fn made_by(&mut self, step: usize, product: usize) {
        let stage = self.stage(step);
        self.edge(stage, product);
    }

    /// Adds the subject: as an installed model if it is part of one, or else as an image, or else as a file.
    pub fn subject(&mut self, subject: &LineageSubject) -> SubjectNode {
        let steps = self.lineage.steps();
        let installs_it =
            |step: &Step| step.installs().any(|(folder, install)| subject.is_in_install(&folder, &install));
        if let Some(step) = steps.iter().rposition(installs_it) {
            return SubjectNode { node: self.models(step)[0], maker: Some(step) };
        }

        let made_or_used = |step: &Step| [step.run.image(), step.run.started.image.clone()];
        if let Some(image) =
            steps.iter().flat_map(made_or_used).flatten().find(|image| image.id.0 == subject.digest)
        {
            let maker =
                steps.iter().rposition(|step| step.run.image().is_some_and(|made| made.id == image.id));
            return SubjectNode { node: self.image(&image), maker };
        }

        let maker = match self.lineage.origin(&subject.path, subject.digest, u64::MAX) {
            // A recorded source is not the product of a stage that wrote the same bytes under another path.
            Some(origin) if origin.is_copy && subject.is_recorded => None,
            Some(origin) => match subject.writer {
                Some(writer) => self.lineage.position_of(writer),
                None => Some(origin.step),
            },
            None => None,
        };
        let file =
            LineageNode::File { path: subject.path.clone(), digest: subject.digest, source: maker.is_none() };
        SubjectNode { node: self.node(file), maker }
    }

    pub fn file(&mut self, artifact: &Artifact, source: bool) -> usize {
        self.node(LineageNode::File { path: artifact.path.to_string(), digest: artifact.digest, source })
    }

    /// Adds the output that an input came from.
    pub fn output(&mut self, origin: Origin) -> usize {
        let output = &self.lineage.steps()[origin.step].run.finished.outputs[origin.output];
        self.file(output, false)
    }

    pub fn image(&mut self, image: &ImageResolved) -> usize {
        self.node(LineageNode::Image { reference: image.reference.clone(), id: image.id.to_string() })
    }

    pub fn stage(&mut self, step: usize) -> usize {
        let Step { run, time, .. } = &self.lineage.steps()[step];
        self.node(LineageNode::Stage {
            name: run.name.clone(),
            run: run.run,
            index: run.index,
            time: time.to_string(),
            host: run.started.environment.host.clone(),
            signer: run.signer,
            latest: self.lineage.is_latest(step),
            params: runs::parameter_values(&run.spec().parameters),
            reused: run.finished.reused.as_ref().map(|origin| origin.run),
        })
    }

    /// Adds the models that a step installed.
    pub fn models(&mut self, step: usize) -> Vec<usize> {
        let steps = self.lineage.steps();
        let mut nodes = Vec::new();
        for (path, install) in steps[step].installs() {
            let mut later_installs = steps[step + 1..].iter().flat_map(Step::installs);
            let is_replaced = later_installs
                .any(|(later_path, later)| later_path == path && later.engine != install.engine);
            nodes.push(self.node(LineageNode::Model { path, engine: install.engine, latest: !is_replaced }));
        }
        nodes
    }
}
