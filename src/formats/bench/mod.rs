//! Compares benchmark results. A measurement never repeats, so the files are kept as evidence, and what is
//! replayed is this reasoning about them.
//!
//! Invariant: the result depends on the files' bytes and the settings alone. The statistics use only arithmetic
//! that IEEE 754 rounds one way, so every machine writes the same report.

mod formats;
mod gather;
mod judge;
mod measurement;
mod python;
mod report;
mod settings;
mod statistics;

use ledger_schema::{
    ObjectRef, ObjectType,
    body::{BenchmarkCompared, BenchmarkStatus},
};

pub use self::{
    formats::read,
    gather::{gather, gather_named},
    report::{describe, is_report, percent, quantity, status_line},
    settings::{Reading, Settings},
};
use crate::{
    base::{
        error::{Error, Result},
        text,
    },
    formats::loaded_file::LoadedFile,
};

/// The files of both sides.
pub struct Sides {
    pub first: Vec<LoadedFile>,
    pub second: Vec<LoadedFile>,
    /// The event that the first came from.
    pub baseline: Option<u64>,
}

pub struct Outcome {
    pub event: BenchmarkCompared,
    pub report: String,
}

pub fn compare(name: &str, sides: &Sides, settings: &Settings) -> Result<Outcome> {
    let (first, second) = (read(&sides.first, &settings.reading)?, read(&sides.second, &settings.reading)?);
    if first.format != second.format {
        return Err(Error::bad_input(format!(
            "the first side is from {}, but the second from {}",
            first.format, second.format
        ))
        .old_hint("compare results of one tool"));
    }
    let regression = settings.regression || settings.baseline.is_some();
    let rule = judge::Rule { threshold: settings.max_relative_difference, regression };
    let pairs = judge::pair(&first.measurements, &second.measurements)?;
    let comparisons =
        pairs.iter().map(|&(first, second)| rule.judge(first, second)).collect::<Result<Vec<_>>>()?;

    let [first_files, second_files] =
        [&sides.first, &sides.second].map(|files| Vec::from_iter(files.iter().map(LoadedFile::stored)));
    let mut event = BenchmarkCompared::builder()
        .first(first_files.iter().map(|file| file.object.digest).collect())
        .second(second_files.iter().map(|file| file.object.digest).collect())
        .threshold(rule.threshold)
        .maximum_relative_difference(
            comparisons.iter().map(|pair| pair.relative_difference).fold(f64::MIN, f64::max),
        )
        .status(comparisons.iter().map(|pair| pair.status).max().expect("each side has a measurement"))
        .name(name)
        .regression(regression)
        .format(first.format)
        .maybe_baseline(sides.baseline)
        .first_files(first_files)
        .second_files(second_files)
        .comparisons(comparisons)
        .build();
    let report = if first.format == formats::ROWS && !regression {
        report::repeat_check(&event, &first.measurements)
    } else {
        report::general(&event)
    };
    event.report = Some(ObjectRef::of(ObjectType::File, report.as_bytes()));
    Ok(Outcome { event, report })
}

impl Outcome {
    /// All that the event refers to.
    pub fn evidence<'a>(&'a self, sides: &'a Sides) -> impl Iterator<Item = &'a [u8]> {
        sides
            .first
            .iter()
            .chain(&sides.second)
            .map(|file| file.bytes.as_slice())
            .chain([self.report.as_bytes()])
    }

    /// An error, unless it passed.
    pub fn verdict(&self) -> Result<()> {
        let BenchmarkCompared { status, comparisons, threshold, .. } = &self.event;
        let worst: Vec<_> = comparisons.iter().filter(|pair| pair.status == *status).map(describe).collect();
        let (worst, limit) = (text::some_of(&worst, 3), report::percent(*threshold));
        match status {
            BenchmarkStatus::Pass => Ok(()),
            BenchmarkStatus::Noisy => {
                Err(Error::unavailable(format!("too noisy to judge at {limit}: {worst}"))
                    .old_hint("take more samples, use a quieter machine, or allow a larger difference"))
            }
            _ => Err(Error::failed(format!("past the limit of {limit}: {worst}"))),
        }
    }
}
