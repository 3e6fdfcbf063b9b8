//! `bench-compare`: holds two runs of a benchmark against each other, or one against the ledger.
//!
//! This file is the kind of stage. `standalone` does the same work for `stagelog bench`, outside any pipeline.

mod error;
mod standalone;

use std::{fs, ops::Range, path::Path};

use ledger_schema::body::BenchmarkCompared;

pub use self::{
    error::BenchCompareError,
    standalone::{StandaloneComparison, history},
};
use super::bench_baseline::BenchBaseline;
use crate::{
    base::{
        error::{Doing as _, Result},
        settings::Invalid,
    },
    formats::{
        bench::{self, BenchSettings, Sides},
        loaded_file::LoadedFile,
    },
    stage::{Context, Declaration, Kind},
};

impl Kind for BenchSettings {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            inputs: self.first.iter().chain(&self.second).map(String::as_str).collect(),
            gives_verdict: true,
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        BenchSettings::validate(self)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let name = match &self.name {
            Some(name) => name.clone(),
            None => context.stage().to_string(),
        };
        // The declared inputs are those of the first side, and then those of the second.
        let first_inputs = 0..self.first.len();
        let second_inputs = self.first.len()..self.first.len() + self.second.len();

        let second = load_inputs(second_inputs, context)?;
        let sides = match find_baseline(self, &name, &second, context)? {
            Some(baseline) => Sides { first: baseline.files, second, baseline: Some(baseline.index) },
            None => Sides { first: load_inputs(first_inputs, context)?, second, baseline: None },
        };
        let mut settings = self.clone();
        settings.reading.is_replay = context.recording().is_none();
        let outcome = bench::compare(&name, &sides, &settings)?;

        context.store_all(outcome.evidence(&sides))?;
        let (_, place) = context.output()?;
        fs::write(&place, &outcome.report).doing("write", &place)?;
        context.emit(outcome.event.clone());
        // The report is published before the verdict, because that of a failure is the one that people read.
        context.publish()?;
        outcome.verdict()
    }
}

fn find_baseline(
    settings: &BenchSettings,
    name: &str,
    second: &[LoadedFile],
    context: &Context<'_>,
) -> Result<Option<BenchBaseline>> {
    let Some(recording) = context.recording() else { return recorded_baseline(context) };
    if settings.baseline.is_none() {
        return Ok(None);
    }
    let history = recording.benchmark(name)?;
    BenchBaseline::find(settings, name, &history, second, recording.objects())
}

/// Returns the baseline of the run that is being replayed. The history has grown since, so a new search could
/// find another.
fn recorded_baseline(context: &Context<'_>) -> Result<Option<BenchBaseline>> {
    let Some((run, objects)) = context.replayed() else { return Ok(None) };
    let recorded: Option<BenchmarkCompared> = run.reported(BenchmarkCompared::KIND).next();
    let Some(recorded) = recorded else { return Ok(None) };
    let Some(index) = recorded.baseline else { return Ok(None) };
    Ok(Some(BenchBaseline::load(index, &recorded.first_files, objects)?))
}

/// Loads the result files of the stage's inputs at these positions.
fn load_inputs(positions: Range<usize>, context: &Context<'_>) -> Result<Vec<LoadedFile>> {
    let mut files = Vec::new();
    for position in positions {
        let input = context.input(position)?;
        // A file that was not hashed as part of the input must have no effect on the result.
        let was_hashed = |name: &Path| name.to_str().is_some_and(|name| input.scan.file(name).is_some());
        files.extend(bench::gather(&input.place, input.scan.artifact.path.as_str(), was_hashed)?);
    }
    Ok(files)
}
