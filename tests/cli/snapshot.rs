//! Snapshots, as CI uses them.

use crate::sandbox::{Sandbox, has_python};

#[test]
fn the_example_logs_all_five_actions_with_no_docker_and_matches_its_committed_snapshot() {
    if !has_python() {
        return;
    }
    let sandbox = Sandbox::with_example("pump");
    sandbox.ok("umask 077; DOCKER_HOST=unix://$SANDBOX/none stagelog run");
    for kind in ["image.resolved", "engine.built", "hardlink.reused", "split.computed", "benchmark.compared"]
    {
        assert_eq!(sandbox.kinds(&format!("--kind {kind}")), kind);
    }
    let verdicts = sandbox.verdicts("", 0);
    assert!(verdicts.ends_with("image:identical time:observed repeat:identical"), "{verdicts}");
    sandbox.ok("stagelog verify --objects; stagelog snapshot check; stagelog snapshot write again; diff -r snapshots again");
}

#[test]
fn a_change_reads_well() {
    let sandbox = Sandbox::with_pump_data();
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox.show("stagelog snapshot check");
    sandbox.show("echo 'embargo = 0' >> stagelog.toml; stagelog snapshot check");
    sandbox.show("stagelog run > /dev/null; stagelog snapshot check");
    sandbox.assert_transcript("snapshot");
}

#[test]
fn measurements_and_places_leave_no_trace() {
    let snapshot = || {
        let sandbox = Sandbox::new();
        sandbox
            .ok("echo 1 > ../data; stagelog record time --out t --compare observed -- sh -c 'date +%N > t'");
        sandbox
            .ok("stagelog record plot --in $SANDBOX/data --out p -- sh -c \"cat t $SANDBOX/data > $PWD/p\"");
        sandbox.ok("stagelog snapshot write >&2; cat snapshots/*")
    };
    assert_eq!(snapshot(), snapshot());
}

#[test]
fn a_check_compares_what_the_snapshot_lists_and_never_nothing() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out a -- touch a");
    sandbox.expect("stagelog snapshot check", 2, "`stagelog snapshot write` makes a snapshot");
    sandbox.ok("stagelog snapshot write; rm snapshots/splits.json");
    sandbox.expect("stagelog snapshot check", 2, "splits.json");
    for (listed, code, text) in
        [(r#""stages": 1"#, 0, "ok"), (r#""stages": 99"#, 3, "upgrade"), ("", 2, "no projections")]
    {
        sandbox.write("snapshots/projections.json", format!(r#"{{"projections": {{{listed}}}}}"#));
        sandbox.expect("stagelog snapshot check", code, text);
    }
}

#[test]
fn a_retired_stage_leaves_the_snapshot() {
    let sandbox = Sandbox::with_pump_data();
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox.expect("stagelog record try --out x -- touch x; stagelog snapshot check", 1, "try");
    sandbox.ok("stagelog retire try; stagelog snapshot check; stagelog verify");
    sandbox.expect("stagelog retire split", 2, "is a stage of stagelog.toml");
}

#[test]
fn it_overwrites_only_a_snapshot_and_believes_no_rolled_back_ledger() {
    let sandbox = Sandbox::new();
    sandbox.write("results/splits.json", "mine");
    sandbox.expect(
        "stagelog record a --out a -- touch a; stagelog snapshot write results",
        2,
        "is in the way",
    );
    assert_eq!(sandbox.read("results/splits.json"), "mine");

    sandbox.ok("stagelog snapshot write; cp -a .stagelog old; fails 1 stagelog record a --out a -- false");
    sandbox.expect(
        "cp -a old/journal old/checkpoint .stagelog; stagelog snapshot check",
        4,
        "no longer holds",
    );
}
