use std::{collections::HashMap, num::NonZeroUsize, path::PathBuf, sync::Mutex};

use ledger_schema::{Body, Draft, KeyId, LedgerId, StageName, body::Role};
use stagelog_replay::{
    MemoryStore,
    history::{self, Success},
};

use super::{CommonOptions, anchors::Anchors, common, verdicts};
use crate::{
    audit::{audited, target::AuditTarget},
    base::{
        error::{Error, Exit, Result},
        notice,
        os::{files, signals},
        project::{Project, working_folder},
    },
    host::runners::namespace,
    rerun,
    rerun::{Chain, Locales, Order, Replayer, Venue},
    stage::{RunOptions, Workspace},
    store::{
        keys,
        ledger::{Keyring, Ledger, SignedCheckpoint},
        objects::Objects,
    },
    views::ci::{Case, Reports},
};

/// Rerun recorded stages, and compare their outputs with the record
///
/// The ledger is verified first. Each stage then runs in a fresh folder that holds only its recorded
/// inputs, and its verdict is appended as a signed event.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog replay features split\n  stagelog replay train --vary\n  stagelog replay --from https://lab.example/ledger --trust founder.key --dry-run"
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
    on: Option<Venue>,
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
    /// Download sources again from their recorded URLs, instead of taking them from the store
    #[arg(long)]
    refetch: bool,
    /// Feed each rerun's outputs to the stages that read them, to see whether small differences grow
    #[arg(long)]
    chain: bool,
    /// Find what changes the outputs: repeat each stage, then change one thing at a time. Some 15 reruns each
    #[arg(long, conflicts_with = "chain")]
    vary: bool,
    #[command(flatten)]
    slurm: super::placement::Slurm,
    #[command(flatten)]
    device: super::placement::Device,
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

/// A ledger that has passed its audit, and what is to be replayed of it.
struct Work {
    keyring: Keyring,
    checkpoint: SignedCheckpoint,
    /// For each key that its holder has rotated to, the one before.
    predecessors: HashMap<KeyId, KeyId>,
    runs: Vec<Success>,
    /// The stages that the user expects the runs to cover.
    meant: Vec<history::Stage>,
    /// How many `--changed-since` left out.
    unchanged: usize,
}

impl ReplayArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let pool = self
            .threads
            .map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global());
        pool.transpose().map_err(Error::unavailable)?;
        let Some(ticket) = common.ticket() else {
            return self.reports.around("replay", |cases| self.replay(common, cases));
        };
        let serve = |Order { ledger, own_keys, runs }| {
            let source = common.source(self.from.as_deref())?;
            let (live, evidence) = (live_files(&source)?, Objects::lockless(ticket.folder));
            let run_options = RunOptions { refetch: self.refetch, ..self.device.run_options()? };
            let replayer =
                Replayer { own_keys, ..self.replayer(ledger, &source, &evidence, &live, &run_options) };
            Ok(replayer.replay(&runs[ticket.task], &notice::relay))
        };
        ticket.serve(serve).map(|_| Exit::Success)
    }

    /// One that takes no key for its own, and feeds no stage from another.
    fn replayer<'a>(
        &self,
        ledger: LedgerId,
        source: &'a AuditTarget,
        evidence: &'a Objects,
        live: &'a Workspace,
        run_options: &'a RunOptions,
    ) -> Replayer<'a> {
        Replayer {
            ledger,
            objects: source.objects(),
            evidence,
            live,
            own_keys: Vec::new(),
            allow_commands: self.allow_commands,
            accept_no_gpu: self.accept_no_gpu,
            on: self.on,
            run_options,
            gpus: Mutex::default(),
            chain: None,
            vary: self.vary.then(Locales::default),
            threads: self.threads.map(NonZeroUsize::get),
        }
    }

    fn replay(&self, common: &CommonOptions, cases: &mut Vec<Case>) -> Result<Exit> {
        let on_slurm = self.slurm.check(self.on == Some(Venue::Slurm))?;
        if on_slurm && self.chain {
            return Err(Error::bad_input(
                "--chain hands files on within one host, so it cannot go with --on slurm",
            ));
        }
        self.verdicts.iter().try_for_each(|file| files::check_spares(file, r#"{"event":"#))?;
        let key = match &self.verdicts {
            Some(_) => Some(
                keys::require(&common.key_path()?)
                    .map_err(|error| error.old_hint("`stagelog key new` makes one"))?,
            ),
            None => keys::load(&common.key_path()?)?,
        };
        let source = common.source(self.from.as_deref()).map_err(|error| match &self.stages[..] {
            [place] if self.from.is_none() && self.anchors.trust.is_some() => {
                error.old_hint(format!("for someone else's, write --from {place}"))
            }
            _ => error,
        })?;
        self.check_is_pushed(&source)?;
        let work = self.choose(&source)?;
        let of_device = if on_slurm { self.device.unchecked() } else { self.device.run_options()? };
        let run_options = RunOptions { refetch: self.refetch, ..of_device };

        let elsewhere = self.from.as_ref().map(|_| common.open_if_present()).transpose()?.flatten();
        let own = if let AuditTarget::Own(ledger) = &source { Some(ledger) } else { elsewhere.as_ref() };
        let live = live_files(&source)?;
        let writer = own.filter(|_| self.verdicts.is_none() && !self.dry_run).map(|ledger| {
            key.as_ref().ok_or_else(|| Error::unavailable("you have no key"))?;
            common.writer_as(ledger, &[Role::Operator, Role::Auditor])
        });
        let writer = writer.and_then(|writer| {
            writer
                .inspect_err(|why| notice::note(format_args!("the verdicts will not be appended: {why}")))
                .ok()
        });
        let spare = files::temporary_in(&std::env::temp_dir())?;
        let evidence = writer
            .as_ref()
            .map_or_else(|| Objects::of(spare.path()), |writer| writer.ledger().objects().clone());
        let own_key = key.as_ref().map(|key| key.private.public().id());
        let replayer = Replayer {
            own_keys: std::iter::successors(own_key, |key| work.predecessors.get(key).copied()).collect(),
            chain: self.chain.then(|| Chain::new(&work.runs, source.objects())).transpose()?,
            ..self.replayer(work.keyring.rules.ledger(), &source, &evidence, &live, &run_options)
        };
        if self.dry_run {
            verdicts::preview(&replayer, &work.runs, common.json);
            return Ok(Exit::Success);
        }
        let cluster = on_slurm.then(|| self.slurm.connect(live.root())).transpose()?;
        if !on_slurm
            && work.runs.iter().any(|run| replayer.runs_command_on_host(run))
            && !namespace::is_available()
        {
            notice::note(
                "this host allows no mount namespace, so absolute paths are mapped only in the commands' own text",
            );
        }
        signals::watch()?;
        let jobs = self.jobs.map_or_else(rayon::current_num_threads, NonZeroUsize::get);
        let (results, arrays) = match &cluster {
            Some(cluster) => replayer.replay_on(cluster, &work.runs, self.jobs)?,
            None => (replayer.replay_all(&work.runs, jobs), rerun::Arrays::default()),
        };

        let caveats = rerun::caveats(&work.runs, &work.meant, &live, source.objects());
        let is_narrowed = work.unchanged > 0 || results.iter().any(|result| result.lacks_gpu);
        let scope = verdicts::Scope {
            caveats,
            unchanged: work.unchanged,
            may_be_empty: self.allow_empty && is_narrowed,
        };
        let exit = verdicts::report(&work.runs, &results, &scope, common.json);
        cases.extend(verdicts::cases(&work.runs, &results, &scope));
        let bodies = work
            .runs
            .iter()
            .zip(results)
            .flat_map(|(run, result)| result.into_bodies(run).map(|body| (run.name.clone(), body)));
        match (writer, self.verdicts.as_ref().zip(key)) {
            (_, Some((file, key))) => {
                rerun::sign_verdicts(bodies, &work.keyring, &work.checkpoint, &key, file)?
            }
            (Some(writer), _) => {
                writer.append(bodies.map(|(stage, body)| Draft::witnessed(&body).about(stage)).collect())?;
            }
            (None, None) if own.is_none() => notice::note(
                "the verdicts were not signed; pass --verdicts FILE, or work in a ledger of your own",
            ),
            (None, None) => {}
        }
        arrays.discard();
        Ok(exit)
    }

    /// An audit reads the ledger alone, and would replay an older run in silence.
    fn check_is_pushed(&self, source: &AuditTarget) -> Result<()> {
        let AuditTarget::Own(ledger) = source else { return Ok(()) };
        let is_meant = |name: &&StageName| {
            self.stages.is_empty() || self.stages.iter().any(|named| named == name.as_str())
        };
        ledger.unpushed_stages()?.iter().find(is_meant).filter(|_| self.run.is_none()).map_or(
            Ok(()),
            |name| {
                Err(Error::unavailable(format!("the latest run of {name} is only in the spool"))
                    .old_hint("run `stagelog push` first"))
            },
        )
    }

    fn choose(&self, source: &AuditTarget) -> Result<Work> {
        let (mut store, mut matching) = (MemoryStore::default(), std::collections::BTreeSet::new());
        let mut predecessors = HashMap::new();
        let audit = source.verify(&self.anchors.checks()?, |logged| {
            if let Some(Body::KeyRotated(rotated)) = logged.witnessed()
                && rotated.has_consent()
            {
                predecessors.insert(rotated.to.id(), rotated.from);
            }
            let run = logged.event().run;
            if self.run.as_ref().is_some_and(|start| !run.to_string().starts_with(start)) {
                return Ok(());
            }
            matching.extend(self.run.as_ref().map(|_| run));
            Ok(history::fold(&mut store, logged)?)
        })?;
        self.anchors.keep_evidence(&audit);
        let (keyring, checkpoint) = audit.into_parts()?;
        self.run.as_ref().map(|start| Ledger::one_run(start, matching.into_iter().collect())).transpose()?;

        let mut meant = history::stages(&store)?;
        let mut runs = audited::successes(meant.clone(), &self.stages)?;
        let all = runs.len();
        if let Some(snapshot) = &self.changed_since {
            runs = super::snapshot::changed_since(snapshot, runs)?;
        }
        if self.chain {
            runs.sort_by_key(|run| run.index);
            (!self.stages.is_empty()).then(|| {
                notice::note("only the named stages feed each other; what others wrote is read as recorded")
            });
        }
        meant.retain(|stage| self.stages.is_empty() || runs.iter().any(|run| run.name == stage.name));
        Ok(Work { keyring, checkpoint, predecessors, unchanged: all - runs.len(), runs, meant })
    }
}

/// The files that a replay must keep its stages from.
fn live_files(source: &AuditTarget) -> Result<Workspace> {
    let AuditTarget::Own(ledger) = source else {
        return Ok(Workspace::beside(&Project::at(working_folder()?)?));
    };
    let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
    Ok(Workspace::live(&project, ledger))
}
