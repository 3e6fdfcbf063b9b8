//! Stages that depend on keys of a file, and values that are tried with `run --set`.

use serde_json::json;

use crate::{forge::retell, sandbox::Sandbox};

const PARAMS: &str =
    "# The knobs.\nprepare:\n  rows: 3\ntrain:\n  lr: 0.1  # small\n  note: plain\nunused: 1\n";
const PIPELINE: &str = r#"
[stage.prepare]
run = "seq {{prepare.rows}} > rows"
params = { "params.yaml" = ["prepare.rows"] }
out = "rows"

[stage.train]
run = "grep lr: params.yaml > model; printf '%s\n' {{train.note}} >> model"
params = ["train"]
in = "rows"
out = "model"
"#;

fn trained() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.write("params.yaml", PARAMS);
    assert_eq!(sandbox.outcomes("", 0), "prepare:ran train:ran");
    sandbox
}

#[test]
fn a_changed_key_reruns_only_its_stages_and_is_named() {
    let sandbox = trained();
    sandbox.edit("params.yaml", "unused: 1", "unused: 2");
    assert_eq!(sandbox.outcomes("", 0), "prepare:up-to-date train:up-to-date");

    sandbox.edit("params.yaml", "0.1", "0.2");
    let status = sandbox.json("stagelog status train --json")["stages"][0].take();
    assert_eq!(status["params"], json!({ "train.lr": 0.2, "train.note": "plain" }));
    assert!(status["reasons"][0].as_str().unwrap().contains("train.lr, from 0.1 to 0.2"), "{status}");
    assert_eq!(sandbox.outcomes("", 0), "prepare:up-to-date train:ran");
    sandbox.expect("stagelog why model", 0, "with train.lr = 0.2");

    let runs = sandbox.events("--stage train --kind stage.finished");
    let [first, second] = [0, 1].map(|position| runs[position]["run"].as_str().unwrap());
    let compared = sandbox.run(&format!("stagelog diff --runs {first} {second} --json")).exits(1).json();
    assert_eq!(compared["stages"][0]["params"], json!({ "train.lr": [0.1, 0.2] }));
    assert_eq!(sandbox.verdicts("", 0), "prepare:identical train:identical");
}

#[test]
fn a_tried_value_reaches_the_command_as_text_and_leaves_the_file_alone() {
    let sandbox = trained();
    let inode = sandbox.inode("params.yaml");
    let tried = r#"--set train.lr=0.5 --set 'train.note=a b; $(touch ran) `touch ran`'"#;
    assert_eq!(sandbox.outcomes(tried, 0), "prepare:up-to-date train:ran");
    assert_eq!(sandbox.read("model"), "  lr: 0.5  # small\na b; $(touch ran) `touch ran`\n");
    assert!(!sandbox.has("ran"));
    assert_eq!((sandbox.read("params.yaml").as_str(), sandbox.inode("params.yaml")), (PARAMS, inode));
    assert_eq!(sandbox.verdicts("train", 0), "train:identical");
    sandbox.expect("stagelog verify --objects", 0, "against the stored files");

    assert_eq!(sandbox.outcomes("", 0), "prepare:up-to-date train:reused");
    sandbox.expect("stagelog run --set train.lt=1", 2, "did you mean `train.lr`?");
    sandbox.expect("stagelog run --set unused=3", 2, "no stage depends on unused");
}

#[test]
fn a_kill_leaves_no_tried_value_behind() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.a = { run = "cp params.yaml seen; mv seen began; sleep 60", params = ["lr"], out = "o" }"#,
    );
    sandbox.write("params.yaml", "lr: 1\n");
    let running = sandbox.start("stagelog run --set lr=2");
    sandbox.await_file("began");
    assert_eq!((sandbox.read("began"), sandbox.read("params.yaml")), ("lr: 2\n".into(), "lr: 1\n".into()));
    sandbox.kill(running);
    assert_eq!(sandbox.read("params.yaml"), "lr: 1\n");
}

#[test]
fn a_value_can_be_tried_on_a_host_with_no_mount_namespaces() {
    let sandbox = trained();
    if sandbox.run("unshare --map-root-user true").code != 0 {
        return;
    }
    sandbox.ok("unshare --map-root-user sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; \
                exec setpriv --bounding-set -all --inh-caps -all stagelog run --set train.lr=0.7'");
    assert_eq!(sandbox.read("model"), "  lr: 0.7  # small\nplain\n");
    assert_eq!(sandbox.read("params.yaml"), PARAMS);
}

#[test]
fn toml_and_json_serve_too_as_windows_saves_them() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.a = { run = "echo {{a.n}} {{b}} > o", params = { "p.toml" = ["a.n"], "q.json" = [] }, out = "o" }"#,
    );
    sandbox.write("p.toml", "\u{feff}[a]\r\nn = 1\r\n");
    sandbox.write("q.json", "\u{feff}{\"b\": [true, 1e-5]}\r\n");
    assert_eq!(sandbox.ok("stagelog run > /dev/null; cat o"), "1 true 1e-05\n");
    assert_eq!(sandbox.ok("stagelog run --set a.n=2 --set q.json:b=x > /dev/null; cat o"), "2 x\n");
    sandbox.write("p.toml", "[a]\nm = 1\n");
    sandbox.expect("stagelog run", 2, "it has no key a.n");
}

#[test]
fn a_secret_is_refused_as_a_value() {
    let sandbox =
        Sandbox::with_pipeline(r#"stage.a = { run = "true", params = ["token"], secrets = "TOKEN" }"#);
    sandbox.write("params.yaml", "token: none\n");
    sandbox.expect("TOKEN=open-sesame-42 stagelog run --set token=open-sesame-42", 2, "TOKEN");
    assert_eq!(sandbox.ok("grep -rl open-sesame-42 .stagelog || true"), "");
}

#[test]
fn a_signed_value_that_its_file_does_not_have_fails_the_audit() {
    let sandbox = trained();
    retell(&sandbox, |line| Some(line.replace("\"value\":0.1", "\"value\":0.3")));
    sandbox.ok("cp -r .stagelog/objects ../retold/.stagelog");
    sandbox.expect("stagelog verify ../retold", 0, "--objects holds them against their files");
    sandbox.expect("stagelog verify ../retold --objects", 4, "it signs the parameter train.lr as 0.3");
}

#[test]
fn a_parameter_file_that_a_pattern_matches_or_that_is_empty_counts_by_its_bytes() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.all = { run = "cat *.yaml > all", in = "*.yaml", params = ["x"], out = "all" }
        stage.none = { run = "cat empty.json > none", params = "empty.json", out = "none" }"#,
    );
    sandbox.ok("echo '{x: 1, y: 1}' > params.yaml; echo {} > empty.json; stagelog run; echo '{x: 1, y: 2}' > params.yaml");
    assert_eq!(sandbox.outcomes("", 0), "all:ran none:up-to-date");
    assert_eq!(sandbox.verdicts("", 0), "none:identical all:identical");
}

#[test]
fn a_value_stays_text_after_options_and_variables_and_in_a_document() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.a = { run = ["bash", "-c", "-e", "--", "echo {{v}} > a"], params = ["v"], out = "a" }
        stage.b = { run = "x=1; echo \"$x{{w}}\" > b; cat >> b <<E\n{{w}}\nend\nE", params = ["w"], out = "b" }"#,
    );
    sandbox.ok("echo '{v: a; touch ran, w: E}' > params.yaml; stagelog run");
    assert_eq!([sandbox.read("a"), sandbox.read("b")], ["a; touch ran\n", "1E\nE\nend\n"]);
}
