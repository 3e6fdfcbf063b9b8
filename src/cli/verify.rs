use std::path::PathBuf;

use serde_json::json;
use stagelog_replay::protocol::{self, Review};

use super::{CommonOptions, anchors::Anchors, terminal};
use crate::{
    audit::{
        target::AuditTarget,
        verify::{Audit, Checks},
    },
    base::{
        error::{Error, Exit, Result},
        notice,
        notice::Activity,
        os::files,
        text,
    },
    store::keys,
    views::{
        ci::{Case, Reports, Status},
        tone::Tone,
    },
};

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
    /// Exit 1 if a protocol changed after its lock
    #[arg(long)]
    strict: bool,
    /// Check all of an export, and not just the events since your checkpoint
    #[arg(long, requires = "since")]
    full: bool,
    /// If all holds, save the checkpoint for the next --since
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

impl VerifyArgs {
    pub fn execute(mut self, common: &CommonOptions) -> Result<Exit> {
        self.full |= self.keep.as_ref().is_some_and(|kept| self.anchors.guard(kept));
        self.reports.around("verify", |cases| self.report(common, cases))
    }

    fn audit(&self, common: &CommonOptions, review: &mut Review) -> Result<Audit> {
        let checks = Checks { objects: self.objects, second_copy: true, ..self.anchors.checks()? };
        let (source, _activity) = (common.source(self.source.as_deref())?, Activity::start("verifying"));
        let log_key = self.anchors.trust.as_deref().filter(|_| self.tiles_only);
        match (
            &source,
            log_key,
            checks.since.as_ref().filter(|_| !(self.full || self.objects || self.strict)),
        ) {
            (AuditTarget::Export(export), Some(key), _) => {
                export.verify_tiles(&keys::verifier(key, "--trust")?, &checks)
            }
            (_, Some(_), _) => {
                Err(Error::bad_input("a ledger's folder has no tiles").old_hint("leave out --tiles-only"))
            }
            (AuditTarget::Export(export), None, Some(kept)) => export.verify_since(kept, &checks),
            _ => source.verify(&checks, |logged| {
                review.note(logged);
                Ok(())
            }),
        }
    }

    fn report(&self, common: &CommonOptions, cases: &mut Vec<Case>) -> Result<Exit> {
        let mut review = Review::default();
        let mut audit = self.audit(common, &mut review)?;
        if !audit.problems.is_empty() {
            review = Review::default();
        }
        audit
            .unchecked
            .push("the project's own files; `stagelog status` holds them against the record".into());
        let is_flagged = self.strict && !review.flags.is_empty();
        let exit = audit.exit().max(if is_flagged { Exit::Failed } else { Exit::Success });
        if common.json {
            print_json(&audit, &review, exit)
        } else {
            print(&audit, &review)
        }
        for (at, problem) in audit.problems.iter().enumerate() {
            // One cure often serves several problems.
            let repeats =
                audit.problems.get(at + 1).is_some_and(|next| next.error.hint == problem.error.hint);
            notice::error(&Error {
                hint: problem.error.hint.clone().filter(|_| !repeats),
                ..problem.error.clone()
            });
        }
        self.anchors.keep_evidence(&audit);
        if let Some((path, claim)) =
            self.keep.as_ref().zip(audit.checkpoint.as_ref()).filter(|_| exit == Exit::Success)
        {
            files::save(path, claim.note.to_string().as_bytes())?;
            notice::note(format_args!("kept the checkpoint in {}, for the next audit", path.display()));
        }
        cases.extend(to_cases(&audit, &review, self.strict));
        Ok(exit)
    }
}

fn to_cases(audit: &Audit, review: &Review, strict: bool) -> Vec<Case> {
    let name = |index: Option<u64>| index.map_or("the log".to_owned(), |index| format!("event {index}"));
    let problems = audit
        .problems
        .iter()
        .map(|problem| Case::new(name(problem.index), Status::Failed, "failed").with([&problem.error]));
    let status = if strict { Status::Failed } else { Status::Skipped };
    let flags = review
        .flags
        .iter()
        .map(|flag| Case::new(name(Some(flag.index)), status, "flagged").with([&flag.message]));
    let checked = audit.checked.iter().map(|what| Case::new(what, Status::Passed, "checked"));
    let unchecked = audit.unchecked.iter().map(|what| Case::new(what, Status::Skipped, "not checked"));
    problems.chain(flags).chain(checked.chain(unchecked).filter(|_| audit.problems.is_empty())).collect()
}

fn print(audit: &Audit, review: &Review) {
    let events = text::count(audit.events, "event");
    match audit.problems.len() {
        0 if review.flags.is_empty() => terminal::verdict(Tone::Good, "ok", WIDTH, events),
        0 => terminal::verdict(
            Tone::Doubtful,
            "flagged",
            WIDTH,
            format_args!("{events} are whole, but a protocol changed after its lock"),
        ),
        problems => terminal::verdict(
            Tone::Bad,
            "failed",
            WIDTH,
            format_args!("{events}, {}", text::count(problems, "problem")),
        ),
    }
    review.flags.iter().for_each(|flag| terminal::verdict(Tone::Doubtful, "flagged", WIDTH, &flag.message));
    for protocol::Source { index, path, phase, lock, .. } in &review.sources {
        let lock = lock.map(|lock| format!(", after the lock of event {lock}")).unwrap_or_default();
        terminal::verdict(
            Tone::Neutral,
            "source",
            WIDTH,
            format_args!("{path} is {phase} (event {index}{lock})"),
        );
    }
    if audit.problems.is_empty() {
        audit.checked.iter().for_each(|what| terminal::verdict(Tone::Neutral, "checked", WIDTH, what));
        audit.unchecked.iter().for_each(|what| terminal::verdict(Tone::Doubtful, "not checked", WIDTH, what));
    }
}

fn print_json(audit: &Audit, review: &Review, exit: Exit) {
    let problems = audit
        .problems
        .iter()
        .map(|problem| json!({ "index": problem.index, "message": problem.error.message }));
    terminal::json(&json!({
        "ok": exit == Exit::Success,
        "events": audit.events,
        "root": audit.checkpoint.as_ref().map(|claim| claim.head.root),
        "founder": audit.keyring.as_ref().map(|keyring| keyring.rules.founder().to_string()),
        "problems": problems.collect::<Vec<_>>(),
        "flags": review.flags,
        "sources": review.sources,
        "checked": audit.checked,
        "not_checked": audit.unchecked,
    }));
}
