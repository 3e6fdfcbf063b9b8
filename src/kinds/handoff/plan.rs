//! A training plan: JSON from an earlier stage, with the files, digests and settings of a run.

use std::collections::BTreeMap;

use ledger_schema::{Artifact, Digest, StagePath, canonical};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{FreezeError, manifest};
use crate::{
    base::{error::Result, os::files},
    kinds::parse_pin,
    stage::Input,
};

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct TrainingPlan {
    /// The plan's own format is read only to keep it out of `settings`.
    #[serde(rename = "format")]
    _format: Option<Value>,
    #[serde(default, alias = "payload")]
    pub payload_files: Vec<PlannedFile>,
    #[serde(default)]
    pub rebuild_maps: Vec<PlannedFile>,
    #[serde(default)]
    signatures: BTreeMap<String, String>,
    #[serde(flatten)]
    pub settings: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a file must be a path, or an object with `path` and perhaps `bytes` and `sha256`"
)]
pub enum PlannedFile {
    Path(String),
    Described(PlannedDetails),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlannedDetails {
    path: String,
    bytes: Option<u64>,
    sha256: Option<String>,
}

impl TrainingPlan {
    pub fn read(input: &Input<'_>) -> Result<Self> {
        let plan = files::read_long_text(&input.place).and_then(|text| Self::parse(&text));
        plan.map_err(|error| error.at(&input.scan.artifact.path))
    }

    fn parse(text: &str) -> Result<Self> {
        // This refuses a key that is given twice, and an integer that a reader might round.
        canonical::respell(text).map_err(|source| FreezeError::AmbiguousPlan { source })?;
        let plan: Self =
            serde_json::from_str(text).map_err(|source| FreezeError::MalformedPlan { source })?;
        for file in plan.files() {
            file.path()?;
        }
        Ok(plan)
    }

    /// Returns the payload, and then the files to rebuild.
    pub fn files(&self) -> impl Iterator<Item = &PlannedFile> {
        self.payload_files.iter().chain(&self.rebuild_maps)
    }

    /// Returns the plan's signatures. Unlike the stage's, each must be a digest, and cannot be a path.
    pub fn signatures(&self) -> Result<BTreeMap<String, Digest>> {
        let mut digests = BTreeMap::new();
        for (name, text) in &self.signatures {
            let digest = parse_pin(text).map_err(|_| FreezeError::MalformedDigest { name: name.clone() })?;
            digests.insert(name.clone(), digest);
        }
        Ok(digests)
    }
}

impl PlannedFile {
    /// Returns the file's path from the pipeline's folder, in normal form, unless it cannot be handed off.
    pub fn path(&self) -> Result<String> {
        let written = match self {
            Self::Path(path) => path,
            Self::Described(details) => &details.path,
        };
        let path = StagePath::project().join(written)?.to_string();
        manifest::check_path(&path)?;
        Ok(path)
    }

    /// Holds the file against what the plan says of it.
    pub fn check(&self, file: &Artifact) -> Result<()> {
        let Self::Described(PlannedDetails { path, bytes, sha256 }) = self else { return Ok(()) };
        let digest = sha256.as_deref().map(parse_pin).transpose()?;
        if let Some(planned) = *bytes
            && planned != file.size
        {
            return Err(
                FreezeError::SizeNotAsPlanned { path: path.clone(), found: file.size, planned }.into()
            );
        }
        if let Some(planned) = digest
            && planned != file.digest
        {
            return Err(
                FreezeError::DigestNotAsPlanned { path: path.clone(), found: file.digest, planned }.into()
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_a_known_key_is_a_setting() {
        let plan =
            TrainingPlan::parse(r#"{"format":"mine","payload":["./a",{"path":"b"}],"seed":7}"#).unwrap();
        let paths: Vec<String> = plan.files().map(|file| file.path().unwrap()).collect();
        assert_eq!(paths, ["a", "b"]);
        assert_eq!(canonical::to_string(&plan.settings), r#"{"seed":7}"#);
    }

    #[test]
    fn a_plan_that_is_ambiguous_or_leads_outside_is_refused() {
        for text in [r#"{"seed":1,"seed":2}"#, r#"{"seed":9007199254740993}"#, r#"{"payload":["../a"]}"#] {
            assert!(TrainingPlan::parse(text).is_err(), "{text}");
        }
    }
}
