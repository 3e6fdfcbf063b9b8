//! Gives a stage's run as an in-toto Statement with SLSA provenance.

use std::collections::BTreeSet;

use ledger_schema::{
    Artifact, Digest, KeyId, LedgerId, ObjectType, RunId, StageName, Time,
    body::{Borrowed, Environment, ExactReplay, ReusedRun, Spec, StageReplayed, StepsChecked, Verdict},
    canonical,
    dsse::Envelope,
};
use serde::Serialize;
use stagelog_replay::{lineage::Step, reproductions::Reproduction, rules::Rules};

use super::{
    ViewError,
    bill::BillOfMaterials,
    present::{PresentFiles, PresentRun},
};
use crate::{
    audit::{
        ancestry::{RunArchive, RunSelection},
        audited,
        works::WorkIndex,
    },
    base::{error::Result, notice, text},
    stage::outside,
    store::{keys::Key, ledger::Ledger},
};

/// docs/reference/audit.md says what the parameters of this build type are.
const BUILD_TYPE: &str = "urn:stagelog:build-type:stage:v1";

pub struct Attestation {
    pub envelope: Envelope,
    /// The run's bill of materials, if that was asked for.
    pub bill: Option<serde_json::Value>,
}

/// Verifies the ledger, and returns a DSSE envelope that `key` has signed, about the run of a stage whose
/// outputs are among the `present` files. With `run`, it is about the success in the run whose id starts so.
pub fn attest(
    ledger: &Ledger,
    key: &Key,
    stage: &str,
    run: Option<&str>,
    present: &PresentFiles<'_>,
    wants_bill: bool,
) -> Result<Attestation> {
    let run = match run {
        Some(start) => Some(ledger.locked(|locked| locked.run(start))?),
        None => None,
    };
    let (rules, runs) = audited::runs(ledger, None)?;
    let latest = latest_success(&runs, stage, run)?;
    let step = &match run {
        Some(_) => {
            let products = present.products(&latest)?;
            warn_of_products(&latest, &products.changed, &products.absent);
            latest
        }
        None => present_success(&runs, latest, present)?,
    };
    let (began, member) = ledger.locked(|locked| {
        let began = locked.event(step.began)?.event().time;
        Ok((began, locked.member(key.private.public().id())?))
    })?;
    if member.is_none_or(|member| member.ended.is_some()) {
        return Err(ViewError::KeyIsNoMember { path: key.path.clone() }.into());
    }
    // Without its listing, a folder's files would be left out in silence.
    for artifact in step.run.started.inputs.iter().chain(&step.run.finished.outputs) {
        ledger.objects().describe(artifact)?;
    }

    let bill = if wants_bill { Some(bill_of(step, &runs, rules.ledger())?) } else { None };

    let mut statement = statement(step, began, &runs, &rules);
    statement.predicate.build_definition.internal_parameters.replays = replays_of(step, &runs)?;
    if statement.subject.is_empty() {
        return Err(ViewError::NothingToAttest { name: stage.to_owned() }.into());
    }
    Ok(Attestation {
        envelope: Envelope::sign(canonical::to_string(&statement).as_bytes(), &key.private),
        bill,
    })
}

fn bill_of(step: &Step, runs: &RunArchive, ledger: LedgerId) -> Result<serde_json::Value> {
    let mut selection = RunSelection::of(runs)?;
    selection.add_with_ancestors(step.run.index)?;
    let lineage = &selection.into_lineage()?;
    let works = WorkIndex::new(lineage, runs)?;
    BillOfMaterials { lineage, works, ledger, objects: runs.objects() }.of(step)
}

/// Returns the verdicts on a step's run, the oldest first.
fn replays_of(step: &Step, runs: &RunArchive) -> Result<Vec<AttestedReplay>> {
    let mut replays = Vec::new();
    for Reproduction { index, signer, replayed, .. } in runs.replays_of_work(runs.work_of(step.run.index)?)? {
        if replayed.of.index == step.run.index {
            let declare = outside::declarations(&replayed.borrowed);
            let StageReplayed { verdict, sealed, borrowed, steps, exact, .. } = replayed;
            replays.push(AttestedReplay {
                event: index,
                signer,
                verdict,
                sealed,
                borrowed,
                declare,
                steps,
                exact,
            });
        }
    }
    Ok(replays)
}

/// Returns the latest success of a stage, or its success in `run`.
fn latest_success(runs: &RunArchive, stage: &str, run: Option<RunId>) -> Result<Step> {
    let is_in_run = |step: &Step| run.is_none_or(|run| run == step.run.run);
    if let Ok(name) = stage.parse()
        && let Some(step) = runs.find_last_of_stage(&name, |step| Ok(is_in_run(step)))?
    {
        return Ok(step);
    }
    let mut known = BTreeSet::new();
    for step in runs.steps() {
        let step = step?;
        if is_in_run(&step) {
            known.insert(step.run.name.to_string());
        }
    }
    let name = stage.to_owned();
    let known = Vec::from_iter(known);
    match run {
        Some(run) => Err(ViewError::NoSuccessInRun { name, run, known }.into()),
        None => Err(ViewError::NeverSucceeded { name, known }.into()),
    }
}

/// Returns the run of a stage whose outputs are there. If there is none, it returns `latest`, and says so.
fn present_success(runs: &RunArchive, latest: Step, present: &PresentFiles<'_>) -> Result<Step> {
    match present.run_of_stage(runs, &latest)? {
        PresentRun::Earlier(earlier) => {
            notice::note(format_args!(
                "this attests run {:.8} of {}, whose outputs are in the project, and not its latest run {:.8}",
                earlier.run.run, latest.run.name, latest.run.run
            ));
            warn_of_products(&earlier, &[], &present.products(&earlier)?.absent);
            return Ok(*earlier);
        }
        PresentRun::Latest { absent } => warn_of_products(&latest, &[], &absent),
        PresentRun::Unrecorded { changed } => warn_of_products(&latest, &changed, &[]),
    }
    Ok(latest)
}

/// Says which of the files that an attestation names are not in the project as it names them.
fn warn_of_products(step: &Step, changed: &[String], absent: &[String]) {
    let attested = format!("this attests what run {:.8} of {} wrote", step.run.run, step.run.name);
    if !changed.is_empty() {
        notice::warn(format_args!("{attested}, but the project has another {}", text::some_of(changed, 5)));
    }
    if !absent.is_empty() {
        notice::warn(format_args!("{attested}, but the project has no {}", text::some_of(absent, 5)));
    }
}

fn statement<'a>(step: &'a Step, began: Time, runs: &RunArchive, rules: &'a Rules) -> InTotoStatement<'a> {
    let run = &step.run;
    let environment = &run.started.environment;
    let build_definition = SlsaBuildDefinition {
        build_type: BUILD_TYPE,
        external_parameters: SlsaExternalParameters { stage: &run.name, spec: run.spec() },
        internal_parameters: SlsaInternalParameters {
            environment,
            ledger: AttestedEvent { id: rules.ledger(), origin: rules.founder().name(), event: run.index },
            replays: Vec::new(),
            reused: run.finished.reused.as_ref(),
        },
        resolved_dependencies: dependencies(step, runs),
    };
    let run_details = SlsaRunDetails {
        builder: SlsaBuilder {
            id: format!("urn:stagelog:key:{}", run.signer),
            version: SlsaBuilderVersion { stagelog: &environment.stagelog },
        },
        metadata: SlsaMetadata { invocation_id: run.run, started_on: began, finished_on: step.time },
    };
    InTotoStatement {
        statement_type: "https://in-toto.io/Statement/v1",
        subject: products(step, runs),
        predicate_type: "https://slsa.dev/provenance/v1",
        predicate: SlsaProvenance { build_definition, run_details },
    }
}

/// Lists the files, the image and the installed files that a run made.
fn products(step: &Step, runs: &RunArchive) -> Vec<InTotoResource> {
    let mut products = files(&step.run.finished.outputs, runs);
    if let Some(image) = step.run.image() {
        products.push(InTotoResource::sha256(image.reference, image.id.0));
    }
    for (folder, install) in step.installs() {
        for (name, digest) in install.files {
            products.push(InTotoResource::sha256(format!("{folder}/{name}"), digest));
        }
    }
    products
}

/// Lists the files, the image and the git commit that a run started from.
fn dependencies(step: &Step, runs: &RunArchive) -> Vec<InTotoResource> {
    let started = &step.run.started;
    let mut dependencies = files(&started.inputs, runs);
    for kept in started.started_from.iter().filter(|kept| kept.reason.counts_as_input()) {
        dependencies.extend(files(std::slice::from_ref(&kept.artifact), runs));
    }
    if let Some(image) = &started.image {
        dependencies.push(InTotoResource::sha256(image.reference.clone(), image.id.0));
    }
    if let Some(commit) = &started.environment.git_commit {
        dependencies
            .push(InTotoResource { name: "git".to_owned(), digest: InTotoDigest::GitCommit(commit.clone()) });
    }
    dependencies
}

fn files(artifacts: &[Artifact], runs: &RunArchive) -> Vec<InTotoResource> {
    let mut files = Vec::new();
    for artifact in artifacts {
        // The first part is the artifact itself. Other tools know no digest of a folder, so only its files count.
        let skipped = if artifact.r#type == ObjectType::Tree { 1 } else { 0 };
        for (path, digest) in runs.parts(artifact).skip(skipped) {
            files.push(InTotoResource::sha256(path, digest));
        }
    }
    files
}

// The types below follow https://in-toto.io/Statement/v1 and https://slsa.dev/provenance/v1. They are written as
// canonical JSON, so the order of their fields does not matter.

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct InTotoStatement<'a> {
    #[serde(rename = "_type")]
    statement_type: &'static str,
    subject: Vec<InTotoResource>,
    predicate_type: &'static str,
    predicate: SlsaProvenance<'a>,
}

#[derive(Serialize)]
struct InTotoResource {
    name: String,
    digest: InTotoDigest,
}

impl InTotoResource {
    fn sha256(name: String, digest: Digest) -> Self {
        Self { name, digest: InTotoDigest::Sha256(digest) }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum InTotoDigest {
    Sha256(Digest),
    GitCommit(String),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SlsaProvenance<'a> {
    build_definition: SlsaBuildDefinition<'a>,
    run_details: SlsaRunDetails<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SlsaBuildDefinition<'a> {
    build_type: &'static str,
    external_parameters: SlsaExternalParameters<'a>,
    internal_parameters: SlsaInternalParameters<'a>,
    resolved_dependencies: Vec<InTotoResource>,
}

#[derive(Serialize)]
struct SlsaExternalParameters<'a> {
    stage: &'a StageName,
    spec: &'a Spec,
}

#[derive(Serialize)]
struct SlsaInternalParameters<'a> {
    environment: &'a Environment,
    ledger: AttestedEvent<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    replays: Vec<AttestedReplay>,
    /// The run that did the work, if this one only took its outputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    reused: Option<&'a ReusedRun>,
}

/// A signed verdict on the run.
#[derive(Serialize)]
struct AttestedReplay {
    event: u64,
    signer: KeyId,
    verdict: Verdict,
    sealed: Option<bool>,
    borrowed: Vec<Borrowed>,
    /// The lines that would declare what was borrowed.
    declare: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    steps: Option<StepsChecked>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exact: Option<ExactReplay>,
}

/// Says where the run's `stage.finished` event can be found.
#[derive(Serialize)]
struct AttestedEvent<'a> {
    id: LedgerId,
    origin: &'a str,
    event: u64,
}

#[derive(Serialize)]
struct SlsaRunDetails<'a> {
    builder: SlsaBuilder<'a>,
    metadata: SlsaMetadata,
}

#[derive(Serialize)]
struct SlsaBuilder<'a> {
    id: String,
    version: SlsaBuilderVersion<'a>,
}

#[derive(Serialize)]
struct SlsaBuilderVersion<'a> {
    stagelog: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SlsaMetadata {
    invocation_id: RunId,
    started_on: Time,
    finished_on: Time,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_keyed_by_the_name_that_in_toto_gives_its_algorithm() {
        let digest = Digest::of("");
        let file = canonical::to_string(&InTotoResource::sha256("out".into(), digest));
        assert_eq!(file, format!(r#"{{"digest":{{"sha256":"{digest}"}},"name":"out"}}"#));
        assert_eq!(canonical::to_string(&InTotoDigest::GitCommit("abc".into())), r#"{"gitCommit":"abc"}"#);
    }
}
