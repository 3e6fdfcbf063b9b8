//! Checks that the host has what a pipeline or a stage requires.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use ledger_schema::{
    StagePath,
    body::{PreflightChecked, Reading, Requirements},
};
use serde_json::Value;

use crate::{
    base::{
        error::{ErrorKind, Fact, Result},
        text,
    },
    host::environment::{self, gpu},
};

/// The host does not meet some requirements.
#[derive(Debug, thiserror::Error)]
#[error("{}", readings.iter().map(describe).collect::<Vec<_>>().join("; "))]
pub struct UnmetRequirements {
    /// The readings that did not pass.
    readings: Vec<Reading>,
}

impl Fact for UnmetRequirements {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// One requirement, before it is measured.
struct HostDemand {
    requirement: &'static str,
    /// The path or GPU that the requirement is about.
    of: Option<String>,
    required: Value,
}

impl HostDemand {
    fn measured(self, found: impl Into<Value>, passed: bool) -> Reading {
        let reading =
            Reading::builder().requirement(self.requirement).maybe_of(self.of).required(self.required);
        reading.found(found.into()).passed(passed).build()
    }

    fn unreadable(self, problem: impl ToString) -> Reading {
        let reading =
            Reading::builder().requirement(self.requirement).maybe_of(self.of).required(self.required);
        reading.problem(problem.to_string()).passed(false).build()
    }
}

/// Measures all that is required, or returns `None` if nothing is. `gpus` are those that the work will use.
pub fn read(
    required: &Requirements,
    gpus: &[u32],
    locate: impl Fn(&StagePath) -> PathBuf,
) -> Option<PreflightChecked> {
    let mut readings = Vec::new();
    if let Some(name) = &required.host {
        readings.push(read_host(name));
    }
    for (path, &bytes) in &required.free_bytes {
        readings.push(read_free_bytes(path, &locate(path), bytes));
    }
    for &number in gpus {
        if let Some(model) = &required.gpu_model {
            readings.push(read_gpu_model(number, model));
        }
        if required.gpu_idle {
            readings.push(read_gpu_idle(number));
        }
    }
    if readings.is_empty() {
        return None;
    }
    let passed = readings.iter().all(|reading| reading.passed);
    Some(PreflightChecked::builder().passed(passed).readings(readings).build())
}

fn read_host(required: &str) -> Reading {
    let demand = HostDemand { requirement: "host", of: None, required: required.into() };
    let host = environment::host();
    demand.measured(host.as_str(), is_same_host(required, &host))
}

fn read_free_bytes(path: &StagePath, place: &Path, required: u64) -> Reading {
    let demand =
        HostDemand { requirement: "free_bytes", of: Some(path.to_string()), required: required.into() };
    // A folder that is yet to be made will be on the file system of the one above it.
    let existing = place.ancestors().find(|above| above.exists()).unwrap_or(place);
    match rustix::fs::statvfs(existing) {
        Ok(space) => {
            let free_bytes = space.f_bavail.saturating_mul(space.f_frsize);
            demand.measured(free_bytes, free_bytes >= required)
        }
        Err(error) => demand.unreadable(format!("it cannot be read: {error}")),
    }
}

fn read_gpu_model(number: u32, model: &str) -> Reading {
    let demand =
        HostDemand { requirement: "gpu_model", of: Some(format!("cuda:{number}")), required: model.into() };
    match gpu::find(number) {
        Ok(gpu) => demand.measured(gpu.card.name.as_str(), has_words(&gpu.card.name, model)),
        Err(error) => demand.unreadable(error),
    }
}

fn read_gpu_idle(number: u32) -> Reading {
    let demand =
        HostDemand { requirement: "gpu_idle", of: Some(format!("cuda:{number}")), required: true.into() };
    let card = match gpu::find(number) {
        Ok(gpu) => gpu.card,
        Err(error) => return demand.unreadable(error),
    };
    match gpu::processes(card) {
        Ok(processes) => {
            let is_idle = processes.is_empty();
            demand.measured(processes, is_idle)
        }
        Err(problem) => demand.unreadable(problem),
    }
}

/// Fails unless every reading has passed.
pub fn judge(checked: &PreflightChecked) -> Result<()> {
    let readings: Vec<_> = checked.readings.iter().filter(|reading| !reading.passed).cloned().collect();
    if readings.is_empty() {
        return Ok(());
    }
    Err(UnmetRequirements { readings }.into())
}

/// Says in words what was required, and what was found.
pub fn describe(reading: &Reading) -> String {
    let of = reading.of.as_deref().unwrap_or_default();
    let required = spell(&reading.required);
    let demand = match reading.requirement.as_str() {
        "host" => format!("the host's name must be {required}"),
        "free_bytes" => format!("free disk on {of} must be {required} or more"),
        "gpu_model" => format!("the model of {of} must be {required}"),
        "gpu_idle" => format!("compute processes on {of} must be none"),
        // A later release may have recorded a requirement that this one does not know.
        other => format!("{other} {of} must be {required}"),
    };
    match &reading.found {
        Some(found) => format!("{demand}, and is: {}", spell(found)),
        None => format!("{demand}, but {}", reading.problem.as_deref().unwrap_or("it could not be read")),
    }
}

/// Puts a value of a reading into words. Every number in a reading counts bytes.
fn spell(value: &Value) -> String {
    match value {
        Value::String(name) => name.clone(),
        Value::Number(bytes) => HumanBytes(bytes.as_u64().unwrap_or_default()).to_string(),
        Value::Array(items) if !items.is_empty() => {
            let spelled: Vec<_> = items.iter().map(spell).collect();
            text::some_of(&spelled, 5)
        }
        _ => "none".to_owned(),
    }
}

/// Compares host names. A required name with no domain stands for that host in any domain.
fn is_same_host(required: &str, host: &str) -> bool {
    let short_name = host.split('.').next().unwrap_or(host);
    host.eq_ignore_ascii_case(required) || short_name.eq_ignore_ascii_case(required)
}

/// Says whether `name` has every word of `wanted`. Whole words count, so that an A100 does not pass for an A10.
fn has_words(name: &str, wanted: &str) -> bool {
    let present = lowercase_words(name);
    lowercase_words(wanted).iter().all(|word| present.contains(word))
}

fn lowercase_words(text: &str) -> Vec<String> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_by_whole_parts() {
        assert!(has_words("NVIDIA A100-SXM4-80GB", "a100 80GB"));
        assert!(!has_words("NVIDIA A100-SXM4-80GB", "A10"));
        assert!(is_same_host("gpu1", "GPU1.lab.example"));
        assert!(!is_same_host("gpu1", "gpu10"));
        assert!(!is_same_host("gpu1.lab.example", "gpu1.other.example"));
    }

    #[test]
    fn only_what_is_unmet_is_reported() {
        let locate = |_: &StagePath| std::env::temp_dir().join("not/made/yet");
        assert!(read(&Requirements::default(), &[0], locate).is_none());

        let mut required = Requirements::default();
        required.host = Some(environment::host());
        required.free_bytes.insert(StagePath::project(), u64::MAX);
        let checked = read(&required, &[], locate).unwrap();
        assert!(!checked.passed);
        let message = judge(&checked).unwrap_err().to_string();
        assert!(message.starts_with("free disk on . must be 16.00 EiB or more, and is: "), "{message}");
        assert!(!message.contains(';'));
    }
}
