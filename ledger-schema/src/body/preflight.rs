//! What a host must be like before work starts on it.

use std::collections::BTreeMap;

use crate::{StagePath, text::is_default};

record! {
    /// What a pipeline or stage requires of its host. It is no part of a stage's identity.
    #[derive(Default)]
    Requirements {
        /// The host's name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub host: Option<String>,
        /// The bytes that must be free, by path.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub free_bytes: BTreeMap<StagePath, u64>,
        /// Words in the GPU's name, such as `H100`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub gpu_model: Option<String>,
        /// The GPU must have no compute processes.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub gpu_idle: bool,
    }
}

record! {
    /// A host was held against requirements. The event names a stage unless they are a pipeline's.
    PreflightChecked {
        /// Whether all were met.
        pub passed: bool,
        /// One for each requirement.
        pub readings: Vec<Reading>,
    }
}

record! {
    /// What was found for one requirement.
    Reading {
        /// What was read, such as `free disk on /scratch`.
        pub subject: String,
        /// What was required.
        pub required: String,
        /// What was found.
        pub found: String,
        /// Whether that meets it.
        pub passed: bool,
    }
}
