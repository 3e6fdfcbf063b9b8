//! Hints for the errors of benchmark comparisons and Slurm profiles.

use super::closest;
use crate::{
    base::{error::Hint, text::some_of},
    formats::{
        bench::{BenchJudgeError, BenchReadError},
        profile::{JobStepsError, ProfileError, audit::ExtractAuditError, nodes::NodeSearchError},
    },
    kinds::{bench_compare::BenchCompareError, profile::ProfileWorkError},
};

const ONE_TOOL: &str = "compare results of one tool";

impl Hint for BenchReadError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::InvalidJson { .. } => "check that the benchmark ran to its end",
            Self::JsonComment => "remove the comment",
            Self::Skipped { .. } => "leave it out with --benchmark_filter, or let it run",
            Self::SummaryRow { .. } => "remove that row; if it is a result, move it up or rename it",
            Self::NoRows => "check that the benchmark ran",
            Self::UnknownFormat => {
                "name its fields with --key-field and --value-field, or in a stage's `read`"
            }
            Self::MixedFormats { .. } => ONE_TOOL,
            Self::DuplicateKey { is_custom_format: true, .. } => {
                "name more key fields, or say that such rows are samples"
            }
            Self::DuplicateKey { is_custom_format: false, .. } => "give each result once",
            Self::NoSuchMetric { metric, known } => return closest(metric, known),
            Self::NoSuchField { known, .. } => return Some(format!("it has {}", some_of(known, 12))),
            Self::NotPositive { .. } => "run that benchmark again",
            Self::ReportsFailure { .. } | Self::RunFailed { .. } => "put that right, and run it again",
            Self::CriterionFileTwice { .. } => "give each benchmark a folder, as criterion does",
            Self::CriterionNameAlone => "give its whole folder",
            Self::CriterionChange => "give criterion's folder `new`",
            Self::NoValueColumn { .. } => "name a column of its header",
            Self::AmbiguousRows { .. } => "say which with --rows-field, or a stage's `read.rows_field`",
            Self::RowHasSamples { .. } => "leave out --samples",
            Self::NoResultFiles { .. }
            | Self::NotANumber { .. }
            | Self::NotAnInteger { .. }
            | Self::NotText { .. }
            | Self::RequestsFailed { .. }
            | Self::CriterionSamplesUneven => return None,
        };
        Some(hint.into())
    }
}

impl Hint for BenchJudgeError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::DifferentFormats { .. } => ONE_TOOL,
            Self::DifferentMeasurements { .. } => "give each side the results of the same benchmarks",
            Self::NoDirection { .. } => "say so with --better, or a stage's `read.better`",
            Self::TooNoisy { .. } => "take more samples, use a quieter machine, or allow a larger difference",
            Self::PastLimit { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for BenchCompareError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoBaselineYet { .. } => "check its name, or give a first side to start from",
            Self::NoSuchComparison { .. } => {
                "use first, last, last-pass, or an index or run that `stagelog bench history` lists"
            }
            Self::NoSuchBenchmark { name, known } => return closest(name, known),
            Self::OutputIsInput { .. } => "choose another --output",
        };
        Some(hint.into())
    }
}

impl Hint for ProfileError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Unreadable { .. } => {
                Some("copy it again once its step has ended, or move it away to do without it".into())
            }
            Self::NotMerged { .. } => Some("merge the nodes' files first, with -j and -p".into()),
            Self::OutputIsInput { .. } => Some("choose another output".into()),
            Self::NoSuchStep { known, .. }
            | Self::NoSuchNode { known, .. }
            | Self::NoSuchTask { known, .. } => Some(format!("it has {}", some_of(known, 24))),
            Self::NoSuchSeries { known, .. } if known.is_empty() => {
                Some("a step that ends before its first sample has none; see srun's --acctg-freq".into())
            }
            Self::NoSuchSeries { series, known } => closest(series, known),
            Self::NoSuchItem { item, known, .. } => closest(item, known),
            Self::NoRunInJob { stage, .. } | Self::NotUnderSlurm { stage } => Some(format!(
                "`stagelog show {stage}` gives its job; in a new job, `stagelog run --force` runs it again"
            )),
            Self::Unwritable { .. } | Self::DoesNotReadBack { .. } => None,
        }
    }
}

impl Hint for JobStepsError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NotAJob { .. } | Self::SeveralJobs => None,
        }
    }
}

impl Hint for NodeSearchError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::TooFewNodes { .. } | Self::NoneFinished { .. } => {
                "wait longer, or if the steps differ in size, name those to merge"
            }
            Self::NoFiles { .. } => {
                "check the folder and the user; a merge removes the files unless it is told to save them"
            }
            Self::SeveralJobs { .. } => "name the job",
            Self::NodeTwice { .. } => "name the user, or remove one",
        };
        Some(hint.into())
    }
}

impl Hint for ExtractAuditError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoHeader { .. } | Self::NoRows { .. } => "give the CSV files that -E and -I write",
            Self::TotalsForSeries { .. } => "swap the files",
            Self::NotAnItemExtract { .. } => "give a file that -I wrote",
            Self::ItemNotInSeries { item, known, .. } => return closest(item, known),
            Self::ProblemsFound { .. } => "`stagelog profile` makes the extracts anew from the merged file",
        };
        Some(hint.into())
    }
}

impl Hint for ProfileWorkError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::ItemInNoSeries { item, known } => return closest(item, known),
            Self::MergeWithoutJob => "name it with -j",
            Self::NoProfileFolder => "name the folder with -p",
            Self::CannotLoadMerged { .. } => "merge the job first, or name its file with -i",
            // Nothing was typed, so this lists the series.
            Self::NoSeriesName { known } => return closest("", known),
            Self::OutputIsProfile { .. } => "choose another with -o",
            Self::AuditLacksFiles { .. } => "name the files with --timeseries, --totals and --item",
            Self::NothingWasAttached | Self::NoInputName | Self::NoOutputName => return None,
        };
        Some(hint.into())
    }
}
