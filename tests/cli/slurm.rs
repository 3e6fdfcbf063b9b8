//! `run` and `replay` on a real Slurm of two nodes.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::json;

use crate::{
    sandbox::{Running, Sandbox, until},
    services::Service,
    spot_checks::await_state,
    steps::with_programs,
    turnstile::turnstile,
};

/// It waits while `$SANDBOX/hold` is there, and counts its starts.
fn held(name: &str, sandbox: &Sandbox, keys: &str) -> String {
    let run = format!("{} > /dev/null; echo 1 > {name}", turnstile(sandbox, name));
    sandbox.write(&format!("hold-{name}"), run);
    format!("stage.{name} = {{ run = 'sh hold-{name}', in = 'hold-{name}', out = '{name}'{keys} }}\n")
}

fn start_held(sandbox: &Sandbox, command: &str, names: &[&str]) -> Running {
    sandbox.ok("touch ../hold; rm -f ../*.began");
    let running = sandbox.start(&format!("stagelog {command} --on slurm --json"));
    for name in names {
        sandbox.await_file(&format!("../{name}.began"));
    }
    running
}

fn mishaps(report: &serde_json::Value) -> Vec<&str> {
    report["stages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|stage| stage["job"]["mishap"].as_str().unwrap_or(""))
        .collect()
}

#[test]
fn stages_run_as_jobs_that_wait_for_each_other_with_their_resources_and_profiles() {
    let Some(slurm) = Service::slurm() else { return };
    let sandbox = slurm.serve(Sandbox::with_pipeline(
        r#"slurm = { time = "5m" }
        stage.a = { run = "sleep 2; echo said; cp seed a", in = "seed", out = "a", slurm = { cpus = 2, memory = "300MiB", partition = "second" } }
        stage."b, 100% 'odd'" = { run = "cp a b", in = "a", out = "b" }
        stage.bad = { run = "exit 7", after = "a", out = "bad" }
        stage.last = { run = "cp bad last", in = "bad", out = "last" }"#,
    ));
    let ran = sandbox
        .run("echo 1 > seed; stagelog run --on slurm --json --sbatch=--comment=mine")
        .exits(1)
        .says("a | said");
    assert_eq!(ran.stages("outcome"), "a:ran b, 100% 'odd':ran bad:failed last:blocked");
    let asked = sandbox.ok("squeue -h -t all -S i -o '%C %m %l %P %k' | head -2");
    assert_eq!(asked, "2 300M 5:00 second mine\n1 500M 5:00 all mine\n");
    let events = sandbox.events("--stage a");
    assert_eq!(events[0]["body"]["environment"]["slurm"]["nodes"], "n2");
    assert_eq!(events[0]["run"], ran.json()["run"]);
    let profile = &sandbox.events("--kind profile.attached")[0]["body"];
    assert_eq!((&profile["stage"], &profile["steps"][0]["tasks"]), (&json!("a"), &json!(1)));
    assert!(!sandbox.has(".stagelog-jobs"));

    // The jobs share a spool, and so see what those before them did.
    sandbox.edit("stagelog.toml", "exit 7", "touch bad");
    assert_eq!(
        sandbox.outcomes("--on slurm --spool ../spool", 0),
        "a:up-to-date b, 100% 'odd':up-to-date bad:ran last:ran"
    );
    sandbox.ok("stagelog push ../spool; stagelog verify --objects");
    assert!(!sandbox.run("stagelog run --on slurm").exits(0).stderr.contains("submitted"));

    sandbox.expect("stagelog run a --force --on slurm --sbatch=--partition=none", 3, "Invalid partition");
    sandbox.expect("stagelog run --sbatch=--qos=x", 2, "needs --on slurm");
    sandbox.expect("stagelog doctor", 0, "cluster test");
    sandbox.edit("stagelog.toml", r#"out = "b""#, r#"out = "b", gpus = 1"#);
    sandbox.expect("stagelog run --on slurm", 3, "gres");

    // Each point of a sweep is a job, which gets the values that are tried.
    sandbox.write("params.yaml", "lr: 1\n");
    sandbox.write(
        "stagelog.toml",
        "stage.p = { matrix.n = [1, 2], params = 'lr', run = 'cp params.yaml p{{n}}', out = 'p{{n}}', memory = '70MiB' }",
    );
    assert_eq!(sandbox.outcomes("--on slurm --set lr=5", 0), "p@1:ran p@2:ran");
    assert_eq!(sandbox.ok("cat p1 p2 params.yaml"), "lr: 5\nlr: 5\nlr: 1\n");
    assert_eq!(sandbox.ok("squeue -h -t all -S i -o %m | tail -2"), "70M\n70M\n");
}

#[test]
fn a_restarted_command_picks_its_jobs_up_and_ctrl_c_cancels_them() {
    let Some(slurm) = Service::slurm() else { return };
    let sandbox = slurm.serve(Sandbox::new());
    sandbox.write("stagelog.toml", held("a", &sandbox, "") + &held("b", &sandbox, ", after = 'a'"));
    for (command, field, word) in [("run", "outcome", "ran"), ("replay", "verdict", "identical")] {
        let first = start_held(&sandbox, command, &["a"]);
        sandbox.expect(&format!("stagelog {command} --on slurm --json"), 3, "another stagelog is watching");
        first.signal(Signal::KILL);
        first.wait();
        let second = sandbox.start(&format!("stagelog {command} --on slurm --json 2> ../said"));
        until("the pick-up", || sandbox.has("../said") && sandbox.read("../said").contains("picked up"));
        sandbox.ok("rm ../hold");
        assert_eq!(second.wait().exits(0).stages(field), format!("a:{word} b:{word}"));
        assert_eq!(sandbox.ok("cat ../*.began; rm ../said"), "\n\n", "each began once");
    }

    for (command, began, code) in [("replay", &["a", "b"][..], 3), ("run --force", &["a"], 1)] {
        let running = start_held(&sandbox, command, began);
        until("both jobs", || sandbox.ok("squeue -h -r").lines().count() == 2);
        running.signal(Signal::INT);
        assert_eq!(mishaps(&running.wait().exits(code).json()), ["cancelled"; 2]);
        assert_eq!(sandbox.ok("squeue -h"), "");
    }
    assert_eq!(sandbox.last("stage.failed")["cause"], "interrupted");
    assert_eq!(sandbox.events("--stage a --kind stage.failed").len(), 1);
}

#[test]
fn a_lost_node_a_time_limit_and_a_cancellation_are_no_divergence() {
    let Some(slurm) = Service::slurm() else { return };
    let sandbox = slurm.serve(Sandbox::new());
    let stages =
        [("lost", "partition = 'second', cpus = 2"), ("late", "time = '7m'"), ("dropped", "time = '8m'")];
    let pipeline = stages.map(|(name, asked)| held(name, &sandbox, &format!(", slurm = {{ {asked} }}")));
    sandbox.write("stagelog.toml", pipeline.concat());
    sandbox.ok("stagelog run");
    let job = |limit| format!("$(squeue -h -o '%A %l' | sed -n 's/ {limit}//p')");
    let upset = format!(
        "scontrol update node=n2 state=down reason=test; scontrol update job={} endtime=now+1; scancel {}",
        job("7:00"),
        job("8:00")
    );

    let replay = start_held(&sandbox, "replay", &["lost", "late", "dropped"]);
    sandbox.ok(&upset);
    let replayed = replay.wait().exits(3).says("lost its node");
    assert_eq!(replayed.stages("verdict"), "lost:not-replayable late:not-replayable dropped:not-replayable");
    assert_eq!(mishaps(&replayed.json()), ["node-lost", "timed-out", "cancelled"]);

    sandbox.ok("scontrol update node=n2 state=resume");
    let run = start_held(&sandbox, "run --force lost", &["lost"]);
    sandbox.ok("scontrol update node=n2 state=down reason=test");
    assert_eq!(mishaps(&run.wait().exits(3).json()), ["node-lost"]);
    // This node is only said to be down, so its job may still have had the time to sign its own end.
    let has_signed_itself = sandbox.last("stage.failed")["cause"] == "interrupted";
    sandbox.expect(
        "stagelog status lost",
        0,
        if has_signed_itself { "was interrupted" } else { "lost its node" },
    );
}

#[test]
fn twenty_stages_replay_across_two_nodes_from_s3_as_they_do_here() {
    let Some((slurm, s3)) = Service::slurm().zip(Service::s3()) else { return };
    let stage = |n: u32| {
        let (command, compare) = match n {
            7 => ("date +%N", "'bytes'"),
            11 => ("date +%N", "'observed'"),
            13 => ("echo 1.0000000$(date +%N)", "{ rtol = 1e-6 }"),
            _ => ("sha256sum", "'bytes'"),
        };
        let input = format!("{}.json", n - 1);
        let output = format!("{n}.json");
        format!(
            "stage.s{n} = {{ run = 'echo said; {command} < {input} > {output}', in = '{input}', out = '{output}', compare = {compare} }}\n"
        )
    };
    let sandbox = s3.serve(slurm.serve(Sandbox::with_pipeline(&(1..=20).map(stage).collect::<String>())));
    sandbox.ok("echo 0 > 0.json; stagelog init > founder.key; stagelog store s3://lab/objects; stagelog run");
    let here = sandbox.verdicts("", 1);
    assert!(
        ["s6:identical", "s7:diverged", "s11:observed", "s13:within-tolerance"]
            .iter()
            .all(|part| here.contains(part)),
        "{here}"
    );

    sandbox.ok("rm -rf .stagelog/objects/* *.json");
    assert_eq!(sandbox.verdicts("--on slurm", 1), here);
    let reruns = sandbox.events("--kind stage.replayed").split_off(20);
    let nodes: BTreeSet<_> =
        reruns.iter().filter_map(|event| event["body"]["environment"]["slurm"]["nodes"].as_str()).collect();
    assert_eq!(nodes, ["n1", "n2"].into());
    assert_eq!(sandbox.ok("squeue -h -t all -o %F | sort -u").lines().count(), 1, "they were one array");
    sandbox.ok("stagelog verify --objects; stagelog export s3://lab/site");

    let auditor = s3.serve(slurm.serve(Sandbox::new()));
    let theirs =
        format!("s1 s7 --on slurm --from s3://lab/site --trust {}", sandbox.path("founder.key").display());
    assert_eq!(auditor.verdicts(&theirs, 3), "s1:not-replayable s7:not-replayable");
    assert_eq!(auditor.verdicts(&format!("{theirs} --allow-commands"), 1), "s1:identical s7:diverged");
}

#[test]
fn a_job_that_was_queued_for_earlier_inputs_or_settings_gives_no_stale_success() {
    let Some(slurm) = Service::slurm() else { return };
    let sandbox = slurm.serve(Sandbox::new());
    let first = "stage.a = { run = 'cp seed a', in = 'seed', out = 'a' }\nstage.c = { run = 'cp b c', in = 'b', out = 'c' }\n";
    sandbox.write("stagelog.toml", format!("{first}{}", held("b", &sandbox, ", after = 'a'")));
    sandbox.ok("echo 1 > seed");
    let running = start_held(&sandbox, "run", &["b"]);
    until("the last job", || sandbox.ok("squeue -h").lines().count() == 2);
    running.signal(Signal::TERM);
    running.wait();
    sandbox.expect("echo 2 > seed; stagelog run b --on slurm", 3, "on earlier inputs");

    sandbox.edit("stagelog.toml", "cp b c", "cp a c");
    sandbox.ok("rm ../hold");
    until("the jobs' end", || sandbox.ok("squeue -h").is_empty());
    assert!(sandbox.has("b") && !sandbox.has("c"));
    sandbox.expect("stagelog run --on slurm --sbatch=--bogus", 3, "unrecognized option");
}

#[test]
fn a_requeued_training_resumes_and_its_spans_are_checked_as_jobs() {
    let (Some(slurm), Some(sandbox)) = (Service::slurm(), with_programs()) else { return };
    let sandbox = slurm.serve(sandbox);
    // The first job hangs, and leaves a mark that keeps the second from it. A replay has no `FIRST`.
    sandbox.write(
        "walk.sh",
        "if [ \"$FIRST\" ] && mkdir \"$FIRST\"; then export FAULT=hang@450; fi; python walk.py",
    );
    sandbox.write("stagelog.toml", "stage.walk = { run = 'sh walk.sh', in = ['walk.sh', 'walk.py', 'faults.py'], out = 'out', steps = true }");
    let running = sandbox.start("env FIRST=../first stagelog run --on slurm --sbatch=--requeue");
    await_state(&sandbox, 400);
    sandbox.ok("job=$(squeue -h -o %i); scontrol requeue $job");
    // A node refuses a job that starts again within the second in which it was ended.
    until("the first job's end", || sandbox.ok("squeue -h -o %T") == "PENDING\n");
    std::thread::sleep(std::time::Duration::from_millis(1100));
    // Slurm holds a requeued job back for two minutes, unless it is told otherwise.
    until("the second job", || {
        sandbox.run("scontrol update jobid=$(squeue -h -o %i) starttime=now");
        sandbox.events("--kind stage.started").len() == 2
    });
    running.wait().exits(0).says("walk resumes at step 400");

    sandbox
        .expect("stagelog replay --on slurm --steps 300..500", 0, "submitted 3 reruns")
        .says("200 of 1000")
        .says("resumed at step 400 and holds across that");
    assert_eq!(sandbox.verdicts("", 0), "walk:identical");
}
