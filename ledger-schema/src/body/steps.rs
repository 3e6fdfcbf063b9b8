//! The steps of a training: how they are watched, what was seen of them, and what a replay checked.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Verdict;
use crate::{Artifact, ObjectRef, RunId, text::is_default};

record! {
    /// How the steps of a stage's command are watched.
    StepWatch {
        /// A digest is taken after the first step, and after each step that ends a run of this many.
        pub every: u64,
        /// Python, NumPy and torch are seeded, and torch is held to its deterministic algorithms.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub deterministic: bool,
    }
}

record! {
    /// Some steps of one rank of a running stage. Each such event begins where the rank's last one ended.
    StepsRecorded {
        /// The rank of the process in its distributed training, or 0.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub rank: u32,
        /// The first of the steps, which count from 0.
        pub first: u64,
        /// The step after the last.
        pub end: u64,
        /// The digests of the steps. It is absent if none of them was due for one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub digests: Option<ObjectRef>,
        /// The list of the operators of step 0.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub operators: Option<ObjectRef>,
        /// The states that were kept meanwhile.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub states: Vec<KeptState>,
        /// What only the process knew at its first step, such as its seeds, threads and device.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub facts: BTreeMap<String, String>,
        /// The unfinished run that took these steps, if this run resumed after them.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub inherited_from: Option<RunId>,
        /// Several processes of one rank took steps at the same time, so the steps have no order to compare.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub unordered: bool,
    }
}

record! {
    /// All that a training loop hands from one step to the next.
    KeptState {
        /// The step that starts from this state.
        pub step: u64,
        /// Where in its loop the state stands.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub place: StatePlace,
        /// A safetensors file with the values that the loop names, and the generators.
        pub values: ObjectRef,
        /// What stood at the stage's outputs. Only rank 0 keeps those.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub outputs: Vec<Artifact>,
    }
}

impl KeptState {
    /// Returns the stored files and folders of this state.
    pub fn objects(&self) -> impl Iterator<Item = ObjectRef> {
        self.outputs.iter().map(Artifact::object).chain([self.values])
    }
}

/// Where in its loop a kept state stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum StatePlace {
    /// A span starts there.
    #[default]
    Boundary,
    /// It lies inside the last span, so that a rerun can take just the loop's last step.
    BeforeLastStep,
    /// The loop has ended.
    AfterLoop,
}

record! {
    /// What a replay found of a run's steps.
    #[derive(Default)]
    StepsChecked {
        /// How many steps the run had.
        pub recorded: u64,
        /// How many of them were compared, counting the first that differs.
        pub checked: u64,
        /// The first step after which the rerun's state was not the recorded one.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub first_diverging: Option<u64>,
        /// The rank in which that step differed, if the run had several.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rank: Option<u32>,
        /// The first of the tensors and generators that differed then.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub tensors: Vec<String>,
        /// The operator at which two runs parted.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub operator: Option<PartingOperator>,
        /// For a spot check, each span that was chosen.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub spans: Vec<SpanChecked>,
        /// For a spot check, whether the first state follows from the inputs, and the outputs from the last.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ends: Option<Verdict>,
        /// How the spans were drawn, if they were.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub sample: Option<SpanSample>,
    }
}

record! {
    /// The first operator of a step whose result differed between two runs, and led to their states' difference.
    PartingOperator {
        /// The step.
        pub step: u64,
        /// Such as `aten.addmm`.
        pub name: String,
        /// The module that called it, with its class.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub module: Option<String>,
        /// The user's file and line that led to it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub line: Option<String>,
        /// It ran in the backward pass of that module and line.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub backward: bool,
        /// Whether it was given the same values in both runs.
        pub inputs_equal: bool,
        /// What that points to.
        pub cause: PartingCause,
    }
}

/// Why an operator gave another result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum PartingCause {
    /// It computed another result from equal inputs.
    Kernel,
    /// It drew other random numbers.
    Seed,
    /// Its inputs differed, and no operator of the step had made them so.
    Data,
    /// The other run did not call it there.
    Program,
}

record! {
    /// The rerun of the steps between two kept states.
    SpanChecked {
        /// Its first step.
        pub from: u64,
        /// The step after its last.
        pub to: u64,
        /// `spot-checked` if it ended in exactly the next kept state.
        pub verdict: Verdict,
    }
}

record! {
    /// A random choice among a run's spans.
    SpanSample {
        /// The text from which the choice follows.
        pub seed: String,
        /// The user gave the seed. Otherwise it was drawn for this check, and nobody could have known it.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub seed_was_given: bool,
        /// How many spans the run has.
        pub of: u64,
        /// The sample was drawn by someone other than the run's signer.
        pub by_auditor: bool,
    }
}
