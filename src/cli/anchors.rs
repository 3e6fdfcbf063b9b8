//! The flags by which an auditor says what they know of a log from elsewhere.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use ledger_schema::NoteError;

use crate::{
    audit::verify::{Audit, Checks, Witnesses},
    base::{
        error::{ErrorKind, Fact, Hint, Result},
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
    pub since: Option<PathBuf>,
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

#[derive(Debug, thiserror::Error)]
enum AnchorFlagError {
    #[error("the key of the witness {witness} is given twice")]
    RepeatedWitness { witness: String },
    #[error("a quorum of {quorum} needs that many witnesses, and there are {witnesses}")]
    QuorumTooLarge { quorum: usize, witnesses: usize },
    #[error("{} is not a checkpoint: {cause}", path.display())]
    NotACheckpoint { path: PathBuf, cause: NoteError },
}

impl Fact for AnchorFlagError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for AnchorFlagError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::RepeatedWitness { .. } | Self::QuorumTooLarge { .. } => None,
            Self::NotACheckpoint { .. } => Some(
                "`stagelog checkpoint > FILE` writes one, and so does `stagelog verify --keep FILE`".into(),
            ),
        }
    }
}

impl Cosigners {
    pub fn read(&self) -> Result<Witnesses> {
        let keys = self.witness.iter().map(|key| keys::witness(key)).collect::<Result<Vec<_>>>()?;
        // A key that is given twice, even under two names, would count twice towards the quorum.
        for (position, key) in keys.iter().enumerate() {
            if keys[..position].iter().any(|earlier| earlier.key() == key.key()) {
                return Err(AnchorFlagError::RepeatedWitness { witness: key.name().to_owned() }.into());
            }
        }
        Ok(Witnesses { quorum: quorum(self.quorum, keys.len())?, keys })
    }
}

/// Returns how many of the witnesses must cosign: as many as were `asked` for, or else all.
pub fn quorum(asked: Option<NonZeroUsize>, witnesses: usize) -> Result<usize> {
    let quorum = asked.map_or(witnesses, NonZeroUsize::get);
    if quorum > witnesses {
        return Err(AnchorFlagError::QuorumTooLarge { quorum, witnesses }.into());
    }
    Ok(quorum)
}

impl Anchors {
    /// Reads the keys and the checkpoint that the flags name.
    pub fn checks(&self) -> Result<Checks> {
        Ok(Checks {
            trust: self.trust.as_deref().map(keys::trusted).transpose()?,
            since: self.since.as_deref().map(read_checkpoint).transpose()?,
            witnesses: self.cosigners.read()?,
            ..Checks::default()
        })
    }

    /// Makes sure that the checkpoint in `kept` is replaced only by one that extends it, unless `--since` names
    /// another file. Returns whether that added a check which the user did not ask for.
    pub fn guard(&mut self, kept: &Path) -> bool {
        let has_checkpoint = kept.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        match &self.since {
            None if has_checkpoint => {
                self.since = Some(kept.to_owned());
                true
            }
            // The first audit with `--since FILE --keep FILE` has no checkpoint yet.
            Some(since) if since == kept && !has_checkpoint => {
                self.since = None;
                false
            }
            None | Some(_) => false,
        }
    }

    /// Saves the log's checkpoint beside the auditor's if the two conflict, because a server can withdraw a
    /// checkpoint that betrays it.
    pub fn keep_evidence(&self, audit: &Audit) {
        if !audit.conflicts {
            return;
        }
        let Some(kept) = &self.since else { return };
        let Some(checkpoint) = &audit.checkpoint else { return };
        let path = kept.with_added_extension(format!("conflict-{:.8}", checkpoint.head.root));
        match files::save(&path, checkpoint.note.to_string().as_bytes()) {
            Ok(()) => notice::note(format_args!(
                "the checkpoint that conflicts with yours is now at {}",
                path.display()
            )),
            Err(error) => notice::warn(error),
        }
    }
}

fn read_checkpoint(path: &Path) -> Result<SignedCheckpoint> {
    SignedCheckpoint::parse(read_note(path)?.as_bytes())
        .map_err(|cause| AnchorFlagError::NotACheckpoint { path: path.to_owned(), cause }.into())
}

/// Reads a signed note, and undoes what mail and editors do to one: they change line endings, and add or drop the
/// last newline.
pub fn read_note(path: &Path) -> Result<String> {
    Ok(format!("{}\n", files::read_text(path)?.replace("\r\n", "\n").trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn since(path: Option<&Path>) -> Anchors {
        let cosigners = Cosigners { witness: Vec::new(), quorum: None };
        Anchors { trust: None, since: path.map(Path::to_owned), cosigners }
    }

    #[test]
    fn a_kept_checkpoint_must_be_extended_once_there_is_one() {
        let folder = tempfile::tempdir().unwrap();
        let kept = folder.path().join("seen");
        let mut first_audit = since(Some(&kept));
        assert!(!first_audit.guard(&kept));
        assert_eq!(first_audit.since, None);

        std::fs::write(&kept, "a checkpoint").unwrap();
        let mut unasked = since(None);
        assert!(unasked.guard(&kept));
        assert_eq!(unasked.since.as_ref(), Some(&kept));

        let mut other_file = since(Some(Path::new("other")));
        assert!(!other_file.guard(&kept));
        assert_eq!(other_file.since, Some("other".into()));
    }

    #[test]
    fn a_quorum_is_all_witnesses_by_default_and_never_more() {
        assert_eq!(quorum(None, 3).unwrap(), 3);
        assert_eq!(quorum(NonZeroUsize::new(2), 3).unwrap(), 2);
        assert!(quorum(NonZeroUsize::new(4), 3).is_err());
    }
}
