//! Cuts a recording into episodes as its rows go by. It holds two windows of rows, and never more.
//!
//! A row has the time, then the set points, then the sensors.

use std::{collections::VecDeque, ops::Range};

use ledger_schema::body::ExcludedEpisode;

use super::{EpisodeError, EpisodeFeatures};
use crate::{base::error::Result, formats::table::NumberRow, host::arithmetic::Means};

/// Each excluded episode is listed in the output and in an event. More than this many mean that a sensor is taken
/// for a set point.
pub const MOST_EXCLUDED: usize = 100_000;

/// This many values take 64 MB. The limit bounds the memory that a time in the wrong unit can take.
pub const MOST_WINDOW_VALUES: usize = 8_000_000;

/// A stretch of rows in which no set point changes.
pub struct Episode {
    /// The episode's position in the recording, where excluded episodes count too.
    pub number: u64,
    pub set_points: Vec<f64>,
    pub first_time: f64,
    pub last_time: f64,
    pub rows: Range<u64>,
    /// The first row after the early window.
    pub early_end: u64,
    /// The first row of the late window.
    pub late_start: u64,
}

impl Episode {
    /// Returns an episode with no rows yet.
    fn starting_at(number: u64, row: u64, time: f64, set_points: &[f64]) -> Self {
        Self {
            number,
            set_points: set_points.to_vec(),
            first_time: time,
            last_time: time,
            rows: row..row,
            early_end: row,
            late_start: row,
        }
    }
}

/// All that a recording was cut into.
pub struct Episodes {
    pub kept: Vec<Episode>,
    pub excluded: Vec<ExcludedEpisode>,
    /// For each kept episode and each sensor, the mean of the early window and then that of the late one.
    pub means: Vec<f64>,
}

pub struct Cutter<'a> {
    settings: &'a EpisodeFeatures,
    means: Means<'a>,
    kept: Vec<Episode>,
    excluded: Vec<ExcludedEpisode>,
    /// The episode of the latest row.
    open: Option<Episode>,
    /// The whole rows of the open episode's early window, one after another.
    early: VecDeque<f64>,
    /// The whole rows that would be the open episode's late window if it ended with the latest row.
    late: VecDeque<f64>,
}

impl<'a> Cutter<'a> {
    pub fn new(settings: &'a EpisodeFeatures, means: Means<'a>) -> Self {
        Self {
            settings,
            means,
            kept: Vec::new(),
            excluded: Vec::new(),
            open: None,
            early: VecDeque::new(),
            late: VecDeque::new(),
        }
    }

    /// Takes the next row of the recording.
    pub fn push(&mut self, row: &NumberRow) -> Result<()> {
        self.check(row)?;
        let time = row[0];
        let set_points = &row[1..=self.settings.factors.len()];
        let mut episode = match self.open.take() {
            Some(episode) if episode.set_points == set_points => episode,
            Some(ended) => {
                let next = Episode::starting_at(ended.number + 1, ended.rows.end, time, set_points);
                self.close(ended)?;
                next
            }
            None => Episode::starting_at(0, 0, time, set_points),
        };
        if self.early.len().max(self.late.len()) > MOST_WINDOW_VALUES {
            return Err(EpisodeError::WindowTooLarge.into());
        }

        episode.last_time = time;
        episode.rows.end += 1;
        if time < episode.first_time + self.settings.early_seconds {
            self.early.extend(row);
            episode.early_end += 1;
        }
        self.late.extend(row);
        // The first value of the late window is the time of its oldest row.
        while self.late[0] < time - self.settings.late_seconds {
            self.late.drain(..row.len());
            episode.late_start += 1;
        }
        self.open = Some(episode);
        Ok(())
    }

    /// Ends the last episode.
    pub fn finish(mut self) -> Result<Episodes> {
        if let Some(last) = self.open.take() {
            self.close(last)?;
        }
        Ok(Episodes { kept: self.kept, excluded: self.excluded, means: self.means.finish()? })
    }

    fn check(&self, row: &NumberRow) -> Result<(), EpisodeError> {
        if row.len() != self.settings.columns() {
            return Err(EpisodeError::WrongColumnCount {
                found: row.len(),
                set_points: self.settings.factors.len(),
                sensors: self.settings.sensors.len(),
            });
        }
        let Some(open) = &self.open else { return Ok(()) };
        let time = row[0];
        if time < open.last_time {
            return Err(EpisodeError::TimeFalls { last: open.last_time, time });
        }
        if time == open.last_time && self.settings.strict_time {
            return Err(EpisodeError::TimeRepeats { time });
        }
        Ok(())
    }

    fn close(&mut self, episode: Episode) -> Result<()> {
        let duration = episode.last_time - episode.first_time;
        if duration < self.settings.min_seconds {
            self.exclude(&episode, duration)?;
        } else {
            self.keep(episode)?;
        }
        self.early.clear();
        self.late.clear();
        Ok(())
    }

    fn keep(&mut self, episode: Episode) -> Result<()> {
        // The first row is in the early window, unless adding `early_seconds` to its time was lost in rounding.
        if self.early.is_empty() {
            return Err(EpisodeError::TimeTooLarge { time: episode.first_time }.into());
        }
        let width = self.settings.columns();
        let first_sensor = 1 + self.settings.factors.len();
        for column in first_sensor..width {
            for window in [&self.early, &self.late] {
                self.means.push(window.iter().copied().skip(column).step_by(width))?;
            }
        }
        self.kept.push(episode);
        Ok(())
    }

    fn exclude(&mut self, episode: &Episode, duration: f64) -> Result<()> {
        let min_seconds = self.settings.min_seconds;
        if self.excluded.len() == MOST_EXCLUDED {
            return Err(EpisodeError::TooManyExcluded { min_seconds }.into());
        }
        let excluded = ExcludedEpisode::builder()
            .episode(episode.number)
            .start_row(episode.rows.start)
            .end_row(episode.rows.end)
            .duration_seconds(duration)
            .reason(format!("duration_less_than_{min_seconds}"));
        self.excluded.push(excluded.build());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::arithmetic::Calculator;

    fn cut(rows: &[[f64; 3]]) -> Result<Episodes> {
        let settings = "source = 't'\nfactors = [{ name = 'gas' }]\nsensors = 1\nstrict_time = true\n\
                        min_seconds = 2\nearly_seconds = 2\nlate_seconds = 1";
        let settings = toml::from_str(settings).unwrap();
        let calculator = Calculator::start(None, None)?;
        let mut cutter = Cutter::new(&settings, calculator.means());
        for row in rows {
            cutter.push(row)?;
        }
        cutter.finish()
    }

    #[test]
    fn a_new_set_point_starts_an_episode_and_a_short_one_is_excluded() {
        let rows = [[0., 1., 9.], [1., 5., 1.], [2., 5., 2.], [3., 5., 4.], [4., 5., 8.]];
        let Episodes { kept, excluded, means } = cut(&rows).unwrap();
        assert_eq!(excluded.len(), 1);
        assert_eq!((kept[0].number, kept[0].rows.clone()), (1, 1..5));
        assert_eq!(means, [1.5, 6.0]);
    }

    #[test]
    fn time_may_neither_fall_nor_strictly_repeat() {
        let refusal = |time| cut(&[[2., 0., 0.], [time, 0., 0.]]).err().unwrap().to_string();
        assert_eq!(refusal(1.0), "the time falls from 2 to 1");
        assert_eq!(refusal(2.0), "the time 2 repeats");
    }
}
