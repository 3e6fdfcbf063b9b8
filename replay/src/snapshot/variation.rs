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
    stages_after(runs, varying_outputs)
}

/// Whether the output is a measurement, or a summary of measurements, of which two sound runs may give any two.
pub(super) fn is_measured(run: &Success, output: &Output) -> bool {
    output.compare == Contract::Observed || (always_varies(run) && !is_engine(run))
}

pub(super) fn is_engine(run: &Success) -> bool {
    run.reports.iter().any(|report| report.kind == EngineChecked::KIND)
}

/// Returns the stages that read a measurement, directly or through other stages.
pub(super) fn stages_after_measurements(runs: &[Success]) -> BTreeSet<&StageName> {
    stages_after(runs, |run| {
        let measured = run.spec().outputs.iter().filter(|output| is_measured(run, output));
        measured.map(|output| output.path.clone()).collect()
    })
}

/// Says, for each input of `reader`, whether its bytes may vary. `varying` has the stages whose inputs may.
pub(super) fn varying_inputs(
    reader: &Success,
    runs: &[Success],
    varying: &BTreeSet<&StageName>,
) -> Vec<bool> {
    let mut may_vary = vec![false; reader.started.inputs.len()];
    for writer in runs {
        let paths =
            if varying.contains(&writer.name) { written_paths(writer) } else { varying_outputs(writer) };
        for (position, input) in reader.started.inputs.iter().enumerate() {
            may_vary[position] |= paths.iter().any(|path| is_read_as(&input.path, reader, writer, path));
        }
    }
    may_vary
}

/// Returns the stages that read any of the outputs that `outputs_of` gives, directly or through other stages.
fn stages_after(runs: &[Success], outputs_of: impl Fn(&Success) -> Vec<StagePath>) -> BTreeSet<&StageName> {
    // These paths vary, and their readers are still to be found. Each comes with the stage that wrote it.
    let mut to_follow: Vec<(&Success, StagePath)> = Vec::new();
    for run in runs {
        to_follow.extend(outputs_of(run).into_iter().map(|path| (run, path)));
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
    reader.started.inputs.iter().any(|input| is_read_as(&input.path, reader, writer, path))
}

/// Whether the `input` of `reader` has any of what `writer` wrote at `path`.
fn is_read_as(input: &StagePath, reader: &Success, writer: &Success, path: &StagePath) -> bool {
    // A stage's own outputs are no part of an input folder that holds them.
    let is_own_output = reader.name == writer.name;
    path.contains(input) || (input.contains(path) && !is_own_output)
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
