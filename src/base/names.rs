//! Finds the stages that a name means. The name of a sweep means all its points.

use ledger_schema::StageName;

/// Stands between the name of a sweep and the values of a point, as in `train@0-8`.
pub const POINT_MARK: char = '@';

/// Says whether `stage` is named as a point of `sweep`.
pub fn is_point_of(stage: &StageName, sweep: &str) -> bool {
    stage.as_str().strip_prefix(sweep).is_some_and(|rest| rest.starts_with(POINT_MARK))
}

/// Returns the name of a point's sweep. Any other name is returned as it is.
pub fn sweep_of(stage: &StageName) -> &str {
    stage.as_str().split(POINT_MARK).next().unwrap_or_default()
}

/// Returns the positions of the stages that `typed` means: the one of that name, or else the points of that sweep.
pub fn meant_by<'a>(typed: &str, stages: impl IntoIterator<Item = &'a StageName>) -> Vec<usize> {
    let mut points = Vec::new();
    for (position, stage) in stages.into_iter().enumerate() {
        if stage.as_str() == typed {
            return vec![position];
        }
        if is_point_of(stage, typed) {
            points.push(position);
        }
    }
    points
}

/// Returns the names that a user may have meant by `typed`: those of single points only if it is written as one.
pub fn choices<'a>(stages: impl IntoIterator<Item = &'a StageName>, typed: &str) -> Vec<String> {
    let spell = |stage| if typed.contains(POINT_MARK) { StageName::as_str(stage) } else { sweep_of(stage) };
    let mut choices: Vec<String> = stages.into_iter().map(|stage| spell(stage).to_owned()).collect();
    choices.dedup();
    choices
}
