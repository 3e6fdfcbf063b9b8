//! Works out which subjects a stage reserves, and which reservations of others stand in its way.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use ledger_schema::{StageName, StagePath};

// These say what a stage does with a place.
const READING: &str = "reading";
const WRITING: &str = "writing";
const WRITING_FROM_PIPE: &str = "writing, from a pipe,";

/// What a stage needs to have to itself.
pub struct StageUse<'a> {
    pub name: &'a StageName,
    pub outputs: Vec<&'a StagePath>,
    /// The places that it writes, by all their names.
    pub written: Vec<PathBuf>,
    /// The places that it reads. Others may read them too.
    pub read: Vec<PathBuf>,
    /// Another stage may be writing into its stdin, and cannot end unless this one runs. So it takes turns only with
    /// those that write the same places.
    pub is_fed_by_pipe: bool,
}

/// The subjects by which stages tell each other what they use. A lock is on one subject and knows nothing of
/// folders, so a stage marks each of its places, and each folder above those.
#[derive(Default)]
pub struct Marks {
    pub own: BTreeSet<Vec<u8>>,
    /// The marks of others that stand in the way, each with words for what its holder does.
    pub conflicts: BTreeMap<Vec<u8>, String>,
}

impl Marks {
    pub fn of(usage: &StageUse<'_>) -> Self {
        let mut marks = Self::default();
        let name = format!("/stage {}", usage.name).into_bytes();
        marks.own.insert(name.clone());
        marks.conflicts.insert(name, format!("has the name {}", usage.name));
        for place in &usage.written {
            marks.avoid(WRITING, place);
            marks.avoid(WRITING_FROM_PIPE, place);
            if usage.is_fed_by_pipe {
                marks.announce(WRITING_FROM_PIPE, place);
            } else {
                marks.announce(WRITING, place);
                marks.avoid(READING, place);
            }
        }
        if !usage.is_fed_by_pipe {
            for place in &usage.read {
                marks.announce(READING, place);
                marks.avoid(WRITING, place);
            }
        }
        marks
    }

    fn announce(&mut self, doing: &str, place: &Path) {
        self.own.insert(place_subject(doing, "at", place));
        for folder in place.ancestors().skip(1) {
            self.own.insert(place_subject(doing, "in", folder));
        }
    }

    fn avoid(&mut self, doing: &str, place: &Path) {
        self.conflicts
            .insert(place_subject(doing, "in", place), format!("is {doing} in {}", place.display()));
        for above in place.ancestors() {
            self.conflicts
                .insert(place_subject(doing, "at", above), format!("is {doing} {}", above.display()));
        }
    }
}

fn place_subject(doing: &str, relation: &str, place: &Path) -> Vec<u8> {
    [format!("/{doing} {relation} ").as_bytes(), place.as_os_str().as_encoded_bytes()].concat()
}
