//! Signs the verdicts of a replay: into the user's own ledger, or into a file that another's operator can add.

use std::path::Path;

use ledger_schema::{Body, Chain, Draft, body::StageReplayed};

use super::{ReplayWork, ReplayedRuns, RerunError};
use crate::{
    base::{error::Result, notice, os, os::files},
    store::{keys::Key, ledger::Writer},
};

/// A verdict that is too long for its entry keeps this many of its outputs.
const MOST_OUTPUTS_WHEN_SHORTENED: usize = 10;

pub fn append_verdicts(replayed: ReplayedRuns<'_>, writer: &Writer<'_>) -> Result<()> {
    let events = replayed.into_events().into_iter();
    writer.append(events.map(|(stage, body)| Draft::witnessed(&body).about(stage)).collect())?;
    Ok(())
}

/// Adds the verdicts to the end of `file`, as entries for the ledger that `work` came from.
pub fn sign_verdicts(replayed: ReplayedRuns<'_>, work: &ReplayWork, key: &Key, file: &Path) -> Result<()> {
    let signer = key.private.public().id();
    let mut chain = Chain::new(work.ledger(), os::random().into(), os::random().into(), signer);
    let mut new_lines = String::new();
    for (stage, mut body) in replayed.into_events() {
        make_self_contained(&mut body);
        let draft = Draft::witnessed(&body).about(stage);
        let event = chain.link(draft, os::now(), || work.checkpoint.head).map_err(RerunError::Unsignable)?;
        new_lines.push_str(event.sign(&key.private).line());
        new_lines.push('\n');
    }
    let text = earlier_lines(file)? + &new_lines;
    files::save(file, text.as_bytes())?;

    let condition = if work.keyring.member(signer).is_none() {
        ", once an admin has added what your `stagelog key show` prints"
    } else {
        ""
    };
    notice::note(format_args!(
        "signed the verdicts into {}; `stagelog append --signed` adds them{condition}",
        file.display()
    ));
    Ok(())
}

/// Returns the lines that `file` already has, each ended by a newline.
fn earlier_lines(file: &Path) -> Result<String> {
    if !files::is_replaceable(file) {
        return Ok(String::new());
    }
    Ok(files::read_long_text(file)?.lines().map(|line| format!("{line}\n")).collect())
}

/// Leaves the logs out of a verdict, and makes it fit its entry, because no object travels with the file.
fn make_self_contained(body: &mut Body) {
    let is_too_long = Draft::witnessed(body).detach().is_some();
    let Body::StageReplayed(replayed) = body else { return };
    if let Some(evidence) = &mut replayed.evidence {
        evidence.stdout = None;
        evidence.stderr = None;
    }
    if is_too_long {
        shorten(replayed);
    }
}

/// Keeps only a few of the outputs that decided the verdict, without their details.
fn shorten(replayed: &mut StageReplayed) {
    replayed.outputs.retain(|output| output.verdict == replayed.verdict);
    replayed.outputs.truncate(MOST_OUTPUTS_WHEN_SHORTENED);
    for output in &mut replayed.outputs {
        output.differences.clear();
        output.details.clear();
    }
    if let Some(environment) = &mut replayed.environment {
        environment.packages.clear();
        environment.modules.clear();
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict;
    use stagelog_replay::plan;

    use super::*;
    use crate::rerun::fixtures::{file, replayed};

    #[test]
    fn a_shortened_verdict_keeps_the_outputs_that_decided_it() {
        let mut event = replayed(Verdict::Diverged).event;
        event.outputs = vec![plan::unjudged(&file("same", "1"), Verdict::Identical); 20];
        event.outputs.extend(vec![plan::unjudged(&file("other", "1"), Verdict::Diverged); 20]);
        shorten(&mut event);
        assert_eq!(event.verdict, Verdict::Diverged);
        assert_eq!(event.outputs.len(), MOST_OUTPUTS_WHEN_SHORTENED);
        assert!(event.outputs.iter().all(|output| output.verdict == Verdict::Diverged));
    }

    #[test]
    fn new_entries_never_continue_an_unended_line() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("verdicts.jsonl");
        assert_eq!(earlier_lines(&file).unwrap(), "");
        std::fs::write(&file, "one\ntwo").unwrap();
        assert_eq!(earlier_lines(&file).unwrap(), "one\ntwo\n");
    }
}
