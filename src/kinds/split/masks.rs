//! Checks masks that were made elsewhere: against our own, and for leaks.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value;

use super::{
    error::{MaskError, MaskFault},
    rule::{self, SplitPart},
};
use crate::{
    base::{
        error::{Error, Result},
        os::files,
    },
    formats::tensors::TensorFile,
};

/// The parts that have a mask. A row in none of them is embargoed.
pub const MASKED_PARTS: [SplitPart; 3] = [SplitPart::Source, SplitPart::Unseen, SplitPart::Seen];

/// The JSON pointers at which the lists may be, in the order in which they are tried.
const LIST_HOLDERS: [&str; 4] = ["", "/masks", "/rows", "/split/rows"];

/// The rows that a file puts into each part.
pub struct Masks {
    source: BTreeSet<usize>,
    unseen: BTreeSet<usize>,
    seen: BTreeSet<usize>,
}

impl Masks {
    /// Reads safetensors with a boolean tensor for each part, or JSON with a list for each: of booleans, or of row
    /// numbers.
    pub fn read(path: &Path, rows: usize) -> Result<Self> {
        let is_safetensors = path.extension().is_some_and(|extension| extension == "safetensors");
        let lists = if is_safetensors { read_tensors(path)? } else { read_json(path)? };
        let mask = |position: usize| {
            rows_in(&lists[position], rows).map_err(|error| Error::from(error).at(MASKED_PARTS[position]))
        };
        Ok(Self { source: mask(0)?, unseen: mask(1)?, seen: mask(2)? })
    }

    /// Refuses masks that leak across the embargo, or that differ from `ours`, the rule's part for each row.
    pub fn check(&self, ours: &[SplitPart], groups: &[i64], embargo: u64) -> Result<()> {
        let mut faults = Vec::new();
        if let Some(leak) = self.find_leak(groups, embargo) {
            faults.push(leak);
        }
        for (part, mask) in MASKED_PARTS.into_iter().zip([&self.source, &self.unseen, &self.seen]) {
            let rows: Vec<usize> =
                (0..ours.len()).filter(|&row| mask.contains(&row) != (ours[row] == part)).collect();
            if !rows.is_empty() {
                faults.push(MaskFault::Differs { part, rows });
            }
        }
        if !faults.is_empty() {
            return Err(MaskError::Faulty { faults }.into());
        }
        Ok(())
    }

    fn find_leak(&self, groups: &[i64], embargo: u64) -> Option<MaskFault> {
        let held_groups = self.unseen.union(&self.seen).map(|&row| groups[row]).collect();
        let held_group_near = |row: usize| rule::neighbour(&held_groups, groups[row], embargo);
        let leaking: Vec<usize> =
            self.source.iter().copied().filter(|&row| held_group_near(row).is_some()).collect();
        let &row = leaking.first()?;
        Some(MaskFault::Leak {
            leaking_rows: leaking.len(),
            row,
            group: groups[row],
            held_group: held_group_near(row)?,
        })
    }
}

/// Returns a list of booleans for each of [`MASKED_PARTS`].
fn read_tensors(path: &Path) -> Result<Vec<Vec<Value>>> {
    let names = MASKED_PARTS.map(SplitPart::name);
    let file = TensorFile::read(path, &names)?;
    let mut lists = Vec::new();
    for name in names {
        let flags = file.get(name)?.to_integers()?;
        lists.push(flags.iter().map(|&flag| Value::Bool(flag != 0)).collect());
    }
    Ok(lists)
}

/// Returns the list of each of [`MASKED_PARTS`], as the file has it.
fn read_json(path: &Path) -> Result<Vec<Vec<Value>>> {
    let text = files::read_long_text(path)?;
    let json: Value = serde_json::from_str(&text).map_err(|source| MaskError::NotJson { source })?;
    let mut holders = LIST_HOLDERS.into_iter().filter_map(|pointer| json.pointer(pointer));
    let holder = holders.find(|holder| holder["source"].is_array()).unwrap_or(&json);

    let mut lists = Vec::new();
    for part in MASKED_PARTS {
        let list = holder[part.name()].as_array().ok_or(MaskError::NoList { part })?;
        lists.push(list.clone());
    }
    Ok(lists)
}

/// Returns the rows that a list of flags, or of row numbers, selects.
fn rows_in(list: &[Value], rows: usize) -> Result<BTreeSet<usize>, MaskError> {
    let starts_with_boolean = list.first().is_some_and(Value::is_boolean);
    // Row numbers do not repeat, so a list of more than two 0s and 1s is a list of flags.
    let is_bits = list.len() > 2 && list.iter().all(is_bit);
    if starts_with_boolean || is_bits { flagged_rows(list, rows) } else { numbered_rows(list, rows) }
}

fn flagged_rows(flags: &[Value], rows: usize) -> Result<BTreeSet<usize>, MaskError> {
    let are_all_flags = flags.iter().all(|item| item.is_boolean() || is_bit(item));
    if flags.len() != rows || !are_all_flags {
        return Err(MaskError::NotOneFlagEach { rows, items: flags.len() });
    }
    Ok((0..rows).filter(|&row| flags[row] == true || flags[row] == 1).collect())
}

fn numbered_rows(numbers: &[Value], rows: usize) -> Result<BTreeSet<usize>, MaskError> {
    let mut selected = BTreeSet::new();
    for item in numbers {
        match item.as_u64() {
            Some(row) if row < rows as u64 => selected.insert(row as usize),
            _ => return Err(MaskError::NotARow { item: item.clone(), rows }),
        };
    }
    Ok(selected)
}

fn is_bit(item: &Value) -> bool {
    *item == 0 || *item == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_three_rows(json: &str) -> Result<BTreeSet<usize>, MaskError> {
        rows_in(&serde_json::from_str::<Vec<Value>>(json).unwrap(), 3)
    }

    #[test]
    fn a_mask_is_booleans_bits_or_row_numbers() {
        for json in ["[true, false, true]", "[1, 0, 1]", "[2, 0]"] {
            assert_eq!(of_three_rows(json).unwrap(), BTreeSet::from([0, 2]));
        }
        assert_eq!(of_three_rows("[0, 1]").unwrap(), BTreeSet::from([0, 1]));
    }

    #[test]
    fn a_mask_must_fit_the_number_of_rows() {
        assert!(matches!(of_three_rows("[true]"), Err(MaskError::NotOneFlagEach { .. })));
        assert!(matches!(of_three_rows("[3]"), Err(MaskError::NotARow { .. })));
    }

    #[test]
    fn a_source_row_beside_a_held_out_group_is_a_leak() {
        let masks = Masks { source: [0, 1].into(), unseen: [2].into(), seen: [].into() };
        let ours = [SplitPart::Source, SplitPart::Embargoed, SplitPart::Unseen];
        assert_eq!(
            masks.check(&ours, &[4, 5, 6], 1).unwrap_err().to_string(),
            "a leak across the embargo in 1 source row (row 1 is in group 5, and group 6 is held out); \
             source differs from the rule in 1 row (1)"
        );
    }
}
