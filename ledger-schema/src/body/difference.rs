//! Where two files differ, and by how much.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Verdict;
use crate::text::is_default;

record! {
    /// One thing that differs between two files or folders.
    Difference {
        /// The member that it is in. `!` leads into an archive inside. Absent for the file itself.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub member: String,
        /// A tensor's name, a JSON pointer, a column, a line, an offset or a field of the packaging.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub place: String,
        /// What sort of thing differs.
        pub kind: DifferenceKind,
        /// The strongest verdict that it leaves.
        pub verdict: Verdict,
        /// All of it, for people.
        pub summary: String,
        /// The first values that differ, as text. Long ones are cut.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub values: Option<[String; 2]>,
        /// The index of those values, in a tensor.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub index: Option<Vec<u64>>,
        /// How far apart the numbers are.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub distance: Option<Distance>,
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for place in [&self.member, &self.place] {
            if !place.is_empty() {
                write!(f, "{place}: ")?;
            }
        }
        f.write_str(&self.summary)
    }
}

/// What sort of thing differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DifferenceKind {
    /// Elements of a tensor.
    Tensor,
    /// A value in JSON, in a checkpoint or in a graph.
    Value,
    /// Cells of a table.
    Column,
    /// Lines of text.
    Line,
    /// Only how lines end.
    LineEndings,
    /// Only the order of lines, rows or columns.
    Order,
    /// Bytes of no known format.
    Bytes,
    /// Only the second has it.
    Added,
    /// Only the first has it.
    Removed,
    /// A type, a shape, a link's target or the executable bit.
    Type,
    /// What is no content: times, owners, order of members, layout, and volatile values.
    Packaging,
    /// A kind from a later release.
    #[serde(other)]
    Other,
}

record! {
    /// How far apart two sets of numbers are.
    #[derive(Copy, Default)]
    Distance {
        /// How many pairs differ.
        pub differing: u64,
        /// How many there are.
        pub total: u64,
        /// Those of the differing that have no distance, such as a NaN and a number.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub incomparable: u64,
        /// The largest `|a - b|`.
        pub max_absolute: f64,
        /// The largest `|a - b| / max(|a|, |b|)`.
        pub max_relative: f64,
        /// The most steps from one float to the other, in their own type. Absent for integers.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_ulp: Option<f64>,
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.incomparable == self.differing {
            return f.write_str("no tolerance covers that");
        }
        write!(f, "at most {:.2e} absolute, {:.2e} relative", self.max_absolute, self.max_relative)?;
        if let Some(ulp) = self.max_ulp {
            write!(f, ", {ulp} ULP")?;
        }
        if self.incomparable > 0 {
            write!(f, ", and {} that no tolerance covers", self.incomparable)?;
        }
        Ok(())
    }
}
