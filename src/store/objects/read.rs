//! Reading objects. Each function here hashes an object again before it gives out its bytes.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Seek as _},
    path::{Path, PathBuf},
};

use ledger_schema::{
    Artifact, Digest, ObjectRef, ObjectType,
    manifest::{self, Manifest, ManifestError},
};
use rayon::prelude::*;

use super::{ObjectError, Objects, SHORTEST_PACKED_BYTES, Scan, file_object, unpack::unpack};
use crate::base::{
    error::{Doing as _, ErrorKind, Result},
    hashing::{copy_checked, hash_file},
    os::files,
};

impl Objects {
    /// Hashes an object, and opens it if it is sound. A packed one is unpacked into a temporary file.
    pub fn open(&self, object: &ObjectRef) -> Result<File> {
        let open_plain = |path: &Path| {
            if !is_sound(path, object)? {
                return Ok(None);
            }
            Ok(Some(File::open(path).doing("read", path)?))
        };
        self.read_checked(object, open_plain, || {
            let folder = std::env::temp_dir();
            let mut file = tempfile::tempfile_in(&folder).doing("write in", &folder)?;
            self.unpack_to(object, &file, &folder)?;
            file.rewind().doing("read", &folder)?;
            Ok(file)
        })
    }

    /// Hashes an object, and returns the path of a file with its bytes. The file lasts as long as this value and its
    /// clones. That of a packed object is temporary.
    pub fn checked_file(&self, object: &ObjectRef) -> Result<PathBuf> {
        if object.size >= SHORTEST_PACKED_BYTES {
            self.keep_plain_files();
        }
        self.read_checked(
            object,
            |path| Ok(is_sound(path, object)?.then(|| path.to_owned())),
            || {
                let place = self.unpacked_place(&object.digest)?;
                if !place.exists() {
                    let draft = files::draft_of(&place)?;
                    self.unpack_to(object, draft.as_file(), &place)?;
                    draft.persist(&place).doing("write", &place)?;
                }
                Ok(place)
            },
        )
    }

    /// The ledger may be someone else's, so nothing is unpacked into its folder.
    fn unpacked_place(&self, digest: &Digest) -> Result<PathBuf> {
        let mut folder = self.unpacked_folder.lock().unwrap();
        if folder.is_none() {
            *folder = Some(files::temporary_in(&std::env::temp_dir())?);
        }
        Ok(folder.as_ref().expect("it was made").path().join(digest.to_string()))
    }

    /// Hashes one object again.
    fn rehash(&self, object: &ObjectRef) -> Result<()> {
        self.read_checked(
            object,
            |path| Ok(is_sound(path, object)?.then_some(())),
            || self.unpack_to(object, io::sink(), &self.folder),
        )
    }

    /// Reads a whole object into memory.
    pub fn read(&self, object: &ObjectRef) -> Result<Vec<u8>> {
        let read_all =
            |file, path: &Path| files::read_up_to(file, files::LONGEST_DATA_BYTES).doing("read", path);
        let read_plain = |path: &Path| {
            let bytes = read_all(File::open(path).doing("read", path)?, path)?;
            if Digest::of(&bytes) != object.digest {
                return Ok(None);
            }
            Ok(Some(bytes))
        };
        self.read_checked(object, read_plain, || {
            read_all(self.open(object)?, &self.recipe_path(&object.digest))
        })
    }

    /// Copies one object to a new file. For a folder, that is its manifest and not its files.
    pub fn copy_out(&self, object: &ObjectRef, to: &Path) -> Result<()> {
        let object = ObjectRef { r#type: ObjectType::File, ..*object };
        let copy_plain = |path: &Path| {
            if !copy_checked(path, to, &object)? {
                files::remove(to);
                return Ok(None);
            }
            Ok(Some(()))
        };
        self.read_checked(&object, copy_plain, || {
            let file = File::create_new(to).doing("write", to)?;
            self.unpack_to(&object, file, to).inspect_err(|_| files::remove(to))
        })
    }

    /// Reads the list of what a folder holds.
    pub fn manifest(&self, object: &ObjectRef) -> Result<Manifest> {
        match manifest::decode(&self.read(object)?) {
            Ok(manifest) => Ok(manifest),
            Err(source @ ManifestError::Newer(_)) => Err(ObjectError::NewerManifest { source }.into()),
            Err(source) => Err(ObjectError::BadManifest { digest: object.digest, source }.into()),
        }
    }

    /// Returns each file of a folder, and then the object itself.
    pub fn parts(&self, object: &ObjectRef) -> Result<Vec<ObjectRef>> {
        let mut parts = Vec::new();
        if object.r#type == ObjectType::Tree {
            parts.extend(self.manifest(object)?.values().filter_map(file_object));
        }
        parts.push(*object);
        Ok(parts)
    }

    /// Hashes an object again and, if it is a folder, each of its files.
    pub fn check(&self, object: &ObjectRef) -> Result<()> {
        self.parts(object)?.par_iter().try_for_each(|part| self.rehash(part))
    }

    /// Says whether the store has all of an object, so that another copy may be deleted. Each file on this host is
    /// hashed again. Those that only a bucket or a server has are not fetched.
    pub fn has_sound_copy(&self, object: &ObjectRef) -> bool {
        let Ok(parts) = self.parts(object) else { return false };
        parts.par_iter().all(|part| self.has(part) && self.is_sound_if_here(part))
    }

    /// Hashes one object again, unless only a bucket or a server has it.
    pub(super) fn is_sound_if_here(&self, object: &ObjectRef) -> bool {
        let is_here = self.path(&object.digest).exists() || self.is_packed(object);
        !is_here || self.rehash(object).is_ok()
    }

    /// Hashes an object again where it lives. If that is a bucket, a sound copy in the cache does not count.
    pub fn audit(&self, object: &ObjectRef) -> Result<()> {
        let Some(home) = self.home() else { return self.rehash(object) };
        if !home.fetch(object, io::sink())? {
            return Err(self.absence(object.digest).into());
        }
        Ok(())
    }

    /// Returns what a recorded artifact holds, as a scan of it would have.
    pub fn describe(&self, artifact: &Artifact) -> Result<Scan> {
        let mut scan = Scan { artifact: artifact.clone(), manifest: None, stamps: None };
        if artifact.r#type == ObjectType::Tree {
            scan.manifest = Some(self.manifest(&artifact.object())?);
        }
        Ok(scan)
    }

    /// Makes a recorded file or folder at `to`, where nothing is yet.
    pub fn check_out(&self, artifact: &Artifact, to: &Path) -> Result<()> {
        unpack(&self.describe(artifact)?, to, |object, _name, to| self.copy_out(object, to))
    }

    /// Makes what `scan` describes at `to`. A file that `spares` has a place for is copied from there, and not from
    /// the store.
    pub fn check_out_with(&self, scan: &Scan, spares: &HashMap<ObjectRef, PathBuf>, to: &Path) -> Result<()> {
        unpack(scan, to, |object, _name, to| match spares.get(object) {
            Some(spare) if copy_checked(spare, to, object)? => Ok(()),
            Some(spare) => Err(ObjectError::ChangedSinceHashed { path: spare.clone() }.into()),
            None => self.copy_out(object, to),
        })
    }

    /// Reads an object in the way that suits its form.
    fn read_checked<T>(
        &self,
        object: &ObjectRef,
        read_plain: impl Fn(&Path) -> Result<Option<T>>,
        read_packed: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let packed = match self.read_plain(object, &read_plain) {
            // This also holds if `pack` has taken the plain file away in between.
            Err(_) if self.is_packed(object) => read_packed(),
            result => return result,
        };
        // Damaged pieces that are only a cached copy are given up, so that the object is fetched again.
        let is_damaged = packed.as_ref().is_err_and(|error| error.kind() == ErrorKind::Damaged);
        if is_damaged && self.is_backed(object) && fs::remove_file(self.recipe_path(&object.digest)).is_ok() {
            return self.read_plain(object, read_plain);
        }
        packed
    }

    /// Gives `read` the path of an object's file. `read` must check the digest, and return `None` if it is wrong.
    fn read_plain<T>(&self, object: &ObjectRef, read: impl Fn(&Path) -> Result<Option<T>>) -> Result<T> {
        let path = self.path(&object.digest);
        let attempt = || match self.look_up(object)? {
            Some(found) if found.is_file() && found.len() == object.size => read(&path),
            Some(_) => Ok(None),
            // To explain an absence takes a search of the journal, and a packed object needs no explanation.
            None if self.is_packed(object) => Err(ObjectError::Missing { digest: object.digest }.into()),
            None => Err(self.absence(object.digest).into()),
        };
        if let Some(sound) = attempt()? {
            return Ok(sound);
        }
        // A damaged file that is only a cached copy is removed, so that the second attempt fetches it again.
        if self.is_backed(object)
            && fs::remove_file(&path).is_ok()
            && let Some(sound) = attempt()?
        {
            return Ok(sound);
        }
        Err(ObjectError::Damaged { digest: object.digest }.into())
    }

    /// Explains why the store lacks an object.
    pub fn absence(&self, digest: Digest) -> ObjectError {
        match (self.obituaries)(&digest) {
            Some(obituary) => ObjectError::Dropped { digest, obituary },
            None => ObjectError::Missing { digest },
        }
    }
}

fn is_sound(path: &Path, object: &ObjectRef) -> Result<bool> {
    Ok(hash_file(path)?.digest == object.digest)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn store_content(folder: &Path) -> ObjectRef {
        Objects::of(folder).store_all([&b"content"[..]]).unwrap();
        ObjectRef::of(ObjectType::File, b"content")
    }

    fn damage(objects: &Objects, object: &ObjectRef) {
        let path = objects.path(&object.digest);
        fs::remove_file(&path).unwrap();
        fs::write(&path, b"CONTENT").unwrap();
    }

    #[test]
    fn a_damaged_object_is_neither_read_nor_left_at_the_destination() {
        let folder = tempfile::tempdir().unwrap();
        let object = store_content(folder.path());
        let objects = Objects::of(folder.path());
        damage(&objects, &object);

        let copy = folder.path().join("copy");
        for error in [objects.read(&object).unwrap_err(), objects.copy_out(&object, &copy).unwrap_err()] {
            assert!(matches!(error.fact(), Some(ObjectError::Damaged { .. })), "{error}");
        }
        assert!(!copy.exists());
    }

    #[test]
    fn a_damaged_copy_in_a_cache_is_fetched_again() {
        let folder = tempfile::tempdir().unwrap();
        let object = store_content(folder.path());
        let cache = Objects::of(&folder.path().join("cache")).on_top_of(Objects::of(folder.path()));
        cache.read(&object).unwrap();
        damage(&cache, &object);
        assert_eq!(cache.read(&object).unwrap(), b"content");
    }

    #[test]
    fn an_object_that_gc_dropped_is_told_from_one_that_is_lost() {
        let folder = tempfile::tempdir().unwrap();
        let object = ObjectRef::of(ObjectType::File, b"content");
        let objects = Objects::of(folder.path());
        assert!(matches!(objects.read(&object).unwrap_err().fact(), Some(ObjectError::Missing { .. })));

        let objects = objects.with_obituaries(Arc::new(|_| Some("was dropped".to_owned())));
        assert!(matches!(objects.read(&object).unwrap_err().fact(), Some(ObjectError::Dropped { .. })));
    }
}
