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
        /// The name of the requirement's field, such as `free_bytes`.
        pub requirement: String,
        /// The path or the `cuda:N` that it is about.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub of: Option<String>,
        /// That field's value.
        pub required: serde_json::Value,
        /// A name, a number of bytes, or a list of processes. Absent if nothing could be read.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub found: Option<serde_json::Value>,
        /// Why nothing could be read, for people.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub problem: Option<String>,
        /// Whether that meets it.
        pub passed: bool,
    }
}
