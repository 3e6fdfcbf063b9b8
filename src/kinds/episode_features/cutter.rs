//! Cuts a recording into episodes as its rows go by. It holds two windows of rows, and never more.

use std::{collections::VecDeque, ops::Range};

use ledger_schema::body::ExcludedEpisode;

use super::EpisodeFeatures;
use crate::{
    base::{
        error::{Error, Result},
        text::count,
    },
    formats::table::Row,
    host::arithmetic::Means,
};

/// Each is listed in the output and in an event. So many mean that a sensor is taken for a set point.
const MOST_EXCLUDED: usize = 100_000;

/// 64 MB. It bounds the memory that a time in the wrong unit can take.
const MOST_WINDOW_VALUES: usize = 8_000_000;

/// An episode, with the rows of its windows.
pub struct Episode {
    pub number: u64,
    pub set_points: Vec<f64>,
    pub times: [f64; 2],
    pub rows: Range<u64>,
    pub early_end: u64,
    pub late_start: u64,
}

pub struct Episodes {
    pub kept: Vec<Episode>,
    pub excluded: Vec<ExcludedEpisode>,
    /// For each kept episode and each sensor, that of the early window and that of the late one.
    pub means: Vec<f64>,
}

pub struct Cutter<'a> {
    settings: &'a EpisodeFeatures,
    means: Means<'a>,
    kept: Vec<Episode>,
    excluded: Vec<ExcludedEpisode>,
    open: Option<Episode>,
    /// The whole rows of the open episode's windows, as they would be if it ended now.
    early: VecDeque<f64>,
    late: VecDeque<f64>,
}

impl<'a> Cutter<'a> {
    pub fn new(settings: &'a EpisodeFeatures, means: Means<'a>) -> Self {
        let (kept, excluded, open, early, late) = Default::default();
        Self { settings, means, kept, excluded, open, early, late }
    }

    pub fn push(&mut self, row: &Row) -> Result<()> {
        self.check(row)?;
        let (time, set_points) = (row[0], &row[1..=self.settings.factors.len()]);
        let mut episode = match self.open.take() {
            Some(episode) if episode.set_points == set_points => episode,
            ended => {
                let (number, start) =
                    ended.as_ref().map_or((0, 0), |ended| (ended.number + 1, ended.rows.end));
                ended.map_or(Ok(()), |ended| self.close(ended))?;
                let set_points = set_points.to_vec();
                Episode {
                    number,
                    set_points,
                    times: [time; 2],
                    rows: start..start,
                    early_end: start,
                    late_start: start,
                }
            }
        };
        if self.early.len().max(self.late.len()) > MOST_WINDOW_VALUES {
            return Err(Error::bad_input(format!("a window has more than {MOST_WINDOW_VALUES} values"))
                .old_hint(
                    "check that the time is in seconds, or shorten `early_seconds` and `late_seconds`",
                ));
        }
        episode.times[1] = time;
        episode.rows.end += 1;
        if time < episode.times[0] + self.settings.early_seconds {
            self.early.extend(row);
            episode.early_end += 1;
        }
        self.late.extend(row);
        while self.late[0] < time - self.settings.late_seconds {
            self.late.drain(..row.len());
            episode.late_start += 1;
        }
        self.open = Some(episode);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Episodes> {
        self.open.take().map_or(Ok(()), |last| self.close(last))?;
        Ok(Episodes { kept: self.kept, excluded: self.excluded, means: self.means.finish()? })
    }

    fn check(&self, row: &Row) -> Result<()> {
        let settings = self.settings;
        if row.len() != settings.columns() {
            let (points, sensors) =
                (count(settings.factors.len(), "set point"), count(settings.sensors.len(), "sensor"));
            let (found, wanted) = (count(row.len(), "column"), settings.columns());
            return Err(Error::bad_input(format!(
                "the row has {found}, but the time, {points} and {sensors} make {wanted}"
            ))
            .old_hint("check `factors` and `sensors`"));
        }
        match (self.open.as_ref().map(|episode| episode.times[1]), row[0]) {
            (Some(last), time) if time < last => {
                Err(Error::bad_input(format!("the time falls from {last} to {time}"))
                    .old_hint("sort the rows, or give each recording a stage of its own"))
            }
            (Some(last), time) if time == last && settings.strict_time => {
                Err(Error::bad_input(format!("the time {time} repeats"))
                    .old_hint("leave out `strict_time` to allow that"))
            }
            _ => Ok(()),
        }
    }

    fn close(&mut self, episode: Episode) -> Result<()> {
        let (settings, duration) = (self.settings, episode.times[1] - episode.times[0]);
        if duration < settings.min_seconds {
            self.exclude(&episode, duration)?;
        } else if self.early.is_empty() {
            return Err(Error::bad_input(format!(
                "the time {} is too large to add `early_seconds` to",
                episode.times[0]
            ))
            .old_hint("give the time in seconds"));
        } else {
            let width = settings.columns();
            for column in 1 + settings.factors.len()..width {
                for window in [&self.early, &self.late] {
                    self.means.push(window.iter().copied().skip(column).step_by(width))?;
                }
            }
            self.kept.push(episode);
        }
        self.early.clear();
        self.late.clear();
        Ok(())
    }

    fn exclude(&mut self, episode: &Episode, duration: f64) -> Result<()> {
        let least = self.settings.min_seconds;
        if self.excluded.len() == MOST_EXCLUDED {
            return Err(Error::bad_input(format!(
                "more than {MOST_EXCLUDED} episodes are shorter than {least} s"
            ))
            .old_hint(
                "check that the columns after the time are the set points, and that the time is in seconds",
            ));
        }
        let excluded = ExcludedEpisode::builder()
            .episode(episode.number)
            .start_row(episode.rows.start)
            .end_row(episode.rows.end)
            .duration_seconds(duration)
            .reason(format!("duration_less_than_{least}"));
        self.excluded.push(excluded.build());
        Ok(())
    }
}
