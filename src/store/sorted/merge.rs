//! Reads the layers of a sorted map as one. Of the layers that have a key, the newest decides its value.

use std::{collections::btree_map, ops::Bound};

use super::{
    Writes,
    file::{SortedCursor, SortedFile},
};
use crate::base::error::Result;

type WrittenPair<'a> = (&'a Vec<u8>, &'a Option<Vec<u8>>);

/// A position in one layer.
enum LayerCursor<'a> {
    Memory { current: Option<WrittenPair<'a>>, rest: btree_map::Range<'a, Vec<u8>, Option<Vec<u8>>> },
    File(SortedCursor<'a>),
}

impl LayerCursor<'_> {
    fn key(&self) -> Option<&[u8]> {
        match self {
            Self::Memory { current, .. } => current.map(|(key, _)| key.as_slice()),
            Self::File(cursor) => cursor.key(),
        }
    }

    fn value(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Memory { current, .. } => Ok(current.and_then(|(_, value)| value.clone())),
            Self::File(cursor) => cursor.value(),
        }
    }

    fn advance(&mut self) -> Result<()> {
        match self {
            Self::Memory { current, rest } => *current = rest.next(),
            Self::File(cursor) => cursor.advance()?,
        }
        Ok(())
    }
}

/// Shows `visit` each key from `from` on that starts with `prefix`, in order, until it returns false. A key that
/// was removed comes with no value. `memory` has its newest layer first, and `files` has its newest last.
pub fn walk(
    memory: &[&Writes],
    files: &[SortedFile],
    prefix: &[u8],
    from: &[u8],
    mut visit: impl FnMut(&[u8], Option<Vec<u8>>) -> Result<bool>,
) -> Result<()> {
    let mut cursors = Vec::with_capacity(memory.len() + files.len());
    for writes in memory {
        let mut rest = writes.range::<[u8], _>((Bound::Included(from), Bound::Unbounded));
        cursors.push(LayerCursor::Memory { current: rest.next(), rest });
    }
    for file in files.iter().rev() {
        cursors.push(LayerCursor::File(file.seek(from)?));
    }

    let mut key = Vec::new();
    loop {
        cursors.retain(|cursor| cursor.key().is_some_and(|key| key.starts_with(prefix)));
        // Among equal keys this takes the first, which is that of the newest layer.
        let Some(lowest) = cursors.iter().min_by_key(|cursor| cursor.key()) else { return Ok(()) };
        key.clear();
        key.extend_from_slice(lowest.key().unwrap_or_default());
        if !visit(&key, lowest.value()?)? {
            return Ok(());
        }
        for cursor in &mut cursors {
            if cursor.key() == Some(&key) {
                cursor.advance()?;
            }
        }
    }
}
