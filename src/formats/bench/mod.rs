//! Compares benchmark results. A measurement never repeats, so the files are kept as evidence, and what is
//! replayed is this reasoning about them.
//!
//! `gather` finds the files of each side, `readers` turns them into measurements, `judge` holds each measurement
//! against its partner, and `report` writes the result.
//!
//! Invariant: the result depends on the files' bytes and the settings alone. The statistics use only arithmetic
//! that IEEE 754 rounds one way, so every machine writes the same report.

mod error;
mod gather;
mod judge;
mod measurement;
mod python;
mod readers;
mod report;
mod settings;
mod statistics;
mod wording;

use ledger_schema::{
    ObjectRef, ObjectType,
    body::{BenchmarkCompared, BenchmarkStatus, Comparison, StoredFile},
};

use self::judge::PassRule;
pub use self::{
    error::{BenchJudgeError, BenchReadError},
    gather::{gather, gather_named},
    measurement::Measurement,
    readers::read,
    report::{BenchCompareOutput, remove_stale_report},
    settings::{BenchSettings, ResultReading},
    wording::{describe, percent, quantity, with_margin},
};
use crate::{base::error::Result, formats::loaded_file::LoadedFile};

/// The files of the two runs that are compared.
pub struct Sides {
    pub first: Vec<LoadedFile>,
    pub second: Vec<LoadedFile>,
    /// The index of the event that the first side came from, if it came from the ledger.
    pub baseline: Option<u64>,
}

/// The result of a comparison, whether or not it passed.
pub struct BenchOutcome {
    pub event: BenchmarkCompared,
    /// The text of the report file.
    pub report: String,
}

/// Compares the two sides of the benchmark `name`. It fails only if they cannot be compared:
/// [`BenchOutcome::verdict`] says whether they pass.
pub fn compare(name: &str, sides: &Sides, settings: &BenchSettings) -> Result<BenchOutcome> {
    let first = read(&sides.first, &settings.reading)?;
    let second = read(&sides.second, &settings.reading)?;
    if first.format != second.format {
        return Err(BenchJudgeError::DifferentFormats { first: first.format, second: second.format }.into());
    }

    let rule = PassRule {
        threshold: settings.max_relative_difference,
        regression: settings.regression || settings.baseline.is_some(),
    };
    let comparisons = rule.judge_all(&first.measurements, &second.measurements)?;

    let mut event = event_of(name, sides, first.format, &rule, comparisons);
    let report = if first.format == readers::REPEAT_CHECK && !rule.regression {
        report::repeat_check(&event, &first.measurements)
    } else {
        report::general(&event)
    };
    event.report = Some(ObjectRef::of(ObjectType::File, report.as_bytes()));
    Ok(BenchOutcome { event, report })
}

/// Builds the event of a comparison, all but the reference to its report, which is written from the event.
fn event_of(
    name: &str,
    sides: &Sides,
    format: &str,
    rule: &PassRule,
    comparisons: Vec<Comparison>,
) -> BenchmarkCompared {
    let first_files: Vec<StoredFile> = sides.first.iter().map(LoadedFile::stored).collect();
    let second_files: Vec<StoredFile> = sides.second.iter().map(LoadedFile::stored).collect();
    let largest_difference = comparisons.iter().map(|pair| pair.relative_difference).fold(f64::MIN, f64::max);
    let worst_status = comparisons.iter().map(|pair| pair.status).max().expect("each side has a measurement");
    BenchmarkCompared::builder()
        .first(first_files.iter().map(|file| file.object.digest).collect())
        .second(second_files.iter().map(|file| file.object.digest).collect())
        .threshold(rule.threshold)
        .maximum_relative_difference(largest_difference)
        .status(worst_status)
        .name(name)
        .regression(rule.regression)
        .format(format)
        .maybe_baseline(sides.baseline)
        .first_files(first_files)
        .second_files(second_files)
        .comparisons(comparisons)
        .build()
}

impl BenchOutcome {
    /// Returns the content of each file that the event refers to. They must be stored before it is appended.
    pub fn evidence<'a>(&'a self, sides: &'a Sides) -> Vec<&'a [u8]> {
        let results = sides.first.iter().chain(&sides.second);
        let mut evidence: Vec<&[u8]> = results.map(|file| file.bytes.as_slice()).collect();
        evidence.push(self.report.as_bytes());
        evidence
    }

    /// Fails unless the comparison passed. The error names the pairs that fared worst.
    pub fn verdict(&self) -> Result<()> {
        let status = self.event.status;
        if status == BenchmarkStatus::Pass {
            return Ok(());
        }
        let threshold = self.event.threshold;
        let pairs = self.event.comparisons.iter().filter(|pair| pair.status == status).cloned().collect();
        if status == BenchmarkStatus::Noisy {
            Err(BenchJudgeError::TooNoisy { threshold, pairs }.into())
        } else {
            Err(BenchJudgeError::PastLimit { threshold, pairs }.into())
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::base::error::ErrorKind;

    fn repeat_rows(mean_s: f64) -> Vec<LoadedFile> {
        let row = json!({"tensor_parallel_size": 2, "config": {"batch_spec": "q1"}, "mean_time": mean_s});
        vec![LoadedFile { path: "run.json".into(), bytes: json!({"rows": [row]}).to_string().into_bytes() }]
    }

    fn compare_means(first_s: f64, second_s: f64) -> BenchOutcome {
        let sides = Sides { first: repeat_rows(first_s), second: repeat_rows(second_s), baseline: None };
        let settings = serde_json::from_value(json!({"first": "a", "second": "b"})).unwrap();
        compare("attention", &sides, &settings).unwrap()
    }

    #[test]
    fn the_report_of_a_repeat_check_has_the_promised_bytes() {
        let expected = r#"{
  "comparisons": [
    {
      "batch_spec": "q1",
      "first_mean_s": 1.0,
      "pass": false,
      "relative_difference": 1.0,
      "second_mean_s": 3.0,
      "tp": 2
    }
  ],
  "maximum_relative_difference": 1.0,
  "schema": "frontier-code-longctx-repeat-check-v1",
  "status": "FAIL",
  "threshold": 0.05
}
"#;
        assert_eq!(compare_means(1.0, 3.0).report, expected);
    }

    #[test]
    fn only_a_difference_past_the_limit_fails() {
        assert!(compare_means(1.0, 1.01).verdict().is_ok());
        let error = compare_means(1.0, 3.0).verdict().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Failed);
        assert_eq!(error.to_string(), "past the limit of 5%: tp=2 q1 mean_time: 1 s → 3 s (100%)");
    }
}
