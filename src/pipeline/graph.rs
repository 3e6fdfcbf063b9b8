//! Orders stages by the paths that they read and write, and by the stages that they name.
//!
//! In this file, a stage is known by its index in the pipeline file.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Included, Unbounded},
    path::Path,
};

use ledger_schema::{StageName, StagePath};

use super::{PipelineStep, StageOrderingError, file_text::FileText, link, parse::ParsedStage};
use crate::{
    base::error::{Error, Result},
    stage::{InputPattern, LOCK},
    store::objects::Pattern,
};

/// Sorts the stages so that each follows all that it needs, and otherwise keeps the file's order.
pub fn order(stages: Vec<ParsedStage>, file: &FileText<'_>) -> Result<Vec<PipelineStep>> {
    let graph = StageGraph::new(&stages, file)?;
    let needs: Vec<Vec<usize>> =
        (0..stages.len()).map(|stage| graph.needs_of(stage)).collect::<Result<_>>()?;
    let positions = positions(&needs).map_err(|cycle| graph.cycle_error(&cycle))?;

    let mut steps = BTreeMap::new();
    for (index, stage) in stages.into_iter().enumerate() {
        let needs = needs[index].iter().map(|&need| positions[need]).collect();
        let step = PipelineStep {
            job: stage.job,
            needs,
            is_point: stage.is_point,
            cores: stage.cores,
            awaits_parameters: stage.awaits_parameters,
            unread_parameters: stage.unread_files.into_iter().next().map(|(_, error)| error),
        };
        steps.insert(positions[index], step);
    }
    Ok(steps.into_values().collect())
}

/// Returns each stage's position in the order of running, or else a cycle. This is Kahn's algorithm, and of the
/// stages that are ready it always takes the first in the file.
fn positions(needs: &[Vec<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let count = needs.len();
    let mut followers = vec![Vec::new(); count];
    for (stage, its_needs) in needs.iter().enumerate() {
        for &need in its_needs {
            followers[need].push(stage);
        }
    }
    let mut unmet: Vec<usize> = needs.iter().map(Vec::len).collect();
    let mut ready: BTreeSet<usize> = (0..count).filter(|&stage| unmet[stage] == 0).collect();

    let mut positions = vec![0; count];
    for position in 0..count {
        let Some(stage) = ready.pop_first() else { return Err(find_cycle(needs, &unmet)) };
        positions[stage] = position;
        for &follower in &followers[stage] {
            unmet[follower] -= 1;
            if unmet[follower] == 0 {
                ready.insert(follower);
            }
        }
    }
    Ok(positions)
}

/// Returns stages of which each needs the next, and the last is the first again. Every stage with an unmet need
/// needs another such stage, so following them must come round.
fn find_cycle(needs: &[Vec<usize>], unmet: &[usize]) -> Vec<usize> {
    let waits = |stage: &usize| unmet[*stage] > 0;
    let mut stage = (0..needs.len()).find(waits).expect("a stage waits");
    let mut trail = Vec::new();
    loop {
        let first_visit = trail.iter().position(|&visited| visited == stage);
        trail.push(stage);
        if let Some(start) = first_visit {
            return trail.split_off(start);
        }
        stage = needs[stage].iter().copied().find(waits).expect("it waits for one");
    }
}

/// A path that a stage writes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct WrittenPath<'a> {
    stage: usize,
    path: &'a StagePath,
}

/// The stages of a file, indexed by their names and by what they write.
struct StageGraph<'a> {
    stages: &'a [ParsedStage],
    file: &'a FileText<'a>,
    by_name: BTreeMap<&'a str, usize>,
    names: Vec<StageName>,
    /// The keys are `Path`s, so that what lies in a folder sorts right after it.
    written: BTreeMap<&'a Path, WrittenPath<'a>>,
}

impl<'a> StageGraph<'a> {
    /// Indexes the stages, and refuses two whose outputs are the same, or lie inside each other.
    fn new(stages: &'a [ParsedStage], file: &'a FileText<'a>) -> Result<Self> {
        let names = stages.iter().map(|stage| stage.job.name.clone()).collect();
        let mut graph = Self { stages, file, names, by_name: BTreeMap::new(), written: BTreeMap::new() };
        for (index, stage) in stages.iter().enumerate() {
            graph.by_name.insert(stage.job.name.as_str(), index);
            for path in stage.job.written_paths() {
                let written = WrittenPath { stage: index, path };
                if let Some(earlier) = graph.overlapping(path).into_iter().min() {
                    return Err(graph.shared_output_error(earlier, written));
                }
                graph.written.insert(Path::new(path.as_str()), written);
            }
        }
        Ok(graph)
    }

    /// Returns the written paths that hold `path`, or lie in it.
    fn overlapping(&self, path: &StagePath) -> Vec<WrittenPath<'a>> {
        let place = Path::new(path.as_str());
        let mut candidates = Vec::new();
        for folder in place.ancestors().skip(1) {
            candidates.extend(self.written.get(folder).copied());
        }
        // `.` and `..` hold paths that do not start with them, so every path is a candidate.
        let prefix = if place.file_name().is_some() { place } else { Path::new("") };
        for (other, &written) in self.written.range::<Path, _>((Included(prefix), Unbounded)) {
            if !other.starts_with(prefix) {
                break;
            }
            candidates.push(written);
        }
        candidates.retain(|written| written.path.contains(path) || path.contains(written.path));
        candidates
    }

    /// Returns the stages that must succeed before `stage`.
    fn needs_of(&self, stage: usize) -> Result<Vec<usize>> {
        let mut needs = Vec::from_iter(self.feeders_of(stage)?);
        let parsed = &self.stages[stage];
        for name in &parsed.after {
            needs.extend(link::stages_named(name, "after", &self.names, self.file)?);
        }
        needs.extend(parsed.job.spec.rules.iter().map(|rule| self.by_name[rule.stage.as_str()]));
        needs.extend(self.lock_of(parsed)?);
        needs.extend(self.image_of(parsed)?);
        Ok(needs)
    }

    /// Returns the stages that write what `stage` reads, and the one that its kind follows.
    fn feeders_of(&self, stage: usize) -> Result<BTreeSet<usize>> {
        let job = &self.stages[stage].job;
        let declaration = job.declaration();
        let mut feeders = BTreeSet::new();

        let patterns: Vec<_> = declaration.patterns.into_iter().map(Pattern::new).collect::<Result<_>>()?;
        // Most stages have no patterns, and are spared a walk through all that the pipeline writes.
        if !patterns.is_empty() {
            for written in self.written.values() {
                if let Some(below) = job.spec.folder.path_to(written.path)
                    && patterns.iter().any(|pattern| pattern.may_need(below))
                {
                    feeders.insert(written.stage);
                }
            }
        }
        for pattern in &job.spec.patterns {
            let pattern = InputPattern::new(pattern)?;
            for written in self.written.values() {
                // A name does not show that it is a folder. The file's order then tells whether it is meant as one.
                if pattern.needs(written.path) || (written.stage < stage && pattern.may_lie_in(written.path))
                {
                    feeders.insert(written.stage);
                }
            }
        }
        if let Some(search) = declaration.search {
            let folder = job.spec.folder.join(search.folder)?;
            feeders.extend(self.overlapping(&folder).iter().map(|written| written.stage));
        }
        if let Some(followed) = declaration.follows {
            feeders.extend(self.by_name.get(followed.as_str()));
        }
        // A pattern or a search passes over what the stage writes itself.
        feeders.remove(&stage);

        for input in job.spec.inputs.iter().chain(&self.stages[stage].parameter_files) {
            for written in self.overlapping(input) {
                // A stage may write into a folder that it reads. If it reads what it writes, it needs itself,
                // which is refused as a cycle.
                if written.stage != stage || written.path.contains(input) {
                    feeders.insert(written.stage);
                }
            }
        }
        Ok(feeders)
    }

    /// Returns the stage that the key `lock` names. A lock that this file does not have may be in the ledger.
    fn lock_of(&self, stage: &ParsedStage) -> Result<Option<usize>> {
        let Some(name) = &stage.job.spec.lock else { return Ok(None) };
        let Some(&lock) = self.by_name.get(name.as_str()) else { return Ok(None) };
        if self.stages[lock].job.spec.kind != LOCK {
            let error = StageOrderingError::NotALock { name: name.clone() };
            return Err(self.file.error_at(stage.spans.of_key("lock"), error));
        }
        Ok(Some(lock))
    }

    /// Returns the stage that the key `image` names.
    fn image_of(&self, stage: &ParsedStage) -> Result<Option<usize>> {
        let Some(name) = &stage.job.spec.image else { return Ok(None) };
        let gives_image = |stage: &ParsedStage| stage.job.declaration().gives_image;
        if let Some(&named) = self.by_name.get(name.as_str())
            && gives_image(&self.stages[named])
        {
            return Ok(Some(named));
        }
        let known = self
            .stages
            .iter()
            .filter(|stage| gives_image(stage))
            .map(|stage| stage.job.name.to_string())
            .collect();
        let error = StageOrderingError::NotAnImage { name: name.clone(), known };
        Err(self.file.error_at(stage.spans.of_key("image"), error))
    }

    fn shared_output_error(&self, earlier: WrittenPath<'_>, later: WrittenPath<'_>) -> Error {
        let first = &self.stages[earlier.stage];
        let second = &self.stages[later.stage];
        // If one path holds the other, the inner one is what both write.
        let shared = if later.path.contains(earlier.path) { earlier.path } else { later.path };
        let error = StageOrderingError::SharedOutput {
            first: first.job.name.clone(),
            first_line: self.file.line(first.spans.of_key("out")),
            second: second.job.name.clone(),
            path: shared.clone(),
        };
        self.file.error_at(second.spans.of_key("out"), error)
    }

    fn cycle_error(&self, cycle: &[usize]) -> Error {
        let stages = cycle.iter().map(|&stage| self.stages[stage].job.name.to_string()).collect();
        self.file.error_at(&self.stages[cycle[0]].spans.name, StageOrderingError::Cycle { stages })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::Pipeline;

    #[test]
    fn a_reader_follows_the_writer_and_the_rest_keep_their_order() {
        let pipeline = Pipeline::of_text(
            "stage.reader = { run = 'x', in = 'data', out = 'data/summary' }
             stage.other = { run = 'x', out = 'data-2' }
             stage.writer = { run = 'x', out = 'data/a' }",
        )
        .unwrap();
        assert_eq!(Vec::from_iter(pipeline.names().map(|name| name.as_str())), ["other", "writer", "reader"]);
        assert_eq!(pipeline.steps[2].needs, [1]);
    }

    #[test]
    fn a_cycle_has_only_the_stages_that_are_on_it() {
        assert_eq!(positions(&[vec![2], vec![], vec![1, 3], vec![2]]), Err(vec![2, 3, 2]));
    }

    #[test]
    fn stages_that_cannot_be_ordered_are_refused() {
        for (keys, message) in [
            ("out = 'a/b'", "the stages a (line 1) and b both write a/b"),
            ("in = 'b/c', out = 'b'", "the stages form a cycle: b needs b"),
            ("after = 'c'", "`after` names no stage: c"),
            ("lock = 'a'", "`lock` must name a stage of the kind lock, and a is none"),
            ("image = 'a'", "`image` must name a stage that pins or builds an image, and a is none"),
        ] {
            let text = format!("stage.a = {{ run = 'x', out = 'a' }}\nstage.b = {{ run = 'x', {keys} }}");
            assert_eq!(Pipeline::refusal_of(&text), format!("stagelog.toml:2: {message}"));
        }
    }
}
