//! Orders stages by the paths that they read and write.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Included, Unbounded},
    path::Path,
};

use ledger_schema::StagePath;

use super::{Step, file_text::FileText, parse::Parsed};
use crate::{
    base::error::{Error, Result},
    store::objects::Pattern,
};

/// Sorts the stages so that each follows all that it needs, and otherwise keeps the file's order.
pub fn order(stages: Vec<Parsed>, source: &FileText<'_>) -> Result<Vec<Step>> {
    let writers = Writers::of(&stages, source)?;
    let names = stages.iter().map(|stage| stage.job.name.as_str()).zip(0..).collect();
    let needs = (0..stages.len()).map(|stage| needs(&stages, stage, &writers, &names, source));
    let needs = needs.collect::<Result<Vec<_>>>()?;

    let mut followers = vec![Vec::new(); stages.len()];
    for (stage, needs) in needs.iter().enumerate() {
        needs.iter().for_each(|&need| followers[need].push(stage));
    }
    let mut unmet: Vec<_> = needs.iter().map(Vec::len).collect();
    let mut ready: BTreeSet<_> = (0..stages.len()).filter(|&stage| unmet[stage] == 0).collect();
    let mut position = vec![None; stages.len()];
    for next in 0..stages.len() {
        let Some(stage) = ready.pop_first() else {
            return Err(cycle(&stages, &needs, |stage| position[*stage].is_none(), source));
        };
        position[stage] = Some(next);
        for &follower in &followers[stage] {
            unmet[follower] -= 1;
            ready.extend((unmet[follower] == 0).then_some(follower));
        }
    }
    let step = |(stage, needs): (Parsed, Vec<usize>)| Step {
        job: stage.job,
        needs: needs.iter().filter_map(|&need| position[need]).collect(),
    };
    let mut steps: Vec<_> = position.iter().zip(stages.into_iter().zip(needs).map(step)).collect();
    steps.sort_by_key(|(position, _)| **position);
    Ok(steps.into_iter().map(|(_, step)| step).collect())
}

/// The stage that writes each path. What lies in a folder sorts right after it.
#[derive(Default)]
struct Writers<'a>(BTreeMap<&'a Path, (usize, &'a StagePath)>);

impl<'a> Writers<'a> {
    /// Refuses two stages that write one file.
    fn of(stages: &'a [Parsed], source: &FileText<'_>) -> Result<Self> {
        let mut writers = Self::default();
        for (at, stage) in stages.iter().enumerate() {
            for path in stage.job.places() {
                if let Some((other, other_path)) = writers.overlapping(path).min() {
                    let shared = if path.contains(other_path) { other_path } else { path };
                    let (first, line) = (&stages[other].job.name, source.line(stages[other].span_of("out")));
                    let error = Error::bad_input(format!(
                        "the stages {first} (line {line}) and {} both write {shared}",
                        stage.job.name
                    ));
                    return Err(source
                        .place(stage.span_of("out"), error.old_hint("give each stage outputs of its own")));
                }
                writers.0.insert(Path::new(path.as_str()), (at, path));
            }
        }
        Ok(writers)
    }

    /// The outputs that hold `path`, or lie in it.
    fn overlapping(&self, path: &StagePath) -> impl Iterator<Item = (usize, &'a StagePath)> {
        let place = Path::new(path.as_str());
        // `.` and `..` hold paths that do not start with them.
        let start = if place.file_name().is_some() { place } else { Path::new("") };
        let above = place.ancestors().skip(1).filter_map(|folder| self.0.get(folder));
        let below = self
            .0
            .range::<Path, _>((Included(start), Unbounded))
            .take_while(move |(other, _)| other.starts_with(start));
        above
            .chain(below.map(|(_, writer)| writer))
            .copied()
            .filter(|(_, other)| other.contains(path) || path.contains(other))
    }
}

fn needs(
    stages: &[Parsed],
    stage: usize,
    writers: &Writers<'_>,
    names: &BTreeMap<&str, usize>,
    source: &FileText<'_>,
) -> Result<Vec<usize>> {
    let Parsed { job, after, .. } = &stages[stage];
    let patterns = job.declaration().patterns.into_iter().map(Pattern::new).collect::<Result<Vec<_>>>()?;
    let searched = job.declaration().search.map(|search| job.spec.folder.join(search.folder)).transpose()?;
    let mut feeding = BTreeSet::new();
    for input in &job.spec.inputs {
        // A stage may write into a folder that it reads, but not read what it writes.
        let read =
            writers.overlapping(input).filter(|&(other, output)| other != stage || output.contains(input));
        feeding.extend(read.map(|(other, _)| other));
    }
    let is_matched = |output| {
        job.spec
            .folder
            .path_to(output)
            .is_some_and(|below| patterns.iter().any(|pattern| pattern.may_need(below)))
    };
    let matched = writers
        .0
        .values()
        .copied()
        .take_while(|_| !patterns.is_empty())
        .filter(|(_, output)| is_matched(output));
    let awaited =
        matched.chain(searched.iter().flat_map(|folder| writers.overlapping(folder))).map(|(other, _)| other);
    let followed = job.declaration().follows.and_then(|name| names.get(name.as_str()).copied());
    feeding.extend(awaited.chain(followed).filter(|&other| other != stage));

    let mut needs = Vec::from_iter(feeding);
    for name in after {
        let unknown = || {
            Error::bad_input(format!("`after` names no stage: {}", name.get_ref()))
                .suggest(name.get_ref(), names.keys())
        };
        needs.push(*names.get(name.get_ref().as_str()).ok_or_else(|| source.place(&name.span(), unknown()))?);
    }
    // A lock that this file does not have may be in the ledger.
    if let Some(&lock) = job.spec.lock.as_ref().and_then(|lock| names.get(lock.as_str())) {
        if stages[lock].job.spec.kind != crate::stage::LOCK {
            let error = Error::bad_input(format!(
                "`lock` must name a stage of the kind lock, and {} is none",
                stages[lock].job.name
            ));
            return Err(source.place(stages[stage].span_of("lock"), error));
        }
        needs.push(lock);
    }
    if let Some(image) = &job.spec.image {
        needs.push(
            image_stage(image, stages)
                .map_err(|error| source.place(stages[stage].span_of("image"), error))?,
        );
    }
    Ok(needs)
}

fn image_stage(name: &str, stages: &[Parsed]) -> Result<usize> {
    let givers = || stages.iter().enumerate().filter(|(_, stage)| stage.job.declaration().gives_image);
    let found = givers().find(|(_, stage)| stage.job.name.as_str() == name);
    found.map(|(position, _)| position).ok_or_else(|| {
        let error = Error::bad_input(format!(
            "`image` must name a stage that pins or builds an image, and {name} is none"
        ))
        .old_hint(format!("add a stage with kind = \"image\" and ref = {name:?}, and name that stage"));
        if name.contains([':', '/']) {
            error
        } else {
            error.suggest(name, givers().map(|(_, stage)| stage.job.name.as_str()))
        }
    })
}

/// Every stage that waits needs another that does, so following them must come round.
fn cycle(
    stages: &[Parsed],
    needs: &[Vec<usize>],
    waits: impl Fn(&usize) -> bool,
    source: &FileText<'_>,
) -> Error {
    let mut trail: Vec<_> = (0..stages.len()).filter(&waits).take(1).collect();
    let start = loop {
        let next = *needs[trail[trail.len() - 1]].iter().find(|need| waits(need)).expect("it waits for one");
        let met = trail.iter().position(|&stage| stage == next);
        trail.push(next);
        if let Some(start) = met {
            break start;
        }
    };
    let names: Vec<_> = trail[start..].iter().map(|&stage| stages[stage].job.name.as_str()).collect();
    let error = Error::bad_input(format!("the stages form a cycle: {}", names.join(" needs ")));
    source.place(
        stages[trail[start]].span(),
        error.old_hint("a stage cannot read what it, or a stage after it, writes"),
    )
}
