//! Finds the bytes of a recorded file outside the store: among what was set aside, or in the project.
//!
//! A stage with `store = false` has no other copies, and `gc` may have dropped those of any other stage.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use ledger_schema::ObjectRef;

use super::{destination::RestoreDestination, wanted::WantedFile};
use crate::{
    base::os::files,
    store::objects::{Scanner, Selection},
};

#[derive(Default)]
pub struct SpareCopies {
    /// Where the content of single files is.
    pub files: HashMap<ObjectRef, PathBuf>,
    /// An entry of the project's shelf that is just what is wanted, and so can be moved back as it is.
    pub whole: Option<PathBuf>,
}

impl SpareCopies {
    /// Hashes all that once stood at the file's path in the project, and what stands there now.
    pub fn search(file: &WantedFile<'_>, selection: &Selection, destination: &RestoreDestination) -> Self {
        let home = destination.live.locate(file.path());
        let mut spares = Self::default();
        spares.add(file, selection, &home);
        for entry in destination.live.shelf().entries() {
            let candidate = match &entry.origin {
                Some(origin) => candidate_in(&entry.kept_at, origin, &home),
                // An earlier release noted no origins, but kept the name in front of the time.
                None => is_named_after(&entry.kept_at, &home).then(|| entry.kept_at.clone()),
            };
            let Some(candidate) = candidate else { continue };
            let is_exact = spares.add(file, selection, &candidate);
            if is_exact && candidate == entry.kept_at && !candidate.is_symlink() {
                spares.whole = Some(candidate);
                break;
            }
        }
        spares
    }

    /// Notes the files at `place`, and says whether they are just the wanted ones. What cannot be read has none.
    fn add(&mut self, file: &WantedFile<'_>, selection: &Selection, place: &Path) -> bool {
        let Ok(Some(scan)) = Scanner::new(selection).scan(file.path(), place) else { return false };
        self.files.extend(scan.files(place));
        scan.artifact.is_same_as(file.artifact)
    }
}

/// Returns the part of what came from `origin`, and is now at `kept_at`, that stood at or in `home`.
fn candidate_in(kept_at: &Path, origin: &Path, home: &Path) -> Option<PathBuf> {
    for name in [files::real_place(home), files::behind_link(home)] {
        if origin.starts_with(&name) {
            return Some(kept_at.to_owned());
        }
        if let Ok(inside) = name.strip_prefix(origin) {
            return Some(kept_at.join(inside));
        }
    }
    None
}

fn is_named_after(kept_at: &Path, home: &Path) -> bool {
    let start = format!("{}.", home.file_name().unwrap_or_default().display());
    kept_at.file_name().unwrap_or_default().to_string_lossy().starts_with(&start)
}
