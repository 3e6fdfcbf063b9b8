//! Hints for the errors of the ledger, and of its audit, its repair and `gc`.

use super::closest;
use crate::{
    audit::{gc::GcError, pins::RunPinError, repair::RepairError, verify::error::VerifyError},
    base::{
        error::{ErrorKind, Hint},
        os::files::OWN_PREFIX,
    },
    store::ledger::{
        damage::LogDamage,
        error::{
            AdmissionError, EventFilterError, IndexError, LedgerAppendError, LedgerError, ObjectHomeError,
            ServedLogError, SignerError, SpoolError,
        },
    },
    store::sorted::GarbledSortedFile,
};

const INDEX_AGAIN: &str = "try again: the next command rebuilds the index from the journal";
const REPAIR: &str = "`stagelog repair` restores each copy from the other, and keeps the damaged bytes";

impl Hint for LogDamage {
    fn hint(&self) -> Option<String> {
        match self {
            Self::BadEvent { fault, .. } if fault.may_be_newer() => Some("upgrade stagelog".into()),
            Self::BadEvent { .. }
            | Self::EmptyJournal
            | Self::Truncated { .. }
            | Self::OtherEvents { .. }
            | Self::MissingCheckpoint
            | Self::InvalidCheckpoint { .. } => Some(REPAIR.into()),
            Self::RolledBack { .. } => Some(format!("`stagelog verify` names the place; {REPAIR}")),
            Self::NotAKeyEvent { .. } => None,
        }
    }
}

impl Hint for LedgerError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Missing { .. } => {
                "`stagelog init` makes one, and so do `run` and `record`; --ledger names one elsewhere"
            }
            Self::ReadOnly { .. } => "check its owner and mode, or name another with --ledger",
            Self::IsExport { .. } => "`stagelog import` makes a working ledger of it",
            Self::NotThroughServer => "run it on the server's host, in the ledger's folder",
            Self::FolderInUse { folder } => {
                return Some(format!(
                    "name a new or empty folder, such as {}",
                    folder.join(OWN_PREFIX).display()
                ));
            }
            Self::KeyInside => "name a path outside it",
            Self::CannotLock { .. } => {
                "nothing is appended without it; keep the ledger on a file system that has locks, or sign into a --spool"
            }
            Self::Reserved => "stop it first; its clients will wait",
            Self::UnsignableCheckpoint { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for LedgerAppendError {
    fn hint(&self) -> Option<String> {
        match self {
            // A refused event is not in the log, so there is nothing to repair.
            Self::BadDraft { .. } | Self::Refused { .. } => None,
            Self::UnsignedRecovery { .. } => {
                Some("repeat that `stagelog key` command, or pass its new key as --key or --log-key".into())
            }
        }
    }
}

impl Hint for SignerError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotAdmitted { .. } => {
                "name another with --key or STAGELOG_KEY, have an admin run `stagelog key add`, or start a ledger of your own with --ledger"
            }
            Self::Rotated { .. } | Self::Revoked { .. } => {
                "name a key that counts with --key or STAGELOG_KEY; `stagelog key list` shows them"
            }
            Self::LacksRole { .. } => {
                "name a key that has it with --key or STAGELOG_KEY; `stagelog key list` shows the roles"
            }
            Self::NoLogKey => {
                "name one that has with --log-key or STAGELOG_LOG_KEY; `stagelog key list` shows the roles"
            }
        };
        Some(hint.into())
    }
}

impl Hint for AdmissionError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::BadSignature { .. } => "it was changed; ask for the file again",
            Self::UnknownSigner { .. } => {
                "an admin admits its signer with `stagelog key add KEY --role auditor`, or operator"
            }
        };
        Some(hint.into())
    }
}

impl Hint for IndexError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::SledLogNotFed { .. } => Some("make room on the ledger's disk, and try again".into()),
            Self::LostEvent { .. } | Self::LostTerm | Self::LostNode => Some(INDEX_AGAIN.into()),
            Self::UnreadableAfterRebuild { .. } => None,
        }
    }
}

impl Hint for GarbledSortedFile {
    fn hint(&self) -> Option<String> {
        Some(INDEX_AGAIN.into())
    }
}

impl Hint for EventFilterError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NoRun { .. } => Some("`stagelog log` shows each event's run".into()),
            Self::AmbiguousRun { .. } => Some("give more of the id".into()),
            Self::NoStage { typed, known } | Self::NoKind { typed, known } => closest(typed, known),
        }
    }
}

impl Hint for ServedLogError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Forked { evidence, mirror, .. } => Some(format!(
                "both checkpoints are in {}; its admin can restore the server from this mirror, or if the ledger was replaced on purpose, move {} away",
                evidence.display(),
                mirror.display()
            )),
            Self::ChangedEvents { .. } => {
                Some("have the server's admin run `stagelog verify --since` with this mirror's checkpoint; if that passes, the mirror is damaged, so move it away".into())
            }
            Self::Dropped { .. } => Some(
                "name the server's URL in --ledger, with no spool; for a whole mirror, move this one away and unset STAGELOG_MIRROR".into(),
            ),
            Self::GarbledNote { .. } => {
                Some("move the mirror's folder away, and the next command makes a new one".into())
            }
            Self::UnknownExtent { .. } => Some("set it to `whole` or `recent`".into()),
            // A client cannot repair its server.
            Self::FalseReceipt { .. } | Self::Unusable { .. } => None,
        }
    }
}

impl Hint for SpoolError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Missing { .. } => {
                "name the folder that a command was given as --spool, or several as FOLDER/*"
            }
            Self::FolderInUse { .. } => "name a new or empty folder",
            Self::NoLog { .. } => {
                "a spool needs a copy of the log: run `stagelog status` once with a route to the server and this \
                 home folder, or `stagelog import` an export and name that with --ledger"
            }
            Self::OtherLedger { .. } => "name that one with --ledger",
            Self::CannotExtend { .. } => "keep it, and name a new one",
            Self::CannotPush { .. } => {
                "the spool is as it was; an admin can keep it as evidence, with `stagelog push --adopt`"
            }
            Self::NothingToAdopt { .. } => "leave out --adopt",
            Self::BadEvent { .. } | Self::Unjudged { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for ObjectHomeError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Garbled { .. } => "remove it, and name their bucket again with `stagelog store`",
            Self::StageRunning => "wait until it ends",
            Self::Elsewhere { .. } => "copy all that is there to the new one first, as with `aws s3 sync`",
            Self::BucketInUse { .. } => "name a prefix of its own",
        };
        Some(hint.into())
    }
}

impl Hint for VerifyError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::UntrustedFounder { is_member: true, .. } => {
                "yours was admitted later, which proves nothing; ask its holder for the founder's, also after a rotation"
            }
            Self::UntrustedFounder { is_member: false, .. } => {
                "confirm the key with its owner; if yours is right, this is not their ledger"
            }
            Self::ForeignCheckpoint { .. } => {
                "check that it is the right file; if so, the ledger was replaced"
            }
            Self::RolledBack { .. } | Self::Forked { .. } => "keep both checkpoints as evidence",
            Self::NoQuorum { .. } => "its owner gets cosignatures with `stagelog export --witness`",
            Self::ObjectNeeded { source, .. } => return source.hint(),
            Self::UnsteadyManifest { .. } => "check the disk or the connection, and try again",
            // Of all that a repair can mend, only an absent object is of this kind.
            Self::NotOursToRepair { source } if source.kind() == ErrorKind::Unavailable => {
                "ask its owner for an export that has its objects; those of older runs need `--objects all`"
            }
            Self::NotOursToRepair { .. } => "keep this copy as evidence, and ask its owner for a sound one",
            Self::NoTiles => "leave out --tiles-only",
            Self::Incomparable | Self::ForgedCosignature { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for RepairError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            // The journal or a body may have been restored before the bad event was found.
            Self::BadEvent { .. } => {
                "no checkpoint was signed; restore the journal and the checkpoint from a backup, or move the ledger aside and `stagelog import` an export"
            }
            Self::NoProof | Self::EventsLost => {
                "nothing was changed; restore the journal and the checkpoint from a backup, or move the ledger aside and `stagelog import` an export"
            }
            Self::ObjectLost { .. } => {
                "no file of the project has its bytes; copy the folders `objects`, `packed` and `pieces` of a backup \
                 into the ledger's folder, or run the stage with --force"
            }
        };
        Some(hint.into())
    }
}

#[cfg(feature = "cli")]
impl Hint for crate::audit::pack::PackError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::InBucket => Some("`stagelog gc` drops the objects of old runs from a bucket too".into()),
        }
    }
}

impl Hint for GcError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::BucketOfAnotherCopy => {
                "run gc there; if that copy is gone for good, or this is it, moved, run `stagelog store URL --take-over`"
            }
        };
        Some(hint.into())
    }
}

impl Hint for RunPinError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NotPinned { .. } => Some("`stagelog pin` lists those that are".into()),
            Self::NothingStored { .. } => {
                Some("a pin keeps only stored copies, and a stage with `store = false` has none".into())
            }
        }
    }
}
