//! `lock`: commits to the files that say how a study will go, before its data is seen.
//!
//! The executor keeps this stage from locking a changed protocol unasked.

use ledger_schema::body::ProtocolLocked;
use serde::{Deserialize, Serialize};

use super::check_patterns;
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
pub struct Lock {
    /// Patterns for the files of the protocol.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    files: Vec<String>,
}

impl Kind for Lock {
    fn declaration(&self) -> Declaration<'_> {
        Declaration {
            patterns: self.files.iter().map(String::as_str).collect(),
            outputs: Outputs::None,
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(!self.files.is_empty(), "files", "`files` is empty")?;
        check_patterns("files", &self.files)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let artifacts = context.matches(&self.files)?.into_iter().map(|input| &input.scan.artifact);
        let files = artifacts.map(|file| (file.path.clone(), file.digest)).collect();
        context.emit(ProtocolLocked::builder().files(files).build());
        Ok(())
    }
}
