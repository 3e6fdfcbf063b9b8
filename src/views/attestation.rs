//! A stage's run as an in-toto Statement with SLSA provenance.

use ledger_schema::{Artifact, ObjectType, Time};
use serde_json::{Value, json};
use stagelog_replay::{
    lineage::{Lineage, Step},
    rules::Rules,
};

/// docs/audit.md says what its parameters are.
const BUILD_TYPE: &str = "urn:stagelog:build-type:stage:v1";

/// `None` for a run that made nothing which has a digest.
pub fn statement(step: &Step, began: Time, lineage: &Lineage, rules: &Rules) -> Option<Value> {
    let resource = |name: String, digest| json!({ "name": name, "digest": { "sha256": digest } });
    // Other tools know no digest of a folder, so each file stands for itself.
    let files = |artifacts: &[Artifact]| -> Vec<_> {
        let parts = artifacts
            .iter()
            .flat_map(|artifact| lineage.parts(artifact).skip((artifact.r#type == ObjectType::Tree).into()));
        parts.map(|(path, digest)| resource(path, digest)).collect()
    };
    let (run, environment) = (&step.run, &step.run.started.environment);
    let mut subject = files(&run.finished.outputs);
    subject.extend(run.image().map(|image| resource(image.reference, image.id.0)));
    for (folder, install) in step.installs() {
        subject.extend(
            install.files.into_iter().map(|(name, digest)| resource(format!("{folder}/{name}"), digest)),
        );
    }
    let mut dependencies = files(&run.started.inputs);
    dependencies.extend(run.started.image.iter().map(|image| resource(image.reference.clone(), image.id.0)));
    dependencies.extend(
        environment
            .git_commit
            .iter()
            .map(|commit| json!({ "name": "git", "digest": { "gitCommit": commit } })),
    );

    (!subject.is_empty()).then(|| {
        json!({
            "_type": "https://in-toto.io/Statement/v1",
            "subject": subject,
            "predicateType": "https://slsa.dev/provenance/v1",
            "predicate": {
                "buildDefinition": {
                    "buildType": BUILD_TYPE,
                    "externalParameters": { "stage": run.name, "spec": run.spec() },
                    "internalParameters": {
                        "environment": environment,
                        "ledger": { "id": rules.ledger(), "origin": rules.founder().name(), "event": run.index },
                    },
                    "resolvedDependencies": dependencies,
                },
                "runDetails": {
                    "builder": { "id": format!("urn:stagelog:key:{}", run.signer), "version": { "stagelog": environment.stagelog } },
                    "metadata": { "invocationId": run.run, "startedOn": began, "finishedOn": step.time },
                },
            },
        })
    })
}
