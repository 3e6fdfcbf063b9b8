//! Notices that a file has changed, without reading it.

use std::{
    fs::{File, Metadata},
    io,
    os::{fd::AsRawFd as _, unix::fs::MetadataExt as _},
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// A file system that keeps only whole seconds may take this long to show a new time.
const COARSE_TICK: Duration = Duration::from_secs(2);
/// Other file systems use the kernel's clock, which ticks at least every 10 ms.
const FINE_TICK: Duration = Duration::from_millis(12);

/// What the file system says of a file. Any write changes it, because no program can set `ctime`.
///
/// Stamps are stored, so the pairs stay tuples: serde would write a struct in another way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Stamp {
    /// The device and the inode.
    file: (u64, u64),
    size: u64,
    /// The `mtime`, in seconds and nanoseconds.
    modified: (i64, i64),
    /// The `ctime`, in seconds and nanoseconds.
    changed: (i64, i64),
}

impl Stamp {
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = 56;

    pub fn of(metadata: &Metadata) -> Self {
        Self {
            file: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let times = [self.modified.0, self.modified.1, self.changed.0, self.changed.1];
        let words = [self.file.0, self.file.1, self.size].into_iter().chain(times.map(i64::cast_unsigned));
        let mut bytes = [0; Self::BYTES];
        for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_le_bytes();
        }
        bytes
    }

    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        let word = |position: usize| u64::from_le_bytes(bytes.as_chunks().0[position]);
        let time = |position: usize| (word(position).cast_signed(), word(position + 1).cast_signed());
        Self { file: (word(0), word(1)), size: word(2), modified: time(3), changed: time(5) }
    }

    /// Returns the device and the inode.
    pub fn file(&self) -> (u64, u64) {
        self.file
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.file == other.file
    }

    /// Whether the stamps are equal but for the device, which each node of a cluster numbers in its own way.
    pub fn is_same_on_any_host(&self, other: &Self) -> bool {
        Self { file: (other.file.0, self.file.1), ..*self } == *other
    }

    /// Whether the file was written or replaced. A new link or mode changes the stamp too, but does not count here.
    pub fn was_written_since(&self, earlier: &Self) -> bool {
        self.file != earlier.file || self.size != earlier.size || self.modified != earlier.modified
    }

    /// Says how long it is until the file system's clock has moved on. A write before then may keep the stamp.
    pub fn settles_in(&self) -> Duration {
        let (seconds, nanoseconds) = self.changed;
        let tick = if nanoseconds == 0 { COARSE_TICK } else { FINE_TICK };
        let changed_at = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let left = (changed_at + tick).duration_since(SystemTime::now()).unwrap_or_default();
        // A file server's clock may be ahead of ours, but it still ticks within this time.
        left.min(tick)
    }
}

/// Says whether a file lies on a file system that shows every write in `ctime` at once. A network's may show an old
/// time, FAT has no `ctime`, FUSE may make one up, and tmpfs misses writes through a mapping.
pub fn keeps_ctime(place: &Path) -> bool {
    const EXT4: u32 = 0xef53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683e;
    const F2FS: u32 = 0xf2f5_2010;
    const ZFS: u32 = 0x2fc1_2fc1;
    const OVERLAY: u32 = 0x794c_7630;
    rustix::fs::statfs(place)
        .is_ok_and(|system| [EXT4, XFS, BTRFS, F2FS, ZFS, OVERLAY].contains(&(system.f_type as u32)))
}

/// Starts to send a file's changed pages to the disk. A write through a mapping changes the file's times only if its
/// page is clean, so after this the next one does.
#[expect(unsafe_code, reason = "neither std nor rustix has `sync_file_range`")]
pub fn protect_mapped_pages(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Stamp = Stamp { file: (1, 2), size: 3, modified: (4, 5), changed: (4, 5) };

    #[test]
    fn a_new_mode_is_no_write() {
        assert!(!Stamp { changed: (9, 9), ..OLD }.was_written_since(&OLD));
        assert!(Stamp { modified: (9, 9), ..OLD }.was_written_since(&OLD));
        assert!(Stamp { file: (1, 9), ..OLD }.was_written_since(&OLD));
    }

    #[test]
    fn a_stamp_settles_within_one_tick_even_if_it_is_from_the_future() {
        assert_eq!(OLD.settles_in(), Duration::ZERO);
        assert_eq!(Stamp { changed: (1 << 40, 1), ..OLD }.settles_in(), FINE_TICK);
        assert_eq!(Stamp { changed: (1 << 40, 0), ..OLD }.settles_in(), COARSE_TICK);
    }
}
