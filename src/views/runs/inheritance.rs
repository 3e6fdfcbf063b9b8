//! Works out which parameters each run has from the runs that it read from.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use stagelog_replay::lineage::Step;

use crate::{
    audit::ancestry::{ParentSearch, RunArchive},
    base::error::Result,
    store::sorted::{ScratchFolder, SortedMap},
};

/// The parameters of a step and of all that it read from.
#[derive(Default, Serialize, Deserialize)]
struct InheritedParameters {
    agreed: BTreeMap<String, Value>,
    /// The keys of which those steps have different values.
    disputed: BTreeSet<String>,
}

impl InheritedParameters {
    fn merge(&mut self, other: Self) {
        self.disputed.extend(other.disputed);
        for (key, value) in other.agreed {
            if self.agreed.get(&key).is_some_and(|known| *known != value) {
                self.disputed.insert(key.clone());
            }
            self.agreed.insert(key, value);
        }
        self.agreed.retain(|key, _| !self.disputed.contains(key));
    }
}

/// A fold over the steps of an archive, in their order.
pub struct ParameterInheritance<'a> {
    archive: &'a RunArchive,
    /// This is started by the first step with parameters. Until then, there is nothing to inherit.
    search: Option<ParentSearch<'a>>,
    /// What each step passes on, by its index. A step that has nothing is left out.
    of_steps: SortedMap,
    _scratch: ScratchFolder,
}

impl<'a> ParameterInheritance<'a> {
    pub fn in_runs(archive: &'a RunArchive) -> Self {
        let scratch = ScratchFolder::with_random_name();
        Self { archive, search: None, of_steps: SortedMap::empty(scratch.path()), _scratch: scratch }
    }

    /// Takes the next step with its `own` parameters. Returns the other parameters of the steps that it read from, as
    /// far as those agree.
    pub fn upstream_of_next(
        &mut self,
        step: &Step,
        own: &BTreeMap<String, Value>,
    ) -> Result<BTreeMap<String, Value>> {
        let mut parameters = InheritedParameters::default();
        if let Some(search) = &mut self.search {
            for parent in search.of_step(&step.run, step.began)?.writers {
                parameters.merge(self.of_steps.read_json(&parent.to_be_bytes())?.unwrap_or_default());
            }
        } else if !own.is_empty() {
            self.search = Some(self.archive.parent_search()?);
        }
        parameters.agreed.retain(|key, _| !own.contains_key(key));
        parameters.disputed.retain(|key| !own.contains_key(key));
        let upstream = parameters.agreed.clone();

        parameters.agreed.extend(own.clone());
        if !parameters.agreed.is_empty() || !parameters.disputed.is_empty() {
            self.of_steps.write_json(step.run.index.to_be_bytes().into(), &parameters);
            self.of_steps.commit_and_spill_if_full()?;
        }
        Ok(upstream)
    }
}
