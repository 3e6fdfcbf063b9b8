use std::{
    num::NonZeroUsize,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use ledger_schema::{Body, Draft, body::Verdict};
use serde_json::json;
use stagelog_replay::{
    history::{self, Success},
    plan::{self, Conclusion},
};

use super::{Setting, setting};
use crate::{
    error::{Error, Exit, Result},
    executor::{Wishes, Workspace},
    keys,
    ledger::Writer,
    objects::Objects,
    os::{files, signals},
    replay::{self, Replayed, Replayer, Venue},
    runners::namespace,
    terminal::{self, Activity, Tone},
};

const WIDTH: usize = 14;
const SHOWN_LINES: usize = 10;

/// Rerun recorded stages, and compare their outputs with the record
///
/// The ledger is verified first. Each stage then runs in a fresh folder that holds only its recorded
/// inputs, and its verdict is appended as a signed event.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog replay features split")]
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
        let runs = setting::successes(stages.clone(), &self.stages)?;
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

        let unnamed = if self.stages.is_empty() { stages.as_slice() } else { &[] };
        let caveats = replay::caveats(&runs, unnamed, replayer.live, ledger.objects());
        let exit = report(&runs, &results, &caveats, setting.json);
        if let Some(writer) = writer.filter(|_| !runs.is_empty()) {
            let drafts = |(run, result): (&Success, Replayed)| {
                let name = run.name.clone();
                let bodies = result.preflight.map(Body::from).into_iter().chain([result.event.into()]);
                bodies.map(move |body| Draft::witnessed(&body).about(name.clone()))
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

fn report(runs: &[Success], results: &[Replayed], caveats: &[String], json: bool) -> Exit {
    let verdicts = results.iter().flat_map(|result| {
        result.event.outputs.iter().map(|output| output.verdict).chain([result.event.verdict])
    });
    let conclusion = plan::conclude(&verdicts.collect::<Vec<_>>());
    let exit = match conclusion {
        _ if results.iter().any(|result| result.found_damage) => Exit::Damaged,
        Conclusion::Reproduced => Exit::Success,
        Conclusion::Diverged => Exit::Failed,
        Conclusion::Incomplete | Conclusion::NothingRerun => Exit::Unavailable,
    };
    if json {
        let stage = |(run, Replayed { event, clues, .. }): (&Success, &Replayed)| json!({ "name": run.name, "verdict": event.verdict, "run": run.run, "reason": event.reason, "outputs": event.outputs, "clues": clues });
        terminal::json(
            &json!({ "ok": exit == Exit::Success, "stages": runs.iter().zip(results).map(stage).collect::<Vec<_>>(), "caveats": caveats }),
        );
    } else {
        runs.iter().zip(results).for_each(|(run, result)| print(run, result));
    }
    caveats.iter().for_each(terminal::warn);
    if conclusion == Conclusion::NothingRerun {
        let hint = if runs.is_empty() {
            "record a stage first"
        } else {
            "replay a stage with an output that is not `observed`"
        };
        terminal::error(&Error::unavailable("nothing was rerun, so nothing was shown").hint(hint));
    }
    exit
}

fn print(run: &Success, Replayed { event, clues, last_lines, .. }: &Replayed) {
    let tone = match event.verdict {
        Verdict::Diverged => Tone::Bad,
        Verdict::NotReplayable => Tone::Doubtful,
        Verdict::Observed => Tone::Neutral,
        _ => Tone::Good,
    };
    terminal::verdict(tone, event.verdict, WIDTH, &run.name);
    let detail = |text: &dyn std::fmt::Display| terminal::line(format_args!("{:WIDTH$}   {text}", ""));
    for output in event.outputs.iter().filter(|output| output.verdict != Verdict::NotReplayable) {
        let digests = match output.replayed.filter(|&replayed| replayed != output.recorded) {
            Some(replayed) => format!("recorded {:.12}, replayed {replayed:.12}", output.recorded),
            None => format!("{:.12}", output.recorded),
        };
        detail(&format_args!("{}: {} ({digests})", output.path, output.verdict));
        if output.differences.iter().any(|difference| *difference != format!("{} changed", output.path)) {
            detail(&format_args!("  {}", terminal::some_of(&output.differences, 10)));
        }
    }
    event.reason.iter().chain(clues).for_each(|text| detail(text));
    last_lines[last_lines.len().saturating_sub(SHOWN_LINES)..]
        .iter()
        .for_each(|line| detail(&format_args!("| {line}")));
}
