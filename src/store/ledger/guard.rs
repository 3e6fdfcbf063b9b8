//! Turns the two ways in which sled fails without an error into errors.
//!
//! sled may panic. It also flushes whenever an iterator is dropped, where a failure is only logged, and its next
//! flush then waits for ever.

use std::{
    cell::Cell,
    io,
    panic::{self, AssertUnwindSafe},
    sync::{Once, mpsc},
};

thread_local! {
    /// Whether sled has logged a failed flush on this thread, during the current [`call`].
    static HAS_LOGGED_FAILURE: Cell<bool> = const { Cell::new(false) };
    /// On a thread of [`call_on_own_thread`], this tells the caller to stop waiting.
    static GIVE_UP: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

/// The process's logger. It prints nothing, and only watches for sled's report of a failed flush.
struct SledLogWatcher;

impl log::Log for SledLogWatcher {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("sled")
    }

    fn log(&self, record: &log::Record<'_>) {
        // sled gives no other sign than this text. Its version is pinned.
        if self.enabled(record.metadata()) && record.args().to_string().contains("failed to flush") {
            HAS_LOGGED_FAILURE.set(true);
            if let Some(give_up) = GIVE_UP.take() {
                give_up();
            }
        }
    }

    fn flush(&self) {}
}

/// Installs the logger, and keeps sled's panics off the terminal, because they are reported as errors.
fn watch_sled() {
    log::set_logger(&SledLogWatcher).expect("there is no other logger");
    log::set_max_level(log::LevelFilter::Error);
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let is_in_sled = panic.location().is_some_and(|place| place.file().contains("/sled-"));
        if !is_in_sled {
            usual_hook(panic);
        }
    }));
}

/// Makes a call to sled. After an error, that database must be neither used nor dropped.
pub fn call<T>(call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(watch_sled);

    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    let has_logged_failure = HAS_LOGGED_FAILURE.take();
    match outcome {
        Ok(result) if !has_logged_failure => result,
        // The outcome may hold the database, which would hang as it is dropped.
        outcome => {
            std::mem::forget(outcome);
            Err(failure())
        }
    }
}

/// Like [`call`], for opening and closing. Those flush several times, and so may never return after a failure.
pub fn call_on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let alarm = sender.clone();
        GIVE_UP.set(Some(Box::new(move || {
            let _ = alarm.send(Err(failure()));
            // sled must write nothing more, for its folder is about to be replaced.
            loop {
                std::thread::park();
            }
        })));
        let _ = sender.send(call(work));
    })?;
    receiver.recv().unwrap_or_else(|_| Err(failure()))
}

pub fn failure() -> io::Error {
    io::Error::other("sled has failed")
}
