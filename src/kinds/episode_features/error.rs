//! What can be wrong with the recording of an `episode-features` stage. Each message follows the table's name, or
//! its line.

use super::cutter::{MOST_EXCLUDED, MOST_WINDOW_VALUES};
use crate::base::{
    error::{ErrorKind, Fact},
    text::count,
};

#[derive(Debug, thiserror::Error)]
pub enum EpisodeError {
    #[error(
        "the row has {}, but the time, {} and {} make {}",
        count(*found, "column"),
        count(*set_points, "set point"),
        count(*sensors, "sensor"),
        1 + set_points + sensors
    )]
    WrongColumnCount { found: usize, set_points: usize, sensors: usize },
    #[error("the time falls from {last} to {time}")]
    TimeFalls { last: f64, time: f64 },
    #[error("the time {time} repeats")]
    TimeRepeats { time: f64 },
    #[error("the time {time} is too large to add `early_seconds` to")]
    TimeTooLarge { time: f64 },
    #[error("a window has more than {MOST_WINDOW_VALUES} values")]
    WindowTooLarge,
    #[error("more than {MOST_EXCLUDED} episodes are shorter than {min_seconds} s")]
    TooManyExcluded { min_seconds: f64 },
    #[error("in episode {episode}, {feature} needs a sum that is too large for a double")]
    SumTooLarge { episode: u64, feature: String },
}

impl Fact for EpisodeError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}
