use ledger_schema::body::EngineInstalled;
use serde_json::{Value, json};
use stagelog_replay::models::{self, Model};

use super::{CommonOptions, terminal};
use crate::base::{
    error::{Exit, Result},
    notice,
};

/// List each model's source, image, engine, checks and installed versions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog models --json")]
pub struct ModelsArgs;

impl ModelsArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let (models, installs) = common
            .open()?
            .locked(|locked| Ok((models::models(locked.state())?, models::installs(locked.state())?)))?;
        let installs_of = |model: &Model| {
            installs.iter().filter(|install| install.candidate == model.candidate.path).collect::<Vec<_>>()
        };
        if common.json {
            let models: Vec<_> = models.iter().map(|model| to_json(model, &installs_of(model))).collect();
            terminal::json(&json!({ "models": models }));
        } else if models.is_empty() {
            notice::note("the ledger has no engines yet");
        } else {
            models.iter().for_each(|model| print(model, &installs_of(model)));
        }
        Ok(Exit::Success)
    }
}

fn word(check: Option<bool>) -> &'static str {
    check.map_or("not-run", super::log::passed)
}

fn to_json(model: &Model, installs: &[&EngineInstalled]) -> Value {
    let install = |install: &&EngineInstalled| json!({ "repository": install.repository, "name": install.name, "version": install.version, "engine": install.engine });
    json!({
        "candidate": model.candidate.path,
        "stage": model.stage,
        "source": model.candidate.source,
        "recipe": model.candidate.recipe,
        "image": model.image,
        "engine": model.engine,
        "origin": model.origin,
        "reused_from": model.reused_from,
        "contract": word(model.contract),
        "smoke": word(model.smoke),
        "installed": installs.iter().map(install).collect::<Vec<_>>(),
    })
}

fn print(model: &Model, installs: &[&EngineInstalled]) {
    let (candidate, recipe) = (&model.candidate, &model.candidate.recipe);
    let field =
        |name: &str, value: std::fmt::Arguments<'_>| terminal::line(format_args!("  {name:<9} {value}"));
    terminal::line(&candidate.path);
    field("source", format_args!("{:.12}  {}", recipe.model, candidate.source));
    model
        .image
        .iter()
        .for_each(|image| field("image", format_args!("{:.12}  {}", image.id.0, image.reference)));
    match &model.reused_from {
        Some(from) => field("engine", format_args!("{:.12}  reused from {from}", model.engine)),
        None => field(
            "engine",
            format_args!("{:.12}  for {} on {}", model.engine, recipe.backend, recipe.device.name),
        ),
    }
    field("checks", format_args!("contract {}, smoke {}", word(model.contract), word(model.smoke)));
    for EngineInstalled { repository, name, version, engine, .. } in installs {
        let earlier = if *engine == model.engine {
            String::new()
        } else {
            format!(", with the earlier engine {engine:.12}")
        };
        field("installed", format_args!("version {version} of {repository}/{name}{earlier}"));
    }
}
