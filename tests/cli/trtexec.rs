//! The `trtexec` backend, in a real container, with the stand-in from `tests/standins`.

use crate::{
    docker::Base,
    engine::engine,
    install::install,
    sandbox::{Sandbox, until},
};

/// A project whose stage `plan` has these keys too, and whose image is built already.
fn project(keys: &str) -> Option<(Base, Sandbox)> {
    project_on(10, keys)
}

/// Likewise, for a major version of TensorRT.
fn project_on(version: u32, keys: &str) -> Option<(Base, Sandbox)> {
    let tools =
        "[stage.tools]\nkind = 'image-build'\nimage = 'base'\ncontext = 'tools'\ntag = '$TAG-tools'\n";
    let base = Base::import()?;
    let sandbox = Sandbox::with_models(&(tools.to_owned() + &plan("plan", keys)))?;
    base.pin_in(&sandbox);
    sandbox
        .write("tools/Dockerfile", format!("FROM $BASE\nENV TRT_VERSION={version}\nCOPY trtexec od /bin/"));
    sandbox.ok("cp $STANDINS/trtexec $(command -v od) tools; stagelog run tools");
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
fn a_timing_cache_pins_the_plan_and_may_be_rewritten_but_not_missed() {
    let Some((_base, sandbox)) = project("compare = 'bytes'") else { return };
    sandbox.ok("stagelog run; cp candidates/plan/timing.cache .");
    assert_eq!(sandbox.verdicts("plan", 1), "plan:diverged");

    sandbox.append("stagelog.toml", "timing_cache = 'timing.cache'\n");
    assert!(sandbox.outcomes("", 0).ends_with("plan:ran"));
    assert_eq!(sandbox.verdicts("plan", 0), "plan:identical");
    sandbox.append("stagelog.toml", "args = ['--fault=retime']");
    sandbox.expect("stagelog run", 1, "the build changed its timing cache");
    sandbox.edit("stagelog.toml", "retime", "foreign");
    sandbox.expect("stagelog run", 1, "timing.cache does not pin its tactics");
}

#[test]
fn a_plan_that_fails_a_check_is_never_installed() {
    let Some((_base, sandbox)) = project("args = ['--fault=crash']") else { return };
    sandbox.append("stagelog.toml", &install("plan", 1, ""));
    sandbox.expect("stagelog run", 1, "no kernel fits");
    assert!(!sandbox.has("candidates/plan"));
    sandbox.edit("stagelog.toml", "crash", "rename");
    sandbox.expect("stagelog run", 1, "failed its contract check").says("it lacks the output y");
    sandbox.edit("stagelog.toml", "rename", "static");
    sandbox.expect("stagelog run", 1, "failed its contract check: at its smallest shapes");
    sandbox.edit("stagelog.toml", "static", "garble");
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
        "cp \"$input\" in.raw; { date +%N%N | head -c 16; tail -c +17 out.raw; } > noise; cp noise out.raw";
    sandbox.edit("tools/trtexec", "cp \"$input\" in.raw", noisy);
    sandbox.edit("stagelog.toml", "smoke_check", "rtol = 0\natol = 0\nsmoke_check");
    sandbox.expect(
        "stagelog run; stagelog replay plan",
        1,
        "does not behave as the recorded one: y is off in",
    );
}

#[test]
fn a_kill_between_the_build_and_its_first_check_costs_no_build() {
    let Some((base, sandbox)) = project("args = ['--fault=hang']\n") else { return };
    let run = sandbox.start("stagelog run");
    until("the first load", || sandbox.has("candidates/plan") && !base.running().is_empty());
    sandbox.kill(run);

    sandbox.append("stagelog.toml", "network = true");
    assert!(sandbox.outcomes("", 0).ends_with("plan:reused"));
    assert_eq!(
        sandbox.kinds("--stage plan"),
        "stage.started engine.built stage.started engine.resumed engine.checked engine.checked stage.finished"
    );
    assert_eq!(sandbox.verdicts("plan", 0), "plan:same-behaviour");
}

#[test]
fn only_the_axes_that_range_stay_open_for_triton() {
    let Some((_base, sandbox)) = project("shapes = { x = [64] }\n") else { return };
    sandbox.edit("stagelog.toml", "same.onnx", "open.onnx");
    let dims = "stagelog run >&2; grep dims candidates/plan/config.pbtxt | tr -d ' \n'";
    assert_eq!(sandbox.ok(dims), "dims:[64]dims:[64]");
    sandbox.append("stagelog.toml", "min_shapes = { x = [2] }");
    assert_eq!(sandbox.ok(dims), "dims:[-1]dims:[-1]");
    sandbox.expect("stagelog show plan --stdout", 0, "--minShapes='x':1x2 --optShapes='x':8x64");
}

#[test]
fn a_file_that_a_flag_may_name_is_part_of_the_recipe() {
    let Some((_base, sandbox)) = project("args = ['--staticPlugins=plugin']\nin = 'plugin'") else { return };
    sandbox.ok("echo 1 > plugin; stagelog run; echo 2 > plugin");
    assert!(sandbox.outcomes("", 0).ends_with("plan:ran"));
}

#[test]
fn with_no_outputs_to_compare_other_bytes_are_not_the_same_behaviour() {
    let Some((_base, sandbox)) =
        project("args = ['--fault=static']\ncontract_check = 'true'\nsmoke_check = 'true'")
    else {
        return;
    };
    sandbox.expect("stagelog run; stagelog replay plan", 3, "gave no outputs to compare");
    for (old, new) in [("static", "silent"), ("silent", "unfilled")] {
        sandbox.edit("stagelog.toml", old, new);
        sandbox.expect("stagelog run; stagelog replay plan", 3, "gave no outputs to compare");
    }
}

fn a_plan_with_one_weight_changed_fails_on(version: u32) {
    let Some((_base, sandbox)) = project_on(version, "") else { return };
    sandbox.edit("stagelog.toml", "same.onnx", "weighted.onnx");
    sandbox.expect("stagelog run; stagelog show plan --stdout", 0, "--maxShapes='input:0':8x4 --noTF32");
    assert_eq!(sandbox.last("engine.checked")["largest_difference"], 0.0);

    // These are the bits of the third weight, 4, and of 8.
    let digest =
        sandbox.ok("sed s/1082130432/1090519040/ candidates/plan/model.plan | tee other.plan | sha256sum");
    sandbox.append(
        "stagelog.toml",
        &format!("reuse_from = {{ path = 'other.plan', sha256 = '{}' }}", &digest[..64]),
    );
    sandbox.expect("stagelog run", 1, "failed its smoke run: y is off in 8 values: value 2 is");
}

#[test]
fn a_plan_with_one_weight_changed_fails_on_tensorrt_10() {
    a_plan_with_one_weight_changed_fails_on(10);
}

#[test]
fn a_plan_with_one_weight_changed_fails_on_tensorrt_11() {
    a_plan_with_one_weight_changed_fails_on(11);
}

#[test]
fn what_tensorrt_11_cannot_be_told_is_refused_before_a_build() {
    let Some((_base, sandbox)) = project_on(11, "precision = 'fp16'") else { return };
    sandbox.expect("stagelog run", 2, "TensorRT 11 has no --fp16").says("convert the model first");
    sandbox.edit("stagelog.toml", "same.onnx", "comma.onnx");
    sandbox.expect("stagelog run", 2, "the input a,b, because its name has the character ,");
    assert_eq!(sandbox.kinds("--kind engine.built"), "");
}
