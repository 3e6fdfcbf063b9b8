//! Metrics, the table of runs, going back to one of those, and rules that judge a run.

use serde_json::{Value, json};

use crate::{forge::retell, sandbox::Sandbox};

const PIPELINE: &str = r#"
[stage.train]
run = '''
echo {{depth}} > model
echo '{"score": {{depth}}, "tag": "=1+1|<b>"}' > scores.json
printf 'epoch;loss\r\n1;0.9\r\n2;0.{{depth}}\r\n' > log.csv
'''
params = ["depth"]
out = "model"
metrics = ["scores.json", "log.csv"]
"#;

/// Returns a project that has run with the depths 2, 7 and 4.
fn tried_thrice() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.write("params.yaml", "depth: 2  # levels\n");
    sandbox.ok("stagelog run; stagelog run --set depth=7; stagelog run --set depth=4");
    sandbox
}

fn column(sandbox: &Sandbox, flags: &str, pointer: &str) -> Value {
    let listed = sandbox.json(&format!("stagelog runs --json {flags}"));
    listed["runs"].as_array().unwrap().iter().map(|run| run.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn a_run_whose_input_has_changed_since_says_how_to_get_that_back() {
    let sandbox = Sandbox::with_pipeline(&format!("{PIPELINE}in = 'data'"));
    sandbox.write("params.yaml", "depth: 2\n");
    sandbox.ok("echo old > data; stagelog run --set depth=7; echo new > data; stagelog run");
    let first = sandbox.events("--kind stage.finished")[0]["run"].as_str().unwrap()[..8].to_owned();
    let cure = format!("stagelog restore train --run {first} --inputs");
    sandbox.expect(&format!("stagelog restore train --run {first}"), 0, &cure);
    sandbox.ok(&cure);
    assert_eq!(sandbox.read("data"), "old\n");
    assert_eq!(sandbox.outcomes("", 0), "train:up-to-date");
}

#[test]
fn the_best_run_is_found_restored_and_replayed() {
    let sandbox = tried_thrice();
    assert_eq!(column(&sandbox, "train --sort score", "/params/depth"), json!([2, 4, 7]));
    assert_eq!(column(&sandbox, "--where 'loss>=0.4' --where depth!=7", "/metrics/loss"), json!([0.4]));
    sandbox.expect("stagelog runs --sort scor", 2, "did you mean `score`?");

    let best = column(&sandbox, "--sort score --reverse --limit 1", "/run")[0].take();
    sandbox.expect(&format!("stagelog restore train --run {}", best.as_str().unwrap()), 0, "current");
    assert_eq!(
        (sandbox.read("model"), sandbox.read("params.yaml")),
        ("7\n".into(), "depth: 7  # levels\n".into())
    );
    assert_eq!(sandbox.outcomes("", 0), "train:up-to-date");
    assert_eq!(sandbox.verdicts("", 0), "train:identical");
    assert_eq!(column(&sandbox, "", "/verdict"), json!([null, "identical", null]));
    assert_eq!(column(&sandbox, "", "/current"), json!([false, true, false]));
}

#[test]
fn values_stay_text_in_each_form_of_the_table_and_the_report_plots_them() {
    let sandbox = tried_thrice();
    let csv = sandbox.ok("stagelog runs --csv");
    assert!(csv.starts_with("run,stage,depth,") && csv.contains(",7,'=1+1|<b>,\n"), "{csv}");
    sandbox.expect("stagelog runs --markdown", 0, r"| 7 | =1+1\|\<b\> | - |");

    let page = sandbox.ok("stagelog report > /dev/null; cat report.html");
    for part in ["<h2>Experiments</h2>", "score by depth", "loss by epoch", "=1+1|&lt;b&gt;"] {
        assert!(page.contains(part), "{part}");
    }
    assert!(!page.contains("|<b>"));
}

#[test]
fn metrics_that_cannot_be_read_fail_their_stage_and_false_ones_the_audit() {
    let sandbox = tried_thrice();
    retell(&sandbox, |line| Some(line.replace("\"score\":7", "\"score\":9")));
    sandbox.ok("cp -r .stagelog/objects ../retold/.stagelog");
    sandbox.expect("stagelog verify ../retold --objects", 4, "its outputs do not bear out: score");

    sandbox.write("stagelog.toml", "stage.b = { run = 'echo {broken > m.json', metrics = 'm.json' }");
    sandbox.expect("stagelog run", 2, "it is not valid JSON");
    assert_eq!(sandbox.read("m.json"), "{broken\n");
}

#[test]
fn a_rule_holds_a_stage_back_until_the_metric_and_a_replay_pass() {
    let ship = r#"
        [stage.ship]
        run = "cp model shipped"
        in = "model"
        out = "shipped"
        rules = [{ stage = "train", metric = "score", min = 5 }, { stage = "train", replayed = true }]"#;
    let sandbox = Sandbox::with_pipeline(&format!("{PIPELINE}{ship}"));
    sandbox.write("params.yaml", "depth: 2\n");
    sandbox.expect("stagelog run", 1, "train must have score of at least 5, but it is 2");
    sandbox.ok("stagelog replay train; echo 'depth: 6' > params.yaml");
    sandbox.expect("stagelog run", 1, "run `stagelog replay train`");
    assert!(!sandbox.has("shipped"));
    sandbox.ok("stagelog replay train");
    assert_eq!(sandbox.outcomes("", 0), "train:up-to-date ship:ran");
    sandbox.ok("stagelog verify --objects");

    retell(&sandbox, |line| Some(line.replace("\"min\":5", "\"min\":8")));
    sandbox.expect("stagelog verify ../retold", 4, "starts a stage against its rule");
}

#[test]
fn a_hand_off_can_have_rules_too() {
    let handoff = r#"
        [stage.send]
        kind = "handoff"
        code = ["model"]
        out = "parcel"
        rules = { stage = "train", metric = "loss", max = 0.5 }"#;
    let sandbox = Sandbox::with_pipeline(&format!("{PIPELINE}{handoff}"));
    sandbox.write("params.yaml", "depth: 7\n");
    sandbox.expect("stagelog run", 1, "train must have loss of at most 0.5, but it is 0.7");
    assert!(!sandbox.has("parcel"));
    assert_eq!(sandbox.outcomes("--set depth=3", 0), "train:ran send:ran");
    assert_eq!(sandbox.verdicts("send", 0), "send:identical");
}

#[test]
fn a_rule_is_judged_again_when_only_its_stage_has_changed() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.test = { run = "cat sets/*.yaml | tail -n 1 > score.yaml", in = "sets/*.yaml", metrics = "score.yaml" }
        stage.ship = { run = "touch shipped", out = "shipped", rules = [{ stage = "test", metric = "score", min = 5 }] }"#,
    );
    sandbox.ok("mkdir sets; echo 'score: 6' > sets/a.yaml; stagelog run; echo 'score: 2' > sets/b.yaml");
    sandbox.expect("stagelog run", 1, "test must have score of at least 5, but it is 2");

    sandbox.ok("rm sets/b.yaml; stagelog run; echo 'score: 2' > sets/b.yaml");
    sandbox.edit("stagelog.toml", "metrics =", "frozen = true, metrics =");
    sandbox.expect("stagelog run", 1, "is frozen, and whose last run is not of the present files");
}
