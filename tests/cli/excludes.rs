//! Each path can have its own excludes, and what they hide is shown.

use serde_json::json;

use crate::sandbox::Sandbox;

fn with_stage(settings: &str) -> Sandbox {
    let run = "mkdir -p out/runs; cat d/runs/a.csv > out/model; date +%N > out/runs/log";
    let sandbox = Sandbox::with_pipeline(&format!("[stage.a]\nrun = '{run}'\n{settings}"));
    sandbox.write("d/runs/a.csv", "1");
    sandbox.write("d/notes.tmp", "");
    sandbox
}

#[test]
fn an_exclude_for_all_folders_says_what_it_hides_in_an_input() {
    let sandbox = with_stage("in = 'd'\nout = 'out'\nexclude = 'runs'");
    let hidden = "not checked, because `exclude` hides it in an input: d/runs";
    sandbox.expect("stagelog run", 0, hidden);
    sandbox.expect("echo 2 > d/runs/a.csv; stagelog run", 0, hidden);
    sandbox.expect("stagelog status", 0, "not checked, because `exclude` hides it: d/runs, out/runs");
    assert_eq!(
        sandbox.json("stagelog status --json")["stages"][0]["not_checked"],
        json!(["d/runs", "out/runs"])
    );
}

#[test]
fn an_exclude_of_one_path_hides_nothing_in_another() {
    let sandbox =
        with_stage("in = { path = 'd', exclude = '*.tmp' }\nout = { path = 'out', exclude = 'runs' }");
    let first = sandbox.run("stagelog run").exits(0);
    assert!(!first.stderr.contains("not checked"), "{first}");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
    sandbox.ok("echo more > d/notes.tmp; rm out/runs/log");
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date");
    sandbox.expect("echo 2 > d/runs/a.csv; stagelog status", 0, "input d/runs/a.csv changed");
}

#[test]
fn record_takes_an_exclude_for_one_path() {
    let sandbox = with_stage("");
    sandbox.ok("stagelog record b --in d --out o --exclude o=runs --exclude 'x=y' -- mkdir -p o/runs");
    let spec = sandbox.last("stage.started")["spec"].take();
    assert_eq!((&spec["path_excludes"], &spec["exclude"]), (&json!({"o": ["runs"]}), &json!(["x=y"])));
}
