//! `stagelog verify`: audits a ledger or an export, and says what was checked and what was not.

use std::path::PathBuf;

use ledger_schema::{Digest, body::Phase, merkle::NodeHash};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::protocol::Review;

use super::{CommonOptions, anchors::Anchors, ci_flags::Reports, exit::Exit, notices, pasted, terminal};
use crate::{
    audit::{
        policy::{self, Policy, PolicyEvidence, PolicyResult},
        verify::{
            Audit, Checks, Problem,
            review::{AuditExtent, AuditorFiles, ReviewedAudit, audit_and_review},
        },
    },
    base::{
        error::{ErrorKind, Result},
        notice,
        notice::Activity,
        os::files,
        text,
    },
    stage::values::SignedValues,
    views::{
        ci::{Case, Status},
        tone::Tone,
    },
};

/// The width of the word that starts each line.
const WIDTH: usize = 11;

/// Check that the history is whole, signed and within its rules
///
/// Rehashes every event, checks every signature and chain, and holds both copies of the log against
/// the checkpoint. It runs no stage, and says what it did not check.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog verify --objects
  stagelog verify https://lab.example/ledger --trust founder.key --since seen --keep seen")]
pub struct VerifyArgs {
    /// Someone else's ledger folder, an export or its URL [default: your ledger]
    source: Option<String>,
    /// Rehash the stored objects too
    #[arg(long)]
    objects: bool,
    /// Exit 4 unless the rules in this file of yours hold: who signs, who replays, who cosigns
    #[arg(long, value_name = "FILE", conflicts_with = "tiles_only")]
    policy: Option<PathBuf>,
    /// Exit 1 if a protocol changed after its lock
    #[arg(long)]
    strict: bool,
    /// Check every event, and not just those since your checkpoint
    #[arg(long, requires = "since")]
    full: bool,
    /// If all holds, save the checkpoint for the next --since, and the audit's state as FILE.state
    #[arg(long, value_name = "FILE")]
    keep: Option<PathBuf>,
    /// Check any C2SP tiled log against the key of --trust, and not what its entries say
    #[arg(long, requires_all = ["source", "trust"], conflicts_with_all = ["objects", "strict"])]
    tiles_only: bool,
    #[command(flatten)]
    anchors: Anchors,
    #[command(flatten)]
    reports: Reports,
}

/// What `stagelog verify` has found.
#[derive(Serialize, JsonSchema)]
pub struct VerifyOutput {
    /// What was checked, in words.
    checked: Vec<String>,
    /// How many events the checkpoint covers, or without a valid one, how many the log has.
    events: u64,
    /// Each change to a protocol after its lock. The list is empty if there are problems.
    flags: Vec<VerifyOutputFlag>,
    /// The verifier key that founded the ledger, or null if event 0 was not read or is too damaged to name it.
    founder: Option<String>,
    /// What was not checked, in words.
    not_checked: Vec<String>,
    /// Whether the command exits with 0.
    ok: bool,
    /// Each rule of `--policy`, and its result. It is absent without that flag, and if there are problems.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    policy: Vec<PolicyResult>,
    /// All that is wrong. The first bad event comes first.
    problems: Vec<VerifyOutputProblem>,
    /// The Merkle root that the checkpoint signs, or null if the checkpoint is missing or invalid.
    root: Option<NodeHash>,
    /// Each data set, as it was first acquired at its path. The list is empty if there are problems.
    sources: Vec<VerifyOutputSource>,
}

/// A protocol that changed after its lock.
#[derive(Serialize, JsonSchema)]
struct VerifyOutputFlag {
    /// The event that shows the change.
    index: u64,
    /// The event that locked the protocol.
    lock: u64,
    /// What changed, in words.
    message: String,
}

/// Something that fails the audit.
#[derive(Serialize, JsonSchema)]
struct VerifyOutputProblem {
    /// The event at fault, or null if the problem is with the log as a whole.
    index: Option<u64>,
    /// What is wrong, in words.
    message: String,
}

/// A data set that a stage acquired.
#[derive(Serialize, JsonSchema)]
struct VerifyOutputSource {
    /// The event that acquired it.
    index: u64,
    /// The event that locked the protocol which it confirms, or null if there is none.
    lock: Option<u64>,
    /// Where it was put in the project.
    path: String,
    /// Whether it could have shaped the protocol.
    phase: Phase,
    /// The digest of its bytes.
    sha256: Digest,
}

impl VerifyOutput {
    fn new(audit: &Audit, review: &Review, policy: &[PolicyResult], ok: bool) -> Self {
        let flags = review.flags.iter().map(|flag| VerifyOutputFlag {
            index: flag.index,
            lock: flag.lock,
            message: flag.message.clone(),
        });
        let problems = audit
            .problems
            .iter()
            .map(|problem| VerifyOutputProblem { index: problem.index, message: problem.error.to_string() });
        let sources = review.sources.iter().map(|source| VerifyOutputSource {
            index: source.index,
            lock: source.lock,
            path: source.path.clone(),
            phase: source.phase,
            sha256: source.sha256,
        });
        Self {
            checked: audit.checked.clone(),
            events: audit.events,
            flags: flags.collect(),
            founder: audit.keyring.as_ref().map(|keyring| keyring.rules.founder().to_string()),
            not_checked: audit.unchecked.clone(),
            ok,
            policy: policy.to_vec(),
            problems: problems.collect(),
            root: audit.checkpoint.as_ref().map(|checkpoint| checkpoint.head.root),
            sources: sources.collect(),
        }
    }
}

impl VerifyArgs {
    pub fn execute(mut self, common: &CommonOptions) -> Result<Exit> {
        // The checkpoint in --keep becomes a further check, which must not make the audit read fewer events.
        if let Some(kept) = &self.keep
            && self.anchors.guard(kept)
        {
            self.full = true;
        }
        self.reports.around("verify", |cases| self.report(common, cases))
    }

    fn extent(&self) -> AuditExtent<'_> {
        match &self.anchors.trust {
            Some(log_key) if self.tiles_only => AuditExtent::TilesOnly { log_key },
            _ if self.full || self.policy.is_some() => AuditExtent::Everything,
            // A change of protocol shows only against the whole history.
            _ if self.strict => AuditExtent::NewEventsByAllRules,
            _ => AuditExtent::NewEvents,
        }
    }

    fn audit(&self, common: &CommonOptions) -> Result<(ReviewedAudit, Vec<PolicyResult>)> {
        let policy = self.policy.as_deref().map(Policy::read).transpose()?;
        let checks = Checks {
            objects: self.objects,
            second_copy: true,
            keeps_checkpoint: self.keep.is_some(),
            ..self.anchors.checks()?
        };
        let target = common.source(self.source.as_deref())?;
        let _activity = Activity::start("verifying");
        let mut values = SignedValues::for_audit(self.objects);
        let mut evidence = PolicyEvidence::default();
        let auditor_files = AuditorFiles { since: self.anchors.since.as_deref(), keep: self.keep.as_deref() };
        let mut reviewed = audit_and_review(&target, &checks, self.extent(), auditor_files, |logged| {
            values.note(logged)?;
            if policy.is_some() { evidence.note(logged) } else { Ok(()) }
        })?;
        values.report(self.objects.then(|| target.objects()), &mut reviewed.audit)?;
        let results = match &policy {
            Some(policy) => evidence.judge(policy, &reviewed.audit, target.objects())?,
            None => Vec::new(),
        };
        Ok((reviewed, results))
    }

    /// Audits, prints the result, and adds it to the `cases` of a report for CI.
    fn report(&self, common: &CommonOptions, cases: &mut Vec<Case>) -> Result<Exit> {
        let (mut reviewed, results) = self.audit(common)?;
        let ReviewedAudit { audit, review, .. } = &reviewed;
        let exit = match audit.worst() {
            Some(kind) => Exit::from(kind),
            None if policy::breach(&results).is_some() => Exit::from(ErrorKind::Damaged),
            None if self.strict && !review.flags.is_empty() => Exit::Failed,
            None => Exit::Success,
        };
        if common.json {
            terminal::json(&VerifyOutput::new(audit, review, &results, exit == Exit::Success));
        } else {
            print(audit, review, &results);
        }
        print_problems(&audit.problems);

        self.anchors.keep_evidence(audit);
        cases.extend(to_cases(audit, review, self.strict));
        for result in &results {
            let (status, word) =
                if result.holds { (Status::Passed, "holds") } else { (Status::Failed, "broken") };
            cases.push(Case::new(&result.rule, status, word).with([&result.found]));
        }
        if exit == Exit::Success
            && let Some(path) = &self.keep
            && let Some(checkpoint) = &audit.checkpoint
        {
            files::save(path, checkpoint.note.to_string().as_bytes())?;
            notice::note(format_args!("kept the checkpoint in {}, for the next audit", path.display()));
            reviewed.save_state()?;
        }
        Ok(exit)
    }
}

fn to_cases(audit: &Audit, review: &Review, strict: bool) -> Vec<Case> {
    let mut cases = Vec::new();
    for problem in &audit.problems {
        let name = match problem.index {
            Some(index) => format!("event {index}"),
            None => "the log".to_owned(),
        };
        cases.push(Case::new(name, Status::Failed, "failed").with([&problem.error]));
    }
    let flag_status = if strict { Status::Failed } else { Status::Skipped };
    for flag in &review.flags {
        cases.push(Case::new(format!("event {}", flag.index), flag_status, "flagged").with([&flag.message]));
    }
    if audit.problems.is_empty() {
        cases.extend(audit.checked.iter().map(|what| Case::new(what, Status::Passed, "checked")));
        cases.extend(audit.unchecked.iter().map(|what| Case::new(what, Status::Skipped, "not checked")));
    }
    cases
}

fn print(audit: &Audit, review: &Review, results: &[PolicyResult]) {
    let events = text::count(audit.events, "event");
    if !audit.problems.is_empty() {
        // What was checked is not listed, because it would read as if it had held.
        let problems = text::count(audit.problems.len(), "problem");
        terminal::verdict(Tone::Bad, "failed", WIDTH, format_args!("{events}, {problems}"));
        return;
    }
    if let Some(breach) = policy::breach(results) {
        terminal::verdict(Tone::Bad, "failed", WIDTH, format_args!("{events} are whole, but {breach}"));
    } else if review.flags.is_empty() {
        terminal::verdict(Tone::Good, "ok", WIDTH, events);
    } else {
        let summary = format!("{events} are whole, but a protocol changed after its lock");
        terminal::verdict(Tone::Doubtful, "flagged", WIDTH, summary);
    }
    for result in results {
        let (tone, word) = if result.holds { (Tone::Good, "holds") } else { (Tone::Bad, "broken") };
        terminal::verdict(tone, word, WIDTH, format_args!("{}: {}", result.rule, result.found));
    }
    for flag in &review.flags {
        terminal::verdict(Tone::Doubtful, "flagged", WIDTH, &flag.message);
    }
    for source in &review.sources {
        let after_lock = match source.lock {
            Some(lock) => format!(", after the lock of event {lock}"),
            None => String::new(),
        };
        let line = format!("{} is {} (event {}{after_lock})", source.path, source.phase, source.index);
        terminal::verdict(Tone::Neutral, "source", WIDTH, line);
    }
    for what in &audit.checked {
        terminal::verdict(Tone::Neutral, "checked", WIDTH, what);
    }
    for what in &audit.unchecked {
        terminal::verdict(Tone::Doubtful, "not checked", WIDTH, pasted::completed(what));
    }
}

/// Prints each problem on stderr. One cure often serves several in a row, and then follows only the last of them.
fn print_problems(problems: &[Problem]) {
    for (position, problem) in problems.iter().enumerate() {
        let hint = pasted::hint_of(&problem.error);
        let next_has_same_hint =
            problems.get(position + 1).is_some_and(|next| pasted::hint_of(&next.error) == hint);
        notices::print_error(&problem.error, if next_has_same_hint { None } else { hint });
    }
}
