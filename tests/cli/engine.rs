//! Building and checking engines with the real ONNX Runtime.

use serde_json::json;

use crate::{docker::Base, forge::retell, preflight::on_two_cards, sandbox::Sandbox};

/// An engine stage for one of the toy models, whose candidate is `candidates/NAME`.
pub fn engine(name: &str, model: &str, keys: &str) -> String {
    format!(
        "[stage.{name}]\nkind = 'engine'\nmodel = 'models/{model}.onnx'\nbatch = 8\nout = 'candidates/{name}'\n{keys}\n"
    )
}

#[test]
fn a_build_is_followed_by_both_checks_with_their_evidence_stored() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "compare = 'bytes'")) else { return };
    sandbox.ok("stagelog run");
    assert_eq!(
        sandbox.kinds("--stage a"),
        "stage.started engine.built engine.checked engine.checked stage.finished"
    );
    assert_eq!(sandbox.ok("ls candidates/a"), "config.pbtxt\nmanifest.json\nmodel.onnx\nprofile.json\n");
    let manifest = sandbox.read_json("candidates/a/manifest.json");
    assert_eq!(manifest["engine"]["format"], "optimised ONNX");
    assert_eq!(manifest["engine"]["sha256"], sandbox.ok("sha256sum candidates/a/model.onnx")[..64]);

    let smoke = sandbox.last("engine.checked");
    assert!(smoke["providers"]["CPUExecutionProvider"].as_u64() > Some(0));
    let object = |field: &str| {
        let (folder, name) = smoke[field]["digest"].as_str().unwrap().split_at(2);
        format!(".stagelog/objects/{folder}/{name}")
    };
    let check = "import sys, numpy, onnx; from safetensors.numpy import load_file as load
x, y = load(sys.argv[1])['x'], load(sys.argv[2])['y']
w = onnx.numpy_helper.to_array(onnx.load('models/dense.onnx').graph.initializer[0])
assert x.shape == (8, 4) and len(numpy.unique(x)) == 32 and numpy.allclose(y, (x @ w).clip(0), atol=1e-5)";
    sandbox.ok(&format!("python -c \"{check}\" {} {}", object("probes"), object("results")));
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
    sandbox.expect(&format!("rm -f {}; stagelog verify --objects", object("probes")), 3, "needed by a");
}

#[test]
fn external_weights_are_inputs() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "external", "")) else { return };
    sandbox.ok("stagelog run");
    assert_eq!(sandbox.last("stage.started")["inputs"][1]["path"], "models/external.data");
    sandbox.expect(
        "python $ORACLES/toy_models.py models 1; stagelog status",
        0,
        "input models/external.data changed",
    );
    assert_eq!(sandbox.outcomes("", 0), "a:ran");
    sandbox.expect("rm models/external.data; stagelog run", 2, "models/external.onnx refers to it");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
}

#[test]
fn given_probes_serve_a_model_that_seeded_ones_do_not_suit() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "root", "")) else { return };
    sandbox.expect("stagelog run", 2, "models/root.onnx itself gives NaN in y").says("`ranges`");
    sandbox.ok("python -c \"import numpy, safetensors.numpy as s; s.save_file({'x': numpy.ones((8, 4), 'f4')}, 'ones')\"");
    sandbox.append("stagelog.toml", "probes = 'ones'");
    assert_eq!(sandbox.outcomes("", 0), "a:ran");
    sandbox.edit("stagelog.toml", "batch = 8", "batch = 4");
    sandbox.expect("stagelog run", 2, "is given as F32[8, 4]");
}

#[test]
fn bad_models_and_settings_are_exit_2() {
    let Some(sandbox) = Sandbox::with_models("") else { return };
    sandbox.ok("stagelog init; head -c 2000 models/dense.onnx > models/cut.onnx; : > models/empty.onnx");
    sandbox.ok("echo 'version https://git-lfs.github.com/spec/v1' > models/pointer.onnx");
    let stages = [
        ("cut", ""),
        ("empty", ""),
        ("pointer", ""),
        ("fixed", ""),
        ("same", &format!("sha256 = '{}'", "0".repeat(64))),
        ("dense", "shapes = { X = [4] }"),
        ("dense", "shapes = { x = [5] }"),
        ("dense", "min_shapes = { x = [2] }"),
        ("dense", "backend = 'tensorrt'"),
        ("dense", "backend = 'trtexec'"),
        ("dense", "precision = 'fp16'"),
        ("dense", "timing_cache = 'cache'"),
        ("dense", "image = 'nvcr.io/tensorrt:25'"),
        ("dense", "memory = '2 GiB'"),
        ("dense", "instances = 0"),
        ("dense", "reuse_from = 'old'"),
        ("dense", "require = { free_disk = '5 GB' }"),
        ("dense", "require = { free_disk = { '.' = 200 } }"),
        ("dense", "require = { hots = 'a' }"),
    ];
    for (model, key) in stages {
        sandbox.write("stagelog.toml", engine("a", model, key));
        sandbox.show(&format!("stagelog run > /dev/null # {model}.onnx {key}"));
    }
    sandbox.assert_transcript("engine_refusals");
    assert!(!sandbox.has("candidates/a"));
}

#[test]
fn a_missing_gpu_provider_or_runtime_is_exit_3_and_never_a_cpu_result() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "")) else { return };
    sandbox.expect("CUDA_VISIBLE_DEVICES= stagelog run --device cuda:0", 3, "hint: run this on a GPU host");
    // The host seems to have a card, but this runtime is built for the CPU alone.
    let cards = on_two_cards(&sandbox);
    sandbox.expect(
        &format!("{cards} stagelog run --device cuda:0"),
        3,
        "hint: install 'onnxruntime-gpu[cuda,cudnn]'",
    );

    let bare = "ln -sf $(command -v stagelog) ..; PATH=$SANDBOX stagelog";
    sandbox
        .expect(&format!("{bare} run"), 3, "ONNX Runtime is not installed")
        .says("pip install onnxruntime");
    sandbox.expect(&format!("{bare} doctor"), 0, "pip install onnxruntime");
    sandbox.expect("ORT_DYLIB_PATH=stagelog.toml stagelog run", 3, "ONNX Runtime is not usable");

    // A request for GPUs is one for CUDA.
    sandbox.append("stagelog.toml", "gpus = 1\n");
    sandbox.expect(&format!("{cards} stagelog run"), 3, "cannot use CUDAExecutionProvider");
    sandbox.append("stagelog.toml", "provider = 'tensorrt'");
    sandbox.expect("CUDA_VISIBLE_DEVICES= stagelog run", 3, "there is no GPU cuda:0");
    sandbox.expect(&format!("{cards} stagelog run"), 3, "cannot use TensorrtExecutionProvider");
    assert_eq!(sandbox.kinds("--kind engine.built"), "");
}

#[test]
fn the_runtime_in_the_projects_virtualenv_is_found_unaided_but_not_a_strangers() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "")) else { return };
    sandbox.ok("ln -s $(dirname $(command -v python))/.. .venv; ln -s $(command -v stagelog) ..");
    assert_eq!(sandbox.json("PATH=$SANDBOX stagelog doctor --json")["parts"][1]["present"], true);
    sandbox.ok("export PATH=$SANDBOX; stagelog run; stagelog replay");
    let version = sandbox.ok("python -c 'import onnxruntime; print(onnxruntime.__version__)'");
    sandbox
        .expect(
            "rm -r ~/.config; PATH=$SANDBOX stagelog replay --rebuild",
            3,
            "ONNX Runtime is not installed",
        )
        .says(&format!("pip install onnxruntime=={}`", version.trim()));
}

#[test]
fn a_strangers_engine_stage_cannot_set_variables_on_the_host() {
    let stages = engine("plain", "dense", "") + &engine("loaded", "same", "env = { LD_PRELOAD = '' }");
    let Some(sandbox) = Sandbox::with_models(&stages) else { return };
    sandbox.ok("stagelog run; rm -r ~/.config");
    assert_eq!(sandbox.verdicts("", 3), "plain:identical loaded:not-replayable");
}

#[test]
fn either_check_can_be_a_command_in_the_image_with_its_log_kept() {
    let checks = "image = 'base'\n\
                  contract_check = 'grep max_batch_size $STAGELOG_CANDIDATE/config.pbtxt'\n\
                  smoke_check = 'ls $STAGELOG_ENGINE $STAGELOG_MODEL $STAGELOG_PROBES > /dev/null; echo batch $STAGELOG_BATCH; exit 4'";
    let (Some(base), Some(sandbox)) = (Base::import(), Sandbox::with_models(&engine("a", "dense", checks)))
    else {
        return;
    };
    base.pin_in(&sandbox);
    sandbox.expect("stagelog run", 1, "failed its smoke run: the command exited with code 4");
    let result =
        |event: &serde_json::Value| json!([event["body"]["passed"], sandbox.object(&event["body"]["log"])]);
    let results: Vec<_> = sandbox.events("--kind engine.checked").iter().map(result).collect();
    assert_eq!(json!(results), json!([[true, "max_batch_size: 8\n"], [false, "batch 8\n"]]));

    sandbox.edit("stagelog.toml", "exit 4", "exit 0");
    assert_eq!(sandbox.outcomes("", 0), "base:up-to-date a:reused");
    assert_eq!(sandbox.verdicts("", 0), "base:observed a:identical");
    assert_eq!(sandbox.json("stagelog models --json")["models"][0]["image"]["id"], base.id());
}

#[test]
fn a_first_axis_that_only_looks_like_the_batch_fails_the_contract() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "turned", "shapes = { x = [8] }\n")) else {
        return;
    };
    sandbox.expect("stagelog run", 1, "at batch 1, it gives F32[8, 1] as y").says("`batching = false`");
    sandbox.append("stagelog.toml", "batching = false");
    sandbox.expect("stagelog run; cat candidates/a/config.pbtxt", 0, "max_batch_size: 0");
}

#[test]
fn a_candidate_is_written_through_a_link_of_the_users() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "")) else { return };
    sandbox.ok("mkdir candidates ../big; ln -s ../../big candidates/a; stagelog run; stagelog run --force; stagelog replay");
    assert!(sandbox.path("candidates/a").is_symlink() && sandbox.has("../big/model.onnx"));
}

#[test]
fn a_resume_that_forgets_its_device_does_not_go_on_with_the_cpu() {
    let Some(sandbox) = Sandbox::with_models(&(engine("a", "dense", "") + &engine("b", "same", ""))) else {
        return;
    };
    sandbox.ok("stagelog run a");
    retell(&sandbox, |line| Some(line.replace(r#""provider":"cpu""#, r#""provider":"cuda""#)));
    sandbox.ok("mv .stagelog/objects ../retold/.stagelog; rm -r .stagelog; mv ../retold/.stagelog .");
    sandbox.expect("stagelog run", 2, "candidates/a is for CUDA").says("up-to-date a");
    sandbox.expect(&format!("{} stagelog status", on_two_cards(&sandbox)), 0, "built for another device");
    assert_eq!(sandbox.outcomes("--device cpu", 0), "a:ran b:ran");
}

#[test]
fn a_signed_engine_stage_with_no_output_is_not_replayable() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "")) else { return };
    sandbox.ok("stagelog run");
    retell(&sandbox, |mut line| {
        if let Some(start) = line.find(r#""outputs":[{"#) {
            line.replace_range(start..start + line[start..].find(']')?, r#""outputs":["#);
        }
        Some(line)
    });
    sandbox.expect(
        "cp -R .stagelog/objects ../retold/.stagelog; cd ../retold; stagelog replay",
        3,
        "has one output",
    );
}

#[test]
fn a_smoke_run_that_zeros_would_pass_is_refused_before_the_build() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "zero", "")) else { return };
    sandbox.expect("stagelog run", 2, "so a smoke run would check nothing");
    sandbox.write("stagelog.toml", engine("a", "same", "atol = 1"));
    sandbox.expect("stagelog run", 2, "lower `atol`");
    assert_eq!(sandbox.kinds("--kind engine.built"), "");
}

#[test]
fn tensorrts_provider_is_loaded_with_tf32_off_exactly_for_fp32() {
    let Some(sandbox) = Sandbox::with_models("") else { return };
    // This runtime has no TensorRT, so a preloaded library tells what its process was given.
    let spy = r#"#include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) static void tell(void) {
            const char *value = getenv("NVIDIA_TF32_OVERRIDE");
            FILE *seen = value ? fopen(SEEN, "w") : NULL;
            if (seen) { fputs(value, seen); fclose(seen); }
        }"#;
    sandbox.write("../spy.c", spy);
    sandbox.ok(r#"cc -shared -fPIC -DSEEN="\"$PWD/seen\"" -o ../spy.so ../spy.c"#);
    let run = format!("{} LD_PRELOAD=$SANDBOX/spy.so stagelog run", on_two_cards(&sandbox));
    let on_tensorrt = |model, keys| {
        sandbox.write("stagelog.toml", engine("a", model, &format!("provider = 'tensorrt'\n{keys}")));
    };

    on_tensorrt("dense", "precision = 'tf32'");
    sandbox.expect(&run, 3, "cannot use TensorrtExecutionProvider");
    assert!(!sandbox.has("seen"));
    on_tensorrt("dense", "");
    sandbox.expect(&run, 3, "the package tensorrt");
    assert_eq!(sandbox.read("seen"), "0");

    on_tensorrt("dense", "env = { NVIDIA_TF32_OVERRIDE = '1' }");
    sandbox.expect(&run, 2, "`env` lets TensorRT round to TF32");
    on_tensorrt("weighted", "");
    sandbox.expect(&run, 2, "the input input:0, because its name has the character :");
}
