//! Tells whose a link at an output's path is.
//!
//! A user links an output to another disk, and the stage must write through that link. A command such as `ln -s`
//! makes a link as its output, and must find none. The two look alike, so the earlier runs have to tell.

use std::path::Path;

use ledger_schema::StagePath;
use stagelog_replay::history::Success;

use super::unfinished::UnfinishedRun;
use crate::{base::os::files, stage::Execution};

#[derive(Debug, PartialEq)]
pub enum LinkOwner {
    /// The stage made the link. It is an old output, and what it leads to is not.
    Stage,
    /// The user made it, and what it leads to is the output.
    User,
    /// Nothing shows whose it is, so neither the link nor what it leads to may be moved.
    Unknown,
}

/// Says whose the link at the output `path` is.
pub fn owner(
    path: &StagePath,
    execution: &Execution<'_>,
    last_run: Option<&Success>,
    unfinished: Option<&UnfinishedRun>,
) -> LinkOwner {
    let place = execution.workspace.locate(path);
    if let Some(owner) = unfinished.and_then(|run| owner_by_unfinished_run(&place, run)) {
        return owner;
    }
    if last_run.is_some_and(|run| run.finished.made_links.contains(path)) {
        return LinkOwner::Stage;
    }
    // There is nothing behind a dangling link that could be moved by mistake.
    let Ok(target) = place.canonicalize() else { return LinkOwner::User };
    // No stage may write through a link into its own input.
    if lies_in_an_input(&target, path, execution) {
        return LinkOwner::Stage;
    }
    if files::is_empty_folder(&target) || last_run.is_some_and(|run| made_no_link(run, path)) {
        return LinkOwner::User;
    }
    LinkOwner::Unknown
}

/// Compares the link at `place` with the one that stood there when the unfinished run started.
fn owner_by_unfinished_run(place: &Path, run: &UnfinishedRun) -> Option<LinkOwner> {
    let (at_start, at_end) = run.output(place)?;
    let text = files::link_text(place);
    if at_start.link == text {
        return at_start.was_cleared.then_some(LinkOwner::User);
    }
    // A listing shows whether the run left this link, or the user has made it since.
    let was_left = at_end.is_none_or(|listing| listing.link == text);
    was_left.then_some(LinkOwner::Stage)
}

/// Says whether a run wrote this output as a file or folder, directly or through a link. The first release did not
/// record which links it followed, so a link in one of its runs shows nothing.
fn made_no_link(run: &Success, path: &StagePath) -> bool {
    let was_no_link = run.finished.outputs.iter().any(|output| output.path == *path && output.link.is_none());
    was_no_link || run.finished.followed_links.contains(path)
}

/// Says whether `target` is one of the inputs that are declared apart from the output `path`, or lies in one.
fn lies_in_an_input(target: &Path, path: &StagePath, execution: &Execution<'_>) -> bool {
    let inputs = execution.inputs().iter().map(|input| &input.artifact.path);
    inputs.filter(|input| !path.contains(input)).any(|input| {
        let real_input = execution.workspace.locate(input).canonicalize();
        real_input.is_ok_and(|real_input| target.starts_with(real_input))
    })
}
