//! Pipeline files: reading them, ordering their stages, and running what is not up to date. A command that is
//! recorded by itself is defined here too, since it is a stage with no file.

mod cluster;
mod command_stage;
pub mod contract;
mod definition;
mod dvc;
mod error;
mod expand;
mod file_text;
mod focus;
mod forecast;
mod graph;
mod inspector;
mod link;
mod mixed;
mod parameters;
mod parse;
mod placeholders;
mod remarks;
mod retire;
mod revert;
mod room;
mod run;
mod schedule;
mod schema;
mod standing;
mod starter;
mod status;
mod steps;
mod sweep;
mod tried;

pub use cluster::StageOrder;
pub use command_stage::{CommandStage, CommandStageError, record_command};
pub use definition::{OutputDefinition, StageDefinition, StageDefinitionError};
pub use dvc::{DvcImport, DvcImportError};
pub use error::{ExperimentError, PipelineFileError, PipelineRunError, StageOrderingError, TableShape};
pub use forecast::StageForecast;
pub use inspector::Inspector;
pub use mixed::MixedVersions;
pub use remarks::StageRemarks;
pub use retire::{RetireError, retire};
pub use revert::Reversion;
pub use run::{Observer, PipelineRun, RunSummary, StageOutcome, StageSummary, recorder};
pub use schema::schema;
pub use standing::StageStanding;
pub use starter::write_starter;
pub use status::{ProjectStatus, StatusError, status};
pub use steps::{Pipeline, PipelineStep};
pub use tried::TriedAssignment;

/// The name under which a pipeline file is found without `--file`.
pub const FILE_NAME: &str = "stagelog.toml";
