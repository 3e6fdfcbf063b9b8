//! What a stage is asked to do, signed before it runs.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{StageName, StagePath, text::is_default};

record! {
    /// A stage's identity. Together with the content of its inputs, it should decide the outputs.
    Spec {
        /// `command`, or the name of a built-in stage.
        pub kind: String,
        /// The kind's own settings, with their defaults filled in.
        pub params: serde_json::Map<String, serde_json::Value>,
        /// The folder in which the stage runs, and from which paths in `params` start.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub folder: StagePath,
        /// What it reads.
        #[builder(default)]
        pub inputs: Vec<StagePath>,
        /// What it writes.
        #[builder(default)]
        pub outputs: Vec<Output>,
        /// Glob patterns for what does not count as part of a declared folder.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub exclude: Vec<String>,
        /// Nor does what an input folder's own `.dockerignore` lists, except that file and `Dockerfile`.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub dockerignore: bool,
        /// The environment variables that it depends on. `null` is one that was not set.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub variables: BTreeMap<String, Option<String>>,
        /// The names of variables that it needs, and whose values are never recorded.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub secrets: Vec<String>,
        /// The stage whose image it runs in or builds on, or for a recorded command, a reference.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub image: Option<String>,
        /// The stage that must have locked a protocol before it starts.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lock: Option<StageName>,
        /// What it may use.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub resources: Resources,
        /// How long it may run. There is no limit by default.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout_ms: Option<u64>,
        /// Its inputs and outputs are hashed, but no copies are kept.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub no_store: bool,
        /// Settings from a later release. Whoever does not know them must not run the stage.
        #[serde(flatten)]
        #[schemars(skip)]
        #[builder(skip)]
        pub unknown: serde_json::Map<String, serde_json::Value>,
    }
}

record! {
    /// What a stage may use. All but GPUs apply to its containers.
    #[derive(Default)]
    Resources {
        /// The limit on memory.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub memory_bytes: Option<u64>,
        /// The limit on processor time, in cores.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cpus: Option<f64>,
        /// The GPUs that it asks for.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub gpus: Option<Gpus>,
        /// Whether it has a network.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub network: bool,
        /// Limits from a later release. Whoever does not know them must not run the stage.
        #[serde(flatten)]
        #[schemars(skip)]
        #[builder(skip)]
        pub unknown: serde_json::Map<String, serde_json::Value>,
    }
}

/// A request for GPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Gpus {
    /// Every one that is visible.
    All,
    /// This many, from the chosen device on.
    #[serde(untagged)]
    Count(u32),
    /// Those with these CUDA device numbers.
    #[serde(untagged)]
    Numbers(Vec<u32>),
}

record! {
    /// An output that a stage promises.
    Output {
        /// Where it will be, inside the project.
        pub path: StagePath,
        /// What a replay must give.
        #[builder(default)]
        pub compare: Contract,
    }
}

/// What a replay must give for an output to pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Contract {
    /// The same SHA-256.
    #[default]
    Bytes,
    /// An engine with the same signature and probe outputs.
    Behaviour,
    /// Nothing: it is a measurement. The stored evidence is rehashed instead.
    Observed,
}

impl fmt::Display for Contract {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bytes => "bytes",
            Self::Behaviour => "behaviour",
            Self::Observed => "observed",
        })
    }
}
