//! Hints for freezing a hand-off, and for receiving one.

use crate::{
    base::{error::Hint, os::files::OWN_PREFIX},
    kinds::handoff::{
        FreezeError, HandoffDifference, HandoffManifestError, HandoffRefusal, HandoffSignatureError,
    },
};

impl Hint for FreezeError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::PlannedFolder { .. } => Some("list its files".into()),
            Self::SizeNotAsPlanned { .. } | Self::DigestNotAsPlanned { .. } => {
                Some("make the plan again, or put the planned data back".into())
            }
            Self::Contradiction { .. } => Some("give it in one place".into()),
            Self::RebuildRunsCode { program } => Some(format!("name its interpreter, as in `sh {program}`")),
            Self::CodeTooLarge => Some("move data and weights from `code` to `payload`".into()),
            Self::AmbiguousPlan { .. }
            | Self::MalformedPlan { .. }
            | Self::MalformedDigest { .. }
            | Self::ReservedSetting { .. }
            | Self::NotACount { .. }
            | Self::Unpackable { .. } => None,
        }
    }
}

impl Hint for HandoffManifestError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Unreadable { .. } => Some("name the `out` of a handoff stage".into()),
            Self::UnknownFormat { .. } => Some("upgrade stagelog".into()),
            Self::ForbiddenPath { .. } => Some(format!(
                "a path must lead down from the pipeline's folder, and not into .git or {OWN_PREFIX}"
            )),
            Self::Malformed { .. } | Self::EmptyRebuildCommand => None,
        }
    }
}

impl Hint for HandoffSignatureError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Absent { .. } => "copy it from beside the sender's folder, or name it with --signature",
            Self::NotAnEntry { .. } | Self::Forged | Self::MalformedBody { .. } | Self::OtherEvent => {
                "copy it from the sender again"
            }
            Self::UntrustedKey { .. } => {
                "get the sender's `stagelog key show` by a way that you trust, and pass it as --trust"
            }
            Self::OtherManifest { .. } => "copy both from the sender again, unchanged",
        };
        Some(hint.into())
    }
}

impl Hint for HandoffRefusal {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::RebuildFailed => "give this host what it needs, and receive again".into(),
            Self::RebuildNotAllowed { .. } => {
                "read the code that was unpacked, and pass --allow-commands to rebuild with your rights"
                    .into()
            }
            Self::FilesDiffer { difference } => cure_for(difference),
        };
        Some(hint)
    }
}

fn cure_for(difference: &HandoffDifference) -> String {
    match difference {
        HandoffDifference::OwnFolder { folder } => format!("copy {} from the sender again", folder.display()),
        HandoffDifference::Extra => "remove the extra files, or pass --allow-extra".into(),
        HandoffDifference::Code => {
            "--set-aside unpacks the code over files that differ, and keeps those".into()
        }
        HandoffDifference::ToRebuild { has_command: true } => {
            "the rebuild command does not give the sender's bytes here; copy those files instead".into()
        }
        HandoffDifference::ToRebuild { has_command: false } => {
            "the hand-off has no rebuild command; make or copy those files".into()
        }
        HandoffDifference::Payload => {
            "copy those files from the sender, to the same paths below --into".into()
        }
    }
}
