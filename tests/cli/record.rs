//! Wrapping a command.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

fn inputs(sandbox: &Sandbox) -> Value {
    sandbox.last("stage.started")["spec"]["inputs"].take()
}

#[test]
fn files_that_the_command_names_are_inputs_unless_they_are_outputs() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo 'cat data/a ${1#--with=} > $2' > join.sh; mkdir data; echo a > data/a; echo b > b; touch c unused");
    sandbox.ok("stagelog record join --in data --out c -- sh join.sh --with=b c");
    assert_eq!(inputs(&sandbox), json!(["data", "b", "join.sh"]));
    sandbox.ok("cd data; stagelog record up --out A -- sh -c 'tr a A < a > A'");
    assert_eq!(inputs(&sandbox), json!(["data/a"]));
    sandbox.ok("stagelog record beside --out data/n -- sh -c 'ls data | grep -c a > data/n'");
    assert_eq!(inputs(&sandbox), json!(["data"]));
    sandbox.ok("stagelog replay");
}

#[test]
fn streams_and_exit_codes_pass_through_and_are_kept() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init");
    let ended = sandbox.run("echo in | stagelog record a -- sh -c 'cat; echo err >&2; exit 7'").exits(7);
    assert_eq!((ended.stdout.as_str(), ended.stderr.as_str()), ("in\n", "err\n"));
    assert_eq!(sandbox.last("stage.failed")["exit_code"], 7);
    assert_eq!(sandbox.ok("stagelog show a --stdout; stagelog show a --stderr"), "in\nerr\n");

    sandbox.run("stagelog record a -- sh -c 'kill -SEGV $$'").exits(139);
    sandbox.expect("stagelog record a -- no-such-program", 127, "cannot run no-such-program");
    sandbox.expect("stagelog record a --in absent -- true", 125, "the input absent does not exist");
    sandbox.expect("stagelog record a --ot x -- true", 125, "unexpected argument");
    assert_eq!(sandbox.events("--kind stage.failed").len(), 4);
}

#[test]
fn time_memory_and_environment_are_evidence() {
    let sandbox = Sandbox::new();
    if !sandbox.finds("git") {
        return;
    }
    sandbox.ok("git init -q; git -c user.name=a -c user.email=a@example.org commit -qm a --allow-empty");
    sandbox.ok("TZ=UTC SLURM_JOB_ID=42 stagelog record a -- dd if=/dev/zero of=/dev/null bs=200M count=1");
    let environment = &sandbox.last("stage.started")["environment"];
    assert_eq!(environment["git_commit"], sandbox.ok("git rev-parse HEAD").trim());
    assert_eq!(environment["slurm"]["job_id"], "42");
    assert_eq!(environment["variables"]["TZ"], "UTC");
    assert_eq!(environment["executables"][0]["digest"], sandbox.ok("sha256sum $(command -v dd)")[..64]);
    assert_eq!(environment["os"]["kernel"], sandbox.ok("uname -sr").trim());
    assert_ne!(environment["cpu"]["features"], json!([]));
    assert!(sandbox.last("stage.finished")["evidence"]["peak_memory_bytes"].as_u64() >= Some(200 << 20));
}

#[test]
fn an_old_output_that_was_not_written_fails_the_stage() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo old > model; mkdir results; echo old > results/a");
    sandbox.expect("stagelog record a --out model -- true", 125, "did not write model");
    sandbox.expect("stagelog record a --out results -- true", 125, "did not write results");
    sandbox.expect("stagelog record a --out never -- true", 125, "did not write never");
    assert_eq!(sandbox.ok("cat model results/a"), "old\nold\n");
    sandbox.ok("stagelog record a --out model -- sh -c 'echo old > model'");
    sandbox.expect(
        "stagelog record a --out results -- touch results/b",
        0,
        "what stood in results is now in",
    );
    assert_eq!(sandbox.ok("ls results; cat .stagelog/aside/results.*/a"), "b\nold\n");
}

#[test]
fn a_stage_that_changes_its_input_fails() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir src; echo a > src/a");
    let record = "--in src --out o -- sh -c 'mkdir -p src/cache; date +%N > src/cache/a; touch o'";
    sandbox.expect(
        "stagelog record a --in src/a -- sh -c 'echo b > src/a'",
        125,
        "while the stage ran: src/a changed",
    );
    sandbox.expect(&format!("stagelog record a {record}"), 125, "src/cache/a was added");
    sandbox.ok(&format!("stagelog record a --exclude cache {record}"));
    assert_eq!(sandbox.last("stage.started")["spec"]["exclude"], json!(["cache"]));
    // Nor is there any time limit that was not asked for.
    assert_eq!(sandbox.last("stage.started")["spec"]["timeout_ms"], json!(null));
}

#[test]
fn secrets_never_reach_the_ledger() {
    let sandbox = Sandbox::new();
    let with = "export COLOUR=innocent-4711 TOKEN=declared-0815 SEED=3;";
    let record = "stagelog record a --secret TOKEN --env SEED --out o -- sh -c 'echo $TOKEN; echo $SEED ${#TOKEN} > o'";
    assert_eq!(sandbox.ok(&format!("{with} {record}")), "declared-0815\n");
    assert_eq!(sandbox.ok("stagelog show a --stdout"), "[secret TOKEN]\n");
    assert_eq!(sandbox.last("stage.started")["spec"]["variables"], json!({"SEED": "3"}));
    sandbox.expect("stagelog replay", 3, "the secret TOKEN is not set");
    sandbox.ok("TOKEN=declared-0815 SEED=4 stagelog replay");

    for leak in ["--out leak -- sh -c 'echo $TOKEN > leak'", "-- echo $TOKEN"] {
        sandbox.expect(
            &format!("{with} stagelog record b --secret TOKEN {leak}"),
            125,
            "holds the secret TOKEN",
        );
    }
    sandbox.expect("stagelog record c --in $HOME -- true", 125, "is your signing key");
    let digest = "$(printf declared-0815 | sha256sum | cut -c-64)";
    sandbox
        .run(&format!("grep -r -e innocent-4711 -e declared-0815 -e 'PRIVATE KEY' -e {digest} .stagelog"))
        .exits(1);
}

#[test]
fn a_timeout_is_recorded_and_ends_the_children_too() {
    let sandbox = Sandbox::new();
    sandbox.expect(
        "stagelog record a --timeout 1s -- sh -c 'flock busy sleep 600 & wait'",
        124,
        "timeout of 1.0 s",
    );
    assert_eq!(sandbox.last("stage.started")["spec"]["timeout_ms"], 1000);
    assert_eq!(sandbox.last("stage.failed")["cause"], "timed-out");
    sandbox.ok("flock --wait 60 busy true");
}

#[test]
fn a_signal_reaches_the_command_and_the_history() {
    let sandbox = Sandbox::new();
    let record = "stagelog record a -- sh -c 'trap \"touch heard; exit 9\" TERM; touch began; while :; do sleep 1; done'";
    let running = sandbox.start(record);
    sandbox.await_file("began");
    assert_eq!(sandbox.run("stagelog status --json").stages("state"), "a:running");
    running.signal(Signal::TERM);
    running.wait().exits(9);
    assert!(sandbox.has("heard"));
    assert_eq!(sandbox.last("stage.failed")["cause"], "interrupted");
}

#[test]
fn links_are_recorded_as_text_and_restored_as_links() {
    let sandbox = Sandbox::new();
    let make = "mkdir -p t/empty; cd t; echo x > f; chmod +x f; touch $(printf 'a\\\\377'); \
                ln -s f inner; ln -s ../../home outer; ln -s none dangling; ln -s loop loop";
    let listing = "find t -printf '%p %y %m %l\\n' | sort";
    let before = sandbox.ok(&format!("stagelog record make --out t -- sh -c \"{make}\"; {listing}"));
    assert_eq!(sandbox.ok(&format!("rm -r t; stagelog restore >&2; {listing}")), before);

    sandbox.ok("echo 1 > v1; ln -s v1 current; stagelog record read --out o -- cp current o");
    assert_eq!(sandbox.last("stage.started")["inputs"][0]["link"], "v1");
    sandbox.ok("stagelog replay; echo 2 > v1; ln -sfn other t/inner");
    sandbox.expect("stagelog status", 0, "input current changed").says("t/inner links elsewhere");
}

#[test]
fn restore_keeps_what_stood_in_the_way() {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "stagelog record a --out o -- sh -c 'echo 1 > o'; stagelog record a --out o -- sh -c 'echo 2 > o'",
    );
    sandbox.ok("echo mine > o; stagelog restore a");
    assert_eq!(sandbox.ok("cat o .stagelog/aside/o.*"), "2\nmine\n");
    sandbox.ok(&format!("stagelog restore o --run {}", sandbox.events("")[1]["run"]));
    assert_eq!(sandbox.read("o"), "1\n");
    sandbox.ok("echo edited >> o; stagelog verify --objects");

    sandbox.ok("stagelog record big --no-store --out big -- sh -c 'echo 3 > big'; rm big");
    sandbox.expect("stagelog restore big", 3, "recorded without a copy");
}

#[test]
fn a_swapped_removed_or_added_shard_is_named_by_its_path() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir d; for n in 1 2 3; do echo $n > d/$n; done; stagelog record a --in d -- true");
    sandbox.ok("mv d/1 x; mv d/2 d/1; mv x d/2; rm d/3; echo 4 > d/4");
    let reasons = sandbox.json("stagelog status --json")["stages"][0]["reasons"].take();
    assert_eq!(
        reasons,
        json!(["input d/1 changed", "input d/2 changed", "input d/3 was removed", "input d/4 was added"])
    );
}

#[test]
fn a_large_file_is_stored_whole_in_one_pass_or_two() {
    let sandbox = Sandbox::new();
    // The store has no object of the first one's length, and then it has.
    for name in ["a", "b"] {
        let sum = sandbox.ok(&format!("head -c 35000001 /dev/urandom > {name}; sha256sum {name}"));
        sandbox.ok(&format!("stagelog record {name} --in {name} -- true"));
        assert_eq!(sandbox.last("stage.started")["inputs"][0]["digest"], sum[..64]);
        sandbox.ok(&format!("cmp {name} .stagelog/objects/{}/{}", &sum[..2], &sum[2..64]));
    }
}

#[test]
fn slips_of_the_shell_are_named() {
    let sandbox = Sandbox::new();
    sandbox.expect("stagelog record a --out a -- echo 1 > a", 0, "which a replay will not do");
    sandbox.expect("stagelog record a --ledger 127.0.0.1:1 -- true", 125, "put https://");
}

#[test]
fn every_change_in_an_input_folder_that_had_long_been_still_is_caught() {
    let sandbox = Sandbox::new();
    for change in [
        "echo 2 > d/e/f",
        "mv d/e/f d/e/g",
        "touch d/new",
        "chmod +x d/e/f",
        "rm -r d/e",
        "ln -sf g d/e/link",
    ] {
        sandbox.ok("rm -rf d; mkdir -p d/e; echo 1 > d/e/f; ln -s f d/e/link; sleep 0.05");
        sandbox.write("change", change);
        sandbox.expect("stagelog record a --in d -- sh change", 125, "an input changed while the stage ran");
    }
    sandbox.ok("echo touch d/e/f > change; sleep 0.05; stagelog record a --in d -- sh change");
}
