//! Prints the events of a stage's run as named fields.

use std::fmt::Display;

use indicatif::HumanBytes;
use ledger_schema::{
    Artifact, Body,
    body::{Contract, Environment, Evidence, ProfileAttached, Resources, StageStarted, StepTotals},
};
use stagelog_replay::Logged;

use crate::{
    base::{text, text::count},
    cli::terminal,
    host::environment::{self, gpu},
    views::{
        exact, runs,
        summary::{mebibytes, summary},
    },
};

pub fn describe(logged: &Logged) {
    let event = logged.event();
    let when = format!("{} (event {})", event.time, logged.index());
    match logged.witnessed() {
        Some(Body::StageStarted(started)) => {
            field("run", event.run);
            field("started", when);
            describe_start(started);
        }
        Some(Body::StageFinished(finished)) => {
            describe_artifacts("output", &finished.outputs);
            for metric in runs::values_in_words(&finished.metrics) {
                field("metric", metric);
            }
            if let Some(origin) = &finished.reused {
                field("reused", format_args!("from {} in run {}", origin.stage, origin.run));
            }
            if let Some(computed) = &finished.exact {
                field("computed", format_args!("exactly, {}", exact::computed(computed)));
            }
            for warning in &finished.warnings {
                field("warning", warning);
            }
            field("finished", when);
        }
        Some(Body::ProfileAttached(profile)) => describe_profile(profile),
        Some(Body::StageFailed(failed)) => field("failed", format_args!("{when}: {}", failed.message)),
        _ => {
            field("reported", format_args!("{} (event {}): {}", event.kind, logged.index(), summary(logged)))
        }
    }
    if let Some(evidence) = logged.witnessed().and_then(Body::evidence) {
        describe_evidence(evidence);
    }
}

fn field(name: &str, value: impl Display) {
    terminal::line(format_args!("{name:<10} {value}"));
}

fn describe_start(started: &StageStarted) {
    let spec = &started.spec;
    field("kind", &spec.kind);
    for (name, value) in &spec.params {
        field("setting", format_args!("{name} = {value}"));
    }
    for parameter in runs::values_in_words(&runs::parameter_values(&spec.parameters)) {
        field("parameter", parameter);
    }
    for (rule, run) in spec.rules.iter().zip(&started.judged) {
        field("rule", format_args!("{rule}, as its run {run:.8} had"));
    }
    for (name, value) in &spec.variables {
        match value {
            Some(value) => field("variable", format_args!("{name}={value}")),
            None => field("variable", format_args!("{name} is not set")),
        }
    }
    if let Some(exact) = &spec.exact {
        field("asks for", format_args!("exact arithmetic, version {}", exact.version));
    }
    if let Some(lock) = &spec.lock {
        field("lock", lock);
    }
    for name in &spec.secrets {
        field("secret", name);
    }
    if let Some(image) = &started.image {
        field("image", format_args!("{}  {}", image.id, image.reference));
    }
    if spec.resources != Resources::default() {
        field("resources", serde_json::to_value(&spec.resources).expect("resources are plain JSON"));
    }
    describe_environment(&started.environment);
    describe_artifacts("input", &started.inputs);
    for kept in &started.started_from {
        let reason = serde_json::to_value(kept.reason).expect("a reason is plain JSON");
        let reason = reason.as_str().unwrap_or_default();
        field("kept", format_args!("{}  {} ({reason})", kept.artifact.digest, kept.artifact.path));
    }
    for output in &spec.outputs {
        if output.compare != Contract::Bytes {
            field("contract", format_args!("{}: {}", output.path, output.terms()));
        }
    }
}

fn describe_artifacts(role: &str, artifacts: &[Artifact]) {
    for artifact in artifacts {
        field(role, format_args!("{}  {}", artifact.digest, artifact.path));
    }
}

fn describe_environment(environment: &Environment) {
    let Environment { host, os, cpu, threads, .. } = environment;
    field("host", format_args!("{host}: {}, {}", os.name, os.kernel));
    field("cpu", format_args!("{}, {}: {}", cpu.model, count(*threads, "thread"), cpu.features.join(" ")));
    if !environment.gpus.is_empty() {
        field("gpus", gpu::summary(&environment.gpus));
    }
    if let Some(arithmetic) = &environment.arithmetic {
        field("computed", arithmetic);
    }
    if !environment.packages.is_empty() {
        field("python", format_args!("{}; --json lists them", count(environment.packages.len(), "package")));
    }
    if let Some(commit) = environment::commit_in_words(environment) {
        field("git", commit);
    }
    if let Some(job) = &environment.slurm {
        field("slurm", format_args!("job {}", job.job_id));
    }
    for program in &environment.executables {
        match program.digest {
            Some(digest) => field("program", format_args!("{digest}  {}", program.path)),
            None => field("program", format_args!("unreadable  {}", program.path)),
        }
    }
}

pub fn describe_profile(profile: &ProfileAttached) {
    field("profile", format_args!("{}  job {} of {}", profile.merged.digest, profile.job, profile.stage));
    for totals in &profile.steps {
        field(&format!("step {}", totals.step), step_in_words(totals));
    }
}

fn step_in_words(totals: &StepTotals) -> String {
    format!(
        "{} on {} for {} s: {:.2} s of CPU, {} in the largest task, {} read, {} written",
        count(totals.tasks, "task"),
        count(totals.nodes, "node"),
        totals.elapsed_seconds,
        totals.cpu_seconds,
        mebibytes(totals.peak_rss_kib / 1024.0),
        mebibytes(totals.read_mib),
        mebibytes(totals.written_mib),
    )
}

fn describe_evidence(evidence: &Evidence) {
    field("time", text::duration(evidence.wall_ms));
    if let Some(bytes) = evidence.peak_memory_bytes {
        field("memory", format_args!("{} at its peak", HumanBytes(bytes)));
    }
    for (stream, log) in [("stdout", evidence.stdout), ("stderr", evidence.stderr)] {
        if let Some(log) = log {
            field(stream, format_args!("{}; --{stream} prints it", count(log.size, "byte")));
        }
    }
}
