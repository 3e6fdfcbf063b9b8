//! Gives a command a new root, which has the system and what a plan lists, and nothing else of the host.

use std::{
    fs::{self, Permissions},
    io,
    net::UdpSocket,
    os::{
        fd::AsRawFd as _,
        unix::fs::{PermissionsExt as _, symlink},
    },
    path::{Path, PathBuf},
};

use rustix::mount::{self, MountFlags, UnmountFlags};

use super::{Mount, SealPlan, mounts};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    host::environment::belongings::SYSTEM_FOLDERS,
};

/// These stay writable, because a GPU's driver writes to them. They hold nobody's files.
const OF_THE_KERNEL: [&str; 3] = ["/dev", "/proc", "/sys"];

/// Unless the plan lends the host's network, the process must be in a network namespace of its own already.
pub fn set_up(plan: &SealPlan) -> Result<()> {
    if !plan.lends_network {
        raise_loopback().doing("bring up", "the loopback interface")?;
    }
    let root = NewRoot(plan.scratch.join("sealed"));
    files::create_folder(&root.0)?;
    // Only a mount point can become the root.
    mount::mount_bind(&root.0, &root.0).doing("mount over", &root.0)?;
    root.add_system()?;
    root.add_private_folders(plan.home.as_deref())?;

    let mut visible: Vec<&Mount> = plan.visible.iter().collect();
    // A folder must not cover what was mounted inside it. Of two mounts at one place, the later counts.
    visible.sort_by_key(|mount| mount.target.components().count());
    for mount in visible {
        root.add(mount)?;
    }
    // This mount is not recursive, or it would hold the new root once more.
    let own_folder = root.place(&plan.scratch);
    files::create_folder(&own_folder)?;
    mount::mount_bind(&plan.scratch, &own_folder).doing("mount over", &own_folder)?;
    for inner in mounts::table()?.into_keys() {
        if inner.starts_with(&plan.scratch) && inner != plan.scratch && !inner.starts_with(&root.0) {
            mount::mount_bind(&inner, root.place(&inner)).doing("mount over", &inner)?;
        }
    }
    root.enter()
}

/// The folder that will be the command's `/`.
struct NewRoot(PathBuf);

impl NewRoot {
    fn place(&self, absolute: &Path) -> PathBuf {
        self.0.join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    fn add_system(&self) -> Result<()> {
        for name in SYSTEM_FOLDERS {
            let folder = Path::new(name);
            // On most systems, `/bin` and `/lib` are links into `/usr`.
            if let Ok(text) = folder.read_link()
                && folder.parent() == Some(Path::new("/"))
            {
                symlink(text, self.place(folder)).doing("link", folder)?;
            } else if folder.exists() {
                let read_only = !OF_THE_KERNEL.contains(name);
                self.add(&Mount { source: folder.into(), target: folder.into(), read_only })?;
            }
        }
        Ok(())
    }

    fn add_private_folders(&self, home: Option<&Path>) -> Result<()> {
        for name in ["/tmp", "/var/tmp"] {
            let folder = self.place(Path::new(name));
            files::create_folder(&folder)?;
            fs::set_permissions(&folder, Permissions::from_mode(0o1777)).doing("write in", name)?;
        }
        self.cover_with_empty_folder(Path::new("/dev/shm"))?;
        let Some(home) = home.filter(|home| home.parent().is_some()) else { return Ok(()) };
        if SYSTEM_FOLDERS.iter().any(|folder| home.starts_with(folder)) {
            return self.cover_with_empty_folder(home);
        }
        files::create_folder(&self.place(home))
    }

    fn cover_with_empty_folder(&self, folder: &Path) -> Result<()> {
        let place = self.place(folder);
        if !place.is_dir() || files::link_at_or_above(&self.0, &place).is_some() {
            return Ok(());
        }
        mount::mount("tmpfs", &place, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, None)
            .doing("mount over", folder)
    }

    fn add(&self, mount: &Mount) -> Result<()> {
        let target = self.place(&mount.target);
        // Until the root is entered, a link leads out of it. Later it leads to the real name, which is listed too.
        // And what an earlier mount has hidden, as the project's copy hides the project, is not to be seen.
        if files::link_at_or_above(&self.0, &target).is_some() || !mount.source.exists() {
            return Ok(());
        }
        if mount.source.is_dir() {
            files::create_folder(&target)?;
        } else if !target.exists() {
            files::create_folder(files::parent(&target))?;
            fs::write(&target, "").doing("make room for", &mount.target)?;
        }
        mounts::bind(&Mount { target, ..mount.clone() })
    }

    fn enter(&self) -> Result<()> {
        std::env::set_current_dir(&self.0).doing("enter", &self.0)?;
        // The old root ends up on top of the new one, from where it is taken away.
        rustix::process::pivot_root(".", ".").doing("make a root of", &self.0)?;
        mount::unmount(".", UnmountFlags::DETACH).doing("leave", "the host's root")
    }
}

/// A new network namespace has a loopback interface, which is down.
#[expect(unsafe_code, reason = "neither std nor rustix sets the flags of an interface")]
fn raise_loopback() -> io::Result<()> {
    let socket = UdpSocket::bind(("0.0.0.0", 0))?;
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, &letter) in request.ifr_name.iter_mut().zip(b"lo") {
        *place = letter as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as libc::c_short;
    // SAFETY: this call reads one request, which outlives it.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
