//! Who is working on what at this moment.
//!
//! A reservation is a lock on one byte of the file `claims`, at an offset that is hashed from its subject. The
//! kernel frees it when its process ends. So reservations leave nothing behind, and a run that holds none is dead.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::fd::AsRawFd as _,
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{Digest, RunId, StagePath};

use super::{Ledger, error::LedgerError};
use crate::base::{
    error::{Doing as _, Result},
    notice,
    os::signals,
};

const FILE: &str = "claims";

// These subjects start with a slash, so that none is the path of an output.
const WHOLE_LEDGER: &[u8] = b"/the whole ledger";
const ANY_STAGE: &[u8] = b"/any stage";
const WAITING_FOR_LOCK: &[u8] = b"/a turn at the lock";

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A wait for an output is announced after this many attempts.
const SILENT_ATTEMPTS: u64 = 50;

/// Subjects that stay reserved until this is dropped.
pub struct Reservation {
    file: File,
    path: PathBuf,
}

impl Reservation {
    /// Opens the file in `folder`, and reserves nothing yet.
    fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let file = File::options().read(true).append(true).create(true).open(&path).doing("open", &path)?;
        Ok(Self { file, path })
    }

    /// Reserves a subject that others may hold too.
    fn share(&self, subject: &[u8]) -> Result<()> {
        request(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, subject).doing("lock", &self.path)?;
        Ok(())
    }

    /// Reserves a subject for this holder alone. Returns false if another holds it.
    fn try_take(&self, subject: &[u8]) -> Result<bool> {
        match request(&self.file, libc::F_OFD_SETLK, libc::F_WRLCK, subject) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error).doing("lock", &self.path),
        }
    }

    /// Waits until `output` can be reserved. It polls, so that a signal can end the wait.
    fn take_output(&self, output: &StagePath) -> Result<()> {
        let mut attempts = 0;
        while !self.try_take(output.as_str().as_bytes())? {
            signals::check()?;
            if attempts == SILENT_ATTEMPTS {
                notice::note(format_args!("waiting for another stage that is writing {output}"));
            }
            attempts += 1;
            std::thread::sleep(RETRY_PAUSE);
        }
        Ok(())
    }
}

impl Ledger {
    /// Marks `run` as alive, and waits until no other stage writes any of `outputs`.
    pub fn reserve<'a>(
        &self,
        run: RunId,
        outputs: impl Iterator<Item = &'a StagePath>,
    ) -> Result<Reservation> {
        let reservation = Reservation::open(self.reservations_folder())?;
        reservation.share(run.as_bytes())?;
        reservation.share(ANY_STAGE)?;
        // All stages reserve their outputs in one order, so no two can wait for each other.
        let in_order: BTreeSet<_> = outputs.collect();
        for output in in_order {
            reservation.take_output(output)?;
        }
        Ok(reservation)
    }

    /// Reserves the whole ledger, or fails at once. A server must be the only one, and `gc` cannot know what the
    /// clients of a server hold.
    pub fn reserve_whole(&self) -> Result<Reservation> {
        self.check_local()?;
        let reservation = Reservation::open(self.reservations_folder())?;
        if !reservation.try_take(WHOLE_LEDGER)? {
            return Err(LedgerError::Reserved.into());
        }
        Ok(reservation)
    }

    /// Returns whether a process of `run` is at work on a stage.
    pub fn is_alive(&self, run: RunId) -> bool {
        self.is_reserved(run.as_bytes())
    }

    pub fn has_running_stage(&self) -> bool {
        self.is_reserved(ANY_STAGE)
    }

    /// Only reads the file, so that it works on a ledger that this user cannot write.
    fn is_reserved(&self, subject: &[u8]) -> bool {
        let Ok(file) = File::open(self.reservations_folder().join(FILE)) else { return false };
        is_held(&file, subject).unwrap_or(false)
    }

    /// Waits until no writer is at work, in this process or another, and keeps it so while the file is open.
    pub fn pause(&self) -> Result<File> {
        super::lock(&self.folder)
    }

    /// Returns whether another process waits for the ledger's lock. If that cannot be found out, one may.
    pub fn is_wanted(&self) -> bool {
        let Ok(reservation) = Reservation::open(&self.folder) else { return true };
        is_held(&reservation.file, WAITING_FOR_LOCK).unwrap_or(true)
    }
}

/// Asks a server to let go of the lock of the ledger in `folder`, for as long as the result is kept.
pub(super) fn announce_wait(folder: &Path) -> Option<Reservation> {
    let reservation = Reservation::open(folder).ok()?;
    reservation.share(WAITING_FOR_LOCK).ok()?;
    Some(reservation)
}

/// Returns whether `subject` is reserved through another open file than `file`.
fn is_held(file: &File, subject: &[u8]) -> io::Result<bool> {
    let kind_in_the_way = request(file, libc::F_OFD_GETLK, libc::F_WRLCK, subject)?;
    Ok(kind_in_the_way != libc::F_UNLCK)
}

/// Makes a request about the lock on `subject`, and returns the kind of lock in the answer.
#[expect(unsafe_code, reason = "neither std nor rustix locks a range of a file")]
fn request(file: &File, command: libc::c_int, kind: libc::c_int, subject: &[u8]) -> io::Result<libc::c_int> {
    let hash =
        u64::from_be_bytes(*Digest::of(subject).as_bytes().first_chunk().expect("a digest has 8 bytes"));
    let mut lock = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        // An offset is signed, and the end of the range must fit into one too.
        l_start: (hash >> 2).cast_signed(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::os, store::ledger::testing::TestLedger};

    #[test]
    fn a_reservation_marks_its_own_run_as_alive_and_no_other() {
        let test = TestLedger::with_events(1);
        let run = RunId::from(os::random());
        assert!(!test.ledger.has_running_stage());
        let _reservation = test.ledger.reserve(run, [].into_iter()).unwrap();
        assert!(test.ledger.is_alive(run) && test.ledger.has_running_stage());
        assert!(!test.ledger.is_alive(RunId::from(os::random())));
    }

    #[test]
    fn the_whole_ledger_has_one_holder() {
        let test = TestLedger::with_events(1);
        let _first = test.ledger.reserve_whole().unwrap();
        let refusal = test.ledger.reserve_whole().err().unwrap();
        assert!(matches!(refusal.fact(), Some(LedgerError::Reserved)));
    }
}
