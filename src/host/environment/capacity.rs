//! How much of this host the stages of one run may share out.

use std::{fs, num::NonZeroUsize, path::Path};

use crate::base::os;

/// Returns the number of cores that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// Returns the memory that is free, or the limit of this process's control group if that is less.
pub fn memory_bytes() -> u64 {
    free_bytes().into_iter().chain(group_limits()).min().unwrap_or(u64::MAX)
}

fn free_bytes() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: u64 = os::field(&text, "MemAvailable")?.trim_end_matches(" kB").parse().ok()?;
    Some(kibibytes << 10)
}

fn group_limits() -> Vec<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let Some(own) = groups.lines().find_map(|line| line.strip_prefix("0::/")) else { return Vec::new() };
    let mut limits = Vec::new();
    for group in Path::new(own).ancestors() {
        let text = fs::read_to_string(Path::new("/sys/fs/cgroup").join(group).join("memory.max"));
        // A group with no limit has the word `max`.
        limits.extend(text.unwrap_or_default().trim().parse::<u64>());
    }
    limits
}
