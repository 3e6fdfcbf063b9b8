//! `why`, `attest` and the report speak of the version that is in the project, or say that they do not.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::sandbox::Sandbox;

/// Only `out/varies` and the targets of the links depend on the seed.
const PIPELINE: &str = r#"
[stage.make]
run = """
rm -rf out link; mkdir -p out/sub
cp seed out/varies; echo same > out/sub/same; ln -s sub/same out/inner; echo 1 > beside
echo log > out/$(cat seed).log; ln -s out/varies link
"""
in = "seed"
out = ["out", "beside", "link"]
exclude = "*.log"
"#;

/// Runs the stage twice, and brings back the outputs of the first run. Returns the ids of both runs.
fn with_old_run_restored() -> (Sandbox, [String; 2]) {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.ok("echo 1 > seed; stagelog run; echo 2 > seed; stagelog run");
    let finished = sandbox.events("--kind stage.finished");
    let runs = [0, 1].map(|turn| finished[turn]["run"].as_str().unwrap().to_owned());
    sandbox.ok(&format!("stagelog restore --run {}; touch out/excluded.log", runs[0]));
    (sandbox, runs)
}

fn attested_run(envelope: &Value) -> Value {
    let statement = BASE64_STANDARD.decode(envelope["payload"].as_str().unwrap()).unwrap();
    serde_json::from_slice::<Value>(&statement).unwrap()["predicate"]["runDetails"]["metadata"]["invocationId"].take()
}

#[test]
fn why_names_the_run_whose_files_are_there() {
    let (sandbox, [old, new]) = with_old_run_restored();
    for path in ["out", "out/varies", "out/sub/same", "out/sub", "out/inner", "beside", "link"] {
        let ended = sandbox.run(&format!("stagelog why {path} --json")).exits(0);
        assert_eq!(ended.json()["nodes"][1]["run"], old, "{ended}");
        assert!(ended.json()["present"] == true && !ended.stderr.contains("warning:"), "{ended}");
    }
    let copy = sandbox.expect("rm out/*.log; cp -R out best; stagelog why best --json", 0, "recorded as out");
    assert_eq!(copy.json()["nodes"][1]["run"], old);

    for (change, warning) in [("touch out/added", "out has changed since"), ("rm -r out", "out is not there")]
    {
        let graph = sandbox.expect(&format!("{change}; stagelog why out --json"), 0, warning).json();
        assert!(graph["nodes"][1]["run"] == new && graph["present"] == false, "{graph}");
    }
    sandbox.expect("stagelog why out/typo", 2, "no successful run read or wrote");
}

#[test]
fn two_links_to_the_same_bytes_are_told_apart() {
    let sandbox = Sandbox::new();
    sandbox
        .ok("echo 1 | tee a b; for to in a b; do stagelog record pick --out link -- ln -sf $to link; done");
    let finished = sandbox.events("--kind stage.finished");
    assert_eq!(sandbox.json("stagelog why link --json")["nodes"][1]["run"], finished[1]["run"]);
    assert_eq!(
        sandbox.json("ln -sf a link; stagelog why link --json")["nodes"][1]["run"],
        finished[0]["run"]
    );
}

#[test]
fn an_attestation_is_of_the_run_whose_files_are_there() {
    let (sandbox, [old, new]) = with_old_run_restored();
    let ended = sandbox.expect("stagelog attest make", 0, "and not its latest run");
    assert_eq!(attested_run(&ended.json()), old);
    let ended =
        sandbox.expect(&format!("stagelog attest make --run {new}"), 0, "the project has another out");
    assert_eq!(attested_run(&ended.json()), new);
    sandbox.expect(
        &format!("stagelog record other -- true; stagelog attest other --run {new}"),
        2,
        "succeeded in the run",
    );
    let ended =
        sandbox.expect("echo edited > beside; stagelog attest make", 0, "warning: this attests what run");
    assert_eq!(attested_run(&ended.json()), new);
    assert_eq!(sandbox.run("stagelog restore 2> /dev/null; stagelog attest make").exits(0).stderr, "");
}

#[test]
fn the_report_says_when_the_project_has_other_files_than_it_shows() {
    let (sandbox, [old, _]) = with_old_run_restored();
    let caveat = format!("the project has the outputs of its earlier run {old:.8}");
    sandbox.expect("stagelog replay; stagelog report", 0, "passed its replay, with caveats").says(&caveat);
    assert!(sandbox.read("report.html").contains(&caveat));
    sandbox.expect("echo edited > out/varies; stagelog report", 0, "but the project has another out");
    sandbox.expect("stagelog restore; stagelog report", 0, "is whole, and every stage passed its replay");
}
