//! Hints for the errors of exports, proofs and witnesses, and of opening what is to be audited.

use super::closest;
use crate::{
    audit::{
        audited::NamedStageError,
        export::{ExportReadError, ExportWriteError},
        proof::FileProofError,
        target::AuditTargetError,
        witness::CosignError,
    },
    base::error::{Error, Hint},
    store::ledger::damage,
};

impl Hint for NamedStageError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Unknown { name, known } => closest(name, known),
            Self::NeverSucceeded { .. } => Some("`stagelog status` says why".into()),
        }
    }
}

impl Hint for AuditTargetError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::EmptyPlace => "if it comes from a variable, set that",
            Self::NoLedger { .. } => {
                "name a project, its .stagelog folder, an export or a URL; git leaves .stagelog out of a clone"
            }
            Self::NotAnExport { .. } => "`stagelog export` makes one of it",
            Self::BadEarlierCheckpoint { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for ExportReadError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoExport { .. } => "name the folder that `stagelog export` wrote",
            Self::NotAZip { .. } => {
                "name a ledger, a folder or .zip file that `stagelog export` wrote, or a URL"
            }
            Self::MissingCheckpoint => "ask the export's owner for a whole copy",
            Self::MissingTile { .. }
            | Self::MalformedBundle { .. }
            | Self::MalformedTile { .. }
            | Self::TileContradictsEntries { .. }
            | Self::TilesContradictCheckpoint
            | Self::EventNotCovered { .. } => "keep this copy as evidence, and ask its owner for a sound one",
            Self::LedgerInTheWay { .. } => "name a new place with --ledger",
            Self::UnreadableFile { .. }
            | Self::NewEventsNotCovered
            | Self::BadKeptCheckpoint { .. }
            | Self::KeptCheckpointNotExtended => return None,
        };
        Some(hint.into())
    }
}

impl Hint for ExportWriteError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::UnsupportedArchive { .. }
            | Self::UnsupportedUrl { .. }
            | Self::IsProject { .. }
            | Self::Occupied { .. } => "name a folder of its own, or a file that ends in .zip",
            Self::OccupiedZip { .. } => "name another file, or remove that one",
            Self::LedgersOwnBucket { .. } => "name a prefix of its own",
            Self::BadOldCheckpoint { .. } => "export to a new place",
            Self::OtherLog { .. } => {
                "it is another ledger's, or this one was rolled back; export to a new place"
            }
            Self::StoredPrivateKey { object, .. } => {
                return Some(format!(
                    "`stagelog why {object:.12}` names it; rotate the key, move the file, record that stage \
                     again, and leave out `--objects all`"
                ));
            }
        };
        Some(hint.into())
    }
}

impl Hint for FileProofError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NeverWritten { .. } => "`stagelog status` says what has changed",
            Self::Malformed { .. } => "`stagelog prove` writes one",
            Self::Refuted { source, .. } => return hint_without_repair(source),
            Self::AboutAnotherFile { .. } => "check that the two belong together; if so, fetch both again",
            Self::NoSuchFile { .. }
            | Self::MissingEvent { .. }
            | Self::EventNotCovered { .. }
            | Self::NotOneRun => return None,
        };
        Some(hint.into())
    }
}

/// Returns an error's hint, unless that is to repair the ledger. A proof is checked by the code that checks a
/// ledger, but whoever holds a proof has no ledger to repair.
fn hint_without_repair(error: &Error) -> Option<String> {
    if damage::is_repairable(error) { None } else { error.hint() }
}

impl Hint for CosignError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Unreachable { .. } => "check its URL",
            Self::UnknownLog { .. } => {
                "check the URL; its keeper must pass as --log what `stagelog key show` prints in this project"
            }
            Self::UnknownLogKey => {
                "have it restarted with a --log for each key with the role log; `stagelog key list --json` has them. \
                 Sunlight's witness keeps a log's first key for ever"
            }
            Self::RefusesKeysLine => {
                "Sunlight's witness takes no extension lines; ask one that does, as `stagelog witness serve` runs"
            }
            Self::TooManyAttempts | Self::Overtaken => "try again",
            Self::BadCosignature { .. } => "check its key",
            Self::Fork { evidence } => {
                return Some(format!("the checkpoints are kept in {}", evidence.display()));
            }
            Self::UnreadableAnswer { .. } | Self::UnexpectedStatus { .. } => return None,
        };
        Some(hint.into())
    }
}
