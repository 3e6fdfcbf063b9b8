//! `why`, its reverse, and `diff --runs`.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const PIPELINE: &str = r#"
stage.source = { kind = "acquire", path = "raw.csv", out = "data/raw.csv", doi = "10.1000/182" }
stage.clean = { run = "mkdir shards; sort data/raw.csv > shards/a.csv; echo 0 > shards/b.csv", in = "data", out = "shards" }
stage.train = { run = "cat shards/a.csv params > model", in = ["shards/a.csv", "params"], out = "model" }
stage.count = { run = "cat shards/* | wc -l > count", in = "shards", out = "count" }
stage."re\"port <b>" = { run = "cat model count > report", in = ["model", "count"], out = "report" }
stage.apart = { run = "cat params params > apart", in = "params", out = "apart" }
"#;

fn project() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.ok("printf '1,5\\n2,6\\n' > raw.csv; echo 7 > params; stagelog run");
    sandbox
}

fn names(graph: &Value, r#type: &str, field: &str) -> Vec<String> {
    let nodes = graph["nodes"].as_array().unwrap().iter().filter(|node| node["type"] == r#type);
    let mut names: Vec<_> = nodes.map(|node| node[field].as_str().unwrap().to_owned()).collect();
    names.sort();
    names
}

#[test]
fn what_a_user_sees() {
    let sandbox = project();
    let plain = r"| sed -E 's/run [0-9a-f]{8}, \S+ on \S+,/…/; s/by [0-9a-f]{16}/by KEY/'";
    for arguments in ["report", "raw.csv --reverse", "report --mermaid"] {
        sandbox.ok(&format!("stagelog why {arguments} {plain} > ../shown"));
        sandbox.show(&format!("cat ../shown # stagelog why {arguments}"));
    }
    sandbox.show("stagelog why modle");
    sandbox.ok("sed -i s/6/8/ raw.csv; stagelog run");
    sandbox.show("stagelog diff --runs $(stagelog log --stage train --kind stage.finished | cut -c 30-37)");
    sandbox.assert_transcript("lineage");
}

#[test]
fn a_bad_version_reaches_only_what_was_made_from_it() {
    let sandbox = project();
    let bad = sandbox.ok("sha256sum raw.csv | cut -c 1-12; cp model kept; echo 9,9 > raw.csv; stagelog run >&2; stagelog record ship --out shipped -- sh -c 'rev kept > shipped'");
    let graph = sandbox.json(&format!("stagelog why --reverse --json {bad}"));
    assert_eq!(names(&graph, "stage", "name"), ["clean", "count", "re\"port <b>", "ship", "source", "train"]);
    let latest = graph["nodes"].as_array().unwrap().iter().filter(|node| node["latest"] == true);
    assert_eq!(latest.map(|node| &node["name"]).collect::<Vec<_>>(), ["ship"]);
    sandbox.expect(
        "stagelog why --reverse raw.csv",
        0,
        &format!("which you can name by digest: {}", bad.trim()),
    );

    let graph = sandbox.json("stagelog why shipped --json");
    assert!(graph.to_string().contains(bad.trim()));
    assert_eq!(graph["nodes"][1]["signer"], sandbox.json("stagelog key show --json")["keyid"]);
    sandbox.expect(
        "echo edited > model; cd data; stagelog why ../model",
        0,
        "has changed since it was recorded",
    );
}

#[test]
fn installed_models_are_reached_and_can_be_asked_about() {
    let pipeline = r#"
        stage.engine = { kind = "engine", model = "models/dense.onnx", backend = "onnxruntime", batch = 2, out = "candidate" }
        stage.install = { kind = "install", candidate = "candidate", repository = "triton", name = "m", version = 3 }
    "#;
    let Some(sandbox) = Sandbox::with_models(pipeline) else { return };
    let graph = sandbox.json("stagelog run >&2; stagelog why models/dense.onnx --reverse --json");
    assert_eq!(names(&graph, "model", "path"), ["triton/m/3"]);
    for subject in ["triton/m/3", "triton/m/3/model.onnx"] {
        let graph = sandbox.json(&format!("stagelog why {subject} --json"));
        assert_eq!(names(&graph, "stage", "name"), ["engine", "install"]);
        assert_eq!(names(&graph, "file", "path"), ["candidate", "models/dense.onnx"]);
    }
}

#[test]
fn two_records_are_compared_down_to_their_environments() {
    let sandbox = Sandbox::new();
    sandbox
        .ok("for zone in UTC0 EAST-5; do TZ=$zone stagelog record a --out o -- sh -c 'date -d @0 > o'; done");
    let runs: Vec<_> =
        sandbox.events("--kind stage.finished").iter().map(|event| event["run"].to_string()).collect();
    let stage = sandbox.run(&format!("stagelog diff --json --runs {} {}", runs[0], runs[1])).exits(1).json()
        ["stages"][0]
        .take();
    assert_eq!(
        json!([stage["role"], stage["reasons"]]),
        json!(["cause", ["the same spec and inputs gave another result"]])
    );
    assert_eq!(stage["environment"], json!([{"name": "$TZ", "recorded": "UTC0", "present": "EAST-5"}]));
    sandbox.expect(&format!("stagelog diff --runs {0} {0}", runs[0]), 0, "identical");
}

#[test]
fn a_damaged_ledger_gives_no_lineage() {
    let sandbox = project();
    sandbox.edit(crate::sandbox::JOURNAL, "10.1000/182", "10.1000/183");
    sandbox.run("stagelog why report").exits(4);
}
