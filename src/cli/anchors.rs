//! The flags by which an auditor says what they know of a log from elsewhere.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use crate::{
    audit::verify::{Audit, Checks, Witnesses},
    base::{
        error::{Error, Result},
        notice,
        os::files,
    },
    store::{keys, ledger::SignedCheckpoint},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Trust")]
pub struct Anchors {
    /// The key that must have founded the ledger, or a file that holds it
    #[arg(long, value_name = "KEY")]
    pub trust: Option<String>,
    /// An earlier checkpoint that the log must extend
    #[arg(long, value_name = "CHECKPOINT_FILE")]
    since: Option<PathBuf>,
    #[command(flatten)]
    cosigners: Cosigners,
}

#[derive(clap::Args)]
pub struct Cosigners {
    /// A witness that should have cosigned the checkpoint: its key, or a file that holds it
    #[arg(long, value_name = "KEY")]
    witness: Vec<String>,
    /// How many of the witnesses must have [default: all]
    #[arg(long, value_name = "K", requires = "witness")]
    quorum: Option<NonZeroUsize>,
}

impl Cosigners {
    pub fn read(&self) -> Result<Witnesses> {
        let keys = self.witness.iter().map(|key| keys::witness(key)).collect::<Result<Vec<_>>>()?;
        if let Some(twice) =
            keys.iter().enumerate().find(|(at, key)| keys[..*at].iter().any(|other| other.key() == key.key()))
        {
            return Err(Error::bad_input(format!(
                "the key of the witness {} is given twice",
                twice.1.name()
            )));
        }
        Ok(Witnesses { quorum: quorum(self.quorum, keys.len())?, keys })
    }
}

pub fn quorum(asked: Option<NonZeroUsize>, witnesses: usize) -> Result<usize> {
    let quorum = asked.map_or(witnesses, NonZeroUsize::get);
    let too_many = || {
        Error::bad_input(format!("a quorum of {quorum} needs that many witnesses, and there are {witnesses}"))
    };
    (quorum <= witnesses).then_some(quorum).ok_or_else(too_many)
}

impl Anchors {
    pub fn checks(&self) -> Result<Checks> {
        Ok(Checks {
            trust: self.trust.as_deref().map(keys::trusted).transpose()?,
            since: self.since.as_deref().map(read_checkpoint).transpose()?,
            witnesses: self.cosigners.read()?,
            ..Checks::default()
        })
    }

    /// A checkpoint that is to be replaced must be extended, and the first time there is none. Says whether
    /// that added a check.
    pub fn guard(&mut self, kept: &Path) -> bool {
        let was_unset = self.since.is_none();
        if self.since.as_ref().is_none_or(|since| since == kept) {
            self.since =
                kept.metadata().is_ok_and(|file| file.is_file() && file.len() > 0).then(|| kept.to_owned());
        }
        was_unset && self.since.is_some()
    }

    /// A server can withdraw a checkpoint that betrays it, so one that conflicts is saved beside the auditor's.
    pub fn keep_evidence(&self, audit: &Audit) {
        let Some((kept, claim)) =
            self.since.as_ref().zip(audit.checkpoint.as_ref()).filter(|_| audit.conflicts)
        else {
            return;
        };
        let path = kept.with_added_extension(format!("conflict-{:.8}", claim.head.root));
        match files::save(&path, claim.note.to_string().as_bytes()) {
            Ok(()) => notice::note(format_args!(
                "the checkpoint that conflicts with yours is now at {}",
                path.display()
            )),
            Err(error) => notice::warn(error),
        }
    }
}

fn read_checkpoint(path: &Path) -> Result<SignedCheckpoint> {
    SignedCheckpoint::parse(read_note(path)?.as_bytes()).map_err(|error| {
        Error::bad_input(format!("{} is not a checkpoint: {error}", path.display()))
            .old_hint("`stagelog checkpoint > FILE` writes one, and so does `stagelog verify --keep FILE`")
    })
}

/// Mail and editors change line endings, and add or drop the last newline.
pub fn read_note(path: &Path) -> Result<String> {
    Ok(format!("{}\n", files::read_text(path)?.replace("\r\n", "\n").trim()))
}
