//! Chooses the steps, nodes and tables that a user asks for.

use std::{collections::BTreeSet, str::FromStr};

use super::{Profile, TASKS, Table, number::Number};
use crate::base::{
    error::{Error, Result},
    notice,
    text::{count, some_of},
};

/// 16 TiB, and 64 cards at full load.
const MOST_GPU_MIB: f64 = (1 << 24) as f64;
const MOST_GPU_PERCENT: f64 = 6400.0;

const GPU_COLUMNS: [(&str, f64); 2] = [("GPUMemMB", MOST_GPU_MIB), ("GPUUtilization", MOST_GPU_PERCENT)];

/// Whether no GPU could give this value.
pub(super) fn is_junk(column: &str, value: Number) -> bool {
    let value = value.to_f64();
    GPU_COLUMNS.iter().any(|&(own, most)| own == column && value != 0.0 && !(1e-6..=most).contains(&value))
}

/// A job, and some of its steps or else all.
#[derive(Clone, Default)]
pub struct JobSteps {
    pub job: Option<u64>,
    pub steps: BTreeSet<String>,
}

impl FromStr for JobSteps {
    type Err = String;

    /// `42`, `42.batch` or `42.0,42.1`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (mut chosen, mut is_whole) = (Self::default(), false);
        for item in text.split(',').map(str::trim) {
            let (job, step) = item.split_once('.').map_or((item, None), |(job, step)| (job, Some(step)));
            let job = job
                .parse()
                .ok()
                .filter(|_| step != Some(""))
                .ok_or(format!("{item:?} is not a job such as 42, 42.0 or 42.batch"))?;
            if chosen.job.replace(job).is_some_and(|earlier| earlier != job) {
                return Err("a profile is of one job; give the others a command each".to_owned());
            }
            chosen.steps.extend(step.map(str::to_owned));
            is_whole |= step.is_none();
        }
        chosen.steps.retain(|_| !is_whole);
        Ok(chosen)
    }
}

impl JobSteps {
    pub fn covers(&self, step: &str) -> bool {
        self.steps.is_empty() || self.steps.contains(step)
    }
}

pub struct Query<'a> {
    pub steps: &'a JobSteps,
    pub node: Option<&'a str>,
    /// Such as `Tasks`, `Task_3` or `Energy`.
    pub series: &'a str,
}

/// A table that has rows, and where it is.
#[derive(Clone, Copy)]
pub(super) struct Located<'a> {
    pub step: &'a str,
    pub node: &'a str,
    pub task: Option<&'a str>,
    pub table: &'a Table,
}

/// Some tables of one series. There is at least one.
pub struct Selection<'a> {
    pub(super) series: &'a str,
    pub(super) tables: Vec<Located<'a>>,
}

impl Profile {
    pub(super) fn tables<'a>(&'a self, series: &str) -> impl Iterator<Item = Located<'a>> {
        let nodes =
            self.0.iter().flat_map(|(step, nodes)| nodes.iter().map(move |(name, node)| (step, name, node)));
        let tables = nodes.flat_map(move |(step, node, content)| {
            content.series.get(series).into_iter().flatten().map(move |(task, table)| Located {
                step,
                node,
                task: task.as_deref(),
                table,
            })
        });
        tables.filter(|located| located.table.rows() > 0)
    }

    /// The series that have samples in these steps.
    pub fn series(&self, steps: &JobSteps) -> BTreeSet<&str> {
        let nodes = self.0.values().flat_map(|nodes| nodes.values());
        let mut names: BTreeSet<_> = nodes.flat_map(|node| node.series.keys()).map(String::as_str).collect();
        names.retain(|series| self.tables(series).any(|located| steps.covers(located.step)));
        names
    }

    pub fn check_has(&self, steps: &JobSteps) -> Result<()> {
        steps.steps.iter().find(|&step| !self.0.contains_key(step)).map_or(Ok(()), |step| {
            Err(Error::bad_input(format!("the profile has no step {step}"))
                .old_hint(format!("it has {}", some_of(&Vec::from_iter(self.0.keys()), 24))))
        })
    }

    pub fn select(&self, query: &Query<'_>) -> Result<Selection<'_>> {
        self.check_has(query.steps)?;
        let asked = query.series.to_lowercase();
        let task = asked.strip_prefix("task_");
        let asked = if task.is_some() || asked == "task" { TASKS } else { query.series };
        let known = self.series(query.steps);
        let series = known.iter().find(|series| series.eq_ignore_ascii_case(asked)).ok_or_else(|| {
            Error::bad_input(format!("the profile has no samples of the series {asked}"))
                .old_hint("a step that ends before its first sample has none; see srun's --acctg-freq")
                .suggest(asked, &known)
        })?;

        let mut tables: Vec<_> =
            self.tables(series).filter(|located| query.steps.covers(located.step)).collect();
        narrow(&mut tables, "node", query.node.filter(|&node| node != "*"), |located| located.node)?;
        narrow(&mut tables, "task", task, |located| located.task.unwrap_or_default())?;
        Ok(Selection { series, tables })
    }

    /// Says what a reader of these steps should know.
    pub fn warn_of_flaws(&self, steps: &JobSteps) {
        let mut empty = Vec::new();
        for (step, nodes) in self.0.iter().filter(|(step, _)| steps.covers(step)) {
            let bare = nodes
                .iter()
                .filter(|(_, node)| node.series.values().flatten().all(|(_, table)| table.rows() == 0));
            empty.extend(bare.map(|(name, _)| format!("step {step} on {name}")));
        }
        if !empty.is_empty() {
            notice::warn(format_args!(
                "there are no samples of {}: it ended too soon, or had not ended",
                some_of(&empty, 4)
            ));
        }

        for (column, _) in GPU_COLUMNS {
            let tables = self.tables(TASKS).filter(|located| steps.covers(located.step));
            if let junk @ 1.. = tables
                .flat_map(|located| located.table.values(column))
                .filter(|&value| is_junk(column, value))
                .count()
            {
                notice::warn(format_args!(
                    "{column} has {} that no GPU gives: Slurm leaves junk there unless it accounts for GPUs",
                    count(junk, "value")
                ));
            }
        }
    }
}

/// A filter that matches nothing is an error.
fn narrow<'a>(
    tables: &mut Vec<Located<'a>>,
    noun: &str,
    wanted: Option<&str>,
    of: impl Fn(&Located<'a>) -> &'a str,
) -> Result<()> {
    let Some(wanted) = wanted else { return Ok(()) };
    let known: BTreeSet<_> = tables.iter().map(&of).collect();
    tables.retain(|located| of(located) == wanted);
    tables.first().map(drop).ok_or_else(|| {
        Error::bad_input(format!("the profile has no samples of the {noun} {wanted}"))
            .old_hint(format!("it has {}", some_of(&Vec::from_iter(known), 24)))
    })
}
