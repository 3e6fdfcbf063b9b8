//! Gives new files the time of the stepped clock. The kernel stamps them with the real one, which an archive of them
//! would otherwise show.

use std::{collections::HashMap, io, mem::offset_of};

use super::{
    clock::{MICROSECOND, SECOND, SteppedClock, real_time_ns},
    memory::TracedMemory,
};

/// Where the answer of a `stat` call has its fields. Each time is a word of seconds, and 32 bits of nanoseconds.
pub struct StatLayout {
    size: usize,
    inode: usize,
    mode: usize,
    modified: usize,
    other_times: &'static [usize],
}

pub const STAT: StatLayout = StatLayout {
    size: size_of::<libc::stat>(),
    inode: offset_of!(libc::stat, st_ino),
    mode: offset_of!(libc::stat, st_mode),
    modified: offset_of!(libc::stat, st_mtime),
    other_times: &[offset_of!(libc::stat, st_atime), offset_of!(libc::stat, st_ctime)],
};

pub const STATX: StatLayout = StatLayout {
    size: size_of::<libc::statx>(),
    inode: offset_of!(libc::statx, stx_ino),
    mode: offset_of!(libc::statx, stx_mode),
    modified: offset_of!(libc::statx, stx_mtime),
    other_times: &[
        offset_of!(libc::statx, stx_atime),
        offset_of!(libc::statx, stx_btime),
        offset_of!(libc::statx, stx_ctime),
    ],
};

pub struct NewFileTimes {
    clock: SteppedClock,
    /// For the inode of each new folder, the real time that it last had, and how often that has changed.
    folder_changes: HashMap<u64, (i128, i128)>,
}

impl NewFileTimes {
    pub fn new(clock: SteppedClock) -> Self {
        Self { clock, folder_changes: HashMap::new() }
    }

    /// Corrects the answer that a `stat` call has left at `address`.
    pub fn correct(&mut self, memory: &TracedMemory, address: u64, layout: &StatLayout) -> io::Result<()> {
        let mut answer = memory.read(address, layout.size)?;
        let during_experiments = i128::from(self.clock.new_files_since_ns)..=real_time_ns();
        let start_ns = i128::from(self.clock.start_ns);

        for &offset in layout.other_times {
            if during_experiments.contains(&time_at(&answer, offset)) {
                set_time_at(&mut answer, offset, start_ns);
            }
        }
        let modified_ns = time_at(&answer, layout.modified);
        if during_experiments.contains(&modified_ns) {
            let changes = self.count_changes(&answer, layout, modified_ns);
            set_time_at(&mut answer, layout.modified, start_ns + changes * MICROSECOND);
        }
        memory.write(address, &answer)
    }

    /// Returns how often a folder has been seen to change, or 0 for a file. A folder's time must move when it gets
    /// a new entry, because Python looks for new modules only then.
    fn count_changes(&mut self, answer: &[u8], layout: &StatLayout, modified_ns: i128) -> i128 {
        let mode = u16::from_ne_bytes(bytes_at(answer, layout.mode));
        if u32::from(mode) & libc::S_IFMT != libc::S_IFDIR {
            return 0;
        }
        let inode = u64::from_ne_bytes(bytes_at(answer, layout.inode));
        let (last_ns, changes) = self.folder_changes.entry(inode).or_insert((modified_ns, 0));
        if *last_ns != modified_ns {
            *last_ns = modified_ns;
            *changes += 1;
        }
        *changes
    }
}

fn bytes_at<const LENGTH: usize>(answer: &[u8], offset: usize) -> [u8; LENGTH] {
    *answer[offset..].first_chunk().expect("the field lies in the answer")
}

fn time_at(answer: &[u8], offset: usize) -> i128 {
    let seconds = i64::from_ne_bytes(bytes_at(answer, offset));
    let nanoseconds = u32::from_ne_bytes(bytes_at(answer, offset + 8));
    i128::from(seconds) * SECOND + i128::from(nanoseconds)
}

fn set_time_at(answer: &mut [u8], offset: usize, time_ns: i128) {
    answer[offset..offset + 8].copy_from_slice(&((time_ns / SECOND) as i64).to_ne_bytes());
    answer[offset + 8..offset + 12].copy_from_slice(&((time_ns % SECOND) as u32).to_ne_bytes());
}
