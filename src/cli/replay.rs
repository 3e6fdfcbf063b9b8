use std::{
    num::NonZeroUsize,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use ledger_schema::Draft;
use stagelog_replay::history::{self, Success};

use super::{Setting, setting, verdicts};
use crate::{
    error::{Error, Exit, Result},
    executor::{Wishes, Workspace},
    keys,
    ledger::Writer,
    objects::Objects,
    os::{files, signals},
    replay::{self, Chain, Locales, Replayed, Replayer, Venue},
    runners::namespace,
    terminal::{self, Activity},
};

/// Rerun recorded stages, and compare their outputs with the record
///
/// The ledger is verified first. Each stage then runs in a fresh folder that holds only its recorded
/// inputs, and its verdict is appended as a signed event.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  stagelog replay features split\n  stagelog replay train --vary")]
pub struct Replay {
    /// Replay only these stages
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// Replay the run whose id starts so, instead of each stage's latest success
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// How many stages may run at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// How many threads built-in stages use, and commands are told to use
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Where commands run [default: in their recorded image, if they have one]
    #[arg(long, value_name = "WHERE")]
    on: Option<Venue>,

    /// The key that must have founded the ledger, or a file that holds it
    #[arg(long, value_name = "KEY")]
    trust: Option<String>,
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
    device: setting::Device,
}

impl Replay {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let threads = self.threads.map(NonZeroUsize::get);
        threads
            .map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build_global())
            .transpose()
            .map_err(Error::unavailable)?;
        let trust = self.trust.as_deref().map(keys::trusted).transpose()?;
        let ledger = setting.open()?;
        let run = self.run.as_ref().map(|start| ledger.locked(|locked| locked.run(start))).transpose()?;
        let (rules, store) = setting::audited_history(&ledger, run, trust)?;
        let stages = history::stages(&store)?;
        let mut runs = setting::successes(stages.clone(), &self.stages)?;
        if self.chain {
            runs.sort_by_key(|run| run.index);
            if !self.stages.is_empty() {
                terminal::note(
                    "only the named stages feed each other; what others wrote is read as recorded",
                );
            }
        }
        let wishes = Wishes { refetch: self.refetch, ..self.device.wishes()? };

        let key = keys::load(&setting.key_path()?)?;
        let own_key = key.as_ref().map(|key| key.private.public().id());
        let writer = key
            .ok_or_else(|| Error::unavailable("you have no key"))
            .and_then(|key| Writer::new(&ledger, key));
        let writer = writer
            .inspect_err(|why| terminal::note(format_args!("the verdicts will not be appended: {why}")))
            .ok();
        let spare = files::temporary_in(&std::env::temp_dir())?;
        let replayer = Replayer {
            ledger: rules.ledger(),
            objects: ledger.objects(),
            evidence: &if writer.is_some() { ledger.objects().clone() } else { Objects::of(spare.path()) },
            live: &Workspace::live(
                &setting::project(setting::pipeline_file(None)?.as_deref(), ledger.folder())?,
                &ledger,
            ),
            own_key,
            allow_commands: self.allow_commands,
            on: self.on,
            wishes: &wishes,
            gpus: Mutex::default(),
            chain: self.chain.then(|| Chain::new(&runs, ledger.objects())).transpose()?,
            vary: self.vary.then(Locales::default),
            threads,
        };
        if runs.iter().any(|run| replayer.runs_command_on_host(run)) && !namespace::is_available() {
            terminal::note(
                "this host allows no mount namespace, so absolute paths are mapped only in the commands' own text",
            );
        }
        signals::watch()?;
        let results = replay_all(
            &replayer,
            &runs,
            self.jobs.map_or_else(rayon::current_num_threads, NonZeroUsize::get),
        );

        let is_meant =
            |stage: &history::Stage| self.stages.is_empty() || runs.iter().any(|run| run.name == stage.name);
        let meant: Vec<_> = stages.into_iter().filter(is_meant).collect();
        let caveats = replay::caveats(&runs, &meant, replayer.live, ledger.objects());
        let exit = verdicts::report(&runs, &results, &caveats, setting.json);
        if let Some(writer) = writer.filter(|_| !runs.is_empty()) {
            let drafts = |(run, result): (&Success, Replayed)| {
                let name = run.name.clone();
                result.into_bodies(run).map(move |body| Draft::witnessed(&body).about(name.clone()))
            };
            writer.append(runs.iter().zip(results).flat_map(drafts).collect())?;
        }
        Ok(exit)
    }
}

/// Stages wait on children, so they get threads of their own and leave the pool to the arithmetic.
fn replay_all(replayer: &Replayer<'_>, runs: &[Success], jobs: usize) -> Vec<Replayed> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let work = || {
        while let at = next.fetch_add(1, Ordering::Relaxed)
            && let Some(run) = runs.get(at)
        {
            let activity = Activity::start(&run.name);
            let replayed = replayer.replay(run, &|line| activity.say(line));
            results.lock().unwrap().push((at, replayed));
        }
    };
    std::thread::scope(|scope| (0..jobs.min(runs.len())).for_each(|_| drop(scope.spawn(work))));
    let mut results = results.into_inner().unwrap();
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, replayed)| replayed).collect()
}
