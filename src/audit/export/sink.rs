//! Where an export is written: to a folder, a zip file or a bucket.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, BufWriter, Write as _},
    path::{Path, PathBuf},
};

use ledger_schema::{ObjectRef, tiles::Tile};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::{CHECKPOINT, Export};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::{files, files::Durability},
    },
    store::{bucket::Bucket, ledger::SignedCheckpoint, objects, objects::Objects},
};

pub trait Sink {
    /// That of the export which is there already.
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>>;

    /// Whether that export's files must be written again.
    fn starts_empty(&self) -> bool {
        false
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Returns how many bytes it wrote.
    fn put_objects(&mut self, store: &Objects, objects: &[ObjectRef]) -> Result<u64>;

    /// Makes all durable, and then publishes the checkpoint. The `filled` tiles no longer need their partial forms.
    fn finish(self: Box<Self>, checkpoint: &str, filled: &[Tile]) -> Result<()>;
}

pub fn open(to: &Path) -> Result<Box<dyn Sink>> {
    if let Some(url) = to.to_str().filter(|place| Bucket::is_named_by(place)) {
        return Ok(Box::new(Bucket::at(url)?));
    }
    if to.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("zip")) {
        files::create_folder(files::parent(to))?;
        return Ok(Box::new(Pack {
            path: to.to_owned(),
            zip: ZipWriter::new(BufWriter::new(files::draft_of(to)?)),
        }));
    }
    let refusal = |what| {
        Error::bad_input(format!("{} {what}", to.display()))
            .old_hint("name a folder of its own, or a file that ends in .zip")
    };
    if to
        .extension()
        .is_some_and(|ending| ["tar", "gz", "tgz", "xz", "zst", "7z"].iter().any(|packed| ending == *packed))
    {
        return Err(refusal("names an archive, and only .zip is packed"));
    }
    if to.to_string_lossy().contains("://") {
        return Err(refusal("is a URL, and only those of s3:// can be written"));
    }
    if to.join(files::OWN_PREFIX).is_dir() {
        return Err(refusal("is a project"));
    }
    // A site may have other files, but they must not be taken for ours.
    let is_taken =
        [CHECKPOINT, "objects"].iter().any(|part| to.join(part).exists()) && !to.join("tile").is_dir();
    if to.is_file() || is_taken {
        return Err(refusal("is there, and is no export"));
    }
    files::create_folder(&to.join("tile"))?;
    let locked = File::open(to).and_then(|folder| folder.lock().map(|()| folder)).doing("lock", to)?;
    Ok(Box::new(Folder { path: to.to_owned(), locked }))
}

fn place_of(object: &ObjectRef) -> String {
    format!("objects/{}", objects::name(&object.digest))
}

fn parse_checkpoint(text: &str, place: impl std::fmt::Display) -> Result<SignedCheckpoint> {
    SignedCheckpoint::parse(text.as_bytes()).map_err(|error| {
        Error::bad_input(format!("{place}/{CHECKPOINT} is not a checkpoint: {error}"))
            .old_hint("export to a new place")
    })
}

struct Folder {
    path: PathBuf,
    locked: File,
}

impl Sink for Folder {
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>> {
        let path = self.path.join(CHECKPOINT);
        path.exists().then(|| parse_checkpoint(&files::read_text(&path)?, self.path.display())).transpose()
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        files::create_folder(files::parent(&self.path.join(name)))?;
        files::replace(&self.path.join(name), bytes, Durability::Cached)
    }

    fn put_objects(&mut self, store: &Objects, objects: &[ObjectRef]) -> Result<u64> {
        let (there, draft) = (Objects::of(&self.path), self.path.join("objects").join(files::OWN_PREFIX));
        let put = |object: &ObjectRef| {
            let place = self.path.join(place_of(object));
            files::create_folder(files::parent(&place))?;
            files::remove(&draft);
            store.copy_out(object, &draft)?;
            fs::rename(&draft, &place).doing("write", &place).map(|()| object.size)
        };
        objects.iter().filter(|object| !there.has(object)).map(put).sum()
    }

    fn finish(self: Box<Self>, checkpoint: &str, filled: &[Tile]) -> Result<()> {
        files::sync_file_system(&self.locked).doing("sync", &self.path)?;
        files::replace(&self.path.join(CHECKPOINT), checkpoint.as_bytes(), Durability::Synced)?;
        filled.iter().for_each(|tile| files::remove(&self.path.join(format!("{tile}.p"))));
        Ok(())
    }
}

struct Pack {
    path: PathBuf,
    zip: ZipWriter<BufWriter<tempfile::NamedTempFile>>,
}

impl Sink for Pack {
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>> {
        let is_there = self.path.metadata().is_ok_and(|file| file.len() > 0);
        let packed = is_there.then(|| Export::open(&self.path.to_string_lossy())?.claim()).transpose();
        packed.map_err(|error| error.into_bad_input().old_hint("name another file, or remove that one"))
    }

    fn starts_empty(&self) -> bool {
        true
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.zip.start_file(name, SimpleFileOptions::default()).doing("write", &self.path)?;
        self.zip.write_all(bytes).doing("write", &self.path)
    }

    fn put_objects(&mut self, store: &Objects, objects: &[ObjectRef]) -> Result<u64> {
        let put = |object: &ObjectRef| {
            // Large ones are mostly weights, which do not shrink.
            let method =
                if object.size > 16 << 20 { CompressionMethod::Stored } else { CompressionMethod::Deflated };
            let options =
                SimpleFileOptions::default().compression_method(method).large_file(object.size >= 1 << 31);
            self.zip.start_file(place_of(object), options).doing("write", &self.path)?;
            io::copy(&mut store.open(object)?, &mut self.zip).doing("write", &self.path)
        };
        objects.iter().map(put).sum()
    }

    fn finish(mut self: Box<Self>, checkpoint: &str, _: &[Tile]) -> Result<()> {
        self.put(CHECKPOINT, checkpoint.as_bytes())?;
        let Self { path, zip } = *self;
        let draft = zip
            .finish()
            .doing("write", &path)?
            .into_inner()
            .map_err(io::Error::from)
            .doing("write", &path)?;
        draft.as_file().sync_all().and_then(|()| Ok(draft.persist(&path).map(drop)?)).doing("write", &path)
    }
}

impl Sink for Bucket {
    fn checkpoint(&self) -> Result<Option<SignedCheckpoint>> {
        // That ledger's `gc` would drop what the export needs.
        if self.length(crate::store::ledger::BUCKET_OWNER)?.is_some() {
            return Err(Error::bad_input(format!("{self} holds the objects of a ledger"))
                .old_hint("name a prefix of its own"));
        }
        self.read_text(CHECKPOINT)?.map(|text| parse_checkpoint(&text, self)).transpose()
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(name, bytes.to_vec())
    }

    fn put_objects(&mut self, store: &Objects, objects: &[ObjectRef]) -> Result<u64> {
        let there: HashSet<_> = self.list("objects", usize::MAX)?.into_iter().collect();
        let new: Vec<_> = objects
            .iter()
            .filter(|object| !there.contains(&(objects::name(&object.digest), object.size)))
            .collect();
        // Those of a few at a time stay in a cache, if the store is one.
        for few in new.chunk_by(|a, b| a.size.max(b.size) < 1 << 20).flat_map(|small| small.chunks(256)) {
            let rehashed = few.iter().map(|object| store.open(object).map(|_| store.path(&object.digest)));
            let paths = rehashed.collect::<Result<Vec<_>>>()?;
            self.upload(few.iter().map(|object| place_of(object)).zip(paths.iter().map(PathBuf::as_path)))?;
        }
        Ok(new.iter().map(|object| object.size).sum())
    }

    fn finish(self: Box<Self>, checkpoint: &str, _: &[Tile]) -> Result<()> {
        self.write(CHECKPOINT, checkpoint.into())
    }
}
