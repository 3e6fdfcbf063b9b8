//! A replay that passes says what it did not cover, and says nothing of the sort about a sound stage.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

/// Replays, which must pass. Returns the caveats, each of which must have been a warning too.
#[track_caller]
fn caveats(sandbox: &Sandbox, flags: &str) -> Value {
    let ended = sandbox.run(&format!("stagelog replay --json {flags}")).exits(0);
    let caveats = ended.json()["caveats"].take();
    let warnings: Vec<_> = ended.stderr.lines().filter_map(|line| line.strip_prefix("warning: ")).collect();
    assert_eq!(json!(warnings), caveats);
    caveats
}

const PIPELINE: &str = r#"
stage.fit = { run = "sh fit.sh > model", in = "fit.sh", out = "model" }
stage.pack = { run = "mkdir -p packed __pycache__; cp model packed; touch __pycache__/a a.tmp", in = "model", out = "packed", exclude = "*.tmp" }
"#;

#[test]
fn a_run_of_another_branch_is_not_passed_off_as_one_of_the_working_tree() {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    let commit =
        "git add fit.sh stagelog.toml; git -c user.name=a -c user.email=a@example.org commit -qm change";
    sandbox.ok(&format!("git init -qb main; echo 'echo 1' > fit.sh; {commit}; git checkout -qb other"));
    sandbox.edit("stagelog.toml", "cp model", "cp -p model");
    sandbox.append("stagelog.toml", r#"stage.extra = { run = "touch extra", out = "extra" }"#);
    sandbox.ok(&format!("echo 'echo 2' > fit.sh; {commit}; stagelog run"));
    assert_eq!(caveats(&sandbox, ""), json!([]));
    sandbox.ok("rm -r model packed");
    assert_eq!(caveats(&sandbox, ""), json!([]));

    sandbox.ok("git checkout -q main");
    let other_input = "the working tree has other inputs than the recorded run of fit: fit.sh changed";
    let expected = [
        other_input,
        "the working tree's stagelog.toml gives pack other settings than its recorded run had: run",
        "the working tree's stagelog.toml has no stage extra",
    ];
    assert_eq!(caveats(&sandbox, ""), json!(expected));
    assert_eq!(caveats(&sandbox, "fit"), json!([other_input]));
    sandbox.write("stagelog.toml", "not toml");
    assert!(caveats(&sandbox, "fit")[0].as_str().unwrap().contains("not checked against the pipeline file"));
}

#[test]
fn a_declared_stage_that_never_ran_is_named_also_to_an_auditor() {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox
        .ok("echo 'echo 1' > fit.sh; stagelog run fit; stagelog export ../site; stagelog key show > ../key");
    sandbox.append("stagelog.toml", r#"stage.added = { run = "touch a", out = "a" }"#);
    let never_ran = |name| format!("{name} has never run, so it was not replayed");
    assert_eq!(caveats(&sandbox, ""), json!([never_ran("added"), never_ran("pack")]));
    assert_eq!(caveats(&sandbox, "fit"), json!([]));
    sandbox.ok("rm fit.sh model stagelog.toml");
    assert_eq!(caveats(&sandbox, "--from ../site --trust ../key"), json!([never_ran("pack")]));
}

#[test]
fn an_output_that_was_given_and_a_file_that_was_not_declared_are_named() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo 1 > given; stagelog record same --in given --out given -- touch given");
    sandbox.ok("stagelog record two --out o -- sh -c 'echo 1 > o; mkdir -p logs; date +%N > logs/second'");
    let expected = [
        "given is both an input and an output of same, so the rerun was given it, and did not test that it can be made",
        "two also wrote logs/second, which it does not declare as output, so that was not checked",
    ];
    assert_eq!(caveats(&sandbox, ""), json!(expected));
}

#[test]
fn a_pass_that_rests_on_no_rounding_or_on_nothing_draws_a_warning() {
    let sandbox = Sandbox::new();
    let copy = format!("cp {} o", sandbox.path("../result").display());
    for (flags, recorded, replayed, warning) in [
        ("--compare rtol=1e-9", "torch 2.10", "torch 2.1", Some("a change of what looks like a version")),
        ("--compare rtol=1e-5", "[1234567]", "[1234568]", Some("a change of an integer")),
        (
            "--compare rtol=1e-5",
            "seed 1234567",
            "seed 1234568",
            Some("a change of what looks like an identifier"),
        ),
        ("--volatile '/*'", "[0.91]", "[0.12]", Some("leaves nothing to compare")),
        ("--compare atol=9", "[0.91]", "[0.12]", Some("leaves nothing to compare")),
        ("--compare rtol=1e-5 --volatile /0", "[1, 7, 0.5]", "[2, 7, 0.500001]", None),
    ] {
        sandbox.write("../result", recorded);
        sandbox.ok(&format!("rm -rf .stagelog; stagelog record s --out o {flags} -- {copy}"));
        sandbox.write("../result", replayed);
        for command in ["replay".to_owned(), format!("diff o ../result {flags}")] {
            let ended = sandbox.run(&format!("stagelog {command}")).exits(0);
            // The stage reads its result from outside the record, which draws a warning of its own.
            let said =
                ended.stderr.lines().find(|line| line.starts_with("warning:") && !line.contains("borrowed"));
            match warning {
                Some(warning) => assert!(said.is_some_and(|said| said.contains(warning)), "{ended}"),
                None => assert_eq!(said, None),
            }
        }
    }
    sandbox.ok(
        "rm -r .stagelog; stagelog record s --out d --exclude '*.log' -- sh -c 'mkdir d; date +%N > d/a.log'",
    );
    assert_eq!(
        caveats(&sandbox, ""),
        json!(["d: all that is in it is excluded, which leaves nothing to compare"])
    );
}

#[test]
fn a_file_that_a_pattern_newly_finds_is_another_input_but_an_unset_variable_is_no_other_setting() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.seeded = { run = "echo $SEED > o", out = "o", env = ["SEED"] }
        stage.pack = { kind = "handoff", code = ["*.py"], out = "pack" }
        "#,
    );
    sandbox.ok("touch a.py; SEED=1 stagelog run");
    assert_eq!(caveats(&sandbox, ""), json!([]));
    sandbox.ok("touch b.py");
    let added = "the working tree has other inputs than the recorded run of pack: b.py was added";
    assert_eq!(caveats(&sandbox, ""), json!([added]));
}
