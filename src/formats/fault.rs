//! Why a file could not be read in its seeming format.
//!
//! Invariant: a file that is [`Malformed`] can still be compared as bytes, but a limit, a failing disk or a signal
//! stops the work. Those must never pass for a fact about the bytes, or a content digest would depend on them.

use std::io;

use jiter::JiterError;
use zip::{CompressionMethod, result::ZipError};

use crate::base::{
    error::{Error, ErrorKind, Fact},
    os::signals,
};

pub type ReadResult<T> = Result<T, ReadFault>;

#[derive(Debug, thiserror::Error)]
pub enum ReadFault {
    /// The bytes break the rules of their format.
    #[error("{0}")]
    Malformed(Malformed),
    /// A limit, the disk or a signal has stopped the reading.
    #[error("{0}")]
    Stop(Error),
}

/// How the bytes of a file break the rules of its format, or what in them we cannot read. Each message goes on
/// from "because".
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("it is cut short")]
    CutShort,
    #[error("other bytes follow its end")]
    TrailingBytes,
    #[error("it is nested too deep")]
    TooDeep,
    /// Another crate's reader has refused the bytes with an I/O error that did not come from the system.
    #[error("{0}")]
    Undecodable(io::Error),
    /// A parser has refused the text, in these words.
    #[error("it has an error: {0}")]
    Syntax(String),
    /// The file has this, and its reader cannot make sense of it.
    #[error("it has {0}")]
    Unsupported(&'static str),
    #[error("it is so damaged that its reader gave up")]
    BrokeItsReader,

    #[error("{0}")]
    Zip(ZipError),
    #[error("a member does not match its checksum")]
    MemberChecksum,
    #[error("a member has no data")]
    MemberWithoutData,
    #[error("two members have one name")]
    RepeatedMember,
    #[error("it is encrypted")]
    Encrypted,
    #[error("it is compressed with {method}")]
    UnknownCompression { method: CompressionMethod },
    #[error("it has bytes that it does not list")]
    UnlistedBytes,
    #[error("a hard link leads nowhere")]
    DanglingHardLink,
    #[error("it has a sparse member in the POSIX form")]
    PosixSparseMember,
    #[error("a member has over 1 MiB of headers")]
    LongMemberHeaders,

    #[error("{0:?}")]
    Csv(csv::ErrorKind),
    #[error("a quote is not closed, or text follows it in its cell")]
    StrayQuote,
    #[error("it has an error: {0}")]
    Json(JiterError),
    #[error("it is longer than 32 MiB")]
    LongJson,
    #[error("it has too many values")]
    TooManyValues,

    #[error("a tensor has too many axes, or no usable type")]
    UnusableTensor,
    #[error("a tensor's shape overflows")]
    ShapeOverflow,
    #[error("a tensor's strides do not fit its shape")]
    StridesMisfit,
    #[error("a tensor's strides overflow")]
    StridesOverflow,
    #[error("a tensor reaches past its data")]
    TensorPastData,
    #[error("a tensor's shape does not fit its data")]
    ShapeMisfit,

    #[error("{0}")]
    SafetensorsHeader(serde_json::Error),
    #[error("a tensor ends before it starts")]
    BackwardOffsets,
    #[error("its tensors do not fill it")]
    UnfilledByTensors,

    #[error("its version is unknown")]
    NumpyVersion,
    #[error("its header is unreadable")]
    NumpyHeader,
    #[error("its length is not what its header says")]
    NumpyLength,
    #[error("it holds pickled objects")]
    NumpyObjects,
    #[error("it has too many axes")]
    NumpyAxes,

    #[error("its pickle is broken")]
    BrokenPickle,
    #[error("its pickle has the unknown opcode {opcode:#04x}")]
    UnknownOpcode { opcode: u8 },
    #[error("its pickle is cut short, or longer than 64 MiB")]
    PickleCutShort,
    #[error("its pickle is nested too deep")]
    PickleTooDeep,
    #[error("it has an array of an unknown size")]
    UnknownArraySize,
    #[error("a set has no items")]
    SetWithoutItems,
    #[error("it has no pickle")]
    NoPickle,
    #[error("it is big-endian")]
    BigEndian,
    #[error("it lists an unknown storage")]
    UnknownStorage,
    #[error("a storage is missing")]
    MissingStorage,

    #[error("it is no protocol buffer")]
    NotProtobuf,
    #[error("a number is too long")]
    LongVarint,
    #[error("a name is too long")]
    LongName,
    #[error("a name is not UTF-8")]
    NameNotUtf8,
    #[error("it has more than 4 million fields")]
    TooManyFields,
    #[error("it lacks its graph or its operator sets")]
    IncompleteModel,
    #[error("a tensor's values are not packed")]
    UnpackedValues,
    #[error("an offset is no number")]
    BadOffset,
    #[error("its weights lie outside its folder")]
    WeightsOutside,
}

impl Fact for Malformed {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A limit on the work that one file may cause. A file that passes one may well be sound.
#[derive(Debug, thiserror::Error)]
pub enum ReadLimit {
    #[error("its archives are nested more than {most} deep")]
    ArchiveDepth { most: u8 },
    #[error("it expands to more than {most} times its size")]
    Expansion { most: u64 },
    #[error("it has more than {most} members")]
    Members { most: usize },
    #[error("a row is longer than 16 MiB, or a quote is not closed")]
    RowLength,
    #[error("a row has more than {most} cells")]
    RowCells { most: usize },
    #[error("its rows take more than 512 MiB to sort")]
    UnorderedRows,
    #[error("a cell takes more than 128 MiB")]
    CellSize,
    #[error("a batch of rows takes more than 2 GiB")]
    BatchSize,
    #[error("its pickle has more than {most} steps")]
    PickleSteps { most: usize },
    #[error("its pickle expands to more than 256 MiB")]
    PickleSize,
}

impl Fact for ReadLimit {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// The system or a signal has stopped a read from a file that was already open.
#[derive(Debug, thiserror::Error)]
#[error("cannot read it: {cause}")]
pub struct StoppedRead {
    cause: io::Error,
}

impl Fact for StoppedRead {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// Fails with `otherwise` unless a rule of the format holds.
#[inline]
pub fn ensure(holds: bool, otherwise: Malformed) -> ReadResult<()> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

impl From<Malformed> for ReadFault {
    fn from(cause: Malformed) -> Self {
        Self::Malformed(cause)
    }
}

impl From<ReadLimit> for ReadFault {
    fn from(limit: ReadLimit) -> Self {
        Self::Stop(limit.into())
    }
}

impl From<Error> for ReadFault {
    fn from(error: Error) -> Self {
        Self::Stop(error)
    }
}

impl From<ReadFault> for Error {
    fn from(fault: ReadFault) -> Self {
        match fault {
            ReadFault::Malformed(cause) => cause.into(),
            ReadFault::Stop(error) => error,
        }
    }
}

/// A fault passes through other crates' readers inside an I/O error.
impl From<ReadFault> for io::Error {
    fn from(fault: ReadFault) -> Self {
        Self::other(fault)
    }
}

impl From<io::Error> for ReadFault {
    fn from(error: io::Error) -> Self {
        // After a signal every read fails, and another crate's reader may have reworded that failure.
        if error.raw_os_error().is_some() || signals::stopped_by().is_some() {
            return Self::Stop(StoppedRead { cause: error }.into());
        }
        match error.downcast::<Self>() {
            Ok(fault) => fault,
            Err(error) => Malformed::Undecodable(error).into(),
        }
    }
}

impl From<ZipError> for ReadFault {
    fn from(error: ZipError) -> Self {
        match error {
            ZipError::Io(error) => error.into(),
            other => Malformed::Zip(other).into(),
        }
    }
}

impl From<csv::Error> for ReadFault {
    fn from(error: csv::Error) -> Self {
        match error.into_kind() {
            csv::ErrorKind::Io(error) => error.into(),
            other => Malformed::Csv(other).into(),
        }
    }
}

impl From<JiterError> for ReadFault {
    fn from(error: JiterError) -> Self {
        Malformed::Json(error).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_still_a_stop_after_passing_through_an_io_error() {
        let carried = io::Error::from(ReadFault::from(ReadLimit::RowLength));
        let ReadFault::Stop(error) = ReadFault::from(carried) else { panic!("the limit was lost") };
        assert!(matches!(error.fact(), Some(ReadLimit::RowLength)));
    }

    #[test]
    fn only_an_error_of_the_system_says_nothing_about_the_bytes() {
        assert!(matches!(ReadFault::from(io::Error::from_raw_os_error(libc::EIO)), ReadFault::Stop(_)));
        assert!(matches!(ReadFault::from(io::Error::other("bad block")), ReadFault::Malformed(_)));
    }
}
