use serde_json::json;

use super::{CommonOptions, common, terminal};
use crate::{
    base::error::{Error, Exit, Result},
    host::{
        arithmetic::{Backend, Calculator},
        docker,
        environment::gpu,
        onnx::{Library, Load},
        runners::worker,
    },
    views::tone::Tone,
};

const WIDTH: usize = 7;

/// Say which optional parts this host has, and how to get the others
///
/// It exits 0 either way: a pipeline needs only the parts that its stages use.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog doctor")]
pub struct DoctorArgs;

impl DoctorArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let project = common::project(common::pipeline_file(None)?.as_deref(), &common.ledger_folder(None)?)?;
        let runtime = Library::find(Some(project.root())).and_then(|library| {
            worker::ask(&Load { library: library.path.clone() }, library.variables())?;
            Ok(library.path.display().to_string())
        });
        let parts = [
            ("Docker", docker::Engine::connect().map(|engine| format!("engine {}", engine.version))),
            ("ONNX Runtime", runtime),
            ("libtorch", libtorch()),
            ("GPU", gpus()),
            ("Slurm", crate::host::slurm::version()),
        ];
        if common.json {
            let part = |(name, found): &(&str, Result<String>)| match found {
                Ok(detail) => json!({ "name": name, "present": true, "detail": detail }),
                Err(error) => {
                    json!({ "name": name, "present": false, "detail": error.message, "hint": error.hint })
                }
            };
            terminal::json(&json!({ "parts": parts.iter().map(part).collect::<Vec<_>>() }));
            return Ok(Exit::Success);
        }
        for (name, found) in parts {
            match found {
                Ok(detail) => terminal::verdict(Tone::Good, "ok", WIDTH, format_args!("{name}: {detail}")),
                Err(Error { message, hint, .. }) => {
                    terminal::verdict(Tone::Doubtful, "missing", WIDTH, format_args!("{name}: {message}"));
                    hint.iter().for_each(|hint| terminal::line(format_args!("{:WIDTH$}   {hint}", "")));
                }
            }
        }
        Ok(Exit::Success)
    }
}

fn libtorch() -> Result<String> {
    let calculator = Calculator::start(Some(Backend::Torch), None)?;
    Ok(calculator.description().library.clone().unwrap_or_default())
}

fn gpus() -> Result<String> {
    let absent = |why| {
        Error::unavailable(why).old_hint("it needs an NVIDIA card and its driver; CPU stages do without")
    };
    let cards =
        gpu::cards().and_then(|cards| if cards.is_empty() { Err("there is no card") } else { Ok(cards) });
    cards.map(gpu::summary).map_err(absent)
}
