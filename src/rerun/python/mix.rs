//! Lets an experiment run in a copy of the chosen conda environment, in which some packages are as they were recorded.

use std::{collections::BTreeSet, sync::Arc};

use super::{ChosenPython, PythonSource, StagePython};
use crate::{
    base::error::Result,
    host::python::{Interpreter, PythonError, conda_copy::CondaCopy},
};

/// One arrangement of the copy. All mixes of a stage share that copy, so only one can be in use at a time.
#[derive(Clone)]
pub struct CondaMix {
    copy: Arc<CondaCopy>,
    /// The stage's Python, with the copy in place of the chosen environment.
    python: Arc<StagePython>,
    undone: BTreeSet<String>,
}

impl CondaMix {
    /// Fills the `copy` of the environment that was `chosen` for a stage. Returns the mix in which nothing is undone.
    pub fn new(copy: CondaCopy, stage: &StagePython, chosen: &ChosenPython) -> Result<Self> {
        copy.fill()?;
        let prefix = copy.prefix();
        let mut chosen = chosen.clone();
        chosen.interpreter =
            Interpreter::in_prefix(&prefix).ok_or(PythonError::NotAPython { path: prefix })?;
        if chosen.used.source == PythonSource::Recorded {
            // The command no longer finds its Python by itself, and has to be led there.
            chosen.used.source = PythonSource::Given;
        }
        let python = StagePython {
            recorded: stage.recorded.clone(),
            recorded_lock: stage.recorded_lock.clone(),
            chosen: Some(chosen),
            stand_in: stage.stand_in.with_file_name("python-of-copy"),
        };
        python.write_stand_in()?;
        Ok(Self { copy: Arc::new(copy), python: Arc::new(python), undone: BTreeSet::new() })
    }

    /// Returns the mix in which just the packages with these names are as they were recorded.
    pub fn undoing(&self, names: BTreeSet<String>) -> Self {
        Self { undone: names, ..self.clone() }
    }

    /// Puts this mix's packages into the copy, and returns the Python that has them.
    pub fn arrange(&self) -> Result<&StagePython> {
        self.copy.arrange(&self.undone)?;
        Ok(&self.python)
    }
}
