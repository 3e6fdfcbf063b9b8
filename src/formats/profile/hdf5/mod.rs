//! Reads and writes profiles as HDF5 files.
//!
//! The file of one node holds one group, which has the node's name. A merged file holds such a group for each
//! step and node, at `/Steps/STEP/Nodes/NODE`. In a node's group, a series of the whole node is a table, and a
//! series of tasks is a group with a table for each.

mod read;
mod write;

pub use self::read::{read_merged, read_node};
pub(super) use self::write::write_merged;
use super::ELAPSED;

const STEPS_GROUP: &str = "Steps";
const NODES_GROUP: &str = "Nodes";

/// Why some HDF5 is not a profile, or why a profile cannot become HDF5.
#[derive(Debug, thiserror::Error)]
pub enum Hdf5Flaw {
    #[error(transparent)]
    Library(#[from] hdf5_pure::Error),
    #[error(transparent)]
    LibraryFormat(#[from] hdf5_pure::FormatError),
    #[error("it is damaged")]
    LibraryPanicked,
    #[error("it is truncated: it has {length} of its {end} bytes")]
    Truncated { length: u64, end: u64 },
    #[error("it does not hold just the node {name}")]
    NotOneNode { name: String },
    #[error("{name:?} is no name that Slurm gives")]
    StrangeName { name: String },
    #[error("its series {series} has groups or attributes, as Slurm's have not")]
    SeriesHasExtras { series: String },
    #[error("a table is not a list of rows")]
    NotATable,
    #[error("a table has attributes, as Slurm's have not")]
    TableHasAttributes,
    #[error("the column {name} is neither uint64 nor float64")]
    ColumnOfOtherType { name: String },
    #[error("the column {name} is out of place")]
    ColumnOutOfPlace { name: String },
    #[error("a table does not start with {}", ELAPSED)]
    NoElapsedTime,
    #[error("a table has more rows than the file could hold")]
    TooManyRows,
    #[error("a table has lost some of its rows")]
    LostRows,
    #[error("a table is cut short")]
    TableCutShort,
}

/// Whether a name is safe to put into CSV with no quoting, and from there into a spreadsheet, which would take a
/// cell that starts with `=` or `+` for a formula.
pub(super) fn is_plain_name(name: &str) -> bool {
    let starts_well = name.starts_with(|c: char| c.is_alphanumeric() || c == '_');
    starts_well && name.chars().all(|c| c.is_alphanumeric() || " _-.:+[]()".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::{
        loaded_file::LoadedFile,
        profile::{ProfileError, testing::two_nodes},
    };

    fn merged_file() -> LoadedFile {
        LoadedFile { path: "job.h5".into(), bytes: write_merged(&two_nodes()).unwrap() }
    }

    #[test]
    fn a_merged_file_reads_back_but_not_as_one_nodes() {
        assert!(read_merged(&merged_file()).unwrap() == two_nodes());
        let error = read_node(&merged_file(), "a").err().unwrap();
        assert!(matches!(
            error.fact(),
            Some(ProfileError::Unreadable { source: Hdf5Flaw::NotOneNode { .. }, .. })
        ));
    }

    #[test]
    fn a_file_that_has_lost_its_end_is_refused() {
        let mut file = merged_file();
        file.bytes.pop();
        let error = read_merged(&file).err().unwrap();
        assert!(matches!(error.fact(), Some(ProfileError::Unreadable { .. })));
    }

    #[test]
    fn a_name_cannot_start_a_formula_or_a_new_cell() {
        assert!(is_plain_name("gpu-node_01.lab"));
        for name in ["", "=1", "+1", "-1", "a,b", "a\"b", "a\nb"] {
            assert!(!is_plain_name(name), "{name}");
        }
    }
}
