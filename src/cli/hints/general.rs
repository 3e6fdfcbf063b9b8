//! Hints for the errors that any layer may return.

use std::io;

use ledger_schema::InvalidText;
use stagelog_replay::StoreError;

use crate::base::error::{FileError, Hint, Relayed, Wrapped};

impl Hint for Wrapped {
    fn hint(&self) -> Option<String> {
        match self {
            Self::At { source, .. } | Self::UsersFile { source } => source.hint(),
        }
    }
}

impl Hint for Relayed {
    fn hint(&self) -> Option<String> {
        self.hint.clone()
    }
}

impl Hint for FileError {
    fn hint(&self) -> Option<String> {
        let hint = match self.source.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                if self.path.starts_with(std::env::temp_dir()) {
                    "free some space there, and try again; TMPDIR can move temporary files to another disk"
                } else {
                    "free some space there, and try again"
                }
            }
            // With no error number, the limit is one of ours and not the file system's.
            io::ErrorKind::FileTooLarge if self.source.raw_os_error().is_none() => {
                "check that it is the right file; docs/reference/reliability.md lists the limits"
            }
            io::ErrorKind::PermissionDenied => "check its owner and mode",
            _ => return None,
        };
        Some(hint.into())
    }
}

impl Hint for StoreError {
    fn hint(&self) -> Option<String> {
        Some("`stagelog repair` rebuilds them from the journal".into())
    }
}

impl Hint for InvalidText {
    fn hint(&self) -> Option<String> {
        None
    }
}
