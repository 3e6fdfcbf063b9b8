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
        let mut extracts = Vec::new();
        for position in 0..self.paths().len() {
            let input = context.input(position)?;
            extracts.push(LoadedFile::read(&input.place, &input.scan.artifact.path)?);
        }
        let findings = self.audit(&extracts)?;
        // The findings and their evidence are recorded before the verdict, so that a failed audit keeps them.
        context.store_all(extracts.iter().map(|file| file.bytes.as_slice()))?;
        context.emit(findings.event(&extracts));
        findings.verdict()
    }
}
