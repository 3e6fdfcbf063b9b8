use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::body::{BenchmarkStatus, Estimate};
use serde_json::json;
use stagelog_replay::benchmarks::{self, Compared};

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Doing as _, Error, Exit, Result},
        notice,
        os::files,
    },
    formats::{
        bench,
        bench::{Reading, Settings, Sides},
    },
    views::{
        ci::{Case, Reports, Status},
        tone::Tone,
    },
};

const WIDTH: usize = 5;

/// Compare benchmark results, and keep their history
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog bench compare --first a.json --second b.json")]
pub enum BenchArgs {
    Compare(Box<Compare>),
    Show(Show),
    History(History),
}

/// Check that two runs of a benchmark agree, or that the second is no worse
///
/// It reads the results of vLLM, Google Benchmark, hyperfine, pytest-benchmark, criterion, trtexec and
/// perf_analyzer, and any JSON or CSV whose fields you name. It exits 1 for FAIL, and 3 for NOISY.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog bench compare --first a.json --second b.json --output report.json
  stagelog bench compare --name decode --baseline last-pass --second today.json")]
pub struct Compare {
    /// Where the report goes
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    reports: Reports,
}

/// Print the measurements in result files, as a comparison reads them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog bench show target/criterion")]
pub struct Show {
    /// Files, or folders of them
    #[arg(required = true, value_name = "FILE")]
    files: Vec<String>,
    #[command(flatten)]
    reading: Reading,
}

/// List the comparisons in the ledger, with what each measured
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog bench history decode")]
pub struct History {
    /// Only this benchmark
    name: Option<String>,
}

impl BenchArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Compare(compare) => {
                return compare
                    .reports
                    .around("bench compare", |cases| compare.execute(common, cases).map(|()| Exit::Success));
            }
            Self::Show(show) => show.execute(common),
            Self::History(history) => history.execute(common),
        }
        .map(|()| Exit::Success)
    }
}

impl Compare {
    fn execute(&self, common: &CommonOptions, cases: &mut Vec<Case>) -> Result<()> {
        let settings = &self.settings;
        self.output.as_deref().map_or(Ok(()), clear_report)?;
        settings.validate()?;
        let stem =
            self.output.as_deref().and_then(Path::file_stem).map(|stem| stem.to_string_lossy().into_owned());
        let name = settings.name.clone().or(stem).unwrap_or_else(|| "benchmark".to_owned());
        let ledger =
            if settings.baseline.is_some() { Some(common.open()?) } else { common.open_if_present()? };
        let scribe = common.scribe(ledger.as_ref())?;

        let second = bench::gather_named(&settings.second)?;
        let earlier = ledger.as_ref().filter(|_| settings.baseline.is_some()).map(|ledger| {
            let history = ledger.locked(|locked| Ok(benchmarks::history(locked.state(), &name)?))?;
            settings.earlier(&name, &history, &second, ledger.objects())
        });
        let (baseline, first) = match earlier.transpose()?.flatten() {
            Some((index, files)) => (Some(index), files),
            None => (None, bench::gather_named(&settings.first)?),
        };
        let sides = Sides { first, second, baseline };
        let mut inputs =
            sides.first.iter().chain(&sides.second).map(|file| &file.path).chain(&settings.first);
        if let Some(output) =
            self.output.as_ref().filter(|output| inputs.any(|input| files::is_same(input.as_ref(), output)))
        {
            return Err(Error::bad_input(format!("{} is both an input and the output", output.display()))
                .old_hint("choose another --output"));
        }
        let outcome = bench::compare(&name, &sides, settings)?;
        scribe.append(outcome.event.clone(), outcome.evidence(&sides))?;
        self.output.iter().try_for_each(|output| files::save(output, outcome.report.as_bytes()))?;

        if self.output.is_none() {
            outcome
                .event
                .comparisons
                .iter()
                .for_each(|pair| notice::stage_line(pair.status, &bench::describe(pair)));
        }
        cases.extend(outcome.event.comparisons.iter().map(|pair| {
            let status = if pair.status == BenchmarkStatus::Pass { Status::Passed } else { Status::Failed };
            Case::new(format_args!("{name}: {} {}", pair.key, pair.metric), status, pair.status)
                .with([bench::describe(pair)])
        }));
        terminal::line(bench::status_line(&outcome.event));
        outcome.verdict()
    }
}

/// Whatever goes wrong later, an earlier PASS must not be taken for this run's.
fn clear_report(output: &Path) -> Result<()> {
    output
        .canonicalize()
        .ok()
        .filter(|_| bench::is_report(output))
        .map_or(Ok(()), fs::remove_file)
        .doing("remove", output)
}

/// Does the same for arguments that do not parse, such as a side that a shell's pattern left empty.
pub fn clear_report_of_misuse() {
    let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let words = words.iter().flat_map(|word| word.splitn(if word.starts_with("--") { 2 } else { 1 }, '='));
    if let Some(output) =
        words.skip_while(|&word| word != "compare").skip_while(|&word| word != "--output").nth(1)
    {
        let _ = clear_report(output.as_ref());
    }
}

fn measured(estimate: &Estimate, unit: &str) -> String {
    let margin =
        estimate.interval.map(|[_, high]| format!(" ± {}", bench::quantity(high - estimate.value, unit)));
    bench::quantity(estimate.value, unit) + &margin.unwrap_or_default()
}

impl Show {
    fn execute(self, common: &CommonOptions) -> Result<()> {
        self.reading.validate()?;
        let side = bench::read(&bench::gather_named(&self.files)?, &self.reading)?;
        let mut listed = Vec::new();
        for one in &side.measurements {
            let mut value = json!(one.estimate());
            (value["key"], value["metric"], value["unit"]) =
                (json!(one.key.to_string()), json!(one.metric), json!(one.unit));
            listed.push(value);
            if !common.json {
                terminal::line(format_args!(
                    "{} {}: {}",
                    one.key,
                    one.metric,
                    measured(&one.estimate(), &one.unit)
                ));
            }
        }
        if common.json {
            terminal::json(&json!({ "format": side.format, "measurements": listed }));
        }
        Ok(())
    }
}

impl History {
    fn execute(self, common: &CommonOptions) -> Result<()> {
        let mut history = common.open()?.locked(|locked| Ok(benchmarks::all(locked.state())?))?;
        if let Some(name) = &self.name {
            let mut names: Vec<_> = history.iter().map(|compared| compared.name.clone()).collect();
            names.dedup();
            history.retain(|compared| compared.name == *name);
            history.first().ok_or_else(|| {
                Error::bad_input(format!("the ledger has no benchmark {name:?}")).suggest(name, names)
            })?;
        }
        if common.json {
            terminal::json(&json!({ "history": history }));
        } else if history.is_empty() {
            notice::note("the ledger has no benchmarks yet");
        } else {
            history.iter().for_each(print);
        }
        Ok(())
    }
}

fn print(Compared { name, index, run, time, result, .. }: &Compared) {
    let tone = match result.status {
        BenchmarkStatus::Pass => Tone::Good,
        BenchmarkStatus::Noisy => Tone::Doubtful,
        _ => Tone::Bad,
    };
    let against = result.baseline.map(|baseline| format!(", against event {baseline}")).unwrap_or_default();
    terminal::verdict(
        tone,
        result.status,
        WIDTH,
        format_args!("{name}: event {index} of run {run:.8}, at {time}{against}"),
    );
    result
        .comparisons
        .iter()
        .for_each(|pair| terminal::line(format_args!("{:WIDTH$}   {}", "", bench::describe(pair))));
}
