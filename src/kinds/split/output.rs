//! The files that a `split` stage writes: a report in JSON, or the data with its masks for PyTorch.

use std::{collections::BTreeSet, fs, path::Path};

use safetensors::Dtype;
use serde::Serialize;

use super::{
    Split, SplitError,
    masks::MASKED_PARTS,
    records::SplitRecords,
    rule::{Combinations, SplitPart},
};
use crate::{
    base::error::{Doing as _, Result},
    formats::{
        pt::{self, Item},
        tensors::{Tensor, TensorFile},
    },
};

/// The JSON output. The order of the fields is part of its bytes.
#[derive(Serialize)]
pub struct SplitReport {
    withheld_ontology_bindings: Vec<Vec<i64>>,
    pub source_records: u64,
    pub unseen_records: u64,
    pub seen_records: u64,
    pub unseen_observed_bindings: u64,
    pub embargoed_records: u64,
    pub exclusions: Vec<String>,
    pub primary_eligible: bool,
    pub secondary_eligible: bool,
    rows: RowsByPart,
}

#[derive(Serialize)]
struct RowsByPart {
    source: Vec<usize>,
    unseen: Vec<usize>,
    seen: Vec<usize>,
}

impl SplitReport {
    pub fn new(split: &Split, records: &SplitRecords, withheld: Combinations, parts: &[SplitPart]) -> Self {
        let rows_in = |part| (0..parts.len()).filter(|&row| parts[row] == part).collect();
        let rows = RowsByPart {
            source: rows_in(SplitPart::Source),
            unseen: rows_in(SplitPart::Unseen),
            seen: rows_in(SplitPart::Seen),
        };
        let source = rows.source.len() as u64;
        let unseen = rows.unseen.len() as u64;
        let seen = rows.seen.len() as u64;
        let unseen_combinations: BTreeSet<_> =
            rows.unseen.iter().map(|&row| records.combination(row)).collect();
        let unseen_bindings = unseen_combinations.len() as u64;

        let mut exclusions = Vec::new();
        for (name, found, least) in [
            ("source", source, split.min_source),
            ("unseen_records", unseen, split.min_unseen),
            ("unseen_bindings", unseen_bindings, split.min_unseen_bindings),
            ("seen_records", seen, split.min_seen),
        ] {
            if found < least {
                exclusions.push(format!("{name}_less_than_{least}"));
            }
        }

        Self {
            withheld_ontology_bindings: withheld.into_iter().collect(),
            source_records: source,
            unseen_records: unseen,
            seen_records: seen,
            unseen_observed_bindings: unseen_bindings,
            embargoed_records: parts.len() as u64 - source - unseen - seen,
            primary_eligible: exclusions.is_empty(),
            secondary_eligible: exclusions.is_empty() && source >= split.min_source_secondary,
            exclusions,
            rows,
        }
    }

    pub fn write(&self, place: &Path) -> Result<()> {
        let text = serde_json::to_string(self).expect("a report is plain JSON");
        fs::write(place, text + "\n").doing("write", place)
    }
}

/// Writes a `.pt` file with all the tensors of the file `data`, and a mask for each part.
pub fn write_pt(data: &Path, parts: &[SplitPart], place: &Path) -> Result<()> {
    let file = TensorFile::read_all(data)?;
    let mut dict: pt::Dict<'_> = file.iter().map(|(name, tensor)| (name, Item::Tensor(tensor))).collect();
    if dict.contains_key("masks") {
        return Err(SplitError::MasksNameTaken.into());
    }

    let mut masks = TensorFile::default();
    for masked in MASKED_PARTS {
        let flags = parts.iter().map(|&part| f64::from(part == masked));
        masks.insert(masked.name(), Tensor::cast(Dtype::BOOL, &[parts.len()], flags));
    }
    let mask_dict = masks.iter().map(|(name, mask)| (name, Item::Tensor(mask))).collect();
    dict.insert("masks", Item::Dict(mask_dict));
    pt::write(&dict, place)
}
