//! Events about the ledger itself.

use crate::{Digest, KeyId, LedgerId, ObjectRef, PublicKey, RunId};

record! {
    /// Event 0 of every ledger, signed by the key that it names.
    LedgerCreated {
        /// The random id that every event of the ledger repeats.
        pub id: LedgerId,
        /// The first line of the ledger's checkpoints.
        pub origin: String,
        /// The founder's key, from which all trust in the ledger follows.
        pub founder: PublicKey,
    }
}

record! {
    /// Objects are about to be dropped from the store. A later event may bring one back.
    ObjectsCollected {
        /// Their digests. One collection may take several events.
        pub objects: Vec<Digest>,
        /// Their total length.
        pub bytes: u64,
        /// The rule kept this many successes of each stage.
        pub keep_runs: u32,
        /// It also kept all that events this recent refer to.
        pub keep_within_ms: u64,
    }
}

record! {
    /// `gc` keeps all that the events of a run refer to, however old it is.
    RunPinned {
        /// The run.
        pub run: RunId,
    }
}

record! {
    /// A pinned run is subject to `gc` again.
    RunUnpinned {
        /// The run.
        pub run: RunId,
    }
}

record! {
    /// An admin keeps what the ledger refused of a spool. It is evidence alone: its events are not in the log, and
    /// satisfy no rule.
    SpoolAdopted {
        /// Its lines, as they were signed.
        pub entries: ObjectRef,
        /// How many there are.
        pub events: u64,
        /// The keys that they name. Whether those signed them is for the reader to check.
        pub signers: Vec<KeyId>,
        /// Why the ledger refused them.
        pub refusal: String,
        /// The files that the spool held.
        pub objects: Vec<ObjectRef>,
    }
}
