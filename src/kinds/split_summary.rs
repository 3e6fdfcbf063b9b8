//! `split-summary`: says whether the splits of several series are all eligible.

use std::fs;

use ledger_schema::body::SplitSummarized;
use serde::{Deserialize, Serialize};

use super::check_names;
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice,
        os::files,
        settings::{Invalid, one_or_more},
        text,
    },
    stage::{Context, Declaration, Input, Kind},
};

/// Sums up whether several splits are eligible.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SplitSummary {
    /// The JSON outputs of `split` stages.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    splits: Vec<String>,
}

/// The output file.
#[derive(Serialize)]
struct Summary {
    all_primary_eligible: bool,
    all_secondary_eligible: bool,
    series: Vec<Series>,
}

/// What is taken from the JSON of a split.
#[derive(Serialize, Deserialize)]
struct Series {
    #[serde(skip_deserializing)]
    path: String,
    source_records: u64,
    unseen_records: u64,
    seen_records: u64,
    exclusions: Vec<String>,
    primary_eligible: bool,
    secondary_eligible: bool,
}

impl Series {
    fn read(input: &Input<'_>) -> Result<Self> {
        let path = input.scan.artifact.path.to_string();
        let series = files::read_long_text(&input.place)
            .and_then(|text| serde_json::from_str(&text).map_err(Error::bad_input));
        let series = series
            .map_err(|error| error.at(&path).old_hint("`splits` lists the JSON outputs of split stages"))?;
        Ok(Self { path, ..series })
    }
}

impl Kind for SplitSummary {
    fn declaration(&self) -> Declaration<'_> {
        Declaration { inputs: self.splits.iter().map(String::as_str).collect(), ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        check_names("splits", &Vec::from_iter(&self.splits))
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let series = (0..self.splits.len()).map(|position| Series::read(&context.input(position)?));
        let series = series.collect::<Result<Vec<_>>>()?;
        let ineligible: Vec<_> =
            series.iter().filter(|one| !one.primary_eligible).map(|one| one.path.clone()).collect();
        if !ineligible.is_empty() {
            notice::warn(format_args!("these splits are not eligible: {}", text::some_of(&ineligible, 5)));
        }
        let summary = Summary {
            all_primary_eligible: ineligible.is_empty(),
            all_secondary_eligible: series.iter().all(|one| one.secondary_eligible),
            series,
        };
        let (_, place) = context.output()?;
        fs::write(&place, serde_json::to_string_pretty(&summary).map_err(Error::failed)? + "\n")
            .doing("write", &place)?;
        let summarized = SplitSummarized::builder()
            .series(summary.series.len() as u64)
            .ineligible(ineligible)
            .all_primary_eligible(summary.all_primary_eligible)
            .all_secondary_eligible(summary.all_secondary_eligible);
        context.emit(summarized.build());
        Ok(())
    }
}
