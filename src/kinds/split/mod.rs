//! `split`: holds out whole combinations of levels and whole groups, by a rule that nobody can steer.

mod error;
mod masks;
mod output;
mod records;
mod rule;

use std::{num::NonZeroU64, path::Path};

use ledger_schema::body::SplitComputed;
use serde::{Deserialize, Serialize};

pub use error::{MaskError, SplitError};

use self::{masks::Masks, output::SplitReport, records::SplitRecords, rule::SplitPart};
use super::invalid;
use crate::{
    base::{error::Result, settings::Invalid},
    formats::tensors::TensorFile,
    stage::{Context, Declaration, Kind, Outputs},
};

/// Splits records into source, seen and unseen parts.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Split {
    /// A safetensors file with `h` and `groups`.
    data: String,
    /// The name that salts the hashes.
    dataset: String,
    /// How many levels each factor has, for data that does not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    levels: Option<Vec<usize>>,
    /// Masks that were made elsewhere, to be checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    masks: Option<String>,
    /// Decides which combinations are withheld.
    #[serde(default = "constant::<20711>")]
    combination_seed: u64,
    /// Decides which groups are seen.
    #[serde(default = "constant::<20721>")]
    group_seed: u64,
    /// The fewest combinations to withhold.
    #[serde(default = "constant::<4>")]
    withhold_at_least: u64,
    /// The share of the combinations to withhold.
    #[serde(default = "a_fifth")]
    withhold_fraction: f64,
    /// About one in this many groups is seen.
    #[serde(default = "five")]
    seen_modulus: NonZeroU64,
    /// How much of a group's digest decides whether it is seen.
    #[serde(default = "constant::<32>")]
    group_digest_bytes: u64,
    /// No source group lies this near to one with a seen or unseen row.
    #[serde(default = "constant::<1>")]
    embargo: u64,
    /// The fewest source rows of an eligible split.
    #[serde(default = "constant::<64>")]
    min_source: u64,
    /// The fewest unseen rows of an eligible split.
    #[serde(default = "constant::<32>")]
    min_unseen: u64,
    /// The fewest withheld combinations that must occur in the data.
    #[serde(default = "constant::<3>")]
    min_unseen_bindings: u64,
    /// The fewest seen rows of an eligible split.
    #[serde(default = "constant::<16>")]
    min_seen: u64,
    /// The fewest source rows for `secondary_eligible`.
    #[serde(default = "constant::<128>")]
    min_source_secondary: u64,
}

fn constant<const N: u64>() -> u64 {
    N
}

fn a_fifth() -> f64 {
    0.2
}

fn five() -> NonZeroU64 {
    const { NonZeroU64::new(5).unwrap() }
}

impl Kind for Split {
    fn declaration(&self) -> Declaration<'_> {
        let mut inputs = vec![self.data.as_str()];
        if let Some(masks) = &self.masks {
            inputs.push(masks);
        }
        Declaration { inputs, outputs: Outputs::OneOrMore, ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        if !(0.0..=1.0).contains(&self.withhold_fraction) {
            return Err(invalid("withhold_fraction", "`withhold_fraction` must be from 0 to 1"));
        }
        if !(1..=32).contains(&self.group_digest_bytes) {
            return Err(invalid("group_digest_bytes", "`group_digest_bytes` must be from 1 to 32"));
        }
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let data = context.input(0)?;
        let data_path = &data.scan.artifact.path;
        let records = self.read_records(&data.place).map_err(|error| error.at(data_path))?;
        let withheld = self.withheld(&records.levels);
        let parts = self.assign(&records, &withheld);
        if self.masks.is_some() {
            let masks = context.input(1)?;
            self.check_masks(&masks.place, &records, &parts)
                .map_err(|error| error.at(&masks.scan.artifact.path))?;
        }

        let report = SplitReport::new(self, &records, withheld, &parts);
        for output in &context.spec().outputs {
            let place = context.stage_output(&output.path)?;
            let name = output.path.as_str();
            if name.ends_with(".pt") || name.ends_with(".pth") {
                output::write_pt(&data.place, &parts, &place).map_err(|error| error.at(data_path))?;
            } else {
                report.write(&place)?;
            }
        }

        let computed = SplitComputed::builder()
            .dataset(&self.dataset)
            .source_records(report.source_records)
            .unseen_records(report.unseen_records)
            .seen_records(report.seen_records)
            .embargoed_records(report.embargoed_records)
            .unseen_observed_bindings(report.unseen_observed_bindings)
            .exclusions(report.exclusions)
            .primary_eligible(report.primary_eligible)
            .secondary_eligible(report.secondary_eligible)
            .masks_checked(self.masks.is_some());
        context.emit(computed.build());
        Ok(())
    }
}

impl Split {
    fn read_records(&self, data: &Path) -> Result<SplitRecords> {
        let file = TensorFile::read(data, &["h", "groups"])?;
        SplitRecords::of(&file, self.levels.as_deref())
    }

    fn check_masks(&self, file: &Path, records: &SplitRecords, parts: &[SplitPart]) -> Result<()> {
        Masks::read(file, parts.len())?.check(parts, &records.groups, self.embargo)
    }
}
