//! The rule that puts each row into a part.

use std::{collections::BTreeSet, fmt};

use ledger_schema::Digest;

use super::Split;
use crate::{
    base::error::{Error, Result},
    formats::tensors::TensorFile,
};

/// Every combination is listed and hashed, so their number is bounded.
const MOST_COMBINATIONS: usize = 1 << 22;

pub type Combinations = BTreeSet<Vec<i64>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Source,
    Unseen,
    Seen,
    Embargoed,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What the rule looks at. It never sees a feature.
pub struct Records {
    /// How many levels each factor has.
    pub levels: Vec<usize>,
    /// The level indices, row by row.
    h: Vec<i64>,
    pub groups: Vec<i64>,
}

impl Records {
    pub fn of(file: &TensorFile, levels: Option<&[usize]>) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct Factor {
            levels: Vec<serde::de::IgnoredAny>,
        }

        let described = file
            .description::<Vec<Factor>>("factors")
            .map(|factors| factors.iter().map(|factor| factor.levels.len()).collect());
        let levels: Vec<_> = levels.map(<[usize]>::to_vec).or(described).ok_or_else(|| {
            Error::bad_input("it does not say how many levels its factors have")
                .old_hint("give them, as in `levels = [3, 4]`")
        })?;
        let combinations = levels.iter().try_fold(1_usize, |product, &count| product.checked_mul(count));
        if levels.is_empty() || !combinations.is_some_and(|count| (1..=MOST_COMBINATIONS).contains(&count)) {
            return Err(Error::bad_input(format!(
                "the levels {levels:?} must make from 1 to {MOST_COMBINATIONS} combinations"
            )));
        }

        let (h, groups) = (file.get("h")?, file.get("groups")?);
        if !matches!((h.shape(), groups.shape()), (&[rows, factors], &[length]) if rows == length && factors == levels.len())
        {
            let (factors, h, groups) = (levels.len(), h.shape(), groups.shape());
            return Err(Error::bad_input(format!(
                "h and groups must have the shapes [rows, {factors}] and [rows], not {h:?} and {groups:?}"
            )));
        }
        let records = Self { h: h.to_integers()?, groups: groups.to_integers()?, levels };
        let fits = |(&index, &count): (&i64, &usize)| usize::try_from(index).is_ok_and(|index| index < count);
        match (0..records.groups.len())
            .find(|&row| !records.combination(row).iter().zip(&records.levels).all(fits))
        {
            Some(row) => Err(Error::bad_input(format!(
                "row {row} of h is {:?}, outside the levels {:?}",
                records.combination(row),
                records.levels
            ))),
            None => Ok(records),
        }
    }

    pub fn combination(&self, row: usize) -> &[i64] {
        &self.h[row * self.levels.len()..][..self.levels.len()]
    }
}

impl Split {
    /// The combinations with the lowest hashes, of all that the levels allow.
    pub(super) fn withheld(&self, levels: &[usize]) -> Combinations {
        let count: usize = levels.iter().product();
        let combination = |mut number: usize| {
            let digit = |&levels: &usize| {
                let digit = number % levels;
                number /= levels;
                digit as i64
            };
            levels.iter().map(digit).collect::<Vec<_>>()
        };
        let mut numbers: Vec<_> = (0..count).collect();
        // Digests order as their lowercase hex does.
        numbers.sort_by_cached_key(|&number| {
            let indices: Vec<_> = combination(number).iter().map(i64::to_string).collect();
            Digest::of(format!("{}:{}:{}", self.combination_seed, self.dataset, indices.join(",")))
        });
        let wanted = self.withhold_at_least.max((self.withhold_fraction * count as f64).ceil() as u64);
        numbers.into_iter().take(wanted as usize).map(combination).collect()
    }

    fn is_seen_group(&self, group: i64) -> bool {
        let digest = Digest::of(format!("{}:{}:{group}", self.group_seed, self.dataset));
        let leading = &digest.as_bytes()[..self.group_digest_bytes as usize];
        let modulus = u128::from(self.seen_modulus.get());
        leading.iter().fold(0, |remainder, &byte| (remainder << 8 | u128::from(byte)) % modulus) == 0
    }

    pub(super) fn assign(&self, records: &Records, withheld: &Combinations) -> Vec<Part> {
        let held_out = |(row, &group): (usize, &i64)| {
            let unseen = withheld.contains(records.combination(row)).then_some(Part::Unseen);
            unseen.or_else(|| self.is_seen_group(group).then_some(Part::Seen))
        };
        let held_out: Vec<_> = records.groups.iter().enumerate().map(held_out).collect();
        let rows = || held_out.iter().zip(&records.groups);
        let held_groups = rows().filter(|(part, _)| part.is_some()).map(|(_, &group)| group).collect();
        let rest = |group| {
            if neighbour(&held_groups, group, self.embargo).is_some() {
                Part::Embargoed
            } else {
                Part::Source
            }
        };
        rows().map(|(part, &group)| part.unwrap_or_else(|| rest(group))).collect()
    }
}

/// One of `groups` that is at most `embargo` away from `group`.
pub fn neighbour(groups: &BTreeSet<i64>, group: i64, embargo: u64) -> Option<i64> {
    groups
        .range(group.saturating_sub_unsigned(embargo)..=group.saturating_add_unsigned(embargo))
        .next()
        .copied()
}
