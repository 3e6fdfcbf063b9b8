//! Sums up the body of any event in a few words, for lists of events.

use indicatif::HumanBytes;
use ledger_schema::{
    Body,
    body::{KeyRevoked, PreflightChecked, SourceAcquired, StageFinished, StageStarted},
};
use stagelog_replay::Logged;

use crate::{
    base::text::{count, some_of},
    formats::bench,
    stage::preflight,
};

/// An event that has no words of its own is shown as this much of its JSON.
const LONGEST_JSON_COLUMNS: usize = 80;

pub fn summary(logged: &Logged) -> String {
    let words = logged.body().and_then(|body| {
        about_ledger(body)
            .or_else(|| about_stage(body))
            .or_else(|| about_data(body))
            .or_else(|| about_measurement(body))
            .or_else(|| about_model(body))
    });
    words.unwrap_or_else(|| console::truncate_str(logged.body_json(), LONGEST_JSON_COLUMNS, "…").into_owned())
}

/// Puts a size in MiB, as profiles give it, into words.
pub fn mebibytes(mib: f64) -> HumanBytes {
    HumanBytes((mib * 1024.0 * 1024.0) as u64)
}

fn passed_or_failed(passed: bool) -> &'static str {
    if passed { "passed" } else { "failed" }
}

/// Sums up an event about the ledger itself and its keys.
fn about_ledger(body: &Body) -> Option<String> {
    Some(match body {
        Body::LedgerCreated(created) => created.origin.clone(),
        Body::KeyAdded(added) => {
            let roles: Vec<_> = added.roles.iter().collect();
            format!("{:.16} of {}, as {}", added.key.id(), added.name, some_of(&roles, 10))
        }
        Body::KeyRotated(rotated) => format!("{:.16} to {:.16}", rotated.from, rotated.to.id()),
        Body::KeyRevoked(revoked) => key_revoked(revoked),
        Body::ObjectsCollected(collected) => {
            format!("{}, of {}", count(collected.objects.len(), "object"), count(collected.bytes, "byte"))
        }
        Body::RunPinned(pinned) => format!("run {:.8}", pinned.run),
        Body::RunUnpinned(unpinned) => format!("run {:.8}", unpinned.run),
        Body::SpoolAdopted(spool) => {
            format!(
                "{}, as evidence in object {:.12}",
                count(spool.events, "refused event"),
                spool.entries.digest
            )
        }
        _ => return None,
    })
}

fn key_revoked(revoked: &KeyRevoked) -> String {
    match &revoked.reason {
        Some(reason) => format!("{:.16}: {reason}", revoked.keyid),
        None => format!("{:.16}", revoked.keyid),
    }
}

/// Sums up an event that a stage of any kind may have.
fn about_stage(body: &Body) -> Option<String> {
    Some(match body {
        Body::PipelineDeclared(pipeline) => {
            format!("{}, with {}", pipeline.path, count(pipeline.stages.len(), "stage"))
        }
        Body::PreflightChecked(checked) => preflight_checked(checked),
        Body::StageStarted(started) => stage_started(started),
        Body::StageFinished(finished) => stage_finished(finished),
        Body::StageFailed(failed) => failed.message.clone(),
        Body::ContractLoosened(change) => {
            format!("{}, from {} to {}", change.to.path, change.from.terms(), change.to.terms())
        }
        Body::StepsRecorded(steps) => {
            format!(
                "steps {}..{} of rank {}, with {}",
                steps.first,
                steps.end,
                steps.rank,
                count(steps.states.len(), "kept state")
            )
        }
        Body::StageReplayed(replayed) => replayed.verdict.to_string(),
        _ => return None,
    })
}

fn preflight_checked(checked: &PreflightChecked) -> String {
    let readings: Vec<_> = checked.readings.iter().map(preflight::describe).collect();
    format!("{}; {}", passed_or_failed(checked.passed), readings.join("; "))
}

fn stage_started(started: &StageStarted) -> String {
    let is_traced = started.trace.as_ref().is_some_and(|trace| trace.complete);
    let traced = if is_traced { ", as traced" } else { "" };
    format!("{}, with {}{traced}", started.spec.kind, count(started.inputs.len(), "input"))
}

fn stage_finished(finished: &StageFinished) -> String {
    if finished.outputs.is_empty() {
        return "no outputs".to_owned();
    }
    let outputs: Vec<_> =
        finished.outputs.iter().map(|output| format!("{} {:.12}", output.path, output.digest)).collect();
    match &finished.reused {
        Some(origin) => format!("{}, reused from run {:.8}", some_of(&outputs, 3), origin.run),
        None => some_of(&outputs, 3),
    }
}

/// Sums up an event about sources, protocols, features, splits or handoffs.
fn about_data(body: &Body) -> Option<String> {
    Some(match body {
        Body::SourceAcquired(source) => source_acquired(source),
        Body::ProtocolLocked(locked) => some_of(&Vec::from_iter(locked.files.keys()), 3),
        Body::ProtocolChanged(changed) => some_of(&changed.changes, 3),
        Body::FeaturesComputed(computed) => {
            format!("{} of {}", count(computed.records, "row"), count(computed.features.len(), "feature"))
        }
        Body::SplitComputed(split) => format!(
            "{} source, {} unseen, {} seen, {} embargoed",
            split.source_records, split.unseen_records, split.seen_records, split.embargoed_records
        ),
        Body::SplitSummarized(summary) => {
            let eligible = summary.series.saturating_sub(summary.ineligible.len() as u64);
            format!("{eligible} of {} series are eligible", summary.series)
        }
        Body::HandoffFrozen(frozen) => format!(
            "manifest {:.12}, with {} and {}",
            frozen.manifest,
            count(frozen.code_files, "code file"),
            count(frozen.payload_files, "payload file")
        ),
        Body::HandoffReceived(received) => format!(
            "manifest {:.12} {}: {} missing, {} extra, {} changed",
            received.manifest,
            passed_or_failed(received.passed),
            received.missing.len(),
            received.extra.len(),
            received.changed.len()
        ),
        _ => return None,
    })
}

fn source_acquired(source: &SourceAcquired) -> String {
    let contents = format!("{}, with {}", count(source.size, "byte"), count(source.members.len(), "member"));
    match source.phase {
        Some(phase) => format!("{contents}, {phase}"),
        None => contents,
    }
}

/// Sums up an event about a benchmark or a profile.
fn about_measurement(body: &Body) -> Option<String> {
    Some(match body {
        Body::BenchmarkCompared(compared) => format!(
            "{}, with at most {} where {} passes",
            compared.status,
            bench::percent(compared.maximum_relative_difference),
            bench::percent(compared.threshold)
        ),
        Body::ProfileMerged(merged) => {
            format!(
                "job {}, with {} on {}",
                merged.job,
                count(merged.steps, "step"),
                count(merged.nodes, "node")
            )
        }
        Body::ProfileExtracted(extracted) => format!("{} of {}", extracted.extract, extracted.series),
        Body::ProfileAudited(audited) => format!(
            "{}: {} of {} wrong",
            passed_or_failed(audited.passed),
            audited.faults,
            count(audited.checked, "value")
        ),
        Body::ProfileAttached(attached) => format!("job {}, to {}", attached.job, attached.stage),
        _ => return None,
    })
}

/// Sums up an event about an image or an engine.
fn about_model(body: &Body) -> Option<String> {
    Some(match body {
        Body::ImageResolved(image) => format!("{} is {:.12}", image.reference, image.id.0),
        Body::ImageBuilt(built) => format!("{} is {:.12}, on {:.12}", built.tag, built.id.0, built.base.0),
        Body::EngineBuilt(built) => {
            format!("{:.12}, from {:.12} with {}", built.engine, built.model, built.backend)
        }
        Body::EngineAdopted(adopted) => format!("{:.12}, from {}", adopted.engine, adopted.from),
        Body::EngineResumed(resumed) => format!("{:.12}, from event {}", resumed.engine, resumed.origin),
        Body::EngineChecked(checked) => {
            format!("{:.12} {} its {}", checked.engine, passed_or_failed(checked.passed), checked.check)
        }
        Body::EngineInstalled(installed) => format!(
            "{:.12} as {}/{}/{}",
            installed.engine, installed.repository, installed.name, installed.version
        ),
        Body::HardlinkReused(reused) => {
            let how = if reused.copied { "copied" } else { "linked" };
            format!("{:.12}, {how} from {}", reused.engine, reused.from)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rerun::fixtures::{file, success};

    #[test]
    fn a_finished_stage_names_its_first_outputs() {
        assert_eq!(stage_finished(&success("train", 1, &[], &[]).finished), "no outputs");
        let outputs = ["a", "b", "c", "d"].map(|path| file(path, ""));
        let words = stage_finished(&success("train", 1, &[], &outputs).finished);
        assert_eq!(words, "a e3b0c44298fc, b e3b0c44298fc, c e3b0c44298fc and 1 more");
    }
}
