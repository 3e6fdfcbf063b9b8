//! Says how far a snapshot can cover each output.

use ledger_schema::{
    Artifact,
    body::{Contract, Output},
};

use super::variation;
use crate::history::Success;

/// What a snapshot can hold of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Every sound run gives it the same digest, which the projection `stages` has.
    Digest,
    /// Its bytes may vary, but it can be compared with what one run wrote.
    Reference,
    /// Nothing: it is an engine's candidate, of which the projection `models` has the checks.
    Engine,
    /// Nothing: it is a measurement.
    Measurement,
    /// Nothing: it is made from a measurement.
    FromMeasurement,
}

/// One output of a run, with what a snapshot can hold of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CoveredOutput<'a> {
    /// The run that wrote it.
    pub run: &'a Success,
    /// Its contract.
    pub declared: &'a Output,
    /// What was written.
    pub written: &'a Artifact,
    /// What a snapshot can hold of it.
    pub coverage: Coverage,
    /// For each input of the run, whether its bytes may differ between two sound runs.
    pub varying_inputs: Vec<bool>,
}

/// Lists the outputs of the latest success of each stage.
pub fn coverage(runs: &[Success]) -> Vec<CoveredOutput<'_>> {
    let varying = variation::stages_with_varying_inputs(runs);
    let after_measurements = variation::stages_after_measurements(runs);
    let mut outputs = Vec::new();
    for run in runs {
        let varying_inputs = variation::varying_inputs(run, runs, &varying);
        for (declared, written) in run.spec().outputs.iter().zip(&run.finished.outputs) {
            let has_digest = match declared.compare {
                Contract::Bytes => true,
                Contract::Content => written.content.is_some(),
                _ => false,
            };
            let coverage = if variation::is_measured(run, declared) {
                Coverage::Measurement
            } else if variation::is_engine(run) || declared.compare == Contract::Behaviour {
                Coverage::Engine
            } else if after_measurements.contains(&run.name) {
                Coverage::FromMeasurement
            } else if has_digest && !varying.contains(&run.name) {
                Coverage::Digest
            } else {
                Coverage::Reference
            };
            outputs.push(CoveredOutput {
                run,
                declared,
                written,
                coverage,
                varying_inputs: varying_inputs.clone(),
            });
        }
    }
    outputs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Log, finished, started};

    #[test]
    fn only_what_follows_a_measurement_is_beyond_comparison() {
        let mut fit = started(&[], &["time", "model", "plain"]);
        fit.spec.outputs[0].compare = Contract::Observed;
        fit.spec.outputs[1].compare = Contract::Tolerance(Default::default());
        let mut log = Log::new();
        log.witness("fit", fit).witness("fit", finished(&[("time", "1"), ("model", "2"), ("plain", "3")]));
        log.succeed("plot", &["time"], &[("plot", "4")]).succeed(
            "score",
            &["plain", "model"],
            &[("score", "5")],
        );

        let runs: Vec<_> = log.stages().into_iter().filter_map(|stage| stage.success).collect();
        let outputs = coverage(&runs);
        let found: Vec<_> = outputs.iter().map(|output| output.coverage).collect();
        use Coverage::{Digest, FromMeasurement, Measurement, Reference};
        assert_eq!(found, [Measurement, Reference, Digest, FromMeasurement, Reference]);
        assert_eq!(outputs[4].varying_inputs, [false, true]);
    }
}
