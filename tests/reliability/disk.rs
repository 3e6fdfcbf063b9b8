//! A model of what a power cut may leave of a folder.
//!
//! It assumes no more than POSIX does. A file keeps what it held when it was last synced; of later writes, any may
//! be lost, cut short or left as zeros. A folder keeps one of the lists of names that it has had since it was last
//! synced, whatever became of other folders.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt as _, MetadataExt as _, PermissionsExt as _},
    path::{Path, PathBuf},
    sync::Arc,
};

use fastrand::Rng;

use crate::intercept::Call;

type Inode = u64;
type Listing = BTreeMap<OsString, Inode>;
type Bytes = Arc<[u8]>;

enum Object {
    File {
        synced: Bytes,
        now: Bytes,
        mode: u32,
    },
    /// The first is the synced one.
    Folder(Vec<Listing>),
}

pub struct Disk {
    root: PathBuf,
    /// Each is kept open, so that no later one gets its number.
    objects: HashMap<Inode, (File, Object)>,
}

/// Each path, with the mode and bytes of a file. Parents come first.
pub type Image = Vec<(PathBuf, Option<(u32, Bytes)>)>;

impl Disk {
    /// All that is there now counts as synced.
    pub fn new(root: &Path) -> Self {
        let mut disk = Self { root: root.to_owned(), objects: HashMap::new() };
        disk.observe();
        for (_, object) in disk.objects.values_mut() {
            object.sync();
        }
        disk
    }

    /// Takes note of what has changed.
    pub fn observe(&mut self) {
        self.visit(&self.root.clone());
    }

    /// Takes note of a call that is about to succeed.
    pub fn hear(&mut self, call: &Call) {
        let inode = fs::metadata(&call.path).map(|found| found.ino()).ok();
        let is_synced = |own| call.name == "syncfs" || (call.name.ends_with("sync") && Some(own) == inode);
        self.objects
            .iter_mut()
            .filter(|(own, _)| is_synced(**own))
            .for_each(|(_, (_, object))| object.sync());
    }

    fn visit(&mut self, path: &Path) -> Option<Inode> {
        let file = File::open(path).ok()?;
        let found = file.metadata().ok()?;
        let listing = found.is_dir().then(|| {
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            entries
                .filter_map(|entry| Some((entry.file_name(), self.visit(&entry.path())?)))
                .collect::<Listing>()
        });
        let (file, object) = self.objects.entry(found.ino()).or_insert_with(|| {
            if found.is_dir() {
                (file, Object::Folder(vec![Listing::new()]))
            } else {
                (file, Object::File { synced: Bytes::default(), now: Bytes::default(), mode: 0 })
            }
        });
        match object {
            Object::Folder(listings) => {
                listings.extend(listing.filter(|listing| Some(listing) != listings.last()))
            }
            Object::File { now, mode, .. } => {
                let mut bytes = vec![0; found.len() as usize];
                file.read_exact_at(&mut bytes, 0).ok()?;
                *mode = found.mode();
                if **now != bytes {
                    *now = bytes.into();
                }
            }
        }
        Some(found.ino())
    }

    /// With no generator, all that was not synced is lost.
    pub fn image(&self, mut random: Option<&mut Rng>) -> Image {
        let mut image = Image::new();
        let mut open = vec![(PathBuf::new(), fs::metadata(&self.root).unwrap().ino())];
        while let Some((path, inode)) = open.pop() {
            match &self.objects[&inode].1 {
                Object::Folder(listings) => {
                    let listing =
                        &listings[random.as_mut().map_or(0, |random| random.usize(..listings.len()))];
                    open.extend(listing.iter().map(|(name, &inode)| (path.join(name), inode)));
                    image.push((path, None));
                }
                Object::File { synced, now, mode } => {
                    let bytes = match random.as_mut() {
                        Some(random) if synced != now => tear(synced, now, random),
                        _ => synced.clone(),
                    };
                    image.push((path, Some((*mode, bytes))));
                }
            }
        }
        image
    }
}

impl Object {
    fn sync(&mut self) {
        match self {
            Self::File { synced, now, .. } => *synced = now.clone(),
            Self::Folder(listings) => drop(listings.drain(..listings.len() - 1)),
        }
    }
}

fn tear(synced: &[u8], now: &[u8], random: &mut Rng) -> Bytes {
    const SECTOR: usize = 512;
    let lengths = synced.len().min(now.len())..=synced.len().max(now.len());
    let mut bytes = synced.to_vec();
    bytes.resize(if random.bool() { now.len() } else { random.usize(lengths) }, 0);
    let loses_sectors = random.bool();
    for (old, new) in bytes.chunks_mut(SECTOR).zip(now.chunks(SECTOR)) {
        if loses_sectors && !random.bool() {
            continue;
        }
        let length = old.len().min(new.len());
        old[..length].copy_from_slice(&new[..length]);
    }
    bytes.into()
}

pub fn restore(image: &Image, root: &Path) {
    for (path, file) in image.iter().map(|(path, file)| (root.join(path), file)) {
        match file {
            None => fs::create_dir_all(path),
            Some((mode, bytes)) => fs::write(&path, bytes)
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(*mode))),
        }
        .unwrap();
    }
}
