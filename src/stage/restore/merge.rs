//! Restores an input folder entry by entry.
//!
//! Such a folder is the user's own, and holds much that is no part of the record: excluded files, a virtualenv, the
//! stage's outputs, even the ledger. So it cannot be replaced as a whole, as an output folder is.

use std::path::{Path, PathBuf};

use ledger_schema::{
    StagePath,
    manifest::{Manifest, Node},
};

use super::{
    Restored,
    destination::is_off_limits,
    placing::Restorer,
    wanted::{self, WantedFile},
};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::files::{self, OWN_PREFIX, os_path},
        text,
    },
    store::objects::Scan,
};

/// Makes the folder at `place` hold what the run read. `present` is what it holds now.
pub fn into_folder(
    restorer: &Restorer<'_>,
    folder: &WantedFile<'_>,
    place: &Path,
    present: Option<&Scan>,
) -> Result<Restored> {
    let mut recorded = restorer.objects.describe(folder.artifact)?;
    let mut manifest = recorded.manifest.take().unwrap_or_default();
    let nothing = Manifest::new();
    let present = match present {
        Some(Scan { manifest: Some(present), .. }) if is_real_folder(place) => present,
        _ => &nothing,
    };
    let added = added_entries(restorer, folder, &manifest, present);

    if manifest.iter().any(|(name, node)| is_off_limits(os_path(name)) && present.get(name) != Some(node)) {
        notice::note(format_args!("git's own files in {} are not restored", folder.path()));
    }
    let path_of = |name: &Path| Path::new(folder.path().as_str()).join(name);
    manifest.retain(|name, node| {
        // Every folder stays in the list, since the files in it need it.
        let is_needed = *node == Node::Folder || present.get(name) != Some(node);
        is_needed
            && !is_off_limits(os_path(name))
            && !restorer.is_restored_apart(folder, &path_of(os_path(name)))
    });
    let lacking = entries_to_place(&manifest, place);
    if lacking.is_empty() && added.is_empty() && is_real_folder(place) {
        return Ok(Restored::Already);
    }

    // The copies are made first, so that a missing or damaged object leaves the user's files where they are.
    let beside = if is_real_folder(place) { place.join(OWN_PREFIX) } else { place.to_owned() };
    let staging = restorer.staging_for(&beside)?;
    let copy = staging.path().join("copy");
    recorded.manifest = Some(manifest);
    restorer.copy(folder, &recorded, &restorer.spares_for(folder)?, &copy)?;
    if !is_real_folder(place) {
        let set_aside = restorer.vacate(place)?;
        files::move_to(&copy, place).doing("write", place)?;
        return Ok(Restored::Placed { set_aside });
    }

    let mut in_the_way = added;
    in_the_way.extend(lacking.iter().filter(|name| files::occupied(&place.join(name))).cloned());
    let in_the_way = outermost(in_the_way);
    let mut set_aside = None;
    if !in_the_way.is_empty() {
        set_aside = Some(restorer.destination.shelf().take_parts(place, &in_the_way)?);
    }
    for name in &lacking {
        files::move_to(&copy.join(name), &place.join(name)).doing("write", place.join(name))?;
    }
    Ok(Restored::Placed { set_aside })
}

/// Returns the entries that must be put into the folder at `place`, without what lies inside those. All folders
/// above them are real ones, so no write goes through a link.
fn entries_to_place(manifest: &Manifest, place: &Path) -> Vec<PathBuf> {
    let mut names = Vec::new();
    for (name, node) in manifest {
        if *node != Node::Folder || !is_real_folder(&place.join(os_path(name))) {
            names.push(os_path(name).to_owned());
        }
    }
    outermost(names)
}

/// Returns the entries that the run did not read, and that must go for the folder to be as it was.
fn added_entries(
    restorer: &Restorer<'_>,
    folder: &WantedFile<'_>,
    recorded: &Manifest,
    present: &Manifest,
) -> Vec<PathBuf> {
    let mut inner_paths = Vec::new();
    for other in wanted::files_of(restorer.runs) {
        let is_wanted = restorer.wanted_paths.contains(other.plain_path());
        if is_wanted || other.role == wanted::FileRole::Output {
            inner_paths.extend(folder.path().path_to(other.path()).map(PathBuf::from));
        }
    }
    // What a stage has written into the folder since is that stage's, and stays.
    let belongs_to_another =
        |name: &Path| inner_paths.iter().any(|inner| inner.starts_with(name) || name.starts_with(inner));
    let names = present.keys().filter(|name| !recorded.contains_key(name)).map(os_path);
    let added = names.filter(|name| !is_off_limits(name) && !belongs_to_another(name));
    let added = outermost(added.map(Path::to_owned).collect());

    // The project's own folder has all that the user has begun since, of which little concerns this stage.
    if *folder.path() == StagePath::project() && !added.is_empty() {
        let names: Vec<_> = added.iter().map(|name| name.display()).collect();
        notice::warn(format_args!("the run did not have these, and they stay: {}", text::some_of(&names, 5)));
        return Vec::new();
    }
    added
}

/// Drops each path that lies in another of the list.
fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    // Paths sort by their parts, so all that lies in a folder directly follows it.
    paths.sort();
    paths.dedup_by(|path, earlier| path.starts_with(earlier));
    paths
}

fn is_real_folder(place: &Path) -> bool {
    place.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_dropped_only_for_a_folder_that_holds_it() {
        let paths = ["a/b", "a-b", "a", "a/c/d", "ab/c"].map(PathBuf::from);
        assert_eq!(outermost(paths.into()), ["a", "a-b", "ab/c"].map(PathBuf::from));
    }
}
