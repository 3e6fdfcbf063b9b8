//! Gives a rerun its own view of the file system, in which recorded copies cover live paths.
//!
//! The view is a Linux mount namespace, inside a user namespace unless we are root. A second
//! stagelog process sets it up and then becomes the command, so that all of it is plain code.
//! That process also applies the rest of a [`Launch`]: the umask, the one core and the tracer.
//! This guards against accidents. It is no sandbox for a hostile command.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Seek as _, Write as _},
    os::unix::process::CommandExt as _,
    path::Path,
    process::{Command, ExitStatus, Stdio},
    sync::LazyLock,
};

use rustix::{
    fs::Mode,
    mount::{self, MountPropagationFlags},
    thread::{CapabilitySet, CapabilitySets, UnshareFlags},
};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub use super::view::{FileSystemView, Mount};
use super::{Launch, intercept, trace, view};
use crate::base::{
    error::{Doing as _, ErrorKind, Fact, Result},
    os::process,
};

/// The parts of a [`Launch`] that only the command's own process can apply.
#[derive(Serialize, Deserialize)]
struct EnterPlan {
    mounts: Vec<Mount>,
    view: FileSystemView,
    umask: Option<u32>,
    one_core: bool,
    trace: Option<trace::Plan>,
    interception: Option<intercept::Interception>,
    redirects: Vec<Mount>,
}

/// Why an empty command, started as a trial, did not run.
#[derive(Debug, thiserror::Error)]
pub enum LaunchTrialError {
    #[error("{0}")]
    Unstarted(io::Error),
    #[error("a trial ended with {status}")]
    Failed { status: ExitStatus },
}

impl Fact for LaunchTrialError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// Says whether this host lets us make a mount namespace. Containers and hardened systems may not.
pub fn is_available() -> bool {
    static AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        let temporary = std::env::temp_dir();
        let mounts = vec![Mount { source: temporary.clone(), target: temporary, read_only: true }];
        try_launch(&Launch { mounts, ..Launch::default() }).is_ok()
    });
    *AVAILABLE
}

/// Fails if this host does not allow a view.
pub fn check_view(view: FileSystemView) -> Result<()> {
    try_launch(&Launch { view, ..Launch::default() })
}

/// Runs `program` so that nothing which it writes outside `scratch` lasts. `finish` gives the command its arguments, and
/// runs it.
pub fn guarded<T>(program: &OsStr, scratch: &Path, finish: impl FnOnce(Command) -> Result<T>) -> Result<T> {
    let launch =
        Launch { view: FileSystemView::Guarded { scratch: scratch.to_owned() }, ..Launch::default() };
    let call = EnterCall::if_needed(&launch)?.expect("a guard needs a namespace");
    let mut command = call.command();
    command.arg(program);
    let result = finish(command);
    match call.failure() {
        Some(reason) => Err(LaunchTrialError::Unstarted(reason).into()),
        None => result,
    }
}

/// Starts an empty command, to see whether this host allows a launch.
pub(super) fn try_launch(launch: &Launch) -> Result<()> {
    let Some(call) = EnterCall::if_needed(launch)? else { return Ok(()) };
    let status = call
        .command()
        .args(["/bin/sh", "-c", ""])
        .current_dir("/")
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .map_err(LaunchTrialError::Unstarted)?;
    if status.success() {
        return Ok(());
    }
    match call.failure() {
        Some(reason) => Err(LaunchTrialError::Unstarted(reason).into()),
        None => Err(LaunchTrialError::Failed { status }.into()),
    }
}

/// The parent's side of `stagelog internal enter`. One file carries the plan to the child. The child empties it,
/// and writes the reason into it if the command never began: an error's number, or else a message.
pub(super) struct EnterCall {
    file: NamedTempFile,
}

impl EnterCall {
    /// Returns `None` if the command can be started directly.
    pub fn if_needed(launch: &Launch) -> Result<Option<Self>> {
        let has_tracer =
            launch.trace.is_some() || launch.interception.is_some() || !launch.redirects.is_empty();
        let needs_namespace = !launch.mounts.is_empty() || !launch.view.is_live();
        if !needs_namespace && launch.umask.is_none() && !launch.one_core && !has_tracer {
            return Ok(None);
        }
        let file = NamedTempFile::new().doing("write in", std::env::temp_dir())?;
        let plan = EnterPlan {
            mounts: launch.mounts.clone(),
            view: launch.view.clone(),
            umask: launch.umask,
            one_core: launch.one_core,
            trace: launch.trace.clone(),
            interception: launch.interception.clone(),
            redirects: launch.redirects.clone(),
        };
        serde_json::to_writer(&file, &plan).doing("write", file.path())?;
        Ok(Some(Self { file }))
    }

    /// Returns a command that runs the arguments that are added to it.
    pub fn command(&self) -> Command {
        let mut command = Command::new(process::OWN_EXECUTABLE);
        command.args(["internal", "enter"]).arg(self.file.path()).arg("--");
        command
    }

    /// Returns why the command never began, if it did not. Call this once the child has ended.
    pub fn failure(self) -> Option<io::Error> {
        let reason = fs::read_to_string(self.file.path()).ok()?;
        if reason.is_empty() {
            return None;
        }
        match reason.parse() {
            Ok(number) => Some(io::Error::from_raw_os_error(number)),
            Err(_) => Some(io::Error::other(reason)),
        }
    }
}

/// The child's side: applies the plan in the file at `path`, and becomes the command. It returns only if the command
/// could not be started, and `Ok` then means that the reason is in the file.
pub fn enter(path: &Path, argv: &[OsString]) -> Result<()> {
    let mut file = File::options().read(true).write(true).open(path).doing("open", path)?;
    let plan: EnterPlan = serde_json::from_reader(&file).doing("read", path)?;
    file.set_len(0).doing("write", path)?;
    file.rewind().doing("write", path)?;

    let reason = match plan.apply() {
        Ok(()) => become_command(argv),
        Err(error) => error.to_string(),
    };
    file.write_all(reason.as_bytes()).doing("write", path)
}

/// Replaces this process with the command. If that fails, it returns the reason for [`EnterCall::failure`].
fn become_command(argv: &[OsString]) -> String {
    let error = Command::new(&argv[0]).args(&argv[1..]).exec();
    // By the number, the parent tells a missing program from one that may not be run.
    match error.raw_os_error() {
        Some(number) => number.to_string(),
        None => error.to_string(),
    }
}

impl EnterPlan {
    fn apply(&self) -> Result<()> {
        if !self.mounts.is_empty() || !self.view.is_live() {
            enter_mount_namespace()?;
            if matches!(&self.view, FileSystemView::Sealed(plan) if !plan.lends_network) {
                unshare(UnshareFlags::NEWNET).doing("make", "a network namespace")?;
            }
            view::set_up(&self.view, &self.mounts)?;
            drop_rights_of_namespace()?;
        }
        if self.one_core {
            keep_to_one_core()?;
        }
        if let Some(plan) = &self.trace {
            trace::trace_this_process(plan)?;
        }
        if let Some(interception) = &self.interception {
            interception.apply_to_this_process()?;
        }
        if !self.redirects.is_empty() {
            intercept::redirect::apply_to_this_process(&self.redirects)?;
        }
        // The umask comes last, so that the tracer does not inherit it.
        if let Some(umask) = self.umask {
            rustix::process::umask(Mode::from_bits_truncate(umask));
        }
        Ok(())
    }
}

/// The maker of a user namespace has all rights in it until it starts a program. A tracer is such a program, and may
/// not trace a process with more rights than its own.
fn drop_rights_of_namespace() -> Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let none = CapabilitySet::empty();
    let no_rights = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, no_rights).doing("give up", "the rights of a user namespace")
}

fn keep_to_one_core() -> Result<()> {
    let mut cores = rustix::thread::CpuSet::new();
    cores.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &cores).doing("choose", "a core")
}

fn enter_mount_namespace() -> Result<()> {
    // Root can do without a user namespace, and in one it would lose its hold on others' files.
    if unshare(UnshareFlags::NEWNS).is_err() {
        enter_user_and_mount_namespace()?;
    }
    // Unless they are private, new mounts would show up outside the namespace too.
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount::mount_change("/", private).doing("detach the mounts of", "/")
}

/// Enters a user namespace in which this process keeps its user and its group.
fn enter_user_and_mount_namespace() -> Result<()> {
    // The ids are read first, because inside the namespace they are unknown until they are mapped.
    let user = rustix::process::geteuid().as_raw();
    let group = rustix::process::getegid().as_raw();
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS).doing("make", "a user namespace")?;
    let write =
        |file: &str, text: &str| fs::write(Path::new("/proc/self").join(file), text).doing("write", file);
    // The kernel lets a group be mapped only once `setgroups` is denied.
    write("setgroups", "deny")?;
    write("uid_map", &format!("{user} {user} 1"))?;
    write("gid_map", &format!("{group} {group} 1"))
}

#[expect(unsafe_code, reason = "rustix marks every `unshare` unsafe, for the sake of one flag")]
fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: the hazard is `FILES`, which splits the descriptor table. Callers never pass it.
    unsafe { rustix::thread::unshare_unsafe(flags) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure_after(reason: &str) -> Option<io::Error> {
        let call = EnterCall::if_needed(&Launch { one_core: true, ..Launch::default() }).unwrap().unwrap();
        fs::write(call.file.path(), reason).unwrap();
        call.failure()
    }

    #[test]
    fn a_plain_launch_needs_no_second_process() {
        assert!(EnterCall::if_needed(&Launch::default()).unwrap().is_none());
    }

    #[test]
    fn the_reason_for_a_failure_is_a_number_or_a_message() {
        assert!(failure_after("").is_none());
        assert_eq!(failure_after(&libc::ENOENT.to_string()).unwrap().kind(), io::ErrorKind::NotFound);
        assert_eq!(failure_after("cannot mount").unwrap().to_string(), "cannot mount");
    }
}
