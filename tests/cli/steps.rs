//! `record --steps` watches an unchanged PyTorch program, and a replay names the step and operator at which it parts.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, has_python, has_torch};

/// Returns a sandbox with the programs of `tests/steps` and `examples/training/steps`.
pub fn with_programs() -> Option<Sandbox> {
    if !has_python() {
        return None;
    }
    let mut sandbox = Sandbox::new();
    sandbox.ok("cp $TESTS/steps/*.py $TESTS/../examples/training/steps/*.py .");
    // With several tests at once, threads that wait for each other are slow.
    sandbox.variables.push(("OMP_NUM_THREADS", "1".to_owned()));
    Some(sandbox)
}

pub fn with_torch() -> Option<Sandbox> {
    if has_torch() { with_programs() } else { None }
}

/// Returns the command that records one of those programs.
pub fn record(flags: &str, program: &str) -> String {
    format!("stagelog record train --steps {flags} --in faults.py --out model.pt -- $TORCH/python {program}")
}

#[track_caller]
pub fn replayed(sandbox: &Sandbox, flags: &str, code: i32) -> Value {
    sandbox.run(&format!("stagelog replay --json {flags}")).exits(code).json()["stages"][0].take()
}

/// Returns the number of the line of `plain.py` that has `text`, as an operator's place.
fn line_with(sandbox: &Sandbox, text: &str) -> String {
    format!("plain.py:{}", sandbox.read("plain.py").lines().position(|line| line.contains(text)).unwrap() + 1)
}

#[test]
fn one_ulp_is_pinned_to_its_step_and_its_tensor() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.ok(&format!("FAULT=ulp@737 {}", record("", "plain.py 1000")));
    assert!(sandbox.events("--kind steps.recorded").len() < 50);
    let stage = replayed(&sandbox, "", 1);
    let steps = &stage["steps"];
    assert_eq!(stage["verdict"], "diverged");
    assert_eq!(
        json!([
            steps["recorded"],
            steps["checked"],
            steps["first_diverging"],
            steps["tensors"],
            steps["operator"]
        ]),
        json!([1000, 738, 737, ["3.bias"], null])
    );
    sandbox.expect("stagelog report -o ../report.html", 0, "1 of 1 stage diverged");
    let page = sandbox.read("../report.html");
    assert!(page.contains("a rerun parts at step 737") && page.contains("steps 0..737 were replayed"));
    assert!(page.contains("<dt>torch seed</dt><dd>0</dd>"));
}

#[test]
fn watching_changes_no_bit_of_an_elaborate_training() {
    let Some(sandbox) = with_torch() else { return };
    sandbox
        .ok(&format!("$TORCH/python elaborate.py; mv model.pt ../unwatched; {}", record("", "elaborate.py")));
    sandbox.ok("cmp model.pt ../unwatched");
    let stage = replayed(&sandbox, "--sealed", 0);
    assert_eq!((&stage["verdict"], &stage["sealed"]), (&json!("identical"), &json!(true)));
    // Two optimizers take four steps each, and the one that calls another counts once.
    assert_eq!(json!([stage["steps"]["checked"], stage["steps"]["first_diverging"]]), json!([8, null]));
}

#[test]
fn an_unseeded_dropout_is_pinned_to_its_module_and_line() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.ok(&record("", "plain.py 3 unseeded"));
    let stage = replayed(&sandbox, "", 1);
    let line = line_with(&sandbox, "mse_loss");
    assert_eq!(
        stage["steps"]["operator"],
        json!({"step": 0, "name": "aten.bernoulli_", "module": "2 (Dropout)", "line": line, "inputs_equal": true, "cause": "seed"})
    );
    assert!(stage["clues"].to_string().contains("torch seed: recorded "), "{stage:#}");
}

#[test]
fn another_batch_order_is_told_from_a_kernel() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.ok(&format!("FAULT=order {}", record("", "plain.py 3")));
    let operator = format!(
        "operator: aten.index in step 0, at {}; its inputs already differed",
        line_with(&sandbox, "mse_loss")
    );
    sandbox.expect("stagelog replay", 1, "first difference: step 0: 0.weight").says(&operator);
}

#[test]
fn a_sum_that_depends_on_threads_is_pinned_to_its_step() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.ok(&format!("OMP_NUM_THREADS=2 {}", record("", "plain.py 1 long-sum")));
    let stage = replayed(&sandbox, "--threads 1", 1);
    let operator = &stage["steps"]["operator"];
    assert_eq!((&operator["name"], &operator["cause"]), (&json!("aten.sum"), &json!("kernel")), "{stage:#}");
    assert_eq!(operator["line"], line_with(&sandbox, "noise.sum"));
    assert!(stage["clues"].to_string().contains("threads: recorded 2, replayed 1"), "{stage:#}");
}

/// Has nothing that `--vary` compares, so only the pair of reruns takes time.
const LATE_DRAW: &str = "
import os, torch
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], 0.1)
for step in range(9):
    own = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)) if step == 6 else 0)
    (weight * torch.rand(4, generator=own)).sum().backward()
    optimizer.step()
";

#[test]
fn a_pair_of_reruns_narrows_a_later_step_down_to_its_operator() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.write("late.py", LATE_DRAW);
    sandbox.ok("stagelog record train --steps -- $TORCH/python late.py");
    sandbox
        .expect("stagelog replay --vary", 1, "first difference: step 6: parameter 0")
        .says("operator: aten.rand in step 6, at late.py:8; its inputs were equal and it drew");
}

#[test]
fn a_deterministic_stage_is_seeded_and_only_each_nth_step_has_a_digest() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.write("unseeded.py", "import random, numpy\nopen('draws', 'w').write(f'{random.random()} {numpy.random.rand()}')\nimport plain");
    sandbox.edit("plain.py", "torch.manual_seed(0)", "assert torch.are_deterministic_algorithms_enabled()");
    sandbox.write(
        "stagelog.toml",
        format!(
            "[stage.train]\nrun = '{} unseeded.py 25'\nin = ['unseeded.py', 'plain.py', 'faults.py']\nout = ['draws', 'model.pt']\nsteps = 10\ndeterministic = true",
            sandbox.ok("printf $TORCH/python")
        ),
    );
    sandbox.ok("stagelog run");
    let mut digested = Vec::new();
    for event in
        sandbox.events("--kind steps.recorded").iter().filter(|event| event["body"]["digests"].is_object())
    {
        let chunk: Value = serde_json::from_str(&sandbox.object(&event["body"]["digests"])).unwrap();
        digested.extend(chunk["steps"].as_array().unwrap().iter().map(|step| step[1]["number"].clone()));
    }
    assert_eq!(digested, [0, 9, 19]);
    sandbox.expect("stagelog replay", 0, "steps: 20 of 25 checked (80%)");
    sandbox.expect("stagelog replay --sample 1", 3, "it kept no states");
}

#[test]
fn an_unchanged_trainer_is_watched_and_replayed() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.ok(&record("", "trainer.py"));
    sandbox.expect("stagelog replay", 0, "identical").says("steps: 21 of 21 checked");
}

#[test]
fn a_run_with_no_step_says_so_and_an_existing_sitecustomize_still_runs() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.write("site/sitecustomize.py", "WORD = 'theirs'");
    sandbox.write("idle.py", "import sitecustomize; open('o', 'w').write(sitecustomize.WORD)");
    let command = "PYTHONPATH=site stagelog record idle --steps --in site --out o -- python idle.py";
    sandbox.expect(command, 0, "warning: stage idle: no step was seen");
    assert_eq!(sandbox.read("o"), "theirs");

    let ended =
        sandbox.expect("stagelog replay --json", 0, "the steps of idle were not checked: no step was seen");
    assert_eq!(ended.json()["stages"][0]["steps"]["checked"], 0);
    sandbox.expect("stagelog replay --sample 1", 3, "no step was seen");
    sandbox.expect("stagelog status", 0, "steps: not checked");
}

#[test]
fn bad_settings_are_refused_with_their_cure() {
    let sandbox = Sandbox::with_pipeline("stage.a = { run = 'touch o', out = 'o', steps = 0 }");
    sandbox.expect("stagelog run", 2, "`steps` is true, false, or how many");
    sandbox.edit("stagelog.toml", "0", "false");
    sandbox.expect("stagelog run; stagelog replay --sample 1", 2, "record it with --steps");
    sandbox.expect("stagelog replay --steps 5..5", 2, "must be the greater");
    sandbox.expect("stagelog replay --steps 5-9", 2, "as in 700..800");
    sandbox.edit("stagelog.toml", "false", "true");
    sandbox.expect("stagelog status", 0, "stale").says("steps");
}
