//! `stagelog diff`. With `--runs`, it hands over to `super::diff_runs`.

use std::path::Path;

use ledger_schema::body::{Contract, Difference, Distance, Verdict};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, diff_runs, exit::Exit, terminal};
use crate::{
    base::{
        error::{ErrorKind, Fact, Hint, Result},
        json::sorted,
        notice,
    },
    formats::diff::{FileComparison, Terms, advice},
    pipeline::contract,
    views::{diff, diff::DiffOperand, tone::Tone},
};

const SHOWN_DIFFERENCES: usize = 40;

/// Show where two files, folders, stored objects or runs differ
///
/// It reads tables (CSV, Parquet, Arrow, xlsx, SQLite), models (safetensors, NumPy, PyTorch, ONNX, pickles, HDF5,
/// Keras, UBJSON, GGUF), reports (PNG, JPEG, SVG, PDF, notebooks, TensorBoard), JSON, YAML, TOML, text and archives,
/// and gives the strongest verdict that holds. It exits 0 if that fulfils the contract, and otherwise 1.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog diff a.safetensors b.safetensors --compare rtol=1e-5\n  stagelog diff 9543d0793f06 model.pt\n  stagelog diff --runs 3f2a 9c1e"
)]
pub struct DiffArgs {
    /// A file, a folder, or the start of a stored object's digest
    #[arg(value_name = "A")]
    first: String,
    /// Another
    #[arg(value_name = "B")]
    second: String,
    /// What must hold: bytes (the default), content, or limits such as rtol=1e-5,atol=1e-8,ulp=4
    #[arg(long, value_name = "CONTRACT", value_parser = contract::parse_contract)]
    compare: Option<Contract>,
    /// A JSON value or a column that is no part of the content, such as /run/started; * stands for any key or index
    #[arg(long, value_name = "POINTER", value_parser = contract::parse_pointer)]
    volatile: Vec<String>,
    /// The order of a table's rows is no part of the content
    #[arg(long)]
    unordered: bool,
    /// A pattern for what does not count as part of a folder
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// A and B start the ids of two runs: set the first causes of their difference apart from the effects
    #[arg(long, conflicts_with_all = ["compare", "volatile", "unordered", "exclude"])]
    runs: bool,
}

/// What `stagelog diff --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct DiffOutput<'a> {
    /// The places in which the two differ.
    #[serde(serialize_with = "sorted")]
    differences: &'a [Difference],
    /// How far apart their numbers are, if any differ.
    #[serde(serialize_with = "sorted")]
    distance: Option<Distance>,
    /// The files that were compared as text or bytes, although they seem to be something else.
    notes: &'a [String],
    /// Whether the verdict fulfils the contract.
    ok: bool,
    /// The keys of a contract under which the two would pass.
    suggestion: Option<&'a str>,
    /// How many more differences there are than are listed.
    unlisted: u64,
    /// The strongest verdict that holds.
    verdict: Verdict,
    /// What a pass rests on that is no rounding, and how the contract leaves nothing to compare.
    warnings: &'a [String],
}

impl DiffArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        if self.runs {
            return diff_runs::execute(&self.first, &self.second, common);
        }
        let terms = self.terms()?;
        let are_folders = Path::new(&self.first).is_dir() && Path::new(&self.second).is_dir();
        if !self.exclude.is_empty() && !are_folders {
            return Err(DiffUsageError::ExcludeWithoutFolders.into());
        }
        let first = DiffOperand::open(&self.first, &self.exclude, || common.open())?;
        let second = DiffOperand::open(&self.second, &self.exclude, || common.open())?;
        let found = diff::compare(&first, &second, terms)?;

        let ok = terms.contract.accepts(found.verdict);
        let suggestion = advice::loosening(&found, terms);
        let warnings = if ok { diff::weak_points(&first, &second, &found, terms)? } else { Vec::new() };
        if common.json {
            terminal::json(&DiffOutput {
                differences: &found.differences,
                distance: found.distance(),
                notes: &found.doubts,
                ok,
                suggestion: suggestion.as_deref(),
                unlisted: found.unlisted,
                verdict: found.verdict,
                warnings: &warnings,
            });
        } else {
            self.print(&found, suggestion.as_deref());
        }
        for warning in &warnings {
            notice::warn(warning);
        }
        Ok(if ok { Exit::Success } else { Exit::Failed })
    }

    fn terms(&self) -> Result<Terms<'_>> {
        let wording = contract::Wording {
            compare: self.compare,
            volatile: self.volatile.clone(),
            unordered: self.unordered,
            members: Vec::new(),
        };
        let contract = wording.contract(Contract::Bytes)?;
        if contract != Contract::Bytes && !contract.looks_inside() {
            return Err(DiffUsageError::ContractNeedsReplay { contract }.into());
        }
        Ok(Terms { volatile: &self.volatile, unordered: self.unordered, ..Terms::new(contract) })
    }

    fn print(&self, found: &FileComparison, suggestion: Option<&str>) {
        let operands = format!("{} and {}", self.first, self.second);
        terminal::verdict(Tone::of(found.verdict), found.verdict, 0, operands);
        for difference in found.differences.iter().take(SHOWN_DIFFERENCES) {
            // A difference that did not decide the verdict says why it weighs less.
            let remark = match difference.verdict {
                verdict if verdict == found.verdict => "",
                Verdict::SameContent => " (not content)",
                _ => " (within tolerance)",
            };
            terminal::line(format_args!("  {difference}{remark}"));
        }
        let not_shown = found.differences.len().saturating_sub(SHOWN_DIFFERENCES) as u64 + found.unlisted;
        if not_shown > 0 {
            terminal::line(format_args!("  and {not_shown} more; --json lists up to 1000 of each verdict"));
        }
        for doubt in &found.doubts {
            notice::warn(doubt);
        }
        if let Some(keys) = suggestion {
            notice::note(format_args!("they would pass with {keys}"));
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum DiffUsageError {
    #[error("only a replay can judge by the contract {contract}")]
    ContractNeedsReplay { contract: Contract },
    #[error("--exclude needs two folders")]
    ExcludeWithoutFolders,
}

impl Fact for DiffUsageError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for DiffUsageError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::ContractNeedsReplay { .. } => Some("use bytes, content, or limits".into()),
            Self::ExcludeWithoutFolders => Some("unpack or restore the other one".into()),
        }
    }
}
