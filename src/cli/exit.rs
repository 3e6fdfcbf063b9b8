//! The exit codes of the command, and which of them each kind of error earns.

use crate::base::error::ErrorKind;

/// How a command ends. The variants are in order of gravity, which is not that of their codes. Where several apply,
/// the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

impl From<ErrorKind> for Exit {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Unavailable => Self::Unavailable,
            ErrorKind::Failed => Self::Failed,
            ErrorKind::BadInput => Self::BadInput,
            ErrorKind::Damaged => Self::Damaged,
        }
    }
}
