//! `profile-audit`: holds the extracts of a Slurm profile against each other.

use crate::{
    base::{error::Result, settings::Invalid},
    formats::{loaded_file::LoadedFile, profile::audit::Files},
    stage::{Context, Declaration, Kind, Outputs},
};

impl Kind for Files {
    fn declaration(&self) -> Declaration<'_> {
        Declaration { inputs: self.paths(), outputs: Outputs::None, ..Declaration::default() }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Files::validate(self)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let read = |position| {
            context
                .input(position)
                .and_then(|input| LoadedFile::read(&input.place, &input.scan.artifact.path))
        };
        let exhibits = (0..self.paths().len()).map(read).collect::<Result<Vec<_>>>()?;
        let findings = self.audit(&exhibits)?;
        context.store_all(exhibits.iter().map(|file| file.bytes.as_slice()))?;
        context.emit(findings.event(&exhibits));
        findings.verdict()
    }
}
