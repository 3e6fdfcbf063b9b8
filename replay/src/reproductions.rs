//! The projection of replays: who reproduced what, on which hardware.

use ledger_schema::{Body, KeyId, StageName, Time, body::StageReplayed};

use crate::Logged;

/// One signed verdict.
#[derive(Clone, Debug)]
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
    /// The verdict in an event. One that is merely asserted, or is about a chain, reproduces nothing.
    pub fn of(logged: &Logged) -> Option<Self> {
        let (Body::StageReplayed(replayed), event) = (logged.witnessed()?, logged.event()) else {
            return None;
        };
        let (index, stage, signer, time) = (logged.index(), event.stage.clone()?, event.keyid, event.time);
        replayed.fed.is_empty().then(|| Self { index, stage, signer, time, replayed: (**replayed).clone() })
    }
}
