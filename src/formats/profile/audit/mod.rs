//! Holds the extracts of a profile against each other, whoever made them.

mod item;
mod series;
mod totals;

use ledger_schema::body::ProfileAudited;
use serde::{Deserialize, Serialize};

use self::series::TimeSeries;
use super::number::Number;
use crate::{
    base::{
        error::{Error, Result},
        settings::Invalid,
        text::count,
    },
    formats::{
        loaded_file::LoadedFile,
        sheet,
        sheet::{Row, Sheet},
    },
};

const SOURCE: &str = "the time series gives";
/// So many problems are put into the event.
const MOST_RECORDED: usize = 100;

/// The files to audit.
#[derive(clap::Args, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(description = "Checks CSV extracts of a Slurm profile against each other.")]
#[command(next_help_heading = "Audit")]
pub struct Files {
    /// The time series, which the others must agree with
    #[arg(long, value_name = "CSV")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeseries: Option<String>,
    /// Totals to audit
    #[arg(long, value_name = "CSV")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub totals: Option<String>,
    /// An item extract to audit; with --data and --timeseries, value by value
    #[arg(long, value_name = "CSV")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item: Option<String>,
    /// The column that the item extract is of.
    #[arg(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    pub checked: u64,
    pub problems: Vec<String>,
}

impl Files {
    pub fn paths(&self) -> Vec<&str> {
        [&self.timeseries, &self.totals, &self.item].into_iter().flatten().map(String::as_str).collect()
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let has_series = self.timeseries.is_some();
        Invalid::unless(
            self.totals.is_some() || self.item.is_some(),
            "totals",
            "an audit needs totals or an item extract",
        )?;
        Invalid::unless(
            self.totals.is_none() || has_series,
            "totals",
            "an audit of totals needs their time series",
        )?;
        Invalid::unless(
            self.data.is_none() || (has_series && self.item.is_some()),
            "data",
            "`data` needs an item extract and a time series",
        )
    }

    /// `exhibits` are the files of [`Self::paths`].
    pub fn audit(&self, exhibits: &[LoadedFile]) -> Result<Findings> {
        let (mut exhibits, mut findings) = (exhibits.iter(), Findings::default());
        let mut next =
            |path: &Option<String>| path.as_ref().and_then(|_| exhibits.next()).map(read).transpose();
        let series = next(&self.timeseries)?.as_ref().map(TimeSeries::read).transpose()?;
        if let Some((totals, series)) = next(&self.totals)?.zip(series.as_ref()) {
            totals::audit(&totals, series, &mut findings)?;
        }
        if let Some(item) = next(&self.item)? {
            item::audit(&item, series.as_ref(), self.data.as_deref(), &mut findings)?;
        }
        Ok(findings)
    }
}

fn read(file: &LoadedFile) -> Result<Sheet> {
    let refusal = |why| {
        Error::bad_input(format!("{} has {why}", file.path))
            .old_hint("give the CSV files that -E and -I write")
    };
    let sheet = Sheet::read(file, "Step")?.ok_or_else(|| refusal("no header with a column Step"))?;
    if sheet.rows.is_empty() { Err(refusal("no rows")) } else { Ok(sheet) }
}

/// A row of sh5util's may be longer than its header.
fn name(sheet: &Sheet, column: usize) -> &str {
    sheet.header.get(column).map_or("a cell", String::as_str)
}

/// What is written as an integer is one, however large.
fn number(sheet: &Sheet, row: &Row, column: usize) -> Result<Number> {
    let (text, name) = (row.cell(column), name(sheet, column));
    let float = || sheet::number(name, text).map(Number::Float).map_err(|error| error.at(sheet.place(row)));
    text.parse().map_or_else(|_| float(), |integer| Ok(Number::Integer(integer)))
}

/// Integers must be equal. Floats were rounded to six decimals, each of the `samples` that went into one.
fn agree(found: Number, expected: Number, samples: usize) -> bool {
    if let Number::Integer(_) = expected {
        return found == expected;
    }
    let (a, b) = (found.to_f64(), expected.to_f64());
    let tolerance = (1e-12 * a.abs().max(b.abs())).max(1e-5).max(samples as f64 * 1e-6);
    a == b || (a.is_nan() && b.is_nan()) || (tolerance.is_finite() && (a - b).abs() <= tolerance)
}

impl Findings {
    fn require(&mut self, holds: bool, problem: impl FnOnce() -> String) {
        self.checked += 1;
        self.problems.extend((!holds).then(problem));
    }

    /// Holds a cell against the value that `source` gives it.
    fn compare(
        &mut self,
        sheet: &Sheet,
        row: &Row,
        column: usize,
        (expected, samples): (Number, usize),
        source: &str,
    ) -> Result<()> {
        let found = number(sheet, row, column)?;
        self.require(agree(found, expected, samples), || {
            let wrapped =
                matches!((found, expected), (Number::Integer(a), Number::Integer(b)) if a == b % (1 << 64));
            let why = if wrapped { ": the sum wrapped at 2^64" } else { "" };
            format!("{}: {} is {found}, but {source} {expected}{why}", sheet.place(row), name(sheet, column))
        });
        Ok(())
    }

    pub fn event(&self, exhibits: &[LoadedFile]) -> ProfileAudited {
        ProfileAudited::builder()
            .files(exhibits.iter().map(LoadedFile::stored).collect())
            .passed(self.problems.is_empty())
            .checked(self.checked)
            .faults(self.problems.len() as u64)
            .problems(self.problems.iter().take(MOST_RECORDED).cloned().collect())
            .build()
    }

    pub fn verdict(&self) -> Result<()> {
        self.problems.first().map_or(Ok(()), |first| {
            Err(Error::failed(format!(
                "the audit found {}; the first is at {first}",
                count(self.problems.len(), "problem")
            ))
            .old_hint("`stagelog profile` makes the extracts anew from the merged file"))
        })
    }
}
