//! Verdicts as a file: entries for someone else's ledger, which its operator can add.

use std::path::Path;

use ledger_schema::{Body, Chain, Draft, StageName};

use crate::{
    base::{
        error::{Error, Result},
        notice, os,
        os::files,
    },
    store::{
        keys::Key,
        ledger::{Keyring, SignedCheckpoint},
    },
};

/// `checkpoint` is the one that the replay verified.
pub fn sign_verdicts(
    bodies: impl Iterator<Item = (StageName, Body)>,
    keyring: &Keyring,
    checkpoint: &SignedCheckpoint,
    key: &Key,
    file: &Path,
) -> Result<()> {
    let id = key.private.public().id();
    let (mut chain, mut text) =
        (Chain::new(keyring.rules.ledger(), os::random().into(), os::random().into(), id), String::new());
    for (stage, mut body) in bodies {
        // No object travels with the file, so each body must fit its entry, and logs are left out.
        let is_too_long = Draft::witnessed(&body).detach().is_some();
        if let Body::StageReplayed(replayed) = &mut body {
            replayed
                .evidence
                .iter_mut()
                .for_each(|evidence| (evidence.stdout, evidence.stderr) = (None, None));
            if is_too_long {
                replayed.outputs.retain(|output| output.verdict == replayed.verdict);
                replayed.outputs.truncate(10);
                replayed
                    .outputs
                    .iter_mut()
                    .for_each(|output| (output.differences, output.details) = Default::default());
                replayed.environment.iter_mut().for_each(|environment| environment.packages.clear());
            }
        }
        let event = chain
            .link(Draft::witnessed(&body).about(stage), os::now(), || checkpoint.head)
            .map_err(Error::failed)?;
        text.extend([event.sign(&key.private).line(), "\n"]);
    }
    let earlier =
        files::is_replaceable(file).then(|| files::read_long_text(file)).transpose()?.unwrap_or_default();
    files::save(
        file,
        (earlier.lines().map(|line| format!("{line}\n")).collect::<String>() + &text).as_bytes(),
    )?;
    let admit = if keyring.member(id).is_none() {
        ", once an admin has added what your `stagelog key show` prints"
    } else {
        ""
    };
    notice::note(format_args!(
        "signed the verdicts into {}; `stagelog append --signed` adds them{admit}",
        file.display()
    ));
    Ok(())
}
