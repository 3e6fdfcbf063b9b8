//! Hints for the kinds that build inference engines and install them.

use ledger_schema::body::Check;

use crate::{
    base::error::Hint,
    cli::hints::closest,
    kinds::{BuildEngineError, EngineCheckError, EngineProbeError, EngineReuseError, InstallError},
};

impl Hint for EngineProbeError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoSuchInput { name, known } => return closest(name, known),
            Self::FixedBatch { .. } => "export it with a dynamic first axis, or change `batch`",
            Self::WrongShape { .. } => "correct `shapes` or `probes`; -1 is an axis of any length",
            Self::WrongSmallestShape { .. } => "correct `min_shapes`",
            Self::NoInteger { .. } => "correct `ranges`",
            Self::ModelFails { .. } | Self::ModelGivesNan { .. } => {
                "if the model is sound, give it inputs that it takes, with `shapes`, `ranges` or `probes`"
            }
            Self::OnlyZeros { .. } => {
                "give it inputs that it responds to, with `ranges` or `probes`, or lower `atol`"
            }
            Self::ValueCount { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for BuildEngineError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::ProviderUnclear { .. } => "pass --device cuda:N or --device cpu, or set `provider`",
            Self::OtherDevice { .. } => "leave --device out",
            Self::UntrustedModel => "pass --allow-commands to run it with your rights",
            Self::NoPlan | Self::NoOutputs => "`stagelog show STAGE --stdout` prints its log",
            Self::StronglyTyped { .. } => {
                "convert the model first, as NVIDIA's ModelOpt does; then set `rtol` and `atol` in place of `precision`"
            }
            Self::UnspellableInput { character: ':', .. } => {
                "rename the input in the model, or set `backend = \"trtexec\"`"
            }
            Self::UnspellableInput { .. } => "rename the input in the model",
            Self::EnvAllowsTf32 => "take NVIDIA_TF32_OVERRIDE out of `env`, or set `precision = \"tf32\"`",
            Self::TimingCacheChanged { .. } => {
                "build once with no `timing_cache` on this kind of GPU, and pin the timing.cache of that candidate"
            }
            Self::NoGpu { .. }
            | Self::UnknownBinding { .. }
            | Self::CandidateGone { .. }
            | Self::MalformedProfile { .. } => {
                return None;
            }
        };
        Some(hint.into())
    }
}

impl Hint for EngineReuseError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::UnknownFolder { .. } => {
                "`stagelog run --set-aside` moves it out of the way; `reuse_from` adopts an engine that you trust"
            }
            Self::Edited { .. } => {
                "`stagelog restore` brings the recorded engines back, and --force builds a new one"
            }
            Self::NothingToAdopt { .. } => "correct `reuse_from`, or remove it to build one",
            Self::WeightsElsewhere { .. } => "remove `reuse_from` to build one",
            Self::NotThePinnedEngine { has_weights: false, .. } => {
                "it is not the engine that you meant; remove `reuse_from` to build one"
            }
            Self::NotThePinnedEngine { has_weights: true, .. } => {
                "with a file of weights, the hash covers both files; if you trust them, pin that hash"
            }
            Self::ChangedMeanwhile { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for EngineCheckError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Failed { check, is_users_command, is_batched, .. } => {
                let cure = if *is_users_command {
                    "the command has only the files that `in` declares; "
                } else if *check == Check::Contract && *is_batched {
                    "if not every first axis is the batch, set `batching = false`; "
                } else {
                    ""
                };
                Some(format!(
                    "{cure}it stays there, and is checked again without a build unless you pass --force"
                ))
            }
            Self::NothingToCompare => Some("only the stage's own commands have vouched for it".into()),
            Self::RecordedHoldsLink | Self::BehavesOtherwise { .. } => None,
        }
    }
}

impl Hint for InstallError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::UnreadableProfile { .. } | Self::LacksEngineFile { .. } => {
                "`candidate` must be the `out` of an engine stage"
            }
            Self::NeverChecked { .. } | Self::ContractNotPassed { .. } | Self::SmokeNotPassed { .. } => {
                "run the engine stage that makes it; `reuse_from` adopts one from elsewhere"
            }
            Self::OverridesChecked => {
                "remove it from `config`, and choose `provider` and `precision` in the engine stage"
            }
            Self::ForeignVersion { .. } => {
                "choose another `version`, or move it out of the way with `stagelog run --set-aside`"
            }
            Self::ChangedMeanwhile { .. } => return None,
        };
        Some(hint.into())
    }
}
