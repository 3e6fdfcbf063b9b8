//! Tells the user what a trace found, and what is not recorded.

use ledger_schema::{StagePath, body::Borrowed};

use super::uses::{TracedFiles, TracedUses, UsesByPath};
use crate::{
    base::{notice, text},
    stage::outside,
};

/// Gives all notices about a trace. `blind_spots` are what the tracer could not see.
pub fn tell(uses: &TracedUses<'_>, files: &TracedFiles, blind_spots: &[String]) {
    let spec = uses.spec;
    if let Some(read) = listed(&files.read) {
        // A user who declares nothing has left it to the trace, and so has missed nothing.
        if spec.inputs.is_empty() && spec.outputs.is_empty() {
            notice::note(format_args!("it read {read}"));
        } else {
            notice::warn(format_args!(
                "it read {read}, which it does not declare; that is recorded as input all the same"
            ));
        }
    }
    match listed(&files.written) {
        Some(written) if spec.outputs.is_empty() => notice::note(format_args!("it wrote {written}")),
        Some(written) => {
            notice::warn(format_args!(
                "it wrote {written}, which it does not declare as output, and so is not recorded"
            ));
        }
        None if spec.outputs.is_empty() => {
            notice::warn("it wrote no file in the project, so a replay has nothing to compare");
        }
        None => {}
    }

    warn_of_private_reads(uses);
    for what in blind_spots {
        notice::warn(format_args!("the trace cannot see {what}"));
    }
    if let Some(looked_at) = listed(&files.looked_at) {
        notice::note(format_args!(
            "it looked at {looked_at} but did not read there; if that matters, declare it as an input"
        ));
    }
}

fn warn_of_private_reads(uses: &TracedUses<'_>) {
    let (of_git, private): (Vec<_>, Vec<_>) = undeclared_reads(&uses.private, uses)
        .into_iter()
        .partition(|path| path.as_str().starts_with(".git/"));
    if !of_git.is_empty() {
        notice::warn(
            "it read .git, which is not recorded; if it needs the commit, pass that in a declared variable",
        );
    }
    if let Some(private) = listed(&private) {
        notice::warn(format_args!(
            "it read {private}, which may hold secrets, and so is not recorded; if it is data, declare it as an input"
        ));
    }
}

/// Warns of what a replay would borrow. `mask` takes secrets out of a text.
pub fn warn_of_outside_uses(things: &[Borrowed], mask: impl Fn(&str) -> String) {
    if things.is_empty() {
        return;
    }
    notice::warn(mask(&format!(
        "it used {} outside the project, which is not recorded",
        outside::describe(things)
    )));
    for line in outside::declarations(things) {
        notice::note(mask(&line));
    }
}

/// Returns the files among `paths` that the command read, and that no declared input holds.
fn undeclared_reads(paths: &UsesByPath<'_>, uses: &TracedUses<'_>) -> Vec<StagePath> {
    let workspace = uses.workspace;
    let inputs: Vec<_> = uses.spec.inputs.iter().map(|input| workspace.absolute(input)).collect();
    let mut reads = Vec::new();
    for (path, used) in paths {
        if used.read
            && !used.was_folder
            && !inputs.iter().any(|input| input.contains(&workspace.absolute(path)))
        {
            reads.push(path.clone());
        }
    }
    reads
}

/// Lists some of the paths, or returns `None` if there are none.
fn listed(paths: &[StagePath]) -> Option<String> {
    if paths.is_empty() { None } else { Some(text::some_of(paths, 10)) }
}
