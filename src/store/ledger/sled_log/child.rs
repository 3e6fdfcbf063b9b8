//! Starts this program again for work on sled, and watches that it makes progress.

use std::{
    ffi::OsStr,
    fs::File,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use crate::base::{
    error::{Doing as _, Result},
    os::process,
};

const POLL_PAUSE: Duration = Duration::from_millis(1);

/// The child is killed when this is dropped.
pub struct SledChild {
    child: Child,
    /// The child's stdout, which grows as the work goes on.
    output: File,
}

impl SledChild {
    /// Starts `stagelog internal` with these arguments.
    pub fn start(arguments: &[&OsStr], output: File) -> Result<Self> {
        let mut command = Command::new(process::OWN_EXECUTABLE);
        command.arg("internal").args(arguments);
        // sled would otherwise find the program `sync`, and wait for every disk of the host.
        command.env("PATH", "/dev/null");
        command.stdin(Stdio::null()).stderr(Stdio::null());
        command.stdout(output.try_clone().doing("start", "stagelog")?);
        process::die_with_us(&mut command);
        Ok(Self { child: command.spawn().doing("start", "stagelog")?, output })
    }

    /// Says whether the child has ended well, and does not wait.
    pub fn has_succeeded(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(Some(status)) if status.success())
    }

    /// Waits for the child. Returns false if it has failed, or has written nothing for as long as `patience`.
    pub fn wait(&mut self, patience: Duration) -> bool {
        let mut written_bytes = 0;
        let mut last_progress = Instant::now();
        while last_progress.elapsed() < patience {
            match self.child.try_wait() {
                Ok(Some(status)) => return status.success(),
                Ok(None) => std::thread::sleep(POLL_PAUSE),
                Err(_) => return false,
            }
            let length = self.output.metadata().map_or(0, |output| output.len());
            if length > written_bytes {
                written_bytes = length;
                last_progress = Instant::now();
            }
        }
        false
    }
}

impl Drop for SledChild {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
