use std::path::{Path, PathBuf};

use ledger_schema::Note;
use serde_json::json;
use stagelog_replay::protocol::{Review, Source};

use super::Setting;
use crate::{
    error::{Error, Exit, Result},
    keys,
    ledger::{Audit, Checks, Ledger},
    os::files,
    terminal::{self, Activity, Tone},
};

const WIDTH: usize = 11;
const NO_SOURCE: &str =
    "name a project or its .stagelog folder, unpacked; git leaves that folder out of a clone";

/// Check that the history is whole, signed and within its rules
///
/// Rehashes every event, checks every signature and chain, and holds both copies of the log against
/// the checkpoint. It runs no stage, and says what it did not check.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  stagelog verify --trust \"$(cat founder.key)\" --since last-week.checkpoint"
)]
pub struct Verify {
    /// Someone else's ledger folder, of which only the journal is read [default: your ledger]
    source: Option<PathBuf>,
    /// The key that must have founded the ledger, or a file that holds it
    #[arg(long, value_name = "KEY")]
    trust: Option<String>,
    /// An earlier checkpoint that the log must extend
    #[arg(long, value_name = "CHECKPOINT_FILE")]
    since: Option<PathBuf>,
    /// Rehash the stored objects too
    #[arg(long)]
    objects: bool,
    /// Exit 1 if a protocol changed after its lock
    #[arg(long)]
    strict: bool,
}

impl Verify {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let checks = Checks {
            trust: self.trust.as_deref().map(keys::trusted).transpose()?,
            since: self.since.as_deref().map(read_checkpoint).transpose()?,
            objects: self.objects,
            second_copy: self.source.is_none(),
            seal: self.source.is_none(),
        };
        let ledger = self.source.map_or_else(
            || setting.open(),
            |source| Ledger::open(&Ledger::named(&source)).map_err(|error| error.hint(NO_SOURCE)),
        )?;
        let activity = Activity::start("verifying");
        let mut review = Review::default();
        let mut audit = ledger.verify(&checks, |logged| {
            review.note(logged);
            Ok(())
        })?;
        if !audit.problems.is_empty() {
            review = Review::default();
        }
        audit
            .unchecked
            .push("the project's own files; `stagelog status` holds them against the record".into());
        drop(activity);
        let is_flagged = self.strict && !review.flags.is_empty();
        let exit = audit.exit().max(if is_flagged { Exit::Failed } else { Exit::Success });
        if setting.json {
            print_json(&audit, &review, exit)
        } else {
            print(&audit, &review)
        }
        for (at, problem) in audit.problems.iter().enumerate() {
            // One cure often serves several problems.
            let repeats =
                audit.problems.get(at + 1).is_some_and(|next| next.error.hint == problem.error.hint);
            terminal::error(&Error {
                hint: problem.error.hint.clone().filter(|_| !repeats),
                ..problem.error.clone()
            });
        }
        Ok(exit)
    }
}

fn read_checkpoint(path: &Path) -> Result<Note> {
    // Mail and editors change line endings, and add or drop the last newline.
    let text = files::read_text(path)?.replace("\r\n", "\n");
    format!("{}\n", text.trim()).parse().map_err(|error| {
        Error::bad_input(format!("{} is not a checkpoint: {error}", path.display()))
            .hint("`stagelog checkpoint > FILE` writes one")
    })
}

fn print(audit: &Audit, review: &Review) {
    let events = terminal::count(audit.events, "event");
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
            format_args!("{events}, {}", terminal::count(problems, "problem")),
        ),
    }
    review.flags.iter().for_each(|flag| terminal::verdict(Tone::Doubtful, "flagged", WIDTH, &flag.message));
    for Source { index, path, phase, lock, .. } in &review.sources {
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
        "root": audit.head.map(|head| head.root),
        "founder": audit.rules.as_ref().map(|rules| rules.founder().to_string()),
        "problems": problems.collect::<Vec<_>>(),
        "flags": review.flags,
        "sources": review.sources,
        "checked": audit.checked,
        "not_checked": audit.unchecked,
    }));
}
