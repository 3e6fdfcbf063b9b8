//! Hints for the kinds that acquire data, compute its features and split it.

use crate::{
    base::{error::Hint, text::some_of},
    cli::hints::closest,
    kinds::{
        AcquireError, EpisodeError, MaskError, SplitError, SplitSummaryError, WindowError,
        data_set::DataSetError,
    },
};

impl Hint for AcquireError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::LinkToItself { .. } => "choose another `out`",
            Self::NotStored | Self::StoredCopyUnusable { .. } => "`replay --refetch` downloads it again",
            Self::DownloadVanished { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for DataSetError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::BrokenZip { .. } | Self::RepeatedName { .. } => Some("fetch or pack it again".into()),
            Self::NotOneFile { names, .. } => Some(format!("name one as `table`: {}", some_of(names, 10))),
            Self::NoSuchFile { name, known, .. } => closest(name, known),
            Self::AmbiguousName { .. } => Some("keep only one of them".into()),
        }
    }
}

impl Hint for WindowError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::TooFewLabels { .. } => "columns are numbered from 0",
            Self::UnknownLevel { .. } => "correct the value, or add the level to `factors`",
            Self::WrongSampleCount { .. } => "check the row, and this sensor's `rate`",
            Self::WrongRowCount { .. } => "every file needs one row for each cycle",
            Self::SumTooLarge { .. } => "rows of numbers are counted from 0",
            Self::NotAnInteger { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for EpisodeError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::WrongColumnCount { .. } => "check `factors` and `sensors`",
            Self::TimeFalls { .. } => "sort the rows, or give each recording a stage of its own",
            Self::TimeRepeats { .. } => "leave out `strict_time` to allow that",
            Self::TimeTooLarge { .. } => "give the time in seconds",
            Self::WindowTooLarge => {
                "check that the time is in seconds, or shorten `early_seconds` and `late_seconds`"
            }
            Self::TooManyExcluded { .. } => {
                "check that the columns after the time are the set points, and that the time is in seconds"
            }
            Self::SumTooLarge { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for SplitError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::LevelsUnknown => "give them, as in `levels = [3, 4]`",
            Self::MasksNameTaken => "rename it",
            Self::CombinationCount { .. } | Self::WrongShapes { .. } | Self::OutsideLevels { .. } => {
                return None;
            }
        };
        Some(hint.into())
    }
}

impl Hint for MaskError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoList { .. } => "give `source`, `unseen` and `seen`",
            Self::Faulty { .. } => "check that the masks were made with the same `dataset` and constants",
            Self::NotJson { .. } | Self::NotOneFlagEach { .. } | Self::NotARow { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for SplitSummaryError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Unreadable { .. } | Self::NotASplit { .. } => {
                Some("`splits` lists the JSON outputs of split stages".into())
            }
        }
    }
}
