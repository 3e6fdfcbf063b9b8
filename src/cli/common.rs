//! The options that all commands share, and finding the ledger, key and project from them.

use std::path::{Path, PathBuf};

use ledger_schema::body::{PipelineDeclared, Role};

use crate::{
    audit::target::AuditTarget,
    base::{
        error::{Error, Result},
        os::{files, files::OWN_PREFIX},
        project::{Project, working_folder},
    },
    host::{download, slurm::Ticket},
    pipeline::Pipeline,
    store::{
        keys,
        keys::Key,
        ledger::{Ledger, Remote, Writer},
    },
};

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct CommonOptions {
    /// The ledger's folder, or its server's URL [default: the nearest .stagelog upward]
    #[arg(long, global = true, env = "STAGELOG_LEDGER", value_name = "DIR|URL", hide_env_values = true)]
    ledger: Option<PathBuf>,
    /// The private key's file [default: ~/.config/stagelog/key.pem]
    #[arg(long, global = true, env = "STAGELOG_KEY", value_name = "FILE", hide_env_values = true)]
    key: Option<PathBuf>,
    /// A further key to sign checkpoints with, if yours lacks the role log
    #[arg(long, global = true, env = "STAGELOG_LOG_KEY", value_name = "FILE", hide_env_values = true)]
    log_key: Vec<PathBuf>,
    /// Sign into this folder, and leave the ledger as it is; `stagelog push` delivers it later
    #[arg(long, global = true, env = "STAGELOG_SPOOL", value_name = "DIR", hide_env_values = true)]
    pub spool: Option<PathBuf>,
    /// Be a task of the Slurm batch in this folder
    #[arg(long, global = true, hide = true)]
    ticket: Option<PathBuf>,
    /// Report in JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl CommonOptions {
    pub fn key_path(&self) -> Result<PathBuf> {
        keys::locate(self.key.as_deref())
    }

    pub fn ticket(&self) -> Option<Ticket<'_>> {
        self.ticket.as_deref().map(Ticket::of)
    }

    pub fn server(&self) -> Option<&str> {
        self.ledger.as_deref()?.to_str().filter(|text| download::is_url(text))
    }

    /// Where `init` and `import` make a ledger.
    pub fn new_ledger(&self) -> Result<PathBuf> {
        if self.server().is_some() {
            return Err(Error::bad_input("a ledger cannot be made at a URL")
                .old_hint("make it on the server's host, and run `stagelog serve` there"));
        }
        Ok(self.ledger.as_deref().map_or(working_folder()?.join(OWN_PREFIX), Ledger::named))
    }

    /// Where the ledger is, or would be made, for work on `pipeline` or in the working folder.
    pub fn ledger_folder(&self, pipeline: Option<&Path>) -> Result<PathBuf> {
        if let Some(url) = self.server() {
            return Remote::mirror_of(url);
        }
        self.ledger.iter().try_for_each(|place| download::check_has_scheme(&place.to_string_lossy()))?;
        let here = working_folder()?;
        let there =
            pipeline.and_then(|file| files::parent(file).canonicalize().ok()).unwrap_or_else(|| here.clone());
        let found = self
            .ledger
            .as_deref()
            .map(Ledger::named)
            .or_else(|| Ledger::nearest(&here))
            .or_else(|| Ledger::nearest(&there));
        Ok(found.unwrap_or_else(|| if there.starts_with(&here) { here } else { there }.join(OWN_PREFIX)))
    }

    pub fn open(&self) -> Result<Ledger> {
        self.open_at(&self.ledger_folder(None)?)
    }

    /// `folder` is what [`Self::ledger_folder`] gave.
    pub fn open_at(&self, folder: &Path) -> Result<Ledger> {
        let Some(spool) = &self.spool else {
            return self.server().map_or_else(|| Ledger::open(folder), |url| Ledger::mirror(url, folder));
        };
        let ledger = match self.server().filter(|_| !Ledger::exists(folder)) {
            Some(url) => Ledger::mirror(url, folder),
            None => Ledger::open(folder),
        };
        let cure = "a spool needs a copy of the log: run `stagelog status` once with a route to the server and this \
                    home folder, or `stagelog import` an export and name that with --ledger";
        ledger
            .map_err(|error| if Ledger::exists(folder) { error } else { error.old_hint(cure) })?
            .spooling_to(spool)
    }

    /// Likewise, where there need be none.
    pub fn find_at(&self, folder: &Path) -> Result<Option<Ledger>> {
        (self.server().is_some() || Ledger::exists(folder)).then(|| self.open_at(folder)).transpose()
    }

    pub fn open_or_create(&self, folder: &Path) -> Result<Ledger> {
        (self.server().is_none() && self.spool.is_none())
            .then(|| Ledger::create(folder, &self.key_path()?, None))
            .transpose()?;
        self.open_at(folder)
    }

    /// What the user named, or else their own ledger.
    pub fn source(&self, named: Option<&str>) -> Result<AuditTarget> {
        named.map_or_else(|| self.open().map(AuditTarget::Own), AuditTarget::open)
    }

    pub fn log_keys(&self) -> Result<Vec<Key>> {
        self.log_key.iter().map(|path| keys::require(path)).collect()
    }

    pub fn writer<'a>(&self, ledger: &'a Ledger) -> Result<Writer<'a>> {
        self.writer_as(ledger, &[Role::Operator])
    }

    /// The key must have one of `roles`.
    pub fn writer_as<'a>(&self, ledger: &'a Ledger, roles: &[Role]) -> Result<Writer<'a>> {
        Writer::new(ledger, keys::require(&self.key_path()?)?, self.log_keys()?, roles)
    }
}

/// The pipeline file that was named, or else the nearest.
pub fn pipeline_file(named: Option<&Path>) -> Result<Option<PathBuf>> {
    match named {
        Some(file) if !file.is_file() => {
            Err(Error::bad_input(format!("there is no pipeline file {}", file.display())))
        }
        Some(file) => Ok(Some(file.to_owned())),
        None => Ok(Pipeline::nearest(&working_folder()?)),
    }
}

/// The project of a pipeline file, or with none, the ledger's.
pub fn project(file: Option<&Path>, ledger: &Path) -> Result<Project> {
    file.map_or_else(|| Project::of(ledger), |file| Project::around(files::parent(file), ledger))
}

/// Loads `file`, and those of the `declared` pipelines whose files are still there.
pub fn pipelines(
    file: Option<&Path>,
    declared: &[PipelineDeclared],
    project: &Project,
) -> Result<Vec<Pipeline>> {
    let mut pipelines = Vec::from_iter(file.map(|file| Pipeline::load(file, project)).transpose()?);
    for path in declared.iter().map(|pipeline| &pipeline.path) {
        if project.locate(path).is_file() && pipelines.iter().all(|loaded| loaded.path != *path) {
            pipelines.push(Pipeline::load(&project.locate(path), project)?);
        }
    }
    Ok(pipelines)
}
