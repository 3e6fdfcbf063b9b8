//! Hints for the errors of the layer `store`, apart from the ledger's: objects, buckets, keys and statements.

use ledger_schema::Body;

use super::closest;
use crate::{
    base::error::Hint,
    store::{
        bucket::BucketError,
        keys::KeyFileError,
        membership::MembershipError,
        objects::{FilePatternError, ObjectError, SecretError},
        statements::StatementError,
    },
};

impl Hint for ObjectError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Missing { .. }
            | Self::Damaged { .. }
            | Self::PieceMissing { .. }
            | Self::DamagedInBucket { .. } => {
                "`stagelog repair --objects` takes it from the project if it is still there; or use a backup, \
                 or an export that has it"
            }
            Self::Dropped { .. } => {
                "an export or a backup from before then may have it; or run the stage again, with the same inputs; if a \
                 later run has made it again, try `stagelog repair --objects`"
            }
            Self::NewerManifest { .. } | Self::NewerPacking { .. } => "upgrade stagelog",
            Self::ChangedWhileStored { .. } => "wait until nothing writes to it, and try again",
            Self::SpecialFile { .. } => "save its content to a file, or exclude it",
            Self::AmbiguousPrefix { .. } => "give more of it",
            Self::UnknownPrefix { .. } => "`stagelog show STAGE` lists a stage's digests",
            Self::BadManifest { .. } | Self::ChangedSinceHashed { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for FilePatternError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoMatch { .. } => {
                "check its spelling; if another stage writes the files, name that stage in `after`"
            }
            Self::NameNotUtf8 { .. } => "rename or exclude it",
            Self::IrregularDockerIgnore { .. } => "copy its target there",
            Self::LeadsOutside { .. }
            | Self::Malformed { .. }
            | Self::UnusableExclusions { .. }
            | Self::MalformedDockerIgnore { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for SecretError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NotSet { name } => Some(format!("export {name}")),
            Self::IsSigningKey { .. } | Self::FoundInFile { .. } => {
                Some("keep it out of the stage's inputs and outputs, or exclude it".into())
            }
            Self::Unsearchable { .. } => None,
        }
    }
}

impl Hint for BucketError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::BadUrl => "write s3://BUCKET/PREFIX, and name another host than AWS in AWS_ENDPOINT_URL",
            Self::NoCredentials => {
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket"
            }
            #[cfg(not(feature = "s3"))]
            Self::NotInThisBuild => "turn on the Cargo feature s3 of the crate stagelog",
            Self::BadSettings { .. } => "check the variables that start with AWS_",
            Self::RequestFailed { cause, .. } if cause == "AccessDenied" || cause.contains("403") => {
                "check the prefix and the credentials; without the right s3:ListBucket, an absent file is refused too"
            }
            Self::RequestFailed { .. } => {
                "check the bucket's name, AWS_ENDPOINT_URL, AWS_REGION and the credentials"
            }
        };
        Some(hint.into())
    }
}

impl Hint for KeyFileError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoHomeFolder => "set STAGELOG_KEY to a file's path",
            Self::KeyInsteadOfPath => "put it into a file, and name that",
            Self::Missing { .. } => {
                "name the ledger's key with --key or STAGELOG_KEY; `stagelog key new` makes one"
            }
            Self::NotPrivateKey { .. } => {
                "`openssl genpkey -algorithm ed25519` makes one, and so does `stagelog init`"
            }
            Self::NotVerifierKey { .. } => "its holder gets it from `stagelog key show`",
            Self::NotWitnessKey { .. } => "its keeper gets it from `stagelog witness key`",
        };
        Some(hint.into())
    }
}

impl Hint for MembershipError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::AlreadyAdmitted { .. } => {
                "a key is admitted once; to change its roles, revoke it and add a new one"
            }
            Self::NameTaken { .. } | Self::BadNameLength { .. } => "choose another with --name",
            Self::LastWithRole { .. } => "add another first, or rotate it",
            Self::AlreadyEnded => "`stagelog key list` says when",
            Self::UnknownKey { typed, active_names } => return closest(typed, active_names),
            Self::AmbiguousKey => "give more of its id, from `stagelog key list`",
            Self::PublicKeyForPrivate { .. } => {
                "say whose key it replaces with --of, or name a file for your new private key"
            }
            Self::KeyInUse { .. } => "wait for it; `key revoke` does not",
        };
        Some(hint.into())
    }
}

impl Hint for StatementError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotAStatement { looks_signed: true, .. } => "it is signed already; pass --signed",
            Self::NoEvents { .. } | Self::NotAStatement { looks_signed: false, .. } => {
                r#"write each event on one line, as {"kind": "x.…", "body": {…}}"#
            }
            Self::Array => "write each event on a line of its own, as `jq -c '.[]'` does",
            Self::NotFinite { .. } => "write null, or the word in quotes",
            Self::LineTooLong => "record large data as a stage's output, and refer to it by its digest",
            Self::Unreadable { .. } => "save the file as UTF-8",
            Self::NotAnEntry { .. } => "take the file as it was written",
            Self::UnknownKind { kind, .. } => return closest(kind, Body::KINDS),
            Self::BadBody { kind, .. } => return Some(format!("`stagelog schema {kind}` prints it")),
            Self::NotAssertable { .. } => return None,
        };
        Some(hint.into())
    }
}
