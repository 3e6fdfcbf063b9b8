//! Lists the mounts of this process, binds places, and makes mounts read-only or writable.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt as _,
    path::{Path, PathBuf},
};

use rustix::{
    io::Errno,
    mount::{self, MountFlags},
};

use super::Mount;
use crate::base::error::{Doing as _, Result};

/// Returns the flags of the topmost mount at each mount point. A folder comes before the mount points in it.
pub fn table() -> Result<BTreeMap<PathBuf, MountFlags>> {
    const FILE: &str = "/proc/self/mountinfo";
    let text = fs::read(FILE).doing("read", FILE)?;
    let mut table = BTreeMap::new();
    for line in text.split(|&byte| byte == b'\n') {
        let columns: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        if let [_, _, _, _, point, options, ..] = columns[..] {
            table.insert(unescaped(point), flags_in(&String::from_utf8_lossy(options)));
        }
    }
    Ok(table)
}

/// The table spells a blank, and a few other bytes, as a backslash and three octal digits.
fn unescaped(spelled: &[u8]) -> PathBuf {
    let mut pieces = spelled.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

/// In a user namespace, a remount must repeat these flags.
fn flags_in(options: &str) -> MountFlags {
    let mut flags = MountFlags::empty();
    for option in options.split(',') {
        match option {
            "ro" => flags |= MountFlags::RDONLY,
            "nosuid" => flags |= MountFlags::NOSUID,
            "nodev" => flags |= MountFlags::NODEV,
            "noexec" => flags |= MountFlags::NOEXEC,
            _ => {}
        }
    }
    flags
}

pub fn bind(Mount { source, target, read_only }: &Mount) -> Result<()> {
    mount::mount_bind_recursive(source, target).doing("mount over", target)?;
    // A bind mount can only be made read-only in a second step.
    if *read_only {
        let target = target.canonicalize().doing("find", target)?;
        protect(|point| point.starts_with(&target))?;
    }
    Ok(())
}

/// Makes each mount read-only whose mount point is chosen.
pub fn protect(is_chosen: impl Fn(&Path) -> bool) -> Result<()> {
    for (point, flags) in table()? {
        if !is_chosen(&point) || flags.contains(MountFlags::RDONLY) {
            continue;
        }
        match mount::mount_remount(&point, MountFlags::BIND | MountFlags::RDONLY | flags, "") {
            // A mount that another one hides, or that this user cannot reach, cannot be written either.
            Ok(())
            | Err(
                Errno::ACCESS | Errno::NOENT | Errno::NOTDIR | Errno::INVAL | Errno::STALE | Errno::NOTCONN,
            ) => {}
            Err(error) => return Err(error).doing("protect", &point),
        }
    }
    Ok(())
}

/// Undoes [`protect`] for one mount point.
pub fn make_writable(point: &Path) -> Result<()> {
    let flags = table()?.get(point).copied().unwrap_or(MountFlags::empty());
    mount::mount_remount(point, MountFlags::BIND | (flags - MountFlags::RDONLY), "").doing("write in", point)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_may_have_blanks_and_backslashes() {
        assert_eq!(unescaped(br"/my\040disk/a\134b"), Path::new(r"/my disk/a\b"));
        assert!(table().unwrap().contains_key(Path::new("/proc")));
    }
}
