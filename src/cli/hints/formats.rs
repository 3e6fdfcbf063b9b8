//! Hints for the errors of the readers of files and their comparison.

use super::closest;
use crate::{
    base::error::Hint,
    formats::{
        diff::version::UnknownContentVersion,
        fault::{Malformed, ReadLimit, StoppedRead},
        loaded_file::LoadedFileError,
        metrics::MetricsFileError,
        onnx::OnnxFileError,
        pt::PtError,
        sheet::SheetError,
        table::NumberTableError,
        tensors::TensorFileError,
        values::ValueFileError,
    },
};

const COMMAS: &str =
    "a comma may mark decimals or thousands; save the file with decimal points, and no thousands marks";
const GAP: &str = "fill in the value: a gap is not taken for 0";

/// However a file is malformed, the cure is the same.
impl Hint for Malformed {
    fn hint(&self) -> Option<String> {
        Some("the file is damaged; fetch or make it again".into())
    }
}

impl Hint for ReadLimit {
    fn hint(&self) -> Option<String> {
        match self {
            Self::UnorderedRows => Some("sort the rows in the stage, and leave out `unordered`".into()),
            Self::BatchSize => Some("write the table in smaller batches, or as Parquet".into()),
            Self::CellSize => Some("keep such a value in a file of its own".into()),
            Self::ArchiveDepth { .. }
            | Self::Expansion { .. }
            | Self::Members { .. }
            | Self::RowLength
            | Self::RowCells { .. }
            | Self::PickleSteps { .. }
            | Self::PickleSize => Some("if the file is sound, unpack it and compare the parts".into()),
        }
    }
}

impl Hint for StoppedRead {
    fn hint(&self) -> Option<String> {
        None
    }
}

impl Hint for LoadedFileError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NotText { .. } => Some("save it as UTF-8".into()),
        }
    }
}

impl Hint for OnnxFileError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::LfsPointer => "run `git lfs pull`",
            Self::Undecodable | Self::Incomplete | Self::WeightsOutside { .. } => "fetch or export it again",
            Self::NotNumeric { .. } => {
                "export the model with numeric inputs and outputs, and run ONNX's shape inference on it"
            }
        };
        Some(hint.into())
    }
}

impl Hint for PtError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::UnsupportedDtype { .. } => Some("save it as another type".into()),
        }
    }
}

impl Hint for SheetError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoColumn { name, header, .. } => return closest(name, header),
            Self::RepeatedColumn { .. } => "rename one",
            Self::WideRow { .. } => COMMAS,
            Self::EmptyValue { .. } => GAP,
            Self::NotANumber { text, .. } if text.contains(',') => COMMAS,
            Self::NotANumber { .. } => "write the number alone, with no unit",
        };
        Some(hint.into())
    }
}

impl Hint for NumberTableError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Unreadable { .. } | Self::LongLine | Self::NoRows => return None,
            Self::Ragged { .. } => "every row needs the same number of values",
            Self::MisplacedColumn { .. } => {
                "list `factors` and `sensors` in the order of the columns, which count from 0"
            }
            Self::EmptyCell { .. } => GAP,
            Self::NotFinite { is_gzip: true, .. } => "the file is gzipped; unpack it, or make it a zip",
            Self::NotFinite { text, .. } => hint_for_cell(text),
        };
        Some(hint.into())
    }
}

/// Guesses from the text of a cell why it is not a number.
fn hint_for_cell(text: &str) -> &'static str {
    if text.contains(' ') {
        "separate all cells in one way, and write no thousands marks"
    } else if text.contains(',') || text.starts_with('"') {
        COMMAS
    } else if text.contains('\0') {
        "if this is UTF-16 with no byte-order mark, save it as UTF-8"
    } else {
        "correct the value; columns are numbered from 0"
    }
}

impl Hint for TensorFileError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::WrongSize { .. }
            | Self::NotIntegers { .. }
            | Self::NoTensor { .. }
            | Self::Unreadable(_)
            | Self::Invalid(_)
            | Self::WrongLength => None,
        }
    }
}

impl Hint for UnknownContentVersion {
    fn hint(&self) -> Option<String> {
        Some("upgrade stagelog".to_owned())
    }
}

impl Hint for ValueFileError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoSuchKey { key, known } => return closest(key, known),
            Self::Syntax { .. } | Self::NoTable => {
                "a file is read as JSON or TOML if its name ends so, and otherwise as YAML"
            }
            Self::RepeatedKey { .. } => "keep one of the two",
            Self::SeveralDocuments => "keep each in a file of its own",
            Self::TooLarge => "keep the parameters or metrics in a smaller file of their own",
            Self::Unwritable { .. } => "write it into the file yourself",
        };
        Some(hint.into())
    }
}

impl Hint for MetricsFileError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::TooMany | Self::TooLong => "list that file under `out`, and write a summary for `metrics`",
            Self::NoValues => r#"write names with numbers, as in {"accuracy": 0.93}"#,
            Self::Repeated { .. } => "rename one of them",
            Self::NoHeader => "start the file with a row of names",
            Self::WideRow { .. } | Self::AmbiguousComma { .. } => COMMAS,
        };
        Some(hint.into())
    }
}
