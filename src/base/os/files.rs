//! Files: writing them so that a crash leaves the old or the new, and noticing that they changed.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, Read, Write as _},
    os::unix::fs::{MetadataExt as _, OpenOptionsExt as _, PermissionsExt as _},
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustix::{fs::Access, io::Errno};
use tempfile::{NamedTempFile, TempDir};

use crate::base::error::{Doing as _, Error, Result};
use ledger_schema::manifest::RawName;
use std::{ffi::OsStr, os::unix::ffi::OsStrExt as _};

/// Starts the name of a ledger, and of everything temporary that stagelog puts into a project.
pub const OWN_PREFIX: &str = ".stagelog";

/// Of the files that are read whole.
const LONGEST_TEXT_BYTES: u64 = 16 << 20;
pub const LONGEST_DATA_BYTES: u64 = 1 << 30;

/// Makes a file's content, or a folder's list of names, durable.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).doing("sync", path)
}

/// Makes everything durable on the file system that holds `file`. It reports the writes that failed since that was opened.
pub fn sync_file_system(file: &File) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| rustix::fs::syncfs(file))?)
}

/// Makes a folder's list of names durable, and the way to it, of which any part may be new.
pub fn sync_upward(folder: &Path) -> Result<()> {
    let folder = folder.canonicalize().doing("find", folder)?;
    // In one that we cannot write, we have made nothing.
    let is_ours =
        |above: &&Path| rustix::fs::access(*above, Access::READ_OK | Access::WRITE_OK) != Err(Errno::ACCESS);
    let device = |path: &Path| fs::metadata(path).map(|found| found.dev()).ok();
    let own = device(&folder);
    folder
        .ancestors()
        .filter(|above| device(above).zip(own).is_none_or(|(a, b)| a == b))
        .filter(is_ours)
        .try_for_each(sync)
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).doing("create the folder", path)
}

/// Like [`create_folder`], as if under another umask.
pub fn create_folder_under(path: &Path, umask: u32) -> Result<()> {
    let outermost = path.ancestors().take_while(|folder| !occupied(folder)).last();
    create_folder(path)?;
    outermost.map_or(Ok(()), |folder| set_modes(folder, umask))
}

/// Gives a new file or folder, and all in it, the modes that are usual under `umask`.
pub fn set_modes(path: &Path, umask: u32) -> Result<()> {
    change_modes(path, |_, widest| widest & !umask)
}

/// Like [`set_modes`], for what was made under the umask `from`. A mode that its maker chose only narrows.
pub fn rebase_modes(path: &Path, from: u32, umask: u32) -> Result<()> {
    change_modes(path, |mode, widest| if mode == widest & !from { widest } else { mode } & !umask)
}

/// A file that has another name too is not new, and keeps its mode.
fn change_modes(path: &Path, change: impl Fn(u32, u32) -> u32) -> Result<()> {
    for entry in walkdir::WalkDir::new(path).follow_root_links(false) {
        let entry = entry.doing("read", path)?;
        let metadata = entry.metadata().doing("read", entry.path())?;
        if metadata.is_dir() || (metadata.is_file() && metadata.nlink() == 1) {
            let widest = if metadata.mode() & 0o100 != 0 { 0o777 } else { 0o666 };
            // A shared folder hands its group down by this bit.
            let inherited = if metadata.is_dir() { metadata.mode() & 0o2000 } else { 0 };
            let mode = Permissions::from_mode(change(metadata.mode() & 0o777, widest) | inherited);
            fs::set_permissions(entry.path(), mode).doing("set the mode of", entry.path())?;
        }
    }
    Ok(())
}

/// Syncs a file or folder, and all in it.
pub fn sync_tree(path: &Path) -> Result<()> {
    walkdir::WalkDir::new(path).into_iter().try_for_each(|entry| sync(entry.doing("read", path)?.path()))
}

/// Lets everyone list and enter a folder.
pub fn make_searchable(folder: &Path) -> Result<()> {
    match fs::metadata(folder).doing("read", folder)?.mode() & 0o7777 {
        mode if mode & 0o555 == 0o555 => Ok(()),
        mode => {
            fs::set_permissions(folder, Permissions::from_mode(mode | 0o555)).doing("set the mode of", folder)
        }
    }
}

/// A new folder in `folder`, which goes with all in it when the value is dropped.
pub fn temporary_in(folder: &Path) -> Result<TempDir> {
    create_folder(folder)?;
    tempfile::Builder::new().prefix(&format!("{OWN_PREFIX}-")).tempdir_in(folder).doing("write in", folder)
}

/// Whether a write must survive a power cut.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Synced,
    Cached,
}

/// A new file beside `path`, with the usual mode, that can be renamed to it.
pub fn draft_of(path: &Path) -> Result<NamedTempFile> {
    let usual = Permissions::from_mode(0o666);
    tempfile::Builder::new()
        .prefix(OWN_PREFIX)
        .permissions(usual)
        .tempfile_in(parent(path))
        .doing("write", path)
}

/// Replaces a file in one step.
pub fn replace(path: &Path, bytes: &[u8], durability: Durability) -> Result<()> {
    let mut file = draft_of(path)?;
    let write = || {
        file.write_all(bytes)?;
        if durability == Durability::Synced {
            file.as_file().sync_data()?;
        }
        file.persist(path).map_err(io::Error::from)
    };
    write().doing("write", path)?;
    if durability == Durability::Synced { sync(parent(path)) } else { Ok(()) }
}

/// Whether a path leads to a regular file by its name, and not as `/dev/stdout` may.
pub fn is_replaceable(path: &Path) -> bool {
    path.is_file()
        && !["/dev/std", "/dev/fd/", "/proc/"].iter().any(|start| path.to_string_lossy().starts_with(start))
}

/// Whether two paths lead to one file that exists.
pub fn is_same(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// Writes an output that the user named, whole or not at all, and makes its folders.
pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    if occupied(path) && !is_replaceable(path) {
        return File::options()
            .create(true)
            .append(true)
            .open(path)
            .and_then(|mut file| file.write_all(bytes))
            .doing("write", path);
    }
    create_folder(parent(path))?;
    replace(&path.canonicalize().unwrap_or_else(|_| path.to_owned()), bytes, Durability::Synced)
}

/// Refuses to have an output replace a file that does not start as such outputs do: it is more likely a slip.
pub fn check_spares(path: &Path, start: &str) -> Result<()> {
    let mut head = Vec::new();
    if is_replaceable(path) {
        File::open(path)
            .and_then(|file| file.take(start.len() as u64).read_to_end(&mut head))
            .doing("read", path)?;
    }
    if start.as_bytes().starts_with(&head) {
        return Ok(());
    }
    Err(Error::bad_input(format!("{} is there, and is not what this command writes", path.display()))
        .old_hint("name another file, or remove that one"))
}

/// `None` for a file that is not there.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Whether anything stands at `path`, even a dangling link.
pub fn occupied(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

pub fn is_empty_folder(path: &Path) -> bool {
    fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

/// Whether `path` is a folder with something in it.
pub fn has_entries(path: &Path) -> bool {
    fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some())
}

/// Removes a file or folder that nothing needs. What cannot be removed stays.
pub fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

/// Moves something that is in the way into `shelf`, under a new name, and returns where it went.
/// If `shelf` is on another file system, it is renamed where it is.
pub fn set_aside(path: &Path, shelf: &Path) -> Result<PathBuf> {
    let mut name = path.file_name().unwrap_or_default().to_owned();
    name.push(format!(".{}", super::now()).replace(':', ""));
    // Two outputs may have one name, and move in one instant.
    while occupied(&shelf.join(&name)) {
        name.push("+");
    }
    let shelved = shelf.join(&name);
    if fs::create_dir_all(shelf).and_then(|()| fs::rename(path, &shelved)).is_ok() {
        return Ok(shelved);
    }
    let beside = path.with_file_name(name);
    fs::rename(path, &beside).doing("move", path)?;
    Ok(beside)
}

/// Like [`set_aside`], for something of the user's, who is told.
pub fn shelve(path: &Path, shelf: &Path) -> Result<()> {
    let shelved = set_aside(path, shelf)?;
    crate::base::notice::warn(format_args!(
        "what stood at {} is now at {}",
        path.display(),
        shelved.display()
    ));
    Ok(())
}

/// The first of the folders between `root` and `path` that is a link.
pub fn link_above<'a>(root: &Path, path: &'a Path) -> Option<&'a Path> {
    path.ancestors().skip(1).take_while(|folder| *folder != root).filter(|folder| folder.is_symlink()).last()
}

/// Reads text as editors save it: UTF-8, or whatever its byte-order mark says.
pub fn decoded(reader: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

/// Reads a whole file or pipe. One of more than `most_bytes` is refused, unread if its length is known.
pub fn read_up_to(file: File, most_bytes: u64) -> io::Result<Vec<u8>> {
    let (mut bytes, length) = (Vec::new(), file.metadata()?.len());
    if length > most_bytes || file.take(most_bytes + 1).read_to_end(&mut bytes)? as u64 > most_bytes {
        let limit = format!("it is longer than {}", indicatif::HumanBytes(most_bytes)).replace(".00", "");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, limit));
    }
    Ok(bytes)
}

/// Opens a file of a ledger. A stranger's may be a pipe or a device, which could keep us waiting for ever.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let is_regular = file.metadata()?.is_file();
    if is_regular {
        Ok(file)
    } else {
        Err(io::Error::new(io::ErrorKind::InvalidData, "it is not a regular file"))
    }
}

/// Reads a whole file that the user named, which holds data.
pub fn read_data(path: &Path) -> Result<Vec<u8>> {
    read_named(path, LONGEST_DATA_BYTES)
}

/// Reads a whole text file that the user named, which holds settings.
pub fn read_text(path: &Path) -> Result<String> {
    text_of(&read_named(path, LONGEST_TEXT_BYTES)?, path)
}

/// Like [`read_text`], for what a program wrote.
pub fn read_long_text(path: &Path) -> Result<String> {
    text_of(&read_data(path)?, path)
}

fn read_named(path: &Path, most_bytes: u64) -> Result<Vec<u8>> {
    File::open(path)
        .and_then(|file| read_up_to(file, most_bytes))
        .doing("read", path)
        .map_err(Error::into_bad_input)
}

fn text_of(bytes: &[u8], path: &Path) -> Result<String> {
    let text = io::read_to_string(decoded(bytes)).doing("read", path);
    text.map_err(|error| error.into_bad_input().old_hint("save it as UTF-8"))
}

/// What the file system says of a file. Any write changes it, because no program can set `ctime`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Stamp {
    file: (u64, u64),
    size: u64,
    modified: (i64, i64),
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

    /// A new link or mode changes a stamp too, but not this.
    pub fn was_written_since(&self, earlier: &Self) -> bool {
        (self.file, self.size, self.modified) != (earlier.file, earlier.size, earlier.modified)
    }

    /// How long until the file system's clock has moved on. A write before then may keep the stamp.
    pub fn settles_in(&self) -> Duration {
        let (seconds, nanoseconds) = self.changed;
        let tick = if nanoseconds == 0 { Duration::from_secs(2) } else { Duration::from_millis(12) };
        let changed = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        (changed + tick).duration_since(SystemTime::now()).unwrap_or_default().min(tick)
    }
}

/// The path that a name in a folder's manifest stands for. It need not be UTF-8.
pub fn os_path(name: &RawName) -> &Path {
    Path::new(OsStr::from_bytes(name.as_bytes()))
}
