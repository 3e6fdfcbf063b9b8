//! Says when two runs of a stage are the same work, so that the outputs of one may stand for those of the other.
//!
//! The rules hold each signed reuse to these same functions, so a writer and an auditor cannot disagree.

use ledger_schema::{
    Artifact, Digest,
    body::{Contract, ImageResolved, KeptBecause, Output, ReusedRun, Spec, StageFinished, StageStarted},
};
use serde::Serialize;

use crate::history::Success;

/// Whether the outputs of a stage with this spec follow from its spec and inputs alone, and are all of its result.
pub fn suits(spec: &Spec) -> bool {
    spec.kind == "command"
        && !spec.outputs.is_empty()
        && !spec.no_store
        && !spec.outputs.iter().any(|output| output.persist || is_observed(output))
}

fn is_observed(output: &Output) -> bool {
    output.compare == Contract::Observed
        || output.members.iter().any(|member| member.compare == Contract::Observed)
}

/// Returns the digest of all that decides a stage's outputs, or `None` if its runs cannot be reused. A parameter file
/// counts only by the values that the spec takes from it.
pub fn work<'a>(
    spec: &Spec,
    inputs: impl IntoIterator<Item = &'a Artifact>,
    image: Option<&ImageResolved>,
) -> Option<Digest> {
    if !suits(spec) {
        return None;
    }
    let mut whole_inputs = Vec::new();
    for input in inputs {
        // A stage that edits a file in place has changed its own input.
        if crate::freshness::is_rewritten(spec, input) {
            return None;
        }
        if !spec.reads_only_keys_of(&input.path) {
            whole_inputs.push((&input.path, input.object(), input.executable));
        }
    }
    Some(digest_of(&(spec, whole_inputs, image.map(|image| image.id))))
}

/// Returns the [`work`] of a start, unless the stage was given something that its inputs do not show.
pub(crate) fn work_of(started: &StageStarted) -> Option<Digest> {
    let builds_on_old_files = started.started_from.iter().any(|kept| kept.reason != KeptBecause::Unfinished);
    if builds_on_old_files || started.environment.piped_stdin {
        return None;
    }
    work(&started.spec, &started.inputs, started.image.as_ref())
}

/// Returns the digest of all that a reuse must repeat of its origin: the outputs, and what was said about them.
/// Returns `None` if a copy from the store would not be what the run left.
pub(crate) fn result_of(environment: Digest, finished: &StageFinished) -> Option<Digest> {
    if !finished.leftovers.is_empty() || !finished.made_links.is_empty() {
        return None;
    }
    let outputs: Vec<_> =
        finished.outputs.iter().map(|output| (output.object(), output.executable)).collect();
    Some(digest_of(&(environment, outputs, &finished.metrics, &finished.warnings, &finished.exact)))
}

/// These digests are never signed, so they need not be the same in another release.
pub(crate) fn digest_of(value: &impl Serialize) -> Digest {
    Digest::of(serde_json::to_vec(value).expect("a body is plain JSON"))
}

/// Returns the run that did the work of a success: the one that it reuses, or else itself.
pub fn origin(run: &Success) -> ReusedRun {
    match &run.finished.reused {
        Some(origin) => origin.clone(),
        None => ReusedRun::builder().run(run.run).stage(run.name.clone()).build(),
    }
}
