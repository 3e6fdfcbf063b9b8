//! What stagelog keeps: the ledger, the objects that its events name, and the keys that sign them.

pub mod bucket;
mod checksummed;
pub mod keys;
pub mod ledger;
pub mod membership;
pub mod objects;
pub mod shelf;
pub mod sorted;
pub mod statements;
pub mod temporary_list;
pub mod temporary_map;
