//! Reads the part of a data file that the rule of a split looks at.

use serde::{Deserialize, de::IgnoredAny};

use super::SplitError;
use crate::{base::error::Result, formats::tensors::TensorFile};

/// Every combination is listed and hashed, so their number is bounded.
pub const MOST_COMBINATIONS: usize = 1 << 22;

/// The levels and the group of each row. The rule sees only these, and never a feature.
pub struct SplitRecords {
    /// How many levels each factor has.
    pub levels: Vec<usize>,
    /// The level indices, row by row.
    h: Vec<i64>,
    pub groups: Vec<i64>,
}

/// A factor in the metadata that a feature stage writes. Only the number of its levels matters here.
#[derive(Deserialize)]
struct DescribedFactor {
    levels: Vec<IgnoredAny>,
}

impl SplitRecords {
    /// Reads the tensors `h` and `groups`. `given_levels` takes the place of what the file says of its factors.
    pub fn of(file: &TensorFile, given_levels: Option<&[usize]>) -> Result<Self> {
        let levels = match given_levels {
            Some(levels) => levels.to_vec(),
            None => described_levels(file)?,
        };
        if !can_list_combinations(&levels) {
            return Err(SplitError::CombinationCount { levels }.into());
        }

        let h = file.get("h")?;
        let groups = file.get("groups")?;
        let shapes_fit = match groups.shape() {
            &[rows] => h.shape() == [rows, levels.len()],
            _ => false,
        };
        if !shapes_fit {
            return Err(SplitError::WrongShapes {
                factors: levels.len(),
                h: h.shape().to_vec(),
                groups: groups.shape().to_vec(),
            }
            .into());
        }

        let records = Self { h: h.to_integers()?, groups: groups.to_integers()?, levels };
        records.check_within_levels()?;
        Ok(records)
    }

    /// Returns the level index of each factor in one row.
    pub fn combination(&self, row: usize) -> &[i64] {
        let factors = self.levels.len();
        &self.h[row * factors..(row + 1) * factors]
    }

    fn check_within_levels(&self) -> Result<(), SplitError> {
        for row in 0..self.groups.len() {
            let combination = self.combination(row);
            for (&index, &count) in combination.iter().zip(&self.levels) {
                if !(0..count as i64).contains(&index) {
                    return Err(SplitError::OutsideLevels {
                        row,
                        combination: combination.to_vec(),
                        levels: self.levels.clone(),
                    });
                }
            }
        }
        Ok(())
    }
}

fn described_levels(file: &TensorFile) -> Result<Vec<usize>, SplitError> {
    let factors: Vec<DescribedFactor> = file.description("factors").ok_or(SplitError::LevelsUnknown)?;
    Ok(factors.iter().map(|factor| factor.levels.len()).collect())
}

fn can_list_combinations(levels: &[usize]) -> bool {
    let combinations = levels.iter().fold(1_usize, |product, &count| product.saturating_mul(count));
    !levels.is_empty() && (1..=MOST_COMBINATIONS).contains(&combinations)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::tensors::Tensor;

    fn refusal(h: [i64; 2], levels: Option<&[usize]>) -> Option<String> {
        let mut file = TensorFile::default();
        file.insert("h", Tensor::integers(&[1, 2], h));
        file.insert("groups", Tensor::integers(&[1], [0]));
        SplitRecords::of(&file, levels).err().map(|error| error.to_string())
    }

    #[test]
    fn every_index_must_be_a_level_of_its_factor() {
        assert_eq!(refusal([1, 2], Some(&[2, 3])), None);
        assert_eq!(
            refusal([2, 2], Some(&[2, 3])).unwrap(),
            "row 0 of h is [2, 2], outside the levels [2, 3]"
        );
        assert!(refusal([-1, 0], Some(&[2, 3])).is_some());
    }

    #[test]
    fn the_levels_must_be_known_few_and_one_for_each_column() {
        assert!(refusal([0, 0], None).unwrap().contains("does not say"));
        assert!(refusal([0, 0], Some(&[usize::MAX, 2])).unwrap().contains("combinations"));
        assert!(refusal([0, 0], Some(&[0, 2])).unwrap().contains("combinations"));
        assert!(refusal([0, 0], Some(&[2])).unwrap().contains("shapes"));
    }
}
