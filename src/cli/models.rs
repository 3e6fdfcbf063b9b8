//! `stagelog models`.

use std::fmt::Display;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice},
    views::{
        models,
        models::{InstalledVersionOutput, ModelOutput},
    },
};

/// List each model's source, image, engine, checks and installed versions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog models --json")]
pub struct ModelsArgs;

impl ModelsArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let output = models::list(&common.open()?)?;
        if common.json {
            terminal::json(&output);
        } else if output.models.is_empty() {
            notice::note("the ledger has no engines yet");
        } else {
            for model in &output.models {
                print(model);
            }
        }
        Ok(Exit::Success)
    }
}

fn print(model: &ModelOutput) {
    let recipe = &model.recipe;
    terminal::line(&model.candidate);
    field("source", format_args!("{:.12}  {}", recipe.model, model.source));
    if let Some(image) = &model.image {
        field("image", format_args!("{:.12}  {}", image.id.0, image.reference));
    }
    let provenance = match &model.reused_from {
        Some(from) => format!("reused from {from}"),
        None => format!("for {} on {}", recipe.backend, recipe.device.name),
    };
    field("engine", format_args!("{:.12}  {provenance}", model.engine));
    field("checks", format_args!("contract {}, smoke {}", model.contract, model.smoke));
    for InstalledVersionOutput { engine, name, repository, version } in &model.installed {
        let mut words = format!("version {version} of {repository}/{name}");
        if *engine != model.engine {
            words.push_str(&format!(", with the earlier engine {engine:.12}"));
        }
        field("installed", words);
    }
}

fn field(name: &str, value: impl Display) {
    terminal::line(format_args!("  {name:<9} {value}"));
}
