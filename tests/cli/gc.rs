//! `gc`.

use ledger_schema::Digest;
use serde_json::json;

use crate::sandbox::Sandbox;

const ALL: &str = "stagelog gc --keep-runs 1 --keep-within 0";

/// Four runs of one stage, each on other data.
fn history() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(r#"stage.a = { run = "rev in/f > out", in = "in", out = "out" }"#);
    sandbox.ok("mkdir in; echo same > in/g; for n in 1 2 3 4; do echo v$n > in/f; stagelog run; done");
    sandbox
}

#[test]
fn what_an_operator_sees() {
    let sandbox = history();
    for flags in [
        "",
        "--keep-within 0 --dry-run",
        "--keep-within 30",
        "--keep-runs 0",
        "--keep-runs 1 --keep-within 0",
    ] {
        sandbox.show(format!("stagelog gc {flags}").trim());
    }
    sandbox.show("stagelog log --kind objects.collected");
    sandbox.show("stagelog verify --objects | grep object");
    sandbox.assert_transcript("gc");
}

#[test]
fn a_dry_run_lists_what_the_real_one_drops_and_logs() {
    let sandbox = history();
    let stored = sandbox.ok("find .stagelog/objects .stagelog/journal -type f | sort | xargs sha256sum");
    let planned = sandbox.json(&format!("{ALL} --dry-run --json"))["dropped"].take();
    assert_eq!(
        sandbox.ok("find .stagelog/objects .stagelog/journal -type f | sort | xargs sha256sum"),
        stored
    );
    assert_eq!(sandbox.json(&format!("{ALL} --json"))["dropped"], planned);
    let digests: Vec<_> = planned.as_array().unwrap().iter().map(|object| &object["digest"]).collect();
    assert_eq!((digests.len(), json!(digests)), (6, sandbox.last("objects.collected")["objects"].take()));
    assert_eq!(sandbox.json(&format!("{ALL} --json"))["dropped"], json!([]));
}

#[test]
fn a_replay_says_why_an_object_is_gone_and_a_loss_is_still_a_loss() {
    let sandbox = history();
    let first = sandbox.events("--kind stage.finished")[0]["run"].as_str().unwrap().to_owned();
    sandbox.ok(&format!("{ALL}; stagelog verify --objects; stagelog replay"));
    sandbox.expect(&format!("stagelog replay --run {first}"), 3, "was dropped by `gc` on 20");
    sandbox.expect(&format!("stagelog restore --run {first}"), 3, "was dropped by `gc` on 20");

    let old_output = Digest::of("1v\n");
    sandbox.expect(&format!("stagelog diff {old_output:.12} out"), 2, "was dropped by `gc` on 20");
    assert_eq!(sandbox.run("stagelog export ../site --objects all").exits(0).stderr, "");

    // It comes back, and then goes with no word from `gc`.
    let digest = sandbox.ok("echo v1 > in/f; stagelog run >&2; sha256sum out");
    sandbox.ok(&format!("rm -f .stagelog/objects/{}/{}", &digest[..2], &digest[2..64]));
    sandbox.expect(
        "stagelog verify --objects",
        3,
        "is not in the store; it is needed by a (recorded at out)",
    );
    sandbox.ok("echo v5 > in/f; stagelog run");
    sandbox.expect(
        "stagelog export ../all --objects all",
        0,
        "warning: the store lacks 1 object that no `gc`",
    );
}

#[test]
fn the_logs_own_objects_stay_and_a_retired_stages_go() {
    let sandbox = Sandbox::new();
    sandbox.write("events", json!({"kind": "x.long", "body": "x".repeat(70_000)}).to_string());
    sandbox.ok("stagelog record a --out d -- sh -c 'mkdir d; seq 2000 | split -l 1 -a 4 - d/'; stagelog append events");
    assert_eq!(sandbox.json(&format!("{ALL} --json"))["kept"], 2002);
    assert_eq!(sandbox.json(&format!("stagelog retire a >&2; {ALL} --json"))["kept"], 2);
    sandbox.expect("stagelog verify --objects", 0, "2000 objects that `gc` dropped");
    sandbox.expect("stagelog why d/aaaa", 0, "stage a");
}

#[test]
fn a_running_stage_keeps_its_objects_and_a_killed_one_does_not() {
    let sandbox = Sandbox::new();
    let start = |name: &str| {
        sandbox.write(name, name);
        let wait = format!("touch ../{name}; until test -e ../go; do sleep 0.01; done; cp {name} out");
        let running = sandbox
            .start(&format!("stagelog record {name} --in {name} --out out{name} -- sh -c '{wait}{name}'"));
        sandbox.await_file(&format!("../{name}"));
        running
    };
    let lives = start("lives");
    let dies = start("dies");
    dies.signal(rustix::process::Signal::KILL);
    dies.wait();
    let report = sandbox.json(&format!("{ALL} --json"));
    assert_eq!(
        json!([report["dropped"][0]["stages"], report["kept"], report["leftovers"]]),
        json!([["dies"], 1, 1])
    );
    sandbox.write("../go", "");
    lives.wait().exits(0);
    sandbox.ok("stagelog verify --objects");
}

#[test]
fn stages_that_store_what_it_is_dropping_lose_nothing() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init");
    let collector = sandbox.start(&format!("sh -ec 'until test -e done; do {ALL}; done'"));
    let turns = "for n in 1 2 1 2 1 2 1 2; do stagelog record $0 --out $0 -- sh -c \"echo $0$n > $0\"; stagelog verify --objects; done";
    for writer in ["a", "b"].map(|name| sandbox.start(&format!("sh -ec '{turns}' {name}"))) {
        writer.wait().exits(0);
    }
    sandbox.write("done", "");
    collector.wait().exits(0);
    assert!(!sandbox.events("--kind objects.collected").is_empty());
    sandbox.ok("stagelog verify --objects; stagelog replay");
}
