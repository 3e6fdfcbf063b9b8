//! `--backend` and `--device`, for the stages that compute features.

use crate::{
    preflight::on_two_cards,
    sandbox::{Sandbox, has_python, has_torch},
};

/// `STAGELOG_TEST_SEED` gives other windows, and a failure names its seed.
fn assert_exact(backend: &str) {
    let seed = std::env::var("STAGELOG_TEST_SEED").unwrap_or_else(|_| "1".to_owned());
    let agreed = Sandbox::new().ok(&format!("python $ORACLES/exact_means.py {seed} --backend {backend}"));
    assert_eq!(agreed, format!("2809 values are exact with {backend} on cpu\n"));
}

#[test]
fn native_means_equal_exact_integer_sums() {
    if has_python() {
        assert_exact("native");
    }
}

#[test]
fn torch_means_equal_exact_integer_sums() {
    if has_torch() {
        assert_exact("torch");
    }
}

#[test]
fn a_backend_is_environment_and_no_part_of_a_stages_identity() {
    let Some(sandbox) = has_torch().then(Sandbox::with_pump_data) else { return };
    sandbox.ok("stagelog run; stagelog snapshot write; stagelog run --force --backend torch; stagelog snapshot check");
    sandbox.expect("stagelog show features", 0, "computed   torch on cpu");
    assert!(!sandbox.outcomes("--backend native", 0).contains(":ran"));
    sandbox.expect("stagelog doctor", 0, "lib/libtorch.so");
}

#[test]
fn a_sum_that_overflows_is_refused_alike_by_both() {
    let Some(sandbox) = has_torch().then(Sandbox::with_pump_data) else { return };
    sandbox.ok("stagelog run; cp -R rig edited; sed -i '3s/[0-9.]\\+/1e308/g' edited/flow.txt");
    sandbox.edit("stagelog.toml", "path = \"rig\"", "path = \"edited\"");
    for backend in ["native", "torch"] {
        sandbox.expect(
            &format!("stagelog run --backend {backend}"),
            2,
            "flow.txt: the sum of a window of row 2 is too large",
        );
    }
}

#[test]
fn a_gpu_that_libtorch_cannot_use_is_never_replaced_by_the_cpu() {
    let Some(sandbox) = has_torch().then(Sandbox::with_pump_data) else { return };
    // No real card has this id, so it holds on a GPU host too.
    let cards = format!("{} export CUDA_VISIBLE_DEVICES=GPU-b;", on_two_cards(&sandbox));
    sandbox.expect(
        &format!("{cards} stagelog run --device cuda:0"),
        3,
        "the torch worker cannot compute on cuda:0",
    );
    assert_eq!(sandbox.kinds("--stage features"), "stage.failed");

    sandbox.ok(&format!("{cards} stagelog run --device cuda:0 --backend native"));
    sandbox.expect("stagelog show features", 0, "computed   native on cpu");
    sandbox.expect(&format!("{cards} stagelog replay features --device cuda:0"), 3, "not-replayable");
}

#[test]
fn a_worker_that_is_absent_or_dies_is_exit_3_and_leaves_no_output() {
    let sandbox = Sandbox::with_pump_data();
    let run = "PATH=/usr/bin:/bin ../stagelog run --backend torch";
    sandbox.expect(&format!("cp $(command -v stagelog) ..; {run}"), 3, "--features torch");
    sandbox.write("../stagelog-torch", "#!/bin/sh\necho /lib/libtorch.so; echo CUDA out of memory >&2\n");
    sandbox.expect(
        &format!("chmod +x ../stagelog-torch; {run}"),
        3,
        "the torch worker ended: CUDA out of memory",
    );
    assert!(!sandbox.has("prepared/pump.safetensors"));
}
