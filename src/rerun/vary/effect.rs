//! Says where two samples differ. An output is divided into spots, so that one value which never repeats does not
//! hide what happens to the others.

use std::collections::BTreeMap;

use ledger_schema::body::{Contract, Difference, DifferenceKind, Output, Verdict};

use super::lab::Sample;
use crate::{
    base::{
        error::{ErrorKind, Result},
        os::signals,
    },
    formats::{diff, diff::FileComparison},
    rerun::trial::PlacedScan,
};

/// A part of what a rerun gives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OutputSpot {
    /// Whether the rerun succeeds.
    Success,
    /// A JSON value in a member of the output with this position. An empty pointer stands for the whole member, and
    /// with an empty member too, for the whole output.
    Part { output: usize, member: String, pointer: String },
}

impl OutputSpot {
    pub fn whole(output: usize) -> Self {
        Self::Part { output, member: String::new(), pointer: String::new() }
    }

    /// Returns the smallest spot in which a difference of this sort would show again.
    fn of(output: usize, difference: &Difference) -> Self {
        // A file with a random name is a new member each time.
        if matches!(difference.kind, DifferenceKind::Added | DifferenceKind::Removed) {
            return Self::whole(output);
        }
        let is_value = matches!(difference.kind, DifferenceKind::Value | DifferenceKind::Order);
        let pointer = if is_value { pattern_in(&difference.place) } else { String::new() };
        Self::Part { output, member: difference.member.clone(), pointer }
    }

    pub fn output(&self) -> Option<usize> {
        match self {
            Self::Success => None,
            Self::Part { output, .. } => Some(*output),
        }
    }

    /// Returns this spot, and those that it lies in.
    fn with_outer_spots(&self) -> Vec<Self> {
        let Self::Part { output, member, .. } = self else { return vec![Self::Success] };
        let whole_member = Self::Part { output: *output, member: member.clone(), pointer: String::new() };
        vec![self.clone(), whole_member, Self::whole(*output)]
    }
}

/// Returns the JSON pointer in a place such as `line 3 /log/7/loss`. It is empty if the place has none.
pub fn pointer_in(place: &str) -> &str {
    let without_line = match place.strip_prefix("line ") {
        Some(rest) => rest.split_once(' ').map_or("", |(_, pointer)| pointer),
        None => place,
    };
    if without_line.starts_with('/') { without_line } else { "" }
}

/// Like [`pointer_in`], but with `*` for each index.
pub fn pattern_in(place: &str) -> String {
    let steps = pointer_in(place).split('/').map(|step| if step.parse::<u64>().is_ok() { "*" } else { step });
    steps.collect::<Vec<_>>().join("/")
}

/// How one spot differs.
#[derive(Clone)]
pub struct SpotChange {
    /// The strongest verdict that the change leaves, whatever the contract.
    pub verdict: Verdict,
    /// The gravest difference in the spot, if the outputs could be compared.
    pub difference: Option<Difference>,
}

/// All the spots in which samples differ in a way that matters.
#[derive(Clone, Default)]
pub struct Effect {
    changes: BTreeMap<OutputSpot, SpotChange>,
    /// The message of the rerun that failed, if [`OutputSpot::Success`] is among the changes.
    failure: String,
}

impl Effect {
    /// Compares two samples under the contracts of `outputs`.
    pub fn between(outputs: &[Output], a: &Sample, b: &Sample) -> Result<Self> {
        let mut effect = Self::default();
        match (&a.outputs, &b.outputs) {
            (Ok(a), Ok(b)) => {
                for (position, declared) in outputs.iter().enumerate() {
                    effect.add_output(position, declared, &a[position], &b[position])?;
                }
            }
            (Err(_), Err(_)) => {}
            (Err(failure), Ok(_)) | (Ok(_), Err(failure)) => {
                effect.add(OutputSpot::Success, SpotChange { verdict: Verdict::Diverged, difference: None });
                effect.failure = failure.to_string();
            }
        }
        Ok(effect)
    }

    fn add_output(
        &mut self,
        position: usize,
        declared: &Output,
        a: &PlacedScan,
        b: &PlacedScan,
    ) -> Result<()> {
        if declared.compare == Contract::Observed || a.scan.artifact.is_same_as(&b.scan.artifact) {
            return Ok(());
        }
        let Some(comparison) = compare(declared, a, b)? else {
            self.add(
                OutputSpot::whole(position),
                SpotChange { verdict: Verdict::Diverged, difference: None },
            );
            return Ok(());
        };
        // A change of packaging is no news to a user who compares by content.
        let harmless =
            if declared.compare.looks_inside() { Verdict::SameContent } else { Verdict::Identical };
        for difference in comparison.differences {
            // If the list is cut short, then nobody knows which spots are as they were.
            let spot = match comparison.unlisted {
                0 => OutputSpot::of(position, &difference),
                _ => OutputSpot::whole(position),
            };
            if difference.verdict > harmless {
                self.add(spot, SpotChange { verdict: difference.verdict, difference: Some(difference) });
            }
        }
        Ok(())
    }

    fn add(&mut self, spot: OutputSpot, change: SpotChange) {
        if self.changes.get(&spot).is_none_or(|known| known.verdict < change.verdict) {
            self.changes.insert(spot, change);
        }
    }

    /// Adds the changes of another effect.
    pub fn extend(&mut self, other: &Self) {
        for (spot, change) in &other.changes {
            self.add(spot.clone(), change.clone());
        }
        if self.failure.is_empty() {
            self.failure.clone_from(&other.failure);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn changes(&self) -> impl Iterator<Item = (&OutputSpot, &SpotChange)> {
        self.changes.iter()
    }

    /// Says whether a change in `spot` that leaves `verdict` could be a part of this effect.
    pub fn covers(&self, spot: &OutputSpot, verdict: Verdict) -> bool {
        // Any change in an output may bring a change of its packaging along, such as a checksum.
        if verdict == Verdict::SameContent {
            return self.changes.keys().any(|known| known.output() == spot.output());
        }
        let mut outer_changes =
            spot.with_outer_spots().into_iter().filter_map(|outer| self.changes.get(&outer));
        outer_changes.any(|known| known.verdict >= verdict)
    }

    /// Returns the changes for which `keep` holds.
    pub fn filtered(&self, keep: impl Fn(&OutputSpot, &SpotChange) -> bool) -> Self {
        let mut kept = self.clone();
        kept.changes.retain(|spot, change| keep(spot, change));
        kept
    }

    /// Returns the changes that `other` does not cover.
    pub fn beyond(&self, other: &Self) -> Self {
        self.filtered(|spot, change| !other.covers(spot, change.verdict))
    }

    /// Returns the changes that `other` covers.
    pub fn within(&self, other: &Self) -> Self {
        self.filtered(|spot, change| other.covers(spot, change.verdict))
    }

    /// Returns the weakest verdict that the changes get under the contracts of `outputs`.
    pub fn verdict(&self, outputs: &[Output]) -> Verdict {
        let verdicts = self.changes().map(|(spot, change)| verdict_under(outputs, spot, change));
        verdicts.max().unwrap_or(Verdict::Identical)
    }

    /// Returns the first of the changes that weigh most.
    pub fn gravest(&self, outputs: &[Output]) -> Option<(&OutputSpot, &SpotChange)> {
        // Of equal changes the last one is chosen, which is why they are reversed.
        let reversed = self.changes.iter().rev();
        reversed.max_by_key(|(spot, change)| (verdict_under(outputs, spot, change), change.verdict))
    }

    /// Describes the gravest change, as in "model.pt changes".
    pub fn words(&self, outputs: &[Output]) -> String {
        match self.gravest(outputs).and_then(|(spot, _)| spot.output()) {
            None => format!("a rerun fails: {}", self.failure),
            Some(position) if self.verdict(outputs).passes() => {
                format!("{} changes within its contract", outputs[position].path)
            }
            Some(position) => format!("{} changes", outputs[position].path),
        }
    }
}

fn verdict_under(outputs: &[Output], spot: &OutputSpot, change: &SpotChange) -> Verdict {
    match spot.output() {
        Some(position) if outputs[position].compare.accepts(change.verdict) => change.verdict,
        _ => Verdict::Diverged,
    }
}

/// Looks inside two versions of an output. Returns `None` if they differ in a way that no contract forgives.
pub fn compare(declared: &Output, a: &PlacedScan, b: &PlacedScan) -> Result<Option<FileComparison>> {
    let left = &a.scan.artifact;
    let right = &b.scan.artifact;
    if left.r#type != right.r#type || left.executable != right.executable {
        return Ok(None);
    }
    // An output with no content digest may be under a contract that is only being tried, and no record binds that.
    let terms = if left.content.is_some() { diff::Terms::recorded(declared, left) } else { declared.into() };
    match diff::compare(&a.side(), &b.side(), declared.path.as_str(), terms) {
        Ok(comparison) => Ok(Some(comparison)),
        // Whichever format was found malformed, the two outputs differ and nothing more is known.
        Err(error) if error.kind() == ErrorKind::BadInput => {
            signals::check()?;
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict::{Diverged, SameContent, WithinTolerance};

    use super::*;

    fn spot(output: usize, member: &str, pointer: &str) -> OutputSpot {
        OutputSpot::Part { output, member: member.into(), pointer: pointer.into() }
    }

    fn effect(spot: OutputSpot, verdict: Verdict) -> Effect {
        let mut effect = Effect::default();
        effect.add(spot, SpotChange { verdict, difference: None });
        effect
    }

    #[test]
    fn a_value_hides_only_itself_and_the_packaging_of_its_output() {
        let noise = effect(spot(0, "a.json", "/loss"), Diverged);
        assert!(noise.covers(&spot(0, "a.json", "/loss"), Diverged));
        assert!(!noise.covers(&spot(0, "a.json", "/runtime"), Diverged));
        assert!(!noise.covers(&spot(0, "b.json", "/loss"), Diverged));
        assert!(noise.covers(&spot(0, "b.gz", ""), SameContent));
        assert!(!noise.covers(&spot(1, "", ""), SameContent));
    }

    #[test]
    fn a_whole_output_hides_its_parts_but_no_graver_change() {
        let noise = effect(OutputSpot::whole(0), WithinTolerance);
        assert!(noise.covers(&spot(0, "a.json", "/loss"), WithinTolerance));
        assert!(!noise.covers(&spot(0, "a.json", "/loss"), Diverged));
        assert!(!noise.covers(&OutputSpot::Success, Diverged));
    }

    #[test]
    fn a_pattern_has_no_line_and_no_index() {
        assert_eq!(pattern_in("line 3 /log/7/loss"), "/log/*/loss");
        assert_eq!(pattern_in("/at"), "/at");
        assert_eq!([pattern_in("line 3"), pattern_in("state/step")], ["", ""]);
    }
}
