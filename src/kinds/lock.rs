//! `lock`: commits to the files that say how a study will go, before its data is seen.
//!
//! The executor keeps this stage from locking a changed protocol unasked.

use std::collections::BTreeMap;

use ledger_schema::body::ProtocolLocked;
use serde::{Deserialize, Serialize};

use super::{check_patterns, invalid};
use crate::{
    base::{
        error::Result,
        settings::{Invalid, one_or_more},
    },
    stage::{Context, Declaration, Kind, Outputs},
};

/// Locks a protocol before its data is seen.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Lock")]
pub struct LockKind {
    /// Patterns for the files of the protocol.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    files: Vec<String>,
}

impl Kind for LockKind {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            patterns: self.files.iter().map(String::as_str).collect(),
            outputs: Outputs::None,
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.files.is_empty() {
            return Err(invalid("files", "`files` is empty"));
        }
        check_patterns("files", &self.files)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let mut files = BTreeMap::new();
        for input in context.matches(&self.files)? {
            let file = &input.scan.artifact;
            files.insert(file.path.clone(), file.digest);
        }
        context.emit(ProtocolLocked::builder().files(files).build());
        Ok(())
    }
}
