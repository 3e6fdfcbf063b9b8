//! Events about inference engines.
//!
//! An engine's hash is the SHA-256 of its file. For an engine of several files, it is that of the
//! canonical JSON that maps their names to their digests.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::OciDigest;
use crate::{Digest, ObjectRef, StagePath, text::is_default};

record! {
    /// A folder that holds an engine, and the files that describe it.
    Candidate {
        /// The folder.
        pub path: StagePath,

        /// The SHA-256 of each of the engine's own files, by name.
        pub files: BTreeMap<String, Digest>,
        /// The source model's file.
        pub source: StagePath,
        /// What the engine is made from and with. Candidates with equal recipes can share an engine.
        pub recipe: Recipe,
        /// Its `config.pbtxt` holds ONNX Runtime to the settings of its checks.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub pins_runtime: bool,
    }
}

record! {
    /// All that decides what engine a build gives.
    Recipe {
        /// The SHA-256 of the source model.
        pub model: Digest,
        /// That of each file of external weights, by the name that the model gives it.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub weights: BTreeMap<String, Digest>,
        /// `onnxruntime` or `trtexec`.
        pub backend: String,
        /// `cpu`, `cuda` or `tensorrt`.
        pub provider: String,
        /// The shapes, the precision, and whatever else the build is told or given.
        pub options: serde_json::Value,
        /// The SHA-256 of each of the host's libraries that builds it, by file name.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub toolchain: BTreeMap<String, Digest>,
        /// The image that the build runs in.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub image: Option<OciDigest>,
        /// The class of processor that the engine is for.
        pub device: DeviceClass,
    }
}

record! {
    /// What processors must have in common to share an engine.
    DeviceClass {
        /// A GPU's model, or a CPU's architecture.
        pub name: String,
        /// A GPU's compute capability.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub compute_capability: Option<String>,
        /// The id of a part of a GPU. Parts differ in size, so each is a class of its own.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub mig_instance: Option<String>,
        /// A CPU's vector extensions, if the engine depends on them.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub features: Vec<String>,
    }
}

record! {
    /// A model was turned into an engine.
    EngineBuilt {
        /// The SHA-256 of the source model.
        pub model: Digest,
        /// The engine's hash.
        pub engine: Digest,
        /// What built it, such as `onnxruntime` or `trtexec`.
        pub backend: String,
        /// Where it is, and how it was made.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub candidate: Option<Candidate>,
    }
}

record! {
    /// An engine from outside the ledger was taken on by its pinned hash, to be checked afresh.
    EngineAdopted {
        /// The engine's hash.
        pub engine: Digest,
        /// The file in which it was found.
        pub from: String,
    }
}

record! {
    /// An engine was not built, because an equal one could be linked.
    HardlinkReused {
        /// The engine's hash.
        pub engine: Digest,
        /// The file that existed.
        pub from: String,
        /// Its new name.
        pub to: String,
        /// No link could be made, as across file systems, so it was copied.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub copied: bool,
        /// The index of the event that built or adopted the engine, unless this run adopted it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub origin: Option<u64>,
        /// The folder that it is now in too.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub candidate: Option<Candidate>,
    }
}

record! {
    /// A stage took up its own candidate, which had not passed its contract check, to check it again.
    EngineResumed {
        /// The engine's hash.
        pub engine: Digest,
        /// The index of the event that built or adopted it.
        pub origin: u64,
        /// Its folder.
        pub candidate: Candidate,
    }
}

/// The checks that an engine must pass before it is installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Check {
    /// Its names, types and shapes are those of its profile, at the declared batch.
    Contract,
    /// It gives the source model's outputs.
    Smoke,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Contract => "contract check",
            Self::Smoke => "smoke run",
        })
    }
}

record! {
    /// An engine passed a check, or failed it.
    EngineChecked {
        /// The engine's hash.
        pub engine: Digest,
        /// Its folder.
        pub candidate: StagePath,
        /// The digest of that folder, with the profile that the engine was held to.
        pub folder: Digest,
        /// Which check.
        pub check: Check,
        /// The result.
        pub passed: bool,
        /// Why it failed, for people.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub problems: Vec<String>,
        /// What the user's command printed, if the check was one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub log: Option<ObjectRef>,
        /// The inputs of a smoke run, as safetensors.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub probes: Option<ObjectRef>,
        /// The engine's outputs for them.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub results: Option<ObjectRef>,
        /// The source model's outputs for them.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expected: Option<ObjectRef>,
        /// The largest absolute difference between the two.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub largest_difference: Option<f64>,
        /// The relative tolerance of that comparison.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rtol: Option<f64>,
        /// Its absolute tolerance.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub atol: Option<f64>,
        /// How many nodes each of ONNX Runtime's providers really ran.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub providers: BTreeMap<String, u64>,
    }
}

record! {
    /// A candidate was put into a Triton model repository.
    EngineInstalled {
        /// The engine's hash.
        pub engine: Digest,
        /// The folder that it came from.
        pub candidate: StagePath,
        /// The repository.
        pub repository: StagePath,
        /// The model's name there.
        pub name: String,
        /// Its version.
        pub version: u64,
        /// The SHA-256 of each file in the version's folder, by name.
        pub files: BTreeMap<String, Digest>,
        /// The SHA-256 of the `config.pbtxt` that fits this version.
        pub config: Digest,
        /// A higher version that was there, and that Triton serves instead.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub shadowed_by: Option<u64>,
    }
}
