//! `stagelog replay`. What it prints is in `super::verdicts`.

mod error;
mod python;
mod spot;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Mutex,
};

use clap::ValueEnum as _;
use ledger_schema::{KeyId, LedgerId, body::Role};

use self::{error::ReplayUsageError, python::PythonArgs, spot::SpotArgs};
use super::{CommonOptions, anchors::Anchors, common, placement, verdicts};
use crate::{
    audit::target::AuditTarget,
    base::{
        error::Result,
        notice,
        os::files,
        project::{Project, working_folder},
    },
    cli::{ci_flags::Reports, exit::Exit},
    pipeline::Pipeline,
    rerun,
    rerun::{
        ErrorRate, OutputChain, ReplayOn, ReplayOrder, ReplaySelection, ReplayWork, Replayed, ReplayedRuns,
        Replayer, VarySettings, WorkingTree,
    },
    stage::{RunOptions, Workspace},
    store::{
        keys,
        keys::Key,
        ledger::{Ledger, Writer},
        objects::Objects,
    },
    views::ci::Case,
};

/// Rerun recorded stages, and compare their outputs with the record
///
/// The ledger is verified first. Each stage then runs in a fresh folder that holds only its recorded
/// inputs, and its verdict is appended as a signed event.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog replay features split\n  stagelog replay train --vary\n  stagelog replay train --sample 3\n  stagelog replay --from https://lab.example/ledger --trust founder.key --dry-run"
)]
pub struct ReplayArgs {
    /// Replay only these stages
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// Replay the run whose id starts so, instead of each stage's latest success
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// How many stages may run at once [default: one for each core, and on Slurm, any number]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// How many threads built-in stages use, and commands are told to use
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Where commands run [default: in their recorded image, if they have one]
    #[arg(long, value_name = "WHERE")]
    on: Option<ReplayOn>,
    /// Replay someone else's ledger folder, an export or its URL
    #[arg(long, value_name = "SOURCE", requires = "trust")]
    from: Option<String>,
    /// List what would run, and where, and run nothing
    #[arg(long, conflicts_with_all = ["verdicts", "junit", "summary"])]
    dry_run: bool,
    /// Sign the verdicts onto the end of a file, which the ledger's operator can add with `append --signed`
    #[arg(long, value_name = "FILE")]
    verdicts: Option<PathBuf>,
    /// Run commands that someone else's key signed, with your rights
    #[arg(long)]
    allow_commands: bool,
    /// Give commands only their recorded inputs and their environment: an empty home folder, and no network
    #[arg(long, conflicts_with = "refetch")]
    sealed: bool,
    /// Download sources again from their recorded URLs, instead of taking them from the store
    #[arg(long)]
    refetch: bool,
    /// Feed each rerun's outputs to the stages that read them, to see whether small differences grow
    #[arg(long)]
    chain: bool,
    /// Find what changes the outputs: repeat each stage, then change one thing at a time. Some 25 reruns each
    #[arg(long, conflicts_with = "chain")]
    vary: bool,
    /// The greatest chance that --vary blames an innocent factor. Each halving costs one more rerun for each cause
    #[arg(long, value_name = "P", requires = "vary", default_value_t)]
    error_rate: ErrorRate,
    #[command(flatten)]
    spot: SpotArgs,
    #[command(flatten)]
    python: PythonArgs,
    #[command(flatten)]
    slurm: placement::Slurm,
    #[command(flatten)]
    device: placement::DeviceArgs,
    #[command(flatten)]
    anchors: Anchors,
    #[command(flatten)]
    reports: Reports,
    /// Replay only the stages that a snapshot does not vouch for, and those that read from them
    #[arg(long, value_name = "SNAPSHOT_DIR", conflicts_with_all = ["stages", "run"])]
    changed_since: Option<PathBuf>,
    /// On a host with no GPU, count the stages that need one as not replayed, and do not fail for them
    #[arg(long)]
    accept_no_gpu: bool,
    /// Exit 0 if those two flags leave nothing to replay
    #[arg(long)]
    allow_empty: bool,
}

/// Where the verdicts of a replay go.
enum VerdictDestination<'a> {
    /// They are signed into the file that `--verdicts` names.
    File { path: &'a Path, key: &'a Key },
    /// They are appended to the user's own ledger.
    Ledger(Box<Writer<'a>>),
    /// They are only printed, because the user has no ledger.
    NoLedger,
    /// They are only printed, because this is a dry run or the user has been told why.
    Nowhere,
}

impl VerdictDestination<'_> {
    fn sign(self, replayed: ReplayedRuns<'_>, work: &ReplayWork) -> Result<()> {
        match self {
            Self::File { path, key } => rerun::sign_verdicts(replayed, work, key, path)?,
            Self::Ledger(writer) => rerun::append_verdicts(replayed, &writer)?,
            Self::NoLedger => notice::note(
                "the verdicts were not signed; pass --verdicts FILE, or work in a ledger of your own",
            ),
            Self::Nowhere => {}
        }
        Ok(())
    }
}

impl ReplayArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        if let Some(threads) = self.threads {
            rerun::set_thread_count(threads)?;
        }
        // A Slurm job is started with the arguments of its submitter, and a ticket.
        if let Some(ticket) = common.ticket() {
            let evidence = Objects::lockless(ticket.folder);
            ticket.serve(|order| self.replay_as_job(order, ticket.task, &evidence, common))?;
            return Ok(Exit::Success);
        }
        self.reports.around("replay", |cases| self.replay(common, cases))
    }

    /// Does the one task of an order that is this job's.
    fn replay_as_job(
        &self,
        order: ReplayOrder,
        task: usize,
        evidence: &Objects,
        common: &CommonOptions,
    ) -> Result<Replayed> {
        let target = common.source(self.from.as_deref())?;
        let live = live_files(&target)?;
        let run_options = RunOptions { refetch: self.refetch, ..self.device.run_options()? };
        let replayer =
            self.replayer(order.ledger, order.own_keys.clone(), &target, evidence, &live, &run_options)?;
        Ok(replayer.replay(order.task(task), &notice::relay).relayed())
    }

    fn replay(&self, common: &CommonOptions, cases: &mut Vec<Case>) -> Result<Exit> {
        let on_slurm = self.slurm.check(self.on == Some(ReplayOn::Slurm))?;
        if on_slurm && self.chain {
            return Err(ReplayUsageError::ChainOnSlurm.into());
        }
        let key = self.key(common)?;
        let target = self.target(common)?;
        let work = self.choose_work(&target)?;
        // Each Slurm job checks the device on its own node.
        let of_device = if on_slurm { self.device.unchecked() } else { self.device.run_options()? };
        let run_options = RunOptions { refetch: self.refetch, ..of_device };

        // The verdicts on someone else's ledger go into the user's own, if they have one.
        let ledger_beside = if self.from.is_some() { common.open_if_present()? } else { None };
        let own_ledger =
            if let AuditTarget::Own(ledger) = &target { Some(ledger) } else { ledger_beside.as_ref() };
        let live = live_files(&target)?;
        let destination = self.destination(own_ledger, key.as_ref(), common);
        // Logs are worth keeping only in a ledger that gets their verdicts.
        let temporary_store = files::temporary_in(&std::env::temp_dir())?;
        let evidence = match &destination {
            VerdictDestination::Ledger(writer) => writer.ledger().objects().clone(),
            _ => Objects::of(temporary_store.path()),
        };

        let own_keys = key.as_ref().map(|key| work.own_keys(key.private.public().id())).unwrap_or_default();
        let mut replayer = self.replayer(work.ledger(), own_keys, &target, &evidence, &live, &run_options)?;
        if self.chain {
            replayer.chain = Some(OutputChain::new(&work.runs, target.objects())?);
        }
        replayer.spot_check = self.spot.check_of(&work.runs)?;
        if self.dry_run {
            verdicts::preview(&replayer, &work.runs, common.json);
            return Ok(Exit::Success);
        }
        let cluster = if on_slurm { Some(self.slurm.connect(live.root())?) } else { None };
        let (replayed, arrays) = replayer.replay_all(&work.runs, cluster.as_ref(), self.jobs)?;

        let is_own = matches!(target, AuditTarget::Own(_));
        let tree = WorkingTree { live: &live, is_own, pipelines: own_pipelines(&target, &work) };
        let caveats = rerun::caveats(&work, &replayed, &tree, target.objects());
        let conclusion = replayed.conclusion(work.unchanged.len(), self.allow_empty);
        let exit =
            verdicts::report(&replayed, &conclusion, &caveats, &self.flags_to_repeat(common), common.json);
        cases.extend(verdicts::cases(&replayed, &conclusion, &caveats));
        destination.sign(replayed, &work)?;
        arrays.discard();
        Ok(exit)
    }

    /// Returns the flags that say which runs are replayed, where, and with whose leave.
    fn flags_to_repeat(&self, common: &CommonOptions) -> Vec<String> {
        let place = self.on.and_then(|on| on.to_possible_value());
        let with_values = [
            ("--from", self.from.clone()),
            ("--trust", self.anchors.trust.clone()),
            ("--run", self.run.clone()),
            ("--on", place.map(|place| place.get_name().to_owned())),
            ("--threads", self.threads.map(|threads| threads.to_string())),
        ];
        let mut flags = common.flags_to_repeat();
        for (flag, value) in with_values {
            if let Some(value) = value {
                flags.extend([flag.to_owned(), value]);
            }
        }
        flags.extend(self.python.flags_to_repeat());
        if self.sealed {
            flags.push("--sealed".to_owned());
        }
        if self.allow_commands {
            flags.push("--allow-commands".to_owned());
        }
        flags
    }

    /// Loads the user's key. Only `--verdicts` cannot do without one, and its file is checked here too, before
    /// any work is done.
    fn key(&self, common: &CommonOptions) -> Result<Option<Key>> {
        let Some(file) = &self.verdicts else { return keys::load(&common.key_path()?) };
        files::check_spares(file, r#"{"event":"#)?;
        let key =
            keys::require(&common.key_path()?).map_err(|source| ReplayUsageError::KeyNeeded { source })?;
        Ok(Some(key))
    }

    /// Opens the ledger that is to be replayed.
    fn target(&self, common: &CommonOptions) -> Result<AuditTarget> {
        let error = match common.source(self.from.as_deref()) {
            Ok(target) => return Ok(target),
            Err(error) => error,
        };
        // `verify` takes the place of a ledger where `replay` takes a stage, and users mix the two up.
        if let [place] = self.stages.as_slice()
            && self.from.is_none()
            && self.anchors.trust.is_some()
        {
            return Err(ReplayUsageError::FromForgotten { place: place.clone(), source: error }.into());
        }
        Err(error)
    }

    fn choose_work(&self, target: &AuditTarget) -> Result<ReplayWork> {
        let selection = ReplaySelection {
            stages: &self.stages,
            run: self.run.as_deref(),
            changed_since: self.changed_since.as_deref(),
            is_chain: self.chain,
        };
        selection.check_is_pushed(target)?;
        let history = selection.audit(target, &self.anchors.checks()?)?;
        self.anchors.keep_evidence(&history.audit);
        selection.choose(history)
    }

    fn destination<'a>(
        &'a self,
        own_ledger: Option<&'a Ledger>,
        key: Option<&'a Key>,
        common: &CommonOptions,
    ) -> VerdictDestination<'a> {
        if self.dry_run {
            return VerdictDestination::Nowhere;
        }
        if let Some(path) = &self.verdicts {
            return VerdictDestination::File { path, key: key.expect("--verdicts has required a key") };
        }
        let Some(ledger) = own_ledger else { return VerdictDestination::NoLedger };
        let writer = match key {
            Some(_) => common.writer_as(ledger, &[Role::Operator, Role::Auditor]),
            None => Err(ReplayUsageError::NoKey.into()),
        };
        match writer {
            Ok(writer) => VerdictDestination::Ledger(Box::new(writer)),
            Err(why) => {
                notice::note(format_args!("the verdicts will not be appended: {why}"));
                VerdictDestination::Nowhere
            }
        }
    }

    /// Returns a replayer that follows the flags, and that has no chain and no spot check.
    fn replayer<'a>(
        &self,
        ledger: LedgerId,
        own_keys: Vec<KeyId>,
        target: &'a AuditTarget,
        evidence: &'a Objects,
        live: &'a Workspace,
        run_options: &'a RunOptions,
    ) -> Result<Replayer<'a>> {
        Ok(Replayer {
            ledger,
            objects: target.objects(),
            evidence,
            live,
            own_keys,
            allow_commands: self.allow_commands,
            accept_no_gpu: self.accept_no_gpu,
            sealed: self.sealed,
            threads: self.threads.map(NonZeroUsize::get),
            on: self.on,
            run_options,
            gpu_turn: Mutex::default(),
            chain: None,
            vary: self.vary.then(|| VarySettings::new(self.error_rate)),
            python: self.python.settings()?,
            spot_check: None,
            to_end: self.spot.to_end,
        })
    }
}

/// Returns the files that a replay must keep its stages from: the ledger's project, or for someone else's ledger,
/// the working folder.
fn live_files(target: &AuditTarget) -> Result<Workspace> {
    let AuditTarget::Own(ledger) = target else {
        return Ok(Workspace::beside(&Project::at(working_folder()?)?));
    };
    let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
    Ok(Workspace::live(&project, ledger))
}

/// Loads the pipeline files of the ledger's project. Those in the working folder say nothing of someone else's ledger.
fn own_pipelines(target: &AuditTarget, work: &ReplayWork) -> Result<Vec<Pipeline>> {
    let AuditTarget::Own(ledger) = target else { return Ok(Vec::new()) };
    let file = common::pipeline_file(None)?;
    let project = common::project(file.as_deref(), ledger.folder())?;
    common::pipelines(file.as_deref(), &work.pipelines, &project)
}
