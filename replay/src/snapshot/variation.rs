//! Finds the files whose bytes may differ between two sound runs. A snapshot must show no digest of those.

use std::collections::BTreeSet;

use ledger_schema::{
    StageName, StagePath,
    body::{
        BenchmarkCompared, Contract, EngineChecked, EngineInstalled, Output, ProfileExtracted, ProfileMerged,
    },
};

use crate::history::Success;

/// Whether the stage's outputs may vary whatever their contracts say. An engine's candidate says whether the engine was
/// reused, and benchmark comparisons and profiles are made of measurements.
pub(super) fn always_varies(run: &Success) -> bool {
    let kinds = [EngineChecked::KIND, BenchmarkCompared::KIND, ProfileMerged::KIND, ProfileExtracted::KIND];
    run.reports.iter().any(|report| kinds.contains(&report.kind.as_str()))
}

/// Whether the same inputs must always give this output the same bytes.
pub(super) fn has_fixed_bytes(run: &Success, output: &Output) -> bool {
    output.compare == Contract::Bytes && !always_varies(run)
}

/// Returns the paths of the outputs whose bytes may vary even with the same inputs.
pub(super) fn varying_outputs(run: &Success) -> Vec<StagePath> {
    let varying = run.spec().outputs.iter().filter(|output| !has_fixed_bytes(run, output));
    varying.map(|output| output.path.clone()).collect()
}

/// Returns the stages that read a varying output, directly or through other stages.
pub(super) fn stages_with_varying_inputs(runs: &[Success]) -> BTreeSet<&StageName> {
    // These paths vary, and their readers are still to be found. Each comes with the stage that wrote it.
    let mut to_follow: Vec<(&Success, StagePath)> = Vec::new();
    for run in runs {
        to_follow.extend(varying_outputs(run).into_iter().map(|path| (run, path)));
    }

    let mut varying = BTreeSet::new();
    while let Some((writer, path)) = to_follow.pop() {
        for run in runs {
            if reads(run, writer, &path) && varying.insert(&run.name) {
                to_follow.extend(written_paths(run).into_iter().map(|path| (run, path)));
            }
        }
    }
    varying
}

/// Whether `reader` read any of what `writer` wrote at `path`.
fn reads(reader: &Success, writer: &Success, path: &StagePath) -> bool {
    // A stage's own outputs are no part of an input folder that holds them.
    let is_own_output = reader.name == writer.name;
    let mut inputs = reader.started.inputs.iter().map(|input| &input.path);
    inputs.any(|input| path.contains(input) || (input.contains(path) && !is_own_output))
}

/// Returns the paths of a stage's outputs, and the folders of the models that it installed.
fn written_paths(run: &Success) -> Vec<StagePath> {
    let mut paths: Vec<StagePath> = run.spec().outputs.iter().map(|output| output.path.clone()).collect();
    for install in run.reported::<EngineInstalled>(EngineInstalled::KIND) {
        if let Ok(folder) = install.repository.join(&install.name) {
            paths.push(folder);
        }
    }
    paths
}
