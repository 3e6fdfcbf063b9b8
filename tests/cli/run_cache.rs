//! The run cache: what it gives back, what it never serves, and what an audit holds a reuse to.

use crate::{
    forge::retell,
    sandbox::Sandbox,
    serve::{ANY_PORT, host, operator, serve},
};

/// Each run of the command adds a line to `../ran`.
const PIPELINE: &str = r#"
cache = true
stage.a = { run = "echo >> ../ran; mkdir -p out; cp seed out/copy; echo made", in = "seed", out = "out" }
"#;

fn outcome_with(sandbox: &Sandbox, seed: &str, flags: &str) -> String {
    sandbox.write("seed", seed);
    sandbox.outcomes(flags, 0)
}

/// Returns a project that has run with the seeds A and B.
fn at_b(pipeline: &str) -> Sandbox {
    let sandbox = Sandbox::with_pipeline(pipeline);
    assert_eq!([outcome_with(&sandbox, "A", ""), outcome_with(&sandbox, "B", "")], ["a:ran", "a:ran"]);
    sandbox
}

#[test]
fn going_back_runs_nothing_and_a_replay_runs_all_the_same() {
    let sandbox = at_b(PIPELINE);
    assert_eq!(outcome_with(&sandbox, "A", ""), "a:reused");
    assert_eq!((sandbox.read("out/copy"), sandbox.read("../ran")), ("A".into(), "\n\n".into()));
    assert_eq!(
        sandbox.last("stage.finished")["reused"]["run"],
        sandbox.events("--kind stage.finished")[0]["run"]
    );
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date");
    assert_eq!(sandbox.ok("stagelog verify --objects > /dev/null; stagelog show a --stdout"), "made\n");

    assert_eq!(outcome_with(&sandbox, "B", "--force"), "a:ran");
    // The store's copy is no link to the output, so that an edit spoils neither.
    assert_eq!(outcome_with(&sandbox, "A", ""), "a:reused");
    sandbox.write("out/copy", "edited");
    assert_eq!(sandbox.outcomes("", 0), "a:reused");
    assert_eq!(sandbox.read("out/copy"), "A");

    sandbox.write(
        "stagelog.toml",
        "cache = true\nstage.a = { run = 'od -N8 /dev/urandom > o', in = 'seed', out = 'o' }",
    );
    assert_eq!(["A", "B", "A"].map(|seed| outcome_with(&sandbox, seed, "")), ["a:ran", "a:ran", "a:reused"]);
    assert_eq!(sandbox.verdicts("", 1), "a:diverged");
}

#[test]
fn some_stages_always_run() {
    for (old, new) in [
        ("cache = true", ""),
        ("in =", "cache = false, in ="),
        ("in =", "persist = true, in ="),
        ("in =", "compare = 'observed', in ="),
        (", out = \"out\"", ""),
    ] {
        assert_eq!(outcome_with(&at_b(&PIPELINE.replace(old, new)), "A", ""), "a:ran", "{new}");
    }
}

#[test]
fn a_damaged_copy_or_another_tracked_program_is_a_miss() {
    let sandbox = at_b(PIPELINE.replace("cp seed", "cat seed seed >").as_str());
    sandbox.ok("for f in $(grep -rlx AA .stagelog/objects); do chmod u+w $f; printf XX > $f; done");
    assert_eq!(outcome_with(&sandbox, "A", ""), "a:ran");
    assert_eq!(sandbox.read("out/copy"), "AA");

    sandbox.write(
        "stagelog.toml",
        "cache = true\nstage.a = { run = ['tool'], in = 'seed', out = 'o', track_environment = true }",
    );
    let with_tool = |version: u32, seed: &str| {
        sandbox.write("../bin/tool", format!("#!/bin/sh\necho {version} > o\n"));
        sandbox.write("seed", seed);
        sandbox
            .run("chmod +x ../bin/tool; PATH=$(realpath ../bin):$PATH stagelog run --json")
            .exits(0)
            .stages("outcome")
    };
    assert_eq!([with_tool(1, "A"), with_tool(1, "B"), with_tool(2, "A")], ["a:ran"; 3]);
    assert_eq!(with_tool(1, "B"), "a:reused");
}

#[test]
fn a_server_shares_the_runs_of_keys_that_still_count() {
    let host = host();
    let (_server, url) = serve(&host, ANY_PORT);
    let [first, second] = ["first", "second"].map(|name| operator(&host, name));
    let flags = format!("--ledger {url}");
    for operator in [&first, &second] {
        operator.write("stagelog.toml", PIPELINE);
    }
    assert_eq!(["A", "B"].map(|seed| outcome_with(&first, seed, &flags)), ["a:ran"; 2]);
    assert_eq!(outcome_with(&second, "A", &flags), "a:reused");
    assert!(second.read("out/copy") == "A" && !second.has("../ran"));

    let signer = host.events("--kind stage.finished")[0]["keyid"].take();
    host.ok(&format!("stagelog key revoke {} {flags}", signer.as_str().unwrap()));
    assert_eq!(outcome_with(&second, "B", &flags), "a:ran");
    host.ok("stagelog verify --objects");
}

#[test]
fn a_reuse_that_is_none_fails_the_audit() {
    let sandbox = at_b(PIPELINE);
    assert_eq!(outcome_with(&sandbox, "A", ""), "a:reused");
    let finished = sandbox.events("--kind stage.finished");
    let of_both = |pointer| [0, 1].map(|run| finished[run].pointer(pointer).unwrap().as_str().unwrap());
    let [run_a, run_b] = of_both("/run");
    let [output_a, output_b] = of_both("/body/outputs/0/digest");
    let unknown = "7".repeat(run_a.len());
    for (old, new, refusal) in [
        (run_a, run_b, "which had another spec, image or input"),
        (run_a, unknown.as_str(), "in which that stage has not succeeded"),
        (output_a, output_b, "which had another output"),
    ] {
        retell(&sandbox, |line| {
            Some(if line.contains("\"reused\"") { line.replace(old, new) } else { line })
        });
        sandbox.expect("stagelog verify ../retold", 4, refusal);
    }
}

#[test]
fn a_reuse_of_a_run_that_has_diverged_says_so() {
    let sandbox = Sandbox::with_pipeline("stage.s = { run = 'date +%N > o', out = 'o', cache = true }");
    sandbox.expect(
        "stagelog run; fails 1 stagelog replay; rm o; stagelog run",
        0,
        "is reused, although its replay",
    );
}
