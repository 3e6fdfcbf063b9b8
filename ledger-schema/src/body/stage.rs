//! The life of a stage. The event's `stage` field names it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Contract, Environment, ExactRun, ImageResolved, Requirements, ReusedRun, Spec};
use crate::{Artifact, ObjectRef, RunId, StageName, StagePath, text::is_default};

record! {
    /// A pipeline file was run for the first time, or with another set of stages than before.
    PipelineDeclared {
        /// The file.
        pub path: StagePath,
        /// All the stages in it. Those that it had before, and no longer has, are retired.
        pub stages: Vec<StageName>,
    }
}

record! {
    /// A stage is about to run. This is durable before any of its work starts.
    StageStarted {
        /// What it is asked to do.
        pub spec: Spec,
        /// What stood at each of the spec's inputs, in the same order, and then at the files that those
        /// refer to, such as a model's external weights, or that its patterns match, or that its parameters
        /// come from.
        pub inputs: Vec<Artifact>,
        /// The image that the spec's `image` stood for.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub image: Option<ImageResolved>,
        /// What it required of its host.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub requirements: Requirements,
        /// The folders that stood ready for its outputs. A replay makes them too.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub folders: Vec<StagePath>,
        /// What lay at its outputs when it started, apart from its inputs.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub started_from: Vec<KeptOutput>,
        /// Where it runs. If it ends as a reuse, this is where the reused run did the work.
        pub environment: Environment,
        /// The pipeline file that it comes from, if any.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pipeline: Option<StagePath>,
        /// The stage chose its umask, and did not just inherit it.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub pinned_umask: bool,
        /// Present if the files that it opens are traced.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub trace: Option<Trace>,
        /// What it asks of Slurm, if it is ever run or replayed there.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub slurm: Allocation,
        /// For each of the spec's rules, the run in which the rule's stage met it.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub judged: Vec<RunId>,
    }
}

record! {
    /// Something that lay at an output's path, and that the stage was allowed to start from.
    KeptOutput {
        /// All that was at the output's path.
        pub artifact: Artifact,
        /// Why it was not set aside.
        pub reason: KeptBecause,
        /// The unfinished run that left it, if one did.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub run: Option<RunId>,
    }
}

/// Why a stage started from what lay at an output's path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum KeptBecause {
    /// The output has `persist`.
    Persist,
    /// An unfinished run with the same spec and inputs left it.
    Unfinished,
    /// It is another stage's output.
    OtherStage,
    /// It lies behind a link through which the stage is not known to write.
    BehindLink,
    /// A reason from a later release.
    #[serde(other)]
    Other,
}

impl KeptBecause {
    /// Whether the stage builds on what was kept as on an input. It is then stored, and a replay starts from it too.
    /// Otherwise it is only hashed, and a replay must come to the same result without it.
    pub fn counts_as_input(self) -> bool {
        matches!(self, Self::Persist | Self::OtherStage)
    }
}

record! {
    /// What a stage asks of a cluster. It is no part of the stage's identity.
    #[derive(Default)]
    Allocation {
        /// Processors.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cpus: Option<u32>,
        /// Memory.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub memory_bytes: Option<u64>,
        /// The limit on the job's time.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub time_ms: Option<u64>,
        /// The partition.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partition: Option<String>,
    }
}

record! {
    /// A traced stage has two `stage.started`: one before its work, and one after it, which adds what was found.
    Trace {
        /// The contract of the outputs that are found.
        pub compare: Contract,
        /// Their volatile values.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub volatile: Vec<String>,
        /// This is the second.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub complete: bool,
    }
}

record! {
    /// A stage succeeded, its inputs were unchanged, and its outputs are stored.
    StageFinished {
        /// What stands at each of the spec's outputs, in the same order.
        pub outputs: Vec<Artifact>,
        /// Older files in output folders, which count as output though this run did not write them.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub leftovers: Vec<String>,
        /// The outputs that are links which this run made.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub made_links: Vec<StagePath>,
        /// The outputs that are links of the user's, through which this run wrote.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub followed_links: Vec<StagePath>,
        /// What went wrong although the command exited with 0, such as a failure inside a pipe. It is for people.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub warnings: Vec<String>,
        /// Where exact arithmetic computed. It is absent if nothing did, whatever the spec asks for.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub exact: Option<ExactRun>,
        /// The values in the files that the spec names as `metrics`, by their dotted keys.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub metrics: BTreeMap<String, serde_json::Value>,
        /// If this is present, the command did not run. The outputs are copies of those of this earlier run.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reused: Option<ReusedRun>,
        /// What it printed and used.
        pub evidence: Evidence,
    }
}

record! {
    /// A stage failed, or could not start. Its last successful run still stands.
    StageFailed {
        /// The sort of failure.
        pub cause: Cause,
        /// What went wrong, for people.
        pub message: String,
        /// The command's exit code, if it exited.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub exit_code: Option<i32>,
        /// The signal that ended the command, if one did.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub signal: Option<i32>,
        /// What it printed and used, if it started.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub evidence: Option<Evidence>,
    }
}

record! {
    /// A stage no longer counts, until it runs again. Its history stays.
    #[derive(Default)]
    StageRetired {}
}

/// Why a stage failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// Its work failed, or broke what its spec declares.
    Failed,
    /// An input or a setting was not what it must be.
    BadInput,
    /// Something that it needs was not there.
    Unavailable,
    /// It ran past its timeout.
    TimedOut,
    /// A signal told stagelog to stop.
    Interrupted,
    /// A cause from a later release.
    #[serde(other)]
    Other,
}

record! {
    /// What a stage printed and used.
    Evidence {
        /// Its standard output, with secrets masked. Absent if there was none.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stdout: Option<ObjectRef>,
        /// Its standard error, likewise.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stderr: Option<ObjectRef>,
        /// The time from its start to its end.
        pub wall_ms: u64,
        /// The processor time of a command and the children that it waited for.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cpu_ms: Option<u64>,
        /// The largest resident size of any one of its processes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub peak_memory_bytes: Option<u64>,
    }
}
