//! Hints for the errors of the layer `pipeline`.

use super::closest;
use crate::{
    base::error::Hint,
    kinds,
    pipeline::{
        CommandStageError, DvcImportError, ExperimentError, PipelineFileError, PipelineRunError, RetireError,
        StageDefinitionError, StageOrderingError, StatusError, TableShape, contract::ContractError,
    },
};

impl Hint for PipelineFileError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Syntax { line, .. } if line.contains(['“', '”', '‘', '’', '\u{a0}']) => {
                Some("an editor put curly quotes or a no-break space there; retype them".into())
            }
            Self::Syntax { line, .. } => Some(format!("that line is not valid TOML: {}", line.trim())),
            Self::TooManyValues => Some("name a folder or a pattern in place of a long list".into()),
            Self::NoStages => Some(how_to_write(TableShape::Stage).into()),
            Self::NotATable { expected, .. } => Some(how_to_write(*expected).into()),
            Self::UnknownKey { key, known } => closest(key, known),
            Self::UnknownKind { kind } => closest(kind, kinds::KINDS),
            Self::MissingKey { .. } | Self::NoRunOrKind | Self::WrongType { .. } | Self::NotAName { .. } => {
                None
            }
        }
    }
}

fn how_to_write(table: TableShape) -> &'static str {
    match table {
        TableShape::Stage => "each stage is a table named [stage.NAME]",
        TableShape::Require => r#"write it as require = { host = "gpu-07" }"#,
        TableShape::FreeDisk => r#"write it as free_disk = { "." = "50 GiB" }"#,
        TableShape::Slurm => r#"write it as slurm = { cpus = 8, memory = "32 GiB", time = "2h" }"#,
        TableShape::Rule => r#"write it as rules = [{ stage = "evaluate", metric = "accuracy", min = 0.9 }]"#,
    }
}

impl Hint for ExperimentError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::UnknownPlaceholder { name, known } => {
                let cure = "list it under `params`, or write {{{{ for two braces that are text";
                return closest(name, known).filter(|choice| choice.ends_with('?')).or(Some(cure.into()));
            }
            Self::UnknownSweep { name, known } | Self::UnusedKey { key: name, known } => {
                return closest(name, known);
            }
            Self::AmbiguousPlaceholder { .. } => "list that key for only one of them",
            Self::NoWord { .. } => "name one value in it, as in {{model.depth}} or {{seeds.0}}",
            Self::UnsafePlace { .. } => "give it to the script as a variable, with `env`",
            Self::UnquotedFileName => r#"write it as params = { "params.yaml" = ["train.lr"] }"#,
            Self::PythonParameters { .. } => "list it under `in`, or move its values to such a file",
            Self::TooManyParameters => "list fewer keys, or list the whole file under `in`",
            Self::NoAxes | Self::BadAxis { .. } => {
                r#"write it as matrix = { seed = [0, 1, 2], depth = "params.yaml:depths" }"#
            }
            Self::TooManyPoints => "split the sweep, or let one command loop over an axis",
            Self::RepeatedPoint { .. } => {
                "list each value once, or name the values, as in { small = 1, large = 2 }"
            }
            Self::WorkdirOutside { .. } => "let the command change to it, with cd",
            Self::EmptyRule => how_to_write(TableShape::Rule),
            Self::KeyInTwoFiles { key, files } => {
                return Some(format!("name the file, as in {}:{key}=…", files[0]));
            }
            Self::WrittenParameters { .. } => "set a parameter of that stage instead",
        };
        Some(hint.into())
    }
}

impl Hint for DvcImportError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::AlreadyThere => Some("move it out of the way, and try again".into()),
            Self::Undefined { name, known } => closest(name, known),
            Self::NoStages | Self::NoWord { .. } | Self::Malformed { .. } => {
                Some("check that `dvc stage list` reads that file".into())
            }
        }
    }
}

impl Hint for StageOrderingError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::SharedOutput { .. } => Some("give each stage outputs of its own".into()),
            Self::UnknownName { name, known, .. } => closest(name, known),
            Self::RepeatedName { .. } => Some("rename one of them".into()),
            Self::NotALock { .. } => None,
            Self::NotAnImage { name, known } => {
                // A reference such as `python:3.12` is no slip in the name of a stage.
                let is_reference = name.contains([':', '/']);
                if is_reference || known.is_empty() {
                    Some(format!("add a stage with kind = \"image\" and ref = {name:?}, and name that stage"))
                } else {
                    closest(name, known)
                }
            }
            Self::Cycle { .. } => Some("a stage cannot read what it, or a stage after it, writes".into()),
        }
    }
}

impl Hint for StageDefinitionError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::OverlappingOutputs { .. } => "declare each file once",
            Self::BadSecretName { .. } => "export its value",
            Self::RecordedSecret { .. } => "declare it only as a secret",
            Self::BadContract { .. } | Self::BadVariableName { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for PipelineRunError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::UnknownStage { name, known, .. } => closest(name, known),
            Self::NameTaken { .. } => Some(
                "rename one of them, or give this folder a ledger of its own with `stagelog init`".into(),
            ),
            Self::ChangedSinceSubmitted { .. } | Self::PathsChanged => Some("run it again".into()),
            Self::FrozenWithoutOutput { stage, .. } => {
                Some(format!("run `stagelog restore {stage}`, or `stagelog run --force {stage}`"))
            }
            Self::StaleJudge { stage } => Some(format!("run `stagelog run --force {stage}`")),
            Self::EarlierJobAtWork { job_id } => Some(format!("wait for that, or run `scancel {job_id}`")),
        }
    }
}

impl Hint for CommandStageError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NoSuchOutput { .. } => Some("declare it with --out".into()),
            Self::ComparedByBehaviour => None,
        }
    }
}

impl Hint for RetireError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::InPipeline { .. } => Some("remove it from that file, and run the pipeline".into()),
        }
    }
}

impl Hint for StatusError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::UnknownStage { name, known } => closest(name, known),
        }
    }
}

impl Hint for ContractError {
    fn hint(&self) -> Option<String> {
        // clap shows these errors too, and it shows no hint. So each message says itself what to write.
        None
    }
}
