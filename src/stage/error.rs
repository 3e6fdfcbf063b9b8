//! What can go wrong while the executor runs a stage.

use std::{io, os::unix::process::ExitStatusExt as _, path::PathBuf, process::ExitStatus};

use ledger_schema::{StageName, StagePath, canonical::CanonicalError};
use stagelog_replay::compare::Change;

use crate::{
    base::{
        error::{Error, ErrorKind, Fact},
        os::signals,
        text,
    },
    host::runners::local::IDLE_SECONDS,
    store::objects::Secrets,
};

/// Something that a stage is given is missing, has changed, or must not be recorded.
#[derive(Debug, thiserror::Error)]
pub enum StageInputError {
    #[error("the input {path} does not exist")]
    Missing { path: StagePath, is_link: bool },
    /// The input `referrer` names another file, which could not be hashed.
    #[error("{source}")]
    Referred { referrer: StagePath, source: Error },
    #[error("the spec lacks an input that its settings name")]
    NotInSpec,
    #[error("{path} appeared while the stage ran")]
    Appeared { path: StagePath },
    #[error("an input changed while the stage ran: {}", text::some_of(changes, 5))]
    Changed { changes: Vec<Change> },
    #[error("an input changed while the stage ran: {path}")]
    TracedChanged { path: StagePath },
    #[error("{path} lies behind a link in an input folder")]
    BehindLink { path: StagePath },
    #[error("the command, or a recorded variable, holds the secret {name}")]
    SecretInSpec { name: String },
    /// The stage needs its image, and is being replayed outside it.
    #[error("it needs its image")]
    NoImage,
    #[error("the stage {stage} has given no image")]
    ImageNotGiven { stage: String },
}

impl Fact for StageInputError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Missing { .. } | Self::NotInSpec | Self::BehindLink { .. } | Self::SecretInSpec { .. } => {
                ErrorKind::BadInput
            }
            Self::Referred { source, .. } => source.kind(),
            Self::Appeared { .. } | Self::Changed { .. } | Self::TracedChanged { .. } => ErrorKind::Failed,
            Self::NoImage | Self::ImageNotGiven { .. } => ErrorKind::Unavailable,
        }
    }
}

/// A stage that was to be watched has no steps that a replay could check. That does not fail it.
#[derive(Debug, thiserror::Error)]
pub enum StepsUnseen {
    #[error("no step was seen, so none can be checked")]
    None,
    #[error(
        "several processes took steps at the same time and were no ranks of one training, so no step can be checked"
    )]
    Unordered,
}

impl Fact for StepsUnseen {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// A stage did not leave the outputs that it declares.
#[derive(Debug, thiserror::Error)]
pub enum StageOutputError {
    #[error("the stage did not write {path}")]
    Unwritten { path: StagePath },
    #[error("the stage did not write {path}: what is there is from before")]
    Untouched { path: StagePath },
    #[error(
        "the output {path} is a link to something older, and no run has shown whether the stage makes that link"
    )]
    UnknownLink { path: StagePath },
    #[error("{path} holds the output of the stage {owner}, which this one would start from")]
    OfAnotherStage { path: StagePath, owner: StageName },
    #[error("the output {path} is a pattern, and an output must be known before its stage runs")]
    IsPattern { path: StagePath },
    #[error("this kind of stage has exactly one output")]
    NotExactlyOne,
    #[error("the container left a link at or above {path}")]
    LinkFromContainer { path: StagePath },
    #[error("the output {path} is a link to {}, a live file", target.display())]
    LinkToLiveFile { path: StagePath, target: PathBuf },
}

impl Fact for StageOutputError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Unwritten { .. } | Self::Untouched { .. } | Self::LinkFromContainer { .. } => {
                ErrorKind::Failed
            }
            Self::NotExactlyOne
            | Self::IsPattern { .. }
            | Self::UnknownLink { .. }
            | Self::OfAnotherStage { .. } => ErrorKind::BadInput,
            Self::LinkToLiveFile { .. } => ErrorKind::Unavailable,
        }
    }
}

/// A program of a stage could not start, or did not end well.
#[derive(Debug, thiserror::Error)]
pub enum StageProgramError {
    #[error("cannot run {program}: {source}")]
    CannotStart { program: String, source: io::Error },
    #[error("the command {}", ending(*status))]
    Failed { status: ExitStatus },
    /// The container exited as a shell does when it cannot find or run a program.
    #[error("{source}")]
    CannotStartInImage { source: Error },
    #[error("the container ran out of memory")]
    OutOfMemory,
    #[error("the stage ran past its timeout of {}", text::duration(*timeout_ms))]
    TimedOut { timeout_ms: u64 },
    #[error("the worker for the task `{task}` {}", ending(*status))]
    WorkerCrashed { task: &'static str, status: ExitStatus },
}

impl Fact for StageProgramError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::CannotStart { .. } => ErrorKind::Unavailable,
            Self::CannotStartInImage { source } => source.kind(),
            Self::Failed { .. } | Self::OutOfMemory | Self::TimedOut { .. } | Self::WorkerCrashed { .. } => {
                ErrorKind::Failed
            }
        }
    }
}

/// Something went wrong, or may have, although the command exited with 0.
#[derive(Debug, thiserror::Error)]
pub enum HiddenFailure {
    #[error("`{command}` exited with code {code} inside a pipe")]
    InPipe { command: String, code: i32 },
    #[error("`{command}` exited with code {code} in the background")]
    InJob { command: String, code: i32 },
    #[error("failures inside the script's pipes are not checked")]
    PipesUnchecked,
    #[error("{process}, which the command had left in the background, {}", ending(*status))]
    InBackground { process: String, status: ExitStatus },
    #[error(
        "the command left {}, idle for {IDLE_SECONDS} s and then ended by stagelog",
        text::some_of(processes, 3)
    )]
    Unfinished { processes: Vec<String> },
    #[error("the command left {}, still running", text::some_of(processes, 3))]
    LeftRunning { processes: Vec<String> },
    #[error("the command left processes that were ended with its container after {IDLE_SECONDS} s")]
    EndedWithContainer,
}

impl Fact for HiddenFailure {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failed
    }
}

/// A command has failed, and what lay at its outputs may be the reason.
#[derive(Debug, thiserror::Error)]
pub enum FailedFromState {
    /// It started from what an unfinished run had left.
    #[error("{source}")]
    Resumed { source: Error },
    /// Files that it names were set aside before it started.
    #[error("{source}")]
    Cleared { source: Error, named: Vec<String> },
}

impl Fact for FailedFromState {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Resumed { source } | Self::Cleared { source, .. } => source.kind(),
        }
    }
}

/// Says how a program ended, in words that follow its name.
fn ending(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with code {code}"),
        None => format!("was ended by {}", signals::name(status.signal().unwrap_or_default())),
    }
}

/// A locked protocol keeps a stage from starting.
#[derive(Debug, thiserror::Error)]
pub enum ProtocolLockError {
    #[error("it requires the lock {name}, which the ledger does not have")]
    Absent { name: StageName, known: Vec<String> },
    #[error("the protocol is not as event {index} locked it: {}", text::some_of(changes, 5))]
    Broken { name: StageName, index: u64, changes: Vec<String> },
    #[error("the lock {name} is still in the spool")]
    Undelivered { name: StageName },
}

impl Fact for ProtocolLockError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Absent { .. } | Self::Undelivered { .. } => ErrorKind::Unavailable,
            Self::Broken { .. } => ErrorKind::Failed,
        }
    }
}

/// The settings of a stage cannot be put into a spec.
#[derive(Debug, thiserror::Error)]
pub enum ParamsError {
    #[error("{0}")]
    NotJson(#[source] serde_json::Error),
    #[error("{0}")]
    NotCanonical(#[source] CanonicalError),
}

impl Fact for ParamsError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// Another error, with the stage's secrets masked in its whole text.
///
/// Invariant: only this error's own `Display` is shown or signed. `source` still holds the secrets, and is kept
/// for its kind and [`Error::fact`], and for its hint, which is masked with `secrets` before it is shown.
#[derive(thiserror::Error)]
#[error("{masked_text}")]
pub struct MaskedError {
    masked_text: String,
    pub source: Error,
    pub secrets: Secrets,
}

impl MaskedError {
    pub(super) fn new(source: Error, secrets: &Secrets) -> Self {
        Self { masked_text: secrets.masked(&source.to_string()), source, secrets: secrets.clone() }
    }
}

/// A derived `Debug` would print `source`, and with it the secrets.
impl std::fmt::Debug for MaskedError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("MaskedError").field(&self.masked_text).finish()
    }
}

impl Fact for MaskedError {
    fn kind(&self) -> ErrorKind {
        self.source.kind()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Relayed;

    #[test]
    fn a_masked_error_hides_the_secret_and_keeps_the_rest() {
        // A test must not set variables, so one that is always set stands for the secret.
        let secrets = Secrets::from_environment(&["PATH".to_owned()], None).unwrap();
        let secret = std::env::var("PATH").unwrap();
        let cause = io::ErrorKind::NotFound.into();
        let inner = Error::from(StageProgramError::CannotStart { program: secret.clone(), source: cause });

        let masked = Error::from(MaskedError::new(inner.clone().at(&secret), &secrets));

        assert_eq!(masked.to_string(), "[secret PATH]: cannot run [secret PATH]: entity not found");
        assert!(!format!("{masked:?}").contains(&secret));
        assert_eq!(masked.kind(), ErrorKind::Unavailable);
        assert!(inner.relayed().hint.is_some());
        assert_eq!(masked.relayed().hint, inner.relayed().hint);
        assert!(masked.fact::<StageProgramError>().is_some());
    }

    #[test]
    fn the_hint_of_a_masked_error_hides_the_secret_too() {
        let secrets = Secrets::from_environment(&["PATH".to_owned()], None).unwrap();
        let hint = Some(format!("it has the column {}", std::env::var("PATH").unwrap()));
        let inner = Relayed { kind: ErrorKind::BadInput, message: "no such column".to_owned(), hint };
        let masked = Error::from(MaskedError::new(inner.into(), &secrets));
        assert_eq!(masked.relayed().hint.unwrap(), "it has the column [secret PATH]");
    }

    #[test]
    fn an_ending_names_the_code_or_the_signal() {
        assert_eq!(ending(ExitStatus::from_raw(3 << 8)), "exited with code 3");
        assert_eq!(ending(ExitStatus::from_raw(9)), format!("was ended by {}", signals::name(9)));
    }
}
