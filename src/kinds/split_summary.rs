//! `split-summary`: says whether the splits of several series are all eligible.

use std::fs;

use ledger_schema::{StagePath, body::SplitSummarized};
use serde::{Deserialize, Serialize};

use super::check_names;
use crate::{
    base::{
        error::{Doing as _, Error, ErrorKind, Fact, Result},
        notice,
        os::files,
        settings::{Invalid, one_or_more},
        text,
    },
    stage::{Context, Declaration, Input, Kind},
};

/// One of the files that `splits` lists is not the output of a split.
#[derive(Debug, thiserror::Error)]
pub enum SplitSummaryError {
    #[error("{path}: {source}")]
    Unreadable { path: StagePath, source: Error },
    #[error("{path}: {source}")]
    NotASplit { path: StagePath, source: serde_json::Error },
}

impl Fact for SplitSummaryError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Unreadable { source, .. } => source.kind(),
            Self::NotASplit { .. } => ErrorKind::BadInput,
        }
    }
}

/// Sums up whether several splits are eligible.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SplitSummary {
    /// The JSON outputs of `split` stages.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    splits: Vec<String>,
}

/// The stage's output. The order of the fields is part of its bytes.
#[derive(Serialize)]
struct SplitSummaryFile {
    all_primary_eligible: bool,
    all_secondary_eligible: bool,
    series: Vec<Series>,
}

/// The part of a split's JSON output that the summary repeats.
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
        let path = &input.scan.artifact.path;
        let text = files::read_long_text(&input.place)
            .map_err(|source| SplitSummaryError::Unreadable { path: path.clone(), source })?;
        let mut series: Self = serde_json::from_str(&text)
            .map_err(|source| SplitSummaryError::NotASplit { path: path.clone(), source })?;
        series.path = path.to_string();
        Ok(series)
    }
}

impl Kind for SplitSummary {
    fn declaration(&self) -> Declaration<'_> {
        Declaration { inputs: self.splits.iter().map(String::as_str).collect(), ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        check_names("splits", &self.splits)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let mut series = Vec::new();
        let mut ineligible = Vec::new();
        for position in 0..self.splits.len() {
            let split = Series::read(&context.input(position)?)?;
            if !split.primary_eligible {
                ineligible.push(split.path.clone());
            }
            series.push(split);
        }
        if !ineligible.is_empty() {
            notice::warn(format_args!("these splits are not eligible: {}", text::some_of(&ineligible, 5)));
        }

        let summary = SplitSummaryFile {
            all_primary_eligible: ineligible.is_empty(),
            all_secondary_eligible: series.iter().all(|split| split.secondary_eligible),
            series,
        };
        let (_, place) = context.output()?;
        let text = serde_json::to_string_pretty(&summary).expect("a summary is plain JSON");
        fs::write(&place, text + "\n").doing("write", &place)?;

        let summarized = SplitSummarized::builder()
            .series(summary.series.len() as u64)
            .ineligible(ineligible)
            .all_primary_eligible(summary.all_primary_eligible)
            .all_secondary_eligible(summary.all_secondary_eligible);
        context.emit(summarized.build());
        Ok(())
    }
}
