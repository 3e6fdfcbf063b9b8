//! Content and tolerance contracts, from declaration to replay, snapshot and chain.

use serde_json::json;

use crate::sandbox::Sandbox;

/// `../noise` is outside the project, so a replay sees what it holds then.
const DRIFTING: &str = r#"
[stage.fit]
run = "printf '{\"w\": 1.0%s, \"at\": %s}' $(cat NOISE) $(date +%s%N) > fit.json"
out = { path = "fit.json", compare = { rtol = 1e-6 }, volatile = "/at" }

[stage.grow]
run = "mkdir d; awk '{ printf \"%.12f\", 1 + ($2 - 1) * 1000 }' fit.json > d/grown.txt"
in = "fit.json"
out = "d"
compare = { rtol = 1e-6 }

[stage.round]
run = "cut -c 1-3 d/grown.txt > round.txt"
in = "d/grown.txt"
out = "round.txt"
"#;

fn drifting() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("stagelog.toml", DRIFTING.replace("NOISE", sandbox.root().join("noise").to_str().unwrap()));
    sandbox.ok("echo 0000000 > ../noise; stagelog run");
    sandbox
}

#[test]
fn a_replay_gives_the_strongest_verdict_that_its_contract_allows() {
    let sandbox = drifting();
    for (noise, code, verdict) in
        [("0000000", 0, "same-content"), ("0000001", 0, "within-tolerance"), ("0001000", 1, "diverged")]
    {
        sandbox.write("../noise", noise);
        assert_eq!(sandbox.verdicts("", code), format!("fit:{verdict} grow:identical round:identical"));
    }
    assert_eq!(
        sandbox.events("--stage fit --kind stage.replayed")[2]["body"]["outputs"][0]["details"][0]["place"],
        "/w"
    );
    sandbox.ok("stagelog verify --objects");
}

#[test]
fn a_chain_shows_a_small_difference_growing_and_vanishing() {
    let sandbox = drifting();
    sandbox.write("../noise", "0000001");
    assert_eq!(
        sandbox.verdicts("--chain round grow fit", 1),
        "fit:within-tolerance grow:diverged round:identical"
    );
    assert_eq!(sandbox.last("stage.replayed")["fed"], json!(["d/grown.txt"]));
    sandbox
        .expect(
            "stagelog replay --chain -j 1",
            1,
            "it was fed the replayed fit.json, and the relative difference grew from 1.00e-8 to 1.00e-5",
        )
        .says("d/grown.txt, and the difference vanished");
    assert_eq!(sandbox.read("d/grown.txt"), "1.000000000000");
    sandbox.ok(r#"stagelog record first --out o -- sh -c "cp $SANDBOX/noise o"; stagelog record second --in o --out p -- cp o p"#);
    sandbox.expect("rm ../noise; stagelog replay --chain first second", 1, "the chain broke at first");
}

#[test]
fn same_content_needs_no_original_but_a_tolerance_does() {
    let sandbox = Sandbox::new();
    let pack = "sh -c 'cp $SANDBOX/n n; touch -d @$(date +%N) n; tar cf o n; rm n'"
        .replace("$SANDBOX", sandbox.root().to_str().unwrap());
    sandbox.ok(&format!("echo 1.0 > ../n; stagelog record c --no-store --out o --compare content -- {pack}"));
    sandbox
        .ok(&format!("stagelog record t --no-store --out o --compare o=atol=0.5 -- {pack}; echo 1.1 > ../n"));
    assert_eq!(sandbox.verdicts("", 1), "c:diverged t:within-tolerance");
    // What was not to be stored is not quoted in the ledger either.
    assert_eq!(sandbox.last("stage.replayed")["outputs"][0]["details"], json!(null));
    sandbox.ok("rm o");
    assert_eq!(sandbox.verdicts("", 1), "c:diverged t:not-replayable");
    sandbox.write("../n", "1.0\n");
    assert_eq!(sandbox.verdicts("", 0), "c:same-content t:same-content");
}

#[test]
fn under_bytes_equal_content_diverges_and_the_field_is_named() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out n.gz -- sh -c 'touch -d @$(date +1%N) n; gzip n'");
    sandbox.expect("stagelog replay", 1, "gzip time: ").says(r#"n.gz would pass with compare = "content""#);
}

#[test]
fn a_secret_inside_an_archive_reaches_neither_the_report_nor_the_ledger() {
    let sandbox = Sandbox::new();
    sandbox.ok("TOKEN=first-secret stagelog record a --secret TOKEN --out o -- sh -c 'yes $TOKEN | head -n 99 | gzip -n | gzip -n > o'");
    let ended = sandbox.expect("TOKEN=other-secret stagelog replay", 1, "[secret TOKEN]");
    assert!(
        !ended.stdout.contains("other-secret") && !sandbox.read(crate::sandbox::JOURNAL).contains("-secret")
    );
}

#[test]
fn loosening_a_contract_is_an_event_a_rerun_and_a_caveat() {
    let sandbox =
        Sandbox::with_pipeline(r#"stage.a = { run = "echo 1 > o", out = "o", compare = "content" }"#);
    sandbox.ok("stagelog run");
    sandbox.edit("stagelog.toml", r#""content""#, "{ atol = 0.1 }");
    let said = "the contract of o was loosened from content to { atol = 1e-1 }";
    sandbox.expect("stagelog run", 0, said);
    assert!(
        sandbox.kinds("--stage a").ends_with("stage.finished contract.loosened stage.started stage.finished")
    );
    assert_eq!(sandbox.json("stagelog run --force >&2; stagelog replay a --json")["caveats"], json!([said]));
    sandbox.edit("stagelog.toml", "{ atol = 0.1 }", r#""bytes""#);
    assert_eq!(sandbox.json("stagelog run >&2; stagelog replay --json")["caveats"], json!([]));
    assert_eq!(sandbox.events("--kind contract.loosened").len(), 1);
}

#[test]
fn a_snapshot_holds_the_content_digest_where_that_is_the_contract() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.pack = { run = "cp in n; touch -d @$(date +1%N) n; gzip n", in = "in", out = "n.gz", compare = "content" }
        stage.sum = { run = "sha256sum n.gz > sum", in = "n.gz", out = "sum" }
        stage.near = { run = "date +0.%N > near", out = "near", compare = { atol = 1 } }
        "#,
    );
    sandbox.ok(
        "echo 1 > in; stagelog run; stagelog snapshot write; stagelog run --force; stagelog snapshot check",
    );
    sandbox.expect("echo 2 > in; stagelog run; stagelog snapshot check", 1, "content_sha256");
}

#[test]
fn content_digests_never_change() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record all --compare content --volatile '/*/at' $(ls $TESTS/frozen/content | sed 's/^/--out /') -- sh -c 'cp -R $TESTS/frozen/content/* .'");
    let outputs = sandbox.last("stage.finished")["outputs"].take();
    let listed: String = outputs
        .as_array()
        .unwrap()
        .iter()
        .map(|output| format!("{} {}\n", output["content"], output["path"]).replace('"', ""))
        .collect();
    assert_eq!(listed, sandbox.ok("cat $TESTS/frozen/content-2.txt"));
}

#[test]
fn a_contract_that_makes_no_sense_is_refused_before_the_run() {
    for (keys, words) in [
        ("compare = { rtol = -1 }", "stagelog.toml:1: rtol is -1, but must be"),
        ("compare = { rtl = 0.1 }", "use rtol, atol or ulp"),
        ("compare = {}", "a tolerance needs"),
        (r#"volatile = "time""#, "is not a JSON pointer"),
        (r#"compare = "bytes", volatile = "/t""#, "the contract bytes has no volatile values"),
    ] {
        let sandbox =
            Sandbox::with_pipeline(&format!(r#"stage.a = {{ run = "touch o", out = "o", {keys} }}"#));
        sandbox.expect("stagelog run", 2, words);
    }
    let sandbox = Sandbox::new();
    sandbox.expect("stagelog record a --out o --compare p=rtol=1e-3 -- touch o", 125, "applies to no output");
    sandbox.expect("stagelog record a --out o --compare atol=nan -- touch o", 125, "must be a finite number");
    assert!(!sandbox.has("o"));
}
