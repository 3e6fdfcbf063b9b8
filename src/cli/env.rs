//! `stagelog env`, which prints the Python environment that a stage ran in.

use std::path::PathBuf;

use ledger_schema::{
    Body,
    body::{Environment, LockedPackage, OriginKind, PythonEnvironment, PythonLock},
};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, json::sorted, notice, text},
    host::python::{PythonError, installers::PackageSource, standard},
    stage,
    views::events,
};

/// Show the Python environment that a stage ran in
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog env show train")]
pub enum EnvArgs {
    /// Print the signed lock of a stage's interpreter and packages
    #[command(
        after_help = "Examples:\n  stagelog env show train\n  stagelog env show train --format pylock > pylock.toml"
    )]
    Show(EnvShowArgs),
}

#[derive(clap::Args)]
pub struct EnvShowArgs {
    /// The stage's name
    stage: String,
    /// The stage's run whose id starts so, instead of its latest
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Print it as a file that other tools install from
    #[arg(long)]
    format: Option<LockFormat>,
    /// For pylock, name the wheels in this folder, instead of asking uv for those of your index
    #[arg(long, value_name = "DIR", requires = "format")]
    wheels: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LockFormat {
    /// The standard pylock.toml
    Pylock,
    /// conda's explicit list
    Conda,
}

/// What `stagelog env show --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct EnvShowOutput<'a> {
    /// The commit that was checked out, or null.
    git_commit: Option<&'a str>,
    /// Whether tracked files differed from that commit, or null if that is not known.
    git_dirty: Option<bool>,
    /// The lock that the run signed.
    #[serde(serialize_with = "sorted")]
    lock: &'a PythonLock,
    /// The stage's name.
    name: &'a str,
    /// The interpreter and its environment.
    #[serde(serialize_with = "sorted")]
    python: &'a PythonEnvironment,
    /// The lock in the format of `--format`, or null.
    text: Option<String>,
}

impl EnvArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let Self::Show(show) = self;
        show.execute(common)?;
        Ok(Exit::Success)
    }
}

impl EnvShowArgs {
    fn execute(self, common: &CommonOptions) -> Result<()> {
        let source = PackageSource::new(self.wheels.as_deref())?;
        let ledger = common.open()?;
        let stage_events = events::of_stage(&ledger, &self.stage, self.run.as_deref())?;
        let environment = stage_events.iter().rev().find_map(|logged| match logged.witnessed() {
            Some(Body::StageStarted(started)) => Some(&started.environment),
            _ => None,
        });
        let environment = environment.ok_or(PythonError::NoLock)?;
        let python = environment.python.as_ref().ok_or(PythonError::NoLock)?;
        let lock = stage::recorded_lock(environment, ledger.objects())?.ok_or(PythonError::NoLock)?;

        let standard = match self.format {
            Some(LockFormat::Pylock) => Some(standard::pylock(&lock, &source)?),
            Some(LockFormat::Conda) => Some(standard::conda_list(&lock)?),
            None => None,
        };
        for gap in standard.iter().flat_map(|standard| &standard.gaps) {
            notice::warn(gap);
        }
        let text = standard.map(|standard| standard.text);
        if common.json {
            terminal::json(&EnvShowOutput {
                git_commit: environment.git_commit.as_deref(),
                git_dirty: environment.git_dirty,
                lock: &lock,
                name: &self.stage,
                python,
                text,
            });
        } else if let Some(text) = text {
            terminal::raw(text::clean(&text).as_bytes());
        } else {
            print(environment, python, &lock);
        }
        Ok(())
    }
}

fn print(environment: &Environment, python: &PythonEnvironment, lock: &PythonLock) {
    let version = lock.version.as_deref().unwrap_or("of an unknown version");
    terminal::line(format_args!("Python {version} at {}", python.interpreter));
    if let Some(commit) = crate::host::environment::commit_in_words(environment) {
        terminal::line(format_args!("git {commit}"));
    }
    let name_width = lock.packages.iter().map(|package| package.name.len()).max().unwrap_or(0);
    let version_width = lock.packages.iter().map(|package| package.version.len()).max().unwrap_or(0);
    for package in &lock.packages {
        let LockedPackage { name, version, files, .. } = package;
        let files = files.map(|digest| format!("{digest:.12}")).unwrap_or_default();
        let origin = origin_in_words(package);
        terminal::line(format_args!("  {name:name_width$}  {version:version_width$}  {files:12}  {origin}"));
    }
}

fn origin_in_words(package: &LockedPackage) -> String {
    let origin = &package.origin;
    let url = origin.url.as_deref().unwrap_or_default();
    match origin.kind {
        OriginKind::Index => "index".to_owned(),
        OriginKind::Vcs => {
            let [vcs, commit] = [&origin.vcs, &origin.commit].map(|text| text.as_deref().unwrap_or_default());
            format!("{vcs}+{url}@{commit}")
        }
        OriginKind::Editable => format!("editable, {url}"),
        OriginKind::PathFile => format!("import path, {}", origin.import_paths.join(", ")),
        OriginKind::Unlisted => "belongs to no package".to_owned(),
        _ => url.to_owned(),
    }
}
