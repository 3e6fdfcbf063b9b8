//! The flags that choose the Python of a replay.

use std::path::PathBuf;

use crate::{
    base::{error::Result, project::working_folder},
    host::{
        environment,
        python::{Interpreter, installers::PackageSource, rebuild::EnvironmentBuilder},
    },
    rerun::PythonSettings,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("installs").args(["rebuild", "vary"]).multiple(true))]
pub struct PythonArgs {
    /// Run commands in this Python or environment [default: the recorded one, or else the active or the project's]
    #[arg(long, value_name = "PATH", conflicts_with = "rebuild")]
    python: Option<String>,
    /// Build each recorded Python environment with uv or micromamba, check it against its lock, and replay in it
    #[arg(long)]
    rebuild: bool,
    /// Take the packages for --rebuild and --vary from this folder, and not from the network
    #[arg(long, value_name = "DIR", requires = "installs")]
    wheels: Option<PathBuf>,
}

impl PythonArgs {
    pub fn settings(&self) -> Result<PythonSettings> {
        let variables = environment::allowed(std::env::vars_os().collect());
        let given = match &self.python {
            Some(text) => Some(Interpreter::typed(text, &working_folder()?, &variables)?),
            None => None,
        };
        let builder = EnvironmentBuilder::new(PackageSource::new(self.wheels.as_deref())?);
        Ok(PythonSettings { given, rebuilds: self.rebuild, builder })
    }

    /// Returns the flags that give another replay the same Python.
    pub fn flags_to_repeat(&self) -> Vec<String> {
        let mut flags = Vec::new();
        if let Some(python) = &self.python {
            flags.extend(["--python".to_owned(), python.clone()]);
        }
        if self.rebuild {
            flags.push("--rebuild".to_owned());
        }
        if let Some(folder) = &self.wheels {
            flags.extend(["--wheels".to_owned(), folder.to_string_lossy().into_owned()]);
        }
        flags
    }
}
