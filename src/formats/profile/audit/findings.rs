//! Counts the checks of an audit, and collects the problems that they find.

use ledger_schema::body::ProfileAudited;

use super::{
    ExtractAuditError,
    cells::{agree, column_name, read_number},
};
use crate::{
    base::error::Result,
    formats::{
        loaded_file::LoadedFile,
        profile::number::ProfileNumber,
        sheet::{Sheet, SheetRow},
    },
};

/// The event holds the text of only this many problems.
const MOST_RECORDED: usize = 100;

/// What an audit of extracts found.
#[derive(Default)]
pub struct ExtractFindings {
    /// How many checks were made, whether or not they held.
    pub checked: u64,
    /// A sentence for each check that did not hold, which starts with its place.
    pub problems: Vec<String>,
}

/// The value that a cell should have.
pub(super) struct ExpectedCell {
    value: ProfileNumber,
    /// How many rounded samples went into the value. The more there were, the more a float may be off.
    samples: usize,
    /// The words that come before the value in a problem, to say where it is from.
    origin: &'static str,
}

impl ExpectedCell {
    pub fn from_series(value: ProfileNumber, samples: usize) -> Self {
        Self { value, samples, origin: "the time series gives" }
    }

    pub fn from_own_row(value: ProfileNumber, samples: usize) -> Self {
        Self { value, samples, origin: "its cells give" }
    }
}

impl ExtractFindings {
    /// Counts one check, and notes its `problem` unless it holds.
    pub(super) fn check(&mut self, holds: bool, problem: impl FnOnce() -> String) {
        self.checked += 1;
        if !holds {
            self.problems.push(problem());
        }
    }

    /// Checks that a cell has the expected value. It fails only if the cell holds no number.
    pub(super) fn check_cell(
        &mut self,
        sheet: &Sheet,
        row: &SheetRow,
        column: usize,
        expected: ExpectedCell,
    ) -> Result<()> {
        let ExpectedCell { value, samples, origin } = expected;
        let found = read_number(sheet, row, column)?;
        self.check(agree(found, value, samples), || {
            let name = column_name(sheet, column);
            let cause = if has_wrapped(found, value) { ": the sum wrapped at 2^64" } else { "" };
            format!("{}: {name} is {found}, but {origin} {value}{cause}", sheet.place(row))
        });
        Ok(())
    }

    /// Builds the event of an audit of `files`.
    pub fn event(&self, files: &[LoadedFile]) -> ProfileAudited {
        ProfileAudited::builder()
            .files(files.iter().map(LoadedFile::stored).collect())
            .passed(self.problems.is_empty())
            .checked(self.checked)
            .faults(self.problems.len() as u64)
            .problems(self.problems.iter().take(MOST_RECORDED).cloned().collect())
            .build()
    }

    /// Fails if any check did not hold.
    pub fn verdict(&self) -> Result<()> {
        let Some(first) = self.problems.first() else { return Ok(()) };
        Err(ExtractAuditError::ProblemsFound { problems: self.problems.len(), first: first.clone() }.into())
    }
}

/// Whether a wrong cell is what adding in 64 bits would give, as sh5util does.
fn has_wrapped(found: ProfileNumber, expected: ProfileNumber) -> bool {
    match (found, expected) {
        (ProfileNumber::Integer(found), ProfileNumber::Integer(expected)) => found == expected % (1 << 64),
        _ => false,
    }
}
