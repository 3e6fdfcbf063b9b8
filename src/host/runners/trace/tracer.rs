//! The tracer's side: turns stopped system calls into notes about paths.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Write as _},
    path::{Component, Path, PathBuf},
};

use libc::pid_t;

use super::{
    Contact, LOG, OWN_TRACER, Plan, TraceNote, Use,
    calls::{self, PathAction},
    contacts::{self, OwnSockets},
    operands,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::Stamp,
    },
    host::{
        environment::belongings,
        runners::{
            attach,
            ptrace::{self, StoppedCall},
        },
    },
};

/// Traces `pid` until it and all its descendants have ended. It calls `answer` once, with the line that
/// tells its parent whether it could.
pub fn serve(pid: pid_t, plan: Plan, answer: impl Fn(&str)) -> Result<()> {
    let mut tracer = attach::seize(pid, || Tracer::new(plan), answer)?;
    ptrace::follow(|call| tracer.on_call(call)).doing("trace", "the command")
}

/// A path's *name* here is `./…` if it lies in the project, and absolute otherwise.
struct Tracer {
    plan: Plan,
    log: File,
    /// The latest note about each path, by its name.
    uses: HashMap<PathBuf, Use>,
    /// What has been reported as not visible.
    blind_spots: HashSet<String>,
    own_sockets: OwnSockets,
    /// The contacts that have been reported.
    contacts: HashSet<Contact>,
    /// A cache of folders outside the project, with their links resolved.
    real_folders: HashMap<PathBuf, Option<PathBuf>>,
}

impl Tracer {
    fn new(plan: Plan) -> Result<Self> {
        let log = File::create(plan.folder.join(LOG)).doing("write in", &plan.folder)?;
        Ok(Self {
            plan,
            log,
            uses: HashMap::new(),
            blind_spots: HashSet::new(),
            own_sockets: OwnSockets::default(),
            contacts: HashSet::new(),
            real_folders: HashMap::new(),
        })
    }

    fn on_call(&mut self, call: &StoppedCall) -> io::Result<()> {
        if call.number == libc::SYS_io_uring_setup {
            return self.note_blind_spot("files that it opens through io_uring".to_owned());
        }
        if call.number == libc::SYS_ptrace {
            return self.note_blind_spot(OWN_TRACER.to_owned());
        }
        let memory = match File::open(format!("/proc/{}/mem", call.thread)) {
            Ok(memory) => memory,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return self.note_blind_spot("a program that may not be inspected".to_owned());
            }
            // The thread has been killed since it stopped.
            Err(_) => return Ok(()),
        };
        if contacts::is_about_sockets(call.number)
            && let Some(contact) = self.own_sockets.on_call(call, &memory)
            && self.contacts.insert(contact.clone())
        {
            self.write(&TraceNote::Called(contact))?;
        }
        for operand in calls::operands(call.number) {
            if let Some(access) = operands::read(call, &memory, operand) {
                self.on_access(&access.path, access.action)?;
            }
        }
        Ok(())
    }

    /// Notes what is about to be done with an absolute path, if that is news.
    fn on_access(&mut self, path: &Path, action: PathAction) -> io::Result<()> {
        let Some(name) = self.name_of(path) else { return Ok(()) };
        let is_in_project = name.is_relative();
        let Some(name_text) = name.to_str() else {
            return self.note_blind_spot(format!("{}, whose name is not UTF-8", name.display()));
        };

        let known = self.uses.get(&name).cloned();
        let mut used = match &known {
            Some(used) => used.clone(),
            None if !is_in_project && self.is_in_own_folder(path) => Use::default(),
            None => first_use(path),
        };
        // What stood at the path before the command ran is still there.
        let is_original = used.before.is_some() && !used.replaced;
        if action == PathAction::Make && is_original {
            // The call will fail, and change nothing.
            return Ok(());
        }
        let may_use_content = match action {
            PathAction::Read | PathAction::Move => true,
            // What an output starts from shapes it. A log or an empty lock file outside the project shapes nothing.
            PathAction::Append => is_in_project,
            PathAction::Edit => is_in_project || fs::metadata(path).is_ok_and(|file| file.len() > 0),
            _ => false,
        };
        used.read |= is_original && may_use_content;
        used.looked |= is_original && !used.touched && action == PathAction::Look;

        let is_change = !matches!(action, PathAction::Look | PathAction::Read);
        if is_change && is_in_project {
            // The first change to a file that was read is the last chance to see what the command read.
            if used.read && !used.touched && !used.was_folder {
                used.copy = self.keep_copy(path, name_text)?;
            }
            if action == PathAction::Move && used.was_folder && is_original {
                self.move_entries(path)?;
            }
        }
        if is_change {
            used.touched = true;
            let keeps_original = matches!(action, PathAction::Edit | PathAction::Append) && is_original;
            used.replaced = !keeps_original;
        }

        if known.as_ref() != Some(&used) {
            let noted_name = name_text.strip_prefix("./").unwrap_or(name_text);
            self.write(&TraceNote::Used(noted_name.to_owned(), used.clone()))?;
            self.uses.insert(name, used);
        }
        Ok(())
    }

    /// Says whether a path leads into a folder that was not there until the command made it, or renamed another to it.
    fn is_in_own_folder(&self, path: &Path) -> bool {
        let is_own =
            |folder: &Path| self.uses.get(folder).is_some_and(|used| used.before.is_none() && used.touched);
        // The command may also have made a link to the user's files, so the real path must agree.
        path.ancestors().skip(1).any(is_own)
            && path.canonicalize().is_ok_and(|real| real.ancestors().skip(1).any(is_own))
    }

    /// Copies a file into the tracer's folder, and returns the copy's path.
    fn keep_copy(&mut self, path: &Path, name: &str) -> io::Result<Option<PathBuf>> {
        match self.copy(path) {
            Ok(copy) => Ok(Some(copy)),
            // An error would end the tracer, and the command with it.
            Err(error) => {
                self.note_blind_spot(format!("what {name} held before it was changed: {error}"))?;
                Ok(None)
            }
        }
    }

    fn copy(&self, path: &Path) -> io::Result<PathBuf> {
        // The log grows after each copy, so its length is a name that no other copy has.
        let copy = self.plan.folder.join(self.log.metadata()?.len().to_string());
        reflink_copy::reflink_or_copy(path, &copy)?;
        fs::set_permissions(&copy, fs::metadata(path)?.permissions())?;
        Ok(copy)
    }

    /// Notes that a folder that is renamed takes along all that it holds.
    fn move_entries(&mut self, folder: &Path) -> io::Result<()> {
        let Ok(entries) = fs::read_dir(folder) else { return Ok(()) };
        for entry in entries.flatten() {
            let path = entry.path();
            if !path.is_symlink() {
                self.on_access(&path, PathAction::Move)?;
            }
        }
        Ok(())
    }

    /// Returns the name of an absolute path, or `None` if it is one of the system's own files.
    fn name_of(&mut self, path: &Path) -> Option<PathBuf> {
        let path = normalized(path)?;
        if let Some(name) = name_in_project(&self.plan.roots, &path) {
            return Some(name);
        }
        if belongings::is_operating_system(&path) {
            return None;
        }
        // A path that seems to lie outside may lead into the project through a link.
        let folder = path.parent()?;
        let real_folder =
            self.real_folders.entry(folder.to_owned()).or_insert_with(|| folder.canonicalize().ok());
        if let Some(real_folder) = real_folder
            && let Some(file_name) = path.file_name()
            && let Some(name) = name_in_project(&self.plan.roots, &real_folder.join(file_name))
        {
            return Some(name);
        }
        Some(path)
    }

    fn note_blind_spot(&mut self, what: String) -> io::Result<()> {
        let is_new = self.blind_spots.insert(what.clone());
        if is_new {
            self.write(&TraceNote::Blind(what))?;
        }
        Ok(())
    }

    fn write(&mut self, note: &TraceNote) -> io::Result<()> {
        self.log.write_all(&serde_json::to_vec(note)?)
    }
}

/// Describes a path that the command names for the first time. Only a file or a folder counts as being there.
fn first_use(path: &Path) -> Use {
    match fs::metadata(path) {
        Ok(found) if found.is_file() || found.is_dir() => {
            Use { before: Some(Stamp::of(&found)), was_folder: found.is_dir(), ..Use::default() }
        }
        _ => Use::default(),
    }
}

/// Rids a path of `.` and `..`. Returns `None` if it climbs out of a folder that is not there.
fn normalized(path: &Path) -> Option<PathBuf> {
    let ends_by_climbing = |above: &&Path| above.components().next_back() == Some(Component::ParentDir);
    let Some(climbing) = path.ancestors().find(ends_by_climbing) else {
        return Some(path.components().collect());
    };
    // `..` leaves the folder that a link leads to, and not the one that the link stands in. So the file system
    // must resolve the path up to its last `..`.
    let resolved = climbing.canonicalize().ok()?.join(path.strip_prefix(climbing).ok()?);
    Some(resolved.components().collect())
}

fn name_in_project(roots: &[PathBuf], path: &Path) -> Option<PathBuf> {
    let inside = roots.iter().find_map(|root| path.strip_prefix(root).ok())?;
    Some(Path::new(".").join(inside).components().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::runners::trace::Traced;

    /// Shows a tracer these accesses, in a project that has the file `data/a`, and returns what it noted.
    fn traced(accesses: &[(&str, PathAction)]) -> Traced {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().canonicalize().unwrap();
        let root = folder.join("project");
        fs::create_dir_all(root.join("data")).unwrap();
        fs::write(root.join("data/a"), "first").unwrap();
        let plan = Plan { roots: vec![root.clone()], folder };
        let mut tracer = Tracer::new(plan.clone()).unwrap();
        for &(path, action) in accesses {
            tracer.on_access(&root.join(path), action).unwrap();
        }
        plan.read().unwrap()
    }

    #[test]
    fn a_file_that_is_read_and_then_written_is_copied() {
        let traced = traced(&[("data/a", PathAction::Read), ("data/../data/./a", PathAction::Write)]);
        let used = &traced.uses["data/a"];
        assert!(used.read && used.replaced && used.copy.is_some());
    }

    #[test]
    fn a_file_that_is_written_first_is_no_input() {
        let traced = traced(&[("data/a", PathAction::Write), ("data/a", PathAction::Read)]);
        let used = &traced.uses["data/a"];
        assert!(used.touched && !used.read && used.copy.is_none());
    }

    #[test]
    fn a_moved_folder_takes_its_files_along() {
        let traced = traced(&[("data", PathAction::Move)]);
        assert!(traced.uses["data/a"].read && traced.uses["data/a"].replaced);
    }

    #[test]
    fn system_files_and_futile_makes_are_not_noted() {
        let accesses = [("/etc/hosts", PathAction::Read), ("data", PathAction::Make)];
        assert!(traced(&accesses).uses.is_empty());
    }
}
