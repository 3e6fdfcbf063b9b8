//! Hints for the errors of the layer `stage`.

use stagelog_replay::rules::UnmetRule;

use super::closest;
use crate::{
    base::{error::Hint, text::some_of},
    cli::pasted,
    stage::{
        BrokenStageRule, CoverError, FailedFromState, HiddenFailure, MaskedError, ParamsError,
        ProtocolLockError, RunCacheError, StageInputError, StageOutputError, StageProgramError, StepsUnseen,
        preflight::UnmetRequirements, restore::RestoreError, steps::StepError, values::SignedValueError,
    },
};

impl Hint for StepsUnseen {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::None => {
                "a step is a call of a torch optimizer, in a Python 3.10 or later that keeps PYTHONPATH and has no -I, -E or -S; set your own PYTHONPATH with `env`"
            }
            Self::Unordered => "make a stage of each training, or give each process its own number in RANK",
        };
        Some(hint.into())
    }
}

impl Hint for StepError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::BadReport { .. } => Some("check that the disk is not full".into()),
            Self::BadChunk { .. } => Some("upgrade stagelog".into()),
            Self::NotExact { .. } => Some(
                "compute that with other operators, or leave out `exact`; to catch the exception does not help".into(),
            ),
            Self::NothingExact => Some(
                "it applies to torch, in a Python 3.10 or later that keeps PYTHONPATH and has no -I, -E or -S; set your own PYTHONPATH with `env`".into(),
            ),
        }
    }
}

impl Hint for StageInputError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Missing { path, is_link } => Some(missing_input_hint(path.as_str(), *is_link).into()),
            Self::Referred { referrer, .. } => Some(format!("{referrer} refers to it; put it there")),
            Self::Changed { .. } => {
                Some("if the stage writes it, declare it as an output, or exclude it".into())
            }
            Self::TracedChanged { .. } => Some("wait until nothing else writes it, or exclude it".into()),
            Self::SecretInSpec { name } => {
                Some(format!("let the command read it from its environment, as in sh -c '… \"${name}\"'"))
            }
            Self::NoImage => Some("leave out `--on local`".into()),
            Self::NotInSpec
            | Self::Appeared { .. }
            | Self::BehindLink { .. }
            | Self::ImageNotGiven { .. } => None,
        }
    }
}

fn missing_input_hint(path: &str, is_link: bool) -> &'static str {
    if is_link {
        "it is a link that leads nowhere"
    } else if path.split('/').any(|part| part.starts_with(['~', '$'])) {
        "`~` and variables are not expanded; write the whole path"
    } else if path.contains(['*', '?']) {
        "it matches no file; `*` stays within one folder, and `**` goes below it"
    } else {
        "check its spelling, or declare the stage that writes it"
    }
}

impl Hint for StageOutputError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Unwritten { .. } => "check the output's name",
            Self::Untouched { .. } => {
                "check the output's name; if the command skips finished work, delete the old output first"
            }
            Self::UnknownLink { .. } => {
                "if the stage makes the link, remove it; if it writes through it, empty its target or set `persist`"
            }
            Self::OfAnotherStage { owner, .. } => {
                return Some(format!(
                    "if that stage is done with, run `stagelog retire {owner}`; if this one builds on it, set `persist`"
                ));
            }
            Self::LinkFromContainer { .. } => "write the file itself",
            Self::LinkToLiveFile { .. } => "declare the link's target as an input",
            Self::IsPattern { .. } => "declare the folder that holds those files",
            Self::NotExactlyOne => return None,
        };
        Some(hint.into())
    }
}

impl Hint for SignedValueError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::ParameterChanged { .. } => Some("run it again".into()),
            Self::NoMetricsFile { .. } => {
                Some("check the name under `metrics`, which must be that of a file".into())
            }
            Self::FalseParameter { .. } | Self::FalseMetrics { .. } => None,
        }
    }
}

impl Hint for RunCacheError {
    fn hint(&self) -> Option<String> {
        Some("`stagelog run --force` runs the command".into())
    }
}

impl Hint for CoverError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NoWay { .. } => Some("write the value into the file instead".into()),
            Self::Uncovered { .. } => Some("run it again".into()),
        }
    }
}

impl Hint for BrokenStageRule {
    fn hint(&self) -> Option<String> {
        let stage = &self.rule.stage;
        match &self.why {
            UnmetRule::NoMetric { name, known } => {
                closest(name, known).or(Some(format!("give {stage} the key `metrics`")))
            }
            UnmetRule::NotReplayed => Some(format!("run `stagelog replay {stage}`")),
            UnmetRule::Diverged(event) => Some(format!("`stagelog show {event}` says where")),
            UnmetRule::OutOfBounds(_) => Some(format!("`stagelog runs {stage}` lists its other runs")),
            _ => Some(format!("run `stagelog run {stage}` first")),
        }
    }
}

impl Hint for StageProgramError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::CannotStart { program, .. } if program.contains(' ') => {
                "to use a shell's syntax, wrap the command in sh -c '…'"
            }
            Self::CannotStart { .. } => "check its name, its mode and PATH",
            Self::CannotStartInImage { .. } => "check that the image has its program",
            Self::OutOfMemory => "raise `memory`",
            Self::Failed { .. } | Self::TimedOut { .. } | Self::WorkerCrashed { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for HiddenFailure {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::InPipe { .. } | Self::InJob { .. } => {
                "with `strict = true`, that fails a stage; if it is expected, write `{ COMMAND || true; }`"
            }
            Self::PipesUnchecked => {
                r#"set `shell = "bash"`, which has pipefail, or run bash -o pipefail yourself"#
            }
            Self::InBackground { .. } => "let the command `wait` for it, and act on its exit code",
            Self::Unfinished { .. } | Self::LeftRunning { .. } | Self::EndedWithContainer => {
                r#"set `background = "wait"` if that is part of the work, or "stop" if it is not; `record` has --background"#
            }
        };
        Some(hint.into())
    }
}

impl Hint for FailedFromState {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Resumed { source } => source
                .hint()
                .or(Some("it started from what an unfinished run had left; --force starts it clean".into())),
            Self::Cleared { named, .. } => Some(format!(
                "it started without {}; if it reads that, declare it as an input too, or use `persist`",
                some_of(named, 3)
            )),
        }
    }
}

impl Hint for ProtocolLockError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Absent { name, known } => closest(name.as_str(), known)
                .unwrap_or_else(|| format!("first run a stage {name} of the kind lock")),
            Self::Broken { name, .. } => {
                format!("put it back, or amend it on the record with `stagelog run --relock {name}`")
            }
            Self::Undelivered { .. } => "run `stagelog push` first".into(),
        };
        Some(hint)
    }
}

impl Hint for ParamsError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NotJson(_) | Self::NotCanonical(_) => None,
        }
    }
}

impl Hint for MaskedError {
    fn hint(&self) -> Option<String> {
        self.source.hint().map(|hint| self.secrets.masked(&hint))
    }
}

impl Hint for UnmetRequirements {
    fn hint(&self) -> Option<String> {
        Some("put that right, use another host, or change `require`".into())
    }
}

impl Hint for RestoreError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NoOutputs { .. } => {
                Some("--inputs restores what it read, and `stagelog run` does its work again".into())
            }
            Self::UnknownSubject { subject, known } => closest(subject, known),
            Self::Retired { stage, run } => Some(format!(
                "`stagelog restore {} --run {run:.8}` brings back the files of its last run",
                pasted::word(stage.as_str())
            )),
            Self::OnlyAnInput { .. } => Some("add --inputs".into()),
            Self::BehindRecordedLink { .. } | Self::OffLimits => None,
            Self::OutsideProject => Some("add --into DIR to get a copy in that folder".into()),
            Self::NotStored => Some("run the stage again".into()),
        }
    }
}
