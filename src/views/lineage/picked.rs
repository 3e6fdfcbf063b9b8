//! Picks the runs of an archive that a graph needs, and then draws it.

use std::collections::BTreeSet;

use stagelog_replay::lineage::Step;

use super::{LineageGraph, LineageSubject, walk};
use crate::{
    audit::ancestry::{RunArchive, RunSelection},
    base::error::Result,
};

/// Returns all that the subject was made from.
pub fn ancestry_among(runs: &RunArchive, subject: &LineageSubject) -> Result<LineageGraph> {
    let mut selection = RunSelection::of(runs)?;
    for maker in pick_makers(&mut selection, runs, subject)? {
        selection.add_with_ancestors(maker)?;
    }
    Ok(walk::ancestry(&selection.into_lineage()?, subject))
}

/// Returns every run that read the subject or anything made from it, and all that those wrote and installed.
pub fn reach_among(runs: &RunArchive, subject: &LineageSubject) -> Result<LineageGraph> {
    let mut search = runs.parent_search()?;
    let mut reached = BTreeSet::new();
    for step in runs.steps() {
        let step = step?;
        let mut is_reached = uses(&step, subject, runs);
        if !is_reached && !reached.is_empty() {
            is_reached = !search.of_step(&step.run, step.began)?.writers.is_disjoint(&reached);
        }
        if is_reached {
            reached.insert(step.run.index);
        }
    }

    let mut selection = RunSelection::of(runs)?;
    pick_makers(&mut selection, runs, subject)?;
    for &step in &reached {
        selection.add_with_parents(step)?;
    }
    Ok(walk::reach(&selection.into_lineage()?, subject, &reached))
}

/// Says whether a step read the subject itself, or ran in it.
fn uses(step: &Step, subject: &LineageSubject, runs: &RunArchive) -> bool {
    if step.run.started.image.as_ref().is_some_and(|image| image.id.0 == subject.digest) {
        return true;
    }
    let mut parts = step.run.ingredients().flat_map(|input| runs.parts(input));
    parts.any(|(path, digest)| subject.matches(&path, digest))
}

/// Picks the steps that tell whether the subject is a file, an image or an installed model. Returns those that may
/// have made it.
fn pick_makers(
    selection: &mut RunSelection<'_>,
    runs: &RunArchive,
    subject: &LineageSubject,
) -> Result<Vec<u64>> {
    let mut makers = Vec::from_iter(subject.writer);
    makers.extend(selection.add_origin_of(&subject.path, subject.digest)?);

    let links = runs.links()?;
    if links.is_of_image_or_install(subject.digest)? {
        let mut first_with_image = None;
        let mut last_installer = None;
        for step in runs.steps() {
            let step = step?;
            if subject.is_image_of(&step) {
                first_with_image.get_or_insert(step.run.index);
            }
            if step.installs().any(|(folder, install)| subject.is_in_install(&folder, &install)) {
                last_installer = Some(step.run.index);
            }
        }
        // An image is shown under the name that it first had.
        if let Some(step) = first_with_image {
            selection.add(step)?;
        }
        makers.extend(last_installer);
        makers.extend(links.last_maker_of_image(subject.digest, u64::MAX)?);
    }
    for &maker in &makers {
        selection.add(maker)?;
    }
    Ok(makers)
}
