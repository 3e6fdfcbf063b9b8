//! Prints which Python a rerun was given, and how that differs from the recorded one.

use super::text::detail;
use crate::{
    base::text,
    host::python::is_seed,
    rerun::{PythonSource, PythonUsed},
};

const SHOWN_PACKAGES: usize = 12;

pub fn print(python: &PythonUsed) {
    let mut missing = Vec::new();
    let mut changed = Vec::new();
    for change in python.changes.iter().filter(|change| !is_seed(&change.name)) {
        match (&change.recorded, &change.present) {
            (Some(version), None) => missing.push(format!("{} {version}", change.name).trim_end().to_owned()),
            (Some(_), Some(_)) => changed.push(change),
            // An added package seldom matters, and an auditor's environment may have hundreds.
            (None, _) => {}
        }
    }
    if !missing.is_empty() {
        detail(format_args!("missing: {}", text::some_of(&missing, SHOWN_PACKAGES)));
    }
    if !changed.is_empty() {
        detail(format_args!("changed: {}", text::some_of(&changed, SHOWN_PACKAGES)));
    }

    let source = match python.source {
        PythonSource::Recorded => "at the recorded path",
        PythonSource::Given => "from --python",
        PythonSource::Rebuilt => "rebuilt and checked against the lock",
        PythonSource::Active => "the active environment",
        PythonSource::Project => "the project's environment",
        PythonSource::System => "the system's",
    };
    let mut version = python.version.clone().unwrap_or_else(|| "unknown version".to_owned());
    if let Some(recorded) = &python.recorded_version
        && *recorded != version
    {
        version += &format!(", recorded with {recorded}");
    } else if python.other_interpreter {
        version += ", in another build";
    }
    detail(format_args!("python: {} ({version}; {source})", python.path));
}
