//! `snapshot check` compares the outputs whose bytes may vary, and names those that it cannot compare.

use serde_json::json;

use crate::sandbox::Sandbox;

/// Runs the pipeline as a CI job would, with no ledger to start from, and checks the snapshot.
const CHECK_AFRESH: &str = "rm -r .stagelog; stagelog run >&2; stagelog snapshot check --junit ../junit.xml";

/// The stage copies a file from outside the project, so a test can change its result and nothing else.
fn scoring(keys: &str, result: &str) -> Sandbox {
    let sandbox = Sandbox::with_pipeline(&format!(
        r#"stage.score = {{ run = "cp ../result score.json", out = "score.json", {keys} }}"#
    ));
    sandbox.write("../result", result);
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox
}

#[test]
fn an_output_under_a_tolerance_is_held_to_it() {
    let sandbox = scoring("compare = { rtol = 1e-6 }", "[0.91]");
    sandbox.write("../result", "[0.9100001]");
    let ended = sandbox.run(CHECK_AFRESH).exits(0);
    assert!(!ended.stdout.contains("not checked") && !ended.stderr.contains("warning:"), "{ended}");

    sandbox.write("../result", "[0.12]");
    sandbox.expect(
        CHECK_AFRESH,
        1,
        "references.json: score > outputs > score.json > /0\n  - 0.91\n  + 0.12\n",
    );
    assert!(sandbox.read("../junit.xml").contains(r#"failures="1""#));
    sandbox.ok("stagelog snapshot write; stagelog snapshot check");

    sandbox.edit("snapshots/references.json", "0.12", "0.91");
    sandbox.expect("stagelog snapshot check", 2, "the copy of score.json does not match its digest");
    sandbox.edit("stagelog.toml", "{ rtol = 1e-6 }", r#""bytes""#);
    sandbox.ok("stagelog run; stagelog snapshot write; test ! -e snapshots/references.json");
}

#[test]
fn a_snapshot_without_references_passes_and_says_what_it_leaves_out() {
    let sandbox = scoring("compare = { rtol = 1e-6 }", "[0.91]");
    sandbox.ok("rm snapshots/references.json");
    sandbox.expect(
        CHECK_AFRESH,
        0,
        "not checked score.json of score: the snapshot has nothing to compare it with",
    );
    assert!(sandbox.read("../junit.xml").contains(r#"<skipped message="not checked">"#));
    assert_eq!(sandbox.json("stagelog snapshot check --json")["not_checked"][0]["path"], "score.json");

    sandbox.write("snapshots/references.json", r#"["mine"]"#);
    sandbox.expect("stagelog snapshot check >&2; stagelog snapshot write", 2, "is in the way");
}

#[test]
fn nothing_is_copied_of_a_stage_that_keeps_no_copies() {
    let sandbox = scoring("compare = { rtol = 1e-6 }, store = false", "[0.91]");
    assert!(!sandbox.read("snapshots/references.json").contains("0.91"));
    sandbox.write("../result", "[ 0.91 ]");
    assert!(!sandbox.ok(CHECK_AFRESH).contains("not checked"));
    sandbox.write("../result", "[0.12]");
    sandbox.expect(CHECK_AFRESH, 0, "not checked score.json of score: its content differs");
}

#[test]
fn a_weak_pass_of_a_snapshot_draws_a_warning() {
    let sandbox = scoring("compare = { rtol = 1e-5 }", "[1234567]");
    sandbox.write("../result", "[1234568]");
    sandbox.expect(CHECK_AFRESH, 0, "warning: score.json: the tolerance covered a change of an integer");
    let sandbox = scoring(r#"volatile = "/*""#, "[0.91]");
    sandbox.expect("stagelog snapshot check", 0, "warning: score.json: all its values are volatile");
}

#[test]
fn the_small_files_of_a_folder_are_compared_although_its_large_one_has_no_copy() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.fit = { run = "rm -rf out; cp -R ../result out", out = "out", compare = { rtol = 1e-3 } }"#,
    );
    let set_result = |last_weight: &str, score: &str| {
        sandbox.write("../result/weights.txt", format!("{}\n{last_weight}\n", "words\n".repeat(200_000)));
        sandbox.write("../result/score.json", score);
    };
    set_result("0.5", "[0.91]");
    sandbox.expect(
        "stagelog run; stagelog snapshot write",
        0,
        "no whole copy of out, because it is too large",
    );

    // This ledger still has the weights that the snapshot was written of.
    set_result("0.7", "[0.91]");
    sandbox.expect("stagelog run --force; stagelog snapshot check", 1, "weights.txt > line 200002");
    sandbox.expect(
        CHECK_AFRESH,
        0,
        "not checked out of fit: its content differs, and there is no copy of weights.txt",
    );
    set_result("0.7", "[0.12]");
    sandbox.expect(CHECK_AFRESH, 1, "out > score.json > /0\n  - 0.91\n  + 0.12\n");
}

#[test]
fn what_follows_a_content_output_is_compared_as_far_as_its_inputs_allow() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.fit = { run = "cp ../model model.json", out = "model.json", compare = "content" }
        stage.score = { run = "sh score.sh > score", in = ["score.sh", "model.json"], out = "score" }
        stage.size = { run = "wc -c < model.json > size", in = "model.json", out = "size" }
        "#,
    );
    sandbox.ok("echo '[1]' > ../model; echo 0.91 > ../score; echo 'cat ../score' > score.sh");
    sandbox.ok("stagelog run; stagelog snapshot write");
    assert!(!sandbox.ok(CHECK_AFRESH).contains("not checked"));
    sandbox.expect(
        &format!("echo 0.12 > ../score; {CHECK_AFRESH}"),
        1,
        "references.json: score > outputs > score",
    );

    // The model is packed otherwise, which a sound run may do, and which changes its size.
    sandbox.ok("echo 0.91 > ../score; echo '[ 1 ]' > ../model");
    let unchecked = sandbox.json(&format!("{CHECK_AFRESH} --json"))["not_checked"].take();
    let reason = "it differs, but so do the bytes of an input that is free to vary";
    assert_eq!(unchecked, json!([{"path": "size", "reason": reason, "stage": "size"}]));
    sandbox.expect(&format!("echo 'echo 0.12' > score.sh; {CHECK_AFRESH}"), 1, "score > outputs > score");
}

#[test]
fn measurements_are_named_as_not_checked_and_are_not_left_out_of_a_replay_in_silence() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.time = { run = "date +%N > time", out = "time", compare = "observed" }
        stage.plot = { run = "cp time plot", in = "time", out = "plot" }
        "#,
    );
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox
        .expect(CHECK_AFRESH, 0, "not checked time of time: it is a measurement")
        .says("not checked plot of plot");
    assert!(sandbox.read("../junit.xml").contains(r#"skipped="2""#));
    sandbox.expect("stagelog replay --changed-since snapshots", 0, "warning: time was left out as unchanged");
}
