//! `stagelog graph`, which draws a pipeline.

use std::path::PathBuf;

use super::{CommonOptions, exit::Exit, run::PipelineToRun, terminal};
use crate::{
    base::error::Result,
    views::picture::{GraphOutput, PipelinePicture},
};

/// Draw which stages of a pipeline need which
///
/// It reads only the pipeline file and its parameters, so nothing need have run.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog graph --mermaid")]
pub struct GraphArgs {
    /// Only these stages, and those that they need
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// The pipeline file [default: the nearest stagelog.toml upward]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Draw each point of a sweep by itself
    #[arg(long)]
    points: bool,
    /// Print a Mermaid flowchart
    #[arg(long, conflicts_with = "json")]
    mermaid: bool,
}

impl GraphArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let PipelineToRun { pipeline, .. } = PipelineToRun::find(self.file.as_deref(), common)?;
        let selected = pipeline.select(&self.stages)?;
        if common.json {
            terminal::json(&GraphOutput::of(&pipeline, &selected));
            return Ok(Exit::Success);
        }
        let picture = PipelinePicture::of(&pipeline, &selected, self.points);
        for line in if self.mermaid { picture.mermaid() } else { picture.tree() } {
            terminal::line(line);
        }
        Ok(Exit::Success)
    }
}
