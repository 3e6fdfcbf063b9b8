//! Pipeline files: reading them, ordering their stages, and running what is not up to date.

mod cluster;
pub mod contract;
mod definition;
mod file_text;
mod graph;
mod parse;
mod schedule;
mod schema;
mod status;

use std::path::{Path, PathBuf};

use ledger_schema::{StageName, StagePath, body::Requirements};
use stagelog_replay::protocol;

pub use cluster::{Dispatch, Order};
pub use definition::StageDefinition;
pub use schedule::{Ended, Observer, Options, Outcome};
pub use schema::schema;
pub use status::{Inspector, Standing};

use crate::{
    base::{
        error::{Error, Result},
        os::files,
        project::Project,
    },
    stage::{Job, LOCK},
};

pub const FILE_NAME: &str = "stagelog.toml";
/// What `init --starter` writes.
pub const STARTER: &str = include_str!("starter.toml");

pub struct Pipeline {
    pub path: StagePath,
    /// Checked once, before the first stage that has to run.
    pub requirements: Requirements,
    /// In file order, except that each comes after all that it needs.
    pub steps: Vec<Step>,
}

pub struct Step {
    pub job: Job,
    /// The positions of the steps that must succeed first.
    pub needs: Vec<usize>,
}

impl Pipeline {
    /// The nearest pipeline file in `folder` or above it.
    pub fn nearest(folder: &Path) -> Option<PathBuf> {
        // A ledger marks the top of a project. What lies above belongs to another.
        let top = folder.ancestors().position(|above| above.join(files::OWN_PREFIX).is_dir());
        folder
            .ancestors()
            .take(top.map_or(usize::MAX, |top| top + 1))
            .map(|above| above.join(FILE_NAME))
            .find(|file| file.is_file())
    }

    pub fn load(file: &Path, project: &Project) -> Result<Self> {
        let text = files::read_text(file)?;
        let path = project.name_of(file)?;
        let source = file_text::FileText { path: &path, text: &text };
        let parse::Document { stages, requirements } = source.document(project)?;
        Ok(Self { steps: graph::order(stages, &source)?, requirements, path })
    }

    pub fn names(&self) -> impl Iterator<Item = &StageName> {
        self.steps.iter().map(|step| &step.job.name)
    }

    /// Whether a step must wait for `other`, a lock: a download that overtook one would lose its phase for good.
    fn locks_before(&self, other: usize, step: usize) -> bool {
        other < step
            && self.steps[other].job.spec.kind == LOCK
            && protocol::downloads(&self.steps[step].job.spec)
    }

    /// The positions of the named stages and of all that they need, or with no names, of all.
    pub fn select(&self, names: &[String]) -> Result<Vec<usize>> {
        let mut wanted = vec![names.is_empty(); self.steps.len()];
        for name in names {
            let position = self.names().position(|known| known.as_str() == name).ok_or_else(|| {
                Error::bad_input(format!("{} has no stage {name:?}", self.path))
                    .suggest(name, self.names().map(StageName::as_str))
            })?;
            wanted[position] = true;
        }
        for (position, step) in self.steps.iter().enumerate().rev() {
            if wanted[position] {
                step.needs.iter().for_each(|&need| wanted[need] = true);
            }
        }
        Ok((0..wanted.len()).filter(|&position| wanted[position]).collect())
    }
}
