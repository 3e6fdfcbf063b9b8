//! Lists the packed objects, and removes the pieces that none of them needs.

use std::{
    collections::{HashMap, HashSet},
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use ledger_schema::Digest;
use rayon::prelude::*;

use crate::{
    base::{
        error::Result,
        os::{files, files::Durability},
    },
    store::objects::{ObjectError, Objects, holds::ABANDONED_AFTER, list_named_files, walk_named_files},
};

impl Objects {
    /// Returns the digest and length of every object that has a recipe. One whose recipe is damaged has the length 0.
    pub fn list_packed(&self) -> Result<Vec<(Digest, u64)>> {
        let mut objects = Vec::new();
        for (digest, _) in list_named_files(&self.recipes_folder())? {
            match self.recipe(&digest) {
                Ok(recipe) => objects.extend(recipe.map(|recipe| (digest, recipe.size()))),
                Err(error) if matches!(error.fact(), Some(ObjectError::Damaged { .. })) => {
                    objects.push((digest, 0))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(objects)
    }

    /// Returns how much the recipes and the pieces take on disk.
    pub fn packed_bytes(&self) -> Result<u64> {
        let mut files = list_named_files(&self.recipes_folder())?;
        files.extend(list_named_files(&self.pieces().folder)?);
        Ok(files.iter().map(|(_, bytes)| bytes).sum())
    }

    /// Returns the files of the pieces of those objects that have a sound recipe.
    pub(in crate::store::objects) fn piece_files_of(&self, digests: &[Digest]) -> HashSet<PathBuf> {
        let pieces = self.pieces();
        let recipes = digests.iter().filter_map(|digest| self.recipe(digest).ok().flatten());
        recipes.flat_map(|recipe| recipe.pieces).map(|piece| pieces.path(&piece.sha256)).collect()
    }

    /// Removes those of the `freed` pieces that no recipe lists. A piece that is stored against an unlisted one is
    /// first stored alone. The caller has the store to itself.
    ///
    /// Any other unlisted piece goes only when it is old, since its recipe may be on its way back from a backup.
    pub(in crate::store::objects) fn remove_unlisted_pieces(&self, freed: &HashSet<PathBuf>) -> Result<()> {
        let pieces = self.pieces();
        let mut listed = HashMap::new();
        for (digest, _) in list_named_files(&self.recipes_folder())? {
            match self.recipe(&digest) {
                Ok(recipe) => {
                    listed.extend(
                        recipe
                            .into_iter()
                            .flat_map(|recipe| recipe.pieces)
                            .map(|piece| (piece.sha256, piece.size)),
                    );
                }
                // A repair has put the plain file back, so the damaged recipe stands for nothing.
                Err(_) if self.path(&digest).exists() => {}
                Err(error) => return Err(error.at("no piece of a packed object was removed")),
            }
        }

        let free_from_base = |(digest, &size): (&Digest, &u32)| -> Result<Vec<Digest>> {
            if pieces.base_of(digest)?.is_none_or(|base| listed.contains_key(&base)) {
                return Ok(Vec::new());
            }
            match pieces.read_sound(digest, size)? {
                Some(bytes) => pieces.write(digest, &bytes, None, Durability::Synced).map(|()| Vec::new()),
                // The chain is damaged. All of it stays, since a backup of one piece could still mend it.
                None => pieces.bases_of(digest),
            }
        };
        let still_bases: Vec<Vec<Digest>> = listed.par_iter().map(free_from_base).collect::<Result<_>>()?;
        let needed: HashSet<_> =
            listed.keys().chain(still_bases.iter().flatten()).map(|digest| pieces.path(digest)).collect();

        // The drafts of a killed `pack` go too.
        for entry in walk_named_files(&pieces.folder).into_iter().flatten() {
            if !needed.contains(entry.path()) && (freed.contains(entry.path()) || came_long_ago(entry.path()))
            {
                files::remove(entry.path());
            }
        }
        for entry in walk_named_files(&self.recipes_folder()).into_iter().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(files::OWN_PREFIX.as_bytes()) {
                files::remove(entry.path());
            }
        }
        Ok(())
    }
}

/// This goes by `ctime`, since a file from a backup keeps its `mtime`.
fn came_long_ago(path: &Path) -> bool {
    let Ok(metadata) = path.symlink_metadata() else { return false };
    let changed = UNIX_EPOCH + Duration::from_secs(metadata.ctime().max(0).cast_unsigned());
    changed.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
}
