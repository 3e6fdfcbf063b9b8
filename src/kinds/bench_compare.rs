//! `bench-compare`: holds two runs of a benchmark against each other, or one against the ledger.

use std::{fs, path::Path};

use ledger_schema::body::BenchmarkCompared;

use super::bench_baseline;
use crate::{
    base::{
        error::{Doing as _, Result},
        settings::Invalid,
    },
    formats::{
        bench,
        bench::{Settings, Sides},
        loaded_file::LoadedFile,
    },
    stage::{Context, Declaration, Kind},
};

impl Kind for Settings {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            inputs: self.first.iter().chain(&self.second).map(String::as_str).collect(),
            gives_verdict: true,
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Settings::validate(self)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let name = self.name.clone().unwrap_or_else(|| context.stage().to_string());
        let second = side(self.first.len()..self.declaration().inputs.len(), context)?;
        let earlier = match context.recording() {
            Some(_) if self.baseline.is_none() => None,
            Some(recording) => {
                self.earlier(&name, &recording.benchmark(&name)?, &second, recording.objects())?
            }
            None => recorded_baseline(context)?,
        };
        let (baseline, first) = match earlier {
            Some((index, files)) => (Some(index), files),
            None => (None, side(0..self.first.len(), context)?),
        };
        let sides = Sides { first, second, baseline };
        let outcome = bench::compare(&name, &sides, self)?;

        context.store_all(outcome.evidence(&sides))?;
        let (_, place) = context.output()?;
        fs::write(&place, &outcome.report).doing("write", &place)?;
        context.emit(outcome.event.clone());
        // The report of a comparison that fails is the one that people read.
        context.publish()?;
        outcome.verdict()
    }
}

/// The history has grown since, so a replay takes the baseline that was recorded.
fn recorded_baseline(context: &Context<'_>) -> Result<Option<(u64, Vec<LoadedFile>)>> {
    let Some((run, objects)) = context.replayed() else { return Ok(None) };
    let Some(BenchmarkCompared { baseline: Some(index), first_files, .. }) =
        run.reported(BenchmarkCompared::KIND).next()
    else {
        return Ok(None);
    };
    Ok(Some((index, bench_baseline::stored(&first_files, objects)?)))
}

fn side(positions: std::ops::Range<usize>, context: &Context<'_>) -> Result<Vec<LoadedFile>> {
    let mut files = Vec::new();
    for position in positions {
        let input = context.input(position)?;
        let was_hashed = |name: &Path| name.to_str().and_then(|name| input.scan.file(name)).is_some();
        files.extend(bench::gather(&input.place, input.scan.artifact.path.as_str(), was_hashed)?);
    }
    Ok(files)
}
