//! Says how the packages of one Python environment differ from those of another.

use std::{collections::BTreeMap, fmt};

use ledger_schema::body::{LockedPackage, OriginKind, PythonLock};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A package that is not as it was recorded. If both versions are equal, its files differ.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PackageChange {
    /// The package's name.
    pub name: String,
    /// The present version, or null if the package is missing.
    pub present: Option<String>,
    /// The recorded version, or null if the recorded environment did not have the package.
    pub recorded: Option<String>,
}

impl fmt::Display for PackageChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Code that belongs to no package has an empty version.
        let label = |version: &str| format!("{} {version}", self.name).trim_end().to_owned();
        match (&self.recorded, &self.present) {
            (Some(recorded), Some(present)) if recorded == present => {
                write!(f, "{} has other files", label(recorded))
            }
            (Some(recorded), Some(present)) => write!(f, "{} is now {present}", label(recorded)),
            (Some(recorded), None) => write!(f, "{} is missing", label(recorded)),
            (None, present) => write!(f, "{} was added", label(present.as_deref().unwrap_or_default())),
        }
    }
}

/// Compares two locks. What is missing comes first, and what was added comes last.
pub fn between_locks(recorded: &PythonLock, present: &PythonLock) -> Vec<PackageChange> {
    let mut unmatched: Vec<&LockedPackage> = present.packages.iter().collect();
    let mut changes = Vec::new();
    for package in &recorded.packages {
        // conda and pip may each have a package of one name, and unlisted code may lie in a package's folder.
        let namesakes = unmatched.iter().enumerate().filter(|(_, other)| {
            other.name == package.name && other.version.is_empty() == package.version.is_empty()
        });
        let nearest = namesakes.min_by_key(|(_, other)| is_conda(other) != is_conda(package));
        let counterpart = nearest.map(|(position, _)| position).map(|position| unmatched.remove(position));
        if counterpart.is_some_and(|other| other.version == package.version && other.files == package.files) {
            continue;
        }
        changes.push(PackageChange {
            name: package.name.clone(),
            recorded: Some(package.version.clone()),
            present: counterpart.map(|other| other.version.clone()),
        });
    }
    for added in unmatched {
        changes.push(PackageChange {
            name: added.name.clone(),
            recorded: None,
            present: Some(added.version.clone()),
        });
    }
    missing_first(changes)
}

fn is_conda(package: &LockedPackage) -> bool {
    package.origin.kind == OriginKind::Conda
}

/// Compares two lists of versions by name, for a record that has no lock.
pub fn between_versions(
    recorded: &BTreeMap<String, String>,
    present: &BTreeMap<String, String>,
) -> Vec<PackageChange> {
    let added = present.keys().filter(|name| !recorded.contains_key(*name));
    let mut changes = Vec::new();
    for name in recorded.keys().chain(added) {
        let recorded = recorded.get(name).cloned();
        let present = present.get(name).cloned();
        if recorded != present {
            changes.push(PackageChange { name: name.clone(), recorded, present });
        }
    }
    missing_first(changes)
}

fn missing_first(mut changes: Vec<PackageChange>) -> Vec<PackageChange> {
    changes.sort_by_key(|change| change.present.is_some());
    changes
}
