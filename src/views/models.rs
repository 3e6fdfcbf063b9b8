//! Lists each model of a ledger with its source, image, engine, checks and installed versions.

use std::fmt;

use ledger_schema::{
    Digest, StageName, StagePath,
    body::{EngineInstalled, ImageResolved, Recipe},
};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::models::{self, Model};

use crate::{
    base::{error::Result, json::sorted},
    store::ledger::Ledger,
};

/// What `stagelog models --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ModelsOutput {
    /// The models for which the ledger has an engine.
    pub models: Vec<ModelOutput>,
}

/// A model and its latest engine.
#[derive(Serialize, JsonSchema)]
pub struct ModelOutput {
    /// The folder that holds the engine.
    pub candidate: StagePath,
    /// How the check of the engine's contract went.
    pub contract: ModelCheckOutput,
    /// The engine's digest.
    pub engine: Digest,
    /// The image that its stage ran in.
    #[serde(serialize_with = "sorted")]
    pub image: Option<ImageResolved>,
    /// The versions that were installed from this candidate.
    pub installed: Vec<InstalledVersionOutput>,
    /// The index of the event that built the engine, or else adopted it.
    pub origin: u64,
    /// What the engine was built from, and how.
    #[serde(serialize_with = "sorted")]
    pub recipe: Recipe,
    /// Where the engine was taken from, if it was reused.
    pub reused_from: Option<String>,
    /// How the engine's smoke test went.
    pub smoke: ModelCheckOutput,
    /// The source model's file.
    pub source: StagePath,
    /// The stage that builds the engine.
    pub stage: Option<StageName>,
}

/// A version in a model repository.
#[derive(Serialize, JsonSchema)]
pub struct InstalledVersionOutput {
    /// The digest of the engine that was installed.
    pub engine: Digest,
    /// The model's name in the repository.
    pub name: String,
    /// The repository's folder.
    pub repository: StagePath,
    /// The version's number.
    pub version: u64,
}

/// How one check of an engine went.
#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ModelCheckOutput {
    /// The engine passed the check.
    Passed,
    /// The engine failed the check.
    Failed,
    /// The check has not been made.
    NotRun,
}

impl ModelCheckOutput {
    fn of(passed: Option<bool>) -> Self {
        match passed {
            Some(true) => Self::Passed,
            Some(false) => Self::Failed,
            None => Self::NotRun,
        }
    }
}

impl fmt::Display for ModelCheckOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::NotRun => "not-run",
        })
    }
}

pub fn list(ledger: &Ledger) -> Result<ModelsOutput> {
    ledger.locked(|locked| {
        let models = models::models(locked.state())?;
        let installs = models::installs(locked.state())?;
        Ok(ModelsOutput { models: models.into_iter().map(|model| describe(model, &installs)).collect() })
    })
}

fn describe(model: Model, all_installs: &[EngineInstalled]) -> ModelOutput {
    let mut installed = Vec::new();
    for install in all_installs.iter().filter(|install| install.candidate == model.candidate.path) {
        installed.push(InstalledVersionOutput {
            engine: install.engine,
            name: install.name.clone(),
            repository: install.repository.clone(),
            version: install.version,
        });
    }
    ModelOutput {
        candidate: model.candidate.path,
        contract: ModelCheckOutput::of(model.contract),
        engine: model.engine,
        image: model.image,
        installed,
        origin: model.origin,
        recipe: model.candidate.recipe,
        reused_from: model.reused_from,
        smoke: ModelCheckOutput::of(model.smoke),
        source: model.candidate.source,
        stage: model.stage,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_has_the_same_word_in_text_and_in_json() {
        for (passed, word) in [(Some(true), "passed"), (Some(false), "failed"), (None, "not-run")] {
            let check = ModelCheckOutput::of(passed);
            assert_eq!(check.to_string(), word);
            assert_eq!(serde_json::to_value(check).unwrap(), word);
        }
    }
}
