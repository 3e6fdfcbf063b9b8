//! Files: writing them so that a crash leaves the old or the new, reading them within limits, and noticing that
//! they changed.

mod listing;
mod modes;
mod moving;
mod paths;
mod reading;
mod stamp;
mod writing;

use std::path::PathBuf;

pub use self::{
    listing::{FolderListing, ListingRequest, link_text},
    modes::{create_folder_under, make_searchable, rebase_modes, set_modes},
    moving::{can_rename, move_to, remove, staging_for},
    paths::{
        behind_link, entries_of, has_entries, has_own_name, if_present, is_empty_folder, is_replaceable,
        is_same, link_above, link_at_or_above, occupied, os_path, parent, real_place,
    },
    reading::{LONGEST_DATA_BYTES, decoded, open_regular, read_data, read_long_text, read_text, read_up_to},
    stamp::{Stamp, keeps_ctime, protect_mapped_pages},
    writing::{
        Durability, check_spares, create_folder, dated_name, draft_of, replace, save, set_aside, shelve,
        sync, sync_file_system, sync_tree, sync_upward, temporary_in,
    },
};
use crate::base::error::{Error, ErrorKind, Fact};

/// Starts the name of a ledger, and of everything temporary that stagelog puts into a project.
pub const OWN_PREFIX: &str = ".stagelog";

/// What can be wrong with a file that the user named.
#[derive(Debug, thiserror::Error)]
pub enum NamedFileError {
    #[error("{} is there, and is not what this command writes", path.display())]
    WouldOverwrite { path: PathBuf },
    #[error("{source}")]
    NotText { source: Error },
}

impl Fact for NamedFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}
