//! The variables that steer NumPy and MKL.

use crate::sandbox::{Sandbox, has_python};

#[test]
fn deterministic_holds_numpy_to_its_baseline_with_no_warning() {
    let stage = "[stage.a]\nrun = 'python -W error features.py > a'\nin = 'features.py'\nout = 'a'\ndeterministic = true\n";
    let Some(sandbox) = has_python().then(|| Sandbox::with_pipeline(stage)) else { return };
    sandbox.write(
        "features.py",
        "from numpy._core._multiarray_umath import __cpu_dispatch__ as optional, __cpu_features__ as on\n\
         print([name for name in optional if on[name]])",
    );
    assert_eq!(sandbox.ok("stagelog run >&2; cat a"), "[]\n");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_stage_that_was_recorded_with_the_value_that_numpy_warns_of_stays_up_to_date() {
    let stage = "[stage.a]\nrun = 'touch a'\nout = 'a'\ndeterministic = true\n";
    let sandbox = Sandbox::with_pipeline(&format!("{stage}env = {{ NPY_ENABLE_CPU_FEATURES = 'SSE2' }}"));
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox.write("stagelog.toml", stage);
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date");
    sandbox.ok("stagelog run --force; stagelog snapshot check");
    sandbox.append("stagelog.toml", "env = { NPY_ENABLE_CPU_FEATURES = 'AVX2' }");
    assert_eq!(sandbox.outcomes("", 0), "a:ran");
}

#[test]
fn what_decides_how_many_threads_mkl_uses_is_recorded_and_replayed() {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "MKL_DYNAMIC=FALSE OMP_THREAD_LIMIT=3 stagelog record a --out a -- sh -c 'echo $MKL_DYNAMIC $OMP_THREAD_LIMIT > a'",
    );
    assert_eq!(sandbox.last("stage.started")["environment"]["variables"]["MKL_DYNAMIC"], "FALSE");
    sandbox.expect("MKL_DYNAMIC=TRUE stagelog replay", 0, "identical");
}
