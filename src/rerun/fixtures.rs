//! Builds recorded runs and results for unit tests, with no ledger.

use ledger_schema::{
    Artifact, KeyId, ObjectRef, ObjectType, PrivateKey, RunId,
    body::{Evidence, Output, Recorded, Spec, StageFinished, StageReplayed, StageStarted, Verdict},
};
use stagelog_replay::history::Success;

use super::{Replayed, replayed::Explanation};

pub fn file(path: &str, content: &str) -> Artifact {
    Artifact::new(path.parse().unwrap(), ObjectRef::of(ObjectType::File, content.as_bytes()))
}

pub fn signer() -> KeyId {
    PrivateKey::from_seed([1; 32]).public().id()
}

/// Returns the run of a command that ended with event `index`. Its outputs are compared by their bytes.
pub fn success(name: &str, index: u64, inputs: &[Artifact], outputs: &[Artifact]) -> Success {
    let spec = Spec::builder()
        .kind("command")
        .params(Default::default())
        .inputs(inputs.iter().map(|input| input.path.clone()).collect())
        .outputs(outputs.iter().map(|output| Output::builder().path(output.path.clone()).build()).collect())
        .build();
    let environment = crate::stage::testing::environment();
    let started = StageStarted::builder().spec(spec).inputs(inputs.to_vec()).environment(environment).build();
    let evidence = Evidence::builder().wall_ms(1).build();
    let finished = StageFinished::builder().outputs(outputs.to_vec()).evidence(evidence).build();
    // Outside its own crate, a `Success` can only be deserialised.
    let fields = serde_json::json!({
        "name": name,
        "run": RunId::from([1; 16]),
        "signer": signer(),
        "index": index,
        "started": started,
        "reports": [],
        "finished": finished,
    });
    serde_json::from_value(fields).unwrap()
}

/// Returns the result of replaying a stage that has no outputs.
pub fn replayed(verdict: Verdict) -> Replayed {
    let of = Recorded::builder().ledger([1; 16].into()).run([1; 16].into()).index(1).build();
    Replayed {
        event: StageReplayed::builder().of(of).verdict(verdict).outputs(Vec::new()).build(),
        preflight: None,
        explanation: Explanation::default(),
        found_damage: false,
        lacks_gpu: false,
    }
}
