//! A stage starts from a known state, and nothing of the user's is lost on the way there.

use serde_json::json;

use crate::sandbox::{Sandbox, has_python};

/// Behaves as a `Trainer` does: it resumes from any checkpoint that it finds in its output folder.
const TRAINER: &str = r#"
mkdir -p out
if [ -e out/checkpoint ]; then echo resumed; else cat rate > out/checkpoint; fi
eval "$PREEMPTION"
cp out/checkpoint out/model
"#;

fn with_trainer(settings: &str) -> Sandbox {
    let stage = "[stage.train]\nrun = 'sh train.sh'\nin = ['train.sh', 'rate']\nout = 'out'";
    let sandbox = Sandbox::with_pipeline(&format!("{stage}\n{settings}"));
    sandbox.write("train.sh", TRAINER);
    sandbox.write("rate", "0.1\n");
    sandbox
}

fn preempt(sandbox: &Sandbox) {
    let running = sandbox.start("env PREEMPTION='touch ../preempted; sleep 600' stagelog run --force");
    sandbox.await_file("../preempted");
    sandbox.kill(running);
    sandbox.ok("rm ../preempted");
}

#[track_caller]
fn assert_starts_clean(sandbox: &Sandbox, script: &str) {
    let ended = sandbox.run(script).exits(0);
    assert!(!ended.stderr.contains("| resumed"), "{ended}");
    assert_eq!(sandbox.read("out/model"), sandbox.read("rate"));
    assert_eq!(sandbox.last("stage.started")["started_from"], json!(null));
}

#[test]
fn a_stage_resumes_only_its_own_unfinished_work() {
    let sandbox = with_trainer("");
    preempt(&sandbox);
    let preempted = sandbox.events("--kind stage.started")[0]["run"].take();
    sandbox.expect("echo mine > out/NOTES.md; stagelog run", 0, "| resumed");
    let kept = sandbox.last("stage.started")["started_from"][0].take();
    assert_eq!((&kept["reason"], &kept["run"]), (&json!("unfinished"), &preempted));
    assert_eq!(sandbox.ok("ls out; cat .stagelog/aside/*/NOTES.md"), "checkpoint\nmodel\nmine\n");
    assert_eq!(sandbox.verdicts("", 0), "train:identical");

    assert_starts_clean(&sandbox, "echo 0.2 > rate; stagelog run");
    preempt(&sandbox);
    assert_starts_clean(&sandbox, "echo 0.3 > rate; stagelog run");
    preempt(&sandbox);
    assert_starts_clean(&sandbox, "stagelog run --force");
    preempt(&sandbox);
    assert_starts_clean(&sandbox, "echo edited > out/checkpoint; stagelog run");
}

#[test]
fn neither_a_stray_file_nor_a_restore_makes_a_stage_resume() {
    let sandbox = with_trainer("");
    sandbox.ok("stagelog run");
    let first = sandbox.events("--kind stage.finished")[0]["run"].take();
    assert_starts_clean(&sandbox, "echo mine > out/NOTES.md; echo 0.2 > rate; stagelog run");
    assert_eq!(sandbox.ok("cat .stagelog/aside/*/NOTES.md"), "mine\n");
    assert_starts_clean(&sandbox, &format!("stagelog restore --run {first}; stagelog run --force"));
    preempt(&sandbox);
    assert_starts_clean(&sandbox, &format!("stagelog restore --run {first}; stagelog run"));
}

#[test]
fn a_recorded_command_starts_clean_too() {
    let sandbox = with_trainer("");
    let record = "stagelog record train --in rate --out out -- sh train.sh";
    assert_eq!(sandbox.ok(&format!("{record}; echo 0.2 > rate; {record}; cat out/model")), "0.2\n");
    let persisting = "stagelog record train --in rate --out out --persist out -- sh train.sh";
    assert_eq!(sandbox.ok(persisting), "resumed\n");
    sandbox.expect("stagelog record a --persist typo -- true", 125, "typo");
}

#[test]
fn a_committed_output_that_is_made_again_is_not_kept_twice() {
    let sandbox = with_trainer("");
    let ended = sandbox.run("stagelog run; rm -r .stagelog; stagelog run >&2; ls .stagelog/aside").exits(0);
    assert!(!ended.stderr.contains("warning") && !ended.stdout.contains("out."), "{ended}");
}

#[test]
fn what_persists_is_signed_and_a_replay_starts_from_it() {
    let sandbox =
        Sandbox::with_pipeline("stage.log = { run = 'echo line >> log', out = 'log', persist = true }");
    sandbox.ok("stagelog run; stagelog run --force");
    assert_eq!(sandbox.read("log"), "line\nline\n");
    let kept = sandbox.last("stage.started")["started_from"][0].take();
    assert_eq!(kept["reason"], "persist");
    assert_eq!(sandbox.object(&kept["artifact"]), "line\n");
    sandbox.expect("stagelog replay", 0, "identical").says("started from what lay at log");
    sandbox.expect("stagelog gc --keep-runs 1 --keep-within 0; stagelog replay", 0, "identical");
}

#[test]
fn inputs_and_the_outputs_of_other_stages_stay_in_an_output_folder() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir d; echo 1 > d/config; echo mine > d/stray");
    sandbox.ok("stagelog record inner --out d/inner -- sh -c 'echo 2 > d/inner'");
    sandbox.expect(
        "stagelog record outer --in d/config --out d -- touch d/new",
        0,
        "the output of the stage inner",
    );
    assert_eq!(sandbox.ok("ls d; cat .stagelog/aside/*/stray"), "config\ninner\nnew\nmine\n");
    assert_eq!(sandbox.last("stage.started")["started_from"][0]["reason"], "other-stage");
    sandbox.expect("stagelog status", 0, "it started from another stage's output at d");
    assert_eq!(sandbox.verdicts("", 0), "inner:identical outer:identical");
}

#[test]
fn a_strict_stage_does_not_take_over_the_work_of_another() {
    let sandbox = with_trainer("strict = true");
    sandbox.ok("stagelog record try --in rate --out out -- sh train.sh; echo 0.2 > rate");
    sandbox.expect("stagelog run", 2, "`stagelog retire try`");
    assert_starts_clean(&sandbox, "stagelog retire try; stagelog run");
}

#[test]
fn lineage_follows_what_persists() {
    let sandbox = Sandbox::with_pipeline(
        "stage.t = { run = 'mkdir -p out; cat data >> out/m', in = 'data', out = 'out', persist = true }",
    );
    let poison = sandbox
        .ok("echo poison > data; stagelog run >&2; sha256sum data; echo clean > data; stagelog run >&2");
    sandbox.expect("stagelog why out/m", 0, &poison[..12]);
    let latest = sandbox.events("--kind stage.finished")[1]["run"].take();
    sandbox.expect(&format!("stagelog why --reverse {} --json", &poison[..12]), 0, latest.as_str().unwrap());
}

const SWEEP: &str = "stage.sweep = { run = 'mkdir -p runs; eval \"$MEANWHILE\"; cp rate runs/lr$(cat rate)', \
                     in = 'rate', out = 'runs', store = false }";

#[test]
fn an_earlier_result_with_no_copy_is_set_aside_and_survives_gc() {
    let sandbox = Sandbox::with_pipeline(SWEEP);
    sandbox.ok("echo 1 > rate; stagelog run; stagelog run --force");
    assert_eq!(sandbox.json("stagelog status --json")["set_aside"], json!(null));
    sandbox.expect("echo 2 > rate; stagelog run", 0, "the earlier runs, of which the store has no copy");
    sandbox.expect("stagelog gc --keep-runs 1 --keep-within 0", 0, "kept 1 set-aside item");
    sandbox.expect("stagelog status", 0, "set aside from runs: .stagelog/aside/runs.");
    assert_eq!(sandbox.ok("ls runs; cat .stagelog/aside/runs.*/lr1"), "lr2\n1\n");

    let first = sandbox.events("--kind stage.finished")[0]["run"].take();
    sandbox.ok(&format!("stagelog restore --run {first}"));
    assert_eq!(sandbox.ok("ls runs; stagelog restore >&2; ls runs"), "lr1\nlr2\n");
}

#[test]
fn restore_finds_the_output_that_a_killed_rerun_had_set_aside() {
    let sandbox = Sandbox::with_pipeline(SWEEP);
    sandbox.ok("echo 1 > rate; stagelog run");
    let running =
        sandbox.start("env MEANWHILE='echo half > runs/new; touch ../began; sleep 600' stagelog run --force");
    sandbox.await_file("../began");
    // The running stage may yet put it back.
    assert_eq!(sandbox.json("stagelog status --json")["set_aside"], json!(null));
    sandbox.kill(running);
    sandbox.expect("stagelog restore", 0, "restored");
    assert_eq!(sandbox.ok("ls runs; cat runs/lr1 .stagelog/aside/*/new"), "lr1\n1\nhalf\n");
}

#[test]
fn gc_clears_only_what_the_store_keeps_sound() {
    let sandbox = Sandbox::new();
    sandbox.ok("for n in 1 2; do stagelog record a --out o -- sh -c \"echo $n > o\"; done");
    let first = sandbox.events("--kind stage.finished")[0]["run"].take();
    sandbox.ok(&format!("stagelog restore --run {first}; echo mine > o; stagelog restore"));
    let shelved = "cat .stagelog/aside/*";
    assert_eq!(sandbox.ok(&format!("stagelog gc --dry-run >&2; {shelved}")), "2\nmine\n");

    let copy = sandbox.copy();
    let digest = copy.ok("sha256sum o");
    let object = format!(".stagelog/objects/{}/{}", &digest[..2], &digest[2..64]);
    assert_eq!(copy.ok(&format!("rm {object}; echo 3 > {object}; stagelog gc >&2; {shelved}")), "2\nmine\n");

    sandbox.expect("stagelog gc", 0, "cleared 1 set-aside item");
    assert_eq!(sandbox.ok(shelved), "mine\n");
}

#[test]
fn a_ledger_inside_an_old_output_is_not_deleted_with_it() {
    let sandbox = Sandbox::new();
    let record = "stagelog record a --out d -- sh -c 'mkdir d; echo > d/file'";
    sandbox.ok(&format!(
        "{record}; mkdir d/.stagelog; echo signed > d/.stagelog/journal; {record}; stagelog gc"
    ));
    assert_eq!(sandbox.ok("cat .stagelog/aside/d.*/.stagelog/journal"), "signed\n");
}

#[test]
fn a_read_only_output_leaves_nothing_behind_for_a_user_who_is_not_root() {
    let sandbox = Sandbox::with_pipeline(
        "stage.a = { run = 'mkdir -p d/e; date +%N > d/e/f; chmod -R a-w d', out = 'd' }",
    );
    sandbox.ok("as=; cp $(command -v stagelog) ..
         if [ $(id -u) = 0 ]; then chown -R 4321:4321 $SANDBOX; as='setpriv --reuid 4321 --regid 4321 --clear-groups'; fi
         for turn in 1 2 3; do $as ../stagelog run --force; done");
    let copies =
        sandbox.ok("find . -name f; find . -name '.stagelog-*' -not -path './.stagelog/*'; chmod -R u+w d");
    assert_eq!(copies, "./d/e/f\n");
}

#[test]
fn a_stage_that_makes_a_link_runs_again_and_is_restored_as_a_link() {
    let sandbox = Sandbox::with_pipeline("stage.a = { run = 'ln -s real link', in = 'real', out = 'link' }");
    sandbox.ok("echo 1 > real; stagelog run; echo 2 > real; stagelog run; stagelog run --force");
    assert_eq!(sandbox.ok("rm link; stagelog restore >&2; readlink link; cat real"), "real\n2\n");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");

    sandbox.expect("rm link; cp real link; stagelog status", 0, "is not the link that it made");
    sandbox.expect("stagelog restore; test -L link; echo 3 > real; stagelog restore", 0, "it is a copy now");
    assert_eq!(sandbox.ok("cat link real"), "2\n3\n");
}

#[test]
fn an_output_that_the_user_has_linked_to_another_disk_stays_there() {
    let sandbox = with_trainer("");
    sandbox.ok("mkdir ../disk; ln -s ../disk out; stagelog run");
    assert_starts_clean(&sandbox, "echo 0.2 > rate; stagelog run");
    assert_eq!(
        sandbox.ok("rm out/model; stagelog restore >&2; readlink out; cat ../disk/model"),
        "../disk\n0.2\n"
    );
}

#[test]
fn an_output_that_was_moved_behind_a_link_is_not_resumed_from() {
    let sandbox = with_trainer("");
    sandbox.ok("stagelog run; mv out ../disk; ln -s ../disk out");
    assert_starts_clean(&sandbox, "echo 0.2 > rate; stagelog run");
    assert_eq!(sandbox.read("../disk/model"), "0.2\n");
}

#[test]
fn a_link_to_older_files_before_the_first_run_draws_a_warning_or_stops_a_strict_stage() {
    let link = "mkdir ../disk; echo old > ../disk/checkpoint; ln -s ../disk out";
    with_trainer("strict = true").expect(&format!("{link}; stagelog run"), 2, "empty its target");

    let sandbox = with_trainer("");
    sandbox.expect(&format!("{link}; stagelog run"), 0, "starts from what lies behind the link out");
    sandbox.expect("stagelog status", 0, "it started from what lay behind the link out");
    assert_starts_clean(&sandbox, "stagelog run --force");
}

#[test]
fn a_file_behind_a_link_that_the_command_replaces_is_left_as_it_was() {
    let sandbox = Sandbox::with_pipeline("stage.a = { run = 'cp n m.tmp; mv m.tmp m', in = 'n', out = 'm' }");
    sandbox.ok("echo 1 > n; stagelog run; mkdir archive; mv m archive/v1; ln -s archive/v1 m; echo 2 > n; stagelog run");
    assert_eq!(sandbox.ok("cat archive/v1 m; ls .stagelog/aside"), "1\n2\n");
}

#[test]
fn an_old_output_is_kept_if_the_stored_copy_is_damaged_or_lacks_a_file() {
    let sandbox = Sandbox::with_pipeline(
        "stage.a = { run = 'mkdir d; cp n d; echo $(cat n)0 > o', in = 'n', out = ['d', 'o'] }",
    );
    let digest = sandbox.ok("echo 1 > n; stagelog run >&2; sha256sum o");
    let object = format!(".stagelog/objects/{}/{}", &digest[..2], &digest[2..64]);
    sandbox.ok(&format!(
        "rm {object}; echo 99 > {object}; mkdir d/__pycache__; echo mine > d/__pycache__/notes.txt"
    ));
    let kept =
        sandbox.ok("echo 2 > n; stagelog run >&2; cat .stagelog/aside/o.* .stagelog/aside/d.*/__pycache__/*");
    assert_eq!(kept, "10\nmine\n");
}

#[test]
fn on_another_file_system_files_are_set_aside_where_they_are() {
    let disk = tempfile::tempdir_in("/dev/shm").unwrap();
    let sandbox = Sandbox::with_pipeline(SWEEP);
    let disk = disk.path().display();
    let first =
        sandbox.json(&format!("mkdir {disk}/runs; ln -s {disk}/runs; echo 1 > rate; stagelog run --json"));
    sandbox.expect("echo 2 > rate; stagelog run; stagelog status", 0, "aside-runs.");
    let listings =
        sandbox.ok(&format!("ls runs/; stagelog restore --run {} >&2; ls {disk}/runs", first["run"]));
    assert_eq!(listings, "lr2\nlr1\n");
}

#[test]
fn pythons_cache_neither_fails_a_stage_nor_makes_it_stale() {
    if !has_python() {
        return;
    }
    let sandbox = Sandbox::with_pipeline(
        "stage.make = { run = 'mkdir made; echo y = 2 > made/b.py', out = 'made' }
         stage.use = { run = 'python -c \"import src.a, made.b\" > o', in = ['src', 'made'], out = 'o' }",
    );
    sandbox.write("src/a.py", "print(1)");
    sandbox.ok("stagelog run; test -d src/__pycache__; test -d made/__pycache__");
    assert_eq!(sandbox.outcomes("", 0), "make:up-to-date use:up-to-date");
    assert_eq!(sandbox.verdicts("", 0), "make:identical use:identical");
    sandbox.ok("rm -r src/__pycache__");
    assert_eq!(sandbox.outcomes("", 0), "make:up-to-date use:up-to-date");
}

#[test]
fn an_error_from_before_the_command_is_masked_too() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir d; mkfifo d/declared-0815");
    sandbox.expect(
        "TOKEN=declared-0815 stagelog record a --secret TOKEN --in d -- true",
        125,
        "[secret TOKEN]",
    );
    sandbox.run("grep -r declared-0815 .stagelog").exits(1);
}

#[test]
fn a_run_that_was_killed_just_after_its_success_was_signed_has_left_nothing_to_resume_from() {
    let sandbox = Sandbox::new();
    let record = "stagelog record a --out log -- sh -c 'cp .stagelog/unfinished/*.json ..; echo line >> log'";
    // Such a kill keeps the note of the running stage from being removed.
    sandbox.ok(&format!("{record}; cp ../*.json .stagelog/unfinished; {record}"));
    assert_eq!(sandbox.read("log"), "line\n");
}
