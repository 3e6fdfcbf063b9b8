//! Lists what lies at a path without reading it, to tell later whether anyone has written there since.
//!
//! A listing has sizes and times of modification, and no inodes or devices. It therefore also holds on another node
//! of a cluster that mounts the same file system.

use std::{
    collections::BTreeMap,
    fs::Metadata,
    os::unix::{ffi::OsStrExt as _, fs::MetadataExt as _},
    path::{Path, PathBuf},
};

use ledger_schema::manifest::RawName;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::{Durability, has_own_name, os_path, replace};
use crate::base::error::Result;

/// What lies at one path. If that is a link, the entries are those of its target.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct FolderListing {
    /// The link's text, if the path is a link.
    pub link: Option<String>,
    /// The entries by their paths from the listed one, which itself has the empty name.
    entries: BTreeMap<RawName, ListedEntry>,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum ListedEntry {
    Folder,
    File {
        bytes: u64,
        modified: (i64, i64),
    },
    /// A link, a socket or anything else that holds no data.
    Other {
        modified: (i64, i64),
    },
}

impl ListedEntry {
    fn of(metadata: &Metadata) -> Self {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        if metadata.is_dir() {
            Self::Folder
        } else if metadata.is_file() {
            Self::File { bytes: metadata.len(), modified }
        } else {
            Self::Other { modified }
        }
    }
}

impl FolderListing {
    /// Lists a path. What cannot be read is left out.
    pub fn of(place: &Path) -> Self {
        let mut listing = Self { link: link_text(place), entries: BTreeMap::new() };
        let Ok(real) = place.canonicalize() else { return listing };
        for entry in
            WalkDir::new(&real).into_iter().filter_entry(|entry| !has_own_name(entry.path())).flatten()
        {
            let name = entry.path().strip_prefix(&real).expect("it lies below");
            if let Ok(metadata) = entry.metadata() {
                listing.entries.insert(name.as_os_str().as_bytes().into(), ListedEntry::of(&metadata));
            }
        }
        listing
    }

    /// Returns the paths of the files that are not empty.
    pub fn files_with_data(&self) -> impl Iterator<Item = &Path> {
        self.entries.iter().filter_map(|(name, entry)| match entry {
            ListedEntry::File { bytes: 1.., .. } => Some(os_path(name)),
            _ => None,
        })
    }

    /// Returns the paths that this listing has and `earlier` has not, without what lies inside those. Returns
    /// `None` if something that both have was written in between.
    pub fn additions_since(&self, earlier: &Self) -> Option<Vec<PathBuf>> {
        let mut additions = Vec::new();
        for (name, entry) in &self.entries {
            let path = os_path(name);
            match earlier.entries.get(name) {
                Some(earlier_entry) if earlier_entry == entry => {}
                Some(_) => return None,
                None if path.parent().is_none_or(|folder| earlier.has(folder)) => {
                    additions.push(path.to_owned());
                }
                None => {}
            }
        }
        Some(additions)
    }

    /// Says whether each entry has a name that `other` has too.
    pub fn has_only_names_of(&self, other: &Self) -> bool {
        self.entries.keys().all(|name| other.entries.contains_key(name))
    }

    fn has(&self, name: &Path) -> bool {
        self.entries.contains_key(&name.as_os_str().as_bytes().into())
    }
}

/// Returns the text of the link at `place`, spelled as a record spells it. Returns `None` if that is no link.
pub fn link_text(place: &Path) -> Option<String> {
    let target = place.read_link().ok()?;
    Some(RawName::from(target.as_os_str().as_bytes()).to_string())
}

/// Asks for a file with the listings of some places, which may be written by another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListingRequest {
    pub places: Vec<PathBuf>,
    pub file: PathBuf,
}

impl ListingRequest {
    /// Lists the places as they are now, into the file.
    pub fn carry_out(&self) -> Result<()> {
        let listings: Vec<_> = self.places.iter().map(|place| FolderListing::of(place)).collect();
        let json = serde_json::to_vec(&listings).expect("a listing is plain JSON");
        replace(&self.file, &json, Durability::Cached)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn additions_are_named_from_the_top_and_a_rewrite_is_no_addition() {
        let folder = tempfile::tempdir().unwrap();
        let place = |name: &str| folder.path().join(name);
        fs::write(place("kept"), "1").unwrap();
        fs::write(place("removed"), "1").unwrap();
        let earlier = FolderListing::of(folder.path());

        fs::remove_file(place("removed")).unwrap();
        fs::create_dir(place("new")).unwrap();
        fs::write(place("new/inner"), "").unwrap();
        assert_eq!(FolderListing::of(folder.path()).additions_since(&earlier).unwrap(), [Path::new("new")]);

        fs::write(place("kept"), "22").unwrap();
        assert_eq!(FolderListing::of(folder.path()).additions_since(&earlier), None);
    }
}
