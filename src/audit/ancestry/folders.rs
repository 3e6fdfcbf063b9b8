//! Lists the files of recorded folders, and remembers the latest lists, since many runs have the same folders.

use std::{
    cell::{OnceCell, RefCell},
    collections::{HashMap, HashSet},
    rc::Rc,
};

use ledger_schema::{Artifact, Digest, ObjectRef, ObjectType, StagePath, manifest::Node};

use super::keys::{ShortId, placement};
use crate::{
    base::error::{Error, Result},
    store::objects::Objects,
};

/// All lists are forgotten when they have more files than this together.
const MOST_REMEMBERED_FILES: usize = 200_000;

/// The path and digest of each file in a folder, as a lineage spells them.
type FileList = Rc<[(String, Digest)]>;

pub struct FolderLister {
    objects: Objects,
    remembered: RefCell<RememberedLists>,
    /// The folders whose manifests could not be read. One event may give a wrong length for a digest, and that must not
    /// count against the others, so the digest alone is not the key.
    unread: RefCell<HashSet<ObjectRef>>,
    first_failure: OnceCell<Error>,
}

#[derive(Default)]
struct RememberedLists {
    by_placement: HashMap<ShortId, FileList>,
    files: usize,
}

impl FolderLister {
    pub fn of(objects: &Objects) -> Self {
        Self {
            objects: objects.clone(),
            remembered: RefCell::default(),
            unread: RefCell::default(),
            first_failure: OnceCell::new(),
        }
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Returns the files in a folder. A file has none, and neither has a folder whose manifest cannot be read.
    pub fn files_in(&self, artifact: &Artifact) -> FileList {
        if artifact.r#type != ObjectType::Tree || self.has_failed_to_list(artifact) {
            return FileList::default();
        }
        let placed = placement(artifact);
        let mut remembered = self.remembered.borrow_mut();
        if let Some(files) = remembered.by_placement.get(&placed) {
            return Rc::clone(files);
        }
        let files = match self.read(artifact) {
            Ok(files) => files,
            Err(error) => {
                self.unread.borrow_mut().insert(artifact.object());
                self.first_failure.get_or_init(|| error);
                return FileList::default();
            }
        };
        if remembered.files > MOST_REMEMBERED_FILES {
            *remembered = RememberedLists::default();
        }
        // An empty folder takes room too.
        remembered.files += files.len() + 1;
        remembered.by_placement.insert(placed, Rc::clone(&files));
        files
    }

    fn read(&self, folder: &Artifact) -> Result<FileList> {
        let prefix =
            if folder.path == StagePath::project() { String::new() } else { format!("{}/", folder.path) };
        let mut files = Vec::new();
        for (name, node) in self.objects.manifest(&folder.object())? {
            if let Node::File { digest, .. } = node {
                files.push((format!("{prefix}{name}"), digest));
            }
        }
        Ok(files.into())
    }

    /// Returns the path and digest of an artifact, and then those of each file in it.
    pub fn parts(&self, artifact: &Artifact) -> impl Iterator<Item = (String, Digest)> + use<> {
        let files = self.files_in(artifact);
        let inner = (0..files.len()).map(move |position| files[position].clone());
        std::iter::once((artifact.path.to_string(), artifact.digest)).chain(inner)
    }

    /// Says whether this is a folder whose manifest was asked for so far, and could not be read.
    pub fn has_failed_to_list(&self, folder: &Artifact) -> bool {
        self.unread.borrow().contains(&folder.object())
    }

    /// Returns how many folders could not be listed so far.
    pub fn unread_folders(&self) -> usize {
        self.unread.borrow().len()
    }

    /// Fails if any folder could not be listed so far.
    pub fn check_all_were_read(&self) -> Result<()> {
        match self.first_failure.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}
