//! Builds small profiles for the unit tests of this module.

use std::collections::BTreeMap;

use super::{
    ELAPSED, JobProfile, JobSteps, NodeProfile, Query, SampleColumn, SampleTable, SeriesSelection, TASKS,
};

/// Makes a node with one task, whose `RSS` has these values at 0, 10, 20 … seconds.
pub fn node(rss: &[u64]) -> NodeProfile {
    let columns = [ELAPSED, "RSS"].map(|name| SampleColumn { name: name.into(), is_float: false });
    let mut cells = Vec::new();
    for (row, &value) in rss.iter().enumerate() {
        cells.extend([row as u64 * 10, value]);
    }
    let tasks = BTreeMap::from([(Some("0".to_owned()), SampleTable { columns: columns.into(), cells })]);
    NodeProfile { attributes: BTreeMap::new(), series: BTreeMap::from([(TASKS.to_owned(), tasks)]) }
}

/// Makes a profile of the step 0, whose task on the node `b` ends before that on `a` does.
pub fn two_nodes() -> JobProfile {
    let mut profile = JobProfile::default();
    profile.insert("0".into(), "a".into(), node(&[1, 4]));
    profile.insert("0".into(), "b".into(), node(&[2]));
    profile
}

pub fn all_tasks(profile: &JobProfile) -> SeriesSelection<'_> {
    profile.select(&Query { steps: &JobSteps::default(), node: None, series: TASKS }).unwrap()
}
