//! Takes a run and all reuses of it for one piece of work, which has one signer and one list of replays.

use std::collections::HashMap;

use ledger_schema::LedgerId;
use stagelog_replay::{history::Success, lineage::Lineage, reproductions::Reproduction, reuse};

pub struct WorkIndex<'a> {
    /// The run that did the work of each success, by the index of that success.
    originals: HashMap<u64, &'a Success>,
    /// The replays of each piece of work, by the index of the run that did it.
    replays: HashMap<u64, Vec<&'a Reproduction>>,
}

impl<'a> WorkIndex<'a> {
    pub fn new(lineage: &'a Lineage, replays: &'a [Reproduction], ledger: LedgerId) -> Self {
        let mut index = Self { originals: HashMap::new(), replays: HashMap::new() };
        // The rules see to it that a run comes before its reuses.
        let mut by_name = HashMap::new();
        for step in lineage.steps() {
            let origin = reuse::origin(&step.run);
            let original = *by_name.entry((origin.run, origin.stage)).or_insert(&step.run);
            index.originals.insert(step.run.index, original);
        }
        for replay in replays.iter().filter(|replay| replay.replayed.of.ledger == ledger) {
            if let Some(original) = index.originals.get(&replay.replayed.of.index) {
                index.replays.entry(original.index).or_default().push(replay);
            }
        }
        index
    }

    /// Returns the run that did the work of `run`, which must be one of the lineage.
    pub fn original(&self, run: &Success) -> &'a Success {
        self.originals[&run.index]
    }

    pub fn replays(&self, run: &Success) -> &[&'a Reproduction] {
        self.replays.get(&self.original(run).index).map_or(&[], Vec::as_slice)
    }
}
