//! What a CI job reads: JUnit XML and Markdown.

use crate::sandbox::{Sandbox, has_python};

const STAGES: &str = r#"
    stage.a = { run = "cp seed a", in = "seed", out = "a" }
    stage.b = { run = "cp a b", in = "a", out = "b" }
    stage.c = { run = "echo c > c", out = "c" }
"#;

fn ran() -> Option<Sandbox> {
    if !has_python() {
        return None;
    }
    let sandbox = Sandbox::with_pipeline(STAGES);
    sandbox.ok("echo 1 > seed; stagelog run; stagelog snapshot write; stagelog key show > key");
    Some(sandbox)
}

/// The cases of a command that must end with `code`.
#[track_caller]
fn cases(sandbox: &Sandbox, command: &str, code: i32) -> String {
    sandbox
        .run(&format!(
            "rm -f ci/summary.md; CUDA_VISIBLE_DEVICES= stagelog {command} --junit ci/junit.xml --summary ci/summary.md"
        ))
        .exits(code);
    let cases = sandbox.ok("python $ORACLES/junit.py ci/junit.xml");
    let heading = sandbox.read("ci/summary.md").lines().next().unwrap().to_owned();
    assert_eq!(
        [cases.lines().any(|case| case.starts_with("failed")), heading.ends_with("failed")],
        [code != 0; 2],
        "{cases}"
    );
    cases
}

#[test]
fn each_check_reports_a_failure_exactly_when_it_fails_and_needs_no_key() {
    let Some(sandbox) = ran() else { return };
    sandbox.ok(
        "rm -r ~/.config; printf 'name,ms\\nx,10\\n' > first.csv; printf 'name,ms\\nx,20\\n' > second.csv",
    );
    assert!(cases(&sandbox, "verify --trust key", 0).contains("skipped the stored objects"));
    assert_eq!(cases(&sandbox, "replay --allow-commands", 0), "passed a\npassed b\npassed c\n");
    assert_eq!(cases(&sandbox, "replay c", 3), "failed c\n");
    assert_eq!(cases(&sandbox, "replay mistyped", 2), "failed replay\n");
    assert!(cases(&sandbox, "snapshot check", 0).contains("passed stages.json"));
    let bench = "bench compare --key-field name --value-field ms --first first.csv --second";
    cases(&sandbox, &format!("{bench} first.csv"), 0);
    cases(&sandbox, &format!("{bench} second.csv"), 1);
    assert!(sandbox.read("ci/summary.md").contains("20"));

    sandbox.edit("snapshots/stages.json", "echo c", "echo d");
    assert!(cases(&sandbox, "snapshot check", 1).contains("failed stages.json"));
    sandbox.edit(crate::sandbox::JOURNAL, "echo c", "echo d");
    assert!(cases(&sandbox, "verify", 4).starts_with("failed event "));
    assert!(!sandbox.has("../home/.config"));
}

#[test]
fn markup_in_a_difference_stays_text() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.write("say", r#"printf '<img src=x> ]]> | [a](b) \033[31m &%s\n' $$ > out"#);
    sandbox.ok("stagelog record a --out out -- sh say");
    assert_eq!(cases(&sandbox, "replay", 1), "failed a\n");
    let summary = sandbox.read("ci/summary.md");
    assert!(summary.contains(r"\<img src=x\> \]\]\> \| \[a\](b)") && !summary.contains('\x1b'), "{summary}");
}

#[test]
fn a_replay_can_be_limited_to_what_changed_since_a_snapshot() {
    let Some(sandbox) = ran() else { return };
    sandbox.expect("stagelog replay --changed-since snapshots", 3, "--allow-empty");
    assert_eq!(cases(&sandbox, "replay --changed-since snapshots --allow-empty", 0), "skipped 3 stages\n");
    sandbox.ok(
        "echo 1 > other; stagelog record d --out d -- sh -c 'test -s other > d'; stagelog snapshot write",
    );
    sandbox.ok(
        "echo 2 > other; stagelog record d --out d -- sh -c 'test -s other > d'; stagelog snapshot check",
    );
    assert_eq!(cases(&sandbox, "replay --changed-since snapshots", 0), "passed d\nskipped 3 stages\n");
    sandbox.ok("stagelog retire d; echo 2 > seed; stagelog run");
    assert_eq!(
        cases(&sandbox, "replay --changed-since snapshots", 0),
        "passed a\npassed b\nskipped 1 stage\n"
    );
}

#[test]
fn a_runner_with_no_gpu_can_accept_gpu_stages_as_not_replayed() {
    let stages = r#"
        stage.cpu = { run = "touch a", out = "a" }
        stage.gpu = { run = "touch b", out = "b", gpus = 1 }
    "#;
    if !has_python() {
        return;
    }
    let sandbox = Sandbox::with_pipeline(stages);
    sandbox.ok(&format!("{} stagelog run", crate::preflight::on_two_cards(&sandbox)));
    assert_eq!(cases(&sandbox, "replay", 3), "passed cpu\nfailed gpu\n");
    assert_eq!(cases(&sandbox, "replay --accept-no-gpu", 0), "passed cpu\nskipped gpu\n");
    assert_eq!(sandbox.last("stage.replayed")["verdict"], "not-replayable");
    cases(&sandbox, "replay gpu --accept-no-gpu", 3);
}

#[test]
fn the_github_workflow_needs_nothing_that_a_fork_is_denied() {
    let workflow = include_str!("../../examples/ci/github.yml");
    assert!(workflow.contains("on: [push, pull_request]"));
    for context in ["secrets.", "vars."] {
        assert!(!workflow.contains(context), "{context}");
    }
}
