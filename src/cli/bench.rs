//! `stagelog bench`: compares benchmark results, shows them, and lists their history.

use std::path::{Path, PathBuf};

use ledger_schema::{
    RunId, Time,
    body::{BenchmarkCompared, BenchmarkStatus, Comparison},
};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::benchmarks::Compared;

use super::{CommonOptions, ci_flags::Reports, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice},
    formats::{
        bench,
        bench::{BenchSettings, Measurement, ResultReading},
    },
    kinds::{bench_compare, bench_compare::StandaloneComparison},
    views::{
        ci::{Case, Status},
        tone::Tone,
    },
};

/// The longest status, NOISY, is this wide.
const STATUS_WIDTH: usize = 5;

/// Compare benchmark results, and keep their history
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog bench compare --first a.json --second b.json")]
pub enum BenchArgs {
    Compare(Box<BenchCompareArgs>),
    Show(BenchShowArgs),
    History(BenchHistoryArgs),
}

/// Check that two runs of a benchmark agree, or that the second is no worse
///
/// It reads the results of vLLM, Google Benchmark, hyperfine, pytest-benchmark, criterion, trtexec and
/// perf_analyzer, and any JSON or CSV whose fields you name. It exits 1 for FAIL, and 3 for NOISY.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog bench compare --first a.json --second b.json --output report.json
  stagelog bench compare --name decode --baseline last-pass --second today.json")]
pub struct BenchCompareArgs {
    /// Where the report goes
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    settings: BenchSettings,
    #[command(flatten)]
    reports: Reports,
}

/// Print the measurements in result files, as a comparison reads them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog bench show target/criterion")]
pub struct BenchShowArgs {
    /// Files, or folders of them
    #[arg(required = true, value_name = "FILE")]
    files: Vec<String>,
    #[command(flatten)]
    reading: ResultReading,
}

/// List the comparisons in the ledger, with what each measured
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog bench history decode")]
pub struct BenchHistoryArgs {
    /// Only this benchmark
    name: Option<String>,
}

/// What `stagelog bench show --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct BenchShowOutput {
    /// What wrote the files, such as `hyperfine`.
    pub format: &'static str,
    /// The measurements, sorted by key and metric.
    pub measurements: Vec<ShownMeasurement>,
}

/// One quantity that a benchmark measured.
#[derive(Serialize, JsonSchema)]
pub struct ShownMeasurement {
    /// The 95% confidence interval of the value, if its spread is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<[f64; 2]>,
    /// What was measured.
    pub key: String,
    /// Which quantity of it was measured.
    pub metric: String,
    /// How many samples there are, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    /// The unit of the value. Times are in `s`.
    pub unit: String,
    /// The value, which is the mean if there are samples. It is null if it is not finite.
    #[schemars(extend("type" = ["number", "null"]))]
    pub value: f64,
}

/// What `stagelog bench history --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct BenchHistoryOutput {
    /// The comparisons, by the name of their benchmark and then by age.
    pub history: Vec<BenchHistoryEntry>,
}

/// One comparison in a benchmark's history.
#[derive(Serialize, JsonSchema)]
pub struct BenchHistoryEntry {
    /// The index of the comparison's event.
    pub index: u64,
    /// The name of the benchmark.
    pub name: String,
    /// What the comparison found.
    #[serde(serialize_with = "crate::base::json::sorted")]
    #[schemars(with = "BenchmarkCompared")]
    pub result: BenchmarkCompared,
    /// The run that made the comparison.
    pub run: RunId,
    /// When the comparison was made, by its signer's clock.
    pub time: Time,
}

impl BenchArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Compare(compare) => {
                compare.reports.around("bench compare", |cases| compare.execute(common, cases))
            }
            Self::Show(show) => show.execute(common),
            Self::History(history) => history.execute(common),
        }
    }
}

impl BenchCompareArgs {
    fn execute(&self, common: &CommonOptions, cases: &mut Vec<Case>) -> Result<Exit> {
        let comparison = StandaloneComparison::prepare(&self.settings, self.output.as_deref())?;
        // Only a baseline needs a ledger. Two runs that the user names can be compared without one.
        let ledger =
            if self.settings.baseline.is_some() { Some(common.open()?) } else { common.open_if_present()? };
        let writer = common.optional_writer(ledger.as_ref())?;
        let outcome = comparison.run(ledger.as_ref(), |event, evidence| writer.append(event, evidence))?;

        for pair in &outcome.event.comparisons {
            // With no report to read, the user is shown each pair. Stdout is kept for the one promised line.
            if self.output.is_none() {
                notice::stage_lines(pair.status, &crate::base::text::one_line(bench::describe(pair)));
            }
            cases.push(ci_case(&comparison.name, pair));
        }
        terminal::line(bench::BenchCompareOutput::of(&outcome.event));
        outcome.verdict()?;
        Ok(Exit::Success)
    }
}

fn ci_case(benchmark: &str, pair: &Comparison) -> Case {
    let status = if pair.status == BenchmarkStatus::Pass { Status::Passed } else { Status::Failed };
    let title = format!("{benchmark}: {} {}", pair.key, pair.metric);
    Case::new(title, status, pair.status).with([bench::describe(pair)])
}

/// Removes an earlier report when the arguments do not parse, as when a shell's pattern has left a side empty.
/// Its PASS must not be taken for this run's.
pub fn clear_report_of_misuse() {
    let arguments: Vec<String> =
        std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    if let Some(output) = output_among(&arguments) {
        // The error that the user needs to see is the one about the arguments.
        let _ = bench::remove_stale_report(Path::new(output));
    }
}

/// Finds the value of `compare`'s `--output` in arguments that clap has refused.
fn output_among(arguments: &[String]) -> Option<&str> {
    let mut words = Vec::new();
    for argument in arguments {
        match argument.split_once('=') {
            Some((flag, value)) if flag.starts_with("--") => words.extend([flag, value]),
            _ => words.push(argument.as_str()),
        }
    }
    let command = words.iter().position(|&word| word == "compare")?;
    let words = &words[command..];
    let flag = words.iter().position(|&word| word == "--output")?;
    words.get(flag + 1).copied()
}

impl BenchShowArgs {
    fn execute(self, common: &CommonOptions) -> Result<Exit> {
        self.reading.validate()?;
        let files = bench::gather_named(&self.files)?;
        let results = bench::read(&files, &self.reading)?;
        if common.json {
            let measurements = results.measurements.into_iter().map(ShownMeasurement::from).collect();
            terminal::json(&BenchShowOutput { format: results.format, measurements });
        } else {
            for measurement in &results.measurements {
                let value = bench::with_margin(&measurement.estimate(), &measurement.unit);
                terminal::line(format_args!("{} {}: {value}", measurement.key, measurement.metric));
            }
        }
        Ok(Exit::Success)
    }
}

impl From<Measurement> for ShownMeasurement {
    fn from(measurement: Measurement) -> Self {
        let estimate = measurement.estimate();
        Self {
            interval: estimate.interval,
            key: measurement.key.to_string(),
            metric: measurement.metric,
            samples: estimate.samples,
            unit: measurement.unit,
            value: estimate.value,
        }
    }
}

impl BenchHistoryArgs {
    fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let history = bench_compare::history(&common.open()?, self.name.as_deref())?;
        if common.json {
            let history = history.into_iter().map(BenchHistoryEntry::from).collect();
            terminal::json(&BenchHistoryOutput { history });
        } else if history.is_empty() {
            notice::note("the ledger has no benchmarks yet");
        } else {
            for compared in &history {
                print_comparison(compared);
            }
        }
        Ok(Exit::Success)
    }
}

impl From<Compared> for BenchHistoryEntry {
    fn from(compared: Compared) -> Self {
        let Compared { index, name, result, run, time, .. } = compared;
        Self { index, name, result, run, time }
    }
}

fn print_comparison(compared: &Compared) {
    let Compared { name, index, run, time, result, .. } = compared;
    let tone = match result.status {
        BenchmarkStatus::Pass => Tone::Good,
        BenchmarkStatus::Noisy => Tone::Doubtful,
        _ => Tone::Bad,
    };
    let against = match result.baseline {
        Some(baseline) => format!(", against event {baseline}"),
        None => String::new(),
    };
    let heading = format!("{name}: event {index} of run {run:.8}, at {time}{against}");
    terminal::verdict(tone, result.status, STATUS_WIDTH, heading);
    for pair in &result.comparisons {
        terminal::line(format_args!("{:STATUS_WIDTH$}   {}", "", bench::describe(pair)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn output_of(line: &str) -> Option<String> {
        let arguments: Vec<String> = line.split(' ').map(str::to_owned).collect();
        output_among(&arguments).map(str::to_owned)
    }

    #[test]
    fn the_output_of_compare_is_found_in_either_spelling() {
        assert_eq!(output_of("bench compare --first --output a=b.json").unwrap(), "a=b.json");
        assert_eq!(output_of("bench compare --output=a=b.json --second").unwrap(), "a=b.json");
        assert_eq!(output_of("bench compare --output"), None);
        assert_eq!(output_of("bench show --output a.json"), None);
    }
}
