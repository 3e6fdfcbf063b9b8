//! The stat cache: the digests of files that earlier commands have hashed, by the files' metadata.
//!
//! Invariant: an entry is made only if any later write must change the file's stamp. So the file's last change lies a
//! tick of the clock in the past, its pages have been sent to the disk, and its file system keeps `ctime` faithfully.
//!
//! Invariant: an entry only ever decides that a stage is up to date. No digest from here is signed.
//!
//! Checked by `tests/cli/stat_cache.rs`.

use std::{
    collections::HashMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{
        Mutex, OnceLock, RwLock,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use ledger_schema::{Digest, ObjectRef, ObjectType};

use crate::base::os::files::{self, Durability, Stamp};

/// An entry that no command has used for this many days is dropped, since its file is probably gone.
const IDLE_DAYS: u32 = 30;
/// For a file of this size, a wait for the clock's next tick costs less than a second hash.
const WORTH_WAITING_BYTES: u64 = 8 << 20;
/// An entry is a stamp, a digest and a day.
const ENTRY_BYTES: usize = Stamp::BYTES + 32 + 4;
const SHARDS: u64 = 256;
/// So many inodes in a row share a shard, because those of one folder tend to be neighbours.
const INODES_IN_A_ROW: u64 = 256;

/// What a scan does with a stat cache.
#[derive(Clone, Copy, Default)]
pub enum StatCacheUse<'a> {
    #[default]
    None,
    /// Every file is read, and what is found is noted.
    Feed(&'a StatCache),
    /// A file whose stamp is in the cache is not read.
    Trust(&'a StatCache),
}

pub struct StatCache {
    /// Each shard's file has this path, and then its number.
    stem: PathBuf,
    /// Names this format, and the host's present boot. A power cut can lose a write and keep its times.
    header: Vec<u8>,
    today: u32,
    /// A shard is read when it is first needed, so a small stage does not pay for a project's large folders.
    shards: Vec<OnceLock<StatShard>>,
    /// Whether the file system of each device is one whose stamps can be relied on.
    sound_devices: Mutex<HashMap<u64, bool>>,
}

struct StatShard {
    /// The entries by device and inode, so that a file's new version replaces the old.
    entries: RwLock<HashMap<(u64, u64), StatEntry>>,
    has_changed: AtomicBool,
}

struct StatEntry {
    stamp: Stamp,
    digest: Digest,
    /// The day on which it was last used, counted from 1970.
    day: AtomicU32,
}

impl StatCache {
    /// Opens this host's cache in a ledger's folder. One that is absent, damaged or of another boot is empty.
    pub fn open(ledger_folder: &Path) -> Option<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let host = Digest::of(rustix::system::uname().nodename().to_bytes());
        let seconds = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs();
        Some(Self {
            stem: ledger_folder.join(format!("stat-cache/{host:.16}")),
            header: format!("stagelog stat cache 1 {boot}").into_bytes(),
            today: (seconds / 86_400) as u32,
            shards: (0..SHARDS).map(|_| OnceLock::new()).collect(),
            sound_devices: Mutex::default(),
        })
    }

    fn shard_number(stamp: &Stamp) -> usize {
        let (_, inode) = stamp.file();
        (inode / INODES_IN_A_ROW % SHARDS) as usize
    }

    fn file_of(&self, shard: usize) -> PathBuf {
        self.stem.with_extension(shard.to_string())
    }

    fn shard_of(&self, stamp: &Stamp) -> &StatShard {
        let number = Self::shard_number(stamp);
        self.shards[number].get_or_init(|| StatShard {
            entries: RwLock::new(self.read_entries(&self.file_of(number)).unwrap_or_default()),
            has_changed: AtomicBool::new(false),
        })
    }

    fn read_entries(&self, path: &Path) -> Option<HashMap<(u64, u64), StatEntry>> {
        let file = files::open_regular(path).ok()?;
        let bytes = files::read_up_to(file, files::LONGEST_DATA_BYTES).ok()?;
        let (content, checksum) = bytes.split_last_chunk::<32>()?;
        if Digest::of(content).as_bytes() != checksum {
            return None;
        }
        let (records, _) = content.strip_prefix(self.header.as_slice())?.as_chunks::<ENTRY_BYTES>();
        let mut entries = HashMap::with_capacity(records.len());
        for record in records {
            let (stamp, rest) = record.split_first_chunk()?;
            let (digest, day) = rest.split_first_chunk::<32>()?;
            let stamp = Stamp::from_bytes(stamp);
            let day = AtomicU32::new(u32::from_le_bytes(day.try_into().ok()?));
            entries.insert(stamp.file(), StatEntry { stamp, digest: Digest::from(*digest), day });
        }
        Some(entries)
    }

    /// Writes what has changed. A failure costs only a second hash, so it is not reported.
    pub fn save(&self) {
        for (number, shard) in self.shards.iter().enumerate() {
            if let Some(shard) = shard.get()
                && shard.has_changed.load(Ordering::Relaxed)
            {
                self.save_shard(shard, &self.file_of(number));
            }
        }
    }

    fn save_shard(&self, shard: &StatShard, file: &Path) {
        let mut bytes = self.header.clone();
        for entry in shard.entries.read().unwrap().values() {
            let day = entry.day.load(Ordering::Relaxed);
            if self.today.saturating_sub(day) <= IDLE_DAYS {
                bytes.extend(entry.stamp.to_bytes());
                bytes.extend(entry.digest.as_bytes());
                bytes.extend(day.to_le_bytes());
            }
        }
        let checksum = Digest::of(&bytes);
        bytes.extend(checksum.as_bytes());
        if files::create_folder(files::parent(file)).is_ok() {
            let _ = files::replace(file, &bytes, Durability::Cached);
        }
    }

    pub(super) fn get(&self, stamp: &Stamp) -> Option<ObjectRef> {
        let shard = self.shard_of(stamp);
        let entries = shard.entries.read().unwrap();
        let entry = entries.get(&stamp.file()).filter(|entry| entry.stamp == *stamp)?;
        if entry.day.swap(self.today, Ordering::Relaxed) != self.today {
            shard.has_changed.store(true, Ordering::Relaxed);
        }
        Some(ObjectRef { r#type: ObjectType::File, digest: entry.digest, size: stamp.size() })
    }

    /// Says whether the `file` that is at `place` may get an entry, if it is hashed after this call.
    pub(super) fn prepare(&self, file: &File, place: &Path, stamp: &Stamp) -> bool {
        // A file that has an entry was prepared for that one, and nothing has written to it since.
        if self.get(stamp).is_some() {
            return true;
        }
        let (device, _) = stamp.file();
        let is_sound =
            *self.sound_devices.lock().unwrap().entry(device).or_insert_with(|| files::keeps_ctime(place));
        if !is_sound {
            return false;
        }
        if stamp.size() >= WORTH_WAITING_BYTES {
            std::thread::sleep(stamp.settles_in());
        }
        stamp.settles_in().is_zero() && files::protect_mapped_pages(file).is_ok()
    }

    pub(super) fn insert(&self, stamp: Stamp, object: &ObjectRef) {
        // The files of /proc and its like have lengths that are not their own.
        if object.size == stamp.size() && self.get(&stamp) != Some(*object) {
            let shard = self.shard_of(&stamp);
            let entry = StatEntry { stamp, digest: object.digest, day: AtomicU32::new(self.today) };
            shard.entries.write().unwrap().insert(stamp.file(), entry);
            shard.has_changed.store(true, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_outlasts_its_process_but_not_a_boot_or_any_damage() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        fs::write(&file, "one").unwrap();
        let stamp = Stamp::of(&file.metadata().unwrap());
        let object = ObjectRef::of(ObjectType::File, b"one");
        let mut cache = StatCache::open(folder.path()).unwrap();
        let found_anew = || StatCache::open(folder.path()).unwrap().get(&stamp);
        cache.insert(stamp, &object);
        cache.save();
        assert_eq!(found_anew(), Some(object));

        let shard_file = cache.file_of(StatCache::shard_number(&stamp));
        let sound = fs::read(&shard_file).unwrap();
        for position in 0..sound.len() {
            let mut damaged = sound.clone();
            damaged[position] ^= 1;
            fs::write(&shard_file, damaged).unwrap();
            assert_eq!(found_anew(), None, "byte {position}");
        }

        *cache.header.last_mut().unwrap() ^= 1;
        cache.save();
        assert_eq!(found_anew(), None);
    }

    #[test]
    fn a_file_in_memory_gets_no_entry() {
        let Ok(file) = tempfile::NamedTempFile::new_in("/dev/shm") else { return };
        let stamp = Stamp::of(&file.path().metadata().unwrap());
        std::thread::sleep(stamp.settles_in());
        assert!(!StatCache::open(Path::new("/nonexistent")).unwrap().prepare(
            file.as_file(),
            file.path(),
            &stamp
        ));
    }
}
