//! Gives a rerun its own view of the file system, in which recorded copies cover live paths.
//!
//! The view is a Linux mount namespace, inside a user namespace unless we are root. A second
//! stagelog process sets it up and then becomes the command, so that all of it is plain code.
//! This guards against accidents. It is no sandbox for a hostile command.

use std::{
    ffi::OsString,
    fs,
    io::{self, Seek as _},
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use rustix::{
    fs::{Mode, StatVfsMountFlags},
    mount::{self, MountFlags, MountPropagationFlags},
    thread::UnshareFlags,
};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{Launch, trace};
use crate::base::{
    error::{Doing as _, Result},
    os::process,
};

/// Makes `source` appear at `target`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

#[derive(Serialize, Deserialize)]
struct Plan {
    mounts: Vec<Mount>,
    umask: Option<u32>,
    one_core: bool,
    trace: Option<trace::Plan>,
}

/// Whether this host lets us make a mount namespace. Containers and hardened systems may not.
pub fn is_available() -> bool {
    static AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        let temporary = std::env::temp_dir();
        let mounts = vec![Mount { source: temporary.clone(), target: temporary, read_only: true }];
        refusal(&Launch { mounts, ..Launch::default() }).is_none()
    });
    *AVAILABLE
}

/// Why this host does not let a command start so, if it does not.
pub fn refusal(launch: &Launch) -> Option<String> {
    let entry = match Entry::if_needed(launch) {
        Ok(entry) => entry?,
        Err(error) => return Some(error.message),
    };
    match entry.command().args(["/bin/sh", "-c", ""]).stdout(Stdio::null()).stderr(Stdio::null()).status() {
        Ok(status) if status.success() => None,
        Ok(status) => Some(
            entry
                .failure()
                .map_or_else(|| format!("a trial ended with {status}"), |reason| reason.to_string()),
        ),
        Err(error) => Some(error.to_string()),
    }
}

/// The parent's side. A file carries the plan there, and the reason back if the command never began.
pub struct Entry(NamedTempFile);

impl Entry {
    pub fn if_needed(launch: &Launch) -> Result<Option<Self>> {
        if launch.mounts.is_empty() && launch.umask.is_none() && !launch.one_core && launch.trace.is_none() {
            return Ok(None);
        }
        let file = NamedTempFile::new().doing("write in", std::env::temp_dir())?;
        let plan = Plan {
            mounts: launch.mounts.clone(),
            umask: launch.umask,
            one_core: launch.one_core,
            trace: launch.trace.clone(),
        };
        serde_json::to_writer(&file, &plan).doing("write", file.path())?;
        Ok(Some(Self(file)))
    }

    /// A command that runs the arguments that are added to it.
    pub fn command(&self) -> Command {
        let mut command = Command::new(process::OWN_EXECUTABLE);
        command.args(["internal", "enter"]).arg(self.0.path()).arg("--");
        command
    }

    pub fn failure(self) -> Option<io::Error> {
        let reason = fs::read_to_string(self.0.path()).ok().filter(|reason| !reason.is_empty())?;
        Some(reason.parse().map_or_else(|_| io::Error::other(reason), io::Error::from_raw_os_error))
    }
}

/// The child's side. It returns only if the command could not be started.
pub fn enter(plan: &Path, argv: &[OsString]) -> Result<()> {
    let mut file = fs::File::options().read(true).write(true).open(plan).doing("open", plan)?;
    let Plan { mounts, umask, one_core, trace } = serde_json::from_reader(&file).doing("read", plan)?;
    file.set_len(0).and_then(|()| file.rewind()).doing("write", plan)?;

    let confined = apply(&mounts).and_then(|()| if one_core { keep_to_one_core() } else { Ok(()) });
    let reason = if let Err(error) = confined.and_then(|()| trace.as_ref().map_or(Ok(()), trace::submit)) {
        error.message
    } else {
        umask.map(|umask| rustix::process::umask(Mode::from_bits_truncate(umask)));
        let error = Command::new(&argv[0]).args(&argv[1..]).exec();
        error.raw_os_error().map_or_else(|| error.to_string(), |number| number.to_string())
    };
    io::Write::write_all(&mut file, reason.as_bytes()).doing("write", plan)?;
    std::process::exit(1)
}

fn keep_to_one_core() -> Result<()> {
    let mut cores = rustix::thread::CpuSet::new();
    cores.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &cores).doing("choose", "a core")
}

fn apply(mounts: &[Mount]) -> Result<()> {
    if mounts.is_empty() {
        return Ok(());
    }
    // Root can do without a user namespace, and in one it would lose its hold on others' files.
    if unshare(UnshareFlags::NEWNS).is_err() {
        let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS).doing("make", "a user namespace")?;
        for (file, text) in [
            ("setgroups", "deny".to_owned()),
            ("uid_map", format!("{user} {user} 1")),
            ("gid_map", format!("{group} {group} 1")),
        ] {
            fs::write(Path::new("/proc/self").join(file), text).doing("write", file)?;
        }
    }
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount::mount_change("/", private).doing("detach the mounts of", "/")?;
    for Mount { source, target, read_only } in mounts {
        mount::mount_bind_recursive(source, target).doing("mount over", target)?;
        if *read_only {
            let flags = MountFlags::BIND | MountFlags::RDONLY | locked_flags(target)?;
            mount::mount_remount(target, flags, "").doing("protect", target)?;
        }
    }
    Ok(())
}

#[expect(unsafe_code, reason = "rustix marks every `unshare` unsafe, for the sake of one flag")]
fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: the hazard is `FILES`, which splits the descriptor table. Callers never pass it.
    unsafe { rustix::thread::unshare_unsafe(flags) }
}

/// In a user namespace, a remount must repeat these flags of the mount.
fn locked_flags(target: &Path) -> Result<MountFlags> {
    let present = rustix::fs::statvfs(target).doing("read", target)?.f_flag;
    let pairs = [
        (StatVfsMountFlags::NOSUID, MountFlags::NOSUID),
        (StatVfsMountFlags::NODEV, MountFlags::NODEV),
        (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
    ];
    Ok(pairs.into_iter().filter(|(flag, _)| present.contains(*flag)).map(|(_, flag)| flag).collect())
}
