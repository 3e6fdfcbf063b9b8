//! Checks masks that were made elsewhere: against our own, and for leaks.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value;

use super::rule::{self, Part};
use crate::{
    base::{
        error::{Error, Result},
        os::files,
        text::{count, some_of},
    },
    formats::tensors::TensorFile,
};

pub const PARTS: [Part; 3] = [Part::Source, Part::Unseen, Part::Seen];

/// The rows in each of [`PARTS`].
pub type Masks = [BTreeSet<usize>; 3];

/// Reads safetensors with a boolean tensor for each part, or JSON with a list for each: of
/// booleans, or of row numbers.
pub fn read(path: &Path, rows: usize) -> Result<Masks> {
    let names = PARTS.map(|part| part.to_string());
    let lists: Vec<Vec<Value>> = if path.extension().is_some_and(|extension| extension == "safetensors") {
        let file = TensorFile::read(path, &names.each_ref().map(String::as_str))?;
        let flags = |name: &String| {
            Ok(file.get(name)?.to_integers()?.iter().map(|&flag| (flag != 0).into()).collect())
        };
        names.iter().map(flags).collect::<Result<_>>()?
    } else {
        let json: Value = serde_json::from_str(&files::read_long_text(path)?).map_err(Error::bad_input)?;
        let holders =
            ["", "/masks", "/rows", "/split/rows"].into_iter().filter_map(|pointer| json.pointer(pointer));
        let holder = holders.into_iter().find(|holder| holder["source"].is_array()).unwrap_or(&json);
        let absent = |name| {
            Error::bad_input(format!("it has no list `{name}`"))
                .old_hint("give `source`, `unseen` and `seen`")
        };
        names
            .iter()
            .map(|name| holder[name].as_array().cloned().ok_or_else(|| absent(name)))
            .collect::<Result<_>>()?
    };
    let mask = |part: usize| members(&lists[part], rows).map_err(|error| error.at(PARTS[part]));
    Ok([mask(0)?, mask(1)?, mask(2)?])
}

fn members(list: &[Value], rows: usize) -> Result<BTreeSet<usize>> {
    // Row numbers do not repeat, so a full-length list of more than two 0s and 1s is flags.
    let is_bit = |item: &Value| *item == 0 || *item == 1;
    if list.first().is_some_and(Value::is_boolean) || (list.len() > 2 && list.iter().all(is_bit)) {
        if list.len() != rows || !list.iter().all(|item| item.is_boolean() || is_bit(item)) {
            return Err(Error::bad_input(format!(
                "a mask needs one boolean for each of the {rows} rows, and this has {}",
                count(list.len(), "item")
            )));
        }
        return Ok((0..rows).filter(|&row| list[row] == true || list[row] == 1).collect());
    }
    let row = |item: &Value| {
        let row = item.as_u64().map(|row| row as usize).filter(|&row| row < rows);
        row.ok_or_else(|| {
            Error::bad_input(format!("{item} is not the number of one of the {rows} rows, counted from 0"))
        })
    };
    list.iter().map(row).collect()
}

pub fn check(given: &Masks, ours: &[Part], groups: &[i64], embargo: u64) -> Result<()> {
    let [source, unseen, seen] = given;
    let held_groups = unseen.union(seen).map(|&row| groups[row]).collect();
    let leaks: Vec<_> = source
        .iter()
        .filter_map(|&row| Some((row, rule::neighbour(&held_groups, groups[row], embargo)?)))
        .collect();

    let mut faults = Vec::from_iter(leaks.first().map(|&(row, held)| {
        let (leaking, group) = (count(leaks.len(), "source row"), groups[row]);
        format!("a leak across the embargo in {leaking} (row {row} is in group {group}, and group {held} is held out)")
    }));
    for (part, mask) in PARTS.iter().zip(given) {
        let differing: Vec<_> =
            (0..ours.len()).filter(|row| mask.contains(row) != (ours[*row] == *part)).collect();
        if !differing.is_empty() {
            faults.push(format!(
                "{part} differs from the rule in {} ({})",
                count(differing.len(), "row"),
                some_of(&differing, 5)
            ));
        }
    }
    if faults.is_empty() {
        return Ok(());
    }
    Err(Error::failed(faults.join("; "))
        .old_hint("check that the masks were made with the same `dataset` and constants"))
}
