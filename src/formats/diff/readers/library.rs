//! Lets another crate's reader read a blob.
//!
//! Invariant: a failing disk or a signal stays a stop, even if that crate rewords the error or passes over it. All else
//! that goes wrong in the crate, a panic too, is a fault of the file.

use std::{
    cell::Cell,
    fmt::Display,
    io::{self, Read, Seek, SeekFrom},
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, Once},
};

use crate::{
    base::error::Error,
    formats::{
        blob::Blob,
        fault::{Malformed, ReadFault, ReadResult},
    },
};

thread_local! {
    /// Whether this thread is inside [`LibrarySource::call`].
    static IS_IN_LIBRARY: Cell<bool> = const { Cell::new(false) };
}

/// As a reader, each clone has a position of its own.
#[derive(Clone)]
pub struct LibrarySource {
    pub blob: Blob,
    /// What has stopped a read by this source or by a clone of it.
    stop: Arc<Mutex<Option<Error>>>,
}

impl LibrarySource {
    pub fn of(blob: &Blob) -> Self {
        Self { blob: blob.rewound(), stop: Arc::default() }
    }

    /// Does some work in which a crate reads from this source.
    pub fn call<T>(&self, work: impl FnOnce() -> ReadResult<T>) -> ReadResult<T> {
        static QUIETING: Once = Once::new();
        QUIETING.call_once(keep_panics_off_the_terminal);

        let was_in_library = IS_IN_LIBRARY.replace(true);
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        IS_IN_LIBRARY.set(was_in_library);
        if let Some(stop) = self.stop.lock().expect("no holder of the lock panics").take() {
            return Err(ReadFault::Stop(stop));
        }
        outcome.unwrap_or(Err(Malformed::BrokeItsReader.into()))
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.blob.read_at(offset, buffer).map_err(|error| self.keep_stop(error))
    }

    fn keep_stop(&self, error: io::Error) -> io::Error {
        let words = error.to_string();
        if let ReadFault::Stop(stop) = ReadFault::from(error) {
            *self.stop.lock().expect("no holder of the lock panics") = Some(stop);
        }
        io::Error::other(words)
    }
}

fn keep_panics_off_the_terminal() {
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !IS_IN_LIBRARY.get() {
            usual_hook(panic);
        }
    }));
}

/// Takes the error of another crate's reader for a fault of the file.
pub fn refusal(error: impl Display) -> ReadFault {
    Malformed::Syntax(error.to_string()).into()
}

impl Read for LibrarySource {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.blob.read(buffer).map_err(|error| self.keep_stop(error))
    }
}

impl Seek for LibrarySource {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.blob.seek(to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_fault_of_the_file_and_an_ignored_failure_of_the_disk_is_a_stop() {
        let source = LibrarySource::of(&Blob::of("abc"));
        let panicked: ReadResult<()> = source.call(|| panic!("out of bounds"));
        assert!(matches!(panicked, Err(ReadFault::Malformed(Malformed::BrokeItsReader))));

        // The system refuses to read a folder as a file.
        let source = LibrarySource::of(&Blob::of_file(std::fs::File::open("/").unwrap(), 1));
        let ignored = source.call(|| Ok(source.read_at(0, &mut [0]).is_err()));
        assert!(matches!(ignored, Err(ReadFault::Stop(_))));
    }
}
