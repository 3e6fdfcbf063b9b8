//! A stage has ended when all of it has ended, and stages that would disturb each other take turns.

use rustix::process::Signal;
use serde_json::json;

use crate::{docker::Base, sandbox::Sandbox};

const HALF_A_MODEL: &str = "echo half > model; echo training; exit 3";

fn with_piped_training(settings: &str) -> Sandbox {
    let stage = "[stage.train]\nrun = 'sh train.sh | tee log'\nin = 'train.sh'\nout = ['model', 'log']";
    let sandbox = Sandbox::with_pipeline(&format!("{stage}\n{settings}"));
    sandbox.write("train.sh", HALF_A_MODEL);
    sandbox
}

#[test]
fn a_failure_inside_a_pipe_is_shown_and_signed() {
    let sandbox = with_piped_training("");
    let failure = "`sh train.sh` exited with code 3 inside a pipe";
    sandbox.expect("stagelog run", 0, &format!("warning: stage train: {failure}")).says("strict = true");
    assert_eq!(sandbox.last("stage.finished")["warnings"], json!([failure]));
    for later in ["run", "status", "replay", "show train", "report -o page; cat page"] {
        sandbox.expect(&format!("stagelog {later}"), 0, "exited with code 3 inside a pipe");
    }
}

#[test]
fn a_failure_inside_a_pipe_fails_a_strict_stage_or_one_that_asks_for_bash() {
    for (settings, message) in [("strict = true", "inside a pipe"), ("shell = 'bash'", "exited with code 3")]
    {
        let sandbox = with_piped_training(settings);
        sandbox.expect("stagelog run", 1, message);
        assert!(sandbox.last("stage.failed")["message"].as_str().unwrap().contains(message));
        assert_eq!(sandbox.kinds("--stage train"), "stage.started stage.failed");
    }
    let sandbox = Sandbox::new();
    sandbox.expect("stagelog record a --strict -- sh -c 'false | cat'", 125, "inside a pipe");
    sandbox.ok("stagelog init --starter; echo \"[stage.bad]\nrun = 'false | cat'\" >> stagelog.toml");
    sandbox.expect("stagelog run bad", 1, "inside a pipe");
}

#[test]
fn pipes_that_were_right_stay_silent_even_in_a_strict_stage() {
    let sandbox = Sandbox::with_pipeline(
        "strict = true
         stage.count = { run = 'echo a | grep x | wc -l > count', out = 'count' }
         stage.some = { run = 'yes | head -3 > some', out = 'some' }",
    );
    let ended = sandbox.run("stagelog run; stagelog replay").exits(0);
    assert!(!ended.stderr.contains("warning"), "{ended}");
    assert_eq!(sandbox.ok("cat count some"), "0\ny\ny\ny\n");
}

#[test]
fn a_script_whose_pipes_cannot_be_checked_says_so() {
    let script = "case a in a) false | cat;; esac";
    Sandbox::new().expect(&format!("stagelog record a -- sh -c '{script}'"), 0, "pipes are not checked");
}

#[test]
fn work_that_outlives_the_command_is_waited_for() {
    let sandbox = Sandbox::with_pipeline(
        "stage.split = { run = 'mkdir parts; (sleep 1; echo 1 > parts/1) &', out = 'parts' }
         stage.daemon = { run = 'setsid -f sh -c \"sleep 0.3; echo 2 > late\" >&- 2>&-', out = 'late' }
         stage.join = { run = 'cat parts/* late > all', in = ['parts', 'late'], out = 'all' }",
    );
    sandbox.ok("stagelog run -j 2");
    assert_eq!(sandbox.read("all"), "1\n2\n");
    assert_eq!(sandbox.outcomes("", 0), "split:up-to-date daemon:up-to-date join:up-to-date");
}

#[test]
fn a_failure_in_the_background_is_never_silent() {
    let sandbox = Sandbox::new();
    let command = "--out o -- sh -c 'echo half > o; (sleep 0.5; exit 3) &'";
    sandbox.expect(&format!("stagelog record a {command}"), 0, "exited with code 3 in the background");
    sandbox.expect(&format!("stagelog record a --strict {command}"), 125, "in the background");

    let fan_out = "for n in 1 2; do test $n = 1 & done; wait";
    sandbox.expect(
        &format!("stagelog record a --strict -- sh -c '{fan_out}'"),
        125,
        "`test $n = 1` exited with code 1",
    );

    for (script, ending) in
        [("sh -c 'sleep 0.5; kill -9 $$' &", "SIGKILL"), ("(false &); sleep 0.3", "code 1")]
    {
        sandbox.write("script", script);
        sandbox.expect("stagelog record a --strict -- sh script", 125, ending);
    }
    sandbox.ok("stagelog record a --strict -- sh -c 'sleep 600 & kill -9 $!'");
}

#[test]
fn an_idle_server_is_ended_with_a_warning() {
    let sandbox = Sandbox::new();
    if !sandbox.finds("python3") {
        return;
    }
    sandbox.write("serve.py", "import socket\nsocket.create_server(('127.0.0.1', 0)).accept()");
    let record = "stagelog record a --out o -- sh -c 'flock busy python3 serve.py & echo > o'";
    sandbox.expect(&format!("{record}; flock -n busy true"), 0, "warning: stage a: the command left");
}

#[test]
fn a_program_that_complains_of_its_reader_has_not_failed() {
    let sandbox = Sandbox::new();
    if !sandbox.finds("python3") {
        return;
    }
    sandbox.write("count.py", "for i in range(10**6): print(i)");
    sandbox.expect("stagelog record a --strict -- sh -c 'python3 count.py | head -1'", 0, "Broken pipe");
    sandbox.write("count.py", "raise BrokenPipeError('Broken pipe')");
    sandbox.expect("stagelog record a --strict -- sh -c 'python3 count.py | cat'", 125, "inside a pipe");
    sandbox.write("count.py", "raise ValueError");
    sandbox.expect("stagelog record a --strict -- sh -c 'python3 count.py | head -1'", 125, "inside a pipe");
}

#[test]
fn two_commands_that_are_joined_by_a_pipe_do_not_wait_for_each_other() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init; mkdir data; head -c 1000000 /dev/zero > data/big");
    let reader = "timeout 60 stagelog record p --in data --exclude count -- cat data/big";
    sandbox.ok(&format!(
        "{reader} | timeout 60 stagelog record c --out data/count -- sh -c 'wc -c > data/count'"
    ));
    assert_eq!(sandbox.events("--kind stage.finished").len(), 2);
}

#[test]
fn idle_work_fails_the_stage_unless_it_says_what_to_do() {
    let sandbox = Sandbox::new();
    let command =
        "--out o -- sh -c 'flock busy sleep 600 & until [ -e busy ]; do sleep 0.01; done; echo > o'";
    sandbox.expect(&format!("stagelog record a {command}"), 125, "idle for 10 s").says("--background");
    sandbox.ok(&format!(
        "flock -n busy rm busy; stagelog record a --background stop {command}; flock -n busy true"
    ));
    sandbox.expect(
        &format!("rm busy; stagelog record a --background wait --timeout 1s {command}"),
        124,
        "timeout",
    );
    sandbox.ok("flock -n busy true");
}

#[test]
fn nothing_survives_a_kill() {
    let sandbox = Sandbox::with_pipeline("stage.a = { run = 'sh w.sh', in = ['w.sh', 'n'], out = 'o' }");
    // One writer is the script's child, and the other has left its session.
    let writer = "while :; do echo $n >> o; sleep 0.01; done";
    let script = format!(
        "export n=$(cat n); echo $n > o
         if [ $n = 1 ]; then setsid -f flock ../daemon sh -c '{writer}'; touch ../began; flock ../child sh -c '{writer}'; fi
         sleep 0.2"
    );
    sandbox.write("w.sh", script);
    sandbox.write("n", "1");
    let running = sandbox.start("stagelog run");
    for file in ["../began", "../daemon", "../child"] {
        sandbox.await_file(file);
    }
    running.signal(Signal::KILL);
    running.wait();

    sandbox.ok("echo 2 > n; stagelog run; flock -n ../daemon true; flock -n ../child true");
    assert_eq!(sandbox.read("o"), "2\n");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
}

#[test]
fn output_that_cannot_be_written_fails_the_stage() {
    let sandbox = Sandbox::new();
    sandbox.expect("stagelog record a -- echo lost > /dev/full", 125, "No space left");
    assert_eq!(sandbox.kinds("--stage a"), "stage.started stage.failed");
    // A reader that has read enough is no fault of the stage.
    assert_eq!(sandbox.ok("stagelog record b -- echo 1 | head -1"), "1\n");
}

/// Starts the commands at once. Each does its work in `alone`, which fails if another is at work too.
fn assert_they_take_turns(sandbox: &Sandbox, commands: &[&str]) {
    sandbox.write("../alone", "mkdir ../busy || { touch ../together; exit 1; }; sleep 0.3; rmdir ../busy");
    sandbox.ok("stagelog init");
    let running: Vec<_> = commands.iter().map(|command| sandbox.start(command)).collect();
    for one in running {
        one.wait().exits(0);
    }
    assert!(!sandbox.has("../together"));
}

#[test]
fn runs_of_one_stage_take_turns_although_it_has_no_outputs() {
    let sandbox = Sandbox::with_pipeline("stage.deploy.run = 'sh ../alone'");
    assert_they_take_turns(&sandbox, &["stagelog run --force"; 3]);
    assert_eq!(sandbox.events("--kind stage.finished").len(), 3);
}

#[test]
fn stages_whose_paths_overlap_take_turns() {
    let outer = "stagelog record outer --out d -- sh -c 'sh ../alone; mkdir -p d; echo > d/x'";
    let inner = "stagelog record inner --out d/y -- sh -c 'sh ../alone; mkdir -p d; echo > d/y'";
    let sandbox = Sandbox::new();
    assert_they_take_turns(&sandbox, &[outer, inner]);
    assert_eq!(sandbox.ok("ls d"), "x\ny\n");

    let sandbox = Sandbox::new();
    sandbox.write("d/old", "");
    assert_they_take_turns(&sandbox, &[inner, "stagelog record reader --in d -- sh ../alone"]);
}

#[test]
fn a_stage_may_record_another_that_writes_in_its_folder() {
    let inner = "stagelog record inner --out d/y -- touch d/y";
    Sandbox::new().ok(&format!("timeout 60 stagelog record outer --out d -- sh -c 'mkdir d; {inner}'"));
}

#[test]
fn a_run_says_that_it_mixed_two_versions_of_a_source() {
    let sandbox = Sandbox::with_pipeline(
        "stage.first = { run = 'cp src/lib a', in = 'src/lib', out = 'a' }
         stage.pause = { run = 'eval \"$MEANWHILE\"', after = 'first' }
         stage.second = { run = 'cp src/lib b', in = 'src', out = 'b', after = 'pause' }",
    );
    sandbox.write("src/lib", "1");
    let sound = sandbox.run("stagelog run --json").exits(0);
    assert!(sound.json()["mixed"].is_null() && !sound.stderr.contains("warning"), "{sound}");

    let edited = "MEANWHILE='echo 2 > src/lib' stagelog run --force --json";
    let mixed = sandbox.expect(edited, 0, "warning: this run mixed two versions of src/lib").json();
    assert_eq!(mixed["mixed"], json!([{"path": "src/lib", "earlier": "first", "later": "second"}]));
    let mended = sandbox.run("stagelog run").exits(0);
    assert!(!mended.stderr.contains("mixed"), "{mended}");
}

#[test]
fn a_container_is_waited_for_and_its_pipes_are_checked() {
    let Some((base, sandbox)) = Base::with_pipeline("") else { return };
    let record = format!("stagelog record a --image {} --out o", base.tag);
    sandbox.ok(&format!("{record} -- sh -c 'echo early > o; (sleep 1; echo late > o) &'"));
    assert_eq!(sandbox.read("o"), "late\n");
    sandbox.expect(&format!("{record} --strict -- sh -c '(exit 3) | cat > o'"), 125, "code 3 inside a pipe");
}
