//! Holds the CSV extracts of a profile against each other, whoever made them.
//!
//! A file that cannot be read as an extract is an error. A value that is wrong is a finding, and the audit goes on.

mod cells;
mod error;
mod findings;
mod item;
mod series;
mod totals;

use serde::{Deserialize, Serialize};

use self::series::AuditedSeries;
pub use self::{error::ExtractAuditError, findings::ExtractFindings};
use crate::{
    base::{error::Result, settings::Invalid},
    formats::{loaded_file::LoadedFile, sheet::Sheet},
};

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

impl Files {
    /// Returns the paths that are given, in the order in which [`Self::audit`] takes their files.
    pub fn paths(&self) -> Vec<&str> {
        [&self.timeseries, &self.totals, &self.item].into_iter().flatten().map(String::as_str).collect()
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        if self.totals.is_none() && self.item.is_none() {
            return Err(Invalid::new("totals", "an audit needs totals or an item extract"));
        }
        if self.totals.is_some() && self.timeseries.is_none() {
            return Err(Invalid::new("totals", "an audit of totals needs their time series"));
        }
        if self.data.is_some() && (self.item.is_none() || self.timeseries.is_none()) {
            return Err(Invalid::new("data", "`data` needs an item extract and a time series"));
        }
        Ok(())
    }

    /// Audits `files`, which are those of [`Self::paths`].
    pub fn audit(&self, files: &[LoadedFile]) -> Result<ExtractFindings> {
        let mut files = files.iter();
        let mut findings = ExtractFindings::default();

        let mut series = None;
        if self.timeseries.is_some()
            && let Some(file) = files.next()
        {
            series = Some(AuditedSeries::read(&read_extract(file)?)?);
        }
        if self.totals.is_some()
            && let Some(file) = files.next()
        {
            let sheet = read_extract(file)?;
            if let Some(series) = &series {
                totals::audit(&sheet, series, &mut findings)?;
            }
        }
        if self.item.is_some()
            && let Some(file) = files.next()
        {
            item::audit(&read_extract(file)?, series.as_ref(), self.data.as_deref(), &mut findings)?;
        }
        Ok(findings)
    }
}

fn read_extract(file: &LoadedFile) -> Result<Sheet> {
    let Some(sheet) = Sheet::read(file, "Step")? else {
        return Err(ExtractAuditError::NoHeader { path: file.path.clone() }.into());
    };
    if sheet.rows.is_empty() {
        return Err(ExtractAuditError::NoRows { path: file.path.clone() }.into());
    }
    Ok(sheet)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::profile::testing::{all_tasks, two_nodes};

    /// Audits our own three extracts of a small profile, with `right` replaced by `wrong` wherever it occurs.
    fn problems_after(right: &str, wrong: &str) -> Vec<String> {
        let profile = two_nodes();
        let tasks = all_tasks(&profile);
        let extracts = [
            ("series", tasks.time_series()),
            ("totals", tasks.totals()),
            ("item", tasks.item("RSS").unwrap()),
        ];
        let files = extracts.map(|(path, extract)| LoadedFile {
            path: path.into(),
            bytes: extract.csv.replace(right, wrong).into(),
        });
        let audited = Files {
            timeseries: Some("series".into()),
            totals: Some("totals".into()),
            item: Some("item".into()),
            data: Some("RSS".into()),
        };
        audited.audit(&files).unwrap().problems
    }

    #[test]
    fn our_own_extracts_pass_however_the_time_is_spelled() {
        assert_eq!(problems_after("", ""), [""; 0]);
        assert_eq!(problems_after("Elasped", "Elapsed"), [""; 0]);
    }

    #[test]
    fn totals_must_be_right_and_complete() {
        assert_eq!(
            problems_after("1,4,5,", "1,4,6,"),
            ["totals:2: Sum_RSS is 6, but the time series gives 5"]
        );
        assert_eq!(
            problems_after("0,b,0,0,2,2,2,2.000000\n", ""),
            ["totals: step 0, node b, series 0 has no totals"]
        );
    }

    #[test]
    fn an_item_extract_is_held_against_its_own_cells_and_the_time_series() {
        assert_eq!(
            problems_after("2,3,1.5", "2,4,1.5"),
            ["item:2: Sum is 4, but its cells give 3", "item:2: Sum is 4, but the time series gives 3"]
        );
        assert_eq!(
            problems_after("0 b,2", "0 a,2"),
            ["item:2: MaxNode is 0 a, which does not have that value"]
        );
    }

    #[test]
    fn totals_cannot_be_audited_alone() {
        let audited = Files { timeseries: None, totals: Some("totals".into()), item: None, data: None };
        assert_eq!(audited.validate().unwrap_err().key, "totals");
    }
}
