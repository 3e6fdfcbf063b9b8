//! `profile-audit`: holds the extracts of a Slurm profile against each other.

use crate::{
    base::{error::Result, settings::Invalid},
    formats::{exhibit::Exhibit, profile::audit::Files},
    stage::{Context, Outputs, Stage, Traits},
};

impl Stage for Files {
    fn traits(&self) -> Traits {
        Traits { outputs: Outputs::None, ..Traits::default() }
    }

    fn inputs(&self) -> Vec<&str> {
        self.paths()
    }

    fn validate(&self) -> Result<(), Invalid> {
        Files::validate(self)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let read = |position| {
            context.input(position).and_then(|input| Exhibit::read(&input.place, &input.scan.artifact.path))
        };
        let exhibits = (0..self.paths().len()).map(read).collect::<Result<Vec<_>>>()?;
        let findings = self.audit(&exhibits)?;
        context.store_all(exhibits.iter().map(|file| file.bytes.as_slice()))?;
        context.emit(findings.event(&exhibits));
        findings.verdict()
    }
}
