//! Draws a pipeline from its file alone, so that it can be seen before anything has run.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{StageName, StagePath};
use schemars::JsonSchema;
use serde::Serialize;

use super::lineage::{forest, mermaid_string};
use crate::{
    base::{names, text},
    pipeline::Pipeline,
};

/// What `stagelog graph --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct GraphOutput {
    /// The stages, each after those that it needs. Each point of a sweep is listed.
    stages: Vec<GraphStageOutput>,
}

/// One stage of a pipeline file.
#[derive(Serialize, JsonSchema)]
struct GraphStageOutput {
    /// The paths and patterns that it declares as its inputs.
    inputs: Vec<StagePath>,
    /// The stage's name.
    name: StageName,
    /// The stages that must succeed first.
    needs: BTreeSet<StageName>,
    /// The paths of its outputs.
    outputs: Vec<StagePath>,
}

impl GraphOutput {
    /// `selected` has positions of the pipeline's steps.
    pub fn of(pipeline: &Pipeline, selected: &[usize]) -> Self {
        let mut stages = Vec::new();
        for step in selected.iter().map(|&position| &pipeline.steps[position]) {
            let spec = &step.job.spec;
            stages.push(GraphStageOutput {
                inputs: spec.inputs.iter().chain(&spec.patterns).cloned().collect(),
                name: step.job.name.clone(),
                needs: step.needs.iter().map(|&need| pipeline.steps[need].job.name.clone()).collect(),
                outputs: spec.outputs.iter().map(|output| output.path.clone()).collect(),
            });
        }
        Self { stages }
    }
}

/// The boxes of a picture, and the boxes that each leads to.
pub struct PipelinePicture {
    labels: Vec<String>,
    followers: BTreeMap<usize, Vec<usize>>,
}

impl PipelinePicture {
    /// A sweep is one box, unless the picture `shows_points`.
    pub fn of(pipeline: &Pipeline, selected: &[usize], shows_points: bool) -> Self {
        let mut boxes: Vec<(&str, usize)> = Vec::new();
        let mut box_of_name = BTreeMap::new();
        let mut box_of_step = BTreeMap::new();
        let mut edges = BTreeSet::new();
        for &position in selected {
            let step = &pipeline.steps[position];
            let is_folded = step.is_point && !shows_points;
            let name = if is_folded { names::sweep_of(&step.job.name) } else { step.job.name.as_str() };
            let own = *box_of_name.entry(name).or_insert(boxes.len());
            if own == boxes.len() {
                boxes.push((name, 0));
            }
            boxes[own].1 += usize::from(is_folded);
            box_of_step.insert(position, own);
            edges.extend(step.needs.iter().filter_map(|need| box_of_step.get(need)).map(|&from| (from, own)));
        }

        let mut followers = BTreeMap::<_, Vec<_>>::new();
        for (from, to) in edges.into_iter().filter(|(from, to)| from != to) {
            followers.entry(from).or_default().push(to);
        }
        let label = |(name, points): (&str, usize)| match points {
            0 => name.to_owned(),
            _ => format!("{name} ({})", text::count(points, "point")),
        };
        Self { labels: boxes.into_iter().map(label).collect(), followers }
    }

    pub fn tree(&self) -> Vec<String> {
        forest(0..self.labels.len(), &self.followers, |node| self.labels[node].clone())
    }

    pub fn mermaid(&self) -> Vec<String> {
        let mut lines = vec!["flowchart LR".to_owned()];
        for (position, label) in self.labels.iter().enumerate() {
            lines.push(format!("  n{position}([{}])", mermaid_string(label)));
        }
        for (from, followers) in &self.followers {
            lines.extend(followers.iter().map(|to| format!("  n{from} --> n{to}")));
        }
        lines
    }
}
