//! The rule that puts each row into a part.

use std::{collections::BTreeSet, fmt};

use ledger_schema::Digest;

use super::{Split, records::SplitRecords};

/// A set of combinations. Each has one level index for each factor.
pub type Combinations = BTreeSet<Vec<i64>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SplitPart {
    /// The row is not held out, and lies far enough from every row that is.
    Source,
    /// The row is held out because its combination is withheld.
    Unseen,
    /// The row is held out because of its group.
    Seen,
    /// The row is not held out, but lies too near to a group with a row that is.
    Embargoed,
}

impl SplitPart {
    pub fn name(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Unseen => "unseen",
            Self::Seen => "seen",
            Self::Embargoed => "embargoed",
        }
    }
}

impl fmt::Display for SplitPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Split {
    /// Returns the combinations with the lowest hashes, of all that the levels allow.
    pub(super) fn withheld(&self, levels: &[usize]) -> Combinations {
        let count: usize = levels.iter().product();
        let mut numbers: Vec<usize> = (0..count).collect();
        // Digests order as their lowercase hex does.
        numbers.sort_by_cached_key(|&number| self.combination_digest(&nth_combination(number, levels)));

        let by_fraction = (self.withhold_fraction * count as f64).ceil() as u64;
        numbers.truncate(self.withhold_at_least.max(by_fraction) as usize);
        numbers.into_iter().map(|number| nth_combination(number, levels)).collect()
    }

    /// Returns the part of each row.
    pub(super) fn assign(&self, records: &SplitRecords, withheld: &Combinations) -> Vec<SplitPart> {
        let mut parts = Vec::with_capacity(records.groups.len());
        let mut held_groups = BTreeSet::new();
        for (row, &group) in records.groups.iter().enumerate() {
            let part = if withheld.contains(records.combination(row)) {
                SplitPart::Unseen
            } else if self.is_seen_group(group) {
                SplitPart::Seen
            } else {
                SplitPart::Source
            };
            if part != SplitPart::Source {
                held_groups.insert(group);
            }
            parts.push(part);
        }

        // The embargo can be applied only once all groups with a held-out row are known.
        for (part, &group) in parts.iter_mut().zip(&records.groups) {
            if *part == SplitPart::Source && neighbour(&held_groups, group, self.embargo).is_some() {
                *part = SplitPart::Embargoed;
            }
        }
        parts
    }

    fn combination_digest(&self, combination: &[i64]) -> Digest {
        let indices: Vec<String> = combination.iter().map(i64::to_string).collect();
        Digest::of(format!("{}:{}:{}", self.combination_seed, self.dataset, indices.join(",")))
    }

    /// A group is seen if the start of its digest, as a big-endian number, is a multiple of `seen_modulus`.
    fn is_seen_group(&self, group: i64) -> bool {
        let digest = Digest::of(format!("{}:{}:{group}", self.group_seed, self.dataset));
        let modulus = u128::from(self.seen_modulus.get());
        // The number may have 256 bits, so its remainder is taken byte by byte.
        let mut remainder = 0;
        for &byte in &digest.as_bytes()[..self.group_digest_bytes as usize] {
            remainder = (remainder << 8 | u128::from(byte)) % modulus;
        }
        remainder == 0
    }
}

/// Returns the combination with this number. The first factor changes fastest.
fn nth_combination(mut number: usize, levels: &[usize]) -> Vec<i64> {
    let mut combination = Vec::with_capacity(levels.len());
    for &count in levels {
        combination.push((number % count) as i64);
        number /= count;
    }
    combination
}

/// Returns the lowest of `groups` that is at most `embargo` away from `group`.
pub fn neighbour(groups: &BTreeSet<i64>, group: i64, embargo: u64) -> Option<i64> {
    let lowest = group.saturating_sub_unsigned(embargo);
    let highest = group.saturating_add_unsigned(embargo);
    groups.range(lowest..=highest).next().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_greater_of_the_minimum_and_the_fraction_is_withheld() {
        let split: Split = toml::from_str("data = 'd'\ndataset = 'name'").unwrap();
        assert_eq!(split.withheld(&[3]).len(), 3);
        assert_eq!(split.withheld(&[2, 3]).len(), 4);
        assert_eq!(split.withheld(&[7, 3]).len(), 5);
    }

    #[test]
    fn the_embargo_includes_its_ends_and_does_not_overflow() {
        let held = BTreeSet::from([5]);
        assert_eq!([3, 4, 6, 7].map(|group| neighbour(&held, group, 1)), [None, Some(5), Some(5), None]);
        assert_eq!(neighbour(&held, i64::MIN, u64::MAX), Some(5));
    }
}
