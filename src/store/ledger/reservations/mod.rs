//! Who is working on what at this moment.
//!
//! A reservation is a lock on one byte of the file `claims`, at an offset that is hashed from its subject. The
//! kernel frees it when its process ends. So no reservation outlives its holder, and a run that holds none is dead.

mod lists;
mod marks;

use std::{
    fmt::Display,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd as _, BorrowedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{Digest, RunId};

use self::marks::Marks;
pub use self::marks::StageUse;
use super::{Ledger, error::LedgerError};
use crate::base::{
    error::{Doing as _, Result},
    notice,
    os::{self, process, signals},
};

const FILE: &str = "claims";

// These subjects start with a slash, so that none is the path of an output.
const WHOLE_LEDGER: &[u8] = b"/the whole ledger";
const ANY_STAGE: &[u8] = b"/any stage";
const WAITING_FOR_LOCK: &[u8] = b"/a turn at the lock";

/// A stage with more marks than this writes them into a list.
const MOST_LOCKED_MARKS: usize = 256;

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A wait for another stage is announced after this many attempts.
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

    /// Says whether another holder has a subject. If that cannot be found out, the request that follows will fail.
    fn is_held_by_another(&self, subject: &[u8]) -> bool {
        is_held(&self.file, subject).unwrap_or(false)
    }

    /// Says whether this process was started by a stage that holds a reservation.
    fn is_inside_a_stage(&self) -> bool {
        process::ancestors()
            .into_iter()
            .any(|pid| self.is_held_by_another(&process_subject(pid.as_raw_pid())))
    }

    /// Reserves all that a stage uses. If another stage is in the way, it returns what that one has, and the
    /// reservation must be dropped.
    fn try_stage(&self, usage: &StageUse<'_>) -> Result<Option<String>> {
        let marks = Marks::of(usage);
        let is_listed = marks.own.len() > MOST_LOCKED_MARKS && self.try_list(&marks, usage)?;
        if !is_listed {
            for output in &usage.outputs {
                if !self.try_take(output.as_str().as_bytes())? {
                    return Ok(Some(format!("is writing {output}")));
                }
            }
            for mark in &marks.own {
                self.share(mark)?;
            }
        }

        // Of two stages that set their marks at once, at least one sees those of the other afterwards.
        let listed = self.listed_by_others()?;
        let is_taken =
            |subject: &[u8]| listed.contains(&offset_of(subject)) || self.is_held_by_another(subject);
        if let Some(output) = usage.outputs.iter().find(|output| is_taken(output.as_str().as_bytes())) {
            return Ok(Some(format!("is writing {output}")));
        }
        let obstacle = marks.conflicts.into_iter().find(|(mark, _)| is_taken(mark));
        match obstacle {
            // A stage's command may record stages of its own, and would wait for them for ever.
            Some((_, what)) if !self.is_inside_a_stage() => Ok(Some(what)),
            _ => Ok(None),
        }
    }
}

impl AsFd for Reservation {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn process_subject(pid: impl Display) -> Vec<u8> {
    // Hosts that share a ledger's folder have the same process ids.
    format!("/process {pid} of {:?}", rustix::system::uname().nodename()).into_bytes()
}

impl Ledger {
    /// Marks `run` as alive, and waits until no other stage has the same name, writes what this one uses, or reads
    /// what it writes. It polls, so that a signal can end the wait.
    pub fn reserve(&self, run: RunId, usage: &StageUse<'_>) -> Result<Reservation> {
        let mut attempts = 0;
        loop {
            // A stage that waits holds nothing, so no two can wait for each other.
            let reservation = Reservation::open(self.reservations_folder())?;
            let Some(obstacle) = reservation.try_stage(usage)? else {
                reservation.share(run.as_bytes())?;
                reservation.share(ANY_STAGE)?;
                reservation.share(&process_subject(std::process::id()))?;
                return Ok(reservation);
            };
            drop(reservation);

            signals::check()?;
            if attempts == SILENT_ATTEMPTS {
                notice::note(format_args!("waiting for another stage that {obstacle}"));
            }
            attempts += 1;
            // Stages that have just stood in each other's way must not come back at the same moment.
            let [fraction] = os::random();
            std::thread::sleep(RETRY_PAUSE / 2 + RETRY_PAUSE * u32::from(fraction) / 255);
        }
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

/// Returns the offset of the byte that stands for `subject`.
fn offset_of(subject: &[u8]) -> u64 {
    let hash =
        u64::from_be_bytes(*Digest::of(subject).as_bytes().first_chunk().expect("a digest has 8 bytes"));
    // An offset is signed, and the end of the range must fit into one too.
    hash >> 2
}

/// Makes a request about the lock on `subject`, and returns the kind of lock in the answer.
#[expect(unsafe_code, reason = "neither std nor rustix locks a range of a file")]
fn request(file: &File, command: libc::c_int, kind: libc::c_int, subject: &[u8]) -> io::Result<libc::c_int> {
    let mut lock = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: offset_of(subject).cast_signed(),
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
    use ledger_schema::StageName;

    use super::*;
    use crate::{base::os, store::ledger::testing::TestLedger};

    fn usage<'a>(name: &'a StageName, written: &str, read: &str) -> StageUse<'a> {
        StageUse {
            name,
            outputs: Vec::new(),
            written: vec![written.into()],
            read: vec![read.into()],
            is_fed_by_pipe: false,
        }
    }

    #[test]
    fn stages_exclude_each_other_by_name_and_by_overlapping_places() {
        let test = TestLedger::with_events(1);
        let first = "first".parse().unwrap();
        let _held =
            test.ledger.reserve(RunId::from(os::random()), &usage(&first, "/p/out/d", "/p/in/d")).unwrap();
        let obstacle = |name: &str, written, read| {
            let reservation = Reservation::open(test.ledger.reservations_folder()).unwrap();
            reservation.try_stage(&usage(&name.parse().unwrap(), written, read)).unwrap().unwrap_or_default()
        };

        assert_eq!(obstacle("other", "/p/out/dd", "/p/in"), "");
        assert_eq!(obstacle("first", "/x", "/y"), "has the name first");
        assert_eq!(obstacle("other", "/p/out/d/y", "/y"), "is writing /p/out/d");
        assert_eq!(obstacle("other", "/p/out", "/y"), "is writing in /p/out");
        assert_eq!(obstacle("other", "/x", "/p/out/d/y"), "is writing /p/out/d");
        assert_eq!(obstacle("other", "/p/in/d/y", "/y"), "is reading /p/in/d");
        assert_eq!(obstacle("other", "/p/in", "/y"), "is reading in /p/in");
    }

    #[test]
    fn a_stage_with_many_places_excludes_the_same_stages_through_a_list() {
        let test = TestLedger::with_events(1);
        let [first, other] = ["first", "other"].map(|name| name.parse().unwrap());
        let many = |name, numbers: std::ops::Range<usize>| StageUse {
            written: numbers.map(|number| format!("/p/out/{number}").into()).collect(),
            ..usage(name, "", "/p/in")
        };
        let obstacle = |usage: &StageUse<'_>| {
            let reservation = Reservation::open(test.ledger.reservations_folder()).unwrap();
            reservation.try_stage(usage).unwrap().unwrap_or_default()
        };

        let held = test.ledger.reserve(RunId::from(os::random()), &many(&first, 0..1000)).unwrap();
        assert!(held.list_path(0).exists());
        assert_eq!(obstacle(&usage(&other, "/p/out/1000", "/p/in")), "");
        assert_eq!(obstacle(&usage(&other, "/x", "/p/out/7")), "is writing /p/out/7");
        assert_eq!(obstacle(&usage(&first, "/x", "/y")), "has the name first");
        assert_eq!(obstacle(&many(&other, 1000..2000)), "");
        assert_eq!(obstacle(&many(&other, 999..2000)), "is writing /p/out/999");
        // The list of that last stage is still there, but nobody holds it.
        assert_eq!(obstacle(&usage(&other, "/p/out/1000", "/p/in")), "");

        drop(held);
        let _held = test.ledger.reserve(RunId::from(os::random()), &usage(&first, "/p/out/5", "/y")).unwrap();
        assert_eq!(obstacle(&many(&other, 0..1000)), "is writing /p/out/5");
    }

    #[test]
    fn a_reservation_marks_its_own_run_as_alive_and_no_other() {
        let test = TestLedger::with_events(1);
        let run = RunId::from(os::random());
        assert!(!test.ledger.has_running_stage());
        let _reservation = test.ledger.reserve(run, &usage(&"a".parse().unwrap(), "/o", "/i")).unwrap();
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
