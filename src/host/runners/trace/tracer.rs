//! The tracer's side: turns stopped system calls into notes about paths.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write as _},
    os::unix::{ffi::OsStrExt as _, fs::FileExt as _},
    path::{Component, Path, PathBuf},
};

use libc::{c_long, pid_t};

use super::{
    LOG, Note, Plan, Use,
    calls::{self, Act, Operand},
    ptrace,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::Stamp,
    },
    host::environment,
};

pub const READY: &str = "ready";

struct Tracer {
    plan: Plan,
    log: File,
    uses: HashMap<PathBuf, Use>,
    blind: HashSet<String>,
    /// Folders outside the project, with their links resolved.
    real: HashMap<PathBuf, Option<PathBuf>>,
}

/// Traces `pid` until it and all its descendants have ended. It calls `answer` once, with the line that
/// tells its parent whether it could.
pub fn serve(pid: pid_t, plan: Plan, answer: impl Fn(&str)) -> Result<()> {
    let start = || {
        ptrace::detach().doing("detach", "the tracer")?;
        let log = File::create(plan.folder.join(LOG)).doing("write in", &plan.folder)?;
        ptrace::seize(pid).doing("trace", "the command").map(|()| log)
    };
    let log = start().inspect_err(|error| answer(&error.to_string()))?;
    answer(READY);
    let (uses, blind, real) = Default::default();
    let mut tracer = Tracer { plan, log, uses, blind, real };
    ptrace::follow(|thread, call, arguments| tracer.call(thread, call, arguments))
        .doing("trace", "the command")
}

impl Tracer {
    fn call(&mut self, thread: pid_t, call: c_long, arguments: [u64; 6]) -> io::Result<()> {
        if call == libc::SYS_io_uring_setup {
            return self.miss("files that it opens through io_uring".to_owned());
        }
        let memory = match File::open(format!("/proc/{thread}/mem")) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return self.miss("a program that may not be inspected".to_owned());
            }
            Err(_) => return Ok(()),
            Ok(memory) => memory,
        };
        // What cannot be read, the kernel will refuse too.
        let mut operands =
            calls::operands(call).iter().filter_map(|operand| read(thread, &memory, operand, arguments));
        operands.try_for_each(|(path, act)| self.act(&path, act))
    }

    fn act(&mut self, path: &Path, act: Act) -> io::Result<()> {
        let Some(name) = self.name(path).filter(|name| name.is_relative() || act != Act::Look) else {
            return Ok(());
        };
        let Some(text) = name.to_str() else {
            return self.miss(format!("{}, whose name is not UTF-8", name.display()));
        };
        let known = self.uses.get(&name).cloned();
        let mut used = known.clone().unwrap_or_else(|| {
            let metadata = fs::metadata(path).ok().filter(|metadata| metadata.is_file() || metadata.is_dir());
            Use {
                before: metadata.as_ref().map(Stamp::of),
                was_folder: metadata.is_some_and(|found| found.is_dir()),
                ..Use::default()
            }
        });
        let is_original = used.before.is_some() && !used.replaced;
        if act == Act::Make && is_original {
            return Ok(());
        }
        used.read |= is_original && matches!(act, Act::Read | Act::Edit | Act::Move);
        if !matches!(act, Act::Look | Act::Read) {
            if used.read && !used.touched && !used.was_folder && name.is_relative() {
                match self.keep_copy(path) {
                    Ok(copy) => used.copy = Some(copy),
                    // An error would end the tracer, and the command with it.
                    Err(error) => self.miss(format!("what {text} held before it was changed: {error}"))?,
                }
            }
            if act == Act::Move && used.was_folder && is_original && name.is_relative() {
                self.move_entries(path)?;
            }
            used.touched = true;
            used.replaced |= act != Act::Edit || !is_original;
        }
        if known.as_ref() != Some(&used) {
            self.note(&Note::Used(text.strip_prefix("./").unwrap_or(text).to_owned(), used.clone()))?;
            self.uses.insert(name, used);
        }
        Ok(())
    }

    fn keep_copy(&self, path: &Path) -> io::Result<PathBuf> {
        let copy = self.plan.folder.join(self.log.metadata()?.len().to_string());
        reflink_copy::reflink_or_copy(path, &copy)?;
        fs::set_permissions(&copy, fs::metadata(path)?.permissions()).map(|()| copy)
    }

    /// A folder that is renamed takes along all that it holds.
    fn move_entries(&mut self, folder: &Path) -> io::Result<()> {
        let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.try_for_each(|entry| {
            if entry.path().is_symlink() { Ok(()) } else { self.act(&entry.path(), Act::Move) }
        })
    }

    /// From the project's folder, or else absolute. `None` for the system's own files.
    fn name(&mut self, path: &Path) -> Option<PathBuf> {
        // `..` leaves the folder that a link leads to, and not the one that it stands in.
        let climbs =
            path.ancestors().find(|above| above.components().next_back() == Some(Component::ParentDir));
        let path = match climbs {
            Some(above) => above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?),
            None => path.to_owned(),
        };
        let path: PathBuf = path.components().collect();
        let inside = |path: &Path| {
            self.plan
                .roots
                .iter()
                .find_map(|root| path.strip_prefix(root).ok())
                .map(|inside| Path::new(".").join(inside).components().collect::<PathBuf>())
        };
        inside(&path).or_else(|| {
            let folder = path.parent().filter(|_| !environment::is_system(&path))?;
            let real = self.real.entry(folder.to_owned()).or_insert_with(|| folder.canonicalize().ok());
            real.as_ref().and_then(|real| inside(&real.join(path.file_name()?))).or(Some(path))
        })
    }

    fn miss(&mut self, what: String) -> io::Result<()> {
        if self.blind.insert(what.clone()) { self.note(&Note::Blind(what)) } else { Ok(()) }
    }

    fn note(&self, note: &Note) -> io::Result<()> {
        (&self.log).write_all(&serde_json::to_vec(note)?)
    }
}

/// The absolute path of an operand, and what is done with it.
fn read(thread: pid_t, memory: &File, operand: &Operand, arguments: [u64; 6]) -> Option<(PathBuf, Act)> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let length = memory.read_at(&mut bytes, arguments[operand.path]).ok()?;
    // An empty path means a file that is open already.
    let path =
        Path::new(OsStr::from_bytes(&bytes[..memchr::memchr(0, &bytes[..length]).filter(|&end| end > 0)?]));
    let folder = match operand.has_folder.then(|| arguments[operand.path - 1] as i32) {
        _ if path.is_absolute() => PathBuf::new(),
        None | Some(libc::AT_FDCWD) => fs::read_link(format!("/proc/{thread}/cwd")).ok()?,
        Some(descriptor) => fs::read_link(format!("/proc/{thread}/fd/{descriptor}")).ok()?,
    };
    let act = match operand.act {
        Act::Open(flags) => calls::opening(arguments[flags] as i32),
        Act::OpenHow(how) => {
            let mut flags = [0; 8];
            memory.read_exact_at(&mut flags, arguments[how]).ok()?;
            calls::opening(u64::from_ne_bytes(flags) as i32)
        }
        other => other,
    };
    Some((folder.join(path), act)).filter(|(path, _)| path.is_absolute())
}
