//! Decides which stages a snapshot vouches for, so that `replay --changed-since` may leave them out.
//!
//! Invariant: a stage is left out only if the snapshot pins all that it read and wrote, and nothing that it read
//! from has changed. In doubt, it is replayed.

use std::collections::BTreeSet;

use ledger_schema::{StageName, body::Contract};
use serde_json::Value;
use stagelog_replay::{history::Success, snapshot};

use super::compare::StoredProjection;
use crate::base::error::Result;

/// Keeps the runs that differ from the snapshot, all that read from those, and the runs of which the snapshot
/// pins too little to tell.
pub fn not_vouched_for(
    mut runs: Vec<Success>,
    projections: &[StoredProjection],
    input_digests: &Value,
) -> Result<Vec<Success>> {
    let affected = with_all_readers(differing(&runs, projections, input_digests)?, &runs);
    let stages = match projections.iter().find(|projection| projection.name == "stages") {
        Some(projection) => &projection.value,
        None => &Value::Null,
    };
    runs.retain(|run| affected.contains(&run.name) || !is_pinned(run, stages));
    Ok(runs)
}

/// Returns the runs whose inputs, or whose part of any projection, are not as in the snapshot.
fn differing<'a>(
    runs: &'a [Success],
    projections: &[StoredProjection],
    input_digests: &Value,
) -> Result<Vec<&'a Success>> {
    let mut names = BTreeSet::new();
    let mut differs_as_a_whole = false;
    for projection in projections {
        for difference in projection.differences(runs)? {
            // The first key of every projection is the name of a stage.
            match difference.path.into_iter().next() {
                Some(name) => {
                    names.insert(name);
                }
                None => differs_as_a_whole = true,
            }
        }
    }
    let present_input_digests = snapshot::input_digests(runs);
    let differs = |run: &&Success| {
        let name = run.name.as_str();
        differs_as_a_whole || names.contains(name) || present_input_digests[name] != input_digests[name]
    };
    Ok(runs.iter().filter(differs).collect())
}

/// Returns the names of `writers`, and of all runs that read from them, however indirectly.
fn with_all_readers<'a>(mut writers: Vec<&'a Success>, runs: &'a [Success]) -> BTreeSet<StageName> {
    let mut names: BTreeSet<_> = writers.iter().map(|run| run.name.clone()).collect();
    while let Some(writer) = writers.pop() {
        for run in runs {
            if reads_from(run, writer) && !names.contains(&run.name) {
                names.insert(run.name.clone());
                writers.push(run);
            }
        }
    }
    names
}

/// Says whether `reader` runs in the image that `writer` made, or has an input that overlaps one of its outputs.
fn reads_from(reader: &Success, writer: &Success) -> bool {
    if reader.spec().image.as_deref() == Some(writer.name.as_str()) {
        return true;
    }
    for input in &reader.started.inputs {
        for output in &writer.finished.outputs {
            if input.path.contains(&output.path) || output.path.contains(&input.path) {
                return true;
            }
        }
    }
    false
}

/// Says whether a change of the run would show in the snapshot, of which `stages` is the projection of that name.
fn is_pinned(run: &Success, stages: &Value) -> bool {
    let spec = run.spec();
    // A snapshot has neither a variable's value nor an image's id.
    if !spec.variables.is_empty() || run.started.image.is_some() || spec.outputs.is_empty() {
        return false;
    }
    let mut compared = spec.outputs.iter().filter(|output| output.compare != Contract::Observed);
    compared.all(|output| has_digest(&stages[run.name.as_str()]["outputs"][output.path.as_str()]))
}

pub(super) fn has_digest(output: &Value) -> bool {
    ["sha256", "tree_sha256", "content_sha256"].iter().any(|field| output.get(field).is_some())
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::ImageResolved;
    use serde_json::json;

    use super::{super::compare::tests::projections_of, *};
    use crate::rerun::fixtures::{file, success};

    /// Returns a line of three stages, and one that stands apart.
    fn pipeline() -> Vec<Success> {
        vec![
            success("fetch", 1, &[file("list", "1")], &[file("raw", "1")]),
            success("clean", 2, &[file("raw", "1")], &[file("data", "1")]),
            success("train", 3, &[file("data", "1")], &[file("model", "1")]),
            success("apart", 4, &[], &[file("notes", "1")]),
        ]
    }

    fn names(runs: &[Success], projections: &[StoredProjection], input_digests: &Value) -> Vec<String> {
        let kept = not_vouched_for(runs.to_vec(), projections, input_digests).unwrap();
        kept.iter().map(|run| run.name.to_string()).collect()
    }

    fn replayed_since(then: &[Success], now: &[Success]) -> Vec<String> {
        names(now, &projections_of(then), &snapshot::input_digests(then))
    }

    #[test]
    fn a_snapshot_vouches_for_unchanged_stages() {
        assert!(replayed_since(&pipeline(), &pipeline()).is_empty());
    }

    #[test]
    fn a_changed_output_is_replayed_with_all_that_follows_it() {
        let mut now = pipeline();
        now[1].finished.outputs[0] = file("data", "2");
        assert_eq!(replayed_since(&pipeline(), &now), ["clean", "train"]);
    }

    #[test]
    fn a_changed_input_is_replayed_even_if_the_outputs_are_the_same() {
        let mut now = pipeline();
        now[0].started.inputs[0] = file("list", "2");
        assert_eq!(replayed_since(&pipeline(), &now), ["fetch", "clean", "train"]);
    }

    #[test]
    fn a_new_stage_is_replayed() {
        assert_eq!(replayed_since(&pipeline()[..3], &pipeline()), ["apart"]);
    }

    #[test]
    fn a_snapshot_that_lacks_a_part_vouches_for_nothing() {
        let runs = pipeline();
        let input_digests = snapshot::input_digests(&runs);
        assert_eq!(names(&runs, &projections_of(&runs), &Value::Null).len(), 4);

        let mut without_stages = projections_of(&runs);
        without_stages.retain(|projection| projection.name != "stages");
        assert_eq!(names(&runs, &without_stages, &input_digests).len(), 4);

        let mut garbled = projections_of(&runs);
        garbled.iter_mut().find(|projection| projection.name != "stages").unwrap().value = json!(7);
        assert_eq!(names(&runs, &garbled, &input_digests).len(), 4);
    }

    #[test]
    fn a_stage_reads_from_a_folder_above_it_a_file_below_it_and_its_image() {
        let writer = success("make", 1, &[], &[file("data/raw", "1")]);
        let reader_of = |path| success("use", 2, &[file(path, "1")], &[]);
        assert!(reads_from(&reader_of("data"), &writer));
        assert!(reads_from(&reader_of("data/raw/a.csv"), &writer));

        let mut other = reader_of("data/rawer");
        assert!(!reads_from(&other, &writer));
        other.started.spec.image = Some("make".into());
        assert!(reads_from(&other, &writer));
    }

    #[test]
    fn what_a_snapshot_does_not_show_is_not_pinned() {
        let stages = json!({ "train": { "outputs": { "model": { "sha256": "" }, "log": {} } } });
        let pinned = success("train", 1, &[], &[file("model", "1")]);
        assert!(is_pinned(&pinned, &stages));

        let mut with_variable = pinned.clone();
        with_variable.started.spec.variables.insert("SEED".into(), Some("1".into()));
        assert!(!is_pinned(&with_variable, &stages));

        let mut in_image = pinned;
        let id = format!("sha256:{}", "0".repeat(64)).parse().unwrap();
        in_image.started.image = Some(ImageResolved::builder().reference("python").id(id).build());
        assert!(!is_pinned(&in_image, &stages));

        assert!(!is_pinned(&success("train", 1, &[], &[]), &stages));

        let mut with_log = success("train", 1, &[], &[file("model", "1"), file("log", "1")]);
        assert!(!is_pinned(&with_log, &stages));
        with_log.started.spec.outputs[1].compare = Contract::Observed;
        assert!(is_pinned(&with_log, &stages));
    }
}
