//! Tells the user where the files are that were set aside.

use std::path::Path;

use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    base::{notice, project::Project},
    store::shelf::ShelfEntry,
};

/// How many entries are listed without `--json`.
const MOST_ENTRIES: usize = 10;

/// A file or folder that was set aside.
#[derive(Serialize, JsonSchema)]
pub struct SetAsideOutput {
    /// Where it is now.
    at: String,
    /// Where it came from. It is null if that was not noted.
    from: Option<String>,
}

impl SetAsideOutput {
    pub fn of(entry: &ShelfEntry) -> Self {
        let spell = |place: &Path| place.display().to_string();
        Self { at: spell(&entry.kept_at), from: entry.origin.as_deref().map(spell) }
    }
}

/// Prints a note for each of the first entries.
pub fn note(entries: &[ShelfEntry], project: &Project) {
    let spell = |place: &Path| place.strip_prefix(project.root()).unwrap_or(place).display().to_string();
    for entry in entries.iter().take(MOST_ENTRIES) {
        let kept_at = spell(&entry.kept_at);
        match &entry.origin {
            Some(origin) => notice::note(format_args!("set aside from {}: {kept_at}", spell(origin))),
            None => notice::note(format_args!("set aside: {kept_at}")),
        }
    }
    if entries.len() > MOST_ENTRIES {
        notice::note(format_args!(
            "{} more were set aside, which --json lists",
            entries.len() - MOST_ENTRIES
        ));
    }
}
