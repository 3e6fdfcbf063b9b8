//! The executor: hashes a stage's inputs, lets its kind work, and then checks and stores what it wrote.

use std::{collections::BTreeSet, mem, path::Path};

use ledger_schema::{
    StagePath,
    body::{Evidence, ImageResolved, Spec},
};
use serde_json::Value;
use stagelog_replay::history::Success;

use super::{
    Context, Job, Outcome, Products, Recording, RunOptions, StageInputError, Workspace,
    logs::{self, StoredLogs},
    outputs::OldOutputs,
};
use crate::{
    base::{
        error::Result,
        os::{files::ListingRequest, process, signals},
    },
    host::{
        arithmetic::Calculator,
        runners::{Echo, Launch, Logs, Usage},
    },
    store::objects::{Batch, Objects, Scan, Scanner, Secrets, Selection},
};

/// Whether a run is the original or a replay of it.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Record(&'a Recording<'a>),
    /// The run repeats this success, whose files are in this store. Nothing is stored but evidence, and the
    /// inputs are copies that the stage may change.
    Replay(&'a Success, &'a Objects),
}

/// What one run of a job has, besides its files.
pub struct RunSetup<'a> {
    pub purpose: Purpose<'a>,
    pub run_options: &'a RunOptions,
    /// The image in which the stage's commands run. Without one, they run on this host.
    pub image: Option<&'a ImageResolved>,
    /// The user's own project, from which libraries may be loaded.
    pub trusted_project: Option<&'a Path>,
}

/// A stage whose inputs are hashed and stored, and that has not run yet.
pub struct Execution<'a> {
    pub(super) job: &'a Job,
    pub(super) workspace: &'a Workspace,
    pub(super) objects: &'a Objects,
    pub(super) secrets: Secrets,
    pub(super) setup: RunSetup<'a>,
    pub(super) inputs: Vec<Scan>,
    /// The calculator starts before the stage, so that the record has the device that was really used.
    pub(super) calculator: Option<Calculator>,
    /// What to list when the stage's command has ended, so that a later run can resume.
    pub(super) listing: Option<ListingRequest>,
    /// The files that the workspace's covers lay over when the inputs were hashed.
    pub(super) covered_files: Vec<Option<(u64, u64)>>,
}

impl<'a> Execution<'a> {
    /// Hashes the job's inputs, and stores them if the run is to be recorded.
    pub fn prepare(
        job: &'a Job,
        workspace: &'a Workspace,
        objects: &'a Objects,
        secrets: Secrets,
        setup: RunSetup<'a>,
    ) -> Result<Self> {
        check_no_secret(&job.spec, &secrets)?;
        let calculator = if job.declaration().computes {
            Some(Calculator::start(setup.run_options.backend, setup.run_options.device)?)
        } else {
            None
        };
        let covered_files = workspace.covered_files();
        let mut execution = Self {
            job,
            workspace,
            objects,
            secrets,
            setup,
            inputs: Vec::new(),
            calculator,
            listing: None,
            covered_files,
        };
        execution.inputs = execution.scan_inputs()?;
        Ok(execution)
    }

    /// Returns the inputs of the spec in their order, and then those that were found.
    pub fn inputs(&self) -> &[Scan] {
        &self.inputs
    }

    /// Runs the stage, then checks and stores what it wrote.
    pub fn run(&self, launch: &Launch, echo: Echo<'_>) -> Outcome {
        self.run_instead(launch, echo, |context| self.job.kind.run(context))
    }

    /// Does what [`Self::run`] does, with `work` in the place of the stage's kind.
    pub(super) fn run_instead(
        &self,
        launch: &Launch,
        echo: Echo<'_>,
        work: impl FnOnce(&mut Context<'_>) -> Result<()>,
    ) -> Outcome {
        // Noting the old outputs may involve a wait, so it comes before the context starts the stage's clock.
        let old_outputs = OldOutputs::note(self.job, self.workspace);
        let mut context = Context::new(self, launch, echo);
        let worked = match old_outputs {
            // A stage that was asked to stop may have ended early without an error.
            Ok(old_outputs) => work(&mut context).and_then(|()| signals::check()).map(|()| old_outputs),
            Err(error) => Err(error),
        };
        let mut evidence = self.measure(&context);

        // An output may soon have no other copy, so the store's is not taken on trust.
        let batch = self.objects.checking_batch();
        let mut products =
            worked.and_then(|old_outputs| self.take_outputs(&mut context, old_outputs, &batch));
        // A failed stage keeps its logs, but none of what it wrote.
        let batch = if products.is_ok() { batch } else { self.objects.batch() };
        match self.commit_with_logs(batch, mem::take(&mut context.logs)) {
            Ok(logs) => {
                evidence.stdout = logs.stdout;
                evidence.stderr = logs.stderr;
            }
            Err(error) if products.is_ok() => products = Err(error),
            // The stage's own failure says more than the failure to keep its logs.
            Err(_) => {}
        }

        let result = products.map_err(|error| context.failure(error));
        Outcome { result, reports: context.reports, evidence, reused: context.reused }
    }

    /// Returns the time and memory that the stage has used.
    fn measure(&self, context: &Context<'_>) -> Evidence {
        let mut evidence = Evidence::builder().wall_ms(context.began.elapsed().as_millis() as u64).build();
        let usage = context.usage.unwrap_or_else(|| self.own_usage());
        evidence.cpu_ms = usage.cpu_ms;
        evidence.peak_memory_bytes = usage.peak_memory_bytes;
        evidence
    }

    /// Returns the usage of a stage that started no program, and so did its work in this process or the calculator.
    fn own_usage(&self) -> Usage {
        let calculator_bytes = self.calculator.as_ref().and_then(Calculator::peak_memory_bytes);
        let own_bytes = process::peak_memory_bytes(std::process::id());
        Usage { cpu_ms: None, peak_memory_bytes: own_bytes.max(calculator_bytes) }
    }

    /// Moves the outputs to their places, hashes them and adds them to `batch`.
    fn take_outputs(
        &self,
        context: &mut Context<'_>,
        old: OldOutputs,
        batch: &Batch<'_>,
    ) -> Result<Products> {
        // This check comes first, so that outputs made from a changing input replace nothing.
        self.check_inputs_unchanged()?;
        context.publish()?;
        let spec = &self.job.spec;
        for output in &spec.outputs {
            self.workspace.confine(&output.path)?;
        }
        let selection = self.workspace.output_selection(spec)?;
        let recorded = match self.setup.purpose {
            Purpose::Replay(run, _) => run.finished.outputs.as_slice(),
            Purpose::Record(_) => &[],
        };
        let products = old.collect(spec, recorded, self.workspace, self.scanner(&selection, batch))?;
        let metrics = self.read_metrics(&products.outputs)?;
        Ok(Products { warnings: mem::take(&mut context.warnings), metrics, ..products })
    }

    fn commit_with_logs(&self, batch: Batch<'_>, logs: Logs) -> Result<StoredLogs> {
        let stored = logs::store_masked(logs, &batch, &self.secrets, self.objects.scratch())?;
        batch.commit()?;
        Ok(stored)
    }

    pub(super) fn is_recorded(&self) -> bool {
        matches!(self.setup.purpose, Purpose::Record(_))
    }

    /// Returns a scanner that refuses secrets, and adds to `batch` as much as this run stores.
    pub(super) fn scanner<'s>(&'s self, selection: &'s Selection, batch: &'s Batch<'s>) -> Scanner<'s> {
        let stores_manifests = self.is_recorded();
        let stores_contents = self.is_recorded() && !self.job.spec.no_store;
        Scanner {
            selection,
            secrets: Some(&self.secrets),
            manifests: stores_manifests.then_some(batch),
            contents: stores_contents.then_some(batch),
            stat_cache: self.workspace.stat_cache_to_feed(),
        }
    }

    /// Returns, for each output, the deepest folder on its path that exists. A replay makes these first.
    pub(super) fn output_folders(&self) -> Vec<StagePath> {
        let outputs = self.job.spec.outputs.iter();
        let folders: BTreeSet<_> = outputs.filter_map(|output| self.deepest_folder(&output.path)).collect();
        folders.into_iter().collect()
    }

    fn deepest_folder(&self, output: &StagePath) -> Option<StagePath> {
        let mut path = output.clone();
        while path != StagePath::project() {
            if self.workspace.locate(&path).is_dir() {
                return Some(path);
            }
            path = path.join("..").ok()?;
        }
        None
    }
}

/// Refuses a spec that holds the value of a secret, since a spec goes into the ledger as it is.
fn check_no_secret(spec: &Spec, secrets: &Secrets) -> Result<()> {
    let in_params = spec.params.values().flat_map(strings_in);
    let in_variables = spec.variables.values().flatten().map(String::as_str);
    let in_parameters = spec.parameters.iter().flat_map(|parameter| strings_in(&parameter.value));
    for text in in_params.chain(in_variables).chain(in_parameters) {
        if let Ok(Some(name)) = secrets.find_in(text.as_bytes()) {
            return Err(StageInputError::SecretInSpec { name: name.to_owned() }.into());
        }
    }
    Ok(())
}

fn strings_in(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Object(fields) => fields.values().flat_map(strings_in).collect(),
        Value::Array(items) => items.iter().flat_map(strings_in).collect(),
        Value::Null | Value::Bool(_) | Value::Number(_) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::spec;

    #[test]
    fn a_secret_is_refused_at_any_depth_of_a_spec() {
        // A test must not set variables, so one that is always set stands for the secret.
        let secrets = Secrets::from_environment(&["PATH".to_owned()], None).unwrap();
        let secret = std::env::var("PATH").unwrap();
        assert!(check_no_secret(&spec(&[], &[]), &secrets).is_ok());

        let mut in_params = spec(&[], &[]);
        in_params.params.insert("run".into(), serde_json::json!({ "argv": [1, format!("--key={secret}")] }));
        let mut in_variables = spec(&[], &[]);
        in_variables.variables.insert("KEY".into(), Some(secret));
        for spec in [in_params, in_variables] {
            let error = check_no_secret(&spec, &secrets).unwrap_err();
            assert!(matches!(error.fact(), Some(StageInputError::SecretInSpec { name }) if name == "PATH"));
        }
    }
}
