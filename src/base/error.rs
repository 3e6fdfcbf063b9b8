//! Errors: what failed, what to try, and which exit code that earns.

use std::{fmt, io, path::Path};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How a command ends. Where several apply, the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Exit {
    /// All that was asked holds.
    Success,
    /// It could not be done here: something is absent, or there is no room.
    Unavailable,
    /// A stage failed, or something differs.
    Failed,
    /// Bad usage or bad input.
    BadInput,
    /// The ledger is damaged, untrusted or breaks its rules.
    Damaged,
}

impl Exit {
    pub fn code(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failed => 1,
            Self::BadInput => 2,
            Self::Unavailable => 3,
            Self::Damaged => 4,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub exit: Exit,
    pub message: String,
    pub hint: Option<String>,
}

impl Error {
    fn new(exit: Exit, message: impl ToString) -> Self {
        Self { exit, message: message.to_string(), hint: None }
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(Exit::Failed, message)
    }

    pub fn bad_input(message: impl ToString) -> Self {
        Self::new(Exit::BadInput, message)
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(Exit::Unavailable, message)
    }

    pub fn damaged(message: impl ToString) -> Self {
        Self::new(Exit::Damaged, message)
    }

    /// Adds the cure.
    pub fn hint(self, hint: impl ToString) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Suggests the closest of `known` as the cure for `typed`, or else lists them.
    pub fn suggest<S: AsRef<str>>(self, typed: &str, known: impl IntoIterator<Item = S>) -> Self {
        let known: Vec<S> = known.into_iter().collect();
        let known: Vec<&str> = known.iter().map(S::as_ref).collect();
        let distance = |name: &&str| strsim::osa_distance(&typed.to_lowercase(), &name.to_lowercase());
        match known.iter().copied().min_by_key(distance) {
            Some(name) if distance(&name) <= 1 + typed.len() / 4 => {
                self.hint(format!("did you mean `{name}`?"))
            }
            Some(_) => self.hint(format!("choose from {}", crate::base::terminal::some_of(&known, 24))),
            None => self,
        }
    }

    /// Puts the place before the message.
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Recasts a failure to read a file that the user named: that is their input, not our setting.
    pub fn into_bad_input(self) -> Self {
        Self { exit: Exit::BadInput, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<stagelog_replay::StoreError> for Error {
    fn from(error: stagelog_replay::StoreError) -> Self {
        Self::damaged(error).hint("`stagelog repair` rebuilds them from the journal")
    }
}

impl From<ledger_schema::InvalidText> for Error {
    fn from(error: ledger_schema::InvalidText) -> Self {
        Self::bad_input(error)
    }
}

/// Turns an I/O error into one that says what was being done to which file.
pub trait Doing<T> {
    fn doing(self, verb: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| {
            let cause: io::Error = cause.into();
            let error = Error::unavailable(format!("cannot {verb} {}: {cause}", path.as_ref().display()));
            match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    error.hint("free some space there, and try again")
                }
                io::ErrorKind::FileTooLarge if cause.raw_os_error().is_none() => {
                    error.hint("check that it is the right file; docs/reliability.md lists the limits")
                }
                io::ErrorKind::PermissionDenied => error.hint("check its owner and mode"),
                _ => error,
            }
        })
    }
}
