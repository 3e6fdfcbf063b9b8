//! The options that all commands share, and finding the ledger, key and project from them.

use std::path::{Path, PathBuf};

use ledger_schema::{
    PublicKey, RunId, StageName,
    body::{PipelineDeclared, Role},
};
use stagelog_replay::{
    MemoryStore, history,
    lineage::{Lineage, Successes},
    rules::Rules,
};

use crate::{
    arithmetic::{self, Backend},
    download,
    environment::gpu,
    error::{Error, Result},
    executor::Wishes,
    keys::{self, Key},
    ledger::{Checks, Ledger, Remote, Writer},
    os::files::{self, OWN_PREFIX},
    pipeline::Pipeline,
    project::{Project, working_folder},
    slurm::{Cluster, Ticket},
    source::Source,
    terminal,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Setting {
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

impl Setting {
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
                .hint("make it on the server's host, and run `stagelog serve` there"));
        }
        Ok(self.ledger.as_deref().map_or(working_folder()?.join(OWN_PREFIX), Ledger::named))
    }

    /// Where the ledger is, or would be made, for work on `pipeline` or in the working folder.
    pub fn ledger_folder(&self, pipeline: Option<&Path>) -> Result<PathBuf> {
        if let Some(url) = self.server() {
            return Remote::mirror_of(url);
        }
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
            .map_err(|error| if Ledger::exists(folder) { error } else { error.hint(cure) })?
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
    pub fn source(&self, named: Option<&str>) -> Result<Source> {
        named.map_or_else(|| self.open().map(Source::Own), Source::open)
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

/// Verifies the journal and folds it afresh: all of it, or one run's events. Audits trust no cache.
pub fn audited_history(
    ledger: &Ledger,
    run: Option<RunId>,
    trust: Option<PublicKey>,
) -> Result<(Rules, MemoryStore)> {
    let mut store = MemoryStore::default();
    let audit = ledger.verify(&Checks { trust, seal: true, ..Checks::default() }, |logged| match run {
        Some(run) if run != logged.event().run => Ok(()),
        _ => Ok(history::fold(&mut store, logged)?),
    })?;
    Ok((audit.passed()?, store))
}

/// Verifies the journal, and links its runs.
pub fn audited_lineage(ledger: &Ledger, trust: Option<PublicKey>) -> Result<(Rules, Lineage)> {
    let (mut store, mut successes) = (MemoryStore::default(), Successes::default());
    let audit = ledger.verify(&Checks { trust, seal: true, ..Checks::default() }, |logged| {
        Ok(history::fold(&mut store, logged).and_then(|()| successes.note(&store, logged))?)
    })?;
    let (rules, lineage) = (audit.passed()?, successes.link(|tree| ledger.objects().manifest(tree).ok()));
    if let unread @ 1.. = lineage.unread_folders() {
        terminal::warn(format_args!(
            "the store lacks the manifests of {}, so the files in those are not followed",
            terminal::count(unread, "folder")
        ));
    }
    Ok((rules, lineage))
}

/// The latest successful run of each named stage, or with no names, of each current one.
pub fn successes(stages: Vec<history::Stage>, names: &[String]) -> Result<Vec<history::Success>> {
    if names.is_empty() {
        return Ok(stages
            .into_iter()
            .filter(|stage| !stage.retired)
            .filter_map(|stage| stage.success)
            .collect());
    }
    let find = |name: &String| {
        let stage = stages
            .iter()
            .find(|stage| stage.name.as_str() == name)
            .ok_or_else(|| unknown_stage(name, &stages))?;
        let never = || {
            Error::bad_input(format!("the stage {name} has no successful run"))
                .hint("`stagelog status` says why")
        };
        stage.success.clone().ok_or_else(never)
    };
    names.iter().map(find).collect()
}

pub fn unknown_stage(name: &str, stages: &[history::Stage]) -> Error {
    Error::bad_input(format!("the ledger has no stage {name:?}"))
        .suggest(name, stages.iter().map(|stage| StageName::as_str(&stage.name)))
}

#[derive(clap::Args)]
pub struct Device {
    /// Where built-in stages compute [default: the CPU, unless a stage says otherwise]
    #[arg(long, value_name = "cpu|cuda:N")]
    device: Option<gpu::Device>,
    /// What computes features; both give the same bits [default: torch on a GPU, and otherwise native]
    #[arg(long)]
    backend: Option<Backend>,
}

impl Device {
    /// A GPU or a backend that is asked for is never replaced by another.
    pub fn wishes(&self) -> Result<Wishes> {
        if self.backend == Some(Backend::Torch) {
            arithmetic::find_worker()?;
        }
        if let Some(gpu::Device::Cuda(number)) = self.device {
            gpu::find(number)?;
        }
        Ok(self.unchecked())
    }

    /// For work on other hosts.
    pub fn unchecked(&self) -> Wishes {
        Wishes { device: self.device, backend: self.backend, ..Wishes::default() }
    }
}

#[derive(clap::Args)]
pub struct Slurm {
    /// With --on slurm, an option for every job, such as --sbatch=--account=lab. It overrides the stages' own
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = parse_sbatch)]
    sbatch: Vec<String>,
}

/// sbatch would take any other word for the script.
fn parse_sbatch(option: &str) -> Result<String, &'static str> {
    option
        .starts_with("--")
        .then(|| option.to_owned())
        .ok_or("write one long option, as in --sbatch=--qos=long")
}

impl Slurm {
    /// Passes on `is_used`.
    pub fn check(&self, is_used: bool) -> Result<bool> {
        (is_used || self.sbatch.is_empty())
            .then_some(is_used)
            .ok_or_else(|| Error::bad_input("--sbatch needs --on slurm"))
    }

    pub fn connect(&self, project: &Path) -> Result<Cluster> {
        Cluster::connect(project, &self.sbatch)
    }
}
