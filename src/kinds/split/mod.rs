//! `split`: holds out whole combinations of levels and whole groups, by a rule that nobody can steer.

mod masks;
mod rule;

use std::{fs, num::NonZeroU64, path::Path};

use ledger_schema::body::SplitComputed;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use self::rule::{Part, Records};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        settings::Invalid,
    },
    formats::{
        pt,
        pt::Item,
        tensors::{Tensor, TensorFile},
    },
    stage::{Context, Declaration, Input, Kind, Outputs},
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

/// The output file.
#[derive(Serialize)]
struct Report {
    withheld_ontology_bindings: Vec<Vec<i64>>,
    source_records: u64,
    unseen_records: u64,
    seen_records: u64,
    unseen_observed_bindings: u64,
    embargoed_records: u64,
    exclusions: Vec<String>,
    primary_eligible: bool,
    secondary_eligible: bool,
    rows: Rows,
}

#[derive(Serialize)]
struct Rows {
    source: Vec<usize>,
    unseen: Vec<usize>,
    seen: Vec<usize>,
}

impl Kind for Split {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            inputs: [Some(&self.data), self.masks.as_ref()]
                .into_iter()
                .flatten()
                .map(String::as_str)
                .collect(),
            outputs: Outputs::OneOrMore,
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(
            (0.0..=1.0).contains(&self.withhold_fraction),
            "withhold_fraction",
            "`withhold_fraction` must be from 0 to 1",
        )?;
        Invalid::unless(
            (1..=32).contains(&self.group_digest_bytes),
            "group_digest_bytes",
            "`group_digest_bytes` must be from 1 to 32",
        )
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let data = context.input(0)?;
        let records = TensorFile::read(&data.place, &["h", "groups"])
            .and_then(|file| Records::of(&file, self.levels.as_deref()));
        let records = records.map_err(|error| error.at(&data.scan.artifact.path))?;
        let withheld = self.withheld(&records.levels);
        let parts = self.assign(&records, &withheld);
        if self.masks.is_some() {
            let given = context.input(1)?;
            let checked = masks::read(&given.place, parts.len())
                .and_then(|masks| masks::check(&masks, &parts, &records.groups, self.embargo));
            checked.map_err(|error| error.at(&given.scan.artifact.path))?;
        }

        let report = self.report(&records, withheld, &parts);
        for path in context.spec().outputs.iter().map(|output| &output.path) {
            let place = context.stage_output(path)?;
            if [".pt", ".pth"].iter().any(|extension| path.as_str().ends_with(extension)) {
                write_pt(&data, &parts, &place).map_err(|error| error.at(&data.scan.artifact.path))?;
            } else {
                let text = serde_json::to_string(&report).map_err(Error::failed)?;
                fs::write(&place, text + "\n").doing("write", &place)?;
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

/// All the data's tensors, and a mask for each part.
fn write_pt(data: &Input<'_>, parts: &[Part], place: &Path) -> Result<()> {
    let file = TensorFile::read_all(&data.place)?;
    let masks = masks::PARTS.map(|part| {
        let flags = parts.iter().map(|&own| f64::from(own == part));
        (part.to_string(), Tensor::cast(Dtype::BOOL, &[parts.len()], flags))
    });
    let mut dict: pt::Dict<'_> = file.iter().map(|(name, tensor)| (name, Item::Tensor(tensor))).collect();
    let masks = masks.iter().map(|(name, mask)| (name.as_str(), Item::Tensor(mask)));
    if dict.insert("masks", Item::Dict(masks.collect())).is_some() {
        return Err(
            Error::bad_input("it has a tensor `masks`, and a .pt file needs that name").old_hint("rename it")
        );
    }
    pt::write(&dict, place)
}

impl Split {
    fn report(&self, records: &Records, withheld: rule::Combinations, parts: &[Part]) -> Report {
        let rows_in = |part| (0..parts.len()).filter(|&row| parts[row] == part).collect::<Vec<_>>();
        let rows =
            Rows { source: rows_in(Part::Source), unseen: rows_in(Part::Unseen), seen: rows_in(Part::Seen) };
        let [source, unseen, seen] = [&rows.source, &rows.unseen, &rows.seen].map(|rows| rows.len() as u64);
        let bindings: std::collections::BTreeSet<_> =
            rows.unseen.iter().map(|&row| records.combination(row)).collect();
        let bindings = bindings.len() as u64;

        let minimums = [
            ("source", source, self.min_source),
            ("unseen_records", unseen, self.min_unseen),
            ("unseen_bindings", bindings, self.min_unseen_bindings),
            ("seen_records", seen, self.min_seen),
        ];
        let missed = minimums.into_iter().filter(|(_, found, least)| found < least);
        let exclusions: Vec<_> = missed.map(|(name, _, least)| format!("{name}_less_than_{least}")).collect();
        Report {
            withheld_ontology_bindings: withheld.into_iter().collect(),
            source_records: source,
            unseen_records: unseen,
            seen_records: seen,
            unseen_observed_bindings: bindings,
            embargoed_records: parts.len() as u64 - source - unseen - seen,
            primary_eligible: exclusions.is_empty(),
            secondary_eligible: exclusions.is_empty() && source >= self.min_source_secondary,
            exclusions,
            rows,
        }
    }
}
