//! Walks the runs of a ledger by their digests, backward or forward from a subject.

use std::collections::BTreeSet;

use ledger_schema::body::{EngineAdopted, SourceAcquired};
use stagelog_replay::lineage::{Lineage, Step};

use super::{LineageDirection, LineageGraph, LineageNode, LineageSubject, builder::LineageBuilder};

/// Returns all that the subject was made from.
pub fn ancestry(lineage: &Lineage, subject: &LineageSubject) -> LineageGraph {
    let mut graph = LineageBuilder::new(lineage, LineageDirection::ToSources);
    let root = graph.subject(subject);
    let mut unvisited = BTreeSet::new();
    if let Some(maker) = root.maker {
        graph.made_by(maker, root.node);
        unvisited.insert(maker);
    }
    // Each step reads only from earlier ones, so going from the last to the first visits none twice.
    while let Some(position) = unvisited.pop_last() {
        let step = &lineage.steps()[position];
        let stage = graph.stage(position);
        for input in step.run.ingredients() {
            let descent = lineage.descent(step, input);
            let file = graph.file(input, !descent.sources.is_empty());
            graph.edge(file, stage);
            for origin in descent.origins {
                let output = graph.output(origin);
                graph.edge(output, file);
                graph.made_by(origin.step, output);
                unvisited.insert(origin.step);
            }
        }
        if let Some(image) = &step.run.started.image {
            let image = graph.image(image);
            graph.edge(image, stage);
            if let Some(maker) = lineage.image_origin(step) {
                let is_new = unvisited.insert(maker);
                if is_new {
                    graph.made_by(maker, image);
                }
            }
        }
        for text in outside_origins(step) {
            let origin = graph.node(LineageNode::Origin { text });
            graph.edge(origin, stage);
        }
    }
    graph.finish()
}

/// Says where a step fetched its sources or adopted its engine from.
fn outside_origins(step: &Step) -> Vec<String> {
    let mut origins = Vec::new();
    for SourceAcquired { url, credit, .. } in step.run.reported(SourceAcquired::KIND) {
        let mut facts = Vec::new();
        facts.extend(url);
        facts.extend(credit.doi.map(|doi| format!("doi {doi}")));
        let authors = credit.authors.join(", ");
        if !authors.is_empty() {
            facts.push(authors);
        }
        facts.extend(credit.license);
        if !facts.is_empty() {
            origins.push(facts.join("; "));
        }
    }
    for EngineAdopted { from, .. } in step.run.reported(EngineAdopted::KIND) {
        origins.push(format!("an engine adopted from {from}"));
    }
    origins
}

/// Returns the runs that read the subject or anything made from it, and all that those wrote and installed. `reached`
/// has the indices of those runs. The lineage may be wrong about the inputs of its others.
pub(super) fn reach(lineage: &Lineage, subject: &LineageSubject, reached: &BTreeSet<u64>) -> LineageGraph {
    let mut graph = LineageBuilder::new(lineage, LineageDirection::ToProducts);
    let root = graph.subject(subject).node;
    let mut walk = ForwardWalk { lineage, subject, graph, root, reached: BTreeSet::new() };
    for (position, step) in lineage.steps().iter().enumerate() {
        if reached.contains(&step.run.index) {
            walk.visit(position);
        }
    }
    walk.graph.finish()
}

struct ForwardWalk<'a> {
    lineage: &'a Lineage,
    subject: &'a LineageSubject,
    graph: LineageBuilder<'a>,
    /// The subject's node.
    root: usize,
    /// The positions of the steps that the subject has reached so far.
    reached: BTreeSet<usize>,
}

impl ForwardWalk<'_> {
    /// Adds a step and its products, if the subject reached it.
    fn visit(&mut self, position: usize) {
        let step = &self.lineage.steps()[position];
        let mut ways_in = self.ways_through_inputs(step);
        ways_in.extend(self.ways_through_image(step));
        if ways_in.is_empty() {
            return;
        }
        self.reached.insert(position);
        let stage = self.graph.stage(position);
        for way in ways_in {
            self.graph.edge(way, stage);
        }

        let mut products = Vec::new();
        for output in &step.run.finished.outputs {
            products.push(self.graph.file(output, false));
        }
        if let Some(image) = step.run.image() {
            products.push(self.graph.image(&image));
        }
        products.extend(self.graph.models(position));
        for product in products {
            self.graph.edge(stage, product);
        }
    }

    /// Returns the nodes of the files that a step read, and that are the subject or were made from it.
    fn ways_through_inputs(&mut self, step: &Step) -> Vec<usize> {
        let mut ways = Vec::new();
        for input in step.run.ingredients() {
            let mut origins = self.lineage.descent(step, input).origins;
            origins.retain(|origin| self.reached.contains(&origin.step));
            if !origins.is_empty() {
                ways.extend(origins.into_iter().map(|origin| self.graph.output(origin)));
                continue;
            }
            let mut parts = self.lineage.parts(input);
            let Some((path, digest)) = parts.find(|(path, digest)| self.subject.matches(path, *digest))
            else {
                continue;
            };
            if path == self.subject.path {
                ways.push(self.root);
            } else {
                // The same bytes under another name get a node of their own.
                let copy = self.graph.node(LineageNode::File { path, digest, source: false });
                self.graph.edge(self.root, copy);
                ways.push(copy);
            }
        }
        ways
    }

    /// Returns the nodes of the image that a step ran in, if it is the subject or was made from it.
    fn ways_through_image(&mut self, step: &Step) -> Vec<usize> {
        let mut ways = Vec::new();
        let Some(image) = &step.run.started.image else { return ways };
        if image.id.0 == self.subject.digest {
            ways.push(self.root);
        }
        if let Some(maker) = self.lineage.image_origin(step)
            && self.reached.contains(&maker)
            && let Some(made) = self.lineage.steps()[maker].run.image()
        {
            ways.push(self.graph.image(&made));
        }
        ways
    }
}
