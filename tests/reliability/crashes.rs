//! The commands that must survive a kill, a failure and a power cut at each of their file system calls.

use ledger_schema::Digest;
use rustix::process::Signal;

use crate::{
    intercept::{self, Call, Fate},
    sandbox::{JOURNAL, Sandbox, has_python},
    scenario::{APPEND, Scenario},
};

fn with_ledger(script: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let long = "x".repeat(61_000);
    sandbox.write(
        "events",
        format!("{{\"kind\":\"x.long\",\"body\":\"{long}\"}}\n{{\"kind\":\"x.last\",\"body\":1}}"),
    );
    sandbox.ok(&format!("stagelog record first --out in -- sh -c 'echo 1 > in'; {script}"));
    sandbox
}

#[test]
fn an_append() {
    Scenario::new("append", with_ledger(""), "stagelog append events", "x.last").survives();
}

const RECORD: &str =
    "stagelog record second --in in --out out -- sh -c 'mkdir out; cp in out/a; echo 2 | tee out/b'";
const RECORDED: &str = r#""path":"out","size""#;

#[test]
fn a_stage_that_stores_objects() {
    Scenario::new("record", with_ledger(""), RECORD, RECORDED).survives();
}

/// Returns the host of a ledger, and a client that has the same key and project but no ledger of its own.
fn host_and_client() -> (Sandbox, Sandbox) {
    let host = with_ledger("");
    let client = host.copy();
    client.ok("rm -r .stagelog");
    (host, client)
}

#[test]
fn a_stage_on_the_client_of_a_server() {
    let (host, client) = host_and_client();
    let scenario = Scenario::new("record through a server", client, RECORD, RECORDED);
    Scenario { host: Some(host), ..scenario }.survives();
}

#[test]
fn a_client_that_cannot_look_at_an_object_sends_no_event_without_it() {
    let (host, client) = host_and_client();
    let scenario = Scenario::new("record through a server", client, RECORD, RECORDED);
    let name_in_store = &Digest::of("2\n").to_string()[2..];
    Scenario { host: Some(host), ..scenario }.survives_failed_looks_at(name_in_store);
}

#[test]
fn a_mirror_that_drops_a_segment() {
    let (host, client) = host_and_client();
    // A full segment has 64 MiB, which is too much for each trial. So the mirror's journal is cut in two by hand.
    let prepare = "stagelog checkpoint
        mirror=$(echo ../home/.local/state/stagelog/*)
        first=$mirror/journal/0000000000000000.jsonl
        tail -n +3 $first > $mirror/journal/0000000000000002.jsonl
        sed -i '3,$d' $first
        rm -r $mirror/index $mirror/seal
        stagelog checkpoint";
    let command = "env STAGELOG_MIRROR=recent stagelog append ../last";
    client.write("../last", r#"{"kind":"x.dropped","body":1}"#);
    let next = "STAGELOG_MIRROR=recent stagelog append ../next
        journal=$(echo ../home/.local/state/stagelog/*/journal)
        test -e $journal/0000000000000000.jsonl.dropped
        fails 1 test -e $journal/0000000000000000.jsonl
        stagelog why in";
    let scenario = Scenario::new("a recent mirror", client, command, "x.dropped");
    Scenario { host: Some(host), prepare, next, ..scenario }.survives();
}

/// A loop that keeps a state at every second step, and writes a log as it goes.
const LOOP: &str = r#"
import random, stagelog
random.seed(0)
walk = {"place": 0.0}
with open("log", "w") as log:
    for step in stagelog.steps(4, state={"walk": walk}, keep_every=2):
        walk["place"] += random.random()
        log.write(f"{step} {walk['place']}\n")
"#;

#[test]
fn a_stage_that_keeps_states() {
    if !has_python() {
        return;
    }
    let before = with_ledger("");
    before.write("loop.py", LOOP);
    let command = "stagelog record walk --steps --in loop.py --out log -- python loop.py";
    before.ok("PYTHONPATH=$TESTS/../python python -B loop.py; mv log clean");
    // The next run must end as a clean one does. It resumes from a state if one was signed, and a spot check must then
    // pass each span. Otherwise it may start from the unfinished log, and only a whole replay can judge it.
    let next = "stagelog verify --objects
        signed=$(stagelog log --kind steps.recorded)
        stagelog record walk --steps --in loop.py --out log -- python loop.py 2> ../notices
        cmp log clean
        if [ -n \"$signed\" ] || fails 1 grep -q 'no replay can check' ../notices
        then stagelog replay walk --steps 0..4
        else stagelog replay walk
        fi";
    // Each trial starts Python several times, so all calls would take an hour.
    Scenario {
        next,
        most_struck_calls: 400,
        ..Scenario::new("record --steps", before, command, "steps.recorded")
    }
    .survives();
}

#[test]
fn a_recovery() {
    let script = format!(
        "cp .stagelog/checkpoint old; stagelog append events; mv old .stagelog/checkpoint; rm .stagelog/seal
        printf '{{\"event\":{{\"bo' >> {JOURNAL}"
    );
    Scenario { prepare: "", ..Scenario::new("recovery", with_ledger(&script), APPEND, "x.last") }.survives();
}

#[test]
fn an_install() {
    let stages = r#"
        stage.engine = { kind = "engine", model = "models/dense.onnx", backend = "onnxruntime", out = "candidate" }
        stage.install = { kind = "install", candidate = "candidate", repository = "served", name = "m", version = 1 }
    "#;
    let Some(before) = Sandbox::with_models(stages) else { return };
    before.ok("stagelog run; cp -a served/m/1 whole; sed -i 's/version = 1/version = 2/' stagelog.toml");
    before.ok("find models -type f ! -name dense.onnx -delete");
    let next = "for version in served/m/[0-9]; do diff -r whole $version; done; test -s served/m/config.pbtxt
        stagelog run install; diff -r whole served/m/2";
    Scenario { next, ..Scenario::new("install", before, "stagelog run install", r#""version":2}"#) }
        .survives();
}

#[test]
fn founding_a_ledger() {
    let next = "stagelog init; stagelog append ../next";
    Scenario {
        prepare: "",
        next,
        ..Scenario::new("init", Sandbox::new(), "stagelog init", "ledger.created")
    }
    .survives();
}

#[test]
fn a_repair() {
    let prepare = "stagelog checkpoint; truncate -s 900 .stagelog/journal/*";
    let scenario = Scenario::new("repair", with_ledger(""), "stagelog repair", "stage.finished");
    Scenario { prepare, next: "stagelog repair", ..scenario }.survives();
}

#[test]
fn a_rotation_of_the_only_key() {
    // Whichever key counts by then.
    let next = "stagelog append ../next || stagelog append ../next --key ../new.pem";
    Scenario {
        next,
        ..Scenario::new("rotation", with_ledger(""), "stagelog key rotate ../new.pem", "key.rotated")
    }
    .survives();
}

#[test]
fn a_collection() {
    let before = with_ledger("stagelog record first --out in -- sh -c 'echo 2 > in'");
    Scenario::new("gc", before, "stagelog gc --keep-runs 1 --keep-within 0", "objects.collected").survives();
}

/// Two tensors that differ in one number, so that the second is packed against the first.
const TWO_TENSORS: &str = r"printf '\223NUMPY' > t.npy; seq 60000 >> t.npy
    stagelog record t --in t.npy -- true; sed -i 's/^59999$/11111/' t.npy; stagelog record t --in t.npy -- true";

#[test]
fn a_packing() {
    let scenario = Scenario::new("pack", with_ledger(TWO_TENSORS), "stagelog pack", "stage.finished");
    Scenario { next: "stagelog verify --objects; stagelog pack", ..scenario }.survives();
}

#[test]
fn a_collection_that_frees_a_piece_from_its_base() {
    let before = with_ledger(&format!("{TWO_TENSORS}; stagelog pack"));
    let command = "stagelog gc --keep-runs 1 --keep-within 0";
    let scenario = Scenario {
        next: command,
        ..Scenario::new("gc of packed objects", before, command, "objects.collected")
    };
    scenario.survives_failed_looks_at("packed");
    scenario.survives();
}

#[test]
fn an_audit_that_keeps_its_state() {
    let command = "stagelog verify . --since kept --keep kept";
    let before = with_ledger(&format!("{command}; stagelog append events"));
    let scenario = Scenario { next: command, ..Scenario::new("verify --keep", before, command, "x.last") };
    scenario.survives_failed_looks_at("kept");
    scenario.survives();
}

#[test]
fn a_why_that_indexes_the_lineage() {
    let before = with_ledger("stagelog record second --in in --out out -- sh -c 'mkdir out; cp in out'");
    let next = "stagelog why out | grep first";
    Scenario { next, ..Scenario::new("why", before, "stagelog why out", "stage.finished") }.survives();
}

#[test]
fn on_a_file_system_with_no_locks_nothing_is_appended() {
    let sandbox = with_ledger("");
    let before = sandbox.read(JOURNAL);
    for (command, code) in
        [(APPEND, 3), ("stagelog record a -- touch ran", 125), ("stagelog repair", 3), ("stagelog gc", 3)]
    {
        sandbox.write("../next", r#"{"kind":"x.next","body":1}"#);
        let refuse = |call: &Call| {
            if matches!(call.name, "flock" | "fcntl") { Fate::Fail(libc::ENOLCK) } else { Fate::Proceed }
        };
        intercept::run(&sandbox, command, refuse).exits(code).says("No locks available");
    }
    assert!(sandbox.read(JOURNAL) == before && !sandbox.has("ran"));
}

#[test]
fn ctrl_c_and_slurms_sigterm_end_the_child_and_are_recorded() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.a = { run = "echo $$ > new; mv new pid; exec sleep 600", out = "o" }"#,
    );
    let is_recorded = |signal: &str| {
        let failed = sandbox.last("stage.failed");
        assert!(
            failed["cause"] == "interrupted" && failed["message"].as_str().unwrap().contains(signal),
            "{failed}"
        );
        sandbox.expect(
            "test -s pid; fails 1 test -e /proc/$(cat pid); rm pid; stagelog status",
            0,
            "interrupted",
        );
    };
    let running = sandbox.start("stagelog run");
    sandbox.await_file("pid");
    running.signal(Signal::TERM);
    assert_ne!(running.wait().code, 0);
    is_recorded("SIGTERM");

    // `script` gives it a terminal, in which the key is typed.
    sandbox.run(r"(until test -e pid; do sleep 0.01; done; printf '\003') | script -qec 'exec stagelog run' /dev/null").exits(130);
    is_recorded("SIGINT");
}
