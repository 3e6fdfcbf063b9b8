//! Pipeline files: reading them, ordering their stages, and running what is not up to date. A command that is
//! recorded by itself is defined here too, since it is a stage with no file.

mod cluster;
mod command_stage;
pub mod contract;
mod definition;
mod drift;
mod error;
mod file_text;
mod graph;
mod mixed;
mod parse;
mod remarks;
mod retire;
mod run;
mod schedule;
mod schema;
mod starter;
mod status;
mod steps;

pub use cluster::StageOrder;
pub use command_stage::{CommandStage, CommandStageError, record_command};
pub use definition::{OutputDefinition, StageDefinition, StageDefinitionError};
pub use error::{PipelineFileError, PipelineRunError, StageOrderingError, TableShape};
pub use mixed::MixedVersions;
pub use remarks::StageRemarks;
pub use retire::{RetireError, retire};
pub use run::{Observer, PipelineRun, RunSummary, StageOutcome, StageSummary, recorder};
pub use schema::schema;
pub use starter::write_starter;
pub use status::{Inspector, ProjectStatus, StageForecast, StageStanding, StatusError, status};
pub use steps::{Pipeline, PipelineStep};

/// The name under which a pipeline file is found without `--file`.
pub const FILE_NAME: &str = "stagelog.toml";
