//! Writes a check's results as JUnit XML and as Markdown.

mod junit;
pub(super) mod markdown;

use std::{
    fs::{self, File},
    io::Write as _,
    path::Path,
};

use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// How a case ended. A summary lists its cases in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Failed,
    Skipped,
    Passed,
}

/// One thing that a command checked, or left unchecked.
pub struct Case {
    pub name: String,
    pub status: Status,
    /// The result in a word or two, such as a verdict.
    pub outcome: String,
    pub details: Vec<String>,
}

impl Case {
    pub fn new(name: impl ToString, status: Status, outcome: impl ToString) -> Self {
        Self { name: name.to_string(), status, outcome: outcome.to_string(), details: Vec::new() }
    }

    /// Adds lines of details.
    pub fn with(mut self, details: impl IntoIterator<Item = impl ToString>) -> Self {
        self.details.extend(details.into_iter().map(|detail| detail.to_string()));
        self
    }
}

/// Empties the JUnit file of an earlier check, so that its pass does not stand if this process is killed.
/// A file that holds anything but XML is refused.
pub fn clear_junit(path: &Path) -> Result<()> {
    files::check_spares(path, "<")?;
    if files::is_replaceable(path) {
        fs::write(path, "").doing("write", path)?;
    }
    Ok(())
}

pub fn save_junit(path: &Path, title: &str, cases: &[Case]) -> Result<()> {
    files::save(path, &junit::render(title, cases))
}

/// Adds a summary in Markdown to the end of a file, which all steps of a CI job may share.
pub fn append_summary(path: &Path, title: &str, cases: &[Case]) -> Result<()> {
    files::create_folder(files::parent(path))?;
    let mut file = File::options().append(true).create(true).open(path).doing("write", path)?;
    file.write_all(markdown::render(title, cases).as_bytes()).doing("write", path)
}

fn count_with(status: Status, cases: &[Case]) -> usize {
    cases.iter().filter(|case| case.status == status).count()
}
