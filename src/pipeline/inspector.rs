//! Finds the reasons for which a stage must run again.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{StageName, body::Spec};
use stagelog_replay::{
    compare::ADDED,
    freshness::{self, Reason},
    history::{Stage, State, Success},
    rules::UnmetRule,
};

use super::{Pipeline, PipelineStep, StageStanding};
use crate::{
    base::{error::Result, names, os::files, text},
    host::environment::pins,
    stage::{self, EnvironmentDrift, Job, RunOptions, Workspace},
    store::ledger::Ledger,
};

/// Compares stages with their last runs. Every file is rehashed, unless the workspace has a stat cache.
pub struct Inspector<'a> {
    pub workspace: &'a Workspace,
    pub ledger: &'a Ledger,
    pub run_options: &'a RunOptions,
}

impl Inspector<'_> {
    /// Returns the standing of each stage of `pipelines`, and then of the other current stages in `history`. With
    /// a `focus`, only those stages are looked at, and it must have all that they need.
    pub fn survey(
        &self,
        pipelines: &[Pipeline],
        history: &[Stage],
        focus: Option<&BTreeSet<StageName>>,
    ) -> Result<Vec<(StageName, StageStanding)>> {
        let by_name = history.iter().map(|stage| (&stage.name, stage)).collect();
        let mut listed = BTreeSet::new();
        let mut standings = Vec::new();
        for pipeline in pipelines {
            for (name, standing) in pipeline.names().zip(self.survey_pipeline(pipeline, &by_name, focus)?) {
                let Some(standing) = standing else { continue };
                // Of two files with one stage, the first counts.
                if listed.insert(name) {
                    standings.push((name.clone(), standing));
                }
            }
        }
        for stage in history {
            // A stage that has left its pipeline file retires at the next run, and is not listed until then either.
            let is_of_loaded_file =
                pipelines.iter().any(|pipeline| stage.pipeline.as_ref() == Some(&pipeline.path));
            if !stage.retired && !listed.contains(&stage.name) && !is_of_loaded_file {
                standings.push((stage.name.clone(), self.standing(None, Some(stage))?));
            }
        }
        Ok(standings)
    }

    /// Compares the environments of the stages in `names`, or of all if there are no names, with their last runs.
    pub(super) fn environment_changes(
        &self,
        pipelines: &[Pipeline],
        history: &[Stage],
        names: &[String],
    ) -> BTreeMap<StageName, Vec<String>> {
        let mut drift = EnvironmentDrift::new(self.workspace, self.ledger.objects());
        let mut jobs = BTreeMap::new();
        for PipelineStep { job, .. } in pipelines.iter().flat_map(|pipeline| &pipeline.steps) {
            jobs.entry(&job.name).or_insert(job);
        }
        let mut changes = BTreeMap::new();
        for stage in history.iter().filter(|stage| !stage.retired) {
            let Some(last_run) = &stage.success else { continue };
            let means_it =
                |name: &String| name == stage.name.as_str() || names::is_point_of(&stage.name, name);
            if names.is_empty() || names.iter().any(means_it) {
                changes.insert(stage.name.clone(), drift.of(jobs.get(&stage.name).copied(), last_run));
            }
        }
        changes
    }

    /// Returns the standing of each step of a pipeline. A step outside the `focus` has none.
    fn survey_pipeline(
        &self,
        pipeline: &Pipeline,
        history: &BTreeMap<&StageName, &Stage>,
        focus: Option<&BTreeSet<StageName>>,
    ) -> Result<Vec<Option<StageStanding>>> {
        let mut standings: Vec<Option<StageStanding>> = Vec::new();
        for step in &pipeline.steps {
            if focus.is_some_and(|focus| !focus.contains(&step.job.name)) {
                standings.push(None);
                continue;
            }
            let stage = history.get(&step.job.name).copied();
            let own = self.standing(Some(&step.job), stage)?;
            if pipeline.is_held(&step.job, stage) {
                standings.push(Some(match own {
                    StageStanding::UpToDate => StageStanding::Frozen(Vec::new()),
                    StageStanding::Stale(reasons) => StageStanding::Frozen(reasons),
                    running => running,
                }));
                continue;
            }
            let will_run =
                |need: usize| standings[need].as_ref().is_some_and(|need| !need.keeps_its_outputs());
            let pending_needs = step.needs.iter().filter(|&&need| will_run(need));
            let mut seen = BTreeSet::new();
            let pending_needs = pending_needs.filter(|&&need| seen.insert(need));
            let pending: Vec<_> = pending_needs.map(|&need| pipeline.steps[need].job.name.clone()).collect();
            if own.is_up_to_date() && !pending.is_empty() {
                standings.push(Some(StageStanding::Waiting(pending)));
            } else {
                standings.push(Some(own));
            }
        }
        Ok(standings)
    }

    /// Returns a stage's own standing, whatever that of its needs. A stage has no job if `record` ran it, or if
    /// its pipeline file is gone.
    fn standing(&self, job: Option<&Job>, stage: Option<&Stage>) -> Result<StageStanding> {
        if let Some(stage) = stage
            && stage.attempt.state == State::Started
            && self.ledger.is_alive(stage.attempt.run)
        {
            return Ok(StageStanding::Running);
        }
        let reasons = if let Some(job) = job {
            self.reasons_to_run(job, stage)?
        } else if let Some(last_run) = last_run(stage) {
            self.recorded_changes(last_run.spec(), stage)?
        } else {
            Vec::from_iter(freshness::unfinished(stage))
        };
        Ok(if reasons.is_empty() { StageStanding::UpToDate } else { StageStanding::Stale(reasons) })
    }

    /// Says whether a run may skip a stage. One that cannot even be checked is left for the run to fail on, so
    /// that the failure is recorded.
    pub(super) fn is_fresh(&self, job: &Job, stage: Option<&Stage>) -> bool {
        !self.run_options.forced.contains(&job.name) && self.is_as_recorded(job, stage)
    }

    pub(super) fn is_as_recorded(&self, job: &Job, stage: Option<&Stage>) -> bool {
        self.reasons_to_run(job, stage).is_ok_and(|reasons| reasons.is_empty())
    }

    fn reasons_to_run(&self, job: &Job, stage: Option<&Stage>) -> Result<Vec<Reason>> {
        let changes = match last_run(stage) {
            Some(last_run) => self.recorded_changes(&job.spec_as_traced(last_run), stage)?,
            None => self.recorded_changes(&job.spec, stage)?,
        };
        // The other checks may be slow, and cannot make a stale stage fresh.
        if !changes.is_empty() {
            return Ok(changes);
        }
        let Some(last_run) = last_run(stage) else { return Ok(Vec::new()) };
        let kinds_reasons = self.kinds_reasons(job, last_run);
        let mut reasons = Vec::from_iter(self.image_change(last_run)?);
        reasons.extend(self.added_inputs(job, last_run));
        reasons.extend(kinds_reasons);
        reasons.extend(self.broken_rules(job)?);
        if job.tracks_environment {
            let changes =
                EnvironmentDrift::new(self.workspace, self.ledger.objects()).of(Some(job), last_run);
            if !changes.is_empty() {
                reasons.push(format!("its environment changed: {}", text::some_of(&changes, 5)));
            }
        }
        if job.trace.is_some() && last_run.started.trace.is_none() {
            reasons.push("its last run was not traced".to_owned());
        }
        Ok(reasons.into_iter().map(Reason::Other).collect())
    }

    /// Returns a reason for each rule that has ceased to hold, as when the same model has been evaluated on new data.
    fn broken_rules(&self, job: &Job) -> Result<Vec<String>> {
        let mut reasons = Vec::new();
        for rule in &job.spec.rules {
            let unmet = self.ledger.locked(|locked| {
                match locked.stage(&rule.stage)?.and_then(|stage| stage.success) {
                    Some(run) => Ok(locked.rules().unmet_rule(locked.state(), rule, run.run)?),
                    None => Ok(Some(UnmetRule::NoRun)),
                }
            })?;
            reasons.extend(unmet.map(|why| format!("its rule is that {rule}, but {why}")));
        }
        Ok(reasons)
    }

    /// Returns how the spec, the inputs and the outputs differ from the stage's record.
    fn recorded_changes(&self, spec: &Spec, stage: Option<&Stage>) -> Result<Vec<Reason>> {
        let mut reasons = freshness::reasons(spec, stage, |recorded| {
            self.workspace.changes_by_stamps(spec, recorded, self.ledger.objects())
        })?;
        without_pins(&mut reasons);
        if reasons.is_empty()
            && let Some(last_run) = last_run(stage)
        {
            reasons.extend(self.replaced_links(last_run));
        }
        // Through a server or a spool, this host cannot see whether a run that has started is still alive.
        let has_started = stage.is_some_and(|stage| stage.attempt.state == State::Started);
        if self.ledger.is_indirect() && has_started {
            for reason in &mut reasons {
                if matches!(reason, Reason::Interrupted) {
                    *reason = Reason::Other("it is running on another host, or was interrupted".to_owned());
                }
            }
        }
        Ok(reasons)
    }

    /// Returns a reason for each link that the stage made, and that is no longer that link. A copy with the same
    /// bytes would not follow the target when that changes.
    fn replaced_links(&self, last_run: &Success) -> Vec<Reason> {
        let mut reasons = Vec::new();
        for output in &last_run.finished.outputs {
            if last_run.finished.made_links.contains(&output.path)
                && files::link_text(&self.workspace.locate(&output.path)) != output.link
            {
                reasons.push(Reason::Other(format!("output {} is not the link that it made", output.path)));
            }
        }
        reasons
    }

    /// Returns the reasons that only the stage's kind can see.
    fn kinds_reasons(&self, job: &Job, last_run: &Success) -> Vec<String> {
        let Some(hook) = job.declaration().recheck else { return Vec::new() };
        match self.recheck(hook, last_run) {
            Ok(reasons) => reasons,
            Err(error) => vec![format!("it cannot be checked: {error}")],
        }
    }

    fn recheck(&self, hook: &dyn stage::hooks::Recheck, last_run: &Success) -> Result<Vec<String>> {
        let reasons = hook.recheck(last_run, self.workspace, self.run_options)?;
        if !reasons.is_empty() {
            return Ok(reasons);
        }
        let members = self.ledger.locked(|locked| locked.members())?;
        let keys: Vec<_> = members.iter().map(|member| member.key).collect();
        hook.recheck_signatures(last_run, self.workspace, &keys)
    }

    /// Returns a reason for each file that the stage's patterns or search find, and that the last run did not read.
    fn added_inputs(&self, job: &Job, last_run: &Success) -> Vec<String> {
        let may_wait = false;
        let found = match job.find_inputs(self.workspace, may_wait) {
            Ok(found) => found,
            Err(error) => return vec![error.to_string()],
        };
        let known: BTreeSet<_> = last_run.started.inputs.iter().map(|input| &input.path).collect();
        found
            .iter()
            .filter(|path| !known.contains(path))
            .map(|path| format!("input {path} {ADDED}"))
            .collect()
    }

    /// Returns a reason if the stage that gives the image has given another since the last run.
    fn image_change(&self, last_run: &Success) -> Result<Option<String>> {
        let Some(name) = &last_run.spec().image else { return Ok(None) };
        let Some(used) = &last_run.started.image else { return Ok(None) };
        match stage::pinned_image(name, self.ledger)? {
            Some(pinned) if pinned.id != used.id => {
                Ok(Some(format!("its image changed from {:.12} to {:.12}", used.id.0, pinned.id.0)))
            }
            _ => Ok(None),
        }
    }
}

fn last_run(stage: Option<&Stage>) -> Option<&Success> {
    stage?.success.as_ref()
}

/// Puts one reason in the place of the many variables that `deterministic` sets.
fn without_pins(reasons: &mut Vec<Reason>) {
    let pins = pins::preset();
    let is_pin = |reason: &Reason| match reason {
        Reason::Setting(name) => name.strip_prefix('$').is_some_and(|variable| pins.contains_key(variable)),
        _ => false,
    };
    // A stage may set a few of them itself, with or without that key.
    if reasons.iter().filter(|reason| is_pin(reason)).count() > pins.len() / 2 {
        reasons.retain(|reason| !is_pin(reason));
        reasons.push(Reason::Setting("deterministic".to_owned()));
    }
}
