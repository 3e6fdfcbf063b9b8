//! Events about the ledger itself.

use crate::{LedgerId, PublicKey};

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
