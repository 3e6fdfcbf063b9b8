//! Errors, as facts.
//!
//! Each module says what can go wrong in it with an enum whose variants hold the particulars: the path, the index,
//! the cause. That enum is a [`Fact`]. An [`Error`] carries any fact up through the layers, and
//! [`Error::fact`] gives it back to a caller that can do something about it.
//!
//! Invariant: only `cli` decides what the user is told to try, and with which code the program exits. The hint of
//! every fact is in `cli`, and a fact that has none there does not compile.
//!
//! Checked by `only_the_command_line_gives_hints` in `tests/structure`.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where the trouble lies. The kinds are in order of gravity: among several errors, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ErrorKind {
    /// This host could not do the work: something is absent or out of reach, or there is no room. That says
    /// nothing about the ledger or the stage.
    Unavailable,
    /// The work was done and failed: a command exited with an error, or a check did not hold.
    Failed,
    /// What the user typed or supplied is wrong.
    BadInput,
    /// The ledger is damaged, untrusted or breaks its rules.
    Damaged,
}

/// Something that went wrong. Its `Display` says what and where, and gives no advice.
pub trait Fact: std::error::Error + Hint + Send + Sync + 'static {
    fn kind(&self) -> ErrorKind;
}

/// What the user could do about an error. Only `cli` implements this trait for a fact.
pub trait Hint {
    fn hint(&self) -> Option<String>;
}

/// Any [`Fact`]. It is cheap to clone. To another process, it is sent as a [`Relayed`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Relayed", from = "Relayed")]
pub struct Error(Arc<dyn Fact>);

impl<F: Fact> From<F> for Error {
    fn from(fact: F) -> Self {
        Self(Arc::new(fact))
    }
}

impl From<Error> for Relayed {
    fn from(error: Error) -> Self {
        error.relayed()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.as_ref())
    }
}

impl Hint for Error {
    fn hint(&self) -> Option<String> {
        self.0.hint()
    }
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.0.kind()
    }

    /// Returns the fact of type `F` that this error is, or that caused it. A fact that wraps another error names
    /// it as its `source`, and so is looked through.
    pub fn fact<F: Fact>(&self) -> Option<&F> {
        let mut next = std::error::Error::source(self);
        while let Some(cause) = next {
            if let Some(fact) = cause.downcast_ref() {
                return Some(fact);
            }
            next = cause.source();
        }
        None
    }

    /// Puts a place, such as a file's name, before the message. The kind and the hint stay as they are.
    pub fn at(self, place: impl fmt::Display) -> Self {
        Wrapped::At { place: place.to_string(), source: self }.into()
    }

    /// Marks a failure to read a file that the user named. That is their input, and no fault of this host.
    pub fn into_bad_input(self) -> Self {
        Wrapped::UsersFile { source: self }.into()
    }

    /// Returns this error in the form in which it is sent to another process.
    pub fn relayed(&self) -> Relayed {
        Relayed { kind: self.kind(), message: self.to_string(), hint: self.hint() }
    }
}

/// Another error, with something that its caller knew about it.
#[derive(Debug, thiserror::Error)]
pub enum Wrapped {
    #[error("{place}: {source}")]
    At { place: String, source: Error },
    #[error("{source}")]
    UsersFile { source: Error },
}

impl Fact for Wrapped {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::At { source, .. } => source.kind(),
            Self::UsersFile { .. } => ErrorKind::BadInput,
        }
    }
}

/// An error of another stagelog process: a worker, a Slurm job or a server. It arrives already put into words.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Relayed {
    // Slurm jobs that an earlier release submitted may still be waiting, and they answer with this name.
    #[serde(rename = "exit")]
    pub kind: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
}

impl Fact for Relayed {
    fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// The operating system refused an operation on a file.
#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {}: {source}", path.display())]
pub struct FileError {
    pub verb: String,
    pub path: PathBuf,
    pub source: io::Error,
}

impl Fact for FileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// Turns an I/O error into a [`FileError`], as in `fs::read(path).doing("read", path)`.
pub trait Doing<T> {
    fn doing(self, verb: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| {
            FileError { verb: verb.to_owned(), path: path.as_ref().to_owned(), source: cause.into() }.into()
        })
    }
}

impl Fact for stagelog_replay::StoreError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Damaged
    }
}

impl Fact for ledger_schema::InvalidText {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}
