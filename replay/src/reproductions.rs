//! The projection of replays: who reproduced what, on which hardware.

use ledger_schema::{Body, KeyId, StageName, Time, body::StageReplayed};
use serde::{Deserialize, Serialize};

use crate::Logged;

/// One signed verdict.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reproduction {
    /// The index of its event.
    pub index: u64,
    /// The stage.
    pub stage: StageName,
    /// Who replayed it.
    pub signer: KeyId,
    /// When, by their clock.
    pub time: Time,
    /// Which run, with what result, and where.
    pub replayed: StageReplayed,
}

impl Reproduction {
    /// Returns the verdict in an event, if it has one that counts. One that a user merely asserted does not.
    pub fn of(logged: &Logged) -> Option<Self> {
        let Some(Body::StageReplayed(replayed)) = logged.witnessed() else { return None };
        // A stage that was fed the outputs of other reruns was not given its recorded inputs, so it reproduces nothing.
        if !replayed.fed.is_empty() {
            return None;
        }
        let event = logged.event();
        Some(Self {
            index: logged.index(),
            stage: event.stage.clone()?,
            signer: event.keyid,
            time: event.time,
            replayed: (**replayed).clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::Draft;

    use super::*;
    use crate::testing::{Log, replayed};

    #[test]
    fn only_a_witnessed_verdict_on_the_recorded_inputs_is_a_reproduction() {
        let mut chained = replayed("1");
        chained.fed.push("in".parse().unwrap());
        let asserted =
            Draft::asserted(StageReplayed::KIND, &serde_json::to_string(&replayed("1")).unwrap()).unwrap();
        let mut log = Log::new();
        log.witness("a", replayed("1")).witness("a", chained).push(asserted.about("a".parse().unwrap()));

        let counted: Vec<bool> = (0..4).map(|index| Reproduction::of(&log.logged(index)).is_some()).collect();
        assert_eq!(counted, [false, true, false, false]);
    }
}
