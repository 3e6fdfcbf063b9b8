//! Who is working on what right now.
//!
//! A claim is a lock on one byte of the file `claims`, at an offset hashed from its subject. The
//! kernel frees it when its process ends, so claims leave nothing behind, and a run that holds none
//! is dead.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd as _,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{Digest, RunId, StagePath};

use super::Ledger;
use crate::base::{
    error::{Doing as _, Error, Result},
    notice,
    os::signals,
};

/// Claims that last until this is dropped.
pub struct Reservation {
    _file: File,
}

impl Ledger {
    /// Marks `run` as alive, and waits until no other stage writes any of `outputs`.
    pub fn claim<'a>(&self, run: RunId, outputs: impl Iterator<Item = &'a StagePath>) -> Result<Reservation> {
        let (file, path) = open(self.claims_folder())?;
        for subject in [run.as_bytes(), ANY_STAGE] {
            request(&file, libc::F_OFD_SETLK, libc::F_RDLCK, subject).doing("lock", &path)?;
        }

        // All claim in one order, so no two can wait for each other.
        for output in outputs.collect::<std::collections::BTreeSet<_>>() {
            for attempt in 0_u64.. {
                match request(&file, libc::F_OFD_SETLK, libc::F_WRLCK, output.as_str().as_bytes()) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => signals::check()?,
                    claimed => {
                        claimed.doing("lock", &path)?;
                        break;
                    }
                }
                if attempt == 50 {
                    notice::note(format_args!("waiting for another stage that is writing {output}"));
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        Ok(Reservation { _file: file })
    }

    /// For a server, which must be the only one, and for `gc`, which cannot know what a server's clients hold.
    pub fn claim_whole(&self) -> Result<Reservation> {
        self.check_local()?;
        let (file, path) = open(self.claims_folder())?;
        match request(&file, libc::F_OFD_SETLK, libc::F_WRLCK, WHOLE) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::unavailable("a server or gc is at work on this ledger")
                    .old_hint("stop it first; its clients will wait"))
            }
            claimed => claimed.doing("lock", &path).map(|_| Reservation { _file: file }),
        }
    }

    /// Whether a process of `run` is at work on a stage.
    pub fn is_alive(&self, run: RunId) -> bool {
        self.is_claimed(run.as_bytes())
    }

    pub fn has_running_stage(&self) -> bool {
        self.is_claimed(ANY_STAGE)
    }

    fn is_claimed(&self, subject: &[u8]) -> bool {
        let holder = File::open(self.claims_folder().join("claims"))
            .and_then(|file| request(&file, libc::F_OFD_GETLK, libc::F_WRLCK, subject));
        holder.is_ok_and(|kind| kind != libc::F_UNLCK)
    }

    /// Waits until no writer is at work, in this process or another, and keeps it so while the file is open.
    pub fn pause(&self) -> Result<File> {
        super::lock(&self.folder)
    }

    /// Whether another process waits for the ledger's lock.
    pub fn is_wanted(&self) -> bool {
        let waiter = open(&self.folder)
            .ok()
            .map(|(file, _)| request(&file, libc::F_OFD_GETLK, libc::F_WRLCK, WAITING));
        !matches!(waiter, Some(Ok(libc::F_UNLCK)))
    }

    /// With a spool, the ledger's file system may have no locks.
    fn claims_folder(&self) -> &Path {
        if self.spooled.is_some() { self.cache() } else { &self.folder }
    }
}

const WHOLE: &[u8] = b"/the whole ledger";
const ANY_STAGE: &[u8] = b"/any stage";
const WAITING: &[u8] = b"/a turn at the lock";

/// Asks a server to let go of the lock of the ledger in `folder`.
pub(super) fn announce_wait(folder: &Path) -> Option<Reservation> {
    let (file, _) = open(folder).ok()?;
    request(&file, libc::F_OFD_SETLK, libc::F_RDLCK, WAITING).ok().map(|_| Reservation { _file: file })
}

fn open(folder: &Path) -> Result<(File, PathBuf)> {
    let path = folder.join("claims");
    Ok((File::options().read(true).append(true).create(true).open(&path).doing("open", &path)?, path))
}

/// Makes a request about the lock on `subject`, and returns the kind of lock in the answer.
#[expect(unsafe_code, reason = "neither std nor rustix locks a range of a file")]
fn request(file: &File, command: libc::c_int, kind: libc::c_int, subject: &[u8]) -> io::Result<libc::c_int> {
    let hash =
        u64::from_be_bytes(*Digest::of(subject).as_bytes().first_chunk().expect("a digest has 8 bytes"));
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    let mut lock = libc::flock { l_type, l_whence, l_start: (hash >> 2).cast_signed(), l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}
