//! Compares two things that the user named: files, folders, pipes or stored objects.

use std::{fs::File, os::unix::fs::FileTypeExt as _, path::Path};

use ledger_schema::{Artifact, StagePath};

use super::{ViewError, stored_object};
use crate::{
    base::error::{ErrorKind, Result},
    formats::diff::{self, FileComparison, Side, Terms},
    stage::sides,
    store::{
        ledger::Ledger,
        objects::{DigestPrefix, Scanner, Selection},
    },
};

/// One of the two things that are compared.
pub struct DiffOperand<'a> {
    /// What the user typed for it.
    typed: &'a str,
    side: Side,
    /// Its file name, from which a format without a signature, such as CSV, can be told.
    name: String,
    /// The ledger that has it, if it is a stored object. What was fetched from an export lasts only as long as that.
    _ledger: Option<Ledger>,
}

impl<'a> DiffOperand<'a> {
    /// Opens what is at the path `typed`, or else the stored object whose digest starts so.
    ///
    /// `exclude` has patterns for what is no part of a folder. `open_ledger` is called only for a digest, so files
    /// can be compared where there is no ledger.
    pub fn open(
        typed: &'a str,
        exclude: &[String],
        open_ledger: impl FnOnce() -> Result<Ledger>,
    ) -> Result<Self> {
        if let Some(side) = open_path(typed, exclude)? {
            return Ok(Self { typed, side, name: typed.to_owned(), _ledger: None });
        }
        let absent = || ViewError::NoSuchOperand { typed: typed.to_owned() }.into();
        let Some(prefix) = DigestPrefix::parse(typed) else { return Err(absent()) };
        let Ok(ledger) = open_ledger() else { return Err(absent()) };
        let (object, name) = stored_object::find(&ledger, typed, &prefix)?;
        let side = sides::stored(&Artifact::new(StagePath::project(), object), ledger.objects())?;
        Ok(Self { typed, side, name, _ledger: Some(ledger) })
    }
}

/// Returns the name from which the format of both operands is told.
fn shared_name<'a>(first: &'a DiffOperand<'_>, second: &'a DiffOperand<'_>) -> &'a str {
    let only_second_names_format = !diff::names_format(&first.name) && diff::names_format(&second.name);
    if only_second_names_format { &second.name } else { &first.name }
}

/// Lists what a comparison that has fulfilled `terms` says less of than it seems to.
pub fn weak_points(
    first: &DiffOperand<'_>,
    second: &DiffOperand<'_>,
    found: &FileComparison,
    terms: Terms<'_>,
) -> Result<Vec<String>> {
    let mut sentences = Vec::from_iter(diff::empty_terms(&first.side, shared_name(first, second), terms)?);
    sentences.extend(found.weak_points(terms));
    Ok(sentences)
}

pub fn compare(
    first: &DiffOperand<'_>,
    second: &DiffOperand<'_>,
    terms: Terms<'_>,
) -> Result<FileComparison> {
    match diff::compare(&first.side, &second.side, shared_name(first, second), terms) {
        // Whichever format was found malformed, the error does not know which of the two operands it is about.
        Err(error) if error.kind() == ErrorKind::BadInput => {
            Err(error.at(format_args!("{} or {}", first.typed, second.typed)))
        }
        result => result,
    }
}

/// Opens a file, a pipe or a folder. Returns `None` if there is nothing at the path.
fn open_path(typed: &str, exclude: &[String]) -> Result<Option<Side>> {
    let place = Path::new(typed);
    if place.is_file() {
        if let Err(source) = File::open(place) {
            return Err(ViewError::UnreadableOperand { typed: typed.to_owned(), source }.into());
        }
        return Ok(Some(Side::named(place)));
    }
    if place.metadata().is_ok_and(|found| found.file_type().is_fifo()) {
        return Ok(Some(Side::piped(place)?));
    }
    if place.exists() && !place.is_dir() {
        return Err(ViewError::SpecialOperand { typed: typed.to_owned() }.into());
    }
    let scan = Scanner::new(&Selection::excluding(exclude)?).scan(&StagePath::project(), place)?;
    Ok(scan.map(|scan| sides::scanned(&scan, place)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_no_path_and_no_digest_is_refused_without_opening_a_ledger() {
        let folder = tempfile::tempdir().unwrap();
        let typed = folder.path().join("absent").to_string_lossy().into_owned();
        let opened = DiffOperand::open(&typed, &[], || panic!("no ledger is needed"));
        let Err(error) = opened else { panic!("an absent file was opened") };
        assert!(matches!(error.fact(), Some(ViewError::NoSuchOperand { .. })));
    }
}
