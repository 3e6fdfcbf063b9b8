//! Tells a file that is not in its seeming format from a comparison that cannot go on.

use std::{fmt, io};

use crate::base::error::Error;

pub type Reading<T> = Result<T, Fault>;

#[derive(Debug)]
pub enum Fault {
    /// The bytes can still be compared as bytes.
    Malformed(String),
    /// A limit, the disk or a signal. It must never pass for a fact about the bytes.
    Stop(Error),
}

impl Fault {
    pub fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }

    pub fn past_limit(what: impl ToString) -> Self {
        Self::Stop(Error::bad_input(what).old_hint("if the file is sound, unpack it and compare the parts"))
    }
}

pub fn ensure(holds: bool, otherwise: &str) -> Reading<()> {
    if holds { Ok(()) } else { Err(Fault::malformed(otherwise)) }
}

pub trait OrMalformed<T> {
    fn or_malformed(self, cause: &str) -> Reading<T>;
}

impl<T> OrMalformed<T> for Option<T> {
    fn or_malformed(self, cause: &str) -> Reading<T> {
        self.ok_or_else(|| Fault::malformed(cause))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed(cause) => f.write_str(cause),
            Self::Stop(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Fault {}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Stop(error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Malformed(cause) => {
                Self::bad_input(cause).old_hint("the file is damaged; fetch or make it again")
            }
            Fault::Stop(error) => error,
        }
    }
}

/// A fault passes through other crates' readers inside an I/O error.
impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        Self::other(fault)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        if error.raw_os_error().is_some() || crate::base::os::signals::stopped_by().is_some() {
            return Self::Stop(Error::unavailable(format!("cannot read it: {error}")));
        }
        error.downcast().unwrap_or_else(Self::malformed)
    }
}
