//! Gives a stage's run as an in-toto Statement with SLSA provenance.

use std::collections::BTreeSet;

use ledger_schema::{
    Artifact, Digest, KeyId, LedgerId, ObjectType, RunId, StageName, Time,
    body::{Borrowed, Environment, ExactReplay, ReusedRun, Spec, StageReplayed, StepsChecked, Verdict},
    canonical,
    dsse::Envelope,
};
use serde::Serialize;
use stagelog_replay::{
    history::Success,
    lineage::{Lineage, Step},
    reproductions::Reproduction,
    rules::Rules,
};

use super::{
    ViewError,
    bill::BillOfMaterials,
    present::{PresentFiles, PresentRun},
};
use crate::{
    audit::{audited, works::WorkIndex},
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
    let mut known_names = BTreeSet::new();
    let is_wanted = |success: &Success| {
        if run.is_none_or(|run| run == success.run) {
            known_names.insert(success.name.to_string());
        }
        // Only a bill needs the runs of other stages.
        wants_bill || success.name.as_str() == stage
    };
    let mut reproductions = Vec::new();
    let (rules, lineage) = audited::lineage_among(ledger, None, is_wanted, |logged| {
        reproductions.extend(Reproduction::of(logged));
    })?;
    let Some(latest) = latest_success(&lineage, stage, run) else {
        let known = known_names.into_iter().collect();
        return Err(ViewError::NeverSucceeded { name: stage.to_owned(), known }.into());
    };
    let step = match run {
        Some(_) => {
            let products = present.products(latest)?;
            warn_of_products(latest, &products.changed, &products.absent);
            latest
        }
        None => present_success(&lineage, latest, present)?,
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

    let materials = BillOfMaterials {
        lineage: &lineage,
        works: WorkIndex::new(&lineage, &reproductions, rules.ledger()),
        ledger: rules.ledger(),
        objects: ledger.objects(),
    };
    let bill = if wants_bill { Some(materials.of(step)?) } else { None };

    let mut statement = statement(step, began, &lineage, &rules);
    statement.predicate.build_definition.internal_parameters.replays =
        replays_of(step, reproductions, rules.ledger());
    if statement.subject.is_empty() {
        return Err(ViewError::NothingToAttest { name: stage.to_owned() }.into());
    }
    Ok(Attestation {
        envelope: Envelope::sign(canonical::to_string(&statement).as_bytes(), &key.private),
        bill,
    })
}

/// Returns the verdicts on a step's run, the oldest first.
fn replays_of(step: &Step, reproductions: Vec<Reproduction>, ledger: LedgerId) -> Vec<AttestedReplay> {
    let mut replays = Vec::new();
    for Reproduction { index, signer, replayed, .. } in reproductions {
        if replayed.of.ledger == ledger && replayed.of.index == step.run.index {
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
    replays
}

fn latest_success<'a>(lineage: &'a Lineage, stage: &str, run: Option<RunId>) -> Option<&'a Step> {
    let is_meant =
        |step: &&Step| step.run.name.as_str() == stage && run.is_none_or(|run| run == step.run.run);
    lineage.steps().iter().rfind(is_meant)
}

/// Returns the run of a stage whose outputs are there. If there is none, it returns `latest`, and says so.
fn present_success<'a>(
    lineage: &'a Lineage,
    latest: &'a Step,
    present: &PresentFiles<'_>,
) -> Result<&'a Step> {
    match present.run_of_stage(lineage, latest)? {
        PresentRun::Earlier { step } => {
            let earlier = &lineage.steps()[step];
            notice::note(format_args!(
                "this attests run {:.8} of {}, whose outputs are in the project, and not its latest run {:.8}",
                earlier.run.run, latest.run.name, latest.run.run
            ));
            warn_of_products(earlier, &[], &present.products(earlier)?.absent);
            return Ok(earlier);
        }
        PresentRun::Latest { absent } => warn_of_products(latest, &[], &absent),
        PresentRun::Unrecorded { changed } => warn_of_products(latest, &changed, &[]),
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

fn statement<'a>(step: &'a Step, began: Time, lineage: &Lineage, rules: &'a Rules) -> InTotoStatement<'a> {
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
        resolved_dependencies: dependencies(step, lineage),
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
        subject: products(step, lineage),
        predicate_type: "https://slsa.dev/provenance/v1",
        predicate: SlsaProvenance { build_definition, run_details },
    }
}

/// Lists the files, the image and the installed files that a run made.
fn products(step: &Step, lineage: &Lineage) -> Vec<InTotoResource> {
    let mut products = files(&step.run.finished.outputs, lineage);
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
fn dependencies(step: &Step, lineage: &Lineage) -> Vec<InTotoResource> {
    let started = &step.run.started;
    let mut dependencies = files(&started.inputs, lineage);
    for kept in started.started_from.iter().filter(|kept| kept.reason.counts_as_input()) {
        dependencies.extend(files(std::slice::from_ref(&kept.artifact), lineage));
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

fn files(artifacts: &[Artifact], lineage: &Lineage) -> Vec<InTotoResource> {
    let mut files = Vec::new();
    for artifact in artifacts {
        // The first part is the artifact itself. Other tools know no digest of a folder, so only its files count.
        let skipped = if artifact.r#type == ObjectType::Tree { 1 } else { 0 };
        for (path, digest) in lineage.parts(artifact).skip(skipped) {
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
