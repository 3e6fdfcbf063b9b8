//! Runs one stage. `run`, `record` and `replay` all come through here, so a replay does exactly
//! what the recording did.

pub mod command_line;
mod contained;
mod context;
mod declaration;
mod displaced;
pub mod hooks;
mod job;
mod judgement;
mod kind;
mod locks;
pub mod logs;
mod outputs;
pub mod preflight;
mod programs;
mod recorder;
mod recording;
pub mod sides;
mod slurm;
mod traced;
mod workspace;

use std::path::{Path, PathBuf};

use ledger_schema::{
    Body, StagePath,
    body::{Cause, Environment, Evidence, ImageResolved, Spec},
};
use rayon::prelude::*;
use stagelog_replay::{compare, freshness, history::Success};

pub use contained::InImage;
pub use context::{Context, Input};
pub use declaration::{AlsoWrites, Declaration, GpuUse, ImageUse, InputSearch, Outputs};
pub use job::{Job, RunOptions};
pub use judgement::{Judgement, Rerun};
pub use kind::{Kind, LOCK, ReadSpec};
pub use recorder::{Recorded, Recorder, pinned_image};
pub use recording::Recording;
pub use traced::is_private;
pub use workspace::Workspace;

use self::outputs::OldOutputs;
use crate::{
    base::{
        error::{Error, Exit, Result},
        notice,
        os::{files::os_path, process, signals},
        text,
    },
    host::{
        arithmetic::Calculator,
        environment,
        runners::{Echo, Launch, Usage},
    },
    store::objects::{Batch, Objects, Scan, Scanner, Secrets, Selection},
};

/// Why a stage did not succeed.
#[derive(Clone, Debug)]
pub struct Failure {
    pub error: Error,
    pub cause: Cause,
    /// How its command ended, if that is the reason.
    pub status: Option<std::process::ExitStatus>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match (signals::check(), error.exit) {
            (Err(error), _) => Self { error, cause: Cause::Interrupted, status: None },
            (_, Exit::BadInput) => Self { error, cause: Cause::BadInput, status: None },
            (_, Exit::Unavailable) => Self { error, cause: Cause::Unavailable, status: None },
            _ => Self { error, cause: Cause::Failed, status: None },
        }
    }
}

/// What came of running a stage.
pub struct Outcome {
    pub result: Result<Products, Failure>,
    /// What the stage emitted. A failed check may have a result worth keeping too.
    pub reports: Vec<Body>,
    pub evidence: Evidence,
    /// It took an earlier result instead of doing its work.
    pub reused: bool,
}

pub struct Products {
    pub outputs: Vec<Scan>,
    pub leftovers: Vec<String>,
}

/// Whether a run is the original or a replay of it.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Record(&'a Recording<'a>),
    /// Nothing is stored but evidence, and the inputs are copies that the stage may spoil.
    Replay(&'a Success, &'a Objects),
}

/// What one run of a job has, besides its files.
pub struct RunSetup<'a> {
    pub purpose: Purpose<'a>,
    pub run_options: &'a RunOptions,
    pub image: Option<&'a ImageResolved>,
    pub trusted_project: Option<&'a Path>,
}

/// A stage whose inputs are hashed and stored, and that has not run yet.
pub struct Execution<'a> {
    job: &'a Job,
    workspace: &'a Workspace,
    objects: &'a Objects,
    secrets: Secrets,
    setup: RunSetup<'a>,
    inputs: Vec<Scan>,
    /// Started first, so that the record has the device that was really used.
    calculator: Option<Calculator>,
}

impl<'a> Execution<'a> {
    pub fn prepare(
        job: &'a Job,
        workspace: &'a Workspace,
        objects: &'a Objects,
        secrets: Secrets,
        setup: RunSetup<'a>,
    ) -> Result<Self> {
        check_no_secret(&job.spec, &secrets)?;
        let RunOptions { backend, device, .. } = *setup.run_options;
        let calculator =
            job.declaration().computes.then(|| Calculator::start(backend, device)).transpose()?;
        let mut execution = Self { job, workspace, objects, secrets, setup, inputs: Vec::new(), calculator };
        let (batch, selection) = (objects.batch(), workspace.input_selection(&job.spec)?);
        let scanner = execution.scanner(&selection, &batch);
        let scan = |path: &StagePath| {
            scanner.scan(path, &workspace.locate(path))?.ok_or_else(|| missing_input(path, workspace))
        };
        let mut inputs: Vec<_> = job.spec.inputs.par_iter().map(scan).collect::<Result<_>>()?;
        if let Some(first) = inputs.first()
            && let Some(hook) = job.declaration().referred_inputs
        {
            let referrer = first.artifact.path.clone();
            for path in hook.referred_inputs(&Input { place: workspace.locate(&referrer), scan: first })? {
                let path = workspace.name(&job.spec.folder.join(&path)?);
                inputs.push(
                    scan(&path)
                        .map_err(|error| error.old_hint(format!("{referrer} refers to it; put it there")))?,
                );
            }
        }
        let mut matches = job.find_inputs(workspace, execution.is_recorded())?;
        for input in &inputs {
            matches.remove(&input.artifact.path);
        }
        inputs.extend(matches.par_iter().map(scan).collect::<Result<Vec<_>>>()?);
        execution.inputs = inputs;
        batch.commit()?;
        Ok(execution)
    }

    pub fn inputs(&self) -> &[Scan] {
        &self.inputs
    }

    fn input(&self, position: usize) -> Result<Input<'_>> {
        let scan = self
            .inputs
            .get(position)
            .ok_or_else(|| Error::bad_input("the spec lacks an input that its settings name"))?;
        Ok(Input { place: self.workspace.locate(&scan.artifact.path), scan })
    }

    /// For each output, the deepest folder on its path that exists.
    pub fn folders(&self) -> Vec<StagePath> {
        let deepest = |output: &ledger_schema::body::Output| {
            let above = std::iter::successors(Some(output.path.clone()), |path| path.join("..").ok());
            above
                .take_while(|path| *path != StagePath::project())
                .find(|path| self.workspace.locate(path).is_dir())
        };
        self.job
            .spec
            .outputs
            .iter()
            .filter_map(deepest)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    fn is_recorded(&self) -> bool {
        matches!(self.setup.purpose, Purpose::Record(_))
    }

    /// The links in input folders that lead to something which no input holds, with their targets.
    pub fn loose_links(&self) -> Vec<String> {
        let real = |input: &Scan| self.workspace.locate(&input.artifact.path).canonicalize().ok();
        let declared: Vec<_> = self.inputs.iter().filter_map(real).collect();
        let links = self
            .inputs
            .iter()
            .flat_map(|input| input.links().map(move |(name, _)| (&input.artifact.path, name)));
        let loose = |(folder, name)| {
            let target = self.workspace.locate(folder).join(os_path(name)).canonicalize().ok()?;
            let is_loose = !declared.iter().any(|input| target.starts_with(input));
            is_loose.then(|| format!("{folder}/{name} to {}", target.display()))
        };
        links.filter_map(loose).collect()
    }

    /// Describes where the stage will run.
    pub fn environment(&self, launch: &Launch) -> Environment {
        let mut variables = launch.allowed_variables();
        let (spec, root) = (&self.job.spec, self.workspace.root());
        let folder = self.workspace.locate(&spec.folder);
        let search_path =
            spec.variables.get("PATH").cloned().unwrap_or_else(|| variables.get("PATH").cloned());
        variables
            .retain(|name, value| !spec.variables.contains_key(name) && self.secrets.masked(value) == *value);

        let mut environment = environment::capture(root, variables);
        environment.umask = launch.umask.unwrap_or(environment.umask);
        environment.arithmetic = self.calculator.as_ref().map(|calculator| calculator.description().clone());
        // In a container, the image stands for all programs.
        if let Some(command) = self.job.declaration().command.filter(|_| self.setup.image.is_none()) {
            let resolve = |program: &String| {
                let program = launch.rewritten(program);
                let program =
                    if program.contains('/') { launch.behind(&folder.join(program)) } else { program.into() };
                environment::programs::resolve(&program.to_string_lossy(), &folder, search_path.as_deref())
            };
            let found: Vec<_> = command.programs().iter().filter_map(resolve).collect();
            let named =
                command.words().into_iter().filter(|word| word.contains('/')).map(|word| folder.join(word));
            let paths: Vec<PathBuf> = named.chain(found.iter().cloned()).collect();
            environment.executables = environment::programs::executables(&found);
            let declared =
                spec.variables.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
            let variables = environment.variables.clone().into_iter().chain(declared).collect();
            environment.packages = environment::python::packages(&found, &folder, &variables);
            environment.toolchains =
                environment::programs::toolchains(root, &folder, &paths, search_path.as_deref());
        }
        environment
    }

    /// Runs the stage, then checks and stores what it wrote.
    pub fn run(&self, launch: &Launch, echo: Echo<'_>) -> Outcome {
        let old_outputs = OldOutputs::note(self.job, self.workspace);
        let mut context = Context::new(self, launch, echo);

        let worked = old_outputs
            .and_then(|old| self.job.kind.run(&mut context).and_then(|()| signals::check()).map(|()| old));
        let mut evidence = Evidence::builder().wall_ms(context.began.elapsed().as_millis() as u64).build();
        let own_usage = || {
            let workers = self.calculator.as_ref().and_then(Calculator::peak_memory_bytes);
            Usage {
                cpu_ms: None,
                peak_memory_bytes: process::peak_memory_bytes(std::process::id()).max(workers),
            }
        };
        Usage { cpu_ms: evidence.cpu_ms, peak_memory_bytes: evidence.peak_memory_bytes } =
            context.usage.unwrap_or_else(own_usage);

        let batch = self.objects.batch();
        let products = worked.and_then(|old| {
            self.check_inputs()?;
            context.publish()?;
            self.job.spec.outputs.iter().try_for_each(|output| self.workspace.confine(&output.path))?;
            let selection = self.workspace.output_selection(&self.job.spec)?;
            old.collect(&self.job.spec, self.workspace, self.scanner(&selection, &batch))
        });
        // A failed stage keeps its logs, but none of what it wrote.
        let batch = if products.is_ok() { batch } else { self.objects.batch() };
        let logs =
            logs::store(std::mem::take(&mut context.logs), &batch, &self.secrets, self.objects.scratch());
        let stored = logs.and_then(|logs| batch.commit().map(|()| logs));
        [evidence.stdout, evidence.stderr] = stored.as_ref().map_or([None; 2], |logs| *logs);

        let result =
            products.and_then(|products| stored.map(|_| products)).map_err(|error| context.failure(error));
        Outcome { result, reports: context.reports, evidence, reused: context.reused }
    }

    fn scanner<'s>(&'s self, selection: &'s Selection, batch: &'s Batch<'s>) -> Scanner<'s> {
        let manifests = self.is_recorded().then_some(batch);
        Scanner {
            selection,
            secrets: Some(&self.secrets),
            manifests,
            contents: manifests.filter(|_| !self.job.spec.no_store),
        }
    }

    /// The record says what the stage read, which holds only if that stood still.
    fn check_inputs(&self) -> Result<()> {
        let spec = &self.job.spec;
        let selection = self.workspace.input_selection(spec)?;
        let guarded = |before: &&Scan| self.is_recorded() && !freshness::is_rewritten(spec, &before.artifact);
        let is_touched =
            |before: &&Scan| !before.is_untouched(&selection, &self.workspace.locate(&before.artifact.path));
        for Scan { artifact, .. } in self.inputs.iter().filter(guarded).filter(is_touched) {
            let after =
                Scanner::new(&selection).scan(&artifact.path, &self.workspace.locate(&artifact.path))?;
            let changes = Scan::changes(artifact, after.as_ref(), self.objects);
            if changes.is_empty() {
                continue;
            }
            let message = format!("an input changed while the stage ran: {}", text::some_of(&changes, 5));
            let only_grew = changes.iter().all(|change| change.what == compare::ADDED);
            if !(only_grew && self.job.guessed_folders.contains(&artifact.path)) {
                return Err(Error::failed(message).old_hint(match changes[0].path.contains("__pycache__") {
                    true => r#"add `exclude = ["__pycache__"]` to the stage, or pass --exclude __pycache__"#,
                    false => "if the stage writes it, declare it as an output, or exclude it",
                }));
            }
            notice::warn(format_args!("{message}; if the command writes there, declare that with --out"));
        }
        Ok(())
    }
}

fn missing_input(path: &StagePath, workspace: &Workspace) -> Error {
    Error::bad_input(format!("the input {path} does not exist")).old_hint(match path.as_str() {
        _ if workspace.locate(path).is_symlink() => "it is a link that leads nowhere",
        text if text.split('/').any(|part| part.starts_with(['~', '$'])) => {
            "`~` and variables are not expanded; write the whole path"
        }
        text if text.contains(['*', '?']) => {
            "patterns are not expanded; declare the folder, and exclude what does not belong"
        }
        _ => "check its spelling, or declare the stage that writes it",
    })
}

/// The spec goes into the ledger as it is.
fn check_no_secret(spec: &Spec, secrets: &Secrets) -> Result<()> {
    fn strings(value: &serde_json::Value) -> Vec<&str> {
        match value {
            serde_json::Value::String(text) => vec![text],
            serde_json::Value::Object(fields) => fields.values().flat_map(strings).collect(),
            serde_json::Value::Array(items) => items.iter().flat_map(strings).collect(),
            _ => Vec::new(),
        }
    }
    let texts =
        spec.params.values().flat_map(strings).chain(spec.variables.values().flatten().map(String::as_str));
    match texts.into_iter().find_map(|text| secrets.find_in(text.as_bytes()).ok().flatten()) {
        Some(name) => {
            Err(Error::bad_input(format!("the command, or a recorded variable, holds the secret {name}"))
                .old_hint(format!(
                    "let the command read it from its environment, as in sh -c '… \"${name}\"'"
                )))
        }
        None => Ok(()),
    }
}
