//! The `trtexec` backend, in a real container, with the stand-in from `tests/standins`.

use crate::{docker::Base, engine::engine, install::install, sandbox::Sandbox};

/// A project whose stage `plan` has these keys too, and whose image is built already.
fn project(keys: &str) -> Option<(Base, Sandbox)> {
    let tools =
        "[stage.tools]\nkind = 'image-build'\nimage = 'base'\ncontext = 'tools'\ntag = '$TAG-tools'\n";
    let (base, sandbox) = (Base::import()?, Sandbox::with_models(&(tools.to_owned() + &plan("plan", keys)))?);
    base.pin_in(&sandbox);
    sandbox.write("tools/Dockerfile", "FROM $BASE\nCOPY trtexec /bin/");
    sandbox.ok("cp $STANDINS/trtexec tools; stagelog run tools");
    Some((base, sandbox))
}

fn plan(name: &str, keys: &str) -> String {
    engine(name, "same", &format!("backend = 'trtexec'\nimage = 'tools'\ngpus = 0\n{keys}"))
}

#[test]
fn a_plan_is_built_checked_reused_installed_and_replayed() {
    let Some((_base, sandbox)) = project("precision = 'fp16'") else { return };
    sandbox.append("stagelog.toml", &(plan("twin", "precision = 'fp16'") + &install("twin", 1, "")));
    assert!(sandbox.outcomes("", 0).ends_with("plan:ran twin:reused install-1:ran"));
    let log = sandbox.ok("stagelog show plan --stdout");
    assert!(log.contains("--minShapes='x':1x4 --optShapes='x':8x4 --maxShapes='x':8x4 --fp16\n"), "{log}");
    assert_eq!(sandbox.inode("candidates/plan/model.plan"), sandbox.inode("candidates/twin/model.plan"));
    assert!(sandbox.has("triton/toy/1/model.plan"));
    let config = sandbox.read("triton/toy/config.pbtxt");
    assert!(config.contains("tensorrt_plan") && config.contains("KIND_GPU"), "{config}");
    assert_eq!(
        sandbox.verdicts("plan twin install-1", 0),
        "plan:same-behaviour twin:same-behaviour install-1:identical"
    );

    // Another image is another toolchain.
    sandbox.append("tools/trtexec", "# A later release.\n");
    assert!(sandbox.outcomes("plan", 0).ends_with("tools:ran plan:ran"));
}

#[test]
fn a_timing_cache_pins_the_plan_and_must_not_change() {
    let Some((_base, sandbox)) = project("compare = 'bytes'") else { return };
    sandbox.ok("stagelog run; cp candidates/plan/timing.cache .");
    assert_eq!(sandbox.verdicts("plan", 1), "plan:diverged");

    sandbox.append("stagelog.toml", "timing_cache = 'timing.cache'\n");
    assert!(sandbox.outcomes("", 0).ends_with("plan:ran"));
    assert_eq!(sandbox.verdicts("plan", 0), "plan:identical");
    sandbox.append("stagelog.toml", "args = ['--fault=retime']");
    sandbox.expect("stagelog run", 1, "the build changed its timing cache");
}

#[test]
fn a_plan_that_fails_a_check_is_never_installed() {
    let Some((_base, sandbox)) = project("args = ['--fault=crash']") else { return };
    sandbox.append("stagelog.toml", &install("plan", 1, ""));
    sandbox.expect("stagelog run", 1, "no kernel fits");
    assert!(!sandbox.has("candidates/plan"));
    sandbox.edit("stagelog.toml", "crash", "rename");
    sandbox.expect("stagelog run", 1, "failed its contract check").says("it lacks the output y");
    sandbox.edit("stagelog.toml", "rename", "garble");
    sandbox.expect("stagelog run", 1, "failed its smoke run: y is off");

    sandbox.write("stagelog.toml", install("plan", 1, ""));
    sandbox.expect("stagelog run", 1, "has not passed a smoke run");
    assert!(!sandbox.has("triton"));
}

#[test]
fn a_rebuild_that_behaves_otherwise_diverges() {
    // The user's own smoke run passes whatever the plan gives, so only the recorded outputs can tell.
    let Some((_base, sandbox)) = project("smoke_check = 'true'") else { return };
    let noisy =
        "cp \"$input\" in.raw; { date +%N%N%N%N; cat out.raw; } | head -c 128 > noise; cp noise out.raw";
    sandbox.edit("tools/trtexec", "cp \"$input\" in.raw", noisy);
    sandbox.edit("stagelog.toml", "smoke_check", "rtol = 0\natol = 0\nsmoke_check");
    sandbox.expect("stagelog run; stagelog replay plan", 1, "y is off in");
}
