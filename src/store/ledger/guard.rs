//! Turns the two ways in which sled fails without an error into errors.
//!
//! It may panic. And it flushes whenever an iterator is dropped, where a failure is only logged, and its next flush
//! then waits for ever.

use std::{
    cell::Cell,
    io,
    panic::{self, AssertUnwindSafe},
    sync::{Once, mpsc},
};

thread_local! {
    static HAS_LOGGED_FAILURE: Cell<bool> = const { Cell::new(false) };
    /// Of a thread of [`apart`]: tells its caller to wait no longer.
    static GIVE_UP: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

struct Listener;

impl log::Log for Listener {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("sled")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) && record.args().to_string().contains("failed to flush") {
            HAS_LOGGED_FAILURE.set(true);
            GIVE_UP.take().into_iter().for_each(|give_up| give_up());
        }
    }

    fn flush(&self) {}
}

/// Makes a call to sled. After an error, that database must be neither used nor dropped.
pub fn call<T>(call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static LISTEN: Once = Once::new();
    LISTEN.call_once(|| {
        log::set_logger(&Listener).expect("there is no other logger");
        log::set_max_level(log::LevelFilter::Error);
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|place| place.file().contains("/sled-")) {
                usual(panic);
            }
        }));
    });
    match (panic::catch_unwind(AssertUnwindSafe(call)), HAS_LOGGED_FAILURE.take()) {
        (Ok(result), false) => result,
        (result, _) => {
            std::mem::forget(result);
            Err(failure())
        }
    }
}

/// Like [`call`], for opening and closing. Those flush several times, and so may never return.
pub fn apart<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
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
