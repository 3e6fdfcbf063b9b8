//! Writes a merged profile as HDF5.
//!
//! Invariant: a merged file's bytes depend on the nodes' attributes and values alone. It has no times, and its
//! tables are neither chunked nor compressed.

use hdf5_pure::{AttrValue, CompoundTypeBuilder, DatasetBuilder, FileBuilder, GroupBuilder};

use super::{Hdf5Flaw, NODES_GROUP, STEPS_GROUP};
use crate::{
    base::error::Result,
    formats::profile::{JobProfile, NodeProfile, ProfileError, SampleTable},
};

pub fn write_merged(profile: &JobProfile) -> Result<Vec<u8>> {
    build_file(profile).map_err(|source| ProfileError::Unwritable { source }.into())
}

/// Builds the file from the inside out: the library adds a group to its parent only once the group is finished.
fn build_file(profile: &JobProfile) -> Result<Vec<u8>, Hdf5Flaw> {
    let mut file = FileBuilder::new();
    file.set_attr("Number of Steps", count_attribute(profile.steps.len()));
    let mut steps_group = file.create_group(STEPS_GROUP);
    for (step, nodes) in &profile.steps {
        let mut step_group = steps_group.create_group(step);
        step_group.set_attr("Number of Nodes", count_attribute(nodes.len()));
        let mut nodes_group = step_group.create_group(NODES_GROUP);
        for (name, node) in nodes {
            let mut node_group = nodes_group.create_group(name);
            write_node(&mut node_group, node)?;
            nodes_group.add_group(node_group.finish());
        }
        step_group.add_group(nodes_group.finish());
        steps_group.add_group(step_group.finish());
    }
    file.add_group(steps_group.finish());
    Ok(file.finish()?)
}

/// Gives a count the form that sh5util gives it: a list of one integer.
fn count_attribute(count: usize) -> AttrValue {
    AttrValue::I32Array(vec![count as i32])
}

fn write_node(group: &mut GroupBuilder, node: &NodeProfile) -> Result<(), Hdf5Flaw> {
    for (name, value) in &node.attributes {
        group.set_attr(name, value.clone());
    }
    for (series, tables) in &node.series {
        if let Some(of_whole_node) = tables.get(&None) {
            write_table(group.create_dataset(series), of_whole_node)?;
            continue;
        }
        let mut tasks_group = group.create_group(series);
        for (task, table) in tables {
            write_table(tasks_group.create_dataset(task.as_deref().unwrap_or_default()), table)?;
        }
        group.add_group(tasks_group.finish());
    }
    Ok(())
}

fn write_table(dataset: &mut DatasetBuilder, table: &SampleTable) -> Result<(), Hdf5Flaw> {
    let mut row_type = CompoundTypeBuilder::new();
    for column in &table.columns {
        let cell_type = if column.is_float { hdf5_pure::make_f64_type() } else { hdf5_pure::make_u64_type() };
        row_type = row_type.field(&column.name, cell_type);
    }
    let bytes = table.cells.iter().flat_map(|cell| cell.to_le_bytes()).collect();
    dataset.with_compound_data(row_type.build()?, bytes, table.rows() as u64);
    Ok(())
}
