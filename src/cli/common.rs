//! The options that all commands share, and how the ledger, the key and the project are found from them.

use std::path::{Path, PathBuf};

use ledger_schema::body::{PipelineDeclared, Role};

use super::pasted::{self, LedgerAccess};
use crate::{
    audit::{
        export::{Export, ExportReadError},
        target::AuditTarget,
    },
    base::{
        error::{ErrorKind, Fact, Hint, Result},
        os::{files, files::OWN_PREFIX},
        project::{Project, working_folder},
    },
    host::{http, http::RemoteError, slurm::Ticket},
    pipeline::Pipeline,
    store::{
        bucket::Bucket,
        keys,
        keys::Key,
        ledger::{Ledger, OptionalWriter, Remote, Writer, error::LedgerError},
        shelf::SHELF_WITHOUT_LEDGER,
    },
};

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct CommonOptions {
    /// The ledger's folder, its server's URL, or an export to read [default: the nearest .stagelog upward]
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

#[derive(Debug, thiserror::Error)]
enum CommonOptionsError {
    #[error("a ledger cannot be made at a URL")]
    NewLedgerAtUrl,
    #[error("there is no pipeline file {}", path.display())]
    NoPipelineFile { path: PathBuf },
}

impl Fact for CommonOptionsError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

impl Hint for CommonOptionsError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::NewLedgerAtUrl => {
                Some("make it on the server's host, and run `stagelog serve` there".into())
            }
            Self::NoPipelineFile { .. } => None,
        }
    }
}

impl CommonOptions {
    pub fn key_path(&self) -> Result<PathBuf> {
        keys::locate(self.key.as_deref())
    }

    /// Returns the flags that name the ledger and the key, unless a variable names them too.
    pub fn flags_to_repeat(&self) -> Vec<String> {
        let mut flags = Vec::new();
        for (flag, variable, path) in
            [("--ledger", "STAGELOG_LEDGER", &self.ledger), ("--key", "STAGELOG_KEY", &self.key)]
        {
            if let Some(path) = path
                && std::env::var_os(variable).is_none_or(|value| value != path.as_os_str())
            {
                flags.extend([flag.to_owned(), path.to_string_lossy().into_owned()]);
            }
        }
        flags
    }

    pub fn ticket(&self) -> Option<Ticket<'_>> {
        self.ticket.as_deref().map(Ticket::of)
    }

    /// Returns the URL in `--ledger`, if that is one.
    pub fn server(&self) -> Option<&str> {
        let text = self.ledger.as_deref()?.to_str()?;
        if http::is_url(text) { Some(text) } else { None }
    }

    /// Returns the place in `--ledger`, if that is an export on disk or in S3. Only its server can say what a URL is.
    fn named_export(&self) -> Option<&str> {
        let path = self.ledger.as_deref()?;
        let place = path.to_str()?;
        if Bucket::is_named_by(place) || Export::is_at(path) { Some(place) } else { None }
    }

    fn check_is_no_export(&self) -> Result<()> {
        match self.named_export() {
            Some(place) => Err(LedgerError::IsExport { place: place.to_owned() }.into()),
            None => Ok(()),
        }
    }

    /// Returns where `init` and `import` make a ledger. They never look upward for one.
    pub fn new_ledger(&self) -> Result<PathBuf> {
        if self.server().is_some() {
            return Err(CommonOptionsError::NewLedgerAtUrl.into());
        }
        self.check_is_no_export()?;
        let here = working_folder()?;
        match &self.ledger {
            Some(named) => Ok(Ledger::named(named)),
            None => Ok(here.join(OWN_PREFIX)),
        }
    }

    /// Returns where the ledger is, or would be made, for work on `pipeline` or in the working folder. For a server,
    /// that is the folder of its mirror.
    pub fn ledger_folder(&self, pipeline: Option<&Path>) -> Result<PathBuf> {
        if let Some(url) = self.server() {
            return Remote::mirror_of(url);
        }
        if let Some(named) = &self.ledger {
            // A URL that lacks its scheme must not be taken for a folder.
            http::check_has_scheme(&named.to_string_lossy())?;
        }
        let here = working_folder()?;
        if let Some(named) = &self.ledger {
            return Ok(Ledger::named(named));
        }
        let pipeline_folder = pipeline.and_then(|file| files::parent(file).canonicalize().ok());
        Ok(Ledger::default_folder(&here, pipeline_folder.as_ref().unwrap_or(&here)))
    }

    /// Opens the ledger of the working folder, or the one that was named.
    pub fn open(&self) -> Result<Ledger> {
        self.open_at(&self.ledger_folder(None)?)
    }

    /// Like [`Self::open`], but returns `None` if there is no ledger.
    pub fn open_if_present(&self) -> Result<Option<Ledger>> {
        self.find_at(&self.ledger_folder(None)?)
    }

    /// Opens the ledger in `folder`, which is what [`Self::ledger_folder`] gave. An export is audited, and gives a
    /// ledger that can only be read.
    pub fn open_at(&self, folder: &Path) -> Result<Ledger> {
        match self.target_at(folder)? {
            AuditTarget::Own(ledger) | AuditTarget::Foreign(ledger) => Ok(ledger),
            AuditTarget::Export(export) => {
                let project = project(pipeline_file(None)?.as_deref(), folder)?;
                export.into_ledger(project.root().join(SHELF_WITHOUT_LEDGER))
            }
        }
    }

    /// Opens the ledger in `folder`, or the export that `--ledger` names. Later hints then name it too.
    fn target_at(&self, folder: &Path) -> Result<AuditTarget> {
        let target = if let Some(spool) = &self.spool {
            self.check_is_no_export()?;
            AuditTarget::Own(Ledger::open_with_spool(folder, self.server(), spool)?)
        } else if let Some(url) = self.server() {
            open_url(url, folder)?
        } else if let Some(place) = self.named_export() {
            AuditTarget::Export(Export::open(place)?)
        } else {
            AuditTarget::Own(Ledger::open(folder)?)
        };
        if let Some(named) = &self.ledger {
            let access = match target {
                AuditTarget::Export(_) => LedgerAccess::ReadOnly,
                _ if self.server().is_some() => LedgerAccess::Served,
                _ => LedgerAccess::Own,
            };
            pasted::name_ledger(&named.to_string_lossy(), access);
        }
        Ok(target)
    }

    /// Like [`Self::open_at`], but returns `None` if there is no ledger. A server always has one.
    pub fn find_at(&self, folder: &Path) -> Result<Option<Ledger>> {
        if self.server().is_none() && self.named_export().is_none() && !Ledger::exists(folder) {
            return Ok(None);
        }
        self.open_at(folder).map(Some)
    }

    /// Like [`Self::open_at`], but first makes the ledger if there is none. A server or a spool needs one that exists.
    pub fn open_or_create(&self, folder: &Path) -> Result<Ledger> {
        self.check_is_no_export()?;
        if self.server().is_none() && self.spool.is_none() {
            Ledger::create(folder, &self.key_path()?, None)?;
        }
        self.open_at(folder)
    }

    /// Opens what the user named for an audit, or else their own ledger.
    pub fn source(&self, named: Option<&str>) -> Result<AuditTarget> {
        match named {
            Some(place) => {
                let target = AuditTarget::open(place)?;
                pasted::name_ledger(place, LedgerAccess::ReadOnly);
                Ok(target)
            }
            None => self.target_at(&self.ledger_folder(None)?),
        }
    }

    pub fn log_keys(&self) -> Result<Vec<Key>> {
        self.log_key.iter().map(|path| keys::require(path)).collect()
    }

    /// Returns a writer that signs with the user's key, which must be an operator's.
    pub fn writer<'a>(&self, ledger: &'a Ledger) -> Result<Writer<'a>> {
        self.writer_as(ledger, &[Role::Operator])
    }

    /// Returns a writer that signs with the user's key, which must have one of `roles`.
    pub fn writer_as<'a>(&self, ledger: &'a Ledger, roles: &[Role]) -> Result<Writer<'a>> {
        let key = keys::require(&self.key_path()?)?;
        Writer::new(ledger, key, self.log_keys()?, roles)
    }

    /// Like [`Self::writer`], for a command that goes on if there is no ledger or the user cannot write to it.
    pub fn optional_writer<'a>(&self, ledger: Option<&'a Ledger>) -> Result<OptionalWriter<'a>> {
        OptionalWriter::new(ledger, |ledger| self.writer(ledger))
    }
}

/// Opens the mirror, in `folder`, of the server at `url`. If that is no server of ours, it may host an export.
fn open_url(url: &str, folder: &Path) -> Result<AuditTarget> {
    let error = match Ledger::mirror(url, folder) {
        Ok(mirror) => return Ok(AuditTarget::Own(mirror)),
        Err(error) => error,
    };
    // A log that this host has a mirror of must always be held against that mirror.
    if !matches!(error.fact(), Some(RemoteError::NotStagelog { .. })) || Ledger::exists(folder) {
        return Err(error);
    }
    match Export::open(url) {
        Ok(export) => Ok(AuditTarget::Export(export)),
        Err(other) if matches!(other.fact(), Some(ExportReadError::NoExport { .. })) => Err(error),
        Err(other) => Err(other),
    }
}

/// Returns the pipeline file that was named, or else the nearest.
pub fn pipeline_file(named: Option<&Path>) -> Result<Option<PathBuf>> {
    match named {
        Some(file) if file.is_file() => Ok(Some(file.to_owned())),
        Some(file) => Err(CommonOptionsError::NoPipelineFile { path: file.to_owned() }.into()),
        None => Ok(Pipeline::nearest(&working_folder()?)),
    }
}

/// Returns the project of a pipeline file, or with none, the project of the ledger in the folder `ledger`.
pub fn project(file: Option<&Path>, ledger: &Path) -> Result<Project> {
    match file {
        Some(file) => Project::around(files::parent(file), ledger),
        None => Project::of(ledger),
    }
}

/// Loads `file`, and those of the `declared` pipelines whose files are still there. None is loaded twice.
pub fn pipelines(
    file: Option<&Path>,
    declared: &[PipelineDeclared],
    project: &Project,
) -> Result<Vec<Pipeline>> {
    let mut pipelines = Vec::new();
    if let Some(file) = file {
        pipelines.push(Pipeline::load(file, project)?);
    }
    for pipeline in declared {
        let file = project.locate(&pipeline.path);
        let is_loaded = pipelines.iter().any(|loaded| loaded.path == pipeline.path);
        if file.is_file() && !is_loaded {
            pipelines.push(Pipeline::load(&file, project)?);
        }
    }
    Ok(pipelines)
}
