//! Jobs that sign into a spool, and `push`.

use crate::{
    sandbox::{JOURNAL, Sandbox},
    serve::{ANY_PORT, NOTE, host, operator, serve},
};

const PIPELINE: &str = r#"
stage.a = { run = "mkdir a; cp seed a/copy; echo said", in = "seed", out = "a" }
stage.b = { run = "cat a/copy a/copy > b", in = "a", out = "b" }
"#;

fn project() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.ok("echo 1 > seed; stagelog init");
    sandbox
}

#[test]
fn a_spool_takes_no_lock_and_leaves_the_ledger_as_it_is_until_it_is_pushed_once() {
    let sandbox = project();
    if !sandbox.finds("strace") {
        return;
    }
    let listing = "find .stagelog -printf '%p %s %T@\\n' | sort";
    let before = sandbox.ok(listing);
    sandbox.ok("strace -f -y -o ../calls -e trace=flock,fcntl stagelog run --spool spool");
    let calls = sandbox.read("../calls");
    let locks: Vec<_> =
        calls.lines().filter(|call| call.contains("flock(") || call.contains("SETLK")).collect();
    assert!(!locks.is_empty() && locks.iter().all(|call| call.contains("/tmp/.stagelog-")), "{locks:#?}");
    assert_eq!(sandbox.outcomes("--spool spool", 0), "a:up-to-date b:up-to-date");
    assert_eq!(sandbox.ok(listing), before);

    // The spool's events will so stand elsewhere than it thought.
    sandbox.ok(NOTE);
    for command in ["status", "push spool", "push spool", "status", "status --spool spool", "push .", "push"]
    {
        sandbox.show(&format!("stagelog {command}"));
    }
    sandbox.assert_transcript("spool");
    sandbox.ok("rm -r spool a b; stagelog verify --objects");
    assert_eq!(sandbox.verdicts("", 0), "a:identical b:identical");
    assert_eq!(sandbox.ok("stagelog show a --stdout"), "said\n");
}

#[test]
fn many_jobs_share_a_spool_and_many_pushes_race_for_it() {
    let sandbox = project();
    sandbox.write("long", format!(r#"{{"kind":"x.long","body":"{}"}}"#, "x".repeat(61_000)));
    sandbox.ok("export STAGELOG_SPOOL=../spool
        for n in 1 2 3 4 5 6; do stagelog record s$n --out $n -- sh -c \"echo $n > $n\" & done; wait; stagelog append long
        for n in 1 2 3; do stagelog push --json > ../pushed$n & done; wait");
    let appended = |n| sandbox.read_json(&format!("../pushed{n}"))["spools"][0]["appended"].as_u64().unwrap();
    assert_eq!((1..=3).map(appended).sum::<u64>(), 13);
    assert_eq!(sandbox.json("stagelog verify --objects --json")["events"], 14);
}

#[test]
fn a_host_with_no_route_spools_against_its_mirror_and_anyone_pushes_for_it() {
    let host = host();
    let (server, url) = serve(&host, ANY_PORT);
    let mut job = operator(&host, "job");
    job.variables.push(("STAGELOG_LEDGER", url.clone()));
    job.write("stagelog.toml", PIPELINE);
    job.ok("echo 1 > seed; stagelog run a");
    drop(server);
    assert_eq!(job.outcomes("--spool ../spool", 0), "a:up-to-date b:ran");
    job.expect("XDG_STATE_HOME=$SANDBOX/new stagelog run --spool ../spool", 3, "needs a copy of the log");

    let (_server, url) = serve(&host, ANY_PORT);
    let push = format!("stagelog push --ledger {url} {}/spool", job.root().display());
    let courier = Sandbox::new();
    courier.expect(&push, 0, "2 events (2 new) and 1 new object");
    courier.expect(&push, 0, "2 events (0 new) and 0 new objects");
    assert_eq!(host.verdicts("--allow-commands", 0), "a:identical b:identical");
}

#[test]
fn a_refused_spool_is_kept_and_its_adoption_satisfies_no_rule() {
    let sandbox = project();
    sandbox.ok("stagelog key add $(stagelog key new --key ../noor.pem) --name noor
        stagelog key add $(stagelog key new --key ../ada.pem) --name ada
        stagelog run --spool ../spool --key ../noor.pem");
    sandbox.expect("stagelog push --adopt ../spool", 2, "refuses nothing");
    let signed = sandbox.ok("cat ../spool/events/*");
    sandbox.ok("stagelog key revoke noor; cp -a ../spool ../copy");
    let journal = sandbox.read(JOURNAL);
    sandbox.expect("stagelog push ../spool", 4, "which event 3 rotated or revoked").says("--adopt");
    sandbox.expect("stagelog run --spool ../spool", 4, "refuses the spool");
    sandbox.expect("stagelog push --adopt ../spool --key ../ada.pem", 4, "lacks the role admin");
    assert_eq!(sandbox.read(JOURNAL), journal);

    for _ in 0..2 {
        sandbox.expect("stagelog push --adopt ../spool", 0, "kept as evidence in event 4");
    }
    sandbox
        .ok("diff -r ../spool/events ../copy/events; stagelog gc --keep-within 0; stagelog verify --objects");
    let adopted = sandbox.last("spool.adopted");
    assert_eq!(sandbox.object(&adopted["entries"]), signed);
    assert!(adopted["objects"].as_array().unwrap().iter().any(|object| sandbox.object(object) == "1\n1\n"));
    assert_eq!(sandbox.run("stagelog status --json").stages("state"), "a:stale b:stale");
    sandbox.expect("stagelog replay", 3, "nothing was rerun");
}

#[test]
fn a_spool_that_was_changed_is_refused_whole() {
    let sandbox = project();
    sandbox.ok("stagelog run --spool ../spool");
    let journal = sandbox.read(JOURNAL);
    for (change, code, expected) in [
        ("sed -i s/wall_ms\\\":/wall_ms\\\":1/ events/*4-*", 4, "event 5 does not match its signature"),
        ("rm events/*2-*", 4, "events were dropped"),
        ("truncate -s -9 events/*4-*", 4, "cannot be read"),
        (
            "chmod -R u+w objects; for f in objects/*/*; do printf X | dd of=$f conv=notrunc; done",
            4,
            "does not match its digest",
        ),
    ] {
        sandbox.ok(&format!("rm -rf ../bad; cp -a ../spool ../bad; cd ../bad; {change}"));
        sandbox.expect("stagelog push ../bad", code, expected);
        assert_eq!(sandbox.read(JOURNAL), journal, "{change}");
    }
    sandbox.expect(
        "stagelog init --ledger ../other; stagelog push --ledger ../other ../spool",
        2,
        "for another ledger",
    );
    sandbox.ok("rm -r ../bad; cp -a ../spool ../bad; rm -r ../bad/objects/*");
    for _ in 0..2 {
        sandbox.expect("stagelog push ../bad", 3, "the spool lacks");
    }
    sandbox.expect("stagelog push ../spool; stagelog verify --objects", 0, "(0 new)");
}

#[test]
fn a_lock_counts_only_once_it_is_pushed() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.plan = { kind = "lock", files = "plan" }
        stage.a = { run = "touch a", out = "a", lock = "plan" }"#,
    );
    sandbox.ok("touch plan; stagelog init");
    sandbox.expect("stagelog run --spool ../spool", 3, "run `stagelog push` first");
    sandbox.ok("stagelog push ../spool");
    assert_eq!(sandbox.outcomes("--spool ../spool", 0), "plan:up-to-date a:ran");
    sandbox.ok("stagelog push ../spool; stagelog verify");
}

#[test]
fn a_spool_outlasts_the_ledgers_gc_and_is_never_passed_over_in_silence() {
    let sandbox = project();
    sandbox.ok("stagelog run; echo 2 > seed; stagelog run; echo 1 > seed; stagelog run --spool ../spool");
    sandbox.expect("stagelog replay --spool ../spool", 3, "only in the spool");
    sandbox.expect("stagelog gc --spool ../spool", 2, "leave out --spool");
    sandbox.expect(
        "STAGELOG_SPOOL=../spool stagelog gc --keep-runs 1 --keep-within 0",
        0,
        "dropped 2 objects",
    );
    sandbox.ok("stagelog push ../spool; stagelog verify --objects");
    assert_eq!(sandbox.verdicts("--spool ../spool", 0), "a:identical b:identical");
}
