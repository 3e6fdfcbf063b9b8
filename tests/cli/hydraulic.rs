//! The whole path, on UCI's hydraulic test rig data, against results that were computed elsewhere.

use serde_json::{Value, json};

use crate::{
    parts::shared,
    sandbox::{Sandbox, has_python, has_torch},
};

const RUN: &str = "stagelog run -f hydraulic.toml --json";

fn project() -> Option<Sandbox> {
    let data = shared("data/hydraulic")?;
    let pipeline = shared("hydraulic.toml")?;
    let sandbox = has_python().then(Sandbox::new)?;
    sandbox.ok(&format!("cp '{}' '{}'/* .; chmod u+w *", pipeline.display(), data.display()));
    zip(&sandbox);
    Some(sandbox)
}

fn zip(sandbox: &Sandbox) {
    sandbox.ok("touch -d 2020-01-01 *.txt; chmod 644 *.txt; python -m zipfile -c hydraulic.zip *.txt");
}

fn all(word: &str) -> String {
    ["source", "features", "split", "checksum"].map(|stage| format!("{stage}:{word}")).join(" ")
}

#[test]
fn it_gives_the_expected_bits_and_replays() {
    let Some(sandbox) = project() else { return };
    assert_eq!(sandbox.run(RUN).exits(0).stages("outcome"), all("ran"));

    let mut expected = sandbox.read_json("expected.json");
    let found = sandbox.json("python $ORACLES/tensors.py prepared/hydraulic.safetensors");
    expected["tensors"]["x"].as_object_mut().unwrap().remove("first_row");
    assert_eq!(found["tensors"], expected["tensors"]);
    assert_eq!(found["metadata"]["features"], expected["features"]);
    assert_eq!(found["metadata"]["units"][0], "°C");
    assert_eq!(sandbox.last("features.computed")["tensors"], expected["tensors"]);
    assert_eq!(sandbox.read_json("prepared/split.json"), expected["split"]);

    let source = sandbox.last("source.acquired");
    assert_eq!(source["sha256"], sandbox.ok("sha256sum hydraulic.zip")[..64]);
    assert_eq!(source["credit"]["doi"], "10.24432/C5CW21");
    let member =
        source["members"].as_array().unwrap().iter().find(|member| member["name"] == "CE.txt").unwrap();
    assert_eq!(member["size"], json!(sandbox.read("CE.txt").len()));
    assert!(member["compressed_size"].as_u64() < member["size"].as_u64());

    let events = sandbox.events("").len();
    assert_eq!(sandbox.run(RUN).exits(0).stages("outcome"), all("up-to-date"));
    assert_eq!(sandbox.events("").len(), events);
    assert_eq!(sandbox.json("stagelog verify --objects --json")["ok"], Value::Bool(true));
    for replay in ["stagelog replay --json", "RAYON_NUM_THREADS=1 stagelog replay --threads 1 --json"] {
        assert_eq!(sandbox.run(replay).exits(0).stages("verdict"), all("identical"));
    }
    assert_eq!(sandbox.last("stage.replayed")["environment"]["threads"], 1);
}

#[test]
fn a_stranger_with_only_a_url_and_a_key_replays_it() {
    let Some(operator) = project() else { return };
    operator.ok(&format!("{RUN}; stagelog export site"));
    let (auditor, (_server, url)) = (crate::export::stranger_to(&operator), operator.host("site"));
    auditor.ok(&format!("stagelog verify {url} --trust key --objects"));
    assert_eq!(auditor.verdicts(&format!("--from {url} --trust key --allow-commands"), 0), all("identical"));
}

#[test]
fn both_backends_give_the_expected_bits_and_replay_each_others_ledger() {
    for (recorder, replayer) in [("torch", "native"), ("native", "torch")] {
        if !has_torch() {
            return;
        }
        let Some(sandbox) = project() else { return };
        sandbox.edit(
            "hydraulic.toml",
            r#"out = "prepared/split.json""#,
            r#"out = ["prepared/split.json", "split.pt"]"#,
        );
        sandbox.ok(&format!("{RUN} --backend {recorder}"));
        let mut expected = sandbox.read_json("expected.json");
        expected["tensors"]["x"].as_object_mut().unwrap().remove("first_row");
        let loaded = sandbox.json("$TORCH/python $TESTS/torch/loaded.py split.pt");
        assert_eq!(loaded, json!({ "tensors": expected["tensors"], "rows": expected["split"]["rows"] }));

        assert_eq!(sandbox.verdicts(&format!("--backend {replayer}"), 0), all("identical"));
        let used = |kind| {
            sandbox.events(&format!("--stage features --kind {kind}"))[0]["body"]["environment"]["arithmetic"]
                ["backend"]
                .take()
        };
        assert_eq!([used("stage.started"), used("stage.replayed")], [recorder, replayer]);
    }
}

#[test]
fn another_folder_and_key_match_the_snapshot_until_a_value_changes() {
    let (Some(first), Some(second)) = (project(), project()) else { return };
    first.ok(&format!("{RUN}; stagelog snapshot write"));
    let check = format!("stagelog snapshot check '{}'", first.path("snapshots").display());
    second.ok(&format!("{RUN}; {check}"));
    assert_ne!(
        first.json("stagelog key show --json")["keyid"],
        second.json("stagelog key show --json")["keyid"]
    );

    second.edit("TS1.txt", "35.492", "35.493");
    zip(&second);
    second.expect(&check, 1, "input hydraulic.zip changed");
    second.ok(RUN);
    second.expect(&check, 1, "features.json: features > tensors > x > sha256");
}
