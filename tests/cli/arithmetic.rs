//! Exact arithmetic gives the same bits with any threads and kernels. The tests themselves are in `tests/exact`.

use crate::sandbox::{Sandbox, has_torch};

const OLDEST_KERNELS: &str = "env $(cat $TESTS/exact/oldest-x86.env) OMP_NUM_THREADS=4";

fn with_package() -> Option<Sandbox> {
    if !has_torch() {
        return None;
    }
    let mut sandbox = Sandbox::new();
    let package = format!("{}/python", env!("CARGO_MANIFEST_DIR"));
    // With several tests at once, threads that wait for each other are slow.
    let variables = [("OMP_NUM_THREADS", "1"), ("OMP_WAIT_POLICY", "passive"), ("PYTHONPATH", &package)];
    sandbox.variables.extend(variables.map(|(name, value)| (name, value.to_owned())));
    Some(sandbox)
}

#[test]
fn the_frozen_vectors_hold_on_the_newest_and_the_oldest_kernels() {
    let Some(sandbox) = with_package() else { return };
    sandbox.ok("$TORCH/python $TESTS/exact/vectors.py");
    sandbox.ok(&format!("{OLDEST_KERNELS} $TORCH/python $TESTS/exact/vectors.py"));
}

#[test]
fn the_core_rounds_correctly_and_what_is_not_covered_is_refused() {
    let Some(sandbox) = with_package() else { return };
    sandbox.ok("cd $TESTS/exact && $TORCH/python -m unittest test_core test_limits");
}

#[test]
fn each_operator_is_accurate_and_depends_on_its_inputs_alone() {
    let Some(sandbox) = with_package() else { return };
    sandbox.ok("$TORCH/python $TESTS/exact/test_operators.py");
}

#[test]
fn five_programs_train_to_one_hash_each() {
    let Some(sandbox) = with_package() else { return };
    sandbox.ok("$TORCH/python $TESTS/exact/test_programs.py");
}

#[test]
fn two_ranks_on_gloo_replay_on_other_kernels() {
    let Some(sandbox) = with_package() else { return };
    sandbox.ok("cp $TESTS/exact/ranks.py .");
    let python = sandbox.ok("echo $TORCH/python");
    let torchrun = format!(
        "{} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2",
        python.trim()
    );
    // A replay gets the recorded variables again, so the script takes its kernels from a file outside the project.
    sandbox.write("../kernels", "ATEN_CPU_CAPABILITY=default");
    let kernels = sandbox.path("../kernels");
    sandbox.write("train.sh", format!("env $(cat {}) {torchrun} ranks.py", kernels.display()));
    sandbox.ok("stagelog record train --exact --in ranks.py --in train.sh --out model.pt -- sh train.sh");
    sandbox.write("../kernels", "");
    assert_eq!(sandbox.verdicts("", 0), "train:identical");
}
