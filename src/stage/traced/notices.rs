//! Tells the user what a trace found, and what is not recorded.

use std::path::Path;

use ledger_schema::StagePath;

use super::uses::{TracedFiles, TracedUses, UsesByPath};
use crate::{
    base::{notice, text},
    host::environment::programs,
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
                "it read {read}, which --in does not declare; that is recorded as input all the same"
            ));
        }
    }
    match listed(&files.written) {
        Some(written) if spec.outputs.is_empty() => notice::note(format_args!("it wrote {written}")),
        Some(written) => {
            notice::warn(format_args!(
                "it wrote {written}, which --out does not declare, and so is not recorded"
            ));
        }
        None if spec.outputs.is_empty() => {
            notice::warn("it wrote no file in the project, so a replay has nothing to compare");
        }
        None => {}
    }

    warn_of_unrecorded_reads(uses);
    for what in blind_spots {
        notice::warn(format_args!("the trace cannot see {what}"));
    }
    if let Some(looked_at) = listed(&files.looked_at) {
        notice::note(format_args!(
            "it looked at {looked_at} but did not read there; if that matters, use --in"
        ));
    }
}

fn warn_of_unrecorded_reads(uses: &TracedUses<'_>) {
    let mut private = undeclared_reads(&uses.private, uses);
    // Many tools ask git for the commit, which is not worth a warning.
    private.retain(|path| !path.as_str().starts_with(".git/"));
    if let Some(private) = listed(&private) {
        notice::warn(format_args!(
            "it read {private}, which may hold secrets, and so is not recorded; if it is data, declare it with --in"
        ));
    }

    let mut outside = undeclared_reads(&uses.outside, uses);
    outside.retain(|path| may_be_data(Path::new(path.as_str()), uses.workspace.root()));
    if let Some(outside) = listed(&outside) {
        notice::warn(format_args!(
            "it read {outside} outside the project, which is not recorded; declare that with --in"
        ));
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

/// Says whether a file outside the project may be data, and not a setting, a cache or part of an environment.
fn may_be_data(file: &Path, project: &Path) -> bool {
    // Settings and caches lie in hidden folders. One that also holds the project says nothing about the file.
    let unshared = project.ancestors().find_map(|above| file.strip_prefix(above).ok()).unwrap_or(file);
    let is_hidden = unshared.iter().any(|part| part.as_encoded_bytes().starts_with(b"."));
    !is_hidden && !programs::is_environment(file)
}

/// Lists some of the paths, or returns `None` if there are none.
fn listed(paths: &[StagePath]) -> Option<String> {
    if paths.is_empty() { None } else { Some(text::some_of(paths, 10)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_folder_marks_settings_unless_it_holds_the_project() {
        let file = Path::new("/home/nobody/.work/table.csv");
        assert!(!may_be_data(file, Path::new("/home/nobody/project")));
        assert!(may_be_data(file, Path::new("/home/nobody/.work/project")));
    }
}
