//! Which stages have changed since a snapshot.

use std::collections::BTreeSet;

use ledger_schema::body::Contract;
use serde_json::Value;
use stagelog_replay::{history::Success, snapshot};

use crate::base::error::{Error, Result};

/// A projection, as a snapshot has it.
pub struct Stored {
    pub name: String,
    pub version: u32,
    pub value: Value,
}

impl Stored {
    /// Where the projection of `runs` differs from it.
    pub fn differences(&self, runs: &[Success]) -> Result<Vec<snapshot::Difference>> {
        let Self { name, version, value } = self;
        let unknown = || {
            Error::unavailable(format!("this build has no projection {name:?} of version {version}"))
                .old_hint("upgrade stagelog")
        };
        Ok(snapshot::diff(value, &snapshot::project(name, *version, runs).ok_or_else(unknown)?))
    }
}

/// Keeps the runs that differ from the snapshot, those of which it pins no digest and so cannot tell, and all that
/// read from one that differs.
pub fn changed(runs: Vec<Success>, stored: &[Stored], inputs: &Value) -> Result<Vec<Success>> {
    let (present, mut differing) = (snapshot::input_digests(&runs), BTreeSet::new());
    let names = runs.iter().map(|run| run.name.as_str());
    differing.extend(names.filter(|&name| present[name] != inputs[name]).map(|name| Some(name.to_owned())));
    for projection in stored {
        differing.extend(
            projection.differences(&runs)?.into_iter().map(|difference| difference.path.into_iter().next()),
        );
    }
    // A difference with no path is one of the whole projection.
    let differs =
        |run: &&Success| differing.contains(&None) || differing.contains(&Some(run.name.to_string()));
    let mut reached: Vec<_> = runs.iter().filter(differs).collect();
    let mut names: BTreeSet<_> = reached.iter().map(|run| run.name.clone()).collect();
    while let Some(writer) = reached.pop() {
        let reads = |run: &&Success| {
            let mut pairs = run
                .started
                .inputs
                .iter()
                .flat_map(|input| writer.finished.outputs.iter().map(move |output| (input, output)));
            run.spec().image.as_deref() == Some(writer.name.as_str())
                || pairs.any(|(input, output)| {
                    input.path.contains(&output.path) || output.path.contains(&input.path)
                })
        };
        reached.extend(runs.iter().filter(reads).filter(|run| names.insert(run.name.clone())));
    }

    let stages = stored
        .iter()
        .find(|projection| projection.name == "stages")
        .map_or(&Value::Null, |stages| &stages.value);
    let is_pinned = |run: &Success| {
        let mut compared = run.spec().outputs.iter().filter(|output| output.compare != Contract::Observed);
        // A snapshot has neither a variable's value nor an image's id.
        (run.spec().variables.is_empty() && run.started.image.is_none())
            && !run.spec().outputs.is_empty()
            && compared.all(|output| {
                let shown = &stages[run.name.as_str()]["outputs"][output.path.as_str()];
                ["sha256", "tree_sha256", "content_sha256"].iter().any(|field| shown.get(field).is_some())
            })
    };
    Ok(runs.into_iter().filter(|run| names.contains(&run.name) || !is_pinned(run)).collect())
}
