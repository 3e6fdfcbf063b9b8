//! Lets a command read the host's files, and keeps it from changing any.
//!
//! All mounts are made read-only, which is what protects the files. But many sound programs write caches and temporary
//! files, and would then fail. So the folders where users keep things also get an overlay, which takes such writes
//! and is thrown away.

use std::{
    collections::BTreeSet,
    ffi::CString,
    fs,
    os::{
        fd::{AsRawFd as _, OwnedFd},
        unix::fs::{MetadataExt as _, chown},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    mount::{self, MountFlags},
};

use super::mounts;
use crate::{
    base::{
        error::{Doing as _, Result},
        os::{files, sockets},
    },
    host::environment::belongings,
};

/// Besides the system's folders, these belong to its services, and get no overlay.
const FOLDERS_OF_SERVICES: [&str; 3] = ["/boot", "/run", "/var"];

/// A place that is held open, so that it can be reached after a mount has covered its path.
struct HeldPlace(OwnedFd);

impl HeldPlace {
    fn open(path: &Path) -> rustix::io::Result<Self> {
        rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(Self)
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// The folders that can take what is written to overlays, in the order in which they are tried.
struct LayerRooms([HeldPlace; 2]);

pub fn set_up(scratch: &Path) -> Result<()> {
    // As a mount of its own, this folder can stay writable while the rest of its file system is not.
    mount::mount_bind(scratch, scratch).doing("mount over", scratch)?;
    let rooms = LayerRooms::make_in(scratch)?;
    let own_folder = HeldPlace::open(scratch).doing("open", scratch)?;
    // The kernel's own file systems hold nobody's files, and a GPU's driver writes to them.
    let is_of_kernel = |point: &Path| {
        let is_pseudo = ["/proc", "/sys", "/dev"].iter().any(|folder| point.starts_with(folder));
        is_pseudo && belongings::is_operating_system(point)
    };
    mounts::protect(|point| !point.starts_with(scratch) && !is_of_kernel(point))?;

    let mut places = places_to_cover()?;
    places.retain(|place| !place.starts_with(scratch));
    // A place that this user cannot reach needs no overlay.
    let held: Vec<_> =
        places.iter().filter_map(|place| Some((place, HeldPlace::open(place).ok()?))).collect();
    let mut covered: Vec<&Path> = Vec::new();
    for (number, (place, original)) in held.iter().enumerate() {
        if rooms.overlay(original, place, number) {
            covered.push(place);
        } else if covered.iter().any(|folder| place.starts_with(folder)) {
            // An overlay has neither the mounts nor the live sockets below it. This one may have gone meanwhile.
            let _ = mount::mount_bind_recursive(original.path(), place.as_path());
        }
    }
    mount::mount_bind(own_folder.path(), scratch).doing("mount over", scratch)?;
    mounts::make_writable(scratch)
}

/// Returns the folders where users keep things, with all mount points and sockets in those, the outermost first.
fn places_to_cover() -> Result<BTreeSet<PathBuf>> {
    let mut places: BTreeSet<PathBuf> = mounts::table()?.into_keys().collect();
    places.extend(fs::read_dir("/").doing("read", "/")?.flatten().map(|entry| entry.path()));
    places.extend(sockets::listening_paths().into_iter().map(PathBuf::from));
    places.retain(|place| {
        let is_of_service = FOLDERS_OF_SERVICES.iter().any(|folder| place.starts_with(folder));
        place != Path::new("/")
            && !is_of_service
            && !belongings::is_operating_system(place)
            && !place.is_symlink()
    });

    // Without root's rights, no overlay can be put on a folder with mounts in it, or copy a folder of another user.
    // So the folders that matter most get one of their own.
    let usual = [Path::new("/dev/shm"), Path::new("/var/tmp"), &std::env::home_dir().unwrap_or_default()];
    places.extend(
        usual
            .iter()
            .filter_map(|folder| folder.canonicalize().ok())
            .filter(|folder| folder.parent().is_some()),
    );
    Ok(places)
}

impl LayerRooms {
    /// Not every file system can take an overlay's writes, so the second room is in memory.
    fn make_in(scratch: &Path) -> Result<Self> {
        let on_disk = scratch.join("layers");
        let in_memory = scratch.join("layers-in-memory");
        files::create_folder(&on_disk)?;
        files::create_folder(&in_memory)?;
        mount::mount("tmpfs", &in_memory, "tmpfs", MountFlags::empty(), None)
            .doing("mount over", &in_memory)?;
        let hold = |room: &Path| HeldPlace::open(room).doing("open", room);
        Ok(Self([hold(&on_disk)?, hold(&in_memory)?]))
    }

    /// Puts an overlay of the `original` folder at `place`, and says whether this host allows that.
    fn overlay(&self, original: &HeldPlace, place: &Path, number: usize) -> bool {
        let Ok(metadata) = original.path().metadata() else { return false };
        if !metadata.is_dir() {
            return false;
        }
        // Unless an overlay is volatile, its end syncs the whole disk. Only root may use the usual attributes.
        let options = if rustix::process::geteuid().is_root() { "volatile" } else { "volatile,userxattr" };
        self.0.iter().any(|room| {
            let upper = room.path().join(number.to_string());
            let work = room.path().join(format!("{number}-work"));
            if fs::create_dir(&upper).is_err() || fs::create_dir(&work).is_err() {
                return false;
            }
            // The overlay's top folder shows the mode and owner of this one. Only root can give it away.
            let _ = fs::set_permissions(&upper, metadata.permissions());
            let _ = chown(&upper, Some(metadata.uid()), Some(metadata.gid()));
            let layers = format!(
                "lowerdir={},upperdir={},workdir={},{options}",
                original.path().display(),
                upper.display(),
                work.display()
            );
            let layers = CString::new(layers).expect("these paths have no NUL");
            mount::mount("overlay", place, "overlay", MountFlags::empty(), layers.as_c_str()).is_ok()
        })
    }
}
