//! Holds the host against what a pipeline or stage requires.

use std::path::Path;

use indicatif::HumanBytes;
use ledger_schema::body::{PreflightChecked, Reading, Requirements};

use super::Workspace;
use crate::{
    environment::{self, gpu},
    error::{Error, Result},
};

/// Takes every reading, or none if nothing is required. `gpus` are those that the work will use.
pub fn read(required: &Requirements, gpus: &[u32], workspace: &Workspace) -> Option<PreflightChecked> {
    let mut readings = Vec::new();
    let mut note = |subject: String, required: &str, found: Result<(String, bool), String>| {
        let (found, passed) = found.unwrap_or_else(|why| (why, false));
        readings
            .push(Reading::builder().subject(subject).required(required).found(found).passed(passed).build());
    };
    if let Some(name) = &required.host {
        let host = environment::host();
        note("the host's name".into(), name, Ok((host.clone(), is_same_host(name, &host))));
    }
    for (path, &bytes) in &required.free_bytes {
        let found =
            free_bytes(&workspace.locate(path)).map(|free| (HumanBytes(free).to_string(), free >= bytes));
        note(format!("free disk on {path}"), &format!("{} or more", HumanBytes(bytes)), found);
    }
    for &number in gpus {
        let card = || gpu::find(number).map(|visible| visible.card).map_err(|error| error.message);
        if let Some(model) = &required.gpu_model {
            let found = card().map(|card| (card.name.clone(), has_words(&card.name, model)));
            note(format!("the model of cuda:{number}"), model, found);
        }
        if required.gpu_idle {
            let found = card().and_then(gpu::processes).map(|busy| match busy.is_empty() {
                true => ("none".to_owned(), true),
                false => (crate::terminal::some_of(&busy, 5), false),
            });
            note(format!("compute processes on cuda:{number}"), "none", found);
        }
    }
    let passed = readings.iter().all(|reading| reading.passed);
    (!readings.is_empty()).then(|| PreflightChecked::builder().passed(passed).readings(readings).build())
}

pub fn judge(checked: &PreflightChecked) -> Result<()> {
    let unmet = checked.readings.iter().filter(|reading| !reading.passed);
    let unmet: Vec<_> = unmet
        .map(|Reading { subject, required, found, .. }| {
            format!("{subject} must be {required}, and is: {found}")
        })
        .collect();
    if unmet.is_empty() {
        return Ok(());
    }
    Err(Error::unavailable(unmet.join("; ")).hint("put that right, use another host, or change `require`"))
}

/// A name with no domain stands for that host in any domain.
fn is_same_host(required: &str, host: &str) -> bool {
    host.eq_ignore_ascii_case(required)
        || host.split('.').next().is_some_and(|short| short.eq_ignore_ascii_case(required))
}

/// By whole words, so that an A100 does not pass for an A10.
fn has_words(name: &str, wanted: &str) -> bool {
    let words = |text: &str| {
        let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        words.map(str::to_lowercase).collect::<Vec<_>>()
    };
    words(wanted).iter().all(|word| words(name).contains(word))
}

/// A folder that is yet to be made will be on the file system of the one above it.
fn free_bytes(path: &Path) -> Result<u64, String> {
    let existing = path.ancestors().find(|above| above.exists()).unwrap_or(path);
    let space = rustix::fs::statvfs(existing).map_err(|error| format!("unreadable: {error}"))?;
    Ok(space.f_bavail.saturating_mul(space.f_frsize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_by_whole_parts() {
        assert!(
            has_words("NVIDIA A100-SXM4-80GB", "a100 80GB") && !has_words("NVIDIA A100-SXM4-80GB", "A10")
        );
        assert!(is_same_host("gpu1", "GPU1.lab.example"));
        assert!(!is_same_host("gpu1", "gpu10") && !is_same_host("gpu1.lab.example", "gpu1.other.example"));
    }
}
