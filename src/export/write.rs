//! Writes an export, or brings one up to date.
//!
//! Invariant: a reader never meets a checkpoint whose files are not there. They are synced first, and no file
//! that an earlier checkpoint needs is changed.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, BufWriter, Write as _},
    path::{Path, PathBuf},
};

use ledger_schema::{
    ObjectRef, ObjectType, PrivateKey,
    merkle::{LeafHash, Nodes as _, Tree},
    tiles::{self, Tile},
};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::{CHECKPOINT, Export};
use crate::{
    error::{Doing as _, Error, Result},
    ledger::{Checks, Claim, Inventory, Keyring, Ledger, verify},
    objects::{self, Objects},
    os::files::{self, Durability},
};

/// The lengths that the file of a private key may have.
const PEM_BYTES: std::ops::Range<u64> = 110..200;

/// Which objects go along. Those that hold the bodies of events always do.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Cargo {
    /// Those of each stage's latest success
    Replay,
    /// All that the store still has
    All,
    /// No files of the project, no listings and no logs
    None,
}

pub struct Written {
    pub checkpoint: Claim,
    pub new_events: u64,
    pub objects: usize,
    pub new_bytes: u64,
}

/// A path that ends in `.zip` gets one file. `endorse` may add signatures to the checkpoint.
pub fn write(
    ledger: &Ledger,
    to: &Path,
    cargo: Cargo,
    endorse: impl FnOnce(Claim) -> Result<Claim>,
) -> Result<Written> {
    let _no_collection = ledger.is_writable().then(|| ledger.objects().share()).transpose()?;
    let (mut sink, mut inventory) = (Sink::open(to)?, Inventory::default());
    let old = sink.checkpoint()?;
    let audit = ledger.verify(&Checks { seal: true, since: old.clone(), ..Checks::default() }, |logged| {
        inventory.note(logged);
        Ok(())
    })?;
    let (keyring, checkpoint) = match audit.into_parts() {
        Ok(parts) => parts,
        Err(_) if old.is_some() && ledger.verify(&Checks::default(), |_| Ok(()))?.problems.is_empty() => {
            return Err(Error::damaged(format!(
                "{} holds a log that this ledger does not extend",
                to.display()
            ))
            .hint("it is another ledger's, or this one was rolled back; export to a new place"));
        }
        Err(error) => return Err(error),
    };

    let objects = chosen(&inventory, ledger.objects(), cargo)?;
    check_for_keys(&objects, ledger.objects(), &keyring)?;
    let checkpoint = endorse(checkpoint)?;
    let new_bytes =
        objects.iter().map(|object| sink.put_object(ledger.objects(), object)).sum::<Result<_>>()?;
    let (old_size, size) = (old.as_ref().map_or(0, |old| old.head.size), checkpoint.head.size);
    let first = if matches!(sink, Sink::Pack(..)) { 0 } else { old_size };
    write_log(ledger, &mut sink, first, &checkpoint)?;
    // Its cosignatures still hold.
    let checkpoint = old
        .filter(|old| old_size == size && old.note.to_string().starts_with(&checkpoint.note.to_string()))
        .unwrap_or(checkpoint);
    sink.finish(&checkpoint, Tile::bundles(old_size, size).chain(Tile::hashes(old_size, size)))?;
    Ok(Written { new_events: size - old_size, checkpoint, objects: objects.len(), new_bytes })
}

fn chosen(inventory: &Inventory, store: &Objects, cargo: Cargo) -> Result<Vec<ObjectRef>> {
    let needed = inventory.kept(1, None)?.filter(|mention| cargo != Cargo::None || mention.is_body);
    let mut chosen = HashSet::new();
    for (object, whole) in needed.map(|mention| (mention.object, mention.whole)).collect::<HashSet<_>>() {
        chosen.extend(if whole { store.parts(&object)? } else { vec![object] });
    }
    for mention in inventory.mentions.iter().filter(|_| cargo != Cargo::None) {
        let parts = match (cargo, mention.object.r#type) {
            (Cargo::All, _) if mention.whole => store.parts(&mention.object).unwrap_or_default(),
            // Lineage needs the listing of every folder.
            (_, ObjectType::Tree) => vec![mention.object],
            _ => Vec::new(),
        };
        chosen.extend(parts.into_iter().filter(|part| store.has(part)));
    }
    let mut chosen = Vec::from_iter(chosen);
    chosen.sort_by_key(|object| object.digest);
    chosen.dedup_by_key(|object| object.digest);
    Ok(chosen)
}

/// A stage refuses its signer's key as a file, but cannot know a colleague's.
fn check_for_keys(objects: &[ObjectRef], store: &Objects, keyring: &Keyring) -> Result<()> {
    for object in objects.iter().filter(|object| PEM_BYTES.contains(&object.size)) {
        let key = PrivateKey::from_pem(String::from_utf8_lossy(&store.read(object)?).trim());
        if let Some(member) = key.and_then(|key| keyring.member(key.public().id())) {
            return Err(Error::bad_input(format!("a stage has stored the private key of {}", member.name)).hint(format!(
                "`stagelog why {:.12}` names it; rotate the key, move the file, record that stage again, and leave out `--objects all`",
                object.digest
            )));
        }
    }
    Ok(())
}

fn write_log(ledger: &Ledger, sink: &mut Sink, old_size: u64, checkpoint: &Claim) -> Result<()> {
    let (mut lines, mut tree, size) = (ledger.lines()?, Tree::default(), checkpoint.head.size);
    for bundle in Tile::bundles(0, size) {
        let mut bytes = Vec::new();
        for line in lines.by_ref().take(bundle.indices().count()) {
            let line = line?.bytes;
            tree.push(LeafHash::of(&line));
            tiles::add_entry(&mut bytes, &line[..line.len().min(ledger_schema::MAX_ENTRY_BYTES)]);
        }
        if bundle.indices().end > old_size {
            sink.put(&bundle.to_string(), &bytes)?;
        }
    }
    if tree.head() != checkpoint.head {
        return Err(verify::mismatch(tree.size(), checkpoint.head));
    }
    Tile::hashes(old_size, size).try_for_each(|tile| {
        let hashes = tile.nodes().flat_map(|node| tree.node(node)).flat_map(|hash| *hash.as_bytes());
        sink.put(&tile.to_string(), &hashes.collect::<Vec<_>>())
    })
}

enum Sink {
    /// With the folder itself, locked.
    Folder(PathBuf, File),
    Pack(PathBuf, Box<ZipWriter<BufWriter<tempfile::NamedTempFile>>>),
}

impl Sink {
    fn open(to: &Path) -> Result<Self> {
        if to.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("zip")) {
            files::create_folder(files::parent(to))?;
            return Ok(Self::Pack(
                to.to_owned(),
                ZipWriter::new(BufWriter::new(files::draft_of(to)?)).into(),
            ));
        }
        let is_archive = to.extension().is_some_and(|ending| {
            ["tar", "gz", "tgz", "xz", "zst", "7z"].iter().any(|packed| ending == *packed)
        });
        if is_archive || to.join(files::OWN_PREFIX).is_dir() {
            let what = if is_archive { "names an archive, and only .zip is packed" } else { "is a project" };
            return Err(Error::bad_input(format!("{} {what}", to.display()))
                .hint("name a folder of its own, or a file that ends in .zip"));
        }
        // A site may have other files, but they must not be taken for ours.
        let is_taken =
            ["checkpoint", "objects"].iter().any(|part| to.join(part).exists()) && !to.join("tile").is_dir();
        if to.is_file() || is_taken {
            return Err(Error::bad_input(format!("{} is there, and is no export", to.display()))
                .hint("name a folder of its own, or a file that ends in .zip"));
        }
        files::create_folder(&to.join("tile"))?;
        let folder = File::open(to).and_then(|folder| folder.lock().map(|()| folder)).doing("lock", to)?;
        Ok(Self::Folder(to.to_owned(), folder))
    }

    fn checkpoint(&self) -> Result<Option<Claim>> {
        let folder = match self {
            Self::Folder(folder, _) => folder,
            Self::Pack(path, _) if !path.metadata().is_ok_and(|file| file.len() > 0) => return Ok(None),
            Self::Pack(path, _) => {
                let packed = Export::open(&path.to_string_lossy()).and_then(|export| export.claim());
                return packed
                    .map(Some)
                    .map_err(|error| error.into_bad_input().hint("name another file, or remove that one"));
            }
        };
        let path = folder.join(CHECKPOINT);
        let garbled = |error| {
            Error::bad_input(format!("{} is not a checkpoint: {error}", path.display()))
                .hint("export to a new place")
        };
        path.exists().then(|| Claim::parse(files::read_text(&path)?.as_bytes()).map_err(garbled)).transpose()
    }

    fn put(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Folder(folder, _) => {
                files::create_folder(files::parent(&folder.join(name)))?;
                files::replace(&folder.join(name), bytes, Durability::Cached)
            }
            Self::Pack(path, pack) => {
                pack.start_file(name, SimpleFileOptions::default()).doing("write", &*path)?;
                pack.write_all(bytes).doing("write", &*path)
            }
        }
    }

    /// Returns how many bytes it wrote.
    fn put_object(&mut self, store: &Objects, object: &ObjectRef) -> Result<u64> {
        let name = format!("objects/{}", objects::name(&object.digest));
        match self {
            Self::Folder(folder, _) if Objects::of(folder).has(object) => return Ok(0),
            Self::Folder(folder, _) => {
                let (place, draft) = (folder.join(&name), folder.join("objects").join(files::OWN_PREFIX));
                files::create_folder(files::parent(&place))?;
                files::remove(&draft);
                store.copy_out(object, &draft)?;
                fs::rename(&draft, &place).doing("write", &place)?;
            }
            Self::Pack(path, pack) => {
                // Large ones are mostly weights, which do not shrink.
                let method = if object.size > 16 << 20 {
                    CompressionMethod::Stored
                } else {
                    CompressionMethod::Deflated
                };
                let options = SimpleFileOptions::default()
                    .compression_method(method)
                    .large_file(object.size >= 1 << 31);
                pack.start_file(name, options).doing("write", &*path)?;
                io::copy(&mut store.open(object)?, pack).doing("write", &*path)?;
            }
        }
        Ok(object.size)
    }

    fn finish(mut self, checkpoint: &Claim, written: impl Iterator<Item = Tile>) -> Result<()> {
        let note = checkpoint.note.to_string();
        if let Self::Folder(folder, locked) = &self {
            rustix::fs::syncfs(locked).doing("sync", folder)?;
            files::replace(&folder.join(CHECKPOINT), note.as_bytes(), Durability::Synced)?;
            written
                .filter(|tile| *tile == tile.full())
                .for_each(|tile| files::remove(&folder.join(format!("{tile}.p"))));
            return Ok(());
        }
        self.put(CHECKPOINT, note.as_bytes())?;
        let Self::Pack(path, pack) = self else { unreachable!("it is no folder") };
        let draft = pack
            .finish()
            .doing("write", &path)?
            .into_inner()
            .map_err(io::Error::from)
            .doing("write", &path)?;
        draft.as_file().sync_all().and_then(|()| Ok(draft.persist(&path).map(drop)?)).doing("write", &path)
    }
}
