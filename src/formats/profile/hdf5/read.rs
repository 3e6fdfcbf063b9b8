//! Reads a profile from HDF5. The library reads much that is damaged without complaint, so all is checked here.

use std::{
    collections::BTreeMap,
    panic::{self, AssertUnwindSafe},
};

use hdf5_pure::{CompoundMember, Dataset, Datatype, DatatypeByteOrder, File, Group};

use super::{Hdf5Flaw, NODES_GROUP, STEPS_GROUP, is_plain_name};
use crate::{
    base::error::Result,
    formats::{
        loaded_file::LoadedFile,
        profile::{ELAPSED, JobProfile, NodeProfile, ProfileError, SampleColumn, SampleTable},
    },
};

/// Deflate cannot shrink data by more than this factor, so a file that claims to hold more is damaged.
const MOST_EXPANSION: u64 = 1032;
const CELL_BYTES: u64 = 8;

/// Reads the file that Slurm wrote for one step on the node `name`.
pub fn read_node(file: &LoadedFile, name: &str) -> Result<NodeProfile> {
    read(file, |reader, root| reader.only_node(root, name))
}

/// Reads the merged file of a job.
pub fn read_merged(file: &LoadedFile) -> Result<JobProfile> {
    match read(file, Hdf5Reader::job)? {
        Some(profile) => Ok(profile),
        None => Err(ProfileError::NotMerged { path: file.path.clone() }.into()),
    }
}

/// Opens a file, and has `read_root` read its root group.
fn read<T>(
    file: &LoadedFile,
    read_root: impl FnOnce(&mut Hdf5Reader, &Group) -> Result<T, Hdf5Flaw>,
) -> Result<T> {
    let attempt = || {
        let opened = File::from_bytes(file.bytes.clone())?;
        let length = file.bytes.len() as u64;
        let end = opened.superblock().eof_address;
        if end > length {
            return Err(Hdf5Flaw::Truncated { length, end });
        }
        let mut reader = Hdf5Reader { bytes_left: length.saturating_mul(MOST_EXPANSION) };
        read_root(&mut reader, &opened.root())
    };
    // Some damage makes the library panic. That is a fault of the file, and no bug of ours.
    let result = panic::catch_unwind(AssertUnwindSafe(attempt)).unwrap_or(Err(Hdf5Flaw::LibraryPanicked));
    result.map_err(|source| ProfileError::Unreadable { path: file.path.clone(), source }.into())
}

fn plain_name(name: String) -> Result<String, Hdf5Flaw> {
    if is_plain_name(&name) { Ok(name) } else { Err(Hdf5Flaw::StrangeName { name }) }
}

/// Reads the groups and tables of one file.
struct Hdf5Reader {
    /// How much more the file's tables may hold. A damaged count of rows must not use up the memory.
    bytes_left: u64,
}

impl Hdf5Reader {
    /// Reads the root of a merged file. Returns `None` for the root of any other file.
    fn job(&mut self, root: &Group) -> Result<Option<JobProfile>, Hdf5Flaw> {
        let Ok(steps) = root.group(STEPS_GROUP) else { return Ok(None) };
        let mut profile = JobProfile::default();
        for (step, group) in steps.iter_groups()? {
            let nodes = profile.steps.entry(plain_name(step)?).or_default();
            for (name, node) in group.group(NODES_GROUP)?.iter_groups()? {
                nodes.insert(plain_name(name)?, self.node(&node)?);
            }
        }
        Ok(Some(profile))
    }

    /// Reads the root of one node's file. A merge would drop anything else that is there, so there must be nothing.
    fn only_node(&mut self, root: &Group, name: &str) -> Result<NodeProfile, Hdf5Flaw> {
        let holds_just_the_node =
            root.groups()? == [name] && root.datasets()?.is_empty() && root.attrs()?.is_empty();
        if !holds_just_the_node {
            return Err(Hdf5Flaw::NotOneNode { name: name.to_owned() });
        }
        self.node(&root.group(name)?)
    }

    fn node(&mut self, group: &Group) -> Result<NodeProfile, Hdf5Flaw> {
        let mut node =
            NodeProfile { attributes: group.attrs()?.into_iter().collect(), series: BTreeMap::new() };
        for (series, dataset) in group.iter_datasets()? {
            let series = plain_name(series)?;
            let table = self.table(&dataset)?;
            node.series.insert(series, BTreeMap::from([(None, table)]));
        }
        for (series, tasks) in group.iter_groups()? {
            // A merge would drop such groups and attributes.
            if !tasks.groups()?.is_empty() || !tasks.attrs()?.is_empty() {
                return Err(Hdf5Flaw::SeriesHasExtras { series });
            }
            let datasets = tasks.iter_datasets()?;
            let series = plain_name(series)?;
            let mut tables = BTreeMap::new();
            for (task, dataset) in datasets {
                tables.insert(Some(plain_name(task)?), self.table(&dataset)?);
            }
            node.series.insert(series, tables);
        }
        Ok(node)
    }

    fn table(&mut self, dataset: &Dataset) -> Result<SampleTable, Hdf5Flaw> {
        let datatype = dataset.datatype()?;
        let shape = dataset.shape()?;
        let Datatype::Compound { size, members } = datatype else { return Err(Hdf5Flaw::NotATable) };
        let [rows] = shape[..] else { return Err(Hdf5Flaw::NotATable) };
        if !dataset.attrs()?.is_empty() {
            return Err(Hdf5Flaw::TableHasAttributes);
        }
        let layout = Hdf5RowLayout::of(size.into(), members)?;

        // Columns may overlap in the file, so the cells can need more memory than the rows that they come from.
        let stored_bytes = rows.saturating_mul(layout.row_bytes);
        let cell_bytes = rows.saturating_mul(CELL_BYTES * layout.columns.len() as u64);
        self.bytes_left =
            self.bytes_left.checked_sub(stored_bytes.max(cell_bytes)).ok_or(Hdf5Flaw::TooManyRows)?;
        check_no_chunk_is_lost(dataset, rows)?;

        let bytes = if rows == 0 { Vec::new() } else { dataset.read_raw()? };
        if bytes.len() as u64 != stored_bytes {
            return Err(Hdf5Flaw::TableCutShort);
        }
        Ok(SampleTable { cells: layout.cells(&bytes), columns: layout.columns })
    }
}

/// Refuses a table with too few chunks for its rows. The library would read a lost chunk as zeros.
fn check_no_chunk_is_lost(dataset: &Dataset, rows: u64) -> Result<(), Hdf5Flaw> {
    let Some(&[rows_per_chunk]) = dataset.chunk_shape()?.as_deref() else { return Ok(()) };
    let chunks = dataset.chunks()?.len() as u64;
    if chunks.saturating_mul(rows_per_chunk) < rows {
        return Err(Hdf5Flaw::LostRows);
    }
    Ok(())
}

/// How the rows of one table are stored.
struct Hdf5RowLayout {
    row_bytes: u64,
    columns: Vec<SampleColumn>,
    /// Where in a row the cell of each column lies.
    fields: Vec<Hdf5Field>,
}

struct Hdf5Field {
    offset: usize,
    is_big_endian: bool,
}

impl Hdf5RowLayout {
    fn of(row_bytes: u64, members: Vec<CompoundMember>) -> Result<Self, Hdf5Flaw> {
        let mut layout = Self { row_bytes, columns: Vec::new(), fields: Vec::new() };
        for member in members {
            layout.add_column(member)?;
        }
        match layout.columns.first() {
            Some(first) if first.name == ELAPSED => Ok(layout),
            _ => Err(Hdf5Flaw::NoElapsedTime),
        }
    }

    fn add_column(&mut self, member: CompoundMember) -> Result<(), Hdf5Flaw> {
        let is_float = matches!(member.datatype, Datatype::FloatingPoint { .. });
        let byte_order = match member.datatype {
            Datatype::FixedPoint { size: 8, byte_order, layout } if !layout.signed => byte_order,
            Datatype::FloatingPoint { size: 8, byte_order, .. } => byte_order,
            _ => return Err(Hdf5Flaw::ColumnOfOtherType { name: member.name }),
        };
        let ends_past_row = member.byte_offset.saturating_add(CELL_BYTES) > self.row_bytes;
        let is_duplicate = self.columns.iter().any(|column| column.name == member.name);
        if ends_past_row || is_duplicate {
            return Err(Hdf5Flaw::ColumnOutOfPlace { name: member.name });
        }
        let is_big_endian = byte_order == DatatypeByteOrder::BigEndian;
        self.fields.push(Hdf5Field { offset: member.byte_offset as usize, is_big_endian });
        self.columns.push(SampleColumn { name: plain_name(member.name)?, is_float });
        Ok(())
    }

    /// Returns the bits of each cell in some whole rows.
    fn cells(&self, bytes: &[u8]) -> Vec<u64> {
        let rows = bytes.chunks(self.row_bytes as usize);
        let mut cells = Vec::with_capacity(rows.len() * self.fields.len());
        for row in rows {
            for field in &self.fields {
                let cell = *row[field.offset..].first_chunk().expect("the offset was checked");
                cells.push(if field.is_big_endian {
                    u64::from_be_bytes(cell)
                } else {
                    u64::from_le_bytes(cell)
                });
            }
        }
        cells
    }
}
