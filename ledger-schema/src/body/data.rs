//! Events of the stages that prepare data.

use std::collections::BTreeMap;

use crate::{Digest, text::is_default};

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
