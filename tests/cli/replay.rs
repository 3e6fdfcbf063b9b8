//! What a replay passes, and what it must not.

use crate::sandbox::{Sandbox, has_python};

fn verdicts(sandbox: &Sandbox, code: i32) -> String {
    sandbox.run("stagelog replay --json").exits(code).stages("verdict")
}

#[test]
fn a_divergence_is_pinned_on_the_stage_and_output_that_cause_it() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.noise = { run = "head -c 32 /dev/urandom > noise; echo 1 > fixed", out = ["noise", "fixed"] }
        stage.copy = { run = "cp noise copy", in = "noise", out = "copy" }
        "#,
    );
    let before = sandbox.ok("stagelog run >&2; sha256sum noise copy");
    let ended = sandbox.run("stagelog replay --json").exits(1);
    assert_eq!(ended.stages("verdict"), "noise:diverged copy:identical");
    let outputs = &ended.json()["stages"][0]["outputs"];
    assert_eq!((&outputs[0]["verdict"], &outputs[1]["verdict"]), (&"diverged".into(), &"identical".into()));
    assert_eq!(sandbox.events("--stage noise --kind stage.replayed")[0]["body"]["verdict"], "diverged");
    assert_eq!(sandbox.ok("stagelog verify >&2; sha256sum noise copy"), before);
}

#[test]
fn what_an_auditor_sees() {
    let sandbox = Sandbox::with_pipeline(
        r#"
        stage.steady = { run = "echo 1 > one", out = "one" }
        stage.moody = { run = "mkdir d; touch d/a; ls > d/$(ls | grep -c toml)", out = "d" }
        stage.needy = { run = "sh needy.sh", in = "needy.sh", out = "needy" }
        stage.timing = { run = "echo 12 ms > timing", out = "timing", compare = "observed" }
        stage.mute = { run = "true" }
        "#,
    );
    sandbox.ok("echo 'cat settings.ini > needy' > needy.sh; touch settings.ini; stagelog run");
    for stages in ["", "steady timing", "steady mute", "timing"] {
        sandbox.show(format!("stagelog replay {stages}").trim());
    }
    sandbox.assert_transcript("replay");
}

#[test]
fn observed_evidence_is_rehashed_and_not_rerun() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out a -- touch a");
    sandbox.ok(
        "stagelog record time --out t --compare observed -- sh -c 'echo ran >> $SANDBOX/runs; date +%N > t'",
    );
    assert_eq!(verdicts(&sandbox, 0), "a:identical time:observed");
    assert_eq!(sandbox.read("../runs"), "ran\n");
    sandbox.ok("o=$(grep -rl $(cat t) .stagelog/objects); chmod u+w $o; echo forgeries > $o");
    assert_eq!(verdicts(&sandbox, 4), "a:identical time:not-replayable");
}

#[test]
fn live_files_are_neither_read_nor_written() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir ../cluster; echo 1 > ../cluster/a; echo 2 > ../cluster/b; echo 3 > c");
    sandbox.ok(r#"stagelog record a --in $SANDBOX/cluster/a --in ../cluster/b --out o -- \
                  sh -c "cat $SANDBOX/cluster/a ../cluster/b $PWD/c > $PWD/o""#);
    sandbox.ok("echo changed | tee ../cluster/a ../cluster/b c o");
    assert_eq!(verdicts(&sandbox, 0), "a:identical");
    assert_eq!(sandbox.ok("cat ../cluster/a ../cluster/b c o"), "changed\n".repeat(4));
    sandbox.ok("rm -r ../cluster c o");
    assert_eq!(verdicts(&sandbox, 0), "a:identical");
    assert_eq!(sandbox.ok("ls . ../tmp"), ".:\n\n../tmp:\n");
}

#[test]
fn an_absolute_path_in_a_script_does_not_reach_an_undeclared_file() {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "echo 1 > hidden; echo \"cp $PWD/hidden $PWD/o\" > copy.sh; stagelog record a --out o -- sh copy.sh",
    );
    sandbox.write("o", "mine");
    let ended = sandbox.run("stagelog replay");
    // Without a mount namespace, the path cannot be covered.
    assert_eq!(ended.code, if ended.stderr.contains("no mount namespace") { 3 } else { 1 }, "{ended}");
    assert_eq!(sandbox.read("o"), "mine");
}

#[test]
fn unstored_inputs_count_only_while_they_have_their_digest() {
    let sandbox = Sandbox::new();
    sandbox.ok("echo 1 > ../big; stagelog record a --no-store --in ../big --out o -- cp ../big o");
    assert_eq!(sandbox.ok("find .stagelog/objects -type f"), "");
    assert_eq!(verdicts(&sandbox, 0), "a:identical");
    sandbox.expect("echo 2 > ../big; stagelog replay", 3, "no copy was stored, and ../big changed");
}

#[test]
fn the_recorded_variables_and_umask_come_back() {
    let sandbox = Sandbox::new();
    let script = "sh -c 'echo $SEED $TZ $UNSET $(umask) > o'";
    sandbox.ok(&format!(
        "umask 027; SEED=1 TZ=Asia/Tokyo stagelog record a --env SEED --env UNSET --out o -- {script}"
    ));
    sandbox.ok("SEED=2 TZ=UTC UNSET=3 stagelog replay");
    sandbox.ok(&format!("HIDDEN=1 stagelog record a --out o -- {}", script.replace("SEED", "HIDDEN")));
    sandbox.expect("HIDDEN=1 stagelog replay", 1, "diverged");
    sandbox.ok(&format!("stagelog replay --run {}", sandbox.events("")[1]["run"]));
}

#[test]
fn a_virtualenv_is_environment_and_an_undeclared_module_is_named() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.ok(
        "python -m venv --without-pip .venv; echo 'N = 4' > $(echo .venv/lib/*/site-packages)/library.py",
    );
    sandbox.write("train.py", "import helper, library\nopen('o', 'w').write(str(library.N * helper.N))");
    sandbox.write("helper.py", "N = 2");
    sandbox.ok("stagelog record a --out o -- .venv/bin/python train.py");
    sandbox.expect("stagelog replay", 1, "it seems to need helper.py");

    sandbox.ok(". .venv/bin/activate; stagelog record a --in helper.py --out o -- python train.py");
    assert_eq!(sandbox.last("stage.started")["spec"]["inputs"], serde_json::json!(["helper.py", "train.py"]));
    assert_eq!(verdicts(&sandbox, 0), "a:identical");
}

#[test]
fn an_editable_install_does_not_let_live_code_in() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox
        .ok("python -m venv --without-pip .venv; echo $PWD/src > $(echo .venv/lib/*/site-packages)/own.pth");
    sandbox.write("src/own.py", "open('o', 'w').write('1')");
    sandbox.ok("stagelog record declared --in src --out o -- .venv/bin/python -Bm own");
    sandbox.ok("stagelog record undeclared --out o -- .venv/bin/python -Bm own");
    let ended = sandbox.run("stagelog replay --json");
    let without = if ended.stderr.contains("no mount namespace") { "not-replayable" } else { "diverged" };
    assert_eq!(ended.stages("verdict"), format!("declared:identical undeclared:{without}"));
}

#[test]
fn a_strangers_commands_run_only_when_allowed() {
    let theirs = Sandbox::with_pump_data();
    let ours = Sandbox::new();
    theirs.ok("stagelog run");
    ours.ok(&format!("cp -R '{}' .", theirs.path(".stagelog").display()));
    assert_eq!(
        verdicts(&ours, 3),
        "simulate:not-replayable source:identical features:identical split:identical"
    );
    ours.expect("stagelog replay --allow-commands", 0, "will not be appended");
    assert_eq!(ours.events(""), theirs.events(""));
    assert_eq!(ours.ok("ls"), "");
}

#[test]
fn no_link_lets_a_live_file_be_read_or_written() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir ../farm ../scratch; echo 1 | tee ../raw weights; ln -s ../raw ../farm/f; ln -s ../scratch results");
    sandbox.expect(
        "stagelog record farm --in $SANDBOX/farm --out a -- cp $SANDBOX/farm/f a",
        0,
        "farm has links to what is not its input",
    );
    sandbox.ok("echo \"ln -s $PWD/weights b\" > link.sh; stagelog record link --out b -- sh link.sh");
    sandbox.ok("stagelog record declared --out c -- ln -s $PWD/weights c");
    sandbox.ok("stagelog record scratch --out results/m -- sh -c \"echo 1 > $SANDBOX/scratch/m\"");
    sandbox.write("results/m", "mine");
    let ended = sandbox.run("stagelog replay --json");
    let hidden = if ended.stderr.contains("no mount namespace") { "not-replayable" } else { "diverged" };
    assert_eq!(
        ended.stages("verdict"),
        format!("farm:{hidden} link:not-replayable declared:identical scratch:identical")
    );
    assert_eq!(sandbox.read("results/m"), "mine");
}

#[test]
fn a_pass_says_what_it_does_not_show() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out o -- touch o; echo edited > o; stagelog record b --out p -- cp o p");
    let report = sandbox.json("fails 1 stagelog record c -- false; stagelog replay --json");
    let expected = [
        "c has never succeeded, so it was not replayed",
        "b read another o than a wrote",
        "the project's copy is not the recorded one: o changed",
    ];
    assert_eq!(report["caveats"], serde_json::json!(expected));
}
