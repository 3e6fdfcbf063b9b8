//! Packs one object.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::File,
    io::{self, Read as _, Seek as _},
    path::Path,
};

use fastcdc::v2020::StreamCDC;
use ledger_schema::{Digest, ObjectRef};
use rayon::prelude::*;

use super::{
    PIECES_AT_ONCE, PackRecipe, RecipePiece, VERSION,
    cuts::{self, TensorCut},
    piece::{LONGEST_PIECE_BYTES, MOST_BASES},
    write_checked,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::{files, files::Durability, signals},
    },
    store::objects::{Objects, batch::sync_all},
};

/// A file that has no tensors is cut where its content says, so that an insertion changes only the piece around it.
const SHORTEST_CHUNK_BYTES: usize = 128 << 10;
const USUAL_CHUNK_BYTES: usize = 512 << 10;

/// A piece that has been read from the plain file.
struct PlainPiece {
    bytes: Vec<u8>,
    slot: Option<u32>,
}

type PlainPieces = Box<dyn Iterator<Item = io::Result<PlainPiece>>>;

impl Objects {
    /// Waits until no other process is packing, and keeps it so while the result is open.
    pub fn lock_for_packing(&self) -> Result<File> {
        files::create_folder(&self.scratch)?;
        let path = self.scratch.join("packing");
        let file = File::options().append(true).create(true).open(&path).doing("open", &path)?;
        file.lock().doing("take the lock", &path)?;
        Ok(file)
    }

    /// Says whether the plain file of an object holds tensors.
    pub fn has_tensors(&self, object: &ObjectRef) -> bool {
        let file = files::open_regular(&self.path(&object.digest));
        file.is_ok_and(|file| cuts::of_tensors(&file, object.size).is_some())
    }

    /// Replaces the plain file of an object by pieces. Its tensors are stored against those of `earlier`, if that
    /// object is packed. The caller holds the lock for packing, and shares the store's.
    pub fn pack(&self, object: &ObjectRef, earlier: Option<&Digest>) -> Result<()> {
        let path = self.path(&object.digest);
        let mut bases = HashMap::new();
        // A damaged recipe is for `verify` to report. Here it merely offers no bases.
        if let Some(Ok(Some(recipe))) = earlier.map(|digest| self.recipe(digest)) {
            for piece in recipe.pieces {
                bases.extend(piece.slot.map(|slot| ((slot, piece.size), piece.sha256)));
            }
        }

        let mut plain_pieces = cut(&path, object.size).doing("read", &path)?;
        let mut listed = Vec::new();
        let mut stored = HashSet::new();
        loop {
            signals::check()?;
            let group: io::Result<Vec<_>> = plain_pieces.by_ref().take(PIECES_AT_ONCE).collect();
            let group = group.doing("read", &path)?;
            if group.is_empty() {
                break;
            }
            let digests: Vec<Digest> = group.par_iter().map(|piece| Digest::of(&piece.bytes)).collect();
            let mut new = Vec::new();
            for (piece, sha256) in group.iter().zip(digests) {
                let size = piece.bytes.len() as u32;
                listed.push(RecipePiece { sha256, size, slot: piece.slot });
                if stored.insert(sha256) {
                    new.push((sha256, &piece.bytes, piece.slot.and_then(|slot| bases.get(&(slot, size)))));
                }
            }
            new.into_par_iter()
                .try_for_each(|(digest, bytes, base)| self.store_piece(&digest, bytes, base))?;
        }

        self.sync_pieces(&stored)?;
        write_checked(self.unpacked_by(listed.clone(), object.digest), object, io::sink(), &path)?;
        self.write_recipe(&object.digest, &PackRecipe { version: VERSION, pieces: listed })?;
        self.remove_plain_file(&path)
    }

    /// Stores a piece, unless the store has a sound copy of it.
    fn store_piece(&self, digest: &Digest, bytes: &[u8], base: Option<&Digest>) -> Result<()> {
        let pieces = self.pieces();
        let size = bytes.len() as u32;
        if pieces.path(digest).exists() {
            if pieces.read(digest, size)?.as_deref() == Some(bytes) {
                return Ok(());
            }
            // Others may be stored against the damaged piece, so it gets no base, which could lengthen their chains.
            return pieces.write(digest, bytes, None, Durability::Synced);
        }
        let mut sound_base = None;
        if let Some(base) = base
            && pieces.bases_of(base)?.len() < MOST_BASES
        {
            sound_base = pieces.read_sound(base, size)?.map(|bytes| (*base, bytes));
        }
        pieces.write(digest, bytes, sound_base, Durability::Cached)
    }

    /// Makes pieces durable. That includes those which the store had, since a killed `pack` may have left them.
    fn sync_pieces(&self, digests: &HashSet<Digest>) -> Result<()> {
        let pieces = self.pieces();
        let paths: Vec<_> = digests.iter().map(|digest| pieces.path(digest)).collect();
        let mut folders: BTreeSet<_> = paths.iter().map(|path| files::parent(path).to_owned()).collect();
        folders.insert(files::parent(&pieces.folder).to_owned());
        folders.insert(pieces.folder);
        sync_all(paths.iter().chain(&folders).collect())
    }

    fn write_recipe(&self, digest: &Digest, recipe: &PackRecipe) -> Result<()> {
        let path = self.recipe_path(digest);
        files::create_folder(files::parent(&path))?;
        files::replace(
            &path,
            &serde_json::to_vec(recipe).expect("a recipe is plain JSON"),
            Durability::Synced,
        )?;
        let folder = self.recipes_folder();
        files::sync(&folder)?;
        files::sync(files::parent(&folder))
    }
}

fn cut(path: &Path, size: u64) -> io::Result<PlainPieces> {
    let mut file = files::open_regular(path)?;
    let cuts = cuts::of_tensors(&file, size);
    file.rewind()?;
    let Some(cuts) = cuts else {
        let chunks =
            StreamCDC::new(file, SHORTEST_CHUNK_BYTES, USUAL_CHUNK_BYTES, LONGEST_PIECE_BYTES as usize);
        return Ok(Box::new(chunks.map(|chunk| Ok(PlainPiece { bytes: chunk?.data, slot: None }))));
    };
    Ok(Box::new(cuts.into_iter().map(move |TensorCut { size, slot }| {
        let mut bytes = vec![0; size as usize];
        file.read_exact(&mut bytes)?;
        Ok(PlainPiece { bytes, slot: Some(slot) })
    })))
}
