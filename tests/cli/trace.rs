//! `record --trace`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, has_python};

/// The inputs and outputs of the last run.
fn found(sandbox: &Sandbox) -> Value {
    let spec = sandbox.last("stage.started")["spec"].take();
    json!([
        spec["inputs"],
        spec["outputs"].as_array().unwrap().iter().map(|output| &output["path"]).collect::<Vec<_>>()
    ])
}

#[test]
fn a_user_need_declare_nothing() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.ok(
        "python -m venv --without-pip .venv; echo 'N = 4' > $(echo .venv/lib/*/site-packages)/library.py",
    );
    sandbox.ok("mkdir data pkg logs; echo 1 > data/a; echo 2 > data/b; echo 'N = 2' > pkg/util.py; touch unused pkg/unused.py; echo 3 > child.txt");
    sandbox.write(
        "train.py",
        r#"
import glob, os, subprocess, threading, library
from pkg import util
total = library.N * util.N + sum(int(open(name).read()) for name in glob.glob("data/*"))
os.makedirs("run/deep")
thread = threading.Thread(target=lambda: open("run/deep/model", "w").write(str(total)))
thread.start()
thread.join()
open("scratch", "w").write("x")
os.rename("scratch", "final")
subprocess.run("cd logs; cat ../child.txt > child.log; touch gone; rm gone", shell=True, check=True)
"#,
    );
    // Python has compiled the module before, and so does not open its source.
    sandbox.ok(".venv/bin/python -c 'import pkg.util'; stagelog record a --trace --compare content -- .venv/bin/python train.py");
    assert_eq!(
        found(&sandbox),
        json!([["child.txt", "data", "pkg/util.py", "train.py"], ["final", "logs/child.log", "run"]])
    );
    assert_eq!(sandbox.events("--kind stage.started")[0]["body"]["trace"], json!({"compare": "content"}));
    sandbox.expect("stagelog verify --objects; stagelog status", 0, "up-to-date");
    sandbox.ok("rm -r data pkg logs run final child.txt train.py");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
}

#[test]
fn what_is_changed_after_it_was_read_is_recorded_as_it_was() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo a | tee edited moved appended stale; echo b > words");
    sandbox.ok("stagelog record a --trace -- sh -c 'sed -i s/a/aa/ edited; mv moved arrived; echo x >> appended; sort -o stale words'");
    assert_eq!(
        found(&sandbox),
        json!([["appended", "edited", "moved", "words"], ["appended", "arrived", "edited", "stale"]])
    );
    assert_eq!(sandbox.object(&sandbox.last("stage.started")["inputs"][1]), "a\n");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
}

#[test]
fn a_renamed_folder_is_followed_and_a_file_that_was_only_listed_is_not_stored() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir out; echo 1 > out/x; echo hunter2 > passwords; touch flag");
    let script = "ls -l > /dev/null; test -e flag; cat out/x; mv out old; mkdir out; echo 2 > out/x";
    sandbox.expect(&format!("stagelog record a --trace -- sh -ec '{script}'"), 0, "it looked at passwords");
    assert_eq!(found(&sandbox), json!([["flag", "out/x"], ["old", "out"]]));
    sandbox.ok("fails 1 grep -r hunter2 .stagelog");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
}

#[test]
fn a_link_brings_its_target_and_vary_finds_what_a_trace_leaves_out() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir data; echo 1 | tee data/a data/b .cfg; stagelog record link --trace -- ln -s data/a l; stagelog replay link");
    sandbox.ok("stagelog record hidden --trace -- sh -c 'cat .cfg > h'; stagelog record names --trace -- sh -c 'ls data > n'");
    sandbox.expect("stagelog replay hidden --vary", 1, "undeclared-input: the rerun fails without .cfg");
    sandbox.expect("stagelog replay names --vary", 1, "undeclared-input: with the project's data/");
    sandbox.run("stagelog record typo --trace -- pyhton").exits(127);
}

#[test]
fn with_declarations_it_reports_what_they_miss() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo 1 | tee a b ../far; echo KEY=hunter2-hunter2 > .env");
    let ended = sandbox
        .run("stagelog record s --trace --in a --out o -- sh -c '. ./.env; cat a b > o; cat ../far > log'")
        .exits(0);
    ended
        .says("it read b, which it does not declare")
        .says("it wrote log, which it does not declare as output")
        .says("it read .env, which may hold secrets")
        .says("/far outside the project");
    assert_eq!(found(&sandbox), json!([["a", "b"], ["o"]]));
    sandbox.ok("fails 1 grep -r hunter2 .stagelog");
}

#[test]
fn the_command_keeps_its_streams_signals_and_exit_code() {
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox.run("echo hi | stagelog record a --trace -- sh -c 'cat; exit 7'").exits(7).stdout,
        "hi\n"
    );
    let running = sandbox.start(r#"stagelog record a --trace -- sh -c 'trap "echo saved > o; exit 0" USR1; touch ready; while :; do sleep 0.01; done'"#);
    sandbox.await_file("ready");
    running.signal(Signal::USR1);
    running.wait().exits(0).says("it wrote o, ready");
    // A child that outlives the command is traced too.
    let in_background = "stagelog record a --trace -- sh -c '(sleep 0.3; touch late) >/dev/null 2>&1 &'";
    sandbox.expect(in_background, 0, "it wrote late");
}

#[test]
fn an_input_that_someone_else_changes_fails_the_stage() {
    let sandbox = Sandbox::new();
    sandbox.write("in", "1");
    let running = sandbox
        .start("stagelog record a --trace -- sh -c 'cp in o; until test -e ../go; do sleep 0.01; done'");
    sandbox.await_file("o");
    sandbox.ok("echo 22 > in; touch ../go");
    running.wait().exits(125).says("an input changed while the stage ran: in");
}

#[test]
fn where_tracing_is_not_allowed_it_says_so_and_runs_nothing() {
    let sandbox = Sandbox::new();
    // A process can have but one tracer.
    sandbox.expect(
        "stagelog record outer --trace -- stagelog record inner --trace -- touch o",
        125,
        "tracing is not allowed here",
    );
    assert!(!sandbox.has("o"));
}

#[test]
fn a_rerun_that_fails_without_a_word_still_has_its_missing_file_named() {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "touch settings; echo 'cat settings > o 2>/dev/null' > s.sh; stagelog record a --out o -- sh -e s.sh",
    );
    sandbox.expect("stagelog replay", 1, "it seems to need settings, which");
}
