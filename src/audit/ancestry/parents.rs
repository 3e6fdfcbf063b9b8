//! Finds the steps that a step read from. It asks of the links what
//! [`Lineage::parents`](stagelog_replay::lineage::Lineage::parents) asks of runs in memory.

use std::collections::{BTreeSet, HashMap};

use ledger_schema::{Artifact, Digest, ObjectType};
use stagelog_replay::history::Success;

use super::{
    folders::FolderLister,
    keys::{ShortId, placement},
    links::RunLinks,
};
use crate::base::error::Result;

/// What is known of folders is forgotten when it is of more than this many.
const MOST_REMEMBERED_FOLDERS: usize = 1024;

#[derive(Clone, Default)]
pub struct Parents {
    pub writers: BTreeSet<u64>,
    /// The steps that first read a file which may be a copy. They decide of which output it can be one.
    pub first_readers: BTreeSet<u64>,
}

impl Parents {
    fn add(&mut self, more: Self) {
        self.writers.extend(more.writers);
        self.first_readers.extend(more.first_readers);
    }
}

pub struct ParentSearch<'a> {
    links: &'a RunLinks,
    folders: &'a FolderLister,
    /// Where the files of each folder come from for a step that begins after all their writers. Many runs read one
    /// data set, and this spares each a look-up of every file.
    final_parents_of_folders: HashMap<ShortId, Parents>,
}

impl<'a> ParentSearch<'a> {
    pub fn new(links: &'a RunLinks, folders: &'a FolderLister) -> Self {
        Self { links, folders, final_parents_of_folders: HashMap::new() }
    }

    /// Returns the parents of a step, whose `stage.started` has the index `began`.
    pub fn of_step(&mut self, run: &Success, began: u64) -> Result<Parents> {
        let mut parents = Parents::default();
        for input in run.ingredients() {
            parents.add(self.of_input(input, began)?);
        }
        if let Some(image) = &run.started.image {
            parents.writers.extend(self.links.last_maker_of_image(image.id.0, began)?);
        }
        Ok(parents)
    }

    fn of_input(&mut self, input: &Artifact, before: u64) -> Result<Parents> {
        let mut parents = self.of_path(input.path.as_str(), input.digest, before, || self.is_empty(input))?;
        // If no step wrote a folder as a whole, each of its files is followed instead.
        if parents.writers.is_empty() && input.r#type == ObjectType::Tree {
            parents.add(self.of_files_in(input, before)?);
        }
        Ok(parents)
    }

    fn is_empty(&self, input: &Artifact) -> bool {
        match input.r#type {
            ObjectType::File => input.digest == Digest::of(""),
            ObjectType::Tree => self.folders.files_in(input).is_empty(),
        }
    }

    fn of_files_in(&mut self, folder: &Artifact, before: u64) -> Result<Parents> {
        let placed = placement(folder);
        if !self.final_parents_of_folders.contains_key(&placed) {
            if self.final_parents_of_folders.len() >= MOST_REMEMBERED_FOLDERS {
                self.final_parents_of_folders.clear();
            }
            let parents = self.look_up_each_file(folder, u64::MAX)?;
            self.final_parents_of_folders.insert(placed, parents);
        }
        let final_parents = &self.final_parents_of_folders[&placed];
        // A file comes from its last writer before `before`. If all its writers came before that, it is the final one.
        if final_parents.writers.last().is_none_or(|&latest| latest < before) {
            return Ok(final_parents.clone());
        }
        self.look_up_each_file(folder, before)
    }

    fn look_up_each_file(&self, folder: &Artifact, before: u64) -> Result<Parents> {
        let files = self.folders.files_in(folder);
        let mut files = Vec::from_iter(files.iter());
        // In the order of their keys, the look-ups read each block of the map once.
        files.sort_by_key(|(_, digest)| *digest);
        let mut parents = Parents::default();
        for (path, digest) in files {
            parents.add(self.of_file(path, *digest, before)?);
        }
        Ok(parents)
    }

    /// Finds the step that a file came from, among those that had finished before the event `before`.
    pub fn of_file(&self, path: &str, digest: Digest, before: u64) -> Result<Parents> {
        self.of_path(path, digest, before, || digest == Digest::of(""))
    }

    fn of_path(
        &self,
        path: &str,
        digest: Digest,
        before: u64,
        is_empty: impl Fn() -> bool,
    ) -> Result<Parents> {
        let mut parents = Parents::default();
        if let Some(writer) = self.links.last_writer_at(path, digest, before)? {
            parents.writers.insert(writer);
            return Ok(parents);
        }
        // All empty files are alike, and so are all empty folders. Their digest is no sign of a copy.
        if is_empty() || self.links.last_writer_anywhere(digest, before)?.is_none() {
            return Ok(parents);
        }
        // The file may be a copy of an output, unless it was read before that was written.
        let mut written_before = before;
        if let Some(reader) = self.links.first_reader(path, digest)? {
            parents.first_readers.insert(reader.step);
            written_before = before.min(reader.began);
        }
        parents.writers.extend(self.links.last_writer_anywhere(digest, written_before)?);
        Ok(parents)
    }
}
