//! Reads and writes the files. The library reads much that is damaged without complaint, so all is checked here.
//!
//! Invariant: a merged file's bytes depend on the nodes' attributes and values alone. It has no times, and its
//! tables are neither chunked nor compressed.

use std::{collections::BTreeMap, panic};

use hdf5_pure::{
    AttrValue, CompoundTypeBuilder, Dataset, DatasetBuilder, Datatype, DatatypeByteOrder, File, FileBuilder,
    Group, GroupBuilder,
};

use super::{Column, ELAPSED, Node, Profile, Table};
use crate::{
    base::error::{Error, Result},
    formats::loaded_file::LoadedFile,
};

/// Deflate can do no better, so a file that claims more is damaged.
const MOST_EXPANSION: u64 = 1032;

type Fallible<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub fn read_node(file: &LoadedFile, name: &str) -> Result<Node> {
    read(file, |root, reader| match root.groups()?.as_slice() {
        [only] if only == name && root.datasets()?.is_empty() && root.attrs()?.is_empty() => {
            reader.node(&root.group(name)?)
        }
        _ => Err(format!("it does not hold just the node {name}").into()),
    })
}

pub fn read_merged(file: &LoadedFile) -> Result<Profile> {
    read(file, |root, reader| {
        let mut profile = Profile::default();
        let Ok(steps) = root.group("Steps") else { return Ok(None) };
        for (step, group) in steps.iter_groups()? {
            let nodes = profile.0.entry(plain(step)?).or_default();
            for (name, node) in group.group("Nodes")?.iter_groups()? {
                nodes.insert(plain(name)?, reader.node(&node)?);
            }
        }
        Ok(Some(profile))
    })?
    .ok_or_else(|| {
        Error::bad_input(format!("{} is no merged profile", file.path))
            .old_hint("merge the nodes' files first, with -j and -p")
    })
}

fn read<T>(file: &LoadedFile, work: impl FnOnce(&Group, &mut Reader) -> Fallible<T>) -> Result<T> {
    let length = file.bytes.len() as u64;
    let attempt = || {
        let opened = File::from_bytes(file.bytes.clone())?;
        match opened.superblock().eof_address {
            end if end > length => Err(format!("it is truncated: it has {length} of its {end} bytes").into()),
            _ => work(&opened.root(), &mut Reader { bytes_left: length.saturating_mul(MOST_EXPANSION) }),
        }
    };
    let result =
        panic::catch_unwind(panic::AssertUnwindSafe(attempt)).unwrap_or_else(|_| Err("it is damaged".into()));
    result.map_err(|cause| {
        Error::bad_input(format!("{} is not a readable profile: {cause}", file.path))
            .old_hint("copy it again once its step has ended, or move it away to do without it")
    })
}

/// Names go into CSV with no quoting, and from there into spreadsheets.
pub(super) fn plain(name: String) -> Fallible<String> {
    let is_plain = |c: char| c.is_alphanumeric() || " _-.:+[]()".contains(c);
    match name.starts_with(|c: char| c.is_alphanumeric() || c == '_') && name.chars().all(is_plain) {
        true => Ok(name),
        false => Err(format!("{name:?} is no name that Slurm gives").into()),
    }
}

struct Reader {
    bytes_left: u64,
}

impl Reader {
    fn node(&mut self, group: &Group) -> Fallible<Node> {
        let mut node = Node { attributes: group.attrs()?.into_iter().collect(), series: BTreeMap::new() };
        for (series, dataset) in group.iter_datasets()? {
            node.series.insert(plain(series)?, [(None, self.table(&dataset)?)].into());
        }
        for (series, tasks) in group.iter_groups()? {
            // A merge would drop them.
            if !tasks.groups()?.is_empty() || !tasks.attrs()?.is_empty() {
                return Err(
                    format!("its series {series} has groups or attributes, as Slurm's have not").into()
                );
            }
            let tables =
                tasks.iter_datasets()?.map(|(task, dataset)| Ok((Some(plain(task)?), self.table(&dataset)?)));
            node.series.insert(plain(series)?, tables.collect::<Fallible<_>>()?);
        }
        Ok(node)
    }

    fn table(&mut self, dataset: &Dataset) -> Fallible<Table> {
        let (Datatype::Compound { size, members }, &[rows]) =
            (dataset.datatype()?, dataset.shape()?.as_slice())
        else {
            return Err("a table is not a list of rows".into());
        };
        if !dataset.attrs()?.is_empty() {
            return Err("a table has attributes, as Slurm's have not".into());
        }
        let (mut columns, mut fields) = (Vec::<Column>::new(), Vec::new());
        for member in members {
            let (is_float, order) = match member.datatype {
                Datatype::FixedPoint { size: 8, byte_order, layout } if !layout.signed => (false, byte_order),
                Datatype::FloatingPoint { size: 8, byte_order, .. } => (true, byte_order),
                _ => return Err(format!("the column {} is neither uint64 nor float64", member.name).into()),
            };
            if member.byte_offset.saturating_add(8) > size.into()
                || columns.iter().any(|column| column.name == member.name)
            {
                return Err(format!("the column {} is out of place", member.name).into());
            }
            fields.push((member.byte_offset as usize, order == DatatypeByteOrder::BigEndian));
            columns.push(Column { name: plain(member.name)?, is_float });
        }
        if columns.first().is_none_or(|first| first.name != ELAPSED) {
            return Err(format!("a table does not start with {ELAPSED}").into());
        }

        let length = rows.saturating_mul(size.into());
        let cost = length.max(rows.saturating_mul(8 * columns.len() as u64));
        self.bytes_left =
            self.bytes_left.checked_sub(cost).ok_or("a table has more rows than the file could hold")?;
        // A chunk that is lost would read as zeros.
        if let Some(&[chunk_rows]) = dataset.chunk_shape()?.as_deref()
            && (dataset.chunks()?.len() as u64).saturating_mul(chunk_rows) < rows
        {
            return Err("a table has lost some of its rows".into());
        }
        let bytes = if rows == 0 { Vec::new() } else { dataset.read_raw()? };
        if bytes.len() as u64 != length {
            return Err("a table is cut short".into());
        }
        let cell = |row: &[u8], &(offset, is_big_endian): &(usize, bool)| {
            let bytes = *row[offset..].first_chunk().expect("the offset was checked");
            if is_big_endian { u64::from_be_bytes(bytes) } else { u64::from_le_bytes(bytes) }
        };
        let cells = bytes
            .chunks(size as usize)
            .flat_map(|row| fields.iter().map(move |field| cell(row, field)))
            .collect();
        Ok(Table { columns, cells })
    }
}

pub(super) fn write(profile: &Profile) -> Result<Vec<u8>> {
    let count = |count: usize| AttrValue::I32Array(vec![count as i32]);
    let build = || -> Fallible<_> {
        let mut file = FileBuilder::new();
        file.set_attr("Number of Steps", count(profile.0.len()));
        let mut steps = file.create_group("Steps");
        for (name, nodes) in &profile.0 {
            let mut step = steps.create_group(name);
            step.set_attr("Number of Nodes", count(nodes.len()));
            let mut holder = step.create_group("Nodes");
            for (name, node) in nodes {
                let group = write_node(holder.create_group(name), node)?;
                holder.add_group(group.finish());
            }
            step.add_group(holder.finish());
            steps.add_group(step.finish());
        }
        file.add_group(steps.finish());
        Ok(file.finish()?)
    };
    build().map_err(|cause| Error::failed(format!("the profile cannot be written: {cause}")))
}

fn write_node(mut group: GroupBuilder, node: &Node) -> Fallible<GroupBuilder> {
    node.attributes.iter().for_each(|(name, value)| group.set_attr(name, value.clone()));
    for (series, tables) in &node.series {
        if let Some(table) = tables.get(&None) {
            write_table(group.create_dataset(series), table)?;
            continue;
        }
        let mut tasks = group.create_group(series);
        for (task, table) in tables {
            write_table(tasks.create_dataset(task.as_deref().unwrap_or_default()), table)?;
        }
        group.add_group(tasks.finish());
    }
    Ok(group)
}

fn write_table(dataset: &mut DatasetBuilder, table: &Table) -> Fallible<()> {
    let add = |row: CompoundTypeBuilder, Column { name, is_float }: &Column| {
        row.field(name, if *is_float { hdf5_pure::make_f64_type() } else { hdf5_pure::make_u64_type() })
    };
    let row = table.columns.iter().fold(CompoundTypeBuilder::new(), add).build()?;
    dataset.with_compound_data(
        row,
        table.cells.iter().flat_map(|cell| cell.to_le_bytes()).collect(),
        table.rows() as u64,
    );
    Ok(())
}
