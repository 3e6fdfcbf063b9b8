//! What a replay found.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Difference, Distance, Environment, Evidence, ExactReplay, StepsChecked};
use crate::{Digest, LedgerId, RunId, StagePath, text::is_default};

record! {
    /// A recorded run of a stage was replayed.
    StageReplayed {
        /// The run that was replayed. It may be in another ledger, such as an auditee's.
        pub of: Recorded,
        /// The weakest verdict of its outputs.
        pub verdict: Verdict,
        /// Why it diverged or could not be replayed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// A verdict for each output.
        pub outputs: Vec<OutputVerdict>,
        /// Where it was rerun, if it was.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub environment: Option<Environment>,
        /// What the rerun printed and used.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub evidence: Option<Evidence>,
        /// Outputs of earlier reruns that it was given in place of the recorded ones, and that differ from
        /// those. The verdict is then about the chain, and not about this stage alone.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub fed: Vec<StagePath>,
        /// What experiments showed to change its outputs.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub causes: Vec<Sensitivity>,
        /// Whether the rerun took nothing from outside the record. It is absent if there was no rerun, or if its host
        /// could not tell.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub sealed: Option<bool>,
        /// What the rerun took from outside the record.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub borrowed: Vec<Borrowed>,
        /// What was found of its steps, if those were watched.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub steps: Option<StepsChecked>,
        /// The devices of the record and of the rerun, if the spec asks for exact arithmetic and there was a rerun.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub exact: Option<ExactReplay>,
    }
}

record! {
    /// Something outside the record that a rerun used. It is only named, since a file may be a credential.
    Borrowed {
        /// `file` for a file or folder, `network` for an address, or `service` for a Unix socket.
        pub kind: String,
        /// Its path or address.
        pub name: String,
    }
}

impl Borrowed {
    /// The kind of a file or folder.
    pub const FILE: &str = "file";
    /// The kind of an address on any network, loopback included.
    pub const NETWORK: &str = "network";
    /// The kind of a Unix socket at which another program listens.
    pub const SERVICE: &str = "service";
}

record! {
    /// Something that changes a stage's outputs, though it is not among the stage's inputs.
    Sensitivity {
        /// Such as `randomness`, `clock`, `threads` or `locale`.
        pub cause: String,
        /// Which one it is, for a cause of which there are many, such as `package`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub name: Option<String>,
        /// What was done, and what came of it, for people.
        pub evidence: String,
        /// The weakest verdict that the change left, under the contracts.
        pub verdict: Verdict,
        /// What would take the cause away.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pin: Option<String>,
        /// The least change of contract that would cover what was seen.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub contract: Option<String>,
    }
}

record! {
    /// Points to a successful run of a stage.
    Recorded {
        /// The ledger that holds it.
        pub ledger: LedgerId,
        /// The run that it was part of.
        pub run: RunId,
        /// The index of its `stage.finished` event.
        pub index: u64,
    }
}

record! {
    /// How one output fared in a replay.
    OutputVerdict {
        /// The output.
        pub path: StagePath,
        /// The verdict under its contract.
        pub verdict: Verdict,
        /// Its digest in the recorded run.
        pub recorded: Digest,
        /// Its digest in the rerun, if that wrote it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub replayed: Option<Digest>,
        /// Where the two differ, for people.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub differences: Vec<String>,
        /// The gravest differences inside it.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub details: Vec<Difference>,
        /// How far apart all its numbers are, if any differ.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub distance: Option<Distance>,
    }
}

/// The result of a replay. Verdicts are ordered from the strongest to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// The bytes are equal.
    Identical,
    /// The tensors, archive members or JSON values are equal.
    SameContent,
    /// The numbers are within the contract's limits.
    WithinTolerance,
    /// A rebuilt engine has the same signature and probe outputs.
    SameBehaviour,
    /// The start, the end and some spans of a training were rerun, and gave the recorded states.
    SpotChecked,
    /// It was not compared with a rerun. The stored evidence is whole.
    Observed,
    /// It could not be rerun here.
    NotReplayable,
    /// The rerun failed, or broke the contract.
    Diverged,
}

impl Verdict {
    /// Whether the contract held.
    pub fn passes(self) -> bool {
        self < Self::NotReplayable
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Identical => "identical",
            Self::SameContent => "same-content",
            Self::WithinTolerance => "within-tolerance",
            Self::SameBehaviour => "same-behaviour",
            Self::SpotChecked => "spot-checked",
            Self::Observed => "observed",
            Self::NotReplayable => "not-replayable",
            Self::Diverged => "diverged",
        })
    }
}
