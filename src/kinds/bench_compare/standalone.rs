//! Compares benchmarks and lists their history outside any pipeline, for `stagelog bench`.

use std::path::Path;

use ledger_schema::Body;
use stagelog_replay::benchmarks::{self, Compared};

use super::BenchCompareError;
use crate::{
    base::{error::Result, os::files},
    formats::bench::{self, BenchOutcome, BenchSettings, Sides},
    kinds::bench_baseline::BenchBaseline,
    store::ledger::Ledger,
};

/// A comparison whose settings have been checked, and that is ready to run.
pub struct StandaloneComparison<'a> {
    /// The benchmark's name in the ledger.
    pub name: String,
    settings: &'a BenchSettings,
    /// Where the report goes, if it is wanted as a file.
    output: Option<&'a Path>,
}

impl<'a> StandaloneComparison<'a> {
    /// Removes an earlier report from `output`, and checks the settings. Call it before anything else that can
    /// fail, so that no failure leaves an earlier PASS standing.
    pub fn prepare(settings: &'a BenchSettings, output: Option<&'a Path>) -> Result<Self> {
        if let Some(output) = output {
            bench::remove_stale_report(output)?;
        }
        settings.validate()?;
        let name = if let Some(name) = &settings.name {
            name.clone()
        } else if let Some(stem) = output.and_then(Path::file_stem) {
            stem.to_string_lossy().into_owned()
        } else {
            "benchmark".to_owned()
        };
        Ok(Self { name, settings, output })
    }

    /// Compares the two sides, passes the event and the files that it refers to to `append`, and writes the
    /// report. A baseline is sought in `ledger`.
    pub fn run(
        &self,
        ledger: Option<&Ledger>,
        append: impl FnOnce(Body, Vec<&[u8]>) -> Result<()>,
    ) -> Result<BenchOutcome> {
        let sides = self.load_sides(ledger)?;
        self.check_output_is_no_input(&sides)?;
        let outcome = bench::compare(&self.name, &sides, self.settings)?;
        // The event comes first, so that a failure to append it leaves no report.
        append(outcome.event.clone().into(), outcome.evidence(&sides))?;
        if let Some(output) = self.output {
            files::save(output, outcome.report.as_bytes())?;
        }
        Ok(outcome)
    }

    fn load_sides(&self, ledger: Option<&Ledger>) -> Result<Sides> {
        let second = bench::gather_named(&self.settings.second)?;
        if let Some(ledger) = ledger
            && self.settings.baseline.is_some()
        {
            let history = ledger.locked(|locked| Ok(benchmarks::history(locked.state(), &self.name)?))?;
            let baseline =
                BenchBaseline::find(self.settings, &self.name, &history, &second, ledger.objects())?;
            if let Some(baseline) = baseline {
                return Ok(Sides { first: baseline.files, second, baseline: Some(baseline.index) });
            }
        }
        Ok(Sides { first: bench::gather_named(&self.settings.first)?, second, baseline: None })
    }

    fn check_output_is_no_input(&self, sides: &Sides) -> Result<()> {
        let Some(output) = self.output else { return Ok(()) };
        let loaded = sides.first.iter().chain(&sides.second).map(|file| &file.path);
        // The first side that the user named is theirs to keep, even when a baseline has taken its place.
        for input in loaded.chain(&self.settings.first) {
            if files::is_same(Path::new(input), output) {
                return Err(BenchCompareError::OutputIsInput { path: output.to_owned() }.into());
            }
        }
        Ok(())
    }
}

/// Returns the comparisons in a ledger, by name and then by age. With a `name`, it returns only that benchmark's,
/// and there must be one.
pub fn history(ledger: &Ledger, name: Option<&str>) -> Result<Vec<Compared>> {
    let mut history = ledger.locked(|locked| Ok(benchmarks::all(locked.state())?))?;
    let Some(name) = name else { return Ok(history) };
    if !history.iter().any(|compared| compared.name == name) {
        let mut known: Vec<String> = history.into_iter().map(|compared| compared.name).collect();
        known.dedup();
        return Err(BenchCompareError::NoSuchBenchmark { name: name.to_owned(), known }.into());
    }
    history.retain(|compared| compared.name == name);
    Ok(history)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    #[test]
    fn the_report_is_named_for_its_file_and_never_replaces_a_result() {
        let folder = tempfile::tempdir().unwrap();
        let result = folder.path().join("result.json");
        let report = folder.path().join("decode.json");
        fs::write(&result, r#"[{"latencyMs": 1}]"#).unwrap();
        let settings = serde_json::from_value(json!({"first": result, "second": result})).unwrap();
        let compare_into =
            |output| StandaloneComparison::prepare(&settings, Some(output))?.run(None, |_, _| Ok(()));

        let outcome = compare_into(&report).unwrap();
        assert_eq!(outcome.event.name.as_deref(), Some("decode"));
        assert_eq!(fs::read_to_string(&report).unwrap(), outcome.report);

        let error = compare_into(&result).err().unwrap();
        assert!(matches!(error.fact(), Some(BenchCompareError::OutputIsInput { .. })));
    }
}
