//! What the projections `stages`, `benchmarks` and `models` say of one stage, each in its version 1.

use ledger_schema::{
    Artifact, ContentVersion, ObjectType, StagePath,
    body::{BenchmarkCompared, Check, Contract, EngineChecked, EngineInstalled, Output},
};
use serde_json::{Map, Value, json};

use super::{portable, variation};
use crate::history::Success;

/// Describes what a stage was asked and what it gave. With `inputs_vary`, no digest of an output is shown.
pub(super) fn stage(run: &Success, inputs_vary: bool) -> Value {
    let mut outputs = Map::new();
    for (declared, written) in run.spec().outputs.iter().zip(&run.finished.outputs) {
        outputs.insert(declared.path.to_string(), output(run, declared, written, inputs_vary));
    }
    let mut stage = settings(run);
    stage["outputs"] = outputs.into();
    stage
}

/// Describes a stage's spec, apart from its outputs. A setting that is absent or an empty list is left out.
fn settings(run: &Success) -> Value {
    let spec = run.spec();
    let mut settings = json!({
        "kind": spec.kind,
        "params": spec.params,
        "inputs": spec.inputs,
        "image": spec.image,
        "lock": spec.lock,
        "exclude": spec.exclude,
        "parameters": spec.parameters,
        "patterns": spec.patterns,
        "metrics": spec.metrics,
        "rules": spec.rules,
        // The values of variables may differ from host to host, so only their names are shown.
        "variables": spec.variables.keys().collect::<Vec<_>>(),
    });
    if spec.folder != StagePath::project() {
        settings["folder"] = json!(spec.folder);
    }
    if let Some(exact) = &spec.exact {
        settings["exact"] = json!(exact);
    }
    if !spec.path_excludes.is_empty() {
        settings["path_excludes"] = json!(spec.path_excludes);
    }
    if let Value::Object(fields) = &mut settings {
        fields.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    portable::strip_paths(&mut settings, run);
    settings
}

fn output(run: &Success, declared: &Output, written: &Artifact, inputs_vary: bool) -> Value {
    let mut output = json!({ "compare": declared.compare });
    if !declared.volatile.is_empty() {
        output["volatile"] = json!(declared.volatile);
    }
    if declared.unordered {
        output["unordered"] = json!(true);
    }
    if !declared.members.is_empty() {
        output["members"] = json!(declared.members);
    }
    if inputs_vary || variation::always_varies(run) {
        return output;
    }
    if declared.compare == Contract::Content && written.content_version != ContentVersion::default() {
        output["content_version"] = json!(written.content_version);
    }
    match (declared.compare, written.content) {
        (Contract::Bytes, _) if written.r#type == ObjectType::Tree => {
            output["tree_sha256"] = json!(written.digest)
        }
        (Contract::Bytes, _) => output["sha256"] = json!(written.digest),
        (Contract::Content, Some(content)) => output["content_sha256"] = json!(content),
        _ => {}
    }
    output
}

/// Describes what a stage compared and how that went, but no measurement. Returns `None` if it compared no benchmark.
pub(super) fn benchmark(run: &Success) -> Option<Value> {
    let BenchmarkCompared { status, threshold, regression, comparisons, .. } =
        run.reported(BenchmarkCompared::KIND).next()?;
    let compared: Vec<_> = comparisons.iter().map(|pair| format!("{}: {}", pair.key, pair.metric)).collect();
    let mut benchmark =
        json!({ "status": status, "threshold": threshold, "regression": regression, "compared": compared });
    portable::strip_paths(&mut benchmark, run);
    Some(benchmark)
}

/// Describes the model that a stage installed, or else the engine that it checked. Returns `None` if it did neither.
pub(super) fn model(run: &Success, inputs_vary: bool) -> Option<Value> {
    let Some(EngineInstalled { candidate, name, version, .. }) = run.reported(EngineInstalled::KIND).next()
    else {
        return checked_engine(run, inputs_vary);
    };
    let mut installed = json!({ "candidate": candidate, "name": name, "version": version });
    portable::strip_paths(&mut installed, run);
    Some(installed)
}

/// Describes an engine by its checks alone, so that a built one and a reused one look alike.
fn checked_engine(run: &Success, inputs_vary: bool) -> Option<Value> {
    let checks: Vec<EngineChecked> = run.reported(EngineChecked::KIND).collect();
    if checks.is_empty() {
        return None;
    }
    let mut model = json!({});
    for checked in checks {
        let name = match checked.check {
            Check::Contract => "contract",
            Check::Smoke => "smoke",
            _ => continue,
        };
        model[name] = json!(if checked.passed { "passed" } else { "failed" });
        if inputs_vary {
            continue;
        }
        // An engine stage's first input is its ONNX model, and its only output is its candidate.
        model["model_sha256"] = json!(run.started.inputs.first()?.digest);
        if run.spec().outputs.first()?.compare == Contract::Bytes {
            model["engine_sha256"] = json!(checked.engine);
        }
    }
    Some(model)
}
