//! `--exact` is signed, fails on a refusal, and replays on another device than the recorded one.
//!
//! No GPU is at hand. So the record of one is either signed anew, or made by a script that speaks for the hook.

use serde_json::{Value, json};

use crate::{
    docker::Base,
    forge::retell,
    preflight::on_two_cards,
    sandbox::{Sandbox, has_torch},
    services::Service,
    steps::{replayed, with_programs},
};

/// This says "cuda", and seeds nothing. With `AS_GPU`, it saves its tensors as a GPU's would be.
const TRAIN: &str = r#"
import os, stagelog, torch
if os.environ.get("AS_GPU"):
    torch.serialization.register_package(0, lambda _: "cuda:0", lambda *_: None)
print("sees a GPU:", torch.cuda.is_available())
model = torch.nn.Linear(4, 2).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in stagelog.steps(4, state={"model": model, "optimizer": optimizer}, keep_every=2):
    optimizer.zero_grad()
    model(torch.randn(3, 4, device="cuda")).square().mean().backward()
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
"#;

/// Reports as the hook would: the device of its order, or else the GPU in `CARD`. What lies in `$SAYS` takes the
/// place of that report. It leaves what it was given in its log.
const STAND_IN: &str = r#"
order=$(cat "$STAGELOG_CHANNEL/order.json")
echo "$order cards=${CUDA_VISIBLE_DEVICES-all}."
case $order in
    *'"computes_on":"cpu"'*) gpu=null ;;
    *'"computes_on":"cuda:0"'*) gpu='"Placed"' ;;
    *) gpu=${CARD:-null} ;;
esac
if [ -n "${CARD-}" ]; then sees_gpu=true; else sees_gpu=false; fi
report="{\"computed\": {\"gpu\": $gpu, \"sees_gpu\": $sees_gpu}}"
if [ -e "$SAYS" ]; then cat "$SAYS"; else echo "$report"; fi >> "$STAGELOG_CHANNEL/exact.jsonl"
echo result > out
"#;

const REFUSAL: &str = "{\"refused\": \"exact arithmetic does not cover aten.odd (at train.py:12)\"}\n";

/// Returns a sandbox whose pipeline has the stand-in as an exact stage, with more `keys`.
fn with_stand_in(keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let says = sandbox.path("../says");
    let stage = format!("run = 'sh train.sh'\nin = 'train.sh'\nout = 'out'\nenv = {{ SAYS = {says:?} }}");
    sandbox.write("stagelog.toml", format!("[stage.train]\n{stage}\n{keys}\nexact = true\n"));
    sandbox.write("train.sh", STAND_IN);
    sandbox
}

/// Returns what the latest rerun has printed.
fn log_of_rerun(sandbox: &Sandbox) -> String {
    let evidence = sandbox.last("stage.replayed")["evidence"].take();
    sandbox.object(&evidence["stdout"])
}

/// Signs the ledger anew, with one text in place of another.
fn rewrite(sandbox: &Sandbox, old: &str, new: &str) {
    assert!(sandbox.lines().concat().contains(old));
    retell(sandbox, |line| Some(line.replace(old, new)));
    sandbox.ok("mv .stagelog/objects ../retold/.stagelog; rm -r .stagelog; mv ../retold/.stagelog .");
}

fn on(device: &str, sees_gpu: bool, placed: bool) -> Value {
    json!({ "device": device, "placed": placed, "sees_gpu": sees_gpu })
}

#[test]
fn a_training_on_a_gpu_is_audited_on_the_cpu() {
    let Some(sandbox) = has_torch().then(Sandbox::new) else { return };
    sandbox.write("train.py", TRAIN);
    let flags = "--exact --steps --deterministic --device cpu --out model.pt";
    let record = format!("AS_GPU=1 stagelog record train {flags} -- $TORCH/python train.py");
    sandbox.expect(&record, 0, "sees a GPU: False");
    let placed = on("cpu", false, true).to_string();
    rewrite(&sandbox, &placed, &on("NVIDIA H100", true, false).to_string());

    let whole = sandbox.expect("stagelog replay --device cpu", 1, "steps: 4 of 4 checked");
    whole
        .says("exact arithmetic: recorded on NVIDIA H100, replayed on the CPU")
        .says("a replay across devices needs compare = \"content\"");
    assert!(log_of_rerun(&sandbox).contains("sees a GPU: True"));

    rewrite(&sandbox, r#""compare":"bytes""#, r#""compare":"content""#);
    let part = replayed(&sandbox, "--device cpu --steps 0..2", 0);
    assert_eq!(part["verdict"], "spot-checked");
    assert_eq!(
        part["exact"],
        json!({ "recorded": on("NVIDIA H100", true, false), "replayed": on("cpu", true, true) })
    );
    sandbox.ok("stagelog report -o ../report.html");
    assert!(sandbox.read("../report.html").contains("recorded on NVIDIA H100, replayed on the CPU"));
}

#[test]
fn a_stage_without_steps_is_seeded_and_its_threads_are_no_suspect() {
    let Some(sandbox) = has_torch().then(Sandbox::new) else { return };
    let program = "import os, torch\n\
                   open('seeded', 'w').write(str(torch.randn(99).sum().item()))\n\
                   open('loose', 'w').write(os.environ.get('LOOSE', ''))";
    sandbox.write("sum.py", program);
    let flags = "--exact --deterministic --out seeded --out loose";
    sandbox.ok(&format!("LOOSE=1 stagelog record sum {flags} -- $TORCH/python sum.py"));
    assert_eq!(
        sandbox.last("stage.started")["spec"]["exact"],
        json!({ "deterministic": true, "version": 1 })
    );
    assert!(sandbox.events("--kind steps.recorded").is_empty());
    sandbox.expect("stagelog show sum", 0, "computed   exactly, on the CPU");

    let architecture = format!(r#""architecture":"{}""#, std::env::consts::ARCH);
    rewrite(&sandbox, &architecture, r#""architecture":"another""#);
    let stage = replayed(&sandbox, "", 1);
    assert_eq!([&stage["outputs"][0]["verdict"], &stage["outputs"][1]["verdict"]], ["identical", "diverged"]);
    assert!(!stage["environment"].to_string().contains("architecture"), "{stage:#}");
}

#[test]
fn a_refusal_fails_the_stage_although_the_program_has_caught_it() {
    let Some(sandbox) = has_torch().then(Sandbox::new) else { return };
    let program = "import stagelog, torch\n\
                   try: torch.linalg.eigvals(torch.eye(2))\n\
                   except stagelog.NotExactError: open('out', 'w').close()";
    sandbox.write("eigen.py", program);
    let record = "stagelog record eigen --exact --out out -- $TORCH/python eigen.py";
    sandbox.expect(record, 125, "exact arithmetic does not cover aten.").says("(at eigen.py:2)");
    assert!(sandbox.events("--kind stage.finished").is_empty());
}

#[test]
fn a_rerun_with_a_refusal_or_without_exact_arithmetic_says_so() {
    let sandbox = with_stand_in("");
    sandbox.ok("stagelog run");
    sandbox.write("../says", REFUSAL);
    sandbox.expect("stagelog replay", 3, "in its rerun, exact arithmetic does not cover aten.odd");
    sandbox.write("../says", "{\"refu\n");
    sandbox.expect("stagelog replay", 3, "unreadable in exact.jsonl");

    sandbox.write("../says", "");
    sandbox.expect("stagelog replay", 0, "recorded on the CPU, nothing computed exactly in the rerun");
    sandbox.expect("stagelog run --force", 0, "nothing computed under exact arithmetic");
    assert_eq!(sandbox.last("stage.finished")["exact"], Value::Null);
    sandbox.expect("stagelog replay", 0, "when train ran, nothing computed under exact arithmetic");
}

#[test]
fn a_gpus_record_needs_a_gpu_unless_it_is_moved_to_the_cpu() {
    let sandbox = with_stand_in("gpus = 1\nrequire = { gpu_model = 't4' }");
    let cards = on_two_cards(&sandbox);
    sandbox.ok(&format!("{cards} CARD='\"Tesla T4\"' stagelog run"));
    assert_eq!(sandbox.last("stage.finished")["exact"], on("Tesla T4", true, false));

    let no_cards = "CUDA_VISIBLE_DEVICES= stagelog";
    sandbox.expect(&format!("{no_cards} replay"), 3, "it was recorded on Tesla T4").says("--device cpu");
    let moved = format!("{no_cards} replay --device cpu --accept-no-gpu");
    sandbox.expect(&moved, 0, "recorded on Tesla T4, replayed on the CPU");
    assert!(
        log_of_rerun(&sandbox)
            .contains(r#"{"sees_gpu":true,"computes_on":"cpu","stands_in":true}}} cards=."#)
    );

    // A stage that was placed when it was recorded is placed in its replays too.
    sandbox.ok(&format!("{no_cards} run --force --device cpu; {no_cards} replay"));
    assert!(log_of_rerun(&sandbox).contains(r#"{"sees_gpu":false,"computes_on":"cpu","stands_in":true}"#));
}

#[test]
fn a_cpus_record_is_replayed_on_the_chosen_card_or_not_at_all() {
    let sandbox = with_stand_in("");
    sandbox.ok("stagelog run");
    sandbox.run("CUDA_VISIBLE_DEVICES= stagelog replay --device cuda:0").exits(3);

    let replay = format!("{} stagelog replay --device cuda:1", on_two_cards(&sandbox));
    sandbox.expect(&replay, 0, "recorded on the CPU, replayed on Placed");
    assert!(
        log_of_rerun(&sandbox)
            .contains(r#"{"sees_gpu":false,"computes_on":"cuda:0","stands_in":false}}} cards=1."#)
    );
    sandbox.write("../says", "{\"computed\": {\"gpu\": null, \"sees_gpu\": false}}\n");
    sandbox.expect(&replay, 3, "its rerun did not compute on cuda:1");
}

#[test]
fn a_stage_that_is_placed_on_the_cpu_asks_for_no_gpu_in_a_container() {
    let Some(base) = Base::import() else { return };
    let sandbox = with_stand_in("gpus = 1\nimage = 'base'");
    base.pin_in(&sandbox);
    sandbox.ok("stagelog run --device cpu");
    sandbox.expect("stagelog replay train", 0, "recorded on the CPU, replayed on the CPU");
}

#[test]
fn a_stage_that_is_placed_on_the_cpu_asks_slurm_for_no_gpu() {
    let Some(slurm) = Service::slurm() else { return };
    // No node has so many.
    let sandbox = slurm.serve(with_stand_in("gpus = 64"));
    sandbox.ok("stagelog run --on slurm --device cpu");
    rewrite(&sandbox, &on("cpu", false, true).to_string(), &on("Tesla T4", true, false).to_string());
    sandbox.expect("stagelog replay --on slurm --device cpu", 0, "on Tesla T4, replayed on the CPU");
}

#[test]
fn every_way_of_replaying_reruns_under_exact_arithmetic() {
    let sandbox = with_stand_in("");
    sandbox.ok("stagelog run; stagelog snapshot write");
    let exactly = "recorded on the CPU, replayed on the CPU";
    sandbox.expect("stagelog replay --chain", 0, exactly);
    if sandbox.has_namespaces() {
        sandbox.expect("stagelog replay --sealed", 0, exactly);
    }
    // The output stays the same, so only the snapshot's settings can tell.
    sandbox.write("train.sh", "echo result > out");
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox.edit("stagelog.toml", "exact = true", "");
    sandbox.expect("stagelog run; stagelog snapshot check", 1, "exact");
}

#[test]
fn a_resumption_with_other_threads_draws_no_warning() {
    let Some(sandbox) = with_programs() else { return };
    let walk = "stagelog record walk --exact --steps --in faults.py --out out -- python walk.py";
    sandbox.run(&format!("FAULT=die@250 {walk}")).exits(137);
    let resumed = format!("OMP_NUM_THREADS=7 TZ=UTC {walk}");
    sandbox.expect(&resumed, 0, "it resumed at step 200 in another environment ($TZ: none → UTC)");
}

#[test]
fn the_arithmetic_and_its_version_are_part_of_the_spec() {
    let sandbox = with_stand_in("");
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox.edit("stagelog.toml", "exact = true", "exact = false");
    sandbox.expect("stagelog status", 0, "its spec changed: exact");
    sandbox.expect("stagelog record other --device cpu -- true", 125, "--device cpu needs --exact");

    rewrite(&sandbox, r#""exact":{"version":1}"#, r#""exact":{"version":99}"#);
    sandbox.expect("stagelog replay", 3, "version 1 of exact arithmetic, and not version 99");
}

#[test]
fn vary_names_the_operator_that_keeps_exact_arithmetic_from_being_a_cure() {
    let sandbox = Sandbox::new();
    sandbox.write("refusal", REFUSAL);
    let script = r#"echo $OMP_NUM_THREADS > out
        if grep -q '"exact":{' $STAGELOG_CHANNEL/order.json; then cp refusal $STAGELOG_CHANNEL/exact.jsonl; fi"#;
    sandbox.write("train.sh", script);
    sandbox.ok("OMP_NUM_THREADS=1 stagelog record train --steps --in refusal --out out -- sh train.sh");
    let tried = "exact = true was tried, but exact arithmetic does not cover aten.odd (at train.py:12)";
    sandbox.expect("stagelog replay --vary", 1, tried);
    assert_eq!(sandbox.last("stage.replayed")["verdict"], "identical");
}

#[test]
fn an_experiment_that_cannot_be_made_leaves_the_verdict() {
    let sandbox = with_stand_in("");
    sandbox.append("train.sh", "[ -z \"${TZ-}\" ] || echo garbage >> $STAGELOG_CHANNEL/exact.jsonl\n");
    sandbox.ok("stagelog run");
    sandbox.expect("stagelog replay --vary", 3, "its experiments failed, and show nothing");
    assert_eq!(sandbox.last("stage.replayed")["verdict"], "identical");
}

#[test]
fn a_python_that_gets_round_the_hook_fails_the_stage() {
    let Some(sandbox) = has_torch().then(Sandbox::new) else { return };
    sandbox.write("train.py", "import torch; print(torch.ones(3).sum())");
    let command = "sh -c \"$TORCH/python train.py && PYTHONPATH=. $TORCH/python train.py > out\"";
    sandbox.expect(
        &format!("stagelog record train --exact --out out -- {command}"),
        125,
        "PYTHONPATH that lacks",
    );
}
