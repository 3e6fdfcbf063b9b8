//! Events about the ledger itself.

use crate::{Digest, LedgerId, PublicKey};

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
