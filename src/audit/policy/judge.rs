//! Judges each rule of a policy.
//!
//! A policy may be about every run of a long log, so the runs are read from their archive one at a time.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{KeyId, Note, StageName, body::Verdict};
use stagelog_replay::{
    history::{self, Stage, Success},
    lineage::Step,
    reproductions::Reproduction,
};

use super::{
    PolicyResult,
    file::{FilePolicy, NamedKey, Policy, ReplayPolicy, StagePattern, StagePolicy},
    people::KeyHolders,
    retirements::Retirements,
};
use crate::{
    audit::{
        ancestry::RunArchive,
        works::{OriginalRun, PieceOfWork},
    },
    base::{error::Result, text::count},
};

pub struct PolicyJudge<'a> {
    pub policy: &'a Policy,
    pub people: KeyHolders<'a>,
    pub runs: &'a RunArchive,
    pub retirements: &'a Retirements,
}

/// Some successful runs, each known by the index of its `stage.finished`, with the name of its stage.
type JudgedRuns = BTreeMap<u64, StageName>;

/// What the ledger shows of a rule. It is an error if the rule does not hold.
type PolicyFinding = Result<String, String>;

fn result(rule: String, finding: PolicyFinding) -> PolicyResult {
    let holds = finding.is_ok();
    PolicyResult { rule, holds, found: finding.unwrap_or_else(|found| found) }
}

impl PolicyJudge<'_> {
    pub fn results(&self, checkpoint: &Note) -> Result<Vec<PolicyResult>> {
        let mut results = Vec::new();
        let mut judged = JudgedRuns::new();
        if self.policy.files.is_empty() {
            judged = self.current_runs(&mut results)?;
        }
        for file in &self.policy.files {
            results.push(self.judge_file(file, &mut judged)?);
        }
        for stage in &self.policy.stages {
            self.judge_stages(stage, &judged, &mut results)?;
        }
        if let Some(witnesses) = &self.policy.witnesses {
            let rule =
                format!("{} of the {} witnesses have cosigned", witnesses.quorum, witnesses.keys.len());
            let finding = witnesses.check(checkpoint).map(Option::unwrap_or_default);
            results.push(result(rule, finding.map_err(|error| error.to_string())));
        }
        Ok(results)
    }

    /// Returns the latest success of each stage that is not retired, and all that those rest on. If that cannot be
    /// known, it adds a rule that does not hold to `results`.
    fn current_runs(&self, results: &mut Vec<PolicyResult>) -> Result<JudgedRuns> {
        let mut latest = BTreeSet::new();
        for stage in history::stages(self.runs.history())? {
            if !self.is_retired(&stage) {
                latest.extend(stage.success.map(|success| success.index));
            }
        }
        // A stage may have left the pipeline, or run again, while others still rest on what it wrote.
        let mut current = JudgedRuns::new();
        let mut earliest_gap = None;
        self.runs.visit_with_ancestors(latest, |step| {
            if let Some(gap) = self.gap_in_ancestry(&step)? {
                earliest_gap = Some(gap);
            }
            current.insert(step.run.index, step.run.name);
            Ok(())
        })?;
        if let Some(gap) = earliest_gap {
            results.push(result("the runs behind each stage are known".to_owned(), Err(gap)));
        }
        Ok(current)
    }

    /// Judges the rule of one file, and adds the runs behind that file to `judged`.
    fn judge_file(&self, file: &FilePolicy, judged: &mut JudgedRuns) -> Result<PolicyResult> {
        let rule = format!("{} was made by {}, from stages that have signers", file.path, file.maker.text);
        let Some(maker) = self.last_maker_of(file)? else {
            let found = format!("no such run wrote anything with its digest {:.12}", file.digest);
            return Ok(result(rule, Err(found)));
        };
        let mut other_runs: usize = 0;
        let mut earliest_escape = None;
        self.runs.visit_with_ancestors(BTreeSet::from([maker.index]), |step| {
            other_runs += usize::from(step.run.index != maker.index);
            // The runs come from the last to the first.
            if let Some(escape) = self.escape_from_signers(&step)? {
                earliest_escape = Some(escape);
            }
            judged.insert(step.run.index, step.run.name);
            Ok(())
        })?;
        if let Some(escape) = earliest_escape {
            return Ok(result(rule, Err(escape)));
        }
        let others = count(other_runs, "other run");
        Ok(result(rule, Ok(format!("run {:.8} of {} wrote it, after {others}", maker.run, maker.name))))
    }

    fn last_maker_of(&self, file: &FilePolicy) -> Result<Option<Success>> {
        for step in self.runs.steps().rev() {
            let run = step?.run;
            let written = run.finished.outputs.iter().flat_map(|output| self.runs.parts(output));
            if file.is_made_by(&run.name, written) {
                return Ok(Some(run));
            }
        }
        Ok(None)
    }

    /// Says how a run behind a file escapes the rules on who may sign, if it does.
    fn escape_from_signers(&self, step: &Step) -> Result<Option<String>> {
        let run = &step.run;
        let mut rules = self.policy.stages.iter();
        if !rules.any(|stage| stage.signers.is_some() && stage.pattern.matches(run.name.as_str())) {
            return Ok(Some(format!("it rests on {}, for which the policy names no signers", run.name)));
        }
        self.gap_in_ancestry(step)
    }

    /// Says why what a run rests on is unknown, if it is. Otherwise whoever hands a ledger over could hide a run from
    /// the rules by holding back one manifest.
    fn gap_in_ancestry(&self, step: &Step) -> Result<Option<String>> {
        let Some(folder) = self.runs.unlisted_folder_behind(step)? else { return Ok(None) };
        Ok(Some(format!(
            "the store cannot list {folder}, so what {} rests on is unknown; \
             the ledger's owner can run `repair --objects`, and export with objects",
            step.run.name
        )))
    }

    /// Adds to `results` what comes of one table of the policy, for each of the `judged` runs that it is about.
    fn judge_stages(
        &self,
        stage: &StagePolicy,
        judged: &JudgedRuns,
        results: &mut Vec<PolicyResult>,
    ) -> Result<()> {
        let matching = judged.iter().filter(|(_, name)| stage.pattern.matches(name.as_str()));
        let mut runs_by_name = BTreeMap::<&StageName, usize>::new();
        for (_, name) in matching.clone() {
            *runs_by_name.entry(name).or_default() += 1;
        }
        if runs_by_name.is_empty() {
            let place = if self.policy.files.is_empty() { "in the ledger" } else { "behind the files" };
            let rule = format!("{} has run", stage.pattern.text);
            results.push(result(rule, Err(format!("there is no such run {place}"))));
        }
        for (&index, name) in matching {
            let run = self.runs.step(index)?.run;
            let work = PieceOfWork::of(&run, self.runs)?;
            if let Some(signers) = &stage.signers {
                let rule = format!("{} is signed by {}", run.name, names(signers, " or "));
                results.push(result(rule, self.signer(&run, &work.original, &stage.pattern, signers)));
            }
            if let Some(asked) = &stage.replays {
                let mut replayed = result(replay_rule(&run, asked), self.replayed(&work, asked));
                if runs_by_name[name] > 1 {
                    // Without this, the lines about the runs of one stage could not be told apart.
                    replayed.found = format!("of run {:.8}, {}", run.run, replayed.found);
                }
                results.push(replayed);
            }
        }
        Ok(())
    }

    /// A stage leaves the rules only on the word of a key that might have signed it. Otherwise any operator could hide
    /// a run of their own, by retiring its stage.
    fn is_retired(&self, stage: &Stage) -> bool {
        if !stage.retired {
            return false;
        }
        let name = &stage.name;
        let retirers = self.retirements.signers_of(name);
        let rules = self.policy.stages.iter().filter(|stage| stage.pattern.matches(name.as_str()));
        let mut required: Vec<&[NamedKey]> = rules.filter_map(|stage| stage.signers.as_deref()).collect();
        required.push(&self.policy.keys);
        let is_allowed = |key: KeyId| required.iter().all(|keys| self.people.vouching(keys, key).is_some());
        retirers.iter().any(|&key| self.counts(key) && is_allowed(key))
    }

    fn counts(&self, key: KeyId) -> bool {
        self.policy.accepts_revoked || !self.people.is_revoked(key)
    }

    /// Names a key as the policy does. The ledger's own name for it is only an admin's word.
    fn name_of(&self, key: KeyId) -> String {
        match self.people.vouching(&self.policy.keys, key) {
            Some(named) => named.name.clone(),
            None => format!("the key {key:.12}"),
        }
    }

    fn signer(
        &self,
        run: &Success,
        original: &OriginalRun,
        pattern: &StagePattern,
        signers: &[NamedKey],
    ) -> PolicyFinding {
        let reused = if run.finished.reused.is_some() { ", which it reuses," } else { "" };
        let found = format!("run {:.8}{reused} is signed by {}", original.run, self.name_of(original.signer));
        if self.people.vouching(signers, original.signer).is_none() {
            return Err(found);
        }
        // Any operator can reuse a run under the name of another stage, for which its signer never meant it.
        if !pattern.matches(original.name.as_str()) && self.people.vouching(signers, run.signer).is_none() {
            return Err(format!(
                "{found} as {}, and {} gave it this name",
                original.name,
                self.name_of(run.signer)
            ));
        }
        if !self.counts(original.signer) {
            return Err(format!("{found}, whose key has been revoked"));
        }
        Ok(found)
    }

    fn replayed(&self, work: &PieceOfWork, asked: &ReplayPolicy) -> PolicyFinding {
        let author = self.people.holder(work.original.signer);
        let mut counted = BTreeMap::new();
        let mut passed_over = BTreeSet::new();
        for replay in &work.replays {
            let name = self.name_of(replay.signer);
            let is_named = self.people.vouching(&self.policy.keys, replay.signer).is_some();
            // An admin must not be able to take a divergence back by revoking the key that found it.
            if replay.replayed.verdict == Verdict::Diverged && is_named {
                return Err(format!("the replay by {name} in event {} diverged", replay.index));
            }
            match self.why_not_counted(replay, author, asked) {
                Some(why) => {
                    passed_over.insert(format!("{name} {why}"));
                }
                None => {
                    counted.insert(self.people.holder(replay.signer), name);
                }
            }
        }

        let mut found = format!("{} did", count(counted.len(), "key"));
        if !counted.is_empty() {
            found += &format!(": {}", Vec::from_iter(counted.values().cloned()).join(", "));
        }
        if counted.len() >= asked.least_keys {
            return Ok(found);
        }
        for why in passed_over {
            found += &format!("; {why}");
        }
        Err(found)
    }

    fn why_not_counted(&self, replay: &Reproduction, author: KeyId, asked: &ReplayPolicy) -> Option<String> {
        let replayed = &replay.replayed;
        if self.people.holder(replay.signer) == author {
            return Some("signed the run too".to_owned());
        }
        if self.people.vouching(&asked.replayers, replay.signer).is_none() {
            return Some("is not among its replayers".to_owned());
        }
        if !self.counts(replay.signer) {
            return Some("has been revoked".to_owned());
        }
        if let (Verdict::SpotChecked, Some(share), Some(steps)) =
            (replayed.verdict, asked.coverage, &replayed.steps)
        {
            if steps.checked == 0 || (steps.checked as f64 / steps.recorded as f64) < share {
                return Some(format!("checked only {} of {} steps", steps.checked, steps.recorded));
            }
        } else if replayed.verdict > asked.weakest {
            return Some(format!("found it {}", replayed.verdict));
        }
        if asked.must_be_sealed && replayed.sealed != Some(true) {
            return Some("did not replay it sealed".to_owned());
        }
        None
    }
}

fn names(keys: &[NamedKey], joint: &str) -> String {
    let names: Vec<_> = keys.iter().map(|key| key.name.as_str()).collect();
    if names.is_empty() { "nobody".to_owned() } else { names.join(joint) }
}

fn replay_rule(run: &Success, asked: &ReplayPolicy) -> String {
    let mut rule =
        format!("{} is replayed by {} of {}", run.name, asked.least_keys, names(&asked.replayers, ", "));
    if asked.weakest < Verdict::SameBehaviour {
        rule += &format!(", at least {}", asked.weakest);
    }
    if let Some(share) = asked.coverage {
        rule += &format!(", in at least {share} of its steps");
    }
    if asked.must_be_sealed {
        rule += ", sealed";
    }
    rule
}
