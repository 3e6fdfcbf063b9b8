//! A training run, frozen on one host and received on another.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Environment, Evidence};
use crate::{Digest, KeyId, LedgerId, StagePath, text::is_default};

record! {
    /// Code, settings and the digests of data were frozen. This event's entry is the manifest's signature.
    HandoffFrozen {
        /// The folder that holds the manifest and the code.
        pub path: StagePath,
        /// The SHA-256 of `manifest.json`.
        pub manifest: Digest,
        /// The SHA-256 of `code.tar.gz`.
        pub code_archive: Digest,
        /// How many files that holds.
        pub code_files: u64,
        /// How many files must travel beside it.
        pub payload_files: u64,
        /// Their total length.
        pub payload_bytes: u64,
        /// How many files the far side must make again.
        pub rebuild_maps: u64,
        /// What chose all those files. On the far side, another file that matches is extra.
        pub patterns: Vec<String>,
        /// Patterns for what is not.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub exclude: Vec<String>,
    }
}

record! {
    /// The files on this host were held against a manifest whose signature is trusted.
    HandoffReceived {
        /// The SHA-256 of the manifest, as its `handoff.frozen` has it.
        pub manifest: Digest,
        /// The ledger of that event.
        pub sender_ledger: LedgerId,
        /// The key that signed it.
        pub sender_key: KeyId,
        /// The folder that holds the code and the data.
        pub into: StagePath,
        /// Nothing is missing or changed, nothing is extra unless that was allowed, and no rebuild failed.
        pub passed: bool,
        /// Files that the manifest lists, and that are not here.
        pub missing: Vec<String>,
        /// Files that it does not list, and that would be taken for part of it.
        pub extra: Vec<String>,
        /// Files that are here with other bytes.
        pub changed: Vec<String>,
        /// What became of the rebuild command, if there is one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rebuild: Option<Rebuild>,
        /// What that command printed and used.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub evidence: Option<Evidence>,
        /// The receiving host.
        pub environment: Environment,
    }
}

/// What became of a rebuild command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Rebuild {
    /// It succeeded.
    Ran,
    /// It did not.
    Failed,
    /// Someone else signed it, and the user did not allow it.
    NotAllowed,
    /// Something was missing, extra or changed before it.
    Blocked,
}
