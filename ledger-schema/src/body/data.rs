//! Events of the stages that prepare data.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, StagePath, text::is_default};

record! {
    /// A data set was taken into the project.
    SourceAcquired {
        /// Where it now is.
        pub path: String,
        /// The SHA-256 of the file, or of a folder's manifest.
        pub sha256: Digest,
        /// The length of the file, or the total of a folder's files.
        pub size: u64,
        /// Whether that digest was declared beforehand, and checked.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub pinned: bool,
        /// Who made it.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub credit: Credit,
        /// The files of an archive or folder, by name.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub members: Vec<Member>,
        /// Where it was downloaded from, if it was.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<String>,
        /// `path` is a link to a data set that was on the host already.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub linked: bool,
        /// Whether it could have shaped the protocol. This is derived from the log, and `verify` derives it again.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub phase: Option<Phase>,
        /// For `locked_confirmation`, the index of the `protocol.locked` that came first.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lock: Option<u64>,
    }
}

/// When a source was first seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// It may have been looked at before any lock.
    OpenedDevelopment,
    /// A host that had seen the lock downloaded it, and the ledger had not met its bytes before.
    LockedConfirmation,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::OpenedDevelopment => "opened_development",
            Self::LockedConfirmation => "locked_confirmation",
        })
    }
}

record! {
    /// The files that say how a study will go were committed to. The event's stage names the lock.
    ProtocolLocked {
        /// The SHA-256 of each.
        pub files: BTreeMap<StagePath, Digest>,
    }
}

record! {
    /// Who made a data set, and on what terms.
    #[derive(Default)]
    Credit {
        /// Its digital object identifier.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub doi: Option<String>,
        /// Its authors.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub authors: Vec<String>,
        /// Its licence, best as an SPDX identifier.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub license: Option<String>,
    }
}

record! {
    /// The stage found that a protocol is no longer as it was locked.
    ProtocolChanged {
        /// The index of its `protocol.locked`.
        pub lock: u64,
        /// How, for people.
        pub changes: Vec<String>,
    }
}

record! {
    /// A whole download missed its pin or was unreadable, and was thrown away.
    SourceRejected {
        /// Where it came from.
        pub url: String,
        /// Its SHA-256.
        pub sha256: Digest,
    }
}

record! {
    /// A file in an archive or folder.
    Member {
        /// Its path there.
        pub name: String,
        /// Its length.
        pub size: u64,
        /// Its length in the archive. Absent for a folder.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub compressed_size: Option<u64>,
    }
}

record! {
    /// Tensors were computed from a source.
    FeaturesComputed {
        /// The file that holds them.
        pub path: String,
        /// The number of rows.
        pub records: u64,
        /// The names of the columns of `x`.
        pub features: Vec<String>,
        /// The tensors, by name.
        pub tensors: BTreeMap<String, TensorDigest>,
        /// The episodes of a recording that gave no record.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub excluded: Vec<ExcludedEpisode>,
    }
}

record! {
    /// An episode that gave no record.
    ExcludedEpisode {
        /// Its number, from 0.
        pub episode: u64,
        /// Its first row, counted from 0 after the header.
        pub start_row: u64,
        /// The row after its last.
        pub end_row: u64,
        /// Its last time minus its first.
        pub duration_seconds: f64,
        /// Such as `duration_less_than_75`.
        pub reason: String,
    }
}

record! {
    /// Identifies a tensor, whatever file it is in.
    TensorDigest {
        /// The element type, as safetensors spells it.
        pub dtype: String,
        /// The length of each axis.
        pub shape: Vec<u64>,
        /// The SHA-256 of its row-major, little-endian bytes.
        pub sha256: Digest,
    }
}

record! {
    /// Rows were divided into those to learn from and those held out.
    SplitComputed {
        /// The name that salts the split's hashes.
        pub dataset: String,
        /// Rows to learn from.
        pub source_records: u64,
        /// Held-out rows whose combination of levels is withheld.
        pub unseen_records: u64,
        /// Held-out rows whose combination is not.
        pub seen_records: u64,
        /// Rows that are too close to held-out ones to be used.
        #[serde(default)]
        #[builder(default)]
        pub embargoed_records: u64,
        /// How many withheld combinations occur in the data.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub unseen_observed_bindings: Option<u64>,
        /// The minimum sizes that were missed.
        #[serde(default)]
        #[builder(default)]
        pub exclusions: Vec<String>,
        /// No minimum was missed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub primary_eligible: Option<bool>,
        /// The higher minimum of source rows was met too.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub secondary_eligible: Option<bool>,
        /// Masks that were made elsewhere were found equal, and free of leaks.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub masks_checked: bool,
    }
}

record! {
    /// The splits of several series were judged together.
    SplitSummarized {
        /// How many there are.
        pub series: u64,
        /// The files of those that are not `primary_eligible`.
        pub ineligible: Vec<String>,
        /// Each is `primary_eligible`.
        pub all_primary_eligible: bool,
        /// Each is `secondary_eligible`.
        pub all_secondary_eligible: bool,
    }
}
