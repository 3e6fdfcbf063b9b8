//! Says which run fed which, in a log whose runs do not all fit into memory.
//!
//! A [`Lineage`](stagelog_replay::lineage::Lineage) holds its runs in memory. So the runs that a question needs are
//! picked first, by way of a sorted map of who wrote and read each digest, and only those become a lineage.
//!
//! | Where the map is | Made from | For |
//! |---|---|---|
//! | [`RunArchive`], in `TMPDIR` | an audit of the whole log | every command that must trust no cache |
//! | The folder `lineage` of a ledger | the new events, whose signatures are checked | the usual `why`, in [`of_output`], and `diff` of a digest |
//!
//! Invariant: a run whose parents are picked has the same parents among the picked runs as among all. A run too many
//! changes nothing, since the lineage of the picked runs is worked out by the code that would work on all.
//!
//! A policy asks [`ParentSearch`] alone, and makes no lineage. So that search must find just the parents that a lineage
//! does, and the tests hold the two against each other.

mod archive;
mod folders;
mod index;
mod keys;
mod large_folders;
mod links;
mod parents;
mod pick;
mod selection;
#[cfg(test)]
mod tests;

pub use self::{
    archive::{RunArchive, RunCollector},
    parents::ParentSearch,
    pick::{of_output, runs_with},
    selection::RunSelection,
};
