//! Projections that are the same on every machine, to be committed and compared.
//!
//! Invariant: two independent runs of one pipeline on the same data give equal snapshots. So a
//! snapshot has no time, host, key, absolute path, finishing order or replay result, and no digest
//! of anything that may vary.
//!
//! Invariant: a projection never changes its form. It names each field that it takes from an
//! event, and a new form is a new version, beside the old one.
//!
//! Checked by `machine_and_order_leave_no_trace`.

mod diff;
mod portable;
mod render;

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{
    ObjectType, StageName, StagePath,
    body::{
        BenchmarkCompared, Check, Contract, EngineChecked, EngineInstalled, FeaturesComputed, HandoffFrozen,
        Output, ProfileExtracted, ProfileMerged, ProtocolLocked, SourceAcquired, SplitComputed,
    },
};
use serde_json::{Map, Value, json};

pub use diff::{Difference, diff};
pub use render::render;

use crate::history::Success;

/// The projections that a new snapshot has, each with its version.
pub const PROJECTIONS: &[(&str, u32)] = &[
    ("stages", 1),
    ("sources", 1),
    ("features", 1),
    ("splits", 1),
    ("models", 1),
    ("locks", 1),
    ("handoffs", 1),
    ("benchmarks", 1),
];

/// Computes one projection from each stage's latest success. `None` if this build does not have it.
pub fn project(name: &str, version: u32, runs: &[Success]) -> Option<Value> {
    let varying = varying(runs);
    let reports = |kind: &str, fields: &[&str]| {
        let steady =
            runs.iter().filter(|run| !varying.contains(&run.name) && loose_outputs(run).next().is_none());
        by_stage(steady.filter_map(|run| {
            let body = &run.reports.iter().rfind(|report| report.kind == kind)?.body;
            let picked =
                fields.iter().filter_map(|&field| Some((field.to_owned(), body.get(field)?.clone())));
            Some((run, picked.collect()))
        }))
    };
    Some(match (name, version) {
        ("stages", 1) => by_stage(runs.iter().map(|run| (run, stage(run, varying.contains(&run.name))))),
        ("sources", 1) => reports(SourceAcquired::KIND, &["sha256", "size", "credit", "members"]),
        ("features", 1) => reports(FeaturesComputed::KIND, &["records", "features", "tensors", "excluded"]),
        ("locks", 1) => reports(ProtocolLocked::KIND, &["files"]),
        ("handoffs", 1) => reports(
            HandoffFrozen::KIND,
            &["manifest", "code_archive", "code_files", "payload_files", "payload_bytes", "rebuild_maps"],
        ),
        ("splits", 1) => reports(
            SplitComputed::KIND,
            &[
                "dataset",
                "source_records",
                "unseen_records",
                "seen_records",
                "embargoed_records",
                "unseen_observed_bindings",
                "exclusions",
                "primary_eligible",
                "secondary_eligible",
            ],
        ),
        ("benchmarks", 1) => by_stage(runs.iter().filter_map(|run| Some((run, benchmark(run)?)))),
        ("models", 1) => {
            by_stage(runs.iter().filter_map(|run| Some((run, model(run, varying.contains(&run.name))?))))
        }
        _ => return None,
    })
}

/// The digests of each stage's inputs, in its spec's order, unless they may vary. They say whether a stage has
/// changed, and are no part of its result.
pub fn input_digests(runs: &[Success]) -> Value {
    let varying = varying(runs);
    let digests = |run: &Success| run.started.inputs.iter().map(|input| json!(input.digest)).collect();
    by_stage(runs.iter().filter(|run| !varying.contains(&run.name)).map(|run| (run, digests(run))))
}

fn by_stage<'a>(values: impl Iterator<Item = (&'a Success, Value)>) -> Value {
    values.map(|(run, value)| (run.name.to_string(), value)).collect()
}

fn stage(run: &Success, varies: bool) -> Value {
    let spec = run.spec();
    let outputs = spec.outputs.iter().zip(&run.finished.outputs).map(|(declared, written)| {
        let mut output = json!({ "compare": declared.compare });
        if is_fixed(run, declared) && !varies {
            let field = if written.r#type == ObjectType::Tree { "tree_sha256" } else { "sha256" };
            output[field] = json!(written.digest);
        }
        if let Some(content) =
            written.content.filter(|_| declared.compare == Contract::Content && !measures(run) && !varies)
        {
            output["content_sha256"] = json!(content);
        }
        if !declared.volatile.is_empty() {
            output["volatile"] = json!(declared.volatile);
        }
        (declared.path.to_string(), output)
    });
    let mut given = json!({
        "kind": spec.kind,
        "params": spec.params,
        "folder": Some(spec.folder.as_str()).filter(|&folder| folder != "."),
        "inputs": spec.inputs,
        "image": spec.image,
        "lock": spec.lock,
        "exclude": spec.exclude,
        "variables": spec.variables.keys().collect::<Vec<_>>(),
    });
    portable::strip_paths(&mut given, run);
    let mut stage: Map<_, _> = given
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null() && **value != json!([]))
        .map(|(field, value)| (field.clone(), value.clone()))
        .collect();
    stage.insert("outputs".to_owned(), json!(outputs.collect::<BTreeMap<_, _>>()));
    stage.into()
}

/// What was compared, and how that went, but no measurement.
fn benchmark(run: &Success) -> Option<Value> {
    let BenchmarkCompared { status, threshold, regression, comparisons, .. } =
        run.reported(BenchmarkCompared::KIND).next()?;
    let compared: Vec<_> = comparisons.iter().map(|pair| format!("{}: {}", pair.key, pair.metric)).collect();
    let mut benchmark =
        json!({ "status": status, "threshold": threshold, "regression": regression, "compared": compared });
    portable::strip_paths(&mut benchmark, run);
    Some(benchmark)
}

/// The checks of an engine, or the place of an install. Built and reused engines look alike.
fn model(run: &Success, varies: bool) -> Option<Value> {
    if let Some(EngineInstalled { candidate, name, version, .. }) = run.reported(EngineInstalled::KIND).next()
    {
        let mut installed = json!({ "candidate": candidate, "name": name, "version": version });
        portable::strip_paths(&mut installed, run);
        return Some(installed);
    }
    let mut model = None;
    for EngineChecked { engine, check, passed, .. } in run.reported(EngineChecked::KIND) {
        let model = model.get_or_insert(json!({}));
        let name = match check {
            Check::Contract => "contract",
            Check::Smoke => "smoke",
            _ => continue,
        };
        model[name] = json!(if passed { "passed" } else { "failed" });
        if !varies {
            model["model_sha256"] = json!(run.started.inputs.first()?.digest);
        }
        if !varies && run.spec().outputs.first()?.compare == Contract::Bytes {
            model["engine_sha256"] = json!(engine);
        }
    }
    model
}

/// Whether an output's bytes have one digest.
fn is_fixed(run: &Success, output: &Output) -> bool {
    output.compare == Contract::Bytes && !measures(run)
}

/// Whether its outputs vary under any contract. A candidate says whether its engine was reused, and the rest
/// are made of measurements.
fn measures(run: &Success) -> bool {
    let varies = [EngineChecked::KIND, BenchmarkCompared::KIND, ProfileMerged::KIND, ProfileExtracted::KIND];
    run.reports.iter().any(|report| varies.contains(&report.kind.as_str()))
}

fn loose_outputs(run: &Success) -> impl Iterator<Item = &Output> {
    run.spec().outputs.iter().filter(|output| !is_fixed(run, output))
}

/// The stages that read, directly or through others, an output that promises no one digest.
fn varying(runs: &[Success]) -> BTreeSet<&StageName> {
    let mut loose: Vec<(&Success, StagePath)> = runs
        .iter()
        .flat_map(|run| loose_outputs(run).map(move |output| (run, output.path.clone())))
        .collect();
    let mut varying = BTreeSet::new();
    while let Some((writer, path)) = loose.pop() {
        for run in runs {
            // A stage's own outputs are no part of an input folder that holds them.
            let reads = |input: &StagePath| {
                path.contains(input) || (run.name != writer.name && input.contains(&path))
            };
            if run.started.inputs.iter().map(|input| &input.path).any(reads) && varying.insert(&run.name) {
                let installs = run.reported(EngineInstalled::KIND);
                let installs = installs
                    .filter_map(|install: EngineInstalled| install.repository.join(&install.name).ok());
                let outputs = run.spec().outputs.iter().map(|output| output.path.clone());
                loose.extend(outputs.chain(installs).map(|path| (run, path)));
            }
        }
    }
    varying
}

#[cfg(test)]
mod tests {
    use ledger_schema::Digest;

    use super::*;
    use crate::testing::{Log, finished, started};

    fn stages(log: &Log) -> Value {
        let runs: Vec<_> = log.stages().into_iter().filter_map(|stage| stage.success).collect();
        project("stages", 1, &runs).unwrap()
    }

    #[test]
    fn machine_and_order_leave_no_trace() {
        let run_on = |home: &str, order: [&str; 2]| {
            let mut log = Log::new();
            for name in order {
                let mut start = started(&[&format!("{home}/big data/set.bin")], &[name]);
                (start.environment.project, start.environment.host) =
                    (format!("{home}/project"), home.into());
                let run = format!(
                    "{home}/bin/fit --to={home}/project/{name} '{home}/big data/set.bin' 2>/dev/null"
                );
                start.spec.params.insert("run".into(), run.into());
                log.new_chain().witness(name, start).witness(name, finished(&[(name, "1")]));
            }
            stages(&log)
        };
        let snapshot = run_on("/home/a", ["x", "y"]);
        assert_eq!(snapshot, run_on("/mnt/users/b", ["y", "x"]));
        assert_eq!(snapshot["x"]["params"]["run"], "…/fit --to=./x '…/set.bin' 2>/dev/null");
    }

    #[test]
    fn nothing_downstream_of_a_measurement_shows_a_digest() {
        let mut bench = started(&[], &["results/time", "model"]);
        bench.spec.outputs[0].compare = Contract::Observed;
        let mut log = Log::new();
        log.succeed("mail", &["plot"], &[("mail", "4")]);
        log.witness("bench", bench).witness("bench", finished(&[("results/time", "1"), ("model", "2")]));
        log.succeed("plot", &["results"], &[("plot", "3")]).succeed("pack", &["model"], &[("pack", "5")]);

        let snapshot = stages(&log);
        let output = |stage: &str, path: &str| snapshot[stage]["outputs"][path].clone();
        assert_eq!(output("bench", "results/time"), json!({"compare": "observed"}));
        assert_eq!(output("plot", "plot"), json!({"compare": "bytes"}));
        assert_eq!(output("mail", "mail"), json!({"compare": "bytes"}));
        assert_eq!(output("bench", "model")["sha256"], json!(Digest::of("2")));
        assert_eq!(output("pack", "pack")["sha256"], json!(Digest::of("5")));
    }
}
