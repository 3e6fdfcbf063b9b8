//! Turns the trace of a command into inputs and outputs.

mod notices;
mod uses;

use std::path::PathBuf;

use ledger_schema::{
    StagePath,
    body::{Borrowed, Environment, Output, StageStarted, Trace},
};
use rayon::prelude::*;

pub use uses::is_private;

use self::uses::{TracedFiles, TracedUses};
use super::{Execution, StageInputError, outputs, outside};
use crate::{
    base::error::Result,
    host::{environment::belongings::Installations, runners::trace::Traced},
    store::objects::{Scan, Scanner},
};

/// What a trace adds to what the user declared.
pub struct TraceFindings {
    /// The run's `stage.started`, as it would have been had all this been declared.
    pub started: StageStarted,
    pub inputs: Vec<Scan>,
    pub outputs: Vec<Scan>,
}

impl Execution<'_> {
    /// Hashes and stores what the command used and did not declare, and tells the user.
    pub(super) fn complete_from_trace(
        &self,
        mut started: StageStarted,
        terms: &Trace,
        traced: &Traced,
    ) -> Result<TraceFindings> {
        let spec = &self.job.spec;
        let uses = TracedUses::sort(traced, spec, self.workspace, &mut started.environment.toolchains)?;
        let mut files = uses.undeclared_files()?;
        // Parameter files, and what patterns match, are declared too.
        files.read.retain(|path| self.inputs.iter().all(|input| input.artifact.path != *path));
        notices::tell(&uses, &files, &traced.blind);
        let outside_uses = self.outside_uses(&started.environment, traced);
        notices::warn_of_outside_uses(&outside_uses, |text| self.secrets.masked(text));

        // Whoever declares outputs has chosen what counts, and the rest may be logs.
        let new_outputs = if spec.outputs.is_empty() { written_outputs(&files, terms) } else { Vec::new() };
        started.spec.outputs.extend(new_outputs.iter().cloned());

        let batch = self.objects.batch();
        // The new outputs are in this spec, and so are no part of any input folder.
        let input_selection = self.workspace.input_selection(&started.spec)?;
        let output_selection = self.workspace.output_selection(spec)?;
        let input_scanner = self.scanner(&input_selection, &batch);
        let output_scanner = self.scanner(&output_selection, &batch);
        let inputs: Vec<Scan> = files
            .read
            .par_iter()
            .map(|path| scan_as_read(path, &uses, input_scanner))
            .collect::<Result<_>>()?;
        let outputs = new_outputs
            .par_iter()
            .map(|output| outputs::scan(output, None, self.workspace, output_scanner))
            .collect::<Result<_>>()?;
        batch.commit()?;

        started.folders.extend(uses.expected_folders(&files));
        started.folders.sort();
        started.folders.dedup();
        started.spec.inputs.extend(files.read);
        // The spec's own inputs come before those that were found for it.
        let declared = spec.inputs.len();
        started.inputs.splice(declared..declared, inputs.iter().map(|input| input.artifact.clone()));
        if let Some(trace) = &mut started.trace {
            trace.complete = true;
        }
        Ok(TraceFindings { started, inputs, outputs })
    }

    /// Returns what the command used outside its project, beyond its environment and its declared inputs.
    fn outside_uses(&self, environment: &Environment, traced: &Traced) -> Vec<Borrowed> {
        let spec = &self.job.spec;
        let mut variables = environment.variables.clone();
        variables
            .extend(spec.variables.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))));
        let programs: Vec<PathBuf> =
            environment.executables.iter().map(|program| program.path.clone().into()).collect();
        let toolchains: Vec<_> =
            environment.toolchains.iter().map(|folder| self.workspace.locate(folder)).collect();
        let installations =
            Installations::find(&variables, &programs, &toolchains, &[self.workspace.root().into()]);

        let mut declared: Vec<_> = spec.inputs.iter().map(|input| self.workspace.locate(input)).collect();
        declared.extend(self.workspace.ledger_folders().iter().cloned());
        let located: Vec<_> = environment.toolchains.iter().cloned().zip(toolchains).collect();
        let mut uses = outside::files_used(traced, &installations, &declared, &located);
        uses.extend(outside::contacts(traced.contacts.iter().filter(|contact| contact.may_answer)));
        uses
    }
}

/// Makes an output of each path that the command wrote, with the contract that the user gave for all.
fn written_outputs(files: &TracedFiles, terms: &Trace) -> Vec<Output> {
    let output = |path: &StagePath| {
        Output::builder().path(path.clone()).compare(terms.compare).volatile(terms.volatile.clone()).build()
    };
    files.written.iter().map(output).collect()
}

fn scan_as_read(path: &StagePath, uses: &TracedUses<'_>, scanner: Scanner<'_>) -> Result<Scan> {
    match scanner.scan(path, &uses.place_as_read(path))? {
        Some(scan) => Ok(scan),
        None => Err(StageInputError::TracedChanged { path: path.clone() }.into()),
    }
}
