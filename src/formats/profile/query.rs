//! Chooses the tables of a profile that a user asks for.

use std::collections::BTreeSet;

use super::{JobProfile, JobSteps, ProfileError, SampleTable, TASKS};
use crate::base::error::Result;

/// Which tables of a profile are wanted.
pub struct Query<'a> {
    pub steps: &'a JobSteps,
    /// The one node that is wanted. With none, or with `*`, all are.
    pub node: Option<&'a str>,
    /// A series such as `Tasks` or `Energy`, or one task such as `Task_3`. Case does not matter.
    pub series: &'a str,
}

/// A table that has rows, and where in its profile it is.
#[derive(Clone, Copy)]
pub(super) struct LocatedTable<'a> {
    pub step: &'a str,
    pub node: &'a str,
    pub task: Option<&'a str>,
    pub table: &'a SampleTable,
}

/// One or more tables of one series, ordered by step, node and task.
pub struct SeriesSelection<'a> {
    pub(super) series: &'a str,
    pub(super) tables: Vec<LocatedTable<'a>>,
}

impl JobProfile {
    /// Returns the tables of a series that have rows, ordered by step, node and task.
    pub(super) fn tables(
        &self,
        series: &str,
        is_wanted_step: impl Fn(&str) -> bool,
    ) -> Vec<LocatedTable<'_>> {
        let mut found = Vec::new();
        for (step, nodes) in self.steps.iter().filter(|(step, _)| is_wanted_step(step)) {
            for (node, content) in nodes {
                let Some(tables) = content.series.get(series) else { continue };
                for (task, table) in tables {
                    if table.rows() > 0 {
                        found.push(LocatedTable { step, node, task: task.as_deref(), table });
                    }
                }
            }
        }
        found
    }

    /// Returns the names of the series that have samples in these steps.
    pub fn series(&self, steps: &JobSteps) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        for node in self.steps.values().flat_map(|nodes| nodes.values()) {
            names.extend(node.series.keys().map(String::as_str));
        }
        names.retain(|series| !self.tables(series, |step| steps.covers(step)).is_empty());
        names
    }

    /// Fails unless the profile has each step that `steps` names.
    pub fn check_has(&self, steps: &JobSteps) -> Result<()> {
        for step in &steps.steps {
            if !self.steps.contains_key(step) {
                let known = self.steps.keys().cloned().collect();
                return Err(ProfileError::NoSuchStep { step: step.clone(), known }.into());
            }
        }
        Ok(())
    }

    /// Chooses the tables that a query asks for. Any part of it that matches nothing is an error.
    pub fn select(&self, query: &Query<'_>) -> Result<SeriesSelection<'_>> {
        self.check_has(query.steps)?;
        // sh5util takes `Task` for the series of all tasks, and `Task_3` for one table of that series.
        let lowercase = query.series.to_lowercase();
        let task = lowercase.strip_prefix("task_");
        let asked = if task.is_some() || lowercase == "task" { TASKS } else { query.series };
        let series = self.find_series(asked, query.steps)?;

        let mut tables = self.tables(series, |step| query.steps.covers(step));
        if let Some(node) = query.node
            && node != "*"
        {
            let known = sorted_names(tables.iter().map(|located| located.node));
            tables.retain(|located| located.node == node);
            if tables.is_empty() {
                return Err(ProfileError::NoSuchNode { node: node.to_owned(), known }.into());
            }
        }
        if let Some(task) = task {
            let known = sorted_names(tables.iter().map(|located| located.task.unwrap_or_default()));
            tables.retain(|located| located.task.unwrap_or_default() == task);
            if tables.is_empty() {
                return Err(ProfileError::NoSuchTask { task: task.to_owned(), known }.into());
            }
        }
        Ok(SeriesSelection { series, tables })
    }

    /// Returns the profile's own spelling of a series that has samples in these steps.
    fn find_series(&self, asked: &str, steps: &JobSteps) -> Result<&str> {
        let known = self.series(steps);
        match known.iter().find(|series| series.eq_ignore_ascii_case(asked)) {
            Some(series) => Ok(series),
            None => {
                Err(ProfileError::NoSuchSeries { series: asked.to_owned(), known: sorted_names(known) }
                    .into())
            }
        }
    }
}

/// Sorts some names, and keeps each once.
fn sorted_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let names: BTreeSet<&str> = names.into_iter().collect();
    names.into_iter().map(str::to_owned).collect()
}

impl SeriesSelection<'_> {
    /// Returns the names of the columns that every table has. The first is the elapsed time.
    pub fn columns(&self) -> Vec<&str> {
        let is_in_all = |name: &str| self.tables.iter().all(|located| located.table.find(name).is_some());
        let names = self.tables[0].table.columns.iter().map(|column| column.name.as_str());
        names.filter(|name| is_in_all(name)).collect()
    }

    /// Returns the profile's own spelling of an item, which is sh5util's word for a column. Case does not matter.
    pub fn find_item(&self, asked: &str) -> Option<&str> {
        self.columns().into_iter().find(|name| name.eq_ignore_ascii_case(asked))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::profile::testing::two_nodes;

    /// Returns the nodes of the tables that a query selects.
    fn selected(job: &str, node: Option<&str>, series: &str) -> Result<String, String> {
        let profile = two_nodes();
        match profile.select(&Query { steps: &job.parse().unwrap(), node, series }) {
            Ok(selection) => Ok(selection.tables.iter().map(|located| located.node).collect()),
            Err(error) => Err(error.to_string()),
        }
    }

    #[test]
    fn a_series_may_be_named_in_each_of_sh5utils_ways() {
        for series in ["Tasks", "tasks", "Task", "TASK_0"] {
            assert_eq!(selected("1", Some("*"), series).unwrap(), "ab");
        }
        assert_eq!(selected("1.0", Some("b"), "Tasks").unwrap(), "b");
    }

    #[test]
    fn a_part_that_matches_nothing_is_named() {
        assert!(selected("1.7", None, "Tasks").unwrap_err().ends_with("no step 7"));
        assert!(selected("1", None, "Energy").unwrap_err().ends_with("series Energy"));
        assert!(selected("1", Some("c"), "Tasks").unwrap_err().ends_with("node c"));
        assert!(selected("1", None, "Task_9").unwrap_err().ends_with("task 9"));
    }
}
