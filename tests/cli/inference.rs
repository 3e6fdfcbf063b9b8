//! `examples/inference`, with its four real models.

use crate::{
    docker::Base,
    parts,
    sandbox::{JOURNAL, Sandbox, has_python, until},
};

const MODELS: [&str; 4] = ["magika", "orientation", "minilm", "reader"];

#[test]
fn the_example_survives_a_kill_serves_its_sources_outputs_and_replays() {
    let models = parts::checkout().join(".tools/models");
    let has_models = MODELS.iter().all(|name| models.join(format!("{name}.onnx")).exists());
    if !(has_python() && parts::require("the models that scripts/test fetches", has_models)) {
        return;
    }
    let Some(base) = Base::import() else { return };
    let sandbox = Sandbox::new();
    let example = parts::checkout().join("examples/inference");
    sandbox.ok(&format!(
        "ln -s '{}' models; cd '{}'; cp -R stagelog.toml tooling snapshots $OLDPWD",
        models.display(),
        example.display()
    ));
    let rename = |file| format!("sed -i s/stagelog-example/{}/ {file}", base.tag);
    sandbox.ok(&format!("{}; docker tag {1} {1}-base", rename("stagelog.toml snapshots/*"), base.tag));

    let run = sandbox.start("stagelog run");
    until("the third engine", || {
        sandbox.has(JOURNAL) && sandbox.read(JOURNAL).contains(r#""stage":"minilm""#)
    });
    sandbox.kill(run);
    let resumed = sandbox.outcomes("", 0);
    assert!(resumed.contains("magika:up-to-date install-magika:up-to-date orientation:up-to-date install-orientation:up-to-date minilm:r"), "{resumed}");
    let built: Vec<_> =
        sandbox.events("--kind engine.built").iter().map(|event| event["stage"].clone()).collect();
    assert_eq!(built, MODELS);

    for name in MODELS {
        let served = sandbox.ok(&format!("python $ORACLES/served.py models/{name}.onnx triton/{name}"));
        assert_eq!(served, "version 1, batch 8, 2 instances\n");
    }
    sandbox.ok("stagelog verify --objects; stagelog snapshot check");
    sandbox.ok("stagelog schema --json > ../schemas; python $ORACLES/ledger.py .stagelog ../schemas \"$(stagelog key show)\"");
    assert_eq!(
        sandbox.verdicts("", 0),
        "base:observed tooling:same-content magika:identical install-magika:identical \
         orientation:same-behaviour install-orientation:identical minilm:identical install-minilm:identical \
         reader:identical install-reader:identical inventory:identical"
    );
}
