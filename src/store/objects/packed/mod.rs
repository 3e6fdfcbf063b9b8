//! Objects that `pack` has cut into pieces, so that what several have in common is kept once.
//!
//! The folder `packed` has a **recipe** under the name of each such object, which lists its pieces. The folder
//! `pieces` has each **piece** under the SHA-256 of its own plain bytes. `docs/reference/format.md` gives both forms.
//!
//! Invariant: an object's plain file is removed only once its pieces and its recipe are durable, and have been read
//! back to its digest.
//!
//! Invariant: a piece is removed only once no recipe lists it, and no piece is stored against it.

#[cfg(feature = "cli")]
mod cuts;
mod piece;
mod readers;
#[cfg(all(test, feature = "cli"))]
mod tests;
mod tidy;
#[cfg(feature = "cli")]
mod write;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, Hasher, ObjectRef};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use self::piece::Pieces;
use super::{ObjectError, Objects, name};
use crate::base::{
    error::{Doing as _, Result},
    os::{files, signals},
};

/// A shorter object is never packed, so the store need not look for its recipe.
pub const SHORTEST_PACKED_BYTES: u64 = 256 << 10;
const VERSION: u32 = 1;
/// So many pieces are unpacked side by side.
const PIECES_AT_ONCE: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct PackRecipe {
    version: u32,
    pieces: Vec<RecipePiece>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct RecipePiece {
    sha256: Digest,
    size: u32,
    /// For a part of a tensor, this stands for the tensor's name and the part's place in it. The piece with the same
    /// slot in the next checkpoint is stored against this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slot: Option<u32>,
}

impl PackRecipe {
    /// Returns the length of the object.
    pub fn size(&self) -> u64 {
        self.pieces.iter().map(|piece| u64::from(piece.size)).sum()
    }
}

impl Objects {
    pub(super) fn recipes_folder(&self) -> PathBuf {
        self.folder.with_file_name("packed")
    }

    pub(super) fn recipe_path(&self, digest: &Digest) -> PathBuf {
        self.recipes_folder().join(name(digest))
    }

    fn pieces(&self) -> Pieces {
        Pieces { folder: self.folder.with_file_name("pieces") }
    }

    /// Says whether the folder has an object in pieces, and not as a plain file.
    pub fn is_packed(&self, object: &ObjectRef) -> bool {
        // The plain file is looked for first, since it goes only after the recipe has come.
        object.size >= SHORTEST_PACKED_BYTES
            && !self.path(&object.digest).exists()
            && self.recipe_path(&object.digest).exists()
    }

    /// Says whether a recipe has the object's length, and each of its pieces has a file. Those are not read.
    pub(super) fn has_all_pieces(&self, object: &ObjectRef) -> Result<bool> {
        if object.size < SHORTEST_PACKED_BYTES {
            return Ok(false);
        }
        let Some(recipe) = self.recipe(&object.digest)? else { return Ok(false) };
        let pieces = self.pieces();
        for piece in &recipe.pieces {
            let path = pieces.path(&piece.sha256);
            if !path.try_exists().doing("read", &path)? {
                return Ok(false);
            }
        }
        Ok(recipe.size() == object.size)
    }

    pub(super) fn recipe(&self, digest: &Digest) -> Result<Option<PackRecipe>> {
        #[derive(Deserialize)]
        struct RecipeVersion {
            version: u32,
        }
        let path = self.recipe_path(digest);
        let read =
            files::open_regular(&path).and_then(|file| files::read_up_to(file, files::LONGEST_DATA_BYTES));
        let Some(bytes) = files::if_present(read).doing("read", &path)? else { return Ok(None) };
        match serde_json::from_slice::<PackRecipe>(&bytes) {
            Ok(recipe) if recipe.version == VERSION => Ok(Some(recipe)),
            _ if serde_json::from_slice(&bytes).is_ok_and(|RecipeVersion { version }| version > VERSION) => {
                Err(ObjectError::NewerPacking { digest: *digest }.into())
            }
            _ => Err(ObjectError::Damaged { digest: *digest }.into()),
        }
    }

    /// Returns the bytes of a packed object, a piece at a time. They are not held against its digest.
    pub fn unpacked(
        &self,
        object: &ObjectRef,
    ) -> Result<impl Iterator<Item = Result<Vec<u8>>> + Send + use<>> {
        match self.recipe(&object.digest)? {
            Some(recipe) if recipe.size() == object.size => {
                Ok(self.unpacked_by(recipe.pieces, object.digest))
            }
            Some(_) => Err(ObjectError::Damaged { digest: object.digest }.into()),
            None => Err(self.absence(object.digest).into()),
        }
    }

    fn unpacked_by(
        &self,
        listed: Vec<RecipePiece>,
        digest: Digest,
    ) -> impl Iterator<Item = Result<Vec<u8>>> + Send + use<> {
        let pieces = self.pieces();
        let unpack = move |piece: &RecipePiece| -> Result<Vec<u8>> {
            signals::check()?;
            match pieces.read(&piece.sha256, piece.size)? {
                Some(bytes) => Ok(bytes),
                None if pieces.path(&piece.sha256).exists() => Err(ObjectError::Damaged { digest }.into()),
                None => Err(ObjectError::PieceMissing { digest }.into()),
            }
        };
        let groups: Vec<Vec<RecipePiece>> = listed.chunks(PIECES_AT_ONCE).map(<[_]>::to_vec).collect();
        groups.into_iter().flat_map(move |group| group.par_iter().map(&unpack).collect::<Vec<_>>())
    }

    /// Writes a packed object to `to`, which lies at `place`, and fails afterwards if its digest was wrong.
    pub(super) fn unpack_to(&self, object: &ObjectRef, to: impl Write, place: &Path) -> Result<()> {
        write_checked(self.unpacked(object)?, object, to, place)
    }
}

fn write_checked(
    pieces: impl Iterator<Item = Result<Vec<u8>>>,
    object: &ObjectRef,
    mut to: impl Write,
    place: &Path,
) -> Result<()> {
    let mut hasher = Hasher::default();
    for piece in pieces {
        let piece = piece?;
        hasher.update(&piece);
        to.write_all(&piece).doing("write", place)?;
    }
    if hasher.finish() != object.digest {
        return Err(ObjectError::Damaged { digest: object.digest }.into());
    }
    Ok(())
}
