//! Hashes a stage's inputs before it runs, and checks afterwards that they have not changed.

use ledger_schema::StagePath;
use rayon::prelude::*;
use stagelog_replay::{compare, freshness};

use super::{Execution, Input, StageInputError};
use crate::{
    base::{
        error::Result,
        notice,
        os::{files::os_path, signals::SignalError},
    },
    store::objects::{Scan, Scanner},
};

impl Execution<'_> {
    /// Hashes the inputs of the spec, then those that the first one refers to, and then those that
    /// [`super::Job::find_inputs`] finds.
    pub(super) fn scan_inputs(&self) -> Result<Vec<Scan>> {
        let spec = &self.job.spec;
        let batch = self.objects.batch();
        let selection = self.workspace.input_selection(spec)?;
        let scanner = self.scanner(&selection, &batch);

        let mut inputs: Vec<Scan> =
            spec.inputs.par_iter().map(|path| self.scan_input(path, scanner)).collect::<Result<_>>()?;
        if let Some(first) = inputs.first() {
            let referred = self.scan_referred_inputs(first, scanner)?;
            inputs.extend(referred);
        }

        let may_wait = self.is_recorded();
        let mut found_paths = self.job.find_inputs(self.workspace, may_wait)?;
        for input in &inputs {
            found_paths.remove(&input.artifact.path);
        }
        let found: Vec<Scan> =
            found_paths.par_iter().map(|path| self.scan_input(path, scanner)).collect::<Result<_>>()?;
        inputs.extend(found);

        // A replay's inputs may come from other reruns, and what it has signed is checked when it is judged.
        if self.is_recorded() {
            let parameter_files = spec.parameter_files();
            for input in inputs.iter().filter(|input| parameter_files.contains(&input.artifact.path)) {
                self.check_parameters_in(&input.artifact)?;
                // Even a stage that stores nothing keeps these, because a replay needs them as this run saw them.
                batch.put_file(&self.located(input).place, &input.artifact.object())?;
            }
        }
        batch.commit()?;
        Ok(inputs)
    }

    fn scan_input(&self, path: &StagePath, scanner: Scanner<'_>) -> Result<Scan> {
        let place = self.workspace.locate(path);
        match scanner.scan(path, &place)? {
            Some(scan) => Ok(scan),
            None => Err(StageInputError::Missing { path: path.clone(), is_link: place.is_symlink() }.into()),
        }
    }

    /// Hashes the files that the first input names, if the kind has such inputs.
    fn scan_referred_inputs(&self, first: &Scan, scanner: Scanner<'_>) -> Result<Vec<Scan>> {
        let Some(hook) = self.job.declaration().referred_inputs else { return Ok(Vec::new()) };
        let referrer = &first.artifact.path;
        let mut scans = Vec::new();
        for path in hook.referred_inputs(&self.located(first))? {
            let path = self.workspace.name(&self.job.spec.folder.join(&path)?);
            let scan = self
                .scan_input(&path, scanner)
                .map_err(|source| StageInputError::Referred { referrer: referrer.clone(), source })?;
            scans.push(scan);
        }
        Ok(scans)
    }

    /// Pairs a hashed input with its place on this host.
    pub(super) fn located<'s>(&self, scan: &'s Scan) -> Input<'s> {
        Input { place: self.workspace.locate_as_read(&scan.artifact.path), scan }
    }

    /// Describes each link in an input folder that leads to something which no input holds.
    pub(super) fn loose_links(&self) -> Vec<String> {
        let real_inputs: Vec<_> =
            self.inputs.iter().filter_map(|input| self.located(input).place.canonicalize().ok()).collect();
        let mut loose = Vec::new();
        for input in &self.inputs {
            let folder = &input.artifact.path;
            for (name, _) in input.links() {
                let link = self.workspace.locate(folder).join(os_path(name));
                if let Ok(target) = link.canonicalize()
                    && !real_inputs.iter().any(|real_input| target.starts_with(real_input))
                {
                    loose.push(format!("{folder}/{name} to {}", target.display()));
                }
            }
        }
        loose
    }

    /// Says whether an input is a parameter file that still has the stage's values. Its other keys may be edited at any
    /// time.
    fn has_same_parameters(&self, before: &Scan) -> bool {
        let path = &before.artifact.path;
        if !self.job.spec.reads_only_keys_of(path) {
            return false;
        }
        let Ok(selection) = self.workspace.input_selection(&self.job.spec) else { return false };
        match Scanner::new(&selection).scan(path, &self.workspace.locate(path)) {
            Ok(Some(now)) => self.check_parameters_in(&now.artifact).is_ok(),
            Ok(None) | Err(_) => false,
        }
    }

    /// Says whether an input is not as it was hashed, or cannot be hashed again.
    pub(super) fn has_changed_inputs(&self) -> bool {
        let Ok(selection) = self.workspace.input_selection(&self.job.spec) else { return true };
        self.inputs.iter().any(|before| {
            if self.has_same_parameters(before) {
                return false;
            }
            let place = self.workspace.locate(&before.artifact.path);
            if before.is_untouched(&selection, &place) {
                return false;
            }
            match Scanner::new(&selection).scan(&before.artifact.path, &place) {
                Ok(after) => {
                    !Scan::changes_besides_caches(&before.artifact, after.as_ref(), self.objects).is_empty()
                }
                // Nothing is hashed once this process is asked to stop. The next run hashes the inputs anyway.
                Err(error) => error.fact::<SignalError>().is_none(),
            }
        })
    }

    /// Fails if an input changed while the stage ran, since the record would then not say what the stage read.
    pub(super) fn check_inputs_unchanged(&self) -> Result<()> {
        let spec = &self.job.spec;
        let selection = self.workspace.input_selection(spec)?;
        // The inputs of a replay are copies, which the stage may change.
        if !self.is_recorded() {
            return Ok(());
        }
        self.check_still_covered()?;
        for before in self.inputs.iter().filter(|before| !self.has_same_parameters(before)) {
            let path = &before.artifact.path;
            let place = self.workspace.locate(path);
            // An input that is also an output is meant to change. Unchanged metadata spares a second hash.
            if freshness::is_rewritten(spec, &before.artifact) || before.is_untouched(&selection, &place) {
                continue;
            }
            let after = Scanner::new(&selection).scan(path, &place)?;
            let changes = Scan::changes_besides_caches(&before.artifact, after.as_ref(), self.objects);
            if changes.is_empty() {
                continue;
            }
            let only_grew = changes.iter().all(|change| change.what == compare::ADDED);
            let error = StageInputError::Changed { changes };
            // A folder that was only guessed to be an input may well be where the command writes.
            if only_grew && self.job.guessed_folders.contains(path) {
                notice::warn(format_args!("{error}; if the command writes there, declare that with --out"));
            } else {
                return Err(error.into());
            }
        }
        Ok(())
    }
}
