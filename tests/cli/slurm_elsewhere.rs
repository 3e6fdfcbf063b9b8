//! Jobs that go to another cluster than the one that they are submitted from, with the stand-in for Slurm.

use rustix::process::Signal;

use crate::sandbox::Sandbox;

const RUN: &str = "env PATH=$SANDBOX/slurm:$PATH JOBS=$SANDBOX/slurm stagelog run --on slurm";

fn project(command: &str) -> Sandbox {
    let sandbox = Sandbox::with_pipeline(&format!("[stage.work]\nrun = '{command}'\nout = 'done'\n"));
    sandbox.ok("mkdir ../slurm; for name in scontrol sbatch squeue scancel sacct; do ln -s $STANDINS/slurm ../slurm/$name; done");
    sandbox
}

#[test]
fn a_job_that_a_sibling_in_a_federation_takes_is_not_taken_for_cancelled() {
    let sandbox = project("touch done");
    sandbox.ok(RUN);
    assert!(sandbox.kinds("--stage work").ends_with("stage.finished"));
}

#[test]
fn a_job_on_a_named_cluster_is_picked_up_and_cancelled_there() {
    let sandbox = project("touch ../began; sleep 30");
    let first = sandbox.start(&format!("env SBATCH_CLUSTERS=far {RUN}"));
    sandbox.await_file("../began");
    first.signal(Signal::TERM);
    first.wait().says("the jobs go on");
    let name = sandbox.read("../slurm/name");

    sandbox.ok("rm -f ../slurm/asked");
    let second = sandbox.start(RUN);
    sandbox.await_file("../slurm/asked");
    second.signal(Signal::INT);
    second.wait().says("cancelled the jobs");
    assert_eq!(sandbox.read("../slurm/name"), name);
    assert_eq!(sandbox.read("../slurm/state"), "CANCELLED\n");
}
