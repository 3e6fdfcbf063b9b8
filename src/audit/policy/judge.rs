//! Judges each rule of a policy.

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{Artifact, KeyId, Note, ObjectType, StageName, body::Verdict};
use stagelog_replay::{
    history::Success,
    lineage::{Lineage, Step},
    reproductions::Reproduction,
};

use super::{
    PolicyResult,
    file::{NamedKey, Policy, ReplayPolicy, StagePattern},
    people::KeyHolders,
};
use crate::{audit::works::WorkIndex, base::text::count};

pub struct PolicyJudge<'a> {
    pub policy: &'a Policy,
    pub people: KeyHolders<'a>,
    pub lineage: &'a Lineage,
    pub works: WorkIndex,
    /// The stages that the ledger calls retired, each with the keys that have retired it.
    pub retired: BTreeMap<StageName, BTreeSet<KeyId>>,
    /// Says whether the store can list the files of a folder.
    pub is_listed: &'a dyn Fn(&Artifact) -> bool,
}

/// What the ledger shows of a rule. It is an error if the rule does not hold.
type PolicyFinding = Result<String, String>;

fn result(rule: String, finding: PolicyFinding) -> PolicyResult {
    let holds = finding.is_ok();
    PolicyResult { rule, holds, found: finding.unwrap_or_else(|found| found) }
}

impl PolicyJudge<'_> {
    pub fn results(&self, checkpoint: &Note) -> Vec<PolicyResult> {
        let mut results = Vec::new();
        let judged = self.judged_steps(&mut results);
        for stage in &self.policy.stages {
            let runs = judged.iter().map(|&step| &self.lineage.steps()[step].run);
            let runs: Vec<_> = runs.filter(|run| stage.pattern.matches(run.name.as_str())).collect();
            if runs.is_empty() {
                let place = if self.policy.files.is_empty() { "in the ledger" } else { "behind the files" };
                let rule = format!("{} has run", stage.pattern.text);
                results.push(result(rule, Err(format!("there is no such run {place}"))));
            }
            for run in runs {
                if let Some(signers) = &stage.signers {
                    let rule = format!("{} is signed by {}", run.name, names(signers, " or "));
                    results.push(result(rule, self.signer(run, &stage.pattern, signers)));
                }
                if let Some(asked) = &stage.replays {
                    results.push(result(replay_rule(run, asked), self.replayed(run, asked)));
                }
            }
        }
        if let Some(witnesses) = &self.policy.witnesses {
            let rule =
                format!("{} of the {} witnesses have cosigned", witnesses.quorum, witnesses.keys.len());
            let finding = witnesses.check(checkpoint).map(Option::unwrap_or_default);
            results.push(result(rule, finding.map_err(|error| error.to_string())));
        }
        results
    }

    /// Returns the steps that the rules of stages are about, and adds the result of each rule of a file.
    fn judged_steps(&self, results: &mut Vec<PolicyResult>) -> BTreeSet<usize> {
        let steps = self.lineage.steps();
        if self.policy.files.is_empty() {
            let is_current =
                |&step: &usize| self.lineage.is_latest(step) && !self.is_retired(&steps[step].run.name);
            // A stage may have left the pipeline, or run again, while others still rest on what it wrote.
            return self.with_ancestors((0..steps.len()).filter(is_current).collect());
        }
        let mut judged = BTreeSet::new();
        for file in &self.policy.files {
            let rule =
                format!("{} was made by {}, from stages that have signers", file.path, file.maker.text);
            let has_made = |step: &Step| {
                let written = step.run.finished.outputs.iter().flat_map(|output| self.lineage.parts(output));
                file.is_made_by(&step.run.name, written)
            };
            let Some(maker) = steps.iter().rposition(has_made) else {
                let found = format!("no such run wrote anything with its digest {:.12}", file.digest);
                results.push(result(rule, Err(found)));
                continue;
            };
            let behind = self.with_ancestors(vec![maker]);
            results.push(result(rule, self.all_have_signers(&steps[maker].run, &behind)));
            judged.extend(behind);
        }
        judged
    }

    /// A stage leaves the rules only on the word of a key that might have signed it. Otherwise any operator could hide
    /// a run of their own, by retiring its stage.
    fn is_retired(&self, name: &StageName) -> bool {
        let Some(retirers) = self.retired.get(name) else { return false };
        let rules = self.policy.stages.iter().filter(|stage| stage.pattern.matches(name.as_str()));
        let mut required: Vec<&[NamedKey]> = rules.filter_map(|stage| stage.signers.as_deref()).collect();
        required.push(&self.policy.keys);
        let is_allowed = |key: KeyId| required.iter().all(|keys| self.people.vouching(keys, key).is_some());
        retirers.iter().any(|&key| self.counts(key) && is_allowed(key))
    }

    fn with_ancestors(&self, mut waiting: Vec<usize>) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        while let Some(step) = waiting.pop() {
            if found.insert(step) {
                waiting.extend(self.lineage.parents(&self.lineage.steps()[step]));
            }
        }
        found
    }

    /// Checks that no run behind a file escapes the rules on who may sign.
    fn all_have_signers(&self, maker: &Success, behind: &BTreeSet<usize>) -> PolicyFinding {
        for run in behind.iter().map(|&step| &self.lineage.steps()[step].run) {
            let mut rules = self.policy.stages.iter();
            if !rules.any(|stage| stage.signers.is_some() && stage.pattern.matches(run.name.as_str())) {
                return Err(format!("it rests on {}, for which the policy names no signers", run.name));
            }
            let mut folders = run.started.inputs.iter().filter(|input| input.r#type == ObjectType::Tree);
            if let Some(folder) = folders.find(|folder| !(self.is_listed)(folder)) {
                return Err(format!(
                    "the store cannot list {}, so what {} rests on is unknown",
                    folder.path, run.name
                ));
            }
        }
        Ok(format!(
            "run {:.8} of {} wrote it, after {}",
            maker.run,
            maker.name,
            count(behind.len() - 1, "other run")
        ))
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

    fn signer(&self, run: &Success, pattern: &StagePattern, signers: &[NamedKey]) -> PolicyFinding {
        let original = self.works.original(run);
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

    fn replayed(&self, run: &Success, asked: &ReplayPolicy) -> PolicyFinding {
        let original = self.works.original(run);
        let author = self.people.holder(original.signer);
        let mut counted = BTreeMap::new();
        let mut passed_over = BTreeSet::new();
        for replay in self.works.replays(run) {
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
