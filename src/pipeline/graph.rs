//! Orders stages by the paths that they read and write.

use ledger_schema::StagePath;

use super::{Step, parse::Parsed, source::Source};
use crate::{
    error::{Error, Result},
    objects::Pattern,
};

/// Sorts the stages so that each follows all that it needs, and otherwise keeps the file's order.
pub fn order(stages: Vec<Parsed>, source: &Source<'_>) -> Result<Vec<Step>> {
    check_outputs(&stages, source)?;
    let needs = (0..stages.len()).map(|stage| needs(&stages, stage, source)).collect::<Result<Vec<_>>>()?;

    let mut position = vec![None; stages.len()];
    for next in 0..stages.len() {
        let waits = |stage: &usize| position[*stage].is_none();
        match (0..stages.len()).filter(waits).find(|&stage| !needs[stage].iter().any(waits)) {
            Some(ready) => position[ready] = Some(next),
            None => return Err(cycle(&stages, &needs, waits, source)),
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

fn check_outputs(stages: &[Parsed], source: &Source<'_>) -> Result<()> {
    let outputs: Vec<_> =
        stages.iter().flat_map(|stage| stage.job.places().map(move |path| (stage, path))).collect();
    for (at, &(stage, path)) in outputs.iter().enumerate() {
        if let Some((other, other_path)) =
            outputs[..at].iter().find(|(_, other)| other.contains(path) || path.contains(other))
        {
            let shared = if path.contains(other_path) { other_path } else { path };
            let (first, line) = (&other.job.name, source.line(other.span_of("out")));
            let error = Error::bad_input(format!(
                "the stages {first} (line {line}) and {} both write {shared}",
                stage.job.name
            ));
            return Err(source.place(stage.span_of("out"), error.hint("give each stage outputs of its own")));
        }
    }
    Ok(())
}

fn needs(stages: &[Parsed], stage: usize, source: &Source<'_>) -> Result<Vec<usize>> {
    let Parsed { job, after, .. } = &stages[stage];
    let patterns = job.stage.patterns().into_iter().map(Pattern::new).collect::<Result<Vec<_>>>()?;
    let searched = job.stage.searches().map(|folder| job.spec.folder.join(folder)).transpose()?;
    let feeds = |(other, writer): (usize, &Parsed)| {
        let mut pairs =
            writer.job.places().flat_map(|output| job.spec.inputs.iter().map(move |input| (output, input)));
        // A stage may write into a folder that it reads, but not read what it writes.
        let is_read =
            pairs.any(|(output, input)| output.contains(input) || (other != stage && input.contains(output)));
        let mut below = writer.job.places().filter_map(|output| job.spec.folder.path_to(output));
        let is_matched =
            other != stage && below.any(|output| patterns.iter().any(|pattern| pattern.may_need(output)));
        let overlaps = |folder: &StagePath| {
            writer.job.places().any(|output| output.contains(folder) || folder.contains(output))
        };
        let is_awaited = other != stage
            && (searched.as_ref().is_some_and(overlaps) || job.stage.follows() == Some(&writer.job.name));
        (is_read || is_matched || is_awaited).then_some(other)
    };
    let mut needs: Vec<_> = stages.iter().enumerate().filter_map(feeds).collect();
    let names = || stages.iter().map(|other| other.job.name.as_str());
    for name in after {
        let unknown = || {
            Error::bad_input(format!("`after` names no stage: {}", name.get_ref()))
                .suggest(name.get_ref(), names())
        };
        needs.push(
            names()
                .position(|known| known == name.get_ref())
                .ok_or_else(|| source.place(&name.span(), unknown()))?,
        );
    }
    // A lock that this file does not have may be in the ledger.
    if let Some(lock) = job.spec.lock.as_ref().and_then(|lock| names().position(|name| name == lock.as_str()))
    {
        if stages[lock].job.spec.kind != crate::stages::LOCK {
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
    let givers = || stages.iter().enumerate().filter(|(_, stage)| stage.job.stage.traits().gives_image);
    let found = givers().find(|(_, stage)| stage.job.name.as_str() == name);
    found.map(|(position, _)| position).ok_or_else(|| {
        let error = Error::bad_input(format!(
            "`image` must name a stage that pins or builds an image, and {name} is none"
        ))
        .hint(format!("add a stage with kind = \"image\" and ref = {name:?}, and name that stage"));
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
    source: &Source<'_>,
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
        error.hint("a stage cannot read what it, or a stage after it, writes"),
    )
}
