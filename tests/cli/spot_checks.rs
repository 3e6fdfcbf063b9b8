//! A loop keeps whole states, resumes from them, and is audited span by span.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    docker::Base,
    sandbox::{Sandbox, until},
    steps::{record, replayed, with_programs, with_torch},
};

const WALK: &str = "stagelog record walk --steps --in faults.py --out out -- python walk.py";

fn walk_with(fault: &str) -> Option<Sandbox> {
    let sandbox = with_programs()?;
    sandbox.ok(&format!("FAULT={fault} {WALK}"));
    Some(sandbox)
}

/// Returns the first step of each span that has this verdict.
fn spans(stage: &Value, verdict: &str) -> Vec<u64> {
    let all = stage["steps"]["spans"].as_array().unwrap().iter();
    all.filter(|span| span["verdict"] == verdict).map(|span| span["from"].as_u64().unwrap()).collect()
}

/// Waits until a state from which a run could resume at `step` is signed.
pub fn await_state(sandbox: &Sandbox, step: u64) {
    let signed = || sandbox.run("stagelog log --json --kind steps.recorded").stdout;
    until("the kept state", || signed().contains(&format!(r#""step":{step},"#)));
}

#[test]
fn a_passed_span_is_spot_checked_and_never_identical() {
    let Some(sandbox) = walk_with("none") else { return };
    let ended = sandbox.run("stagelog replay --steps 150..250 --sealed --json").exits(0);
    let ended = ended.says("warning: 800 of the 1000 steps of walk were not checked");
    assert!(!ended.stdout.contains("identical"), "{ended}");
    let stage = ended.json()["stages"][0].take();
    assert_eq!((&stage["verdict"], &stage["steps"]["checked"]), (&json!("spot-checked"), &json!(200)));
    assert_eq!(spans(&stage, "spot-checked"), [100, 200]);

    sandbox.ok("stagelog key new --key ../bo.pem > bo.key; stagelog key add bo.key --role auditor,log
        stagelog replay --steps 100..300 --key ../bo.pem --allow-commands");
    for (how, code, words) in [
        ("", 4, "found it spot-checked"),
        ("coverage = 0.3", 4, "only 200 of 1000"),
        ("coverage = 0.2", 0, "did: bo"),
    ] {
        sandbox.write("policy.toml", format!("keys.bo = 'bo.key'\n[stage.walk]\nreplays = 1\n{how}"));
        sandbox.expect("stagelog verify --policy policy.toml", code, words);
    }

    sandbox.expect("stagelog replay --steps 0..1000", 0, "spot-checked   walk").says("1000 of 1000");
    sandbox.expect("stagelog replay --steps 900..1001", 2, "walk has only the steps 0..1000");
    sandbox.expect("stagelog report -o ../report.html", 0, "had only spot checks");
    assert_eq!(sandbox.verdicts("", 0), "walk:identical");
}

#[test]
fn a_swap_fails_in_its_span_and_no_other_wherever_in_the_state_it_hides() {
    for (fault, step, name) in
        [("swap@450", 450, "walk"), ("list@450", 499, "peaks"), ("log@450", 499, "out/log.csv")]
    {
        let Some(sandbox) = walk_with(fault) else { return };
        let stage = replayed(&sandbox, "--steps 300..600", 1);
        assert_eq!(spans(&stage, "diverged"), [400], "{stage:#}");
        assert_eq!(spans(&stage, "spot-checked"), [300, 500]);
        assert_eq!(
            json!([stage["steps"]["first_diverging"], stage["steps"]["ends"]]),
            json!([step, "spot-checked"])
        );
        assert!(stage["steps"]["tensors"].to_string().contains(name), "{stage:#}");
        sandbox.expect(
            "stagelog status",
            0,
            "200 spot-checked (20%) by 1 signer, and 0% without the run's own; failed: 400..500",
        );
    }
}

#[test]
fn every_spot_check_includes_the_start_and_the_end() {
    for (fault, reason) in [
        ("start", "its first kept state does not follow from the inputs"),
        ("end", "its outputs do not follow from its last kept state"),
    ] {
        let Some(sandbox) = walk_with(fault) else { return };
        let stage = replayed(&sandbox, "--steps 500..600", 1);
        assert_eq!((spans(&stage, "spot-checked"), &stage["reason"]), (vec![500], &json!(reason)));
        assert!(["diverged", "not-replayable"].contains(&stage["outputs"][0]["verdict"].as_str().unwrap()));
    }
}

#[test]
fn a_tolerance_on_the_outputs_gives_a_span_none() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.edit(
        "walk.py",
        "+ faults.is_planted(\"swap\", step)",
        "+ 1e-12 * faults.is_planted(\"swap\", step)",
    );
    sandbox.edit("walk.py", "out/result", "out/result.csv");
    sandbox.edit("walk.py", "{step} {walk.place + faults.is_planted('end')} {peaks}", "place\\n{walk.place}");
    sandbox.ok(&format!("FAULT=swap@450 {}", WALK.replace("--steps", "--steps --compare atol=1e-6")));
    sandbox.expect("stagelog replay", 0, "within-tolerance").says("part from the record at step 450");
    assert_eq!(spans(&replayed(&sandbox, "--steps 400..500", 1), "diverged"), [400]);

    sandbox.edit("walk.py", "{walk.place}", "{walk.place + 1e-9 * faults.is_planted('end')}");
    sandbox.ok(&format!("FAULT=end {}", WALK.replace("--steps", "--steps --compare atol=1e-6")));
    sandbox.expect("stagelog replay --steps 0..1", 1, "only within a tolerance");
}

#[test]
fn the_samples_of_several_auditors_add_up_and_only_theirs_state_a_chance() {
    let Some(sandbox) = walk_with("none") else { return };
    let own = sandbox.expect("stagelog replay --sample 2 --seed 1", 0, "by the run's own signer");
    assert!(!own.stdout.contains("chance"), "{own}");

    sandbox.ok("stagelog export ../site; stagelog key show > ../founder.key; mkdir ../auditor");
    let as_auditor = "cd ../auditor; export HOME=$PWD";
    sandbox.ok(&format!("{as_auditor}; stagelog key new; stagelog key show > ../auditor.key"));
    let replay = "stagelog replay --from ../site --trust ../founder.key --allow-commands --sample 3";
    sandbox.expect(
        &format!("{as_auditor}; {replay} --seed 2 --verdicts ../signed"),
        0,
        "the chance that they miss it is 70%",
    );
    sandbox.ok(
        "stagelog key add ../auditor.key --name auditor --role auditor; stagelog append --signed ../signed",
    );

    let mut passed = std::collections::BTreeSet::new();
    for event in sandbox.events("--kind stage.replayed") {
        passed.extend(spans(&event["body"], "spot-checked"));
    }
    assert!(passed.len() > 3, "{passed:?}");
    let standing = sandbox.json("stagelog status --json")["stages"][0]["steps"].take();
    assert_eq!((&standing["spot_checked"], &standing["signers"]), (&json!(passed.len() * 100), &json!(2)));
    sandbox.ok("stagelog report -o ../report.html");
    assert!(sandbox.read("../report.html").contains(standing["summary"].as_str().unwrap()));

    let seed = || {
        sandbox.json(&format!("{as_auditor}; {replay} --json"))["stages"][0]["steps"]["sample"]["seed"].take()
    };
    assert_ne!(seed(), seed());
}

#[test]
fn a_state_is_checked_against_its_signed_digest_and_outlasts_gc() {
    let Some(sandbox) = walk_with("none") else { return };
    sandbox.ok("stagelog gc --keep-runs 1 --keep-within 0; stagelog verify --objects");
    let events = sandbox.events("--kind steps.recorded");
    let mut states = events.iter().flat_map(|event| event["body"]["states"].as_array().into_iter().flatten());
    let digest = states.find(|state| state["step"] == 300).unwrap()["values"]["digest"].as_str().unwrap();
    let object = format!(".stagelog/objects/{}/{}", &digest[..2], &digest[2..]);
    sandbox.ok(&format!("chmod u+w {object}"));
    sandbox.damage(&object);
    sandbox.expect("stagelog replay --steps 300..400", 4, "the state before step 300");
    sandbox.ok("stagelog replay --steps 500..600");
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_as_one_that_was_not() {
    let Some(sandbox) = walk_with("none") else { return };
    sandbox.ok("mv out ../unbroken; rm -r .stagelog");
    sandbox.run(&format!("FAULT=die@250 {WALK}")).exits(137);
    for (signal, step) in [(Signal::KILL, 500), (Signal::TERM, 700)] {
        let running = sandbox.start(&format!("env FAULT=hang@{} {WALK}", step + 50));
        await_state(&sandbox, step);
        running.signal(signal);
        running.wait().says("walk resumes at step");
        sandbox.await_no_stage();
    }
    sandbox.expect(WALK, 0, "walk resumes at step 700");
    sandbox.ok("diff -r out ../unbroken; stagelog verify --objects");
    sandbox.expect("stagelog replay", 0, "identical").says("1000 of 1000");
    let checked = sandbox.expect("stagelog replay --steps 0..1000", 0, "1000 of 1000");
    checked.says("resumed at step 200, 500, 700 and holds across that");

    // The steps before a resumption are rerun with its span, and do not count for it.
    let checked = sandbox.expect("stagelog replay --steps 500..600", 0, "100 of 1000");
    checked.says("resumed at step 200, 700, and the span from there was not checked");
}

#[test]
fn other_work_and_a_forced_run_start_from_step_0() {
    let Some(sandbox) = with_programs() else { return };
    let forced = WALK.replace("--steps", "--steps --force");
    let collected = format!("stagelog gc --keep-within 0; {WALK}");
    for script in [&format!("echo >> faults.py; {WALK}"), &forced, &collected] {
        sandbox.run(&format!("FAULT=die@250 {WALK}")).exits(137);
        let ended = sandbox.run(script).exits(0);
        assert!(!ended.stderr.contains("resumes"), "{ended}");
    }
    let again = sandbox.run(WALK).exits(0);
    assert!(!again.stderr.contains("resumes"), "{again}");
}

#[test]
fn a_script_that_goes_on_after_its_training_was_stopped_does_not_fail_the_span() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.ok(&WALK.replace("python walk.py", "sh -c 'python walk.py; python walk.py; touch out/done'"));
    sandbox.expect("stagelog replay --steps 0..1", 0, "1100 of 2000");
}

#[test]
fn what_a_loop_has_removed_stays_removed_and_a_compressed_log_is_never_continued() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.edit(
        "walk.py",
        "with open(\"out/log",
        "os.mkdir('out/0'); open('out/0/first', 'w')\nwith open(\"out/log",
    );
    sandbox.edit(
        "walk.py",
        "faults.strike(step)",
        "faults.strike(step); step == 150 and os.removedirs(os.remove('out/0/first') or 'out/0')",
    );
    sandbox.ok(&format!("{WALK}; stagelog replay --steps 100..300"));

    sandbox.edit(
        "walk.py",
        "open(\"out/log.csv\", \"w\")",
        "__import__('gzip').open('out/log.gz', 'wt', compresslevel=0)",
    );
    sandbox.edit("walk.py", "faults.strike(step)", "log.flush(); faults.strike(step)");
    sandbox.run(&format!("FAULT=die@250 {WALK}")).exits(137);
    sandbox.expect(WALK, 1, "cannot continue log.gz");
}

#[test]
fn a_run_that_resumes_in_another_environment_signs_that() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.run(&format!("FAULT=die@250 {WALK}")).exits(137);
    sandbox.ok(&format!("OMP_NUM_THREADS=7 {WALK}"));
    sandbox.expect(
        "stagelog status",
        0,
        "it resumed at step 200 in another environment ($OMP_NUM_THREADS: 1 → 7)",
    );
}

#[test]
fn a_run_that_resumes_from_an_incomplete_state_is_found_out() {
    let Some(sandbox) = with_programs() else { return };
    let otherwise = "it resumed at step 200, and its step 203 differs from that of the unfinished run";
    sandbox.run(&format!("FAULT=die@250 {WALK}")).exits(137);
    let sound = sandbox.run(WALK).exits(0).says("resumes at step 200");
    assert!(!sound.stderr.contains("differs"), "{sound}");

    // The list `seen` is in no state, so a resumed run walks elsewhere.
    sandbox.edit("walk.py", "walk = Walk()", "walk = Walk(); seen = []");
    sandbox.edit("walk.py", "peaks.append(step)", "seen.append(step); walk.place += len(seen)");
    sandbox.run(&format!("FAULT=die@250 {WALK}")).exits(137);
    sandbox.expect(WALK, 0, otherwise);
    sandbox.expect("stagelog status", 0, otherwise);

    sandbox.expect(
        "stagelog replay --steps 200..300",
        1,
        "rerun from step 100 because the run resumed at 200",
    );
    sandbox.expect("stagelog status", 0, "0 spot-checked").says("failed: 200..300");
    sandbox.expect("stagelog replay", 1, "first difference: step 203");
}

/// A run that is killed at a kept state takes no step twice, so nothing shows while it is recorded.
#[test]
fn a_span_from_any_resumption_is_rerun_across_it() {
    let Some(sandbox) = with_programs() else { return };
    // The list `seen` is in no state. It matters only from step 99 to 100, and from step 299 to 300.
    sandbox.edit("walk.py", "walk = Walk()", "walk = Walk(); seen = []");
    sandbox.edit(
        "walk.py",
        "faults.strike(step)",
        "faults.strike(step); walk.place += step in (100, 300) and bool(seen); seen.append(step)",
    );
    for step in [100, 300, 500] {
        sandbox.run(&format!("FAULT=die@{step} {WALK}")).exits(137);
    }
    let resumed = sandbox.expect(WALK, 0, "resumes at step 500");
    assert!(!resumed.stderr.contains("differs"), "{resumed}");

    let stage = replayed(&sandbox, "--steps 100..600", 1);
    assert_eq!(
        (spans(&stage, "diverged"), spans(&stage, "spot-checked")),
        (vec![100, 300], vec![200, 400, 500])
    );
    assert_eq!(json!([stage["steps"]["first_diverging"], stage["steps"]["checked"]]), json!([100, 302]));
    assert_eq!(stage["outputs"][0]["verdict"], "not-replayable", "{stage:#}");
    sandbox.expect("stagelog status", 0, "300 spot-checked").says("failed: 100..200, 300..400");
}

#[test]
fn the_end_of_a_run_that_resumed_at_its_last_step_is_rerun_across_that() {
    let Some(sandbox) = with_programs() else { return };
    // The list `seen` is in no state, and only the code after the loop reads it.
    sandbox.edit("walk.py", "walk = Walk()", "walk = Walk(); seen = []");
    sandbox.edit("walk.py", "faults.strike(step)", "faults.strike(step); seen.append(step)");
    sandbox.edit("walk.py", "{peaks}", "{len(seen)}");
    sandbox.run(&format!("FAULT=die@999 {WALK}")).exits(137);
    sandbox.expect(WALK, 0, "resumes at step 999");
    sandbox.expect("stagelog replay --steps 0..1", 1, "its outputs do not follow from its last kept state");
}

#[test]
fn a_resumed_run_has_the_notes_and_metrics_of_the_runs_that_it_resumed() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.edit(
        "walk.py",
        "faults.strike(step)",
        "faults.strike(step)\n        if step % 400 == 0: stagelog.note(step); stagelog.metric(f'm{step % 800}', step)",
    );
    for step in [250, 650] {
        sandbox.run(&format!("FAULT=die@{step} {WALK}")).exits(137);
    }
    let show = "import stagelog; (run,) = stagelog.runs(); print(run.notes, run.metrics)";
    let shown = sandbox.ok(&format!("{WALK}; PYTHONPATH=$TESTS/../python python -c '{show}'"));
    assert_eq!(shown, "('0', '400', '800') {'m0': 800.0, 'm400': 400.0}\n");
}

/// Its parameters lie in a list, and are used under other names.
const BY_HAND: &str = "
import stagelog, torch
torch.manual_seed(0)
weight = torch.randn(3, requires_grad=True)
average = torch.zeros(3)
optimizer = torch.optim.SGD([weight], 0.1, 0.9)
for step in stagelog.steps(6, {'all': {'tensors': [weight, average], 'optimizer': optimizer}}, 2):
    (weight * torch.rand(3)).cumprod(0).prod().backward()
    optimizer.step()
    average.lerp_(weight.detach(), 0.1)
torch.save([weight, average], 'model.pt')
";

/// While a `TorchDispatchMode` is active, the gradients of `cumprod` and `prod` have other bits.
#[test]
fn tensors_in_a_list_are_refilled_and_listing_operators_changes_no_gradient() {
    let Some(sandbox) = with_torch() else { return };
    sandbox.write("by_hand.py", BY_HAND.replace("(3", "(9"));
    sandbox.ok("PYTHONPATH=$TESTS/../python $TORCH/python by_hand.py; mv model.pt ../unwatched");
    sandbox.ok(&format!(
        "{}; cmp model.pt ../unwatched; stagelog replay --steps 2..4",
        record("", "by_hand.py")
    ));
}

#[test]
fn a_traced_run_keeps_its_steps() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.ok("stagelog record walk --steps --trace --out out -- python walk.py");
    sandbox.expect("stagelog replay --sample 1", 0, "100 of 1000");
}

#[test]
fn a_state_that_cannot_be_restored_is_refused_at_the_first_step() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.edit("walk.py", "\"peaks\": peaks", "\"best\": 0.5");
    let ended = sandbox.expect(WALK, 1, "cannot restore state['best'], which is a float; give it");
    assert!(!ended.stderr.contains("no step was seen"), "{ended}");
}

#[test]
fn a_torch_loop_resumes_to_the_same_bits_and_a_swap_fails_its_span_alone() {
    let Some(sandbox) = with_torch() else { return };
    let record = record("", "kept.py");
    sandbox.ok("PYTHONPATH=$TESTS/../python $TORCH/python kept.py; mv model.pt ../unbroken");
    sandbox.run(&format!("FAULT=die@27 {record}")).exits(137);
    sandbox.expect(&format!("{record}; cmp model.pt ../unbroken"), 0, "resumes at step 20");

    sandbox.ok(&format!("FAULT=swap@14 {record}"));
    let stage = replayed(&sandbox, "--steps 0..30", 1);
    assert_eq!(
        (spans(&stage, "diverged"), spans(&stage, "spot-checked")),
        (vec![10], vec![0, 20]),
        "{stage:#}"
    );
    let steps = &stage["steps"];
    assert_eq!(
        json!([steps["first_diverging"], steps["tensors"], steps["ends"]]),
        json!([14, ["model.4.weight"], "spot-checked"])
    );
}

#[test]
fn each_rank_of_torchrun_has_its_own_series() {
    let Some(sandbox) = with_torch() else { return };
    let two_ranks = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node 2 kept.py";
    sandbox.ok(&format!("FAULT=swap@24 {}", record("--env GLOO_SOCKET_IFNAME=lo", two_ranks)));
    let stage = replayed(&sandbox, "--steps 10..30", 1);
    assert_eq!((spans(&stage, "diverged"), spans(&stage, "spot-checked")), (vec![20], vec![10]), "{stage:#}");
    let steps = &stage["steps"];
    assert_eq!(
        json!([steps["recorded"], steps["first_diverging"], steps["rank"], steps["ends"]]),
        json!([40, 24, 1, "spot-checked"])
    );
}

#[test]
fn a_trainer_resumes_to_the_same_bits_and_is_spot_checked() {
    let Some(sandbox) = with_torch() else { return };
    let record = record("", "trainer.py kept");
    sandbox.ok("$TORCH/python trainer.py; mv model.pt ../unbroken");
    sandbox.run(&format!("FAULT=die@12 {record}")).exits(137);
    sandbox.expect(&format!("{record}; cmp model.pt ../unbroken"), 0, "resumes at step 10");
    // This span is rerun from step 5, in the middle of an epoch, and so across the resumption.
    sandbox.expect("stagelog replay --steps 10..15", 0, "5 of 21 checked");
}

/// Makes an image of this host's Python, with a `PYTHONPATH` of its own, over the base `$TAG`.
const PYTHON_IMAGE: &str = r#"
python=$(readlink -f /usr/bin/python3); library=/usr/lib/${python##*/}
needed=$(ldd $python $library/lib-dynload/_hashlib* $library/lib-dynload/_queue* | grep -o '/[^ ]*lib[^ ]*\.so[^ :]*')
mkdir -p ../image/opt; cp faults.py ../image/opt
cp -RL --parents $python $library $needed ../image
printf 'FROM %s\nCOPY . /\nENV PYTHONPATH=/opt\n' $TAG > ../image/Dockerfile
docker build --quiet --tag $TAG-python ../image
stagelog record walk --steps --image $TAG-python --out out -- $python walk.py
"#;

#[test]
fn a_training_in_a_container_is_watched_and_keeps_its_images_python_path() {
    let (Some(base), Some(mut sandbox)) = (Base::import(), with_programs()) else { return };
    if !sandbox.finds("/usr/bin/python3") {
        return;
    }
    sandbox.variables.push(("TAG", base.tag.clone()));
    sandbox.ok(PYTHON_IMAGE);
    sandbox.expect("stagelog replay --sample 1", 0, "100 of 1000 checked");
}
