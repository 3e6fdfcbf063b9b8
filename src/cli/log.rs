use std::fmt::Write as _;

use ledger_schema::{Body, KeyId, RunId, StageName, Time};
use serde::Serialize;
use serde_json::value::RawValue;
use stagelog_replay::Logged;

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Exit, Result},
        notice, text,
        text::{count, some_of},
    },
    formats::bench,
    store::ledger::Filter,
};

/// List the events, oldest first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog log --stage split --kind split.computed --json")]
pub struct LogArgs {
    /// Only the events of the run whose id starts so
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only the events about this stage
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Only the events of this kind
    #[arg(long)]
    kind: Option<String>,
}

/// An event, as reports give it.
#[derive(Serialize)]
pub struct Listed<'a> {
    index: u64,
    kind: &'a str,
    time: Time,
    run: RunId,
    stage: Option<&'a StageName>,
    keyid: KeyId,
    asserted: bool,
    body: &'a RawValue,
}

impl<'a> From<&'a Logged> for Listed<'a> {
    fn from(logged: &'a Logged) -> Self {
        let event = logged.event();
        Self {
            index: logged.index(),
            kind: &event.kind,
            time: event.time,
            run: event.run,
            stage: event.stage.as_ref(),
            keyid: event.keyid,
            asserted: event.asserted,
            body: serde_json::from_str(logged.body_json()).expect("a logged body is JSON"),
        }
    }
}

impl LogArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let filter =
            Filter { run: self.run.as_deref(), stage: self.stage.as_deref(), kind: self.kind.as_deref() };
        let mut listed = 0;
        common.open()?.find(&filter, |page| {
            listed += page.len();
            let line = |logged: &Logged| match common.json {
                true => text::json_line(&Listed::from(logged)),
                false => text::one_line(line(logged)) + "\n",
            };
            terminal::raw(page.iter().map(line).collect::<String>().as_bytes());
        })?;
        if listed == 0 {
            notice::note("no event matches");
        }
        Ok(Exit::Success)
    }
}

fn line(logged: &Logged) -> String {
    let event = logged.event();
    let mut line = format!(
        "{:>5}  {:.19}Z  {:.8}  {:<18}",
        logged.index(),
        event.time.to_string(),
        event.run,
        event.kind
    );
    if event.asserted {
        line += " (asserted)";
    }
    if let Some(stage) = &event.stage {
        let _ = write!(line, " {stage}:");
    }
    format!("{line} {}", summary(logged))
}

pub fn summary(logged: &Logged) -> String {
    match logged.body() {
        Some(Body::LedgerCreated(created)) => created.origin.clone(),
        Some(Body::KeyAdded(added)) => {
            format!(
                "{:.16} of {}, as {}",
                added.key.id(),
                added.name,
                some_of(&Vec::from_iter(&added.roles), 10)
            )
        }
        Some(Body::KeyRotated(rotated)) => format!("{:.16} to {:.16}", rotated.from, rotated.to.id()),
        Some(Body::KeyRevoked(revoked)) => {
            format!(
                "{:.16}{}",
                revoked.keyid,
                revoked.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
            )
        }
        Some(Body::ObjectsCollected(collected)) => {
            format!("{}, of {}", count(collected.objects.len(), "object"), count(collected.bytes, "byte"))
        }
        Some(Body::SpoolAdopted(spool)) => {
            format!(
                "{}, as evidence in object {:.12}",
                count(spool.events, "refused event"),
                spool.entries.digest
            )
        }
        Some(Body::PipelineDeclared(pipeline)) => {
            format!("{}, with {}", pipeline.path, count(pipeline.stages.len(), "stage"))
        }
        Some(Body::StageStarted(started)) => {
            let traced =
                if started.trace.as_ref().is_some_and(|trace| trace.complete) { ", as traced" } else { "" };
            format!("{}, with {}{traced}", started.spec.kind, count(started.inputs.len(), "input"))
        }
        Some(Body::StageFinished(finished)) if finished.outputs.is_empty() => "no outputs".to_owned(),
        Some(Body::StageFinished(finished)) => some_of(
            &finished
                .outputs
                .iter()
                .map(|output| format!("{} {:.12}", output.path, output.digest))
                .collect::<Vec<_>>(),
            3,
        ),
        Some(Body::StageFailed(failed)) => failed.message.clone(),
        Some(Body::ContractLoosened(change)) => {
            format!("{}, from {} to {}", change.to.path, change.from.terms(), change.to.terms())
        }
        Some(Body::StageReplayed(replayed)) => replayed.verdict.to_string(),
        Some(Body::SourceAcquired(source)) => {
            let phase = source.phase.map(|phase| format!(", {phase}")).unwrap_or_default();
            format!("{}, with {}{phase}", count(source.size, "byte"), count(source.members.len(), "member"))
        }
        Some(Body::ProtocolLocked(locked)) => some_of(&Vec::from_iter(locked.files.keys()), 3),
        Some(Body::ProtocolChanged(changed)) => some_of(&changed.changes, 3),
        Some(Body::BenchmarkCompared(compared)) => {
            format!(
                "{}, with at most {} where {} passes",
                compared.status,
                bench::percent(compared.maximum_relative_difference),
                bench::percent(compared.threshold)
            )
        }
        Some(Body::ProfileMerged(merged)) => format!(
            "job {}, with {} on {}",
            merged.job,
            count(merged.steps, "step"),
            count(merged.nodes, "node")
        ),
        Some(Body::ProfileExtracted(extracted)) => format!("{} of {}", extracted.extract, extracted.series),
        Some(Body::ProfileAudited(audited)) => format!(
            "{}: {} of {} wrong",
            passed(audited.passed),
            audited.faults,
            count(audited.checked, "value")
        ),
        Some(Body::ProfileAttached(attached)) => format!("job {}, to {}", attached.job, attached.stage),
        Some(Body::SplitSummarized(summary)) => format!(
            "{} of {} series are eligible",
            summary.series.saturating_sub(summary.ineligible.len() as u64),
            summary.series
        ),
        Some(Body::HandoffFrozen(frozen)) => format!(
            "manifest {:.12}, with {} and {}",
            frozen.manifest,
            count(frozen.code_files, "code file"),
            count(frozen.payload_files, "payload file")
        ),
        Some(Body::HandoffReceived(received)) => format!(
            "manifest {:.12} {}: {} missing, {} extra, {} changed",
            received.manifest,
            passed(received.passed),
            received.missing.len(),
            received.extra.len(),
            received.changed.len()
        ),
        Some(Body::FeaturesComputed(computed)) => {
            format!("{} of {}", count(computed.records, "row"), count(computed.features.len(), "feature"))
        }
        Some(Body::SplitComputed(split)) => format!(
            "{} source, {} unseen, {} seen, {} embargoed",
            split.source_records, split.unseen_records, split.seen_records, split.embargoed_records
        ),
        Some(Body::PreflightChecked(checked)) => {
            let readings = checked.readings.iter().map(crate::stage::preflight::describe);
            format!("{}; {}", passed(checked.passed), readings.collect::<Vec<_>>().join("; "))
        }
        Some(Body::ImageResolved(image)) => format!("{} is {:.12}", image.reference, image.id.0),
        Some(Body::ImageBuilt(built)) => {
            format!("{} is {:.12}, on {:.12}", built.tag, built.id.0, built.base.0)
        }
        Some(Body::EngineBuilt(built)) => {
            format!("{:.12}, from {:.12} with {}", built.engine, built.model, built.backend)
        }
        Some(Body::EngineAdopted(adopted)) => format!("{:.12}, from {}", adopted.engine, adopted.from),
        Some(Body::EngineResumed(resumed)) => {
            format!("{:.12}, from event {}", resumed.engine, resumed.origin)
        }
        Some(Body::EngineChecked(checked)) => {
            format!("{:.12} {} its {}", checked.engine, passed(checked.passed), checked.check)
        }
        Some(Body::EngineInstalled(installed)) => {
            format!(
                "{:.12} as {}/{}/{}",
                installed.engine, installed.repository, installed.name, installed.version
            )
        }
        Some(Body::HardlinkReused(reused)) => {
            format!(
                "{:.12}, {} from {}",
                reused.engine,
                if reused.copied { "copied" } else { "linked" },
                reused.from
            )
        }
        _ => console::truncate_str(logged.body_json(), 80, "…").into_owned(),
    }
}

pub fn passed(passed: bool) -> &'static str {
    if passed { "passed" } else { "failed" }
}
