use std::io::{self, BufRead as _, BufReader, IsTerminal as _, Read as _};

use ledger_schema::{
    Artifact, Body, StageName,
    body::{Contract, Environment, Evidence, ProfileAttached, Resources, StepTotals},
};
use serde_json::json;
use stagelog_replay::Logged;

use super::{
    CommonOptions,
    log::{self, Listed},
    terminal,
};
use crate::{
    audit::audited,
    base::{
        error::{Doing as _, Error, Exit, Result},
        text,
        text::count,
    },
    store::ledger::{Filter, Ledger},
};

const PIECE_BYTES: u64 = 1 << 20;

/// Show one event, or a stage's latest run
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog show train\n  stagelog show train --stderr\n  stagelog show 12"
)]
pub struct ShowArgs {
    /// An event's index, or a stage's name [default: the last event]
    #[arg(value_name = "INDEX|STAGE")]
    subject: Option<String>,
    /// The stage's run whose id starts so, instead of its latest
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Print only what the stage wrote to stdout
    #[arg(long, conflicts_with = "stderr")]
    stdout: bool,
    /// Print only what the stage wrote to stderr
    #[arg(long)]
    stderr: bool,
}

impl ShowArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        let index = self.subject.as_ref().map(|subject| subject.parse::<u64>());
        let (stage, events) = match (&self.subject, index) {
            (Some(name), Some(Err(_))) => (Some(name), self.stage_events(&ledger, name)?),
            (_, index) => (None, vec![event(&ledger, index.and_then(Result::ok))?]),
        };
        match stage {
            _ if self.stdout || self.stderr => self.print_log(&ledger, &events)?,
            Some(name) if common.json => terminal::json(
                &json!({ "name": name, "events": events.iter().map(Listed::from).collect::<Vec<_>>() }),
            ),
            Some(_) => {
                // A traced run's second start has all of the first.
                let starts = |logged: &Logged| matches!(logged.witnessed(), Some(Body::StageStarted(_)));
                let last = events.iter().rfind(|logged| starts(logged)).map(Logged::index);
                events
                    .iter()
                    .filter(|logged| !starts(logged) || Some(logged.index()) == last)
                    .for_each(describe);
            }
            None if common.json => terminal::json(&Listed::from(&events[0])),
            None => {
                let whole = serde_json::to_value(Listed::from(&events[0])).expect("an event is JSON");
                terminal::raw(text::clean(&format!("{whole:#}\n")).as_bytes());
            }
        }
        Ok(Exit::Success)
    }

    fn stage_events(&self, ledger: &Ledger, name: &str) -> Result<Vec<Logged>> {
        let latest = ledger.locked(|locked| match locked.stage(&name.parse::<StageName>()?)? {
            Some(stage) => Ok(stage.attempt.run.to_string()),
            None => Err(audited::unknown_stage(name, &locked.stages()?)),
        })?;
        let mut events = Vec::new();
        let filter =
            Filter { run: Some(self.run.as_ref().unwrap_or(&latest)), stage: Some(name), kind: None };
        ledger.find(&filter, |page| events.extend(page))?;
        let run = events
            .first()
            .ok_or_else(|| Error::bad_input(format!("that run has no stage {name:?}")))?
            .event()
            .run;
        let is_its = |logged: &Logged| matches!(logged.witnessed(), Some(Body::ProfileAttached(profile)) if profile.run == run && profile.stage.as_str() == name);
        let mut profiles = Vec::new();
        let filter = Filter { kind: Some(ProfileAttached::KIND), ..Filter::default() };
        ledger.find(&filter, |page| profiles.extend(page.into_iter().filter(is_its)))?;
        events.extend(profiles.pop());
        Ok(events)
    }

    fn print_log(&self, ledger: &Ledger, events: &[Logged]) -> Result<()> {
        let evidence = events.iter().rev().find_map(|logged| logged.witnessed()?.evidence());
        let evidence = evidence.ok_or_else(|| {
            Error::bad_input("there are no logs there").old_hint("name a stage that has ended")
        })?;
        if let Some(log) = if self.stdout { evidence.stdout } else { evidence.stderr } {
            let (mut log, is_terminal) =
                (BufReader::new(ledger.objects().open(&log)?), io::stdout().is_terminal());
            loop {
                // Cut after a line, so that no character is.
                let mut piece = Vec::new();
                let read = log.by_ref().take(PIECE_BYTES).read_to_end(&mut piece);
                read.and_then(|_| log.by_ref().take(PIECE_BYTES).read_until(b'\n', &mut piece))
                    .doing("read", "the log")?;
                match piece.as_slice() {
                    [] => break,
                    _ if is_terminal => {
                        terminal::raw(text::clean(&String::from_utf8_lossy(&piece)).as_bytes())
                    }
                    _ => terminal::raw(&piece),
                }
            }
        }
        Ok(())
    }
}

fn event(ledger: &Ledger, index: Option<u64>) -> Result<Logged> {
    ledger.locked(|locked| match index.unwrap_or(locked.size() - 1) {
        index if index < locked.size() => locked.event(index),
        index => Err(Error::bad_input(format!("there is no event {index}"))
            .old_hint(format!("the last is {}", locked.size() - 1))),
    })
}

fn field(name: &str, value: impl std::fmt::Display) {
    terminal::line(format_args!("{name:<10} {value}"));
}

fn describe(logged: &Logged) {
    let event = logged.event();
    let when = format!("{} (event {})", event.time, logged.index());
    let artifacts = |name, artifacts: &[Artifact]| {
        artifacts
            .iter()
            .for_each(|artifact| field(name, format_args!("{}  {}", artifact.digest, artifact.path)))
    };
    match logged.witnessed() {
        Some(Body::StageStarted(started)) => {
            field("run", event.run);
            field("started", when);
            field("kind", &started.spec.kind);
            started
                .spec
                .params
                .iter()
                .for_each(|(name, value)| field("setting", format_args!("{name} = {value}")));
            for (name, value) in &started.spec.variables {
                field(
                    "variable",
                    value
                        .as_ref()
                        .map_or_else(|| format!("{name} is not set"), |value| format!("{name}={value}")),
                );
            }
            started.spec.lock.iter().for_each(|name| field("lock", name));
            started.spec.secrets.iter().for_each(|name| field("secret", name));
            started
                .image
                .iter()
                .for_each(|image| field("image", format_args!("{}  {}", image.id, image.reference)));
            if started.spec.resources != Resources::default() {
                field("resources", json!(started.spec.resources));
            }
            describe_environment(&started.environment);
            artifacts("input", &started.inputs);
            let promised = started.spec.outputs.iter().filter(|output| output.compare != Contract::Bytes);
            promised
                .for_each(|output| field("contract", format_args!("{}: {}", output.path, output.terms())));
        }
        Some(Body::StageFinished(finished)) => {
            artifacts("output", &finished.outputs);
            field("finished", when);
        }
        Some(Body::ProfileAttached(profile)) => describe_profile(profile),
        Some(Body::StageFailed(failed)) => field("failed", format_args!("{when}: {}", failed.message)),
        _ => field(
            "reported",
            format_args!("{} (event {}): {}", event.kind, logged.index(), log::summary(logged)),
        ),
    }
    logged.witnessed().and_then(Body::evidence).into_iter().for_each(describe_evidence);
}

fn describe_environment(environment: &Environment) {
    let Environment { host, os, cpu, threads, .. } = environment;
    field("host", format_args!("{host}: {}, {}", os.name, os.kernel));
    field("cpu", format_args!("{}, {}: {}", cpu.model, count(*threads, "thread"), cpu.features.join(" ")));
    if !environment.gpus.is_empty() {
        field("gpus", crate::host::environment::gpu::summary(&environment.gpus));
    }
    environment.arithmetic.iter().for_each(|arithmetic| field("computed", arithmetic));
    if !environment.packages.is_empty() {
        field("python", format_args!("{}; --json lists them", count(environment.packages.len(), "package")));
    }
    environment.git_commit.iter().for_each(|commit| field("git", commit));
    environment.slurm.iter().for_each(|job| field("slurm", format_args!("job {}", job.job_id)));
    for program in &environment.executables {
        field(
            "program",
            format_args!(
                "{}  {}",
                program.digest.map_or("unreadable".to_owned(), |digest| digest.to_string()),
                program.path
            ),
        );
    }
}

pub fn describe_profile(profile: &ProfileAttached) {
    field("profile", format_args!("{}  job {} of {}", profile.merged.digest, profile.job, profile.stage));
    for StepTotals {
        step,
        nodes,
        tasks,
        elapsed_seconds,
        cpu_seconds,
        peak_rss_kib,
        read_mib,
        written_mib,
        ..
    } in &profile.steps
    {
        let [memory, read, written] = [peak_rss_kib / 1024.0, *read_mib, *written_mib]
            .map(|mib| indicatif::HumanBytes((mib * 1048576.0) as u64));
        let (tasks, nodes) = (count(*tasks, "task"), count(*nodes, "node"));
        field(
            &format!("step {step}"),
            format_args!(
                "{tasks} on {nodes} for {elapsed_seconds} s: {cpu_seconds:.2} s of CPU, {memory} in the largest task, {read} read, {written} written"
            ),
        );
    }
}

fn describe_evidence(evidence: &Evidence) {
    field("time", text::duration(evidence.wall_ms));
    evidence
        .peak_memory_bytes
        .iter()
        .for_each(|&bytes| field("memory", format_args!("{} at its peak", indicatif::HumanBytes(bytes))));
    for (name, log) in [("stdout", evidence.stdout), ("stderr", evidence.stderr)] {
        log.iter()
            .for_each(|log| field(name, format_args!("{}; --{name} prints it", count(log.size, "byte"))));
    }
}
