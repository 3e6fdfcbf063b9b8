//! Reusing engines by hardlink, adopting them, and folders that cannot be trusted.

use serde_json::json;

use crate::{
    docker::Base,
    engine::engine,
    parts,
    sandbox::{Sandbox, until},
};

#[test]
fn a_second_candidate_shares_the_inode_until_a_byte_changes() {
    let Some(sandbox) =
        Sandbox::with_models(&(engine("a", "dense", "") + &engine("b", "dense", "instances = 4")))
    else {
        return;
    };
    assert_eq!(sandbox.outcomes("", 0), "a:ran b:reused");
    assert_eq!(sandbox.inode("candidates/a/model.onnx"), sandbox.inode("candidates/b/model.onnx"));
    assert_ne!(sandbox.inode("candidates/a/manifest.json"), sandbox.inode("candidates/b/manifest.json"));
    assert!(sandbox.read("candidates/b/config.pbtxt").contains("count: 4"));
    let built = &sandbox.events("--kind engine.built")[..];
    let reused = sandbox.last("hardlink.reused");
    assert_eq!(
        (built.len(), &reused["origin"], &reused["engine"]),
        (1, &built[0]["index"], &built[0]["body"]["engine"])
    );
    let note =
        json!({ "engine_sha256": reused["engine"], "from": "candidates/a/model.onnx", "hardlink": true });
    assert_eq!(sandbox.read_json("candidates/b/engine-reuse.json"), note);
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date b:up-to-date");

    sandbox.damage("candidates/b/model.onnx");
    sandbox.append("stagelog.toml", &engine("c", "dense", ""));
    sandbox
        .expect("stagelog run c", 1, "cannot be reused")
        .says("in candidates/a/model.onnx, candidates/b/model.onnx");
    assert!(!sandbox.has("candidates/c"));
    sandbox.expect("stagelog replay b", 0, "goes back to event").says("identical");

    assert_eq!(
        sandbox.run("stagelog restore >&2; stagelog run --json").exits(0).stages("outcome"),
        "a:up-to-date b:up-to-date c:reused"
    );
    sandbox.ok("stagelog verify --objects");
}

#[test]
fn anything_that_decides_the_engine_prevents_reuse() {
    let stages = engine("a", "dense", "")
        + &engine("level", "dense", "optimization = 'basic'")
        + &engine("batch", "dense", "").replace("= 8", "= 4");
    let Some(sandbox) = Sandbox::with_models(&stages) else { return };
    assert_eq!(sandbox.outcomes("", 0), "a:ran level:ran batch:ran");
    assert_eq!(sandbox.outcomes("--force a", 0), "a:ran");

    sandbox.append("stagelog.toml", &(engine("runtime", "dense", "") + &engine("weights", "dense", "")));
    let other_runtime = "cp $(python -c 'import sysconfig; print(sysconfig.get_path(\"platlib\"))')/onnxruntime/capi/libonnxruntime.so.* ..; \
                         echo >> $(ls ../libonnx*); ORT_DYLIB_PATH=$SANDBOX stagelog run --json runtime";
    assert_eq!(sandbox.run(other_runtime).exits(0).stages("outcome"), "runtime:ran");
    sandbox.ok("python $ORACLES/toy_models.py models 1");
    assert_eq!(sandbox.outcomes("weights", 0), "weights:ran");
}

#[test]
fn an_asserted_build_is_never_reused() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "")) else { return };
    sandbox.ok("stagelog run; stagelog log --json | grep '\"kind\":\"engine' > ../events; rm -r .stagelog; stagelog init");
    let statement = |line| {
        let event: serde_json::Value = serde_json::from_str(line).unwrap();
        format!("{}\n", json!({ "kind": event["kind"], "body": event["body"] }))
    };
    sandbox.write("../claims", sandbox.read("../events").lines().map(statement).collect::<String>());
    sandbox.write("stagelog.toml", engine("b", "dense", ""));
    sandbox.ok("stagelog append ../claims");
    assert_eq!(sandbox.outcomes("", 0), "b:ran");
}

#[test]
fn a_candidate_that_was_killed_before_its_smoke_run_is_reused_and_gets_one() {
    let stages =
        engine("a", "dense", "image = 'base'\nsmoke_check = 'sleep 600'") + &engine("b", "dense", "");
    let (Some(base), Some(sandbox)) = (Base::import(), Sandbox::with_models(&stages)) else { return };
    base.pin_in(&sandbox);
    let run = sandbox.start("stagelog run a");
    until("the smoke run", || !base.running().is_empty());
    sandbox.kill(run);
    sandbox.expect("stagelog models", 0, "contract passed, smoke not-run");

    assert_eq!(sandbox.outcomes("b", 0), "b:reused");
    assert_eq!(
        sandbox.kinds("--stage b"),
        "stage.started hardlink.reused engine.checked engine.checked stage.finished"
    );
    sandbox.edit("stagelog.toml", "sleep 600", "true");
    assert_eq!(sandbox.outcomes("", 0), "base:up-to-date a:reused b:up-to-date");
    assert_eq!(sandbox.events("--kind engine.built").len(), 1);
}

#[test]
fn an_engine_from_before_the_ledger_is_adopted_by_its_pin_and_checked_afresh() {
    let Some(sandbox) = Sandbox::with_models("") else { return };
    let adopt = |file: &str, pinned: &str| {
        let pin = &sandbox.ok(&format!(
            "mkdir -p old; rm -f old/*; cp models/{file}.onnx old/model.onnx; sha256sum models/{pinned}.onnx"
        ))[..64];
        sandbox.write(
            "stagelog.toml",
            engine("a", "same", &format!("reuse_from = {{ path = 'old', sha256 = '{pin}' }}")),
        );
    };
    adopt("negated", "same");
    sandbox.expect("stagelog run", 2, "but is pinned to");
    adopt("dense", "dense");
    sandbox.expect("stagelog run", 1, "failed its contract check: its output y is F32[-1, 300]");
    adopt("negated", "negated");
    sandbox.expect("stagelog run", 1, "failed its smoke run: y is off in 32 values");

    adopt("same", "same");
    assert_eq!(sandbox.outcomes("", 0), "a:reused");
    assert!(
        sandbox
            .kinds("")
            .ends_with("engine.adopted hardlink.reused engine.checked engine.checked stage.finished")
    );
    assert_eq!(sandbox.inode("old/model.onnx"), sandbox.inode("candidates/a/model.onnx"));
    assert_eq!(sandbox.verdicts("", 0), "a:same-behaviour");
}

#[test]
fn across_file_systems_it_copies_and_says_so() {
    let Some(sandbox) = Sandbox::with_models(
        &(engine("a", "dense", "") + &engine("b", "dense", "").replace("candidates", "far")),
    ) else {
        return;
    };
    let far = tempfile::tempdir_in("/dev/shm").unwrap();
    let devices = sandbox.ok(&format!("ln -s {} far; stat -Lc %d . far | uniq", far.path().display()));
    if !parts::require("a second file system at /dev/shm", devices.lines().count() == 2) {
        return;
    }
    sandbox.expect(
        "stagelog run; cmp candidates/a/model.onnx far/b/model.onnx",
        0,
        "copied candidates/a/model.onnx to far/b",
    );
    assert_eq!(sandbox.last("hardlink.reused")["copied"], true);
    assert_eq!(sandbox.read_json("far/b/engine-reuse.json")["hardlink"], false);
}

#[test]
fn a_partial_folder_is_neither_trusted_nor_overwritten() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "")) else { return };
    sandbox.write("candidates/a/model.onnx", "half");
    for flags in ["", "--force"] {
        let refused = sandbox.expect(
            &format!("stagelog run {flags}"),
            2,
            "it has model.onnx (4 B); it lacks manifest.json",
        );
        refused.says("--set-aside");
    }
    assert_eq!(sandbox.read("candidates/a/model.onnx"), "half");
    sandbox.expect("stagelog run --set-aside", 0, "is now at");
    assert_eq!(sandbox.ok("cat .stagelog/aside/a.*/model.onnx"), "half");

    sandbox.append("candidates/a/config.pbtxt", "dynamic_batching {}");
    sandbox.expect("stagelog run", 2, "candidates/a/config.pbtxt changed");
}

#[test]
fn a_snapshot_does_not_show_which_candidate_was_built() {
    let snapshot = |order: &str| {
        let sandbox = Sandbox::with_models(
            &(engine("a", "dense", "compare = 'bytes'") + &engine("b", "dense", "compare = 'bytes'")),
        )?;
        Some(sandbox.ok(&format!(
            "(stagelog run {order}; stagelog run; stagelog snapshot write) >&2; cat snapshots/*"
        )))
    };
    let Some(first) = snapshot("a") else { return };
    assert!(first.contains("engine_sha256"));
    assert_eq!(Some(first), snapshot("b"));
}
