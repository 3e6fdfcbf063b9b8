//! Records and snapshots keep the version of the content digest that they were made with.
//!
//! `tests/frozen/content-1.tar.xz` is a project that the first release ran and took a snapshot of. Its stages read
//! variables from `~/variant`, which they do not declare, so that a test can make a rerun write something else.
//! Version 1 takes
//! `QUOTED` for the same content, wrongly, and does not see through `REPACKED`.

use serde_json::json;

use crate::sandbox::Sandbox;

const QUOTED: &str = r#"echo "CELL='\"no\" means no'" > ~/variant"#;
const REPACKED: &str = "echo PACKED=b AT=2 > ~/variant";

fn first_release() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("tar -xJf $TESTS/frozen/content-1.tar.xz --no-same-owner; mkdir -p ~/.config/stagelog
        install -m 600 key.pem ~/.config/stagelog; touch ~/variant");
    sandbox
}

fn verdicts(sandbox: &Sandbox, variables: &str, code: i32) -> String {
    sandbox.run(&format!("{variables}; stagelog replay --json")).exits(code).stages("verdict")
}

#[test]
fn a_record_of_version_1_replays_as_it_did() {
    let sandbox = first_release();
    // Only the signed digest can show that this output has the same content.
    sandbox.ok("rm n.gz");
    assert_eq!(
        verdicts(&sandbox, QUOTED, 0),
        "gzip:same-content quote:same-content near:same-content xz:identical column:identical"
    );
    assert_eq!(
        verdicts(&sandbox, REPACKED, 1),
        "gzip:same-content quote:identical near:identical xz:diverged column:diverged"
    );
    let said = "a new run has version 2, by which it is diverged";
    sandbox.expect(&format!("{QUOTED}; stagelog replay quote"), 0, said);
}

#[test]
fn a_snapshot_of_version_1_is_checked_by_version_1_whatever_the_run_has() {
    let sandbox = first_release();
    sandbox.ok(
        "stagelog snapshot check; stagelog snapshot write again; cmp again/stages.json snapshots/stages.json",
    );
    sandbox.ok(&format!("{QUOTED}; stagelog run --force; stagelog snapshot check"));
    assert_eq!(sandbox.last("stage.finished")["outputs"][0]["content_version"], 2);

    let ended = sandbox.run(&format!("{REPACKED}; stagelog run --force; stagelog snapshot check")).exits(1);
    ended.says("o.xz").says("times.csv");
    sandbox
        .run("echo CELL=yes > ~/variant; stagelog run --force; stagelog snapshot check")
        .exits(1)
        .says("quote.tsv");
}

#[test]
fn a_snapshot_of_version_2_is_checked_by_version_2_whatever_the_run_has() {
    let new = first_release();
    new.ok(&format!("{QUOTED}; stagelog run --force; stagelog snapshot write"));
    let stages = new.read_json("snapshots/stages.json");
    assert_eq!(stages["quote"]["outputs"]["quote.tsv"]["content_version"], json!(2));

    let old = first_release();
    let check = format!("stagelog snapshot check {}", new.path("snapshots").display());
    old.run(&check).exits(1).says("quote.tsv").says("near.tsv");
    new.ok(": > ~/variant; stagelog run --force; stagelog snapshot write");
    old.ok(&check);

    new.ok(r#"sed -i 's/"content_version": 2/"content_version": 99/' snapshots/stages.json"#);
    old.expect(&check, 3, "version 99, which only a later stagelog knows");
}

#[test]
fn a_new_record_has_the_mended_readers() {
    let sandbox = first_release();
    sandbox.ok("stagelog run --force");
    assert_eq!(
        verdicts(&sandbox, &format!("{QUOTED}; echo PACKED=b AT=2 >> ~/variant"), 1),
        "gzip:same-content quote:diverged near:diverged xz:same-content column:same-content"
    );
}
