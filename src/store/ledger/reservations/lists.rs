//! The reservations of a stage that has very many subjects.
//!
//! The kernel goes through all locks of a file for each request. So such a stage writes the offsets of its subjects
//! into a numbered list, and locks only that number. A list counts for as long as its number is locked.

use std::{collections::HashSet, fs, path::PathBuf};

use super::{Marks, Reservation, StageUse, offset_of};
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// Whoever holds a list holds this too, so that others need not ask after each list.
const ANY_LIST: &[u8] = b"/any list";
const LISTS: usize = 64;

impl Reservation {
    /// Writes a stage's marks and outputs into a free list. Returns false if all lists are in use.
    pub(super) fn try_list(&self, marks: &Marks, usage: &StageUse<'_>) -> Result<bool> {
        for number in 0..LISTS {
            if !self.try_take(&list_subject(number))? {
                continue;
            }
            let outputs = usage.outputs.iter().map(|output| output.as_str().as_bytes());
            let mut bytes = Vec::new();
            for subject in outputs.chain(marks.own.iter().map(Vec::as_slice)) {
                bytes.extend(offset_of(subject).to_le_bytes());
            }
            let path = self.list_path(number);
            // The last holder may have been another user, whose file can be replaced but not written.
            files::remove(&path);
            fs::write(&path, bytes).doing("write", &path)?;
            self.share(ANY_LIST)?;
            return Ok(true);
        }
        Ok(false)
    }

    /// Returns the offsets in the lists that others hold. A list that is still being written may be missed, since its
    /// stage has yet to look at the marks of this one.
    pub(super) fn listed_by_others(&self) -> Result<HashSet<u64>> {
        let mut offsets = HashSet::new();
        if !self.is_held_by_another(ANY_LIST) {
            return Ok(offsets);
        }
        for number in 0..LISTS {
            if !self.is_held_by_another(&list_subject(number)) {
                continue;
            }
            let path = self.list_path(number);
            if let Some(bytes) = files::if_present(fs::read(&path)).doing("read", &path)? {
                let (numbers, _unfinished) = bytes.as_chunks();
                offsets.extend(numbers.iter().copied().map(u64::from_le_bytes));
            }
        }
        Ok(offsets)
    }

    pub(super) fn list_path(&self, number: usize) -> PathBuf {
        self.path.with_extension(number.to_string())
    }
}

fn list_subject(number: usize) -> Vec<u8> {
    format!("/list {number}").into_bytes()
}
