//! Notices that a file has changed, without reading it.

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt as _,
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
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            file: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.file == other.file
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
