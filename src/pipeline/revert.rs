//! Makes an earlier run the current one, once `restore` has brought its outputs back.
//!
//! The parameter files get the values that the run had. Then the run, and each run that it read from, is signed as
//! reused. So `status` finds them up to date, and `replay` and the later stages take them for the latest.
//!
//! Invariant: no command is run, and a stage is signed only if its spec and inputs are really those of that run.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use ledger_schema::{RunId, StageName, StagePath};
use stagelog_replay::{freshness, history::Success, reuse};

use super::{Inspector, Pipeline, parameters, tried};
use crate::{
    audit::{ancestry::RunArchive, audited},
    base::{
        error::{Doing as _, Result},
        hashing, names, notice,
        os::files,
        project::Project,
        text,
    },
    formats::{
        loaded_file::LoadedFile,
        values::{EditedFile, ValueFormat},
    },
    host::runners::Echo,
    stage::{Job, RecordedRun, Recorder, RunCacheError, RunOptions, Workspace, values::parameter_table},
    store::ledger::{Ledger, Writer},
};

/// The runs that are to become current, in a pipeline that has their stages.
pub struct Reversion {
    pipeline: Pipeline,
    runs: BTreeMap<StageName, Success>,
}

impl Reversion {
    /// Chooses the runs: those of `run` that the `subjects` name, and those that they read from. Returns `None` unless
    /// one of the former has parameters or uses the run cache, since a plain stage is restored and no more.
    pub fn of(ledger: &Ledger, project: &Project, run: RunId, subjects: &[String]) -> Result<Option<Self>> {
        let (_, archive) = audited::runs(ledger, None)?;
        let is_named = |name: &StageName| {
            subjects.is_empty()
                || subjects.iter().any(|typed| typed == name.as_str() || names::is_point_of(name, typed))
        };
        let mut named = Vec::new();
        for step in archive.steps() {
            let success = step?.run;
            if success.run == run && is_named(&success.name) {
                named.push(success);
            }
        }
        let Some(file) = named.iter().find_map(|success| success.started.pipeline.as_ref()) else {
            return Ok(None);
        };
        let has_parameters = named.iter().any(|success| !success.spec().parameters.is_empty());
        let pipeline = match Pipeline::load(&project.locate(file), project) {
            Ok(pipeline) => pipeline,
            Err(error) if has_parameters => return Err(error),
            Err(_) => return Ok(None),
        };

        let mut in_pipeline = Vec::new();
        let mut uses_cache = false;
        for name in named.iter().map(|success| &success.name) {
            match pipeline.job_named(name) {
                Some(job) => {
                    uses_cache |= job.uses_cache;
                    in_pipeline.push(name.to_string());
                }
                None if has_parameters => {
                    notice::warn(format_args!("{name} is not current: {file} has no such stage"))
                }
                None => {}
            }
        }
        if in_pipeline.is_empty() || !(has_parameters || uses_cache) {
            return Ok(None);
        }
        let needed: BTreeSet<_> =
            pipeline.select(&in_pipeline)?.into_iter().map(|step| &pipeline.steps[step].job.name).collect();
        let mut runs = with_ancestors(&archive, &named)?;
        runs.retain(|name, _| needed.contains(name));
        Ok(Some(Self { pipeline, runs }))
    }

    /// Returns the stages that are current afterwards. The user is warned of each that is not.
    pub fn carry_out(self, writer: &Writer<'_>, workspace: &Workspace) -> Result<Vec<StageName>> {
        self.restore_parameters(writer.ledger(), workspace)?;
        let origins = self.runs.iter().map(|(name, run)| (name.clone(), reuse::origin(run))).collect();
        let run_options = RunOptions { origins, ..RunOptions::default() };
        let recorder = super::recorder(writer, workspace, &run_options);

        let mut current = Vec::new();
        let mut pipeline = self.pipeline.reread()?;
        for step in self.pipeline.steps.iter().filter(|step| self.runs.contains_key(&step.job.name)) {
            if step.awaits_parameters {
                pipeline = pipeline.reread()?;
            }
            let name = &step.job.name;
            let Some(job) = pipeline.job_named(name) else { continue };
            match reinstate(job, &self.runs[name], &recorder)? {
                None => current.push(name.clone()),
                Some(why) => notice::warn(format_args!("{name} is not current: {why}")),
            }
        }
        Ok(current)
    }

    fn restore_parameters(&self, ledger: &Ledger, workspace: &Workspace) -> Result<()> {
        let is_written = |file: &StagePath| {
            self.pipeline
                .steps
                .iter()
                .flat_map(|step| step.job.written_paths())
                .any(|output| output.contains(file))
        };
        let mut runs: Vec<_> = self.runs.values().collect();
        runs.sort_by_key(|run| run.index);
        let paths: BTreeSet<_> = runs.iter().flat_map(|run| run.spec().parameter_files()).collect();
        for path in paths.into_iter().filter(|path| path.is_inside() && !is_written(path)) {
            let present = parameters::load(path, &self.pipeline.project)?;
            let mut file = present.clone();
            for run in &runs {
                file = with_values_of(run, path, file, ledger)?;
            }
            if file.bytes != present.bytes {
                save(&file, path, ledger, workspace)?;
            }
        }
        Ok(())
    }
}

/// Returns these steps and all that they read from, with only the latest of each stage.
fn with_ancestors(archive: &RunArchive, named: &[Success]) -> Result<BTreeMap<StageName, Success>> {
    let mut search = archive.parent_search()?;
    let mut runs = BTreeMap::new();
    let mut to_visit: BTreeSet<u64> = named.iter().map(|success| success.index).collect();
    while let Some(index) = to_visit.pop_last() {
        let step = archive.step(index)?;
        if !runs.contains_key(&step.run.name) {
            to_visit.extend(search.of_step(&step.run, step.began)?.writers);
            runs.insert(step.run.name.clone(), step.run);
        }
    }
    Ok(runs)
}

/// Returns the parameter file `path` with the values that `run` had from it.
fn with_values_of(
    run: &Success,
    path: &StagePath,
    mut file: LoadedFile,
    ledger: &Ledger,
) -> Result<LoadedFile> {
    let Some(input) = run.started.inputs.iter().find(|input| input.path == *path) else { return Ok(file) };
    let bytes = ledger.objects().read(&input.object()).map_err(|error| error.at(path))?;
    let then = parameter_table(&LoadedFile { path: path.to_string(), bytes })?;
    let now = parameter_table(&file)?;
    for parameter in run.spec().parameters.iter().filter(|parameter| parameter.file.as_ref() == Some(path)) {
        let key = &parameter.key;
        // A key that has gone since cannot be given a value. The stage is then not current, and says why.
        let (Some((_, wanted)), Some((_, present))) = (then.locate(key), now.locate(key)) else { continue };
        let [from, to] = [present, wanted].map(|value| value.spelled(ValueFormat::Yaml));
        if from != to {
            match tried::edited(&file, key, wanted, EditedFile::Original) {
                Ok(edited) => {
                    file = edited;
                    notice::note(format_args!("{key} in {path} is now {to}, and was {from}"));
                }
                Err(error) => {
                    notice::warn(format_args!("{error}; set it to {to} yourself, and restore the run again"))
                }
            }
        }
    }
    Ok(file)
}

/// Replaces a parameter file. The old one is set aside unless the store has it.
fn save(file: &LoadedFile, path: &StagePath, ledger: &Ledger, workspace: &Workspace) -> Result<()> {
    let place = workspace.locate(path);
    if !ledger.objects().has_sound_copy(&hashing::hash_file(&place)?) {
        let scratch = ledger.objects().temporary()?;
        let copy = scratch.path().join("copy");
        fs::copy(&place, &copy).doing("copy", &place)?;
        let kept_at = workspace.shelf().take_copy(&copy, &place)?;
        notice::note(format_args!("what stood at {path} is now at {}", workspace.spell(&kept_at)));
    }
    let permissions = place.metadata().doing("read", &place)?.permissions();
    files::save(&place, &file.bytes)?;
    fs::set_permissions(&place, permissions).doing("set the mode of", &place)
}

/// Makes `run` the latest success of its stage. Returns why not, if that cannot be.
fn reinstate(job: &Job, run: &Success, recorder: &Recorder<'_>) -> Result<Option<String>> {
    let ledger = recorder.writer.ledger();
    let reservation = recorder.reserve(job)?;
    let latest = ledger.locked(|locked| locked.stage(&job.name))?;
    let inspector = Inspector { workspace: recorder.workspace, ledger, run_options: recorder.run_options };
    let is_latest = latest.as_ref().and_then(|stage| stage.success.as_ref()).map(reuse::origin)
        == Some(reuse::origin(run));
    if is_latest && inspector.is_fresh(job, latest.as_ref()) {
        return Ok(None);
    }

    let settings = freshness::changed_settings(run.spec(), &job.spec_as_traced(run));
    if !settings.is_empty() {
        return Ok(Some(format!("its spec has changed since: {}", text::some_of(&settings, 5))));
    }
    for input in freshness::whole_inputs(run).filter(|input| !freshness::is_rewritten(run.spec(), input)) {
        if let Some(change) = recorder.workspace.changes(run.spec(), input, ledger.objects())?.first() {
            return Ok(Some(format!(
                "input {change}; `stagelog restore {} --run {:.8} --inputs` brings that back",
                run.name, run.run
            )));
        }
    }
    if !reuse::suits(&job.spec) || job.trace.is_some() {
        return Ok(Some("the run cache does not serve it, so `stagelog run` runs it again".to_owned()));
    }
    Ok(match recorder.record(job, &reservation, Echo::Lines(&|_| {})) {
        Ok(RecordedRun::Ran(_) | RecordedRun::Reused(_)) => None,
        Ok(RecordedRun::Failed(failure)) => Some(failure.error.to_string()),
        Err(error) if error.fact::<RunCacheError>().is_some() => Some(error.to_string()),
        Err(error) => return Err(error),
    })
}
