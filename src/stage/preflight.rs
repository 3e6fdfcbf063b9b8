//! Holds the host against what a pipeline or stage requires.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use ledger_schema::{
    StagePath,
    body::{PreflightChecked, Reading, Requirements},
};
use serde_json::{Value, json};

use crate::{
    base::error::{Error, Result},
    host::{environment, environment::gpu},
};

/// Takes every reading, or none if nothing is required. `gpus` are those that the work will use.
pub fn read(
    required: &Requirements,
    gpus: &[u32],
    locate: impl Fn(&StagePath) -> PathBuf,
) -> Option<PreflightChecked> {
    let mut readings = Vec::new();
    let mut note =
        |requirement: &str, of: Option<String>, required: Value, found: Result<(Value, bool), String>| {
            let reading = Reading::builder().requirement(requirement).maybe_of(of).required(required);
            readings.push(match found {
                Ok((found, passed)) => reading.found(found).passed(passed).build(),
                Err(problem) => reading.problem(problem).passed(false).build(),
            });
        };
    if let Some(name) = &required.host {
        let host = environment::host();
        note("host", None, json!(name), Ok((json!(host), is_same_host(name, &host))));
    }
    for (path, &bytes) in &required.free_bytes {
        let found = free_bytes(&locate(path)).map(|free| (json!(free), free >= bytes));
        note("free_bytes", Some(path.to_string()), json!(bytes), found);
    }
    for &number in gpus {
        let card = || gpu::find(number).map(|visible| visible.card).map_err(|error| error.message);
        if let Some(model) = &required.gpu_model {
            let found = card().map(|card| (json!(card.name), has_words(&card.name, model)));
            note("gpu_model", Some(format!("cuda:{number}")), json!(model), found);
        }
        if required.gpu_idle {
            let found = card().and_then(gpu::processes).map(|busy| (json!(busy), busy.is_empty()));
            note("gpu_idle", Some(format!("cuda:{number}")), json!(true), found);
        }
    }
    let passed = readings.iter().all(|reading| reading.passed);
    (!readings.is_empty()).then(|| PreflightChecked::builder().passed(passed).readings(readings).build())
}

pub fn judge(checked: &PreflightChecked) -> Result<()> {
    let unmet = checked.readings.iter().filter(|reading| !reading.passed);
    let unmet: Vec<_> = unmet.map(describe).collect();
    if unmet.is_empty() {
        return Ok(());
    }
    Err(Error::unavailable(unmet.join("; "))
        .old_hint("put that right, use another host, or change `require`"))
}

/// For people.
pub fn describe(reading: &Reading) -> String {
    fn spell(value: &Value) -> String {
        match value {
            Value::String(name) => name.clone(),
            Value::Number(bytes) => HumanBytes(bytes.as_u64().unwrap_or_default()).to_string(),
            Value::Array(items) if !items.is_empty() => {
                crate::base::text::some_of(&Vec::from_iter(items.iter().map(spell)), 5)
            }
            _ => "none".to_owned(),
        }
    }
    let (of, required) = (reading.of.as_deref().unwrap_or_default(), spell(&reading.required));
    let demand = match reading.requirement.as_str() {
        "host" => format!("the host's name must be {required}"),
        "free_bytes" => format!("free disk on {of} must be {required} or more"),
        "gpu_model" => format!("the model of {of} must be {required}"),
        "gpu_idle" => format!("compute processes on {of} must be none"),
        other => format!("{other} {of} must be {required}"),
    };
    match &reading.found {
        Some(found) => format!("{demand}, and is: {}", spell(found)),
        None => format!("{demand}, but {}", reading.problem.as_deref().unwrap_or("it could not be read")),
    }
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
    let space = rustix::fs::statvfs(existing).map_err(|error| format!("it cannot be read: {error}"))?;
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
